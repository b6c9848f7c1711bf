//! Tells of each change in the readiness of many descriptors.
//!
//! This is an edge-triggered epoll inside tokio's. Tokio's own would remember for ever that a socket looked
//! hung up before it listened, and cannot be asked what has happened up to this instant.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::JoinSet;

use crate::connection::watch;

const BATCH: usize = 256;

pub struct Edges {
    epoll: Arc<AsyncFd<OwnedFd>>,
    _task: JoinSet<()>,
}

impl Edges {
    /// `on_change` runs whenever there is something to `take`, and must take it.
    pub fn new(epoll: OwnedFd, on_change: impl Fn() + Send + 'static) -> Self {
        let epoll = Arc::new(watch(epoll, Interest::READABLE).expect("an epoll can be watched"));
        let watched = epoll.clone();
        let task = async move {
            while let Ok(mut guard) = watched.readable().await {
                guard.clear_ready();
                on_change();
                tokio::task::yield_now().await;
            }
        };
        Self { epoll, _task: JoinSet::from_iter([task]) }
    }

    pub fn epoll() -> io::Result<OwnedFd> {
        Ok(epoll::create(CreateFlags::CLOEXEC)?)
    }

    /// Watches a descriptor until it closes. Fails with `EPERM` for one that is always ready.
    pub fn add(&self, fd: impl AsFd, key: u64) -> rustix::io::Result<()> {
        let interest = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
        epoll::add(&*self.epoll, fd, EventData::new_u64(key), interest)
    }

    /// Closing is not enough for a file that another process has open too.
    pub fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(&*self.epoll, fd);
    }

    /// The keys of the descriptors that have changed since the last time.
    pub fn take(&self) -> Vec<u64> {
        let mut keys = Vec::new();
        loop {
            let mut events = Vec::with_capacity(BATCH);
            // With no time to wait, it is never interrupted.
            let _ = epoll::wait(&*self.epoll, spare_capacity(&mut events), Some(&Timespec::default()));
            keys.extend(events.iter().map(|event| event.data.u64()));
            if events.len() < BATCH {
                return keys;
            }
        }
    }
}
