//! Home's side of a process visit: sending the process, waiting, and taking it back.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use wire::delta::{Child, Delta};
use wire::local::{Empty, Move};

use super::{delta, failure, plant, withheld};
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
pub fn visit_peer(task: &mut Task, visit: &mut Visit) -> Result<Report, Missed> {
    task.passed_hook = None;
    announce(task, Event::Leaving { to: &visit.to, cause: &visit.cause });
    let report = there_and_back(task, visit).map_err(|error| failure::missed(task, &visit.to, &error))?;
    let peer = task.process.role.home().peers.get(&visit.to);
    (peer.attempts, peer.outage) = (0, None);
    Ok(report)
}

fn there_and_back(task: &mut Task, visit: &mut Visit) -> Result<Report> {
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
    let arrival = match round_trip(task, to, &mut delta, first) {
        Ok(arrival) => arrival,
        Err(error) => return failure::turn_back(task, to, delta, &error).and(Err(error)),
    };
    task.process.role.home().peers.get(to).receipt = arrival.kept;
    let refused = || format!("refused the process's state from {to}");
    let vetted = task.process.vet(to, &delta, &arrival.delta).with_context(refused)?;
    announce(task, Event::Received { from: to, delta: &vetted.delta, bytes: arrival.delta.len() });
    let mut report = delta::arrive(task, to, vetted).with_context(refused)?;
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
    let peer = task.process.role.home().peers.get(to);
    let (known, kept) = (peer.twin.expect("it has been planted"), peer.receipt);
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
