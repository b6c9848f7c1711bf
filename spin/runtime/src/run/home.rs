//! How the process at home carries out actions: it has the threads, the signals and the user's terminal.

use std::time::Duration;

use fastpath::FastPath;

use super::Side;
use super::errand::Errands;
use crate::guest::action::{Continuation, Missed, Visit, stop};
use crate::guest::migration::report::Report;
use crate::guest::role::Home;
use crate::guest::{Action, Process, Step, Task};
use crate::platform::erasing::erase_dead_frames;
use crate::platform::signal::Info;
use crate::{signals, syscall, visit};

impl Side for Home {
    fn make_system_call(task: &mut Task, trap: Option<&Info>) -> Step {
        match trap {
            Some(trap) => syscall::home::handle_trap(task, trap),
            None => syscall::home::handle(task),
        }
    }

    fn open_fast_path(task: &mut Task) -> Option<FastPath> {
        syscall::open_fast_path(task)
    }

    fn attend_to_signals(task: &mut Task) -> Step {
        signals::deliver_pending(task)
    }

    /// A twin is planted from home's runtime, so only there could a dead frame reach another domain.
    fn erase_frames(task: &Task) {
        if task.process.can_move() {
            erase_dead_frames();
        }
    }

    fn act(task: &mut Task, action: Action) -> Step {
        match action {
            Action::Block(stall) => syscall::resume_call(task, stall),
            Action::Visit(visit) => make_visit(task, *visit),
            Action::GoHome(_) | Action::Errand | Action::AwaitThread => Ok(()),
            Action::Need { holes, otherwise } => Err(visit::seek_bytes(task, &holes, otherwise)),
            Action::NeedHeap(heap) => Err(visit::seek_heap(task, heap)),
            Action::Fault(info) => signals::deliver_fault(task, *info),
            Action::Stop(reason) => visit::stop(task, &reason),
        }
    }
}

fn make_visit(task: &mut Task, mut visit: Visit) -> Step {
    if visit.is_futile {
        let reason = visit::miss_lost_bytes(task, &visit.to);
        return (visit.then)(task, Err(Missed::Down(reason)));
    }
    if let missed @ Err(_) = visit::clear_to_leave(task, &visit)? {
        return (visit.then)(task, missed);
    }
    admit(task, &visit.to)?;
    let then = take_continuation(&mut visit.then);
    let mut errands = Errands { peer: visit.to.clone(), then, waited: Duration::ZERO };
    match visit::visit_peer(task, &mut visit, &mut |task, errand, report| errands.serve(task, errand, report))
    {
        Ok(report) => {
            (errands.then)(task, Ok(()))?;
            follow_report(task, &visit.to, report)
        }
        Err(missed) => (errands.then)(task, Err(missed)),
    }
}

pub(super) fn take_continuation(then: &mut Continuation) -> Continuation {
    std::mem::replace(then, Box::new(|_, _| Ok(())))
}

/// Stops unless a peer may see what the process has.
pub(super) fn admit(task: &mut Task, peer: &str) -> Step {
    let Process { role, view, .. } = &mut *task.process;
    role.home().exposure.admit(peer, view).or_else(stop)
}

/// Does what a twin has left for home to do, before any thread runs again.
pub(super) fn follow_report(task: &mut Task, peer: &str, mut report: Report) -> Step {
    let unfinished_call = syscall::follow_up(task, std::mem::take(&mut report.deferred));
    visit::tell_of_report(task, peer, &report);
    if let Some(reason) = report.stop {
        return stop(reason);
    }
    if report.broke_pipe {
        signals::raise_sigpipe(task);
    }
    if let Some(wanted) = report.wanted {
        return visit::fetch_for_reader(wanted);
    }
    report.fault.map_or(unfinished_call, |fault| Err(Action::Fault(fault.into())))
}
