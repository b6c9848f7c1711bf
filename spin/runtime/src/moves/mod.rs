//! Moving the process between home and its twins.
//!
//! Exactly one copy runs. The one that leaves first *redacts* itself: it takes every labelled byte
//! out of its memory and registers. Only then does it look at what has changed, so no bug in
//! comparing or copying pages can send a secret. The one that arrives applies the changes and puts
//! back the labelled bytes that it holds; the rest stay holes.

mod degraded;
mod delta;
mod destination;
mod habit;
mod mapped_files;
mod redact;
mod setback;
mod twin;
mod vet;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use prost::Message;
use serde_json::json;
use wire::delta::{Delta, Errand, Report};
use wire::local::{Empty, Failure, Move, Receipt};

use self::mapped_files::MappedFiles;
pub use self::setback::Missed;

use crate::machine::sys::{self, Errno};
use crate::memory::watch;
use crate::spry::{self, Answer, Ask};
use crate::stderr;
use crate::task::Task;

/// How long a visit may keep a signal or another thread waiting.
const TIME_SLICE: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Journey {
    /// Raised by every move.
    pub epoch: u64,
    /// At home, each twin; in a twin, home.
    others: BTreeMap<String, Known>,
    /// At home: the files that the twins have copies of.
    mapped_files: MappedFiles,
    /// At home: the snapshot that each domain keeps for the process.
    receipts: BTreeMap<String, Receipt>,
    /// By domain, since it was last visited: how many visits have come to nothing, and what the user was told.
    attempts: BTreeMap<String, u32>,
    outages: BTreeMap<String, String>,
    /// By domain, why the snapshot there was last lost.
    losses: BTreeMap<String, String>,
    pub degradations: degraded::Degradations,
    /// For the system call that the process is moving for.
    pub errand: Option<Errand>,
    pub report: Report,
    pub threads_at_home: bool,
    pub habits: habit::Habits,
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

    /// Notes that the twin is going home to touch a shared mapping, and gives the cause for the trace.
    pub fn need_shared_memory(&mut self) -> String {
        self.report.needs_shared_memory = true;
        "shared memory".to_owned()
    }

    /// The next visit to any domain plants a new twin.
    pub fn forget_twins(&mut self) {
        self.others.clear();
    }
}

impl Task {
    /// In a twin. Returns when the process is next in this domain.
    pub fn go_home(&mut self, cause: String) {
        self.passed_hook = None;
        self.process.journey.habits.leaving(false);
        self.study_move(&self.process.view.home.clone(), &cause);
        self.leave(cause).and_then(|()| self.wait_for_visit()).unwrap_or_else(|error| self.abandon(&error));
    }

    /// Returns when the process is next in this domain. Every move starts or ends at home.
    /// A caller that has no way to go on without the visit may `insist`, and so wait longer.
    pub fn try_travel(&mut self, to: &str, cause: String, insist: bool) -> Result<(), Missed> {
        if self.process.is_abroad() {
            self.go_home(cause);
            return Ok(());
        }
        self.passed_hook = None;
        self.study_move(to, &cause);
        let reserved = self.process.journey.errand.as_ref().and_then(|errand| errand.reserved);
        let visited = self.visit(to, cause, insist);
        self.conclude_reservation(reserved);
        let journey = &mut self.process.journey;
        (journey.errand, journey.heir) = (None, None);
        let report = visited.map_err(|error| self.missed(to, &error))?;
        self.process.journey.attempts.remove(to);
        self.process.journey.outages.remove(to);
        self.take_report(to, report);
        Ok(())
    }

    /// Ends a process whose state or whose Spry is lost.
    pub fn abandon(&self, error: &anyhow::Error) -> ! {
        let message = format!("{error:#}");
        if self.process.is_abroad() {
            let _ = spry::tell(Ask::Stop(Failure { message }), None);
            sys::exit(crate::FAILURE);
        }
        self.trace("stop", || json!({ "reason": message }));
        stderr::fatal(&message)
    }

