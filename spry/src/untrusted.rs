//! Descriptors that a process has passed to Spry, or can reach the other end of.
//!
//! Any use of one may block for as long as its owner likes. A pipe's `O_NONBLOCK` is shared with the sender, a
//! file may be on FUSE, and closing a socket waits out its `SO_LINGER`, as does closing a Unix socket that has such
//! a socket in its queue. So the event loop neither uses nor closes one. Each user has a few turns on the blocking
//! pool for that, and a user who wastes them holds up only their own processes.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, Weak};

use spry_common::Locked;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

/// How many threads one user can keep waiting.
const TURNS: usize = 8;
/// With so many jobs unfinished, a user is not listened to, since each job may hold a descriptor.
const MOST_JOBS: usize = 256;

/// By user. Each unfinished job holds one reference.
static QUEUES: Mutex<BTreeMap<u32, Weak<Semaphore>>> = Mutex::new(BTreeMap::new());

/// Something with such a descriptor in it. It is dropped off the event loop.
pub struct Untrusted<T: Send + 'static = OwnedFd> {
    pub user: u32,
    /// `None` only on the way out.
    inner: Option<T>,
}

impl<T: Send> Untrusted<T> {
    pub fn new(user: u32, inner: T) -> Self {
        Self { user, inner: Some(inner) }
    }

    /// For a caller that is off the event loop, or knows that this one is harmless.
    pub fn into_inner(mut self) -> T {
        self.inner.take().expect("it is there until it is dropped")
    }

    /// Hands it to a job off the event loop.
    pub async fn apply<R: Send + 'static>(self, job: impl FnOnce(T) -> R + Send + 'static) -> R {
        run(self.user, move || job(self.into_inner())).await
    }
}

impl<T: Send> Drop for Untrusted<T> {
    fn drop(&mut self) {
        if let (Some(inner), Ok(runtime)) = (self.inner.take(), Handle::try_current()) {
            runtime.spawn(run(self.user, move || drop(inner)));
        }
    }
}

impl<T: Send> Deref for Untrusted<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.inner.as_ref().expect("it is there until it is dropped")
    }
}

impl AsFd for Untrusted {
    fn as_fd(&self) -> BorrowedFd<'_> {
        (**self).as_fd()
    }
}

impl AsRawFd for Untrusted {
    fn as_raw_fd(&self) -> RawFd {
        (**self).as_raw_fd()
    }
}

/// Runs a job that a user could block, in one of that user's turns. It counts as unfinished from this call on.
pub fn run<R, F>(user: u32, job: F) -> impl Future<Output = R> + use<R, F>
where
    R: Send + 'static,
    F: FnOnce() -> R + Send + 'static,
{
    let queue = queue(user);
    async move {
        let turn = queue.acquire_owned().await;
        match tokio::task::spawn_blocking(move || (job(), turn).0).await {
            Ok(result) => result,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // Spry is exiting.
            Err(_) => std::future::pending().await,
        }
    }
}

pub fn is_backed_up(user: u32) -> bool {
    QUEUES.locked().get(&user).is_some_and(|queue| queue.strong_count() >= MOST_JOBS)
}

/// Waits for a user's jobs so far to have started, if there are too many. Cancel-safe.
pub async fn await_room(user: u32) {
    if is_backed_up(user) {
        drop(queue(user).acquire().await);
    }
}

fn queue(user: u32) -> Arc<Semaphore> {
    let mut queues = QUEUES.locked();
    queues.get(&user).and_then(Weak::upgrade).unwrap_or_else(|| {
        let queue = Arc::new(Semaphore::new(TURNS));
        queues.retain(|_, other| other.strong_count() > 0);
        queues.insert(user, Arc::downgrade(&queue));
        queue
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_user_who_blocks_every_turn_holds_up_nobody_else() {
        let release = Arc::new(tokio::sync::RwLock::new(()));
        let (blocked, mut jobs) = (release.write().await, tokio::task::JoinSet::new());
        for release in std::iter::repeat_n(release.clone(), MOST_JOBS) {
            jobs.spawn(run(7001, move || drop(release.blocking_read())));
        }
        assert!(is_backed_up(7001) && !is_backed_up(7002));
        assert_eq!(run(7002, || 7).await, 7);
        drop(blocked);
        jobs.join_all().await;
        assert!(!is_backed_up(7001));
    }
}
