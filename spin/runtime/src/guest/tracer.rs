//! What the trace remembers between events.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::Serialize;
use serde_json::Value;
use taint::layout::{PAGE, PROGRAM_END};

#[derive(Default)]
pub struct Tally(pub BTreeMap<String, Amount>);

#[derive(Default, Serialize)]
pub struct Amount {
    bytes: u64,
    pages: u64,
    /// The first page that has not been counted.
    #[serde(skip)]
    next_page: u64,
}

impl Tally {
    /// Places must come in ascending order.
    pub fn add(&mut self, secrets: &[String], places: Range<u64>) {
        for secret in secrets {
            let amount = match self.0.get_mut(secret) {
                Some(amount) => amount,
                None => self.0.entry(secret.clone()).or_default(),
            };
            amount.bytes = amount.bytes.saturating_add(places.end.saturating_sub(places.start));
            if places.start < PROGRAM_END {
                let (first, end) = ((places.start / PAGE).max(amount.next_page), places.end.div_ceil(PAGE));
                amount.pages += end.saturating_sub(first);
                amount.next_page = end.max(first);
            }
        }
    }

    pub fn amounts(&self) -> impl Iterator<Item = (&String, u64, u64)> {
        self.0.iter().map(|(secret, amount)| (secret, amount.bytes, amount.pages))
    }
}

#[derive(Default)]
pub struct Tracer {
    pub is_on: bool,
    /// The names that have a `use` event.
    pub uses: BTreeSet<(Vec<u8>, policy::Use)>,
    /// The same in a process and its twins, and in no other.
    pub process: String,
    pub program: String,
    /// Lines that wait to be written together.
    pub lines: RefCell<Vec<u8>>,
    /// The lines of the call visits that have no reply yet, by number.
    pub calls: BTreeMap<u64, Value>,
    /// Those that have been written out.
    pub stacks: BTreeSet<u64>,
    /// The labels as they were last written, and when the next count between moves may be taken.
    pub tally: Tally,
    pub tally_due: u64,
    pub moving: Moving,
    pub stretches: Stretches,
    pub tracked_stretches: u64,
}

/// What is known of the move in hand. Times are in nanoseconds.
#[derive(Default)]
pub struct Moving {
    /// When this copy began to depart, or sent a delta, or received one.
    pub since: u64,
    pub planting: u64,
    pub stack: Vec<u64>,
    pub instruction: Option<String>,
    /// The clock in the delta that was last sent.
    pub monotonic: u64,
    /// The line for a delta that is being applied.
    pub arrival: Option<Value>,
}

#[derive(Default)]
pub struct Stretches {
    pub is_tracked: bool,
    /// When the present stretch began.
    pub since: u64,
    /// Short ones just before it.
    pub short: Sum,
}

#[derive(Default)]
pub struct Sum {
    pub length: u64,
    pub tracked: u64,
    pub count: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_counts_once_and_a_register_has_none() {
        let mut tally = Tally::default();
        for places in [10..20, 30..PAGE + 1, PROGRAM_END..PROGRAM_END + 8] {
            tally.add(&["s".to_owned()], places);
        }
        assert_eq!(Vec::from_iter(tally.amounts().map(|(_, bytes, pages)| (bytes, pages))), [(PAGE - 11, 2)]);
    }
}
