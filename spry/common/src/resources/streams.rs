//! Searches for private keys in what can be read only once: FIFOs, and files that the kernel makes up.
//!
//! A copy of another secret is known only when all of it has come, so a FIFO's bytes are searched for that before they are taken.

use std::collections::BTreeMap;
use std::sync::Mutex;

use archive::{HEAD, begins_stream, starts_in_stream};
use keyfile::{LONGEST_KEY, LOOKAHEAD, find_key};
use rustix::event::PollFlags;
use rustix::fs::AtFlags;
use rustix::io::{ioctl_fionread, read};
use rustix::pipe::{PipeFlags, SpliceFlags, pipe_with, tee};
use wire::local::Inode;

use super::screen::Screen;
use super::unread::Unread;
use super::{Identity, OpenFile, Result, awaiting, identity};
use crate::Locked;

/// How many FIFOs have their last bytes kept.
const MOST_FIFOS: usize = 4096;

/// Every reader of a FIFO takes from one stream, which outlasts them all.
static FIFOS: Mutex<Fifos> = Mutex::new(Fifos { streams: BTreeMap::new(), reads: 0 });

pub enum Stream {
    Open(Recent),
    /// Something has started that may not be read, and nothing says where it ends.
    Shut(Stop),
}

#[derive(Default)]
pub struct Recent {
    /// The last bytes that were read, in which a key may yet turn out to start.
    last: Vec<u8>,
    /// How many have been read since it was last at its end.
    count: usize,
    /// The counts at which it was empty, so that a writer may have begun, if the head from there has not all been seen.
    starts: Vec<usize>,
}

#[derive(Clone, Copy)]
pub enum Stop {
    Key,
    /// Compressed data, which could be searched only by holding all of it back.
    Packed,
}

impl Default for Stream {
    fn default() -> Self {
        Self::Open(Recent { starts: vec![0], ..Recent::default() })
    }
}

impl Stream {
    /// Whether the bytes that have just been read may be given out. `ahead` are some of those that are waiting, if any are.
    pub fn check(&mut self, data: &[u8], ahead: &[u8]) -> Result<(), Stop> {
        if let Self::Open(recent) = self
            && let Err(stop) = recent.add(data, ahead)
        {
            *self = Self::Shut(stop);
        }
        if let Self::Shut(stop) = self { Err(*stop) } else { Ok(()) }
    }
}

impl Recent {
    fn add(&mut self, data: &[u8], ahead: &[u8]) -> Result<(), Stop> {
        let seen = [&self.last[..], data, ahead].concat();
        let window = &seen[..seen.len() - ahead.len()];
        let begins =
            |&start: &usize| begins_stream(&seen[self.last.len() - (self.count - start)..], start == 0);
        if find_key(window).is_some() {
            return Err(Stop::Key);
        } else if starts_in_stream(window, self.last.len()) || self.starts.iter().any(begins) {
            return Err(Stop::Packed);
        }
        self.last = window[window.len().saturating_sub(LOOKAHEAD)..].to_vec();
        self.count = if data.is_empty() { 0 } else { self.count + data.len() };
        self.starts.retain(|&start| start < self.count && self.count < start + HEAD);
        self.starts.extend(ahead.is_empty().then_some(self.count));
        Ok(())
    }
}

#[derive(Default)]
struct Fifo {
    stream: Stream,
    last_read: u64,
    /// Something was left in it by that read, or has been written by a visitor since.
    has_more: bool,
    visitors: Unread,
    /// How many bytes have been read since that was last forgotten.
    since_visitors: usize,
}

impl Fifo {
    fn note_whether_empty(&mut self, is_empty: bool) {
        if is_empty && !self.visitors.is_empty() {
            (self.visitors, self.since_visitors) = Default::default();
        }
    }
}

struct Fifos {
    streams: BTreeMap<Identity, Fifo>,
    reads: u64,
}

impl Fifos {
    fn check(&mut self, this: Identity, data: &[u8], ahead: &[u8]) -> Result<(), Stop> {
        let fifo = self.touch(this);
        fifo.has_more = !ahead.is_empty();
        fifo.since_visitors += data.len();
        fifo.note_whether_empty(ahead.is_empty());
        fifo.stream.check(data, ahead)
    }

    fn touch(&mut self, this: Identity) -> &mut Fifo {
        let fifo = self.streams.remove(&this).unwrap_or_default();
        if self.streams.len() >= MOST_FIFOS {
            self.make_room();
        }
        self.reads += 1;
        self.streams.entry(this).or_insert(Fifo { last_read: self.reads, ..fifo })
    }

