//! What Spry's main process and its root process both use. Any of it may run as root.

mod account;
mod hash;
pub mod protocol;
pub mod resources;
mod rules;
pub mod update;
mod version;

use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use channel::hash_of;
use rustix::event::{PollFd, PollFlags, poll};

pub use self::account::{Account, Who};
pub use self::hash::{Hash, Hashes};
pub use self::rules::{Current, Origin, Rules, is_plain_secret};
pub use self::version::Version;

/// The longest that one step of planting may take: a dump, a restore, or the wait for a piece.
pub const STEP: Duration = Duration::from_secs(60);

/// Locks a mutex whether or not a thread has panicked with it.
pub trait Locked<T> {
    fn locked(&self) -> MutexGuard<'_, T>;
}

impl<T> Locked<T> for Mutex<T> {
    fn locked(&self) -> MutexGuard<'_, T> {
        self.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A name that leads to the very file that a descriptor has open.
pub fn fd_path(fd: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}

/// The events that one descriptor has, after waiting up to `limit` for any.
pub fn poll_one(fd: impl AsFd, events: PollFlags, limit: Duration) -> PollFlags {
    let mut asked = [PollFd::new(&fd, events)];
    poll(&mut asked, limit.try_into().ok().as_ref()).map_or(PollFlags::ERR, |_| asked[0].revents())
}
