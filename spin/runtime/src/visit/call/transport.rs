//! How a call travels to home's Spry, and what the thread does until the reply.
//!
//! | The thread | The call goes by | Meanwhile |
//! | --- | --- | --- |
//! | is in a suspendable function | a line | it runs the event loop, unless that is idle and the reply comes at once |
//! | is one of several | a line | it waits, and the others run |
//! | is the only one, or no line can be had | the main connection | it waits |

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use wire::keys::{Call, Request, StandIn};
use wire::local::Reply;
use wire::local::request_error::Next;

use crate::events::{Event, announce};
use crate::guest::fibers::Pending;
use crate::guest::{Process, Task};
use crate::platform::tricks::Trick;
use crate::spry::{self, Ask, Line, RequestError};
use crate::visit::suspend;

/// Of one process's calls to one owner. Any more fail at once, so that the lines last for other owners.
const MOST_SUSPENDED: usize = 512;
/// An idle event loop may wait this long for a reply, which is cheaper than suspending the call.
const QUICK: Duration = Duration::from_millis(1);

/// Sends a call and suspends the thread's fiber, if it can. If so, the bound function's entry is reached again later.
pub fn suspends(task: &mut Task, key: &StandIn, request: &Request) -> bool {
    let mut pending = match suspend::take_lost(task) {
        Some(lost) => Pending { line: send(task, &lost.call), ..lost },
        None if suspend::may_suspend(task) => begin(task, key, request.clone()),
        None => return false,
    };
    if pending.line.as_ref().is_err_and(is_lost) {
        pending.line = send(task, &pending.call);
    }
    let must_suspend = matches!(&pending.line, Ok(Some(line)) if !is_answered_while_idle(task, key, line));
    if must_suspend {
        suspend::suspend(task, pending)
    } else {
        suspend::keep_pending(task, pending)
    }
    must_suspend
}

/// Waits a moment for an owner that has been quick, unless the event loop has anything else to do.
fn is_answered_while_idle(task: &Task, key: &StandIn, line: &Line) -> bool {
    let Process { suspensions, files, .. } = &*task.process;
    let is_worthwhile = suspensions.quick_owners.contains(&key.owner)
        && suspensions.suspended.is_empty()
        && !task.process.is_threaded()
        && Trick::IdleWait.is_on();
    // With one thread, the program has one loop.
    let epoll = files.interests.keys().next().map(|&(_, epoll)| epoll);
    is_worthwhile && epoll.is_some_and(|epoll| line.is_answered_before(epoll, QUICK))
}

/// Gives the call's number, and its reply. There is no reply if the program has given up on the call.
pub fn exchange(task: &mut Task, key: &StandIn, request: Request) -> (u64, Option<Result<Reply>>) {
    let Pending { call, line, number, sent } =
        suspend::take_pending(task).unwrap_or_else(|| begin(task, key, request));
    if suspend::is_cancelled(task) {
        return (number, None);
    }
    let reply = match finish(task, &call, line) {
        Err(error) if is_lost(&error) => {
            let line = send(task, &call);
            finish(task, &call, line)
        }
        reply => reply,
    };
    let quick_owners = &mut task.process.suspensions.quick_owners;
    if sent.elapsed() < QUICK {
        quick_owners.insert(call.domain)
    } else {
        quick_owners.remove(&call.domain)
    };
    (number, Some(reply))
}

/// Whether home's Spry lost a call on its way. Such a call is made once more, through the next Spry.
fn is_lost(error: &anyhow::Error) -> bool {
    error.downcast_ref::<RequestError>().is_some_and(|it| it.next == Next::Retry)
}

fn begin(task: &mut Task, key: &StandIn, request: Request) -> Pending {
    let (path, fingerprint, version) = (key.path.clone(), key.fingerprint.clone(), key.version);
    let request = Request { path, fingerprint, version, ..request };
    task.process.stand_ins.calls += 1;
    let number = task.process.stand_ins.calls;
    announce(task, Event::Call { number, key, request: &request });
    let call = Call { domain: key.owner.clone(), request: Some(request) };
    Pending { sent: Instant::now(), line: send(task, &call), call, number }
}

fn send(task: &mut Task, call: &Call) -> Result<Option<Line>> {
    let needs_line = suspend::may_suspend(task) || task.process.is_threaded();
    let state = &mut task.process.suspensions;
    let stopped = state.suspended.values().filter_map(|it| it.fiber.stopped.as_ref());
    if stopped.filter(|(_, other)| other.call.domain == call.domain).count() >= MOST_SUSPENDED {
        let owner = &call.domain;
        return Err(anyhow!(
            "{MOST_SUSPENDED} calls are waiting for {owner} already; ask its owner why, or add workers"
        ));
    }
    if needs_line { state.lines.send(call) } else { Ok(None) }
}

fn finish(task: &mut Task, call: &Call, line: Result<Option<Line>>) -> Result<Reply> {
    let Some(line) = line? else { return Ok(spry::reply_to(Ask::Perform(call.clone()), None)?.0) };
    task.process.publish_descriptors();
    // SAFETY: each stretch of the wait is a raw system call.
    line.await_answer(|wait| unsafe { task.waiting(wait) })?;
    task.process.suspensions.lines.receive(line)
}
