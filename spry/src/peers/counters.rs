//! What has passed between this Spry and one host. A warm move costs one addition.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use spry_common::Locked;

use super::failures::Failures;

/// Since Spry started, or the host joined the policy.
#[derive(Default)]
pub struct Counters {
    /// Each is a move there and a move back.
    pub visits: Count,
    pub plantings: Count,
    /// Call visits that brought a result.
    pub calls: Count,
    pub failures: Failures,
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

/// Counts things that go wrong, and remembers the latest.
#[derive(Default)]
pub struct ErrorCounter {
    count: Count,
    latest: Mutex<Option<(String, Instant)>>,
}

#[derive(derive_more::Display, Serialize, Deserialize)]
#[display("{} ago: {cause}", humantime::format_duration(Duration::from_secs(*seconds_ago)))]
pub struct Latest {
    pub cause: String,
    pub seconds_ago: u64,
}

impl ErrorCounter {
    /// Counts an error, and returns the previous one.
    pub fn add(&self, cause: &str) -> Option<Latest> {
        self.count.add();
        let mut latest = self.latest.locked();
        latest.replace((cause.to_owned(), Instant::now())).map(Latest::of)
    }

    pub fn count(&self) -> u64 {
        self.count.get()
    }

    pub fn latest(&self) -> Option<Latest> {
        self.latest.locked().clone().map(Latest::of)
    }
}

impl Latest {
    fn of((cause, when): (String, Instant)) -> Self {
        Self { cause, seconds_ago: when.elapsed().as_secs() }
    }
}

/// Counts its own clones, each of which is kept with the thing to be counted.
#[derive(Clone, Default)]
pub struct LiveCount(Arc<()>);

impl LiveCount {
    pub fn get(&self) -> u64 {
        Arc::strong_count(&self.0) as u64 - 1
    }
}
