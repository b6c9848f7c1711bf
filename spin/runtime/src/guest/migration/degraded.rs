//! What a process is going on without. It makes no request of the peer meanwhile, so home's Spry would take it
//! for healthy unless it were told.

use std::collections::BTreeMap;

use wire::local::Degraded;

use crate::platform::sys;
use crate::spry::{self, Ask};

/// The shortest pause between attempts to tell a Spry that is away, in nanoseconds.
const PAUSE: u64 = 1_000_000_000;
/// A pause is at least so many times as long as the attempt before it.
const RESTRAINT: u64 = 20;

#[derive(Default)]
pub struct Degradations {
    /// Cause and remedy, by peer and by the file whose fallback was read. No file stands for bytes that are lost.
    reasons: BTreeMap<(String, Option<Vec<u8>>), String>,
    /// If Spry has yet to hear of a change: the time on the monotonic clock at which to tell it again.
    untold: Option<u64>,
}

impl Degradations {
    pub fn add(&mut self, peer: &str, file: Option<&[u8]>, reason: String) {
        if self.reasons.insert((peer.to_owned(), file.map(Vec::from)), reason).is_none() {
            self.tell();
        }
    }

    /// The process has opened a peer's file, as a server does when it reloads. Lost bytes count again if it still
    /// needs them.
    pub fn reopened(&mut self, peer: &str, file: &[u8]) {
        let before = self.reasons.len();
        self.reasons.retain(|(its_peer, its_file), _| {
            its_peer != peer || its_file.as_ref().is_some_and(|it| it != file)
        });
        if self.reasons.len() != before {
            self.tell();
        }
    }

    pub fn retell(&mut self) {
        if self.untold.is_some_and(|due| sys::now(libc::CLOCK_MONOTONIC) >= due) {
            self.tell();
        }
    }

    fn tell(&mut self) {
        let reasons = self.reasons.iter().map(|((peer, _), reason)| (peer.clone(), reason.clone())).collect();
        let start = sys::now(libc::CLOCK_MONOTONIC);
        self.untold = spry::tell_if_up(Ask::Degraded(Degraded { reasons })).is_err().then(|| {
            let now = sys::now(libc::CLOCK_MONOTONIC);
            now + PAUSE.max(RESTRAINT * (now - start))
        });
    }
}
