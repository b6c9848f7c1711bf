//! Keeping the process from a domain while a call has [traces](crate::summaries::traces) that the domain may not see.
//!
//! A twin has home make its system calls, as [errands](super::errand). If it must wait for another thread, it gives the visit
//! up, and home tries again when that thread has run. Any other need to leave stops the process.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::anyhow;
use wire::delta::Errand;
use wire::local::Empty;
use wire::local::request_error::Next;

use super::errand::send_errand;
use crate::guest::action::{Missed, Visit, stop};
use crate::guest::role::Peer;
use crate::guest::{Action, Process, Step, Task};
use crate::platform::sys;
use crate::secrets::{describe, may_read};
use crate::spry::{self, Ask, RequestError};

pub const REMEDY: &str =
    "allow `branches` only in a function that has no such need, or accept `branches: public` for the secret";
/// Home waits for its other threads so many times in a row, each twice as long, up to the longest. That makes 10 s.
const MOST_YIELDS: u32 = 22;
const SHORTEST: Duration = Duration::from_micros(125);
const LONGEST: Duration = Duration::from_secs(1);
/// How many of the shortest waits a visit allows for busy threads to come to a system call.
const MOST_PAUSES: u32 = 64;

/// The stop for something that the thread needs from another domain.
pub fn cannot_leave<T>(task: &Task, need: &str) -> Step<T> {
    let secrets = BTreeSet::from_iter(task.calls.iter().flat_map(|call| &call.traces));
    let (secrets, domain) = (describe(&task.process.view, secrets), &task.process.view.domain);
    stop(format!("the call has branched on {secrets}, and so cannot leave {domain} for {need}; {REMEDY}"))
}

/// The stop for traces that nothing will erase.
pub fn check_strays(Process { migration, view, .. }: &Process) -> Step {
    if migration.stray_traces.is_empty() {
        return Ok(());
    }
    let (secrets, domain) = (describe(view, &migration.stray_traces), &view.domain);
    stop(format!(
        "a call that had branched on {secrets} was left by a fork, a thread's exit or a jump that Spin cannot follow, so the process cannot leave {domain}; {REMEDY}"
    ))
}

/// On entry to a call that may come to have traces. It may have to give the visit up, so what cannot be undone goes home first.
pub fn settle_visit(task: &mut Task) -> Step {
    let is_unsettled =
        task.process.role.if_twin().is_some_and(|twin| twin.has_acted && twin.home_has_threads);
    if is_unsettled && !task.is_confined() {
        Err(Action::GoHome("a call that may branch".to_owned()))
    } else {
        Ok(())
    }
}

/// In a twin: ends the process, and tells home only why.
pub fn stop_in_place(task: &mut Task, reason: String) -> ! {
    task.process.role.twin().report.stop = Some(reason);
    send_errand(task, Errand::default());
    sys::exit(crate::FAILURE)
}

/// In a twin that has met another thread's lock.
pub fn give_up_visit(task: &mut Task) -> Step {
    if task.process.role.twin().has_sent_errand {
        return cannot_leave(task, "another thread, now that it has made a system call at home");
    }
    let _ = spry::tell(Ask::Blocked(Empty {}), None);
    sys::exit(0)
}

/// For a visit that has been given up, and cannot be tried again.
pub(super) fn with_remedy(error: anyhow::Error) -> anyhow::Error {
    let is_blocked = error.downcast_ref::<RequestError>().is_some_and(|it| it.next == Next::Yield);
    if is_blocked { anyhow!("{error}; {REMEDY}") } else { error }
}

/// At home, before a visit. The inner error says that it is to come to nothing, since another thread is in such a call.
pub fn clear_to_leave(
    task: &mut Task,
    Visit { to, cause, resolution, .. }: &Visit,
) -> Step<Result<(), Missed>> {
    let Process { view, migration, threads, .. } = &*task.process;
    if task.must_hide_from(to) {
        return cannot_leave(task, &format!("{cause} in {to}"));
    } else if !may_read(view, to, &migration.stray_traces) {
        check_strays(&task.process)?;
    }
    let mut hidden = BTreeSet::from_iter(threads.values().flat_map(|thread| &thread.traces));
    hidden.retain(|&secret| !may_read(view, to, [secret]));
    if hidden.is_empty() {
        return Ok(if resolution.is_none() { let_threads_rest(task, to) } else { Ok(()) });
    }
    let reason = format!("another thread waits in a call that has branched on {}", describe(view, hidden));
    Ok(Err(yield_to_threads(task, to, &reason)))
}

/// Giving a visit up costs a planting. A thread that is stopped in full flight may hold a lock, and one at rest seldom does.
fn let_threads_rest(task: &mut Task, to: &str) -> Result<(), Missed> {
    let Process { threads, role, .. } = &mut *task.process;
    let Some(pauses) = &mut role.home().peers.get(to).pauses else { return Ok(()) };
    if *pauses == MOST_PAUSES || threads.iter().all(|(&tid, thread)| tid == task.tid || thread.is_waiting) {
        *pauses = 0;
        return Ok(());
    }
    *pauses += 1;
    Err(pause(task, SHORTEST))
}

/// At home: lets the other threads run for a while, unless that has been no use.
pub(super) fn yield_to_threads(task: &mut Task, to: &str, reason: &str) -> Missed {
    let Peer { yields, pauses, .. } = task.process.role.home().peers.get(to);
    *pauses = Some(0);
    if *yields == MOST_YIELDS {
        *yields = 0;
        return Missed::Down(format!("{reason}, and has for 10 s; {REMEDY}"));
    }
    let time = LONGEST.min(SHORTEST * (1 << *yields));
    *yields += 1;
    pause(task, time)
}

fn pause(task: &mut Task, time: Duration) -> Missed {
    let time = time.try_into().expect("it is short");
    // SAFETY: it is a raw system call.
    let _ = unsafe { task.waiting(|| rustix::thread::nanosleep(&time)) };
    Missed::Again
}
