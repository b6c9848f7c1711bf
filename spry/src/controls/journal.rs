//! The audit log on the event loop. Appending is done in place, and waiting for the disk elsewhere.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use audit::{Event, Log};
use channel::SecretKey;
use spry_common::Locked;
use tokio::sync::watch;
use tokio::task::spawn_blocking;

/// How long an entry waits before it is flushed, and the head vouches for it.
const FLUSH_DELAY: Duration = Duration::from_secs(1);

pub struct Journal {
    log: Log,
    pub key: watch::Sender<SecretKey>,
    /// A task is waiting to settle the log.
    is_due: AtomicBool,
    /// The latest that the operator was told.
    complaint: Mutex<String>,
}

impl Journal {
    pub fn new(dir: PathBuf, key: SecretKey) -> Arc<Self> {
        let (is_due, complaint) = Default::default();
        Arc::new(Self { log: Log::new(dir), key: watch::Sender::new(key), is_due, complaint })
    }

    /// Tells the operator of a fault now, rather than at the first release.
    pub fn prepare(&self) {
        self.log.prepare(&self.key.borrow()).unwrap_or_else(|error| self.complain(&error));
    }

    pub async fn write(self: &Arc<Self>, event: Event, sync: bool) -> Result<()> {
        let write = async {
            let written = self.log.append(event, &self.key.borrow())?;
            if !self.is_due.swap(true, SeqCst) {
                tokio::spawn(self.clone().settle());
            }
            if sync { spawn_blocking(move || written.sync()).await? } else { Ok(()) }
        };
        write.await.inspect_err(|error| self.complain(error))
    }

    async fn settle(self: Arc<Self>) {
        tokio::time::sleep(FLUSH_DELAY).await;
        spawn_blocking(move || {
            self.is_due.store(false, SeqCst);
            self.log.settle().unwrap_or_else(|error| self.complain(&error));
        });
    }

    fn complain(&self, error: &anyhow::Error) {
        let cause = error.root_cause().to_string();
        let mut latest = self.complaint.locked();
        if *latest != cause {
            tracing::warn!("cannot write to the audit log, and refuses whatever it cannot log: {error:#}");
            *latest = cause;
        }
    }
}
