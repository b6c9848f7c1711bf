//! Calls on an open file. None blocks, whatever the program's descriptor would do.

use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::fs::{self, FileType, OFlags, SeekFrom};
use rustix::io::{self, Errno};
use wire::local::{Labelled, Read, Reply};

use super::screen::Screen;
use super::{Failure, Grant, KeyText, Looked, Result, Socket, Verdict, awaiting, bytes, done, number};
use crate::{Version, poll_one};

/// The most that one read returns.
pub const MAX_READ: u64 = 1 << 20;

/// A stretch of a file that holds no copy of a secret.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Cleared {
    /// Absent if the file could yet change and keep its version.
    pub version: Option<Version>,
    pub range: Range<u64>,
}

pub struct OpenFile {
    pub fd: OwnedFd,
    pub kind: FileType,
    pub grant: Grant,
    /// Stands in for the content of a private-key file. The position is still the descriptor's.
    pub key_text: Option<KeyText>,
    /// If what is read must be searched for private keys.
    pub screen: Option<Screen>,
    /// If it is an archive, what the search of one version of it came to.
    pub verdict: Option<(Version, Verdict)>,
    /// Packed data has been seen among its bytes, so it counts as an archive.
    pub has_embedded: bool,
    pub looked: Looked,
    /// The latest stretch of it that was searched for copies of secrets.
    pub cleared: Option<Cleared>,
    /// Where the latest write went, if what visitors write to it is marked.
    pub written: Range<u64>,
    /// The program opened it for writing alone, though the descriptor may let the search read.
    pub only_writes: bool,
    /// It is a directory or a mere path, under a secret that is used by calls. Names are public.
    pub shows_no_secret: bool,
    pub socket: Option<Socket>,
    /// A FIFO whose `open` should have waited for a writer, so that its reads do.
    pub awaits_writer: bool,
    /// Whether it is ever unready.
    pub pollable: bool,
    /// What home was last told of its readiness.
    pub announced: Option<PollFlags>,
}

impl OpenFile {
    pub fn new(fd: OwnedFd, grant: Grant) -> Result<Self> {
        let kind = FileType::from_raw_mode(fs::fstat(&fd)?.st_mode);
        Ok(Self {
            fd,
            kind,
            grant,
            key_text: None,
            screen: None,
            verdict: None,
            has_embedded: false,
            looked: Looked::default(),
            cleared: None,
            written: 0..0,
            only_writes: false,
            socket: None,
            shows_no_secret: false,
            awaits_writer: false,
            pollable: false,
            announced: None,
        })
    }

    /// Such a file stays in the root process, and the main one has only its path.
    pub fn is_guarded_for_writing(&self) -> bool {
        let is_read_only = |flags| flags & (OFlags::ACCMODE | OFlags::PATH) == OFlags::RDONLY;
        !self.grant.guards.is_empty()
            && self.kind == FileType::RegularFile
            && !fs::fcntl_getfl(&self.fd).is_ok_and(is_read_only)
    }

    fn poll(&self) -> PollFlags {
        poll_one(&self.fd, PollFlags::IN | PollFlags::OUT | PollFlags::RDHUP, Duration::ZERO)
    }

    /// The readiness for its placeholder at home to show. A placeholder cannot show an error, nor take back a hang-up.
    /// So whatever makes a call return at once counts as ready, and only the end of a connection as a hang-up.
    pub fn readiness(&mut self) -> PollFlags {
        if !self.pollable {
            return PollFlags::IN | PollFlags::OUT | PollFlags::RDHUP;
        }
        let events = self.poll();
        let mut ready = events & (PollFlags::IN | PollFlags::OUT);
        if events.intersects(PollFlags::ERR | PollFlags::HUP) {
            ready |= match fs::fcntl_getfl(&self.fd).map(|flags| flags & OFlags::ACCMODE) {
                Ok(OFlags::RDONLY) => PollFlags::IN,
                Ok(OFlags::WRONLY) => PollFlags::OUT,
                _ => PollFlags::IN | PollFlags::OUT,
            };
        }
        if self.has_been_connected() && events.contains(PollFlags::RDHUP) {
            ready |= events & (PollFlags::RDHUP | PollFlags::HUP);
        }
        ready
    }

    pub fn read(&mut self, read: &Read) -> Result<Reply> {
        if self.only_writes {
            return Err(Errno::BADF.into());
        }
        let length = read.length.min(MAX_READ) as usize;
        if self.key_text.is_some() || matches!(self.screen, Some(Screen::Stored { .. })) {
            let start = read.offset.map_or_else(|| fs::tell(&self.fd), Ok)?;
            let (data, secret) = match &self.key_text {
                Some(text) => text.read(start, length),
                None => {
                    let data = self.read_screened(start, length)?;
                    self.allow_packed()?;
                    let whole = Vec::from_iter(std::iter::once(0..data.len()));
                    (data, whole)
                }
            };
            if read.offset.is_none() {
                fs::seek(&self.fd, SeekFrom::Current(data.len() as i64))?;
            }
            let stand_in = self.key_text.as_ref().and_then(KeyText::stand_in_keys);
            return Ok(self.labelled(Reply { stand_in, ..bytes(data) }, secret));
        }
        let mut buffer = vec![0; length];
        let reply = match read.offset {
            Some(offset) => number(io::pread(&self.fd, &mut buffer[..], offset)? as i64),
            None if self.socket.is_some() => self.receive(&mut buffer, read.flags)?,
            None => number(self.read_in_order(&mut buffer)? as i64),
        };
        // With MSG_TRUNC, the count may exceed the buffer.
        buffer.truncate(reply.result as usize);
        if length > 0 {
            self.screen_stream(&buffer)?;
        }
        let whole = 0..buffer.len();
        Ok(self.labelled(Reply { data: buffer, ..reply }, [whole]))
    }

