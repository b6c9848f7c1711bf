//! Searches for private keys in what can be read only once: FIFOs, and files that the kernel makes up.
//!
//! A copy of another secret is known only when all of it has come, so a FIFO's bytes are searched for that before they are taken.

use std::collections::BTreeMap;
use std::sync::Mutex;

use keyfile::{LONGEST_KEY, LOOKAHEAD, find_key};
use rustix::event::PollFlags;
use rustix::fs::AtFlags;
use rustix::io::{ioctl_fionread, read};
use rustix::pipe::{PipeFlags, SpliceFlags, pipe_with, tee};
use wire::local::Inode;

use super::screen::Screen;
use super::{Identity, OpenFile, Result, awaiting, identity};
use crate::Locked;

/// How many FIFOs have their last bytes kept.
const MOST_FIFOS: usize = 4096;

/// Every reader of a FIFO takes from one stream, which outlasts them all.
static FIFOS: Mutex<Fifos> = Mutex::new(Fifos { streams: BTreeMap::new(), reads: 0 });

pub enum Stream {
    /// The last bytes that were read, in which a key may yet turn out to start.
    Open(Vec<u8>),
    /// Something has started that may not be read, and nothing says where it ends.
    Shut(Stop),
}

#[derive(Clone, Copy)]
pub enum Stop {
    Key,
    /// Compressed data, which could be searched only by holding all of it back.
    Packed,
}

impl Stream {
    /// Whether the bytes that have just been read may be given out.
    pub fn check(&mut self, data: &[u8]) -> Result<(), Stop> {
        if let Self::Open(last) = self {
            let window = [&last[..], data].concat();
            *self = match find_key(&window) {
                Some(_) => Self::Shut(Stop::Key),
                None if archive::starts_in_stream(&window, last.len()) => Self::Shut(Stop::Packed),
                None => Self::Open(window[window.len().saturating_sub(LOOKAHEAD)..].to_vec()),
            };
        }
        if let Self::Shut(stop) = self { Err(*stop) } else { Ok(()) }
    }
}

struct Fifo {
    stream: Stream,
    last_read: u64,
    /// That read left nothing in it.
    is_drained: bool,
    /// How many bytes have been read since the last that could be a visitor's. `None` while it may hold more of those.
    since_visitors: Option<usize>,
}

impl Default for Fifo {
    fn default() -> Self {
        Self { stream: Stream::Open(Vec::new()), last_read: 0, is_drained: true, since_visitors: Some(0) }
    }
}

struct Fifos {
    streams: BTreeMap<Identity, Fifo>,
    reads: u64,
}

impl Fifos {
    fn check(&mut self, this: Identity, data: &[u8], is_drained: bool) -> Result<(), Stop> {
        let fifo = self.touch(this);
        fifo.is_drained = is_drained;
        fifo.since_visitors = fifo.since_visitors.map(|count| count + data.len()).or(is_drained.then_some(0));
        fifo.stream.check(data)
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
            Some((&oldest, Fifo { is_drained: true, .. })) => drop(self.streams.remove(&oldest)),
            Some((_, fifo)) => fifo.stream = Stream::Shut(Stop::Key),
            None => {}
        }
    }
}

/// [`Stream::check`] for a FIFO.
pub fn check_fifo(fifo: Identity, data: &[u8], is_drained: bool) -> Result<(), Stop> {
    FIFOS.locked().check(fifo, data, is_drained)
}

impl OpenFile {
    /// Follows a visitor's write to a FIFO. Until that is next emptied, its bytes are not compared with a secret.
    pub fn note_visitors_bytes(&self) -> Result<()> {
        let (this, mut fifos) = (identity(&Inode::at(&self.fd, "", AtFlags::EMPTY_PATH)?), FIFOS.locked());
        let fifo = fifos.touch(this);
        (fifo.since_visitors, fifo.is_drained) = (None, false);
        Ok(())
    }

    /// If it is a FIFO that is searched for copies: the last bytes that were read from it, and those that a read of `length`
    /// would get, with some that follow. It fails as that read would.
    pub fn peek(&self, length: u64) -> Result<Option<[Vec<u8>; 2]>> {
        let Some(Screen::Fifo(this)) = self.screen else { return Ok(None) };
        let mut fifos = FIFOS.locked();
        let Fifo { stream: Stream::Open(last), since_visitors, .. } = fifos.touch(this) else {
            return Ok(None);
        };
        *since_visitors = since_visitors.or_else(|| (ioctl_fionread(&self.fd) == Ok(0)).then_some(0));
        let Some(count) = *since_visitors else { return Ok(None) };
        let last = last[last.len().saturating_sub(count)..].to_vec();
        self.await_writer()?;
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        let count = tee(&self.fd, &writer, length as usize + LONGEST_KEY, SpliceFlags::NONBLOCK);
        let mut next = vec![0; awaiting(PollFlags::IN, count)?];
        read(reader, &mut next[..])?;
        Ok(Some([last, next]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fifo_is_forgotten_only_if_it_was_empty_and_held_no_key() {
        let mut fifos = Fifos { streams: BTreeMap::new(), reads: 0 };
        let [with_key, half_read, empty] = [1, 2, 3].map(|device| (device, 0, 0));
        assert!(fifos.check(with_key, b"-----BEGIN PRIV", true).is_ok());
        assert!(fifos.check(with_key, b"ATE KEY-----\nMC4C", true).is_err());
        assert!(fifos.check(half_read, b"text", false).is_ok() && fifos.check(empty, b"text", true).is_ok());
        for number in 0..MOST_FIFOS as u64 {
            assert!(fifos.check((0, number, 0), b"text", true).is_ok());
        }
        assert_eq!(fifos.streams.len(), MOST_FIFOS + 2);
        assert_eq!(
            [with_key, half_read, empty].map(|it| fifos.check(it, b"more", true).is_ok()),
            [false, false, true]
        );
    }
}