    fn visit(&mut self, to: &str, cause: String, insist: bool) -> Result<Report> {
        self.check_exclusive(to);
        let (home, started) = (self.process.view.home.clone(), (self.cpu.rip, self.cpu.gpr));
        if self.process.journey.mapped_files.have_changed() {
            self.process.journey.forget_twins();
        }
        let newest_file = self.process.memory.newest_file();
        let first = self.process.journey.others.get(to).is_none_or(|twin| twin.newest_file < newest_file);
        if first {
            spry::reach(to, insist)?;
            self.process.journey.mapped_files =
                MappedFiles::list().map_err(|error| setback::unfit(error.into()))?;
            self.equip().map_err(setback::unfit)?;
        }
        let mut delta = self.depart(to, cause)?;
        let arrival = match self.round_trip(to, &mut delta, first) {
            Ok(arrival) => arrival,
            Err(error) => return self.turn_back(to, delta, &error).and(Err(error)),
        };
        match arrival.kept {
            Some(receipt) => self.process.journey.receipts.insert(to.to_owned(), receipt),
            None => self.process.journey.receipts.remove(to),
        };
        let mut delta = self.process.vet(to, &delta, &arrival.delta)?;
        self.trace_move(to, &home, &delta, arrival.delta.len(), false);
        let report = delta.report.take().unwrap_or_default();
        self.arrive(to, delta).with_context(|| format!("refused the process's state from {to}"))?;
        if report.needs_shared_memory && (self.cpu.rip, self.cpu.gpr) == started {
            self.stop(&format!(
                "an instruction needs both shared memory, which stays at home, and bytes that stay in {to}"
            ));
        }
        Ok(report)
    }

    /// Gets the descriptors that moving takes. After `depart` has begun, a lack of them could not be survived.
    fn equip(&mut self) -> Result<()> {
        spry::fetch_pagemap()?;
        match watch::open() {
            Err(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => {
                Err(std::io::Error::from(errno).into())
            }
            // Any other fault is the host's, and `depart` names it.
            _ => Ok(()),
        }
    }

    /// Sends the process to its twin, and waits for it to come back.
    fn round_trip(&mut self, to: &str, delta: &mut Delta, first: bool) -> Result<Move> {
        if first {
            self.plant(to).with_context(|| format!("cannot move to {to}"))?;
        }
        let (bytes, kept) = (self.complete(delta, to)?, self.process.journey.receipts.get(to).copied());
        let length = bytes.len();
        spry::tell(
            Ask::Move(Move { domain: to.to_owned(), delta: bytes, kept, snapshot: Vec::new() }),
            None,
        )?;
        self.trace_move(&self.process.view.home.clone(), to, delta, length, first);
        let mut answer = self.wait_for_return()?;
        if let Answer::Acting(_) = answer {
            spry::tell(Ask::Consent(Empty {}), None)?;
            // From here on the visit cannot be taken back, so no setback is survived.
            let unsure =
                |error| anyhow!("the visit to {to} failed, and may have changed something there: {error}");
            answer = self.wait_for_return().map_err(unsure)?;
        }
        let Answer::Move(arrival) = answer else { return Err(spry::unexpected()) };
        Ok(arrival)
    }

    fn wait_for_return(&mut self) -> Result<Answer> {
        let recall = || match self.next_handler().is_some() || self.process.is_wanted() {
            true => spry::tell(Ask::Recall(Empty {}), None),
            false => Ok(()),
        };
        Ok(spry::await_answer(TIME_SLICE, recall)?.0)
    }

    fn leave(&mut self, cause: String) -> Result<()> {
        let home = self.process.view.home.clone();
        let mut delta = self.depart(&home, cause)?;
        let snapshot = self.process.secrets.held.as_ref().map(Message::encode_to_vec).unwrap_or_default();
        let bytes = self.complete(&mut delta, &home)?;
        self.trace_move(&self.process.view.domain.clone(), &home, &delta, bytes.len(), false);
        spry::tell(Ask::Move(Move { domain: home, delta: bytes, snapshot, kept: None }), None)
    }

    /// Returns when there is a visit on which the program is to run.
    fn wait_for_visit(&mut self) -> Result<()> {
        loop {
            let Answer::Move(arrival) = spry::await_visit()? else { return Err(spry::unexpected()) };
            let (home, delta) = (self.process.view.home.clone(), Delta::decode(arrival.delta.clone())?);
            self.trace_move(&home, &self.process.view.domain.clone(), &delta, arrival.delta.len(), false);
            self.arrive(&home, delta)?;
            // The program gets to run before a recall counts, however long arriving took. Home asks again.
            self.gate.caught().iter().for_each(|signal| _ = self.gate.take_caught(signal));
            let Some(heir) = &self.process.journey.heir else { return Ok(()) };
            self.leave(format!("bytes for {heir}"))?;
        }
    }
}