    /// Forgets the last bytes of the FIFO that has gone unread for longest. What it still holds could be the rest of
    /// a key, so unless it is empty it is shut.
    fn make_room(&mut self) {
        let is_open = |(_, fifo): &(&Identity, &mut Fifo)| matches!(fifo.stream, Stream::Open(_));
        let open = Vec::from_iter(self.streams.iter_mut().filter(is_open));
        let is_full = open.len() >= MOST_FIFOS;
        match open.into_iter().min_by_key(|(_, fifo)| fifo.last_read).filter(|_| is_full) {
            Some((&oldest, Fifo { has_more: false, .. })) => drop(self.streams.remove(&oldest)),
            Some((_, fifo)) => fifo.stream = Stream::Shut(Stop::Key),
            None => {}
        }
    }
}

impl OpenFile {
    /// [`Stream::check`] for a FIFO.
    pub(super) fn check_fifo(&self, this: Identity, data: &[u8]) -> Result<(), Stop> {
        let mut fifos = FIFOS.locked();
        let wants_head = matches!(&fifos.touch(this).stream, Stream::Open(it) if !it.starts.is_empty());
        let ahead = match self.waiting() {
            Ok(0) => Vec::new(),
            // Otherwise it matters only that there is more.
            _ => wants_head.then(|| self.copy_of_next(LOOKAHEAD).ok()).flatten().unwrap_or(vec![0]),
        };
        fifos.check(this, data, &ahead)
    }

    /// Follows a visitor's write to a FIFO. Those bytes are not compared with a secret.
    pub fn note_visitors_bytes(&self, written: &[u8]) -> Result<()> {
        let (this, mut fifos) = (identity(&Inode::at(&self.fd, "", AtFlags::EMPTY_PATH)?), FIFOS.locked());
        let fifo = fifos.touch(this);
        fifo.visitors.add(written, self.waiting()?);
        fifo.has_more = true;
        Ok(())
    }

    /// If it is a FIFO that is searched for copies: the last bytes that were read from it, and those that a read of `length`
    /// would get, with some that follow. Visitors' are blanked. It fails as that read would.
    pub fn peek(&self, length: u64) -> Result<Option<[Vec<u8>; 2]>> {
        let Some(Screen::Fifo(this)) = self.screen else { return Ok(None) };
        let (mut fifos, waiting) = (FIFOS.locked(), self.waiting()?);
        let fifo = fifos.touch(this);
        fifo.note_whether_empty(waiting == 0);
        let Stream::Open(Recent { last, .. }) = &fifo.stream else { return Ok(None) };
        let last = last[last.len().saturating_sub(fifo.since_visitors)..].to_vec();
        self.await_writer()?;
        Ok(Some(fifo.visitors.blank([last, self.copy_of_next(length as usize + LONGEST_KEY)?], waiting)))
    }

    fn waiting(&self) -> Result<usize> {
        Ok(ioctl_fionread(&self.fd)? as usize)
    }

    /// Leaves the bytes in the FIFO.
    fn copy_of_next(&self, most: usize) -> Result<Vec<u8>> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        let mut next = vec![0; awaiting(PollFlags::IN, tee(&self.fd, &writer, most, SpliceFlags::NONBLOCK))?];
        read(reader, &mut next[..])?;
        Ok(next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fifo_is_forgotten_only_if_it_was_empty_and_held_no_key() {
        let mut fifos = Fifos { streams: BTreeMap::new(), reads: 0 };
        let [with_key, half_read, empty] = [1, 2, 3].map(|device| (device, 0, 0));
        assert!(fifos.check(with_key, b"-----BEGIN PRIV", b"").is_ok());
        assert!(fifos.check(with_key, b"ATE KEY-----\nMC4C", b"").is_err());
        assert!(fifos.check(half_read, b"text", b"more").is_ok() && fifos.check(empty, b"text", b"").is_ok());
        for number in 0..MOST_FIFOS as u64 {
            assert!(fifos.check((0, number, 0), b"text", b"").is_ok());
        }
        assert_eq!(fifos.streams.len(), MOST_FIFOS + 2);
        assert_eq!(
            [with_key, half_read, empty].map(|it| fifos.check(it, b"more", b"").is_ok()),
            [false, false, true]
        );
    }
}
