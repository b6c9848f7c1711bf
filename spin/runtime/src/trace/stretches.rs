//! Tracing when the program runs natively and when tracked. Time in the kernel counts as native.
//!
//! Modes may change every few microseconds, so only a long stretch has a line of its own.

use serde_json::json;

use super::{add_line, labels, now, seconds, write_lines};
use crate::guest::Task;
use crate::guest::tracer::{Stretches, Sum};

/// In nanoseconds: a stretch that is long, and how much of shorter ones a line may sum up.
const LONG: u64 = 1_000_000;
const MOST_SUMMED: u64 = 10 * LONG;

pub fn mode(task: &mut Task, is_tracked: bool) {
    let tracer = &task.process.tracer;
    if tracer.is_on && tracer.stretches.is_tracked != is_tracked {
        let (time, waiting) = (now(), tracer.lines.borrow().len());
        end_stretch(task, time);
        task.process.tracer.stretches.is_tracked = is_tracked;
        if task.process.tracer.lines.borrow().len() > waiting {
            if time >= task.process.tracer.tally_due {
                labels::count_labels_here(task, time);
            }
            write_lines(task);
        }
    }
}

/// The program is about to end, or to be replaced.
pub fn pause(task: &mut Task) {
    if task.process.tracer.is_on {
        let time = now();
        end_stretches(task, time);
        labels::count_labels_here(task, time);
        write_lines(task);
    }
}

pub(super) fn end_stretches(task: &mut Task, time: u64) {
    end_stretch(task, time);
    add_sum(task, time);
}

fn end_stretch(task: &mut Task, time: u64) {
    let since = std::mem::replace(&mut task.process.tracer.stretches.since, time);
    let length = time.saturating_sub(since);
    if length >= LONG {
        add_sum(task, since);
    }
    let Stretches { is_tracked, short, .. } = &mut task.process.tracer.stretches;
    short.length += length;
    short.tracked += if *is_tracked { length } else { 0 };
    short.count += 1;
    if length >= LONG || short.length >= MOST_SUMMED {
        add_sum(task, time);
    }
}

fn add_sum(task: &mut Task, end: u64) {
    let Sum { length, tracked, count } = std::mem::take(&mut task.process.tracer.stretches.short);
    if count > 0 {
        let fields = json!({ "seconds": seconds(length), "tracked": seconds(tracked), "stretches": count });
        add_line(task, "run", end, fields);
    }
}
