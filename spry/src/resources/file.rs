//! Calls on an open file or socket.
//!
//! Every descriptor is really non-blocking. Whether the program's is, is kept beside it.

use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fs::{self, FileType, OFlags, SeekFrom};
use rustix::io::{self, Errno};
use rustix::net::{self, RecvFlags, SendFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use wire::local::{Labelled, Read, Reply};
use zeroize::Zeroizing;

use super::grant::Grant;
use super::keys::KeyText;
use super::{Result, bytes, done, number};

/// The most that one read returns.
const MAX_READ: u64 = 1 << 20;

pub struct OpenFile {
    pub fd: OwnedFd,
    pub kind: FileType,
    pub grant: Grant,
    /// Stands in for the content of a private-key file. The position is still the descriptor's.
    pub key_text: Option<KeyText>,
    nonblocking: AtomicBool,
}

impl OpenFile {
    pub fn new(fd: OwnedFd, grant: Grant, nonblocking: bool) -> Result<Self> {
        let kind = FileType::from_raw_mode(fs::fstat(&fd)?.st_mode);
        Ok(Self { fd, kind, grant, key_text: None, nonblocking: nonblocking.into() })
    }

    pub async fn read(&self, read: &Read) -> Result<Reply> {
        let length = read.length.min(MAX_READ) as usize;
        if let Some(text) = &self.key_text {
            let start = read.offset.map_or_else(|| fs::tell(&self.fd), Ok)?;
            let (data, secret) = text.read(start, length);
            if read.offset.is_none() {
                fs::seek(&self.fd, SeekFrom::Current(data.len() as i64))?;
            }
            return Ok(self.labelled(data, secret));
        }
        if self.kind == FileType::Fifo && length > 0 && self.blocks(0) && self.is_for_reading()? {
            // Opening did not wait for a writer, and until one comes a read would report the end.
            self.ready(Interest::READABLE).await?;
        }
        let flags = RecvFlags::from_bits_retain(read.flags.cast_unsigned())
            & (RecvFlags::PEEK | RecvFlags::TRUNC | RecvFlags::OOB);
        let mut buffer = Zeroizing::new(vec![0; length]);
        let attempt = || match read.offset {
            Some(offset) => io::pread(&self.fd, &mut buffer[..], offset),
            None if self.kind == FileType::Socket => net::recv(&self.fd, &mut buffer[..], flags).map(|n| n.1),
            None => io::read(&self.fd, &mut buffer[..]),
        };
        // With MSG_TRUNC, the count may exceed the buffer.
        let count = self.retry(Interest::READABLE, read.flags, attempt).await?;
        buffer.truncate(count);
        let whole = 0..buffer.len();
        Ok(Reply { result: count as i64, ..self.labelled(std::mem::take(&mut buffer), [whole]) })
    }

    fn labelled(&self, data: Vec<u8>, secret: impl IntoIterator<Item = Range<usize>>) -> Reply {
        let labels = &self.grant.labels;
        let runs = secret.into_iter().filter(|run| !run.is_empty() && !labels.is_empty());
        let label = |run: Range<usize>| Labelled {
            start: run.start as u64,
            length: run.len() as u64,
            secrets: labels.iter().cloned().collect(),
        };
        Reply { labelled: runs.map(label).collect(), ..bytes(data) }
    }

    pub async fn write(&self, data: &[u8], offset: Option<u64>, flags: i32) -> Result<Reply> {
        let passed_on = SendFlags::MORE | SendFlags::OOB | SendFlags::EOR;
        let send_flags = SendFlags::from_bits_retain(flags.cast_unsigned()) & passed_on | SendFlags::NOSIGNAL;
        let attempt = || match offset {
            Some(offset) => io::pwrite(&self.fd, data, offset),
            None if self.kind == FileType::Socket => net::send(&self.fd, data, send_flags),
            None => io::write(&self.fd, data),
        };
        Ok(number(self.retry(Interest::WRITABLE, flags, attempt).await? as i64))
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

    pub fn stat(&self) -> Result<Reply> {
        let mut stat = fs::fstat(&self.fd)?;
        stat.st_size = self.key_text.as_ref().map_or(stat.st_size, KeyText::size);
        Ok(stat_reply(&stat))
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

    pub fn truncate(&self, length: u64) -> Result<Reply> {
        Ok(done(fs::ftruncate(&self.fd, length)?))
    }

    /// Slow, and harmless to repeat, so it runs off the event loop.
    pub async fn sync(&self) -> Result<Reply> {
        let fd = self.fd.try_clone()?;
        Ok(done(tokio::task::spawn_blocking(|| fs::fsync(fd)).await.unwrap_or(Err(Errno::IO))?))
    }

    pub fn status_flags(&self, set: Option<i32>) -> Result<Reply> {
        let Some(set) = set else {
            let mut flags = fs::fcntl_getfl(&self.fd)?;
            flags.set(OFlags::NONBLOCK, !self.blocks(0));
            return Ok(number(flags.bits().into()));
        };
        let flags = OFlags::from_bits_retain(set.cast_unsigned());
        fs::fcntl_setfl(&self.fd, flags & (OFlags::APPEND | OFlags::NOATIME) | OFlags::NONBLOCK)?;
        self.nonblocking.store(flags.contains(OFlags::NONBLOCK), Relaxed);
        Ok(done(()))
    }

    /// Repeats `attempt` for as long as the program's own call would block. `flags` are `recv`'s or `send`'s.
    pub async fn retry<T>(
        &self,
        interest: Interest,
        flags: i32,
        mut attempt: impl FnMut() -> io::Result<T>,
    ) -> Result<T> {
        loop {
            match attempt() {
                Err(Errno::AGAIN) if self.blocks(flags) => self.ready(interest).await?,
                other => return Ok(other?),
            }
        }
    }

    /// Each wait registers a duplicate afresh. Several processes may wait on one file, and tokio would
    /// remember for ever that a socket looked hung up before it listened.
    pub async fn ready(&self, interest: Interest) -> Result<()> {
        let interest = interest | Interest::ERROR;
        let duplicate = self.fd.try_clone()?;
        // SAFETY: the `AsyncFd` takes the `OwnedFd`, which stays open and the same until both are dropped.
        let registered = unsafe { AsyncFd::register_with_interest(duplicate, interest) };
        registered.map_err(std::io::Error::from)?.ready(interest).await?.retain_ready();
        Ok(())
    }

    pub fn blocks(&self, flags: i32) -> bool {
        !self.nonblocking.load(Relaxed) && flags & libc::MSG_DONTWAIT == 0
    }

    fn is_for_reading(&self) -> Result<bool> {
        Ok(!fs::fcntl_getfl(&self.fd)?.intersects(OFlags::WRONLY | OFlags::PATH))
    }
}

pub fn stat_reply(stat: &fs::Stat) -> Reply {
    // SAFETY: `Stat` is x86-64's `struct stat`, all integers with its padding declared as fields, and the
    // kernel filled it. `transmute` checks the size.
    let data: [u8; 144] = unsafe { std::mem::transmute(*stat) };
    Reply { data: data.into(), ..done(()) }
}
