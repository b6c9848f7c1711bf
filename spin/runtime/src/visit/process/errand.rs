//! The messages of an [errand](crate::syscall::errand). They go the way of moves, but the process stays abroad.
//!
//! An errand cannot be undone, and home has none of what the twin did before it. So the visit cannot be lost after one.

use anyhow::{Context, Result};
use prost::Message;
use prost::bytes::Bytes;
use wire::delta::{Delta, Errand};
use wire::local::Move;

use super::{abandon, delta};
use crate::codec::Wire;
use crate::guest::migration::report::Report;
use crate::guest::served_call::Resolution;
use crate::guest::{Task, stack};
use crate::spry::{self, Answer, Ask};

/// How an errand ends.
pub enum Served {
    Made(Errand),
    /// The call is on a resource of the twin's own domain.
    Resolved(Resolution),
}

/// Has home make the call, after doing what the twin's report asks.
pub type Server<'a> = &'a mut dyn FnMut(&mut Task, Errand, Report) -> Served;

/// In a twin. Gives the call's result and outputs, unless home has only resolved it.
pub fn send_errand(task: &mut Task, errand: Errand) -> Option<Errand> {
    exchange(task, errand).unwrap_or_else(|error| abandon(task, &error))
}

fn exchange(task: &mut Task, errand: Errand) -> Result<Option<Errand>> {
    let twin = task.process.role.twin();
    (twin.has_acted, twin.has_sent_errand) = (true, true);
    let delta = Delta {
        errand: Some(Errand { stack: stack::backtrace(task), ..errand }),
        descriptors: delta::descriptors(&task.process),
        report: Some(delta::take_report(&mut task.process)),
        ..Delta::default()
    };
    let (domain, delta) = (task.process.view.home.clone(), delta.encode_to_vec().into());
    spry::tell(Ask::Errand(Move { domain, delta, ..Move::default() }), None)?;
    let (Answer::Move(answer), _) = spry::await_visit()? else { return Err(spry::unexpected()) };
    let Delta { errand, descriptors, resolution, .. } = Delta::decode(answer.delta)?;
    delta::adopt_descriptors(&mut task.process, descriptors)?;
    task.process.migration.resolution = Wire::from_wire(resolution)?;
    Ok(errand)
}

/// At home. Gives the answer, which also brings `sent` up to date for vetting the twin's next message.
pub(super) fn answer(
    task: &mut Task,
    to: &str,
    sent: &mut Delta,
    asked: Delta,
    serve: Server,
) -> Result<Bytes> {
    let refused = || format!("refused a system call from {to}");
    let (errand, descriptors, report) = task.process.vet_errand(to, sent, asked).with_context(refused)?;
    delta::adopt_descriptors(&mut task.process, descriptors).with_context(refused)?;
    let (errand, resolution) = match serve(task, errand, report) {
        Served::Made(errand) => (Some(errand), None),
        Served::Resolved(resolution) => (None, Some(resolution.to_wire())),
    };
    (sent.descriptors, sent.resolution) = (delta::descriptors(&task.process), resolution.clone());
    Ok(Delta { errand, resolution, descriptors: sent.descriptors.clone(), ..Delta::default() }
        .encode_to_vec()
        .into())
}
