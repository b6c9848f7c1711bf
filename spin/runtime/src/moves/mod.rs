//! Moving the process between home and its twins.
//!
//! Exactly one copy runs. The one that leaves first *redacts* itself: it takes every labelled byte
//! out of its memory and registers. Only then does it look at what has changed, so no bug in
//! comparing or copying pages can send a secret. The one that arrives applies the changes and puts
//! back the labelled bytes that it holds; the rest stay holes.

mod delta;
mod destination;
mod redact;
mod twin;
mod vet;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result};
use prost::Message;
use serde_json::json;
use wire::delta::{Delta, Errand, Report};
use wire::local::{Empty, Failure, Move};

use crate::machine::sys;
use crate::report;
use crate::spry::{self, Answer, Ask};
use crate::task::Task;

/// The cause of a move home to touch a shared mapping.
pub const SHARED_MEMORY: &str = "shared memory";
/// How long a visit may keep a signal or another thread waiting.
const TIME_SLICE: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Journey {
    /// Raised by every move.
    epoch: u64,
    /// At home, each twin; in a twin, home.
    others: BTreeMap<String, Known>,
    /// For the system call that the process is moving for.
    pub errand: Option<Errand>,
    pub report: Report,
    pub threads_at_home: bool,
    /// Every domain that this memory has been in, a parent's visits included.
    visited: BTreeSet<String>,
    /// The reader that the twin on this visit is to hand bytes over to.
    heir: Option<String>,
    /// What to add to this host's monotonic clock, and the latest time that the program may have seen.
    clock_offset: u64,
    clock_floor: u64,
}

/// What another copy had when it last ran.
#[derive(Clone, Copy)]
struct Known {
    epoch: u64,
    layout_version: u64,
    keys: usize,
    newest_file: u64,
}

impl Journey {
    /// A reading of this host's monotonic clock, as the program is to see it.
    pub fn monotonic(&self, reading: u64) -> u64 {
        reading.wrapping_add(self.clock_offset).max(self.clock_floor)
    }

    /// The next visit to any domain plants a new twin.
    pub fn forget_twins(&mut self) {
        self.others.clear();
    }
}

impl Task {
    pub fn go_home(&mut self, cause: String) {
        self.travel(&self.process.view.home.clone(), cause);
    }

    /// Returns when the process is next in this domain. Every move starts or ends at home.
    pub fn travel(&mut self, to: &str, cause: String) {
        self.passed_hook = None;
        self.study_move(to, &cause);
        let outcome = if self.process.is_abroad() { self.return_home(cause) } else { self.visit(to, cause) };
        outcome.unwrap_or_else(|error| self.abandon(&error));
    }

    /// Ends a process whose state or whose Spry is lost.
    pub fn abandon(&self, error: &anyhow::Error) -> ! {
        let message = format!("{error:#}");
        if self.process.is_abroad() {
            let _ = spry::tell(Ask::Stop(Failure { message }), None);
            sys::exit(crate::FAILURE);
        }
        self.trace("stop", || json!({ "reason": message }));
        report::fatal(&message)
    }

    fn visit(&mut self, to: &str, cause: String) -> Result<()> {
        self.check_exclusive(to);
        let (home, started) = (self.process.view.home.clone(), (self.cpu.rip, self.cpu.gpr));
        let reserved = self.process.journey.errand.as_ref().and_then(|errand| errand.reserved);
        let mut delta = self.depart(to, cause)?;
        let mut replanted = false;
        let arrival = loop {
            let newest_file = self.process.memory.newest_file();
            let first = self.process.journey.others.get(to).is_none_or(|twin| twin.newest_file < newest_file);
            if first {
                self.plant(to).with_context(|| format!("cannot move to {to}"))?;
            }
            let bytes = self.complete(&mut delta, to)?;
            let length = bytes.len();
            spry::tell(Ask::Move(Move { domain: to.to_owned(), delta: bytes, snapshot: Vec::new() }), None)?;
            self.trace_move(&home, to, &delta, length, first);
            match self.wait_for_return().with_context(|| format!("the visit to {to} failed"))? {
                Answer::Move(arrival) => break arrival.delta,
                Answer::NoTwin(_) if !std::mem::replace(&mut replanted, true) => {
                    _ = self.process.journey.others.remove(to)
                }
                _ => return Err(spry::unexpected()),
            }
        };
        let mut delta = self.process.vet(to, &delta, &arrival)?;
        self.trace_move(to, &home, &delta, arrival.len(), false);
        let (report, cause) = (delta.report.take().unwrap_or_default(), std::mem::take(&mut delta.cause));
        self.arrive(to, delta).with_context(|| format!("refused the process's state from {to}"))?;
        self.conclude_reservation(reserved);
        if cause == SHARED_MEMORY && (self.cpu.rip, self.cpu.gpr) == started {
            self.stop(&format!(
                "an instruction needs both shared memory, which stays at home, and bytes that stay in {to}"
            ));
        }
        self.take_report(report);
        Ok(())
    }

    fn wait_for_return(&mut self) -> Result<Answer> {
        while !spry::is_speaking(TIME_SLICE) {
            if self.next_handler().is_some() || self.process.is_wanted() {
                spry::tell(Ask::Recall(Empty {}), None)?;
            }
        }
        Ok(spry::listen()?.0)
    }

    fn return_home(&mut self, cause: String) -> Result<()> {
        self.leave(cause)?;
        self.wait_for_visit()
    }

    fn leave(&mut self, cause: String) -> Result<()> {
        let home = self.process.view.home.clone();
        let mut delta = self.depart(&home, cause)?;
        let snapshot = self.process.secrets.held.as_ref().map(Message::encode_to_vec).unwrap_or_default();
        let bytes = self.complete(&mut delta, &home)?;
        let length = bytes.len();
        spry::tell(Ask::Move(Move { domain: home.clone(), delta: bytes, snapshot }), None)?;
        self.trace_move(&self.process.view.domain.clone(), &home, &delta, length, false);
        Ok(())
    }

    /// Returns when there is a visit on which the program is to run.
    fn wait_for_visit(&mut self) -> Result<()> {
        loop {
            let Answer::Move(arrival) = spry::listen()?.0 else { return Err(spry::unexpected()) };
            let (home, delta) = (self.process.view.home.clone(), Delta::decode(&*arrival.delta)?);
            self.trace_move(&home, &self.process.view.domain.clone(), &delta, arrival.delta.len(), false);
            self.arrive(&home, delta)?;
            // The program gets to run before a recall counts, however long arriving took. Home asks again.
            self.gate.caught().iter().for_each(|signal| _ = self.gate.take_caught(signal));
            let Some(heir) = &self.process.journey.heir else { return Ok(()) };
            self.leave(format!("bytes for {heir}"))?;
        }
    }
}
