//! Where foreign bytes came from.
//!
//! An entry counts only where the label says "foreign", so whoever overwrites a foreign byte may leave
//! its entry behind. Whoever writes a foreign label writes its entry.

use super::{Label, Origin, Run, intersect};
use std::collections::BTreeMap;
use std::ops::Range;

/// Disjoint foreign runs, by their *end*.
#[derive(Default)]
pub(super) struct Origins(BTreeMap<u64, Run>);

impl Origins {
    pub fn insert(&mut self, places: Range<u64>, origin: Origin) {
        self.remove(places.clone());
        self.0.insert(places.end, Run { origin, ..Run::over(places, Label::FOREIGN) });
    }

    pub fn remove(&mut self, places: Range<u64>) {
        loop {
            let Some(run) = self.overlapping(places.clone()).next() else { break };
            self.0.remove(&run.places().end);
            for rest in [run.start..places.start, places.end..run.places().end] {
                if !rest.is_empty() {
                    self.0.insert(rest.end, part(run, rest));
                }
            }
        }
    }

    pub fn runs(&self, places: Range<u64>) -> impl Iterator<Item = Run> {
        self.overlapping(places.clone()).map(move |run| part(run, intersect(&run.places(), &places)))
    }

    fn overlapping(&self, places: Range<u64>) -> impl Iterator<Item = Run> {
        let later = self.0.range(places.start.saturating_add(1)..).map(|(_, &run)| run);
        later.take_while(move |run| !places.is_empty() && run.start < places.end)
    }
}

fn part(run: Run, places: Range<u64>) -> Run {
    Run { origin: run.origin.wrapping_add(places.start - run.start), ..Run::over(places, run.label) }
}
