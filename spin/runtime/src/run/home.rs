//! How the process at home carries out actions: it has the threads, the signals and the user's terminal.

use wire::delta::Report;

use super::Side;
use crate::guest::action::{Missed, Visit, stop};
use crate::guest::migration::Home;
use crate::guest::{Action, Step, Task};
use crate::platform::signal::Info;
use crate::{signals, syscall, visit};

impl Side for Home {
    fn attend_to_signals(task: &mut Task) -> Step {
        signals::deliver_pending(task)
    }

    fn act(task: &mut Task, action: Action) -> Step {
        match action {
            Action::Block(stall) => syscall::resume_call(task, stall),
            Action::Visit(visit) => make_visit(task, *visit),
            Action::GoHome(_) | Action::Fetch(_) => Ok(()),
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
    visit::check_exposure(task, &visit.to)?;
    match visit::visit_peer(task, &mut visit) {
        Ok(report) => {
            (visit.then)(task, Ok(()))?;
            follow_report(task, &visit.to, report)
        }
        Err(missed) => (visit.then)(task, Err(missed)),
    }
}

/// Does what a twin has left for home to do, before any thread runs again.
fn follow_report(task: &mut Task, peer: &str, mut report: Report) -> Step {
    let unfinished_call = report.deferred.take().map_or(Ok(()), |it| syscall::follow_up(task, it));
    visit::tell_of_report(task, peer, &report);
    if let Some(reason) = report.stop {
        return stop(reason);
    }
    if report.sent == libc::SIGPIPE {
        signals::send_at_home(task, report.sent);
    }
    if let Some(wanted) = report.wanted {
        return visit::fetch_for_reader(wanted);
    }
    match report.fault.filter(|fault| (1..=64).contains(&fault.signal)) {
        Some(fault) => Err(Action::Fault(Info::new(fault.signal, fault.code, fault.address).into())),
        None => unfinished_call,
    }
}
