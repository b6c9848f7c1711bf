//! Tracing when the program runs natively and when tracked. Time in the kernel counts as native.
//!
//! Modes may change every few microseconds, so only a long stretch has a line of its own.

use serde_json::json;

use super::{now, seconds};
use crate::task::Task;

/// In nanoseconds: a stretch that is long, and how much of shorter ones a line may sum up.
const LONG: u64 = 1_000_000;
const MOST_SUMMED: u64 = 10 * LONG;

#[derive(Default)]
pub struct Stretches {
    is_tracked: bool,
    /// When the present stretch began.
    since: u64,
    /// Short ones just before it.
    short: Sum,
}

#[derive(Default)]
pub struct Sum {
    length: u64,
    tracked: u64,
    count: u64,
}

impl Stretches {
    pub fn starting(since: u64) -> Stretches {
        Stretches { since, ..Stretches::default() }
    }
}

impl Task {
    pub fn trace_mode(&mut self, is_tracked: bool) {
        let tracer = &self.process.tracer;
        if tracer.is_on && tracer.stretches.is_tracked != is_tracked {
            let (time, waiting) = (now(), tracer.lines.borrow().len());
            self.end_stretch(time);
            self.process.tracer.stretches.is_tracked = is_tracked;
            if self.process.tracer.lines.borrow().len() > waiting {
                self.sample_labels(time);
                self.write_lines();
            }
        }
    }

    /// The program is about to end, or to be replaced.
    pub fn trace_pause(&mut self) {
        if self.process.tracer.is_on {
            let time = now();
            self.end_stretches(time);
            self.count_labels_here(time);
            self.write_lines();
        }
    }

    pub(super) fn end_stretches(&mut self, time: u64) {
        self.end_stretch(time);
        self.add_sum(time);
    }

    fn end_stretch(&mut self, time: u64) {
        let since = std::mem::replace(&mut self.process.tracer.stretches.since, time);
        let length = time.saturating_sub(since);
        if length >= LONG {
            self.add_sum(since);
        }
        let Stretches { is_tracked, short, .. } = &mut self.process.tracer.stretches;
        short.length += length;
        short.tracked += if *is_tracked { length } else { 0 };
        short.count += 1;
        if length >= LONG || short.length >= MOST_SUMMED {
            self.add_sum(time);
        }
    }

    fn add_sum(&mut self, end: u64) {
        let Sum { length, tracked, count } = std::mem::take(&mut self.process.tracer.stretches.short);
        if count > 0 {
            let fields =
                json!({ "seconds": seconds(length), "tracked": seconds(tracked), "stretches": count });
            self.add_line("run", end, fields);
        }
    }
}
