//! The runtime's own descriptors. They share the program's table, so they keep to high numbers,
//! look closed to the program, and step aside when it asks for their number.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicI32, AtomicU16, Ordering::Relaxed};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::fs::{Mode, OFlags, fcntl_getfl, openat};
use rustix::io::{Errno, FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};
use strum::{EnumCount, EnumIter, IntoEnumIterator};

use super::sys::Sys;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, EnumCount, EnumIter)]
pub enum Own {
    Spry,
    /// Spry's state directory, and the process's proof of who it is, for connecting again.
    State,
    Lease,
    /// In place of `Lease`, after a `fork` that no Spry heard of.
    SharedLease,
    Trace,
    /// The `spin` binary, which `execve` runs again.
    Binary,
    /// `/proc`, which stays within reach after `chroot`.
    Proc,
    WriteFaults,
    Pagemap,
    /// The pipe on which a `vfork` child's parent waits.
    VforkParent,

    /// Holds a number for the runtime, should the program use up all the rest. See `keep_spare`.
    Spare,
    /// A connection to Spry for one call visit at a time, so that calls need not wait for each other.
    #[strum(disabled)]
    Line(u16),
}

pub const MOST_LINES: u16 = 1024;

const NONE: RawFd = -1;

/// By role. `Own::COUNT` and `Own::iter` leave out the lines, which come last.
static NUMBERS: [AtomicI32; Own::COUNT + MOST_LINES as usize] = [const { AtomicI32::new(NONE) }; _];
/// No line from this one on is open.
static LINES: AtomicU16 = AtomicU16::new(0);

/// Each use looks the number up afresh, so an `Own` can be kept while the descriptor is moved or replaced.
impl AsFd for Own {
    fn as_fd(&self) -> BorrowedFd<'_> {
        program(self.as_raw_fd())
    }
}

impl AsRawFd for Own {
    fn as_raw_fd(&self) -> RawFd {
        self.number().load(Relaxed)
    }
}

impl Own {
    fn number(self) -> &'static AtomicI32 {
        &NUMBERS[match self {
            Own::Line(line) => Own::COUNT + usize::from(line),
            _ => Own::iter().position(|role| role == self).expect("only lines are left out"),
        }]
    }

    /// A line that is not open, if there is one.
    pub fn new_line() -> Option<Own> {
        let line = (0..MOST_LINES).find(|&line| Own::Line(line).get().is_none())?;
        LINES.fetch_max(line + 1, Relaxed);
        Some(Own::Line(line))
    }

    pub fn lines() -> impl Iterator<Item = Own> {
        (0..LINES.load(Relaxed)).map(Own::Line)
    }

    /// `None` if it is not open.
    pub fn get(self) -> Option<Own> {
        (self.as_raw_fd() != NONE).then_some(self)
    }

    pub fn set(self, fd: impl AsFd) -> Sys<()> {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1024);
        let floor = (limit as RawFd - 2 * Own::COUNT as RawFd).max(3);
        let high = fcntl_dupfd_cloexec(&fd, floor).or_else(|_| fcntl_dupfd_cloexec(&fd, 3))?;
        self.close();
        self.number().store(high.into_raw_fd(), Relaxed);
        Ok(())
    }

    pub fn take(self) -> Option<OwnedFd> {
        let number = self.number().swap(NONE, Relaxed);
        // SAFETY: the table owned the number, and no longer names it.
        (number != NONE).then(|| unsafe { OwnedFd::from_raw_fd(number) })
    }

    /// Gives the descriptor, if there is one, another role.
    pub fn reassign(self, role: Own) {
        if let Some(fd) = self.take() {
            role.close();
            role.number().store(fd.into_raw_fd(), Relaxed);
        }
    }

    pub fn close(self) {
        drop(self.take());
    }

    pub fn numbered(number: RawFd) -> Option<Own> {
        Self::open().find(|&(_, own)| own == number).map(|(role, _)| role)
    }

    pub fn open() -> impl Iterator<Item = (Own, RawFd)> {
        let numbers = NUMBERS.iter().map(|number| number.load(Relaxed));
        Own::iter().chain(Own::lines()).zip(numbers).filter(|&(_, number)| number != NONE)
    }

    /// Opens a file in this directory.
    pub fn open_file(self, name: &str, flags: OFlags) -> Sys<File> {
        openat(self.get().ok_or(Errno::NOENT)?, name, flags | OFlags::CLOEXEC, Mode::empty()).map(File::from)
    }

    pub fn read_text(self, name: &str) -> std::io::Result<String> {
        std::io::read_to_string(self.open_file(name, OFlags::RDONLY)?)
    }

    /// Frees this descriptor's number for the program.
    pub fn step_aside(self) -> Sys<()> {
        self.get().map_or(Ok(()), |fd| self.set(fd))
    }

    pub fn keep_across_exec(self, keep: bool) -> Sys<()> {
        let flags = if keep { FdFlags::empty() } else { FdFlags::CLOEXEC };
        self.get().map_or(Ok(()), |fd| fcntl_setfd(fd, flags))
    }

    /// Takes back a descriptor that the previous program's runtime kept across `execve`.
    pub fn inherit(self, number: RawFd) -> Sys<()> {
        self.number().store(number, Relaxed);
        self.keep_across_exec(false)
    }
}

/// Under a limit this low, the spare would be in the program's way.
const LEAST_LIMIT_FOR_SPARE: RawFd = 32;

/// Sees that there is a spare descriptor, below the limit as it is now. Closing it then frees a number.
pub fn keep_spare() {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(RawFd::MAX as u64) as RawFd;
    let is_of_use = Own::Spare.get().is_some_and(|spare| spare.as_raw_fd() < limit);
    if let Some(proc) = Own::Proc.get().filter(|_| !is_of_use && limit >= LEAST_LIMIT_FOR_SPARE) {
        let _ = Own::Spare.set(proc);
    }
}

/// One of the program's descriptors. It may well be closed, and then calls on it give EBADF.
pub fn program(number: RawFd) -> BorrowedFd<'static> {
    // SAFETY: it is only ever passed to system calls. -1 is not representable, and -2 is as invalid.
    unsafe { BorrowedFd::borrow_raw(if number == -1 { -2 } else { number }) }
}

pub fn is_nonblocking(fd: RawFd) -> bool {
    fcntl_getfl(program(fd)).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK))
}

/// Whether a descriptor comes to show one of `events`, or to fail, within `patience`. It allocates nothing.
pub fn poll(fd: impl AsFd, events: PollFlags, patience: Option<Duration>) -> Sys<bool> {
    let patience = patience.and_then(|it| it.try_into().ok());
    Ok(rustix::event::poll(&mut [PollFd::new(&fd, events)], patience.as_ref())? > 0)
}

/// What `/proc/self/fd/N` points to.
pub fn path_of(fd: impl AsFd) -> Sys<Vec<u8>> {
    let proc = Own::Proc.get().ok_or(Errno::NOENT)?;
    Ok(rustix::fs::readlinkat(proc, format!("thread-self/fd/{}", fd.as_fd().as_raw_fd()), Vec::new())?
        .into_bytes())
}
