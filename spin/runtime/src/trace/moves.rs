//! Tracing moves. Home makes a line once its delta is on the way, while there is nothing else to do.

use serde_json::{Value, json};
use wire::delta::Delta;

use super::stretches::Stretches;
use super::{now, seconds};
use crate::task::Task;

/// What is known of the move in hand. Times are in nanoseconds.
#[derive(Default)]
pub struct Moving {
    /// When this copy began to depart, or sent a delta, or received one.
    since: u64,
    planting: u64,
    stack: Vec<u64>,
    instruction: Option<String>,
    /// The clock in the delta that was last sent.
    monotonic: u64,
    /// The line for a delta that is being applied.
    arrival: Option<Value>,
}

impl Task {
    /// The process is about to be redacted.
    pub fn trace_departure(&mut self) {
        if self.process.tracer.is_on {
            let since = now();
            self.end_stretches(since);
            let (stack, instruction) = (self.unwind(), self.instruction());
            self.process.tracer.moving = Moving { since, stack, instruction, ..Moving::default() };
        }
    }

    /// A twin is ready, whose planting began at `since` on the monotonic clock.
    pub fn trace_planting(&mut self, since: u64) {
        self.process.tracer.moving.planting += now() - since;
    }

    /// Call this just before applying a delta, and on sending one: home just after, and a twin just before.
    pub fn trace_move(&mut self, from: &str, to: &str, delta: &Delta, bytes: usize, first: bool) {
        if !self.process.tracer.is_on {
            return;
        }
        let is_sent = from == self.process.view.domain;
        // Sending may hand the processor to the receiver, so it is the delta that knows when it was ready.
        let reading = now();
        let age = self.process.journey.monotonic(reading).saturating_sub(delta.monotonic);
        let time = if is_sent { reading.saturating_sub(age) } else { reading };
        let runs = delta.labelling.iter().flat_map(|labelling| &labelling.runs);
        let labelled = runs.fold(0u64, |sum, run| sum.saturating_add(run.length));
        let function = delta.thread.as_ref().map(|thread| self.process.objects.describe(&[thread.rip]));
        let mut line = json!({
            "from": from, "to": to, "epoch": delta.epoch, "cause": delta.cause, "function": function,
            "bytes": bytes, "pages": delta.pages.len(), "first": first, "labelled": labelled,
        });
        delta.labelling.iter().for_each(|labelling| self.count_labels(time, labelling));

        let is_home = !self.process.is_abroad();
        let moving = &mut self.process.tracer.moving;
        let elapsed = time.saturating_sub(std::mem::replace(&mut moving.since, time));
        if is_sent {
            let planting = std::mem::take(&mut moving.planting);
            line["departing"] = seconds(elapsed.saturating_sub(planting)).into();
            line["planting"] = first.then(|| seconds(planting)).into();
            moving.monotonic = delta.monotonic;
            let (stack, instruction) = (moving.stack.clone(), moving.instruction.clone());
            self.add_move(time, line, &stack, instruction);
            self.flush_lines();
        } else {
            if is_home {
                // The program's clock stands still on the way, and so shows how long the twin had it.
                line["abroad"] =
                    seconds(delta.monotonic.saturating_sub(moving.monotonic).min(elapsed)).into();
            }
            moving.arrival = Some(line);
        }
    }

    /// The delta has been applied.
    pub fn trace_arrival(&mut self) {
        let moving = &mut self.process.tracer.moving;
        if let Some(mut line) = moving.arrival.take() {
            let (received, time) = (moving.since, now());
            line["arriving"] = seconds(time - received).into();
            self.process.tracer.stretches = Stretches::starting(time);
            self.add_move(received, line, &self.unwind(), self.instruction());
            self.write_lines();
        }
    }

    fn add_move(&mut self, time: u64, mut line: Value, stack: &[u64], instruction: Option<String>) {
        line["stack"] = (!stack.is_empty()).then(|| self.add_stack(time, stack)).into();
        line["instruction"] = instruction.into();
        self.add_line("migrate", time, line);
    }
}
