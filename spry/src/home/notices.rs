//! What processes tell home's Spry for the operator's sake, since their own standard error may lead nowhere.
//!
//! Any local user can say anything here, so each text is cut short, and each user has a share of the log.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, Weak};

use nix::sys::socket::UnixCredentials;
use spry_common::Locked;
use wire::local::Notice;
use wire::local::notice::Kind;

use crate::logging::Throttle;
use crate::peers::ErrorCounter;

/// In characters.
const LONGEST_TEXT: usize = 1024;
/// For how long a process that the ledger has lost counts as a fault of the state directory.
const STRAY_SECONDS: u64 = 300;

/// By peer, why one process is going on without something of that peer's.
pub type Degradations = Arc<BTreeMap<String, String>>;

#[derive(Default)]
pub struct Notices {
    pub stops: ErrorCounter,
    pub refusals: ErrorCounter,
    strays: ErrorCounter,
    /// By user and kind, so that no flood of refusals hides a stop.
    logs: Mutex<HashMap<(u32, Kind), Throttle>>,
    /// Each is held by one process.
    degraded: Mutex<Vec<Weak<BTreeMap<String, String>>>>,
}

impl Notices {
    /// Logs and counts a stop or a refusal. Failures are counted with their peer.
    pub fn take(&self, launcher: u32, sender: UnixCredentials, notice: &Notice) {
        let counter = match notice.kind() {
            Kind::Stop => &self.stops,
            Kind::Refusal => &self.refusals,
            Kind::Failure => return,
        };
        let (pid, uid) = (sender.pid(), sender.uid());
        let line = clip(&format!("process {pid} of user {uid} ({}): {}", notice.program, notice.message));
        counter.add(&line);
        let mut logs = self.logs.locked();
        logs.entry((launcher, notice.kind())).or_default().warn(&line);
    }

    /// Notes that a process has come back with a lease that the ledger no longer has.
    pub fn note_stray(&self, sender: UnixCredentials, reason: &str) {
        let line = format!("process {} of user {}: {reason}", sender.pid(), sender.uid());
        if self.strays.add(&line).is_none_or(|before| before.seconds_ago >= STRAY_SECONDS) {
            tracing::error!("{line}");
        }
    }

    /// The latest such process, if it was recent. Spry cannot see one end.
    pub fn stray(&self) -> Option<String> {
        self.strays.latest().filter(|latest| latest.seconds_ago < STRAY_SECONDS).map(|latest| latest.cause)
    }

    /// The process counts as degraded for as long as it keeps the result.
    pub fn degrade(&self, by_peer: BTreeMap<String, String>) -> Degradations {
        let held = Arc::new(by_peer);
        if !held.is_empty() {
            let mut all = self.degraded.locked();
            all.retain(|other| other.strong_count() > 0);
            all.push(Arc::downgrade(&held));
        }
        held
    }

    /// The reason of each process that is going on without something of this peer's, oldest first.
    pub fn degraded(&self, peer: &str) -> Vec<String> {
        let all = self.degraded.locked();
        all.iter().filter_map(|held| held.upgrade()?.get(peer).cloned()).collect()
    }
}

/// One line of bounded length.
pub fn clip(text: &str) -> String {
    text.chars().take(LONGEST_TEXT).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_is_degraded_for_as_long_as_it_lives() {
        let notices = Notices::default();
        let degrade = |reason: &str| notices.degrade([("shop".into(), reason.into())].into());
        let (first, _second) = (degrade("first"), degrade("second"));
        assert_eq!(notices.degraded("shop"), ["first", "second"]);
        drop(first);
        assert_eq!(notices.degraded("shop"), ["second"]);
        assert!(notices.degraded("other").is_empty());
    }

    #[test]
    fn a_text_is_clipped_to_one_short_line() {
        assert_eq!(clip("a\nb\x1b"), "a b ");
        assert_eq!(clip(&"é".repeat(2 * LONGEST_TEXT)).chars().count(), LONGEST_TEXT);
    }
}
