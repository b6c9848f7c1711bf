//! Tracing moves. Home makes a line once its delta is on the way, while there is nothing else to do.

use serde_json::{Value, json};
use wire::delta::Delta;

use super::{add_line, flush_lines, labels, now, seconds, stack, stretches, write_lines};
use crate::guest::Task;
use crate::guest::stack::unwind;
use crate::guest::tracer::{Moving, Stretches};

pub fn departure(task: &mut Task) {
    if task.process.tracer.is_on {
        let since = now();
        stretches::end_stretches(task, since);
        let (stack, instruction) = (unwind(task), stack::instruction(task));
        task.process.tracer.moving = Moving { since, stack, instruction, ..Moving::default() };
    }
}

pub fn planting(task: &mut Task, since: u64) {
    task.process.tracer.moving.planting += now() - since;
}

pub fn sent(task: &mut Task, to: &str, delta: &Delta, bytes: usize, first: bool) {
    if !task.process.tracer.is_on {
        return;
    }
    // Sending may hand the processor to the receiver, so it is the delta that knows when it was ready.
    let reading = now();
    let time =
        reading.saturating_sub(task.process.migration.monotonic(reading).saturating_sub(delta.monotonic));
    let (mut line, elapsed) = describe(task, time, delta, bytes, first);
    (line["from"], line["to"]) = (task.process.view.domain.clone().into(), to.into());
    let moving = &mut task.process.tracer.moving;
    let planting = std::mem::take(&mut moving.planting);
    line["departing"] = seconds(elapsed.saturating_sub(planting)).into();
    line["planting"] = first.then(|| seconds(planting)).into();
    moving.monotonic = delta.monotonic;
    let (stack, instruction) = (moving.stack.clone(), moving.instruction.clone());
    add_move(task, time, line, &stack, instruction);
    flush_lines(task);
}

pub fn received(task: &mut Task, from: &str, delta: &Delta, bytes: usize) {
    if !task.process.tracer.is_on {
        return;
    }
    let (mut line, elapsed) = describe(task, now(), delta, bytes, false);
    (line["from"], line["to"]) = (from.into(), task.process.view.domain.clone().into());
    // The program's clock stands still on the way, and so shows how long the twin had it.
    let abroad = delta.monotonic.saturating_sub(task.process.tracer.moving.monotonic).min(elapsed);
    line["abroad"] = (!task.process.is_abroad()).then(|| seconds(abroad)).into();
    task.process.tracer.moving.arrival = Some(line);
}

/// What both ends say of a move, and how long it is since its last step.
fn describe(task: &mut Task, time: u64, delta: &Delta, bytes: usize, first: bool) -> (Value, u64) {
    let runs = delta.labelling.iter().flat_map(labels::secret_runs);
    let labelled = runs.fold(0u64, |sum, run| sum.saturating_add(run.length));
    let function = delta.thread.as_ref().map(|thread| task.process.objects.describe(&[thread.rip]));
    let line = json!({
        "epoch": delta.epoch, "cause": delta.cause, "function": function,
        "bytes": bytes, "pages": delta.pages.len(), "first": first, "labelled": labelled,
    });
    delta.labelling.iter().for_each(|labelling| labels::count_labels(task, time, labelling));
    (line, time.saturating_sub(std::mem::replace(&mut task.process.tracer.moving.since, time)))
}

pub fn arrival(task: &mut Task) {
    let moving = &mut task.process.tracer.moving;
    if let Some(mut line) = moving.arrival.take() {
        let (received, time) = (moving.since, now());
        line["arriving"] = seconds(time - received).into();
        task.process.tracer.stretches = Stretches { since: time, ..Stretches::default() };
        add_move(task, received, line, &unwind(task), stack::instruction(task));
        write_lines(task);
    }
}

fn add_move(task: &mut Task, time: u64, mut line: Value, stack: &[u64], instruction: Option<String>) {
    line["stack"] = (!stack.is_empty()).then(|| stack::add_stack(task, time, stack)).into();
    line["instruction"] = instruction.into();
    add_line(task, "migrate", time, line);
}
