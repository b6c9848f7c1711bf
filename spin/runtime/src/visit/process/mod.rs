//! Moving the process between home and its twins.
//!
//! Exactly one copy runs. The one that leaves first *redacts* itself: it takes every labelled byte
//! out of its memory and registers. Only then does it look at what has changed, so no bug in
//! comparing or copying pages can send a secret. The one that arrives applies the changes and puts
//! back the labelled bytes that it holds; the rest stay holes.

mod delta;
mod destination;
mod failure;
mod redact;
mod twin;
mod vet;

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use prost::Message;
use serde_json::json;
use wire::delta::{Delta, Report};
use wire::local::{Empty, Failure, Move};

pub use self::destination::{ask_home_for, fetch_for_reader, go_to_bytes, seek_bytes};
pub use self::failure::{Missed, end_outage, report_outage};
use super::report;
use crate::guest::Task;
use crate::guest::migration::mapped_files::MappedFiles;
use crate::memory::watch;
use crate::platform::sys::{self, Errno};
use crate::spry::{self, Answer, Ask};
use crate::{stderr, study, trace};

/// How long a visit may keep a signal or another thread waiting.
const TIME_SLICE: Duration = Duration::from_millis(10);

/// In a twin. Returns when the process is next in this domain.
pub fn go_home(task: &mut Task, cause: String) {
    task.passed_hook = None;
    task.process.migration.predictor.leaving(false);
    study::on_move(task, &task.process.view.home.clone(), &cause);
    leave(task, cause).and_then(|()| wait_for_visit(task)).unwrap_or_else(|error| abandon(task, &error));
}

/// Returns when the process is next in this domain. Every move starts or ends at home.
/// After a success the registers have been replaced, so the caller must go straight back to the run loop.
/// A caller that has no way to go on without the visit may `insist`, and so wait longer.
pub fn try_move(task: &mut Task, to: &str, cause: String, insist: bool) -> Result<(), Missed> {
    if task.process.is_abroad() {
        go_home(task, cause);
        return Ok(());
    }
    task.passed_hook = None;
    study::on_move(task, to, &cause);
    let visited = visit_peer(task, to, cause, insist);
    let migration = &mut task.process.migration;
    (migration.resolution, migration.recipient) = (None, None);
    let report = visited.map_err(|error| failure::missed(task, to, &error))?;
    task.process.migration.attempts.remove(to);
    task.process.migration.outages.remove(to);
    task.report = Some((to.to_owned(), report));
    Ok(())
}

/// Ends a process whose state or whose Spry is lost.
pub fn abandon(task: &Task, error: &anyhow::Error) -> ! {
    let message = format!("{error:#}");
    if task.process.is_abroad() {
        let _ = spry::tell(Ask::Stop(Failure { message }), None);
        sys::exit(crate::FAILURE);
    }
    trace::event(task, "stop", || json!({ "reason": message }));
    stderr::fatal(&message)
}

fn visit_peer(task: &mut Task, to: &str, cause: String, insist: bool) -> Result<Report> {
    destination::check_exclusive(task, to);
    let (home, started) = (task.process.view.home.clone(), (task.cpu.rip, task.cpu.gpr));
    if task.process.migration.mapped_files.have_changed() {
        task.process.migration.forget_twins();
    }
    let newest_file = task.process.memory.newest_file();
    let first = task.process.migration.others.get(to).is_none_or(|twin| twin.newest_file < newest_file);
    if first {
        spry::reach(to, insist)?;
        task.process.migration.mapped_files =
            MappedFiles::list().map_err(|error| failure::unfit(error.into()))?;
        equip().map_err(failure::unfit)?;
    }
    let mut delta = delta::depart(task, to, cause)?;
    let arrival = match round_trip(task, to, &mut delta, first) {
        Ok(arrival) => arrival,
        Err(error) => return failure::turn_back(task, to, delta, &error).and(Err(error)),
    };
    match arrival.kept {
        Some(receipt) => task.process.migration.receipts.insert(to.to_owned(), receipt),
        None => task.process.migration.receipts.remove(to),
    };
    let mut delta = task.process.vet(to, &delta, &arrival.delta)?;
    trace::migration(task, to, &home, &delta, arrival.delta.len(), false);
    let report = delta.report.take().unwrap_or_default();
    delta::arrive(task, to, delta).with_context(|| format!("refused the process's state from {to}"))?;
    if report.needs_shared_memory && (task.cpu.rip, task.cpu.gpr) == started {
        report::stop(
            task,
            &format!(
                "an instruction needs both shared memory, which stays at home, and bytes that stay in {to}"
            ),
        );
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
    let (bytes, kept) = (delta::complete(task, delta, to)?, task.process.migration.receipts.get(to).copied());
    let length = bytes.len();
    spry::tell(Ask::Move(Move { domain: to.to_owned(), delta: bytes, kept, snapshot: Vec::new() }), None)?;
    trace::migration(task, &task.process.view.home.clone(), to, delta, length, first);
    let mut answer = wait_for_return(task)?;
    if let Answer::Acting(_) = answer {
        spry::tell(Ask::Consent(Empty {}), None)?;
        // From here on the visit cannot be taken back, so no setback is survived.
        let unsure =
            |error| anyhow!("the visit to {to} failed, and may have changed something there: {error}");
        answer = wait_for_return(task).map_err(unsure)?;
    }
    let Answer::Move(arrival) = answer else { return Err(spry::unexpected()) };
    Ok(arrival)
}

fn wait_for_return(task: &mut Task) -> Result<Answer> {
    let recall = || match task.next_handler().is_some() || task.process.is_wanted() {
        true => spry::tell(Ask::Recall(Empty {}), None),
        false => Ok(()),
    };
    Ok(spry::await_answer(TIME_SLICE, recall)?.0)
}

fn leave(task: &mut Task, cause: String) -> Result<()> {
    let home = task.process.view.home.clone();
    let mut delta = delta::depart(task, &home, cause)?;
    let snapshot = task.process.secrets.held.as_ref().map(Message::encode_to_vec).unwrap_or_default();
    let bytes = delta::complete(task, &mut delta, &home)?;
    trace::migration(task, &task.process.view.domain.clone(), &home, &delta, bytes.len(), false);
    spry::tell(Ask::Move(Move { domain: home, delta: bytes, snapshot, kept: None }), None)
}

/// Returns when there is a visit on which the program is to run.
fn wait_for_visit(task: &mut Task) -> Result<()> {
    loop {
        let Answer::Move(arrival) = spry::await_visit()? else { return Err(spry::unexpected()) };
        let (home, delta) = (task.process.view.home.clone(), Delta::decode(arrival.delta.clone())?);
        trace::migration(task, &home, &task.process.view.domain.clone(), &delta, arrival.delta.len(), false);
        delta::arrive(task, &home, delta)?;
        // The program gets to run before a recall counts, however long arriving took. Home asks again.
        task.tcb.caught().iter().for_each(|signal| _ = task.tcb.take_caught(signal));
        let Some(recipient) = &task.process.migration.recipient else { return Ok(()) };
        leave(task, format!("bytes for {recipient}"))?;
    }
}
