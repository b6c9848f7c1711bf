//! Tracing how much of the process each secret has labelled, holes included.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Serialize;
use serde_json::json;
use taint::layout::{PAGE, PROGRAM_END};
use wire::delta::Labelling;

use super::now;
use crate::machine::sys::extent;
use crate::task::Task;

/// Between moves, counting takes no more than one part in this many of the time.
const THRIFT: u64 = 100;

#[derive(Default)]
pub struct Census {
    latest: Tally,
    /// When the next count between moves may be taken.
    due: u64,
}

#[derive(Default)]
struct Tally(BTreeMap<String, Amount>);

#[derive(Default, Serialize)]
struct Amount {
    bytes: u64,
    pages: u64,
    /// The first page that has not been counted.
    #[serde(skip)]
    next_page: u64,
}

impl Tally {
    /// Places must come in ascending order.
    fn add(&mut self, secrets: &[String], places: Range<u64>) {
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

    fn amounts(&self) -> impl Iterator<Item = (&String, u64, u64)> {
        self.0.iter().map(|(secret, amount)| (secret, amount.bytes, amount.pages))
    }
}

impl Task {
    pub(super) fn count_labels(&mut self, time: u64, labelling: &Labelling) {
        let mut tally = Tally::default();
        for run in &labelling.runs {
            let secrets = labelling.classes.get(run.class as usize).map_or(&[][..], |class| &class.secrets);
            tally.add(secrets, extent(run.place, run.length));
        }
        self.add_tally(time, tally);
    }

    pub(super) fn sample_labels(&mut self, time: u64) {
        if time >= self.process.tracer.census.due {
            self.count_labels_here(time);
        }
    }

    pub(super) fn count_labels_here(&mut self, time: u64) {
        let mut tally = Tally::default();
        for run in self.process.memory.labels().all_runs() {
            tally.add(
                &Vec::from_iter(self.process.secrets.names_in(std::slice::from_ref(&run))),
                run.places(),
            );
        }
        self.add_tally(time, tally);
        self.process.tracer.census.due = time + THRIFT * (now() - time);
    }

    fn add_tally(&mut self, time: u64, tally: Tally) {
        if !tally.amounts().eq(self.process.tracer.census.latest.amounts()) {
            self.add_line("labels", time, json!({ "secrets": tally.0 }));
            self.process.tracer.census.latest = tally;
        }
    }
}
