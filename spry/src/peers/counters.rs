//! What has passed between this Spry and one host. A warm move costs one addition.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Since Spry started, or the host joined the policy.
#[derive(Default)]
pub struct Counters {
    /// Each is a move there and a move back.
    pub visits: Count,
    pub plantings: Count,
    /// Plantings, visits and forwarded calls that came to nothing.
    pub failures: Count,
    pub links: Count,
}

#[derive(Default)]
pub struct Count(AtomicU64);

impl Count {
    pub fn add(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// Counts its own clones, each of which is kept with the thing to be counted.
#[derive(Clone, Default)]
pub struct Census(Arc<()>);

impl Census {
    pub fn get(&self) -> u64 {
        Arc::strong_count(&self.0) as u64 - 1
    }
}
