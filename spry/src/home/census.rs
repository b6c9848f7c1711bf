//! Numbers home's processes, and knows when none is left.

use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::watch;

#[derive(Default)]
pub struct Census {
    issued: AtomicU64,
    /// Has one receiver for each living process.
    living: watch::Sender<()>,
}

/// A process's number on every link. It is never used again, and says nothing of the pid.
pub struct Number {
    value: u64,
    _living: watch::Receiver<()>,
}

impl Census {
    pub fn enter(&self) -> Number {
        Number { value: self.issued.fetch_add(1, Ordering::Relaxed) + 1, _living: self.living.subscribe() }
    }

    pub async fn emptied(&self) {
        self.living.closed().await;
    }
}

impl Number {
    pub fn get(&self) -> u64 {
        self.value
    }
}
