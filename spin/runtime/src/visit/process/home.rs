//! Home's side of a process visit: sending the process, waiting, and taking it back.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use prost::bytes::Bytes;
use wire::delta::{Child, Delta};
use wire::local::{Empty, Move};

use super::errand::{self, Server};
use super::{confinement, delta, failure, plant, vet, withheld};
use crate::codec::Wire;
use crate::events::{Event, announce};
use crate::guest::Task;
use crate::guest::action::{Missed, Visit};
use crate::guest::migration::mapped_files::MappedFiles;
use crate::guest::migration::report::Report;
use crate::memory::watch;
use crate::platform::sys::Errno;
use crate::spry::{self, Answer, Ask};

/// How long a visit may keep a signal or another thread waiting.
const TIME_SLICE: Duration = Duration::from_millis(10);

/// Returns when the process is back, with other registers, or has failed to leave.
pub fn visit_peer(task: &mut Task, visit: &mut Visit, serve: Server) -> Result<Report, Missed> {
    task.passed_hook = None;
    announce(task, Event::Leaving { to: &visit.to, cause: &visit.cause });
    let report =
        there_and_back(task, visit, serve).map_err(|error| failure::missed(task, &visit.to, &error))?;
    let peer = task.process.role.home().peers.get(&visit.to);
    (peer.attempts, peer.yields, peer.outage) = (0, 0, None);
    Ok(report)
}

fn there_and_back(task: &mut Task, visit: &mut Visit, serve: Server) -> Result<Report> {
    let (to, started) = (&*visit.to, (task.cpu.rip, task.cpu.gpr));
    let newest_file = task.process.memory.newest_file();
    let home = task.process.role.home();
    if home.mapped_files.have_changed() {
        home.peers.forget_twins();
    }
    let first =
        home.peers.get(to).twin.is_none_or(|twin| twin.newest_file < newest_file && !twin.is_inherited);
    if first {
        spry::reach(to, visit.insist)?;
        home.mapped_files = MappedFiles::list().map_err(|error| failure::unfit(error.into()))?;
        equip().map_err(failure::unfit)?;
    }
    let mut delta = delta::depart(task, to, visit.cause.clone(), None, first)?;
    (delta.resolution, delta.recipient) = (visit.resolution.to_wire(), visit.recipient.take());
    let mut arrival = match round_trip(task, to, &mut delta, first) {
        Ok(arrival) => arrival,
        Err(error) => return failure::turn_back(task, to, delta, &error).and(Err(error)),
    };
    let refused = || format!("refused the process's state from {to}");
    let mut received = vet::decode(&arrival.delta).with_context(refused)?;
    while received.errand.is_some() {
        let lost =
            |error| anyhow!("the visit to {to} failed after a system call had been made for it: {error:#}");
        let answer =
            errand::answer(task, to, &mut delta, received, serve).map_err(|error| anyhow!("{error:#}"))?;
        arrival = send(task, to, answer).and_then(|()| await_return(task, to)).map_err(lost)?;
        received = vet::decode(&arrival.delta).with_context(refused)?;
    }
    let peer = task.process.role.home().peers.get(to);
    peer.receipt = arrival.kept;
    // An errand may have changed something that no delta carries.
    let is_outdated = peer.twin.is_none();
    let vetted = task.process.vet(to, &delta, received).with_context(refused)?;
    announce(task, Event::Received { from: to, delta: &vetted.delta, bytes: arrival.delta.len() });
    let mut report = delta::arrive(task, to, vetted).with_context(refused)?;
    task.process.role.home().peers.get(to).twin.take_if(|_| is_outdated);
    task.process.role.home().withheld.note_needs(&report.needs_withheld);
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
        plant::plant(task, to).with_context(|| format!("cannot move to {to}"))?;
    }
    let known = task.process.role.home().peers.get(to).twin.expect("it has been planted");
    let (pid, process) = (task.process.pid, &task.process.tracer.process);
    delta.child = known.is_inherited.then(|| Child { pid, process: process.clone() });
    let bytes = delta::complete(task, delta, known)?;
    let length = bytes.len();
    send(task, to, bytes)?;
    announce(task, Event::Sent { to, delta, bytes: length, first });
    await_return(task, to)
}

fn send(task: &mut Task, to: &str, delta: Bytes) -> Result<()> {
    let kept = task.process.role.home().peers.get(to).receipt;
    spry::tell(Ask::Move(Move { domain: to.to_owned(), delta, kept, snapshot: Vec::new() }), None)
}

fn await_return(task: &mut Task, to: &str) -> Result<Move> {
    let mut answer = next_answer(task)?;
    if let Answer::Acting(_) = answer {
        spry::tell(Ask::Consent(Empty {}), None)?;
        // From here on the visit cannot be taken back, so no error is survived.
        let unsure =
            |error| anyhow!("the visit to {to} failed, and may have changed something there: {error}");
        answer = next_answer(task).map_err(|error| unsure(confinement::with_remedy(error)))?;
    }
    let Answer::Move(arrival) = answer else { return Err(spry::unexpected()) };
    Ok(arrival)
}

fn next_answer(task: &mut Task) -> Result<Answer> {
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
