//! Tracing how much of the process each secret has labelled, holes included.

use serde_json::json;
use wire::delta::{Labelling, Run};

use super::{add_line, now};
use crate::guest::Task;
use crate::guest::tracer::Tally;
use crate::platform::sys::extent;

/// Between moves, counting takes no more than one part in this many of the time.
const THRIFT: u64 = 100;

/// Those that are not just withheld arguments and variables.
pub(super) fn secret_runs(labelling: &Labelling) -> impl Iterator<Item = &Run> {
    let is_secret =
        |run: &&Run| labelling.classes.get(run.class as usize).is_none_or(|it| !it.secrets.is_empty());
    labelling.runs.iter().filter(is_secret)
}

pub(super) fn count_labels(task: &mut Task, time: u64, labelling: &Labelling) {
    let mut tally = Tally::default();
    for run in secret_runs(labelling) {
        let secrets = labelling.classes.get(run.class as usize).map_or(&[][..], |class| &class.secrets);
        tally.add(secrets, extent(run.place, run.length));
    }
    add_tally(task, time, tally);
}

pub(super) fn sample_labels(task: &mut Task, time: u64) {
    if time >= task.process.tracer.census.due {
        count_labels_here(task, time);
    }
}

pub(super) fn count_labels_here(task: &mut Task, time: u64) {
    let mut tally = Tally::default();
    for run in task.process.memory.labels().all_runs() {
        tally.add(&Vec::from_iter(task.process.secrets.names_in(std::slice::from_ref(&run))), run.places());
    }
    add_tally(task, time, tally);
    task.process.tracer.census.due = time + THRIFT * (now() - time);
}

fn add_tally(task: &mut Task, time: u64, tally: Tally) {
    if !tally.amounts().eq(task.process.tracer.census.latest.amounts()) {
        add_line(task, "labels", time, json!({ "secrets": tally.0 }));
        task.process.tracer.census.latest = tally;
    }
}
