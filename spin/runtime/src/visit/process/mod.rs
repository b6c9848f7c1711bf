//! Moving the process between home and its twins.
//!
//! Exactly one copy runs. The one that leaves first *redacts* itself: it takes every labelled byte
//! out of its memory and registers. Only then does it look at what has changed, so no bug in
//! comparing or copying pages can send a secret. The one that arrives applies the changes and puts
//! back the labelled bytes that it holds; the rest stay holes.

mod delta;
mod destination;
mod failure;
mod fork;
mod redact;
mod resident;
mod twin;
mod vet;
mod withheld;

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use prost::Message;
use wire::delta::{Child, Delta};
use wire::local::{Empty, Failure, Move};

use self::delta::Arrival;
pub use self::destination::{
    ask_home_for, check_exposure, fetch_for_reader, go_to_bytes, go_to_heap, seek_bytes,
};
pub use self::failure::{end_outage, miss_lost_bytes, report_outage};
pub use self::fork::{inherit_twins, prepare_fork};
pub use self::withheld::fetch_withheld;
use crate::codec::Wire;
use crate::events::{Event, announce};
use crate::guest::Task;
use crate::guest::action::{Missed, Visit};
use crate::guest::migration::mapped_files::MappedFiles;
use crate::guest::migration::report::Report;
use crate::memory::watch;
use crate::platform::sys::{self, Errno};
use crate::spry::{self, Answer, Ask};
use crate::stderr;

/// How long a visit may keep a signal or another thread waiting.
const TIME_SLICE: Duration = Duration::from_millis(10);

/// In a twin. Returns when the process is next in this domain.
pub fn go_home(task: &mut Task, cause: String) {
    task.passed_hook = None;
    announce(task, Event::Leaving { to: &task.process.view.home.clone(), cause: &cause });
    leave(task, cause, None)
        .and_then(|()| wait_for_visit(task))
        .unwrap_or_else(|error| abandon(task, &error));
}

/// At home. Returns when the process is back, with other registers, or has failed to leave.
pub fn visit_peer(task: &mut Task, visit: &mut Visit) -> Result<Report, Missed> {
    task.passed_hook = None;
    announce(task, Event::Leaving { to: &visit.to, cause: &visit.cause });
    let report = there_and_back(task, visit).map_err(|error| failure::missed(task, &visit.to, &error))?;
    let home = task.process.migration.home();
    home.attempts.remove(&visit.to);
    home.outages.remove(&visit.to);
    Ok(report)
}

/// Ends a process whose state or whose Spry is lost.
pub fn abandon(task: &mut Task, error: &anyhow::Error) -> ! {
    let message = format!("{error:#}");
    if task.process.is_abroad() {
        let _ = spry::tell(Ask::Stop(Failure { message }), None);
        sys::exit(crate::FAILURE);
    }
    announce(task, Event::Stop { reason: &message, function: None });
    stderr::fatal(&message)
}

fn there_and_back(task: &mut Task, visit: &mut Visit) -> Result<Report> {
    let (to, started) = (&*visit.to, (task.cpu.rip, task.cpu.gpr));
    let newest_file = task.process.memory.newest_file();
    let home = task.process.migration.home();
    if home.mapped_files.have_changed() {
        home.twins.clear();
    }
    let first = home.twins.get(to).is_none_or(|twin| twin.newest_file < newest_file && !twin.is_inherited);
    if first {
        spry::reach(to, visit.insist)?;
        home.mapped_files = MappedFiles::list().map_err(|error| failure::unfit(error.into()))?;
        equip().map_err(failure::unfit)?;
    }
    let mut delta = delta::depart(task, to, visit.cause.clone(), None, first)?;
    (delta.resolution, delta.recipient) = (visit.resolution.to_wire(), visit.recipient.take());
    let arrival = match round_trip(task, to, &mut delta, first) {
        Ok(arrival) => arrival,
        Err(error) => return failure::turn_back(task, to, delta, &error).and(Err(error)),
    };
    let receipts = &mut task.process.migration.home().receipts;
    match arrival.kept {
        Some(receipt) => receipts.insert(to.to_owned(), receipt),
        None => receipts.remove(to),
    };
    let refused = || format!("refused the process's state from {to}");
    let vetted = task.process.vet(to, &delta, &arrival.delta).with_context(refused)?;
    announce(task, Event::Received { from: to, delta: &vetted.delta, bytes: arrival.delta.len() });
    let mut report = delta::arrive(task, to, vetted).with_context(refused)?;
    task.process.migration.home().withheld.note_needs(&report.needs_withheld);
    if report.needs_shared_memory && (task.cpu.rip, task.cpu.gpr) == started {
        report.stop = Some(format!(
            "an instruction needs both shared memory or a resident heap, which stays at home, and bytes that stay in {to}"
        ));
    }
    Ok(report)
}

