//! The trace. Each copy of a process writes of itself, by its own clock, for its own domain.
//!
//! Home writes to the file of `spin --trace`. A twin gives its lines to its Spry, if that keeps a trace, so
//! home's trace knows no more of a twin than the deltas tell. No line holds a value from the program's
//! memory, other than public return addresses.

mod calls;
mod labels;
mod moves;
mod stack;
mod stretches;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::AsFd;

use rustix::process::Resource;
use serde_json::{Value, json};
use wire::trace::{LONGEST_LINE, VERSION};

pub use self::calls::{call, reply};
pub use self::moves::{arrival, departure, planting, received, sent};
pub use self::stretches::{mode, pause};
use crate::guest::Task;
use crate::guest::tracer::{Stretches, Tracer};
use crate::platform::descriptors::Own;
use crate::platform::sys;
use crate::spry::{self, Ask};

fn now() -> u64 {
    sys::now(libc::CLOCK_MONOTONIC)
}

fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}

/// Short enough for any reader of JSON to keep exact.
fn fingerprint(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish() >> 16
}

/// Adds a line to the trace, if there is one.
pub fn event(task: &Task, event: &str, fields: impl FnOnce() -> Value) {
    if task.process.tracer.is_on {
        add_line(task, event, now(), fields());
        write_lines(task);
    }
}

pub fn program(task: &mut Task, name: &[u8], is_first: bool) {
    task.process.tracer.program = String::from_utf8_lossy(name).into_owned();
    birth(task);
    if is_first && task.process.study.is_on() {
        event(task, "study", Default::default);
    }
}

/// This is a new program, or a new child.
pub fn birth(task: &mut Task) {
    // The twins of a process with no trace may have one.
    let name = format!("{:012x}", fingerprint((task.process.pid, sys::now(libc::CLOCK_REALTIME))));
    let parent = std::mem::replace(&mut task.process.tracer.process, name);
    start(task, Own::Trace.get().is_some(), Some(parent).filter(|parent| !parent.is_empty()));
}

pub fn start(task: &mut Task, is_on: bool, parent: Option<String>) {
    let Tracer { process, program, .. } = std::mem::take(&mut task.process.tracer);
    let stretches = Stretches { since: now(), ..Stretches::default() };
    task.process.tracer = Tracer { is_on, process, program, stretches, ..Tracer::default() };
    let (view, program) = (&task.process.view, &task.process.tracer.program);
    event(task, "start", || {
        let wall = seconds(sys::now(libc::CLOCK_REALTIME));
        json!({ "version": VERSION, "domain": view.domain, "home": view.home, "program": program, "parent": parent, "wall": wall })
    });
}

pub fn exit(task: &mut Task, status: i32) {
    stretches::pause(task);
    let count = task.process.tracer.tracked_stretches;
    event(task, "exit", || json!({ "status": status, "tracked_stretches": count }));
}

/// `fields` is an object, and those that are null are left out.
fn add_line(task: &Task, event: &str, time: u64, fields: Value) {
    let tracer = &task.process.tracer;
    let mut line = if let Value::Object(fields) = fields { fields } else { Default::default() };
    line.retain(|_, value| !value.is_null());
    line.insert("event".to_owned(), event.into());
    line.insert("time".to_owned(), seconds(time).into());
    line.insert("pid".to_owned(), task.process.pid.into());
    line.insert("process".to_owned(), tracer.process.clone().into());
    match serde_json::to_vec(&line) {
        Ok(line) if line.len() < LONGEST_LINE => tracer.lines.borrow_mut().extend(line.iter().chain(b"\n")),
        _ => add_line(task, "omitted", time, Value::Null),
    }
}

/// A twin saves its lines up until it leaves, unless they are many.
fn write_lines(task: &Task) {
    let waiting = task.process.tracer.lines.borrow().len();
    if waiting > if task.process.is_abroad() { LONGEST_LINE } else { 0 } {
        flush_lines(task);
    }
}

fn flush_lines(task: &Task) {
    let lines = task.process.tracer.lines.take();
    match Own::Trace.get() {
        Some(file) => {
            task.process.memory.limits.lifted(Resource::Fsize, || wire::trace::append(file.as_fd(), &lines))
        }
        // If Spry has gone, the next request finds out.
        None => _ = spry::tell(Ask::Trace(lines), None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fingerprints_stay_apart_in_a_reader_that_has_only_doubles() {
        let prints = std::collections::BTreeSet::from_iter((0..1000).map(fingerprint));
        assert_eq!(prints.len(), 1000);
        assert!(prints.iter().all(|&print| print as f64 as u64 == print));
    }
}