    /// Writes to a regular file, and sets `written`. With `O_APPEND` only the position shows that, as others may append too.
    pub(super) fn write_and_note(&mut self, offset: Option<u64>, data: &[u8]) -> io::Result<usize> {
        let (count, end) = match offset {
            None => (io::write(&self.fd, data)?, fs::tell(&self.fd)?),
            Some(offset)
                if offset.cast_signed() < 0 || !fs::fcntl_getfl(&self.fd)?.contains(OFlags::APPEND) =>
            {
                io::pwrite(&self.fd, data, offset).map(|count| (count, offset + count as u64))?
            }
            Some(_) => {
                let position = fs::tell(&self.fd)?;
                let outcome = (io::write(&self.fd, data)?, fs::tell(&self.fd)?);
                fs::seek(&self.fd, SeekFrom::Start(position))?;
                outcome
            }
        };
        self.written = end.saturating_sub(count as u64)..end;
        Ok(count)
    }

    fn read_in_order(&self, buffer: &mut [u8]) -> Result<usize> {
        if !buffer.is_empty() {
            self.await_writer()?;
        }
        awaiting(PollFlags::IN, io::read(&self.fd, buffer))
    }

    /// Until a FIFO's first writer comes, a read would report the end.
    pub(super) fn await_writer(&self) -> Result<()> {
        match self.awaits_writer && self.poll().is_empty() {
            true => Err(Failure::Blocked(Errno::AGAIN, PollFlags::IN)),
            false => Ok(()),
        }
    }

    fn labelled(&self, reply: Reply, secret: impl IntoIterator<Item = Range<usize>>) -> Reply {
        let labels = &self.grant.labels;
        let text = !labels.is_empty() && !self.grant.hides_line_ends && self.key_text.is_none();
        let secret = if text { Vec::from_iter(policy::lines(&reply.data)) } else { Vec::from_iter(secret) };
        let runs = secret.into_iter().filter(|run| !run.is_empty() && !labels.is_empty());
        let label = |run: Range<usize>| Labelled {
            start: run.start as u64,
            length: run.len() as u64,
            secrets: labels.iter().cloned().collect(),
            text,
        };
        Reply { labelled: runs.map(label).collect(), ..reply }
    }

    pub fn seek(&self, offset: i64, whence: i32) -> Result<Reply> {
        let from = match (whence, &self.key_text) {
            (libc::SEEK_SET, _) => SeekFrom::Start(offset.cast_unsigned()),
            (libc::SEEK_CUR, _) => SeekFrom::Current(offset),
            (libc::SEEK_END, None) => SeekFrom::End(offset),
            (libc::SEEK_END, Some(text)) => SeekFrom::Start(text.size().wrapping_add(offset).cast_unsigned()),
            (libc::SEEK_DATA, _) => SeekFrom::Data(offset.cast_unsigned()),
            (libc::SEEK_HOLE, _) => SeekFrom::Hole(offset.cast_unsigned()),
            _ => return Err(Errno::INVAL.into()),
        };
        Ok(number(fs::seek(&self.fd, from)?.cast_signed()))
    }

    /// The data is `getdents64`'s.
    pub fn read_dir(&self, length: u64) -> Result<Reply> {
        let mut buffer = vec![0_u8; length.min(MAX_READ) as usize];
        let fd = self.fd.as_raw_fd();
        // SAFETY: the kernel writes at most `buffer.len()` bytes, to memory that `buffer` owns.
        let count = unsafe { libc::syscall(libc::SYS_getdents64, fd, buffer.as_mut_ptr(), buffer.len()) };
        buffer.truncate(count.try_into().map_err(|_| std::io::Error::last_os_error())?);
        Ok(bytes(buffer))
    }

    pub fn set_append(&self, append: bool) -> Result<Reply> {
        let mut flags = fs::fcntl_getfl(&self.fd)?;
        flags.set(OFlags::APPEND, append);
        Ok(done(fs::fcntl_setfl(&self.fd, flags)?))
    }

    pub fn unread(&self) -> Result<Reply> {
        Ok(number(io::ioctl_fionread(&self.fd)?.cast_signed()))
    }
}

/// The offsets of the blocks of `size` bytes that have some of `range`, but for holes. This moves the position.
pub fn with_data(file: &OwnedFd, range: Range<u64>, size: u64) -> impl Iterator<Item = u64> {
    let next = move |from| match (from < range.end).then(|| fs::seek(file, SeekFrom::Data(from)))? {
        Err(Errno::NXIO) => None,
        found => Some(found.unwrap_or(from)).filter(|&at| at < range.end).map(|at| at / size * size),
    };
    std::iter::successors(next(range.start), move |last| next(last + size))
}

/// Reads `length` bytes from `offset`, or as many as the file has.
pub fn read_up_to(fd: &OwnedFd, offset: u64, length: usize) -> io::Result<Vec<u8>> {
    let (mut bytes, mut filled) = (vec![0; length], 0);
    while filled < length
        && let count @ 1.. = io::pread(fd, &mut bytes[filled..], offset + filled as u64)?
    {
        filled += count;
    }
    bytes.truncate(filled);
    Ok(bytes)
}
