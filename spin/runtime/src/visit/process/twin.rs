//! A twin's side of a process visit: arriving, and going home.

use anyhow::Result;
use prost::Message;
use taint::Run;
use wire::delta::{Child, Delta};
use wire::local::Move;

use super::delta::{self, Arrival};
use super::{abandon, fork};
use crate::events::{Event, announce};
use crate::guest::Task;
use crate::guest::migration::report::Wanted;
use crate::platform::signal::Set;
use crate::secrets::may_read;
use crate::spry::{self, Answer, Ask};

/// Returns when the process is next in this domain.
pub fn go_home(task: &mut Task, cause: String) {
    task.passed_hook = None;
    announce(task, Event::Leaving { to: &task.process.view.home.clone(), cause: &cause });
    let returned = leave(task, cause, None).and_then(|()| wait_for_visit(task));
    returned.unwrap_or_else(|error| abandon(task, &error));
}

/// `recipient` is a domain to seal bytes for.
fn leave(task: &mut Task, cause: String, recipient: Option<&str>) -> Result<()> {
    let home = task.process.view.home.clone();
    let mut delta = delta::depart(task, &home, cause, recipient, false)?;
    delta.report = Some(delta::take_report(&mut task.process));
    let known = task.process.role.twin().home;
    let snapshot = task.process.secrets.held.as_ref().map(Message::encode_to_vec).unwrap_or_default();
    let bytes = delta::complete(task, &mut delta, known)?;
    announce(task, Event::Sent { to: &home, delta: &delta, bytes: bytes.len(), first: false });
    spry::tell(Ask::Move(Move { domain: home, delta: bytes, snapshot, kept: None }), None)
}

/// Returns when there is a visit on which the program is to run.
pub(super) fn wait_for_visit(task: &mut Task) -> Result<()> {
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
        task.tcb.take_all(Set::ALL).for_each(drop);
        let Some(recipient) = recipient else { return Ok(()) };
        leave(task, format!("bytes for {recipient}"), Some(&recipient))?;
    }
}

/// Has home fetch holes that this domain may read. Says whether there are any, which at home there never are.
pub fn ask_home_for(task: &mut Task, runs: &[Run]) -> bool {
    let (view, reader) = (&task.process.view, task.process.view.domain.clone());
    let allowed = may_read(view, &reader, &task.process.secrets.names_in(runs));
    let holder = task.process.secrets.holders(runs).pop_first().filter(|_| allowed);
    task.process.role.if_twin().is_some_and(|twin| {
        twin.report.wanted = holder.map(|(holder, lost)| Wanted { holder, reader, lost });
        twin.report.wanted.is_some()
    })
}
