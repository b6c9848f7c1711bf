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

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::AsFd;

use rustix::process::Resource;
use serde_json::{Value, json};
use wire::trace::{LONGEST_LINE, VERSION};

use crate::machine::descriptors::Own;
use crate::machine::sys;
use crate::spry::{self, Ask};
use crate::task::Task;

#[derive(Default)]
pub struct Tracer {
    pub is_on: bool,
    /// The names that have a `use` event.
    pub uses: BTreeSet<(Vec<u8>, policy::Use)>,
    /// The same in a process and its twins, and in no other.
    process: String,
    program: String,
    /// Lines that wait to be written together.
    lines: RefCell<Vec<u8>>,
    /// Those that have been written out.
    stacks: BTreeSet<u64>,
    census: labels::Census,
    moving: moves::Moving,
    stretches: stretches::Stretches,
}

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

impl Task {
    /// Adds a line to the trace, if there is one.
    pub fn trace(&self, event: &str, fields: impl FnOnce() -> Value) {
        if self.process.tracer.is_on {
            self.add_line(event, now(), fields());
            self.write_lines();
        }
    }

    /// A program is about to be loaded.
    pub fn trace_program(&mut self, name: &[u8]) {
        self.process.tracer.program = String::from_utf8_lossy(name).into_owned();
        self.trace_birth();
    }

    /// This is a new program, or a new child.
    pub fn trace_birth(&mut self) {
        // The twins of a process with no trace may have one.
        let name = format!("{:012x}", fingerprint((self.process.pid, sys::now(libc::CLOCK_REALTIME))));
        let parent = std::mem::replace(&mut self.process.tracer.process, name);
        self.start_trace(Own::Trace.get().is_some(), Some(parent).filter(|parent| !parent.is_empty()));
    }

    pub fn start_trace(&mut self, is_on: bool, parent: Option<String>) {
        let Tracer { process, program, .. } = std::mem::take(&mut self.process.tracer);
        let stretches = stretches::Stretches::starting(now());
        self.process.tracer = Tracer { is_on, process, program, stretches, ..Tracer::default() };
        let (view, program) = (&self.process.view, &self.process.tracer.program);
        self.trace("start", || {
            let wall = seconds(sys::now(libc::CLOCK_REALTIME));
            json!({ "version": VERSION, "domain": view.domain, "home": view.home, "program": program, "parent": parent, "wall": wall })
        });
    }

    pub fn trace_exit(&mut self, status: i32) {
        self.trace_pause();
        self.trace(
            "exit",
            || json!({ "status": status, "tracked_stretches": self.process.tracked_stretches }),
        );
    }

    /// `fields` is an object, and those that are null are left out.
    fn add_line(&self, event: &str, time: u64, fields: Value) {
        let tracer = &self.process.tracer;
        let mut line = if let Value::Object(fields) = fields { fields } else { Default::default() };
        line.retain(|_, value| !value.is_null());
        line.insert("event".to_owned(), event.into());
        line.insert("time".to_owned(), seconds(time).into());
        line.insert("pid".to_owned(), self.process.pid.into());
        line.insert("process".to_owned(), tracer.process.clone().into());
        match serde_json::to_vec(&line) {
            Ok(line) if line.len() < LONGEST_LINE => {
                tracer.lines.borrow_mut().extend(line.iter().chain(b"\n"))
            }
            _ => self.add_line("omitted", time, Value::Null),
        }
    }

    /// A twin saves its lines up until it leaves, unless they are many.
    fn write_lines(&self) {
        let waiting = self.process.tracer.lines.borrow().len();
        if waiting > if self.process.is_abroad() { LONGEST_LINE } else { 0 } {
            self.flush_lines();
        }
    }

    fn flush_lines(&self) {
        let lines = self.process.tracer.lines.take();
        match Own::Trace.get() {
            Some(file) => {
                self.process.memory.limits.lifted(Resource::Fsize, || wire::trace::append(file.as_fd(), &lines))
            }
            // If Spry has gone, the next request finds out.
            None => _ = spry::tell(Ask::Trace(lines), None),
        }
    }
}
