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

pub(super) fn count_labels_here(task: &mut Task, time: u64) {
    let mut tally = Tally::default();
    for run in task.process.memory.labels().all_runs() {
        tally.add(&Vec::from_iter(task.process.secrets.names_in(std::slice::from_ref(&run))), run.places());
    }
    add_tally(task, time, tally);
    task.process.tracer.tally_due = time + THRIFT * (now() - time);
}

fn add_tally(task: &mut Task, time: u64, tally: Tally) {
    if !tally.amounts().eq(task.process.tracer.tally.amounts()) {
        add_line(task, "labels", time, json!({ "secrets": tally.0 }));
        task.process.tracer.tally = tally;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn withheld_arguments_are_not_counted_as_secrets() {
        use wire::delta::Class;
        let classes = vec![Class::default(), Class { secrets: vec!["a".into()], ..Class::default() }];
        let runs = [0, 1, 2].map(|class| Run { class, ..Run::default() }).into();
        assert!(secret_runs(&Labelling { classes, runs }).map(|run| run.class).eq([1, 2]));
    }
}
