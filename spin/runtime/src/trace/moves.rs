//! Tracing moves. Home makes a line once its delta is on the way, while there is nothing else to do.

use serde_json::{Value, json};
use wire::delta::Delta;

use super::{add_line, flush_lines, labels, now, seconds, stack, stretches, write_lines};
use crate::guest::Task;
use crate::guest::tracer::{Moving, Stretches};

/// The process is about to be redacted.
pub fn departure(task: &mut Task) {
    if task.process.tracer.is_on {
        let since = now();
        stretches::end_stretches(task, since);
        let (stack, instruction) = (stack::unwind(task), stack::instruction(task));
        task.process.tracer.moving = Moving { since, stack, instruction, ..Moving::default() };
    }
}

/// A twin is ready, whose planting began at `since` on the monotonic clock.
pub fn planting(task: &mut Task, since: u64) {
    task.process.tracer.moving.planting += now() - since;
}

/// Call this just before applying a delta, and on sending one: home just after, and a twin just before.
pub fn migration(task: &mut Task, from: &str, to: &str, delta: &Delta, bytes: usize, first: bool) {
    if !task.process.tracer.is_on {
        return;
    }
    let is_sent = from == task.process.view.domain;
    // Sending may hand the processor to the receiver, so it is the delta that knows when it was ready.
    let reading = now();
    let age = task.process.migration.monotonic(reading).saturating_sub(delta.monotonic);
    let time = if is_sent { reading.saturating_sub(age) } else { reading };
    let runs = delta.labelling.iter().flat_map(|labelling| &labelling.runs);
    let labelled = runs.fold(0u64, |sum, run| sum.saturating_add(run.length));
    let function = delta.thread.as_ref().map(|thread| task.process.objects.describe(&[thread.rip]));
    let mut line = json!({
        "from": from, "to": to, "epoch": delta.epoch, "cause": delta.cause, "function": function,
        "bytes": bytes, "pages": delta.pages.len(), "first": first, "labelled": labelled,
    });
    delta.labelling.iter().for_each(|labelling| labels::count_labels(task, time, labelling));

    let is_home = !task.process.is_abroad();
    let moving = &mut task.process.tracer.moving;
    let elapsed = time.saturating_sub(std::mem::replace(&mut moving.since, time));
    if is_sent {
        let planting = std::mem::take(&mut moving.planting);
        line["departing"] = seconds(elapsed.saturating_sub(planting)).into();
        line["planting"] = first.then(|| seconds(planting)).into();
        moving.monotonic = delta.monotonic;
        let (stack, instruction) = (moving.stack.clone(), moving.instruction.clone());
        add_move(task, time, line, &stack, instruction);
        flush_lines(task);
    } else {
        if is_home {
            // The program's clock stands still on the way, and so shows how long the twin had it.
            line["abroad"] = seconds(delta.monotonic.saturating_sub(moving.monotonic).min(elapsed)).into();
        }
        moving.arrival = Some(line);
    }
}

/// The delta has been applied.
pub fn arrival(task: &mut Task) {
    let moving = &mut task.process.tracer.moving;
    if let Some(mut line) = moving.arrival.take() {
        let (received, time) = (moving.since, now());
        line["arriving"] = seconds(time - received).into();
        task.process.tracer.stretches = Stretches::starting(time);
        add_move(task, received, line, &stack::unwind(task), stack::instruction(task));
        write_lines(task);
    }
}

fn add_move(task: &mut Task, time: u64, mut line: Value, stack: &[u64], instruction: Option<String>) {
    line["stack"] = (!stack.is_empty()).then(|| stack::add_stack(task, time, stack)).into();
    line["instruction"] = instruction.into();
    add_line(task, "migrate", time, line);
}
