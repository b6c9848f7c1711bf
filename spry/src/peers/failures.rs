//! The one place where a call or visit that fails is counted, logged, and kept for `spry status`.
//!
//! Both ends of a link have one for the other. Whatever makes a new kind of request of a peer calls
//! [`Failures::record`] when the request comes to nothing, and [`Failures::succeeded`] when it works.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::counters::ErrorCounter;
use crate::logging::Throttle;

/// A cause that repeats is logged again only after it has been absent for this long.
const QUIET: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Failures {
    peer: String,
    pub counter: ErrorCounter,
    is_failing: AtomicBool,
    log: Throttle,
}

impl Failures {
    pub fn new(peer: &str) -> Self {
        Self { peer: peer.to_owned(), ..Self::default() }
    }

    /// `cause` is one line for a person, with the remedy, and holds no secret.
    pub fn record(&self, cause: &str) {
        let before = self.counter.add(cause);
        self.is_failing.store(true, Relaxed);
        if before.is_none_or(|before| before.cause != cause || before.seconds_ago >= QUIET.as_secs()) {
            self.log.warn(&format!("a call or visit involving {} failed: {cause}", self.peer));
        }
    }

    /// Also for a new link, of which earlier failures say nothing.
    pub fn succeeded(&self) {
        self.is_failing.store(false, Relaxed);
    }

    /// Whether nothing has succeeded since the latest failure.
    pub fn is_failing(&self) -> bool {
        self.is_failing.load(Relaxed)
    }
}
