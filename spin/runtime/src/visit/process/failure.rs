//! Going on when a peer cannot be visited.
//!
//! A visit counts only once its result has arrived. Until then home can take back what it redacted and stand
//! where it stood, unless it has consented to something that cannot be undone.

use anyhow::{Result, anyhow};
use wire::delta::Delta;
use wire::local::request_error::Next;

use super::{abandon, confinement};
use crate::events::{Event, announce};
use crate::guest::Task;
use crate::guest::action::Missed;
use crate::guest::role::Peer;
use crate::platform::erasing::traceless;
use crate::platform::sys::Errno;
use crate::spry::{self, Incident, RequestError};
use crate::stderr;

/// How many visits to one domain may come to nothing in a row.
const ATTEMPTS: u32 = 4;

/// A first visit that came to nothing for a reason at home, such as a lack of descriptors or processes.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
struct Unfit {
    errno: Errno,
    reason: String,
}

/// Lets the process outlive an error in a step that has changed nothing.
pub(super) fn unfit(error: anyhow::Error) -> anyhow::Error {
    if error.is::<RequestError>() {
        return error;
    }
    let errno = error.downcast_ref().and_then(Errno::from_io_error);
    let remedy = match errno {
        Some(Errno::MFILE) => "; it needs two free descriptors, so raise `ulimit -n`",
        Some(Errno::AGAIN) => "; it needs one more process, so raise `ulimit -u`",
        _ => "",
    };
    // To the program, EAGAIN would mean that it should poll.
    let errno =
        errno.map_or(Errno::HOSTDOWN, |errno| if errno == Errno::AGAIN { Errno::NOMEM } else { errno });
    Unfit { errno, reason: format!("the process cannot make a first visit: {error:#}{remedy}") }.into()
}

/// Undoes `depart`.
pub(super) fn turn_back(task: &mut Task, to: &str, delta: Delta, error: &anyhow::Error) -> Result<()> {
    let is_lost = error.downcast_ref::<RequestError>().is_some_and(|it| it.next == Next::Forget);
    let (process, mut labelling) = (&mut *task.process, delta.labelling.unwrap_or_default());
    for class in labelling.classes.iter_mut().filter(|class| class.is_held_by(to)) {
        if class.parcel.is_empty() && is_lost {
            class.lost = true;
        } else if !class.parcel.is_empty() && class.sealer.is_empty() {
            class.holder = process.view.domain.clone();
        }
    }
    let peer = process.role.home().peers.get(to);
    (peer.twin, peer.receipt) = (None, peer.receipt.filter(|_| !is_lost));
    // The thread's own registers were never redacted: the delta has a copy.
    traceless(|| process.refill(labelling, &mut task.cpu.flatten()))
}

/// Decides what comes of an error on the way to a peer. Any but a `RequestError` or `Unfit` ends the process.
pub(super) fn missed(task: &mut Task, to: &str, error: &anyhow::Error) -> Missed {
    if let Some(Unfit { errno, reason }) = error.downcast_ref() {
        spry::notify(Incident::Failure, to, reason);
        return Missed::Unfit(*errno, reason.clone());
    }
    let Some(RequestError { next, reason }) = error.downcast_ref() else { abandon(task, error) };
    if *next == Next::Yield {
        return confinement::yield_to_threads(task, to, reason);
    }
    let Peer { attempts, loss, .. } = task.process.role.home().peers.get(to);
    if *next == Next::Forget {
        *loss = Some(reason.clone());
    }
    *attempts += 1;
    match next {
        Next::Retry | Next::Forget if *attempts < ATTEMPTS => Missed::Again,
        Next::Retry | Next::Forget | Next::Fail | Next::Yield => {
            *attempts = 0;
            // To Spry, each of those attempts may have looked routine.
            if *next == Next::Retry {
                spry::notify(Incident::Failure, to, reason);
            }
            Missed::Down(reason.clone())
        }
        Next::Stop => abandon(task, &anyhow!("the visit to {to} failed: {reason}")),
    }
}

/// For bytes that no visit can bring back. Spry is told, since it gets no request.
pub fn miss_lost_bytes(task: &mut Task, peer: &str) -> String {
    let home = task.process.role.home();
    let reason = match &home.peers.get(peer).loss {
        Some(loss) => format!("{loss}; reload or restart the program"),
        None => format!(
            "{peer} no longer has the bytes that this process left there; unless it revoked them, reload or restart the program"
        ),
    };
    home.degradations.add(peer, None, reason.clone());
    spry::notify(Incident::Failure, peer, &reason);
    reason
}

/// A peer has answered, so its next outage is news.
pub fn end_outage(task: &mut Task, peer: &str) {
    task.process.role.home().peers.get(peer).outage = None;
}

/// Says why a call fails, unless the last message said the same. An outage would otherwise flood the log.
pub fn report_outage(task: &mut Task, call: &str, peer: &str, reason: String) {
    announce(task, Event::Outage { call, peer, reason: &reason });
    let told = &mut task.process.role.home().peers.get(peer).outage;
    if told.as_ref() != Some(&reason) {
        stderr::say(&format!("{call} fails without {peer}: {reason}"));
        *told = Some(reason);
    }
}
