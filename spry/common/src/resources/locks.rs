//! Advisory locks. A record lock belongs to the open file, since to the kernel every visitor is Spry.

use std::os::fd::AsRawFd;

use rustix::event::PollFlags;
use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use wire::local::{Lock, Reply};

use super::{OpenFile, Result, awaiting, done};

impl OpenFile {
    pub fn lock(&self, lock: &Lock) -> Result<Reply> {
        // The kernel cannot announce that a lock has come free.
        awaiting(PollFlags::empty(), if lock.record.is_empty() { self.flock(lock) } else { self.fcntl(lock) })
    }

    fn flock(&self, lock: &Lock) -> rustix::io::Result<Reply> {
        let operation = match lock.operation & !libc::LOCK_NB {
            libc::LOCK_SH => FlockOperation::NonBlockingLockShared,
            libc::LOCK_EX => FlockOperation::NonBlockingLockExclusive,
            libc::LOCK_UN => FlockOperation::NonBlockingUnlock,
            _ => return Err(Errno::INVAL),
        };
        flock(&self.fd, operation).map(done)
    }

    fn fcntl(&self, lock: &Lock) -> rustix::io::Result<Reply> {
        let mut record = lock.record.clone();
        // All but the holder's pid, which must be zero.
        record.truncate(std::mem::offset_of!(libc::flock, l_pid));
        record.resize(size_of::<libc::flock>(), 0);
        let command = match lock.operation {
            libc::F_GETLK | libc::F_OFD_GETLK => libc::F_OFD_GETLK,
            _ => libc::F_OFD_SETLK,
        };
        // SAFETY: both commands read and write one `struct flock`, which `record` has the size of.
        match unsafe { libc::fcntl(self.fd.as_raw_fd(), command, record.as_mut_ptr()) } {
            0 => Ok(Reply { data: record, ..done(()) }),
            _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
        }
    }
}