/// Gets the descriptors that moving takes. After `depart` has begun, a lack of them could not be survived.
fn equip() -> Result<()> {
    spry::fetch_pagemap()?;
    match watch::open() {
        Err(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => Err(std::io::Error::from(errno).into()),
        // Any other fault is the host's, and `depart` names it.
        _ => Ok(()),
    }
}

/// Sends the process to its twin, and waits for it to come back.
fn round_trip(task: &mut Task, to: &str, delta: &mut Delta, first: bool) -> Result<Move> {
    if first {
        twin::plant(task, to).with_context(|| format!("cannot move to {to}"))?;
    }
    let home = task.process.migration.home();
    let (known, kept) = (home.twins[to], home.receipts.get(to).copied());
    let (pid, process) = (task.process.pid, &task.process.tracer.process);
    delta.child = known.is_inherited.then(|| Child { pid, process: process.clone() });
    let bytes = delta::complete(task, delta, known)?;
    let length = bytes.len();
    spry::tell(Ask::Move(Move { domain: to.to_owned(), delta: bytes, kept, snapshot: Vec::new() }), None)?;
    announce(task, Event::Sent { to, delta, bytes: length, first });
    let mut answer = wait_for_return(task)?;
    if let Answer::Acting(_) = answer {
        spry::tell(Ask::Consent(Empty {}), None)?;
        // From here on the visit cannot be taken back, so no error is survived.
        let unsure =
            |error| anyhow!("the visit to {to} failed, and may have changed something there: {error}");
        answer = wait_for_return(task).map_err(unsure)?;
    }
    let Answer::Move(arrival) = answer else { return Err(spry::unexpected()) };
    Ok(arrival)
}

fn wait_for_return(task: &mut Task) -> Result<Answer> {
    loop {
        let recall = || match task.next_handler().is_some() || task.process.is_wanted() {
            true => spry::tell(Ask::Recall(Empty {}), None),
            false => Ok(()),
        };
        match spry::await_answer(TIME_SLICE, recall)?.0 {
            Answer::Need(need) => withheld::supply(task, &need.places)?,
            answer => return Ok(answer),
        }
    }
}

/// `recipient` is a domain to seal bytes for.
fn leave(task: &mut Task, cause: String, recipient: Option<&str>) -> Result<()> {
    let home = task.process.view.home.clone();
    let mut delta = delta::depart(task, &home, cause, recipient, false)?;
    let deferred = std::mem::take(&mut task.process.migration.deferred);
    let twin = task.process.migration.twin().context("only a twin goes home")?;
    delta.report = Some(Report { deferred, ..std::mem::take(&mut twin.report) }.to_wire());
    let known = twin.home;
    let snapshot = task.process.secrets.held.as_ref().map(Message::encode_to_vec).unwrap_or_default();
    let bytes = delta::complete(task, &mut delta, known)?;
    announce(task, Event::Sent { to: &home, delta: &delta, bytes: bytes.len(), first: false });
    spry::tell(Ask::Move(Move { domain: home, delta: bytes, snapshot, kept: None }), None)
}

/// Returns when there is a visit on which the program is to run.
fn wait_for_visit(task: &mut Task) -> Result<()> {
    loop {
        let arrival = match spry::await_visit()? {
            (Answer::Move(arrival), _) => arrival,
            (Answer::Fork(_), connection) => {
                fork::fork_twin(task, connection)?;
                continue;
            }
            _ => return Err(spry::unexpected()),
        };
        let (home, mut delta) = (task.process.view.home.clone(), Delta::decode(arrival.delta.clone())?);
        if let Some(Child { pid, process }) = delta.child.take() {
            (task.process.pid, task.process.tracer.process) = (pid, process);
            announce(task, Event::Woken { is_traced: task.process.tracer.is_on });
        }
        announce(task, Event::Received { from: &home, delta: &delta, bytes: arrival.delta.len() });
        let recipient = delta.recipient.take();
        delta::arrive(task, &home, Arrival::new(delta)?)?;
        task.linger.arrived();
        // The program gets to run before a recall counts, however long arriving took. Home asks again.
        task.tcb.caught().iter().for_each(|signal| _ = task.tcb.take_caught(signal));
        let Some(recipient) = recipient else { return Ok(()) };
        leave(task, format!("bytes for {recipient}"), Some(&recipient))?;
    }
}
