//! The program's signals: handlers, masks and alternate stacks, all virtual.
//!
//! The real mask and dispositions follow the program's, so the kernel still chooses the thread,
//! queues what is blocked and takes default actions. A signal that has a handler is caught by the
//! runtime and given to the program between two of its instructions, always at home.

mod cause;
mod frame;
mod requests;

use libc::{SA_NODEFER, SA_RESETHAND, SIGSEGV};

pub use self::cause::address_label;
pub use self::frame::pop_frame;
pub use self::requests::{may_change_mask, sigaction, sigaltstack, sigpending, sigprocmask, take_awaited};
use crate::guest::signals::RECALL;
use crate::guest::{self, Step, Task};
use crate::platform::signal::{self, Action, Info, Set};
use crate::visit;

/// Whether a signal may have come, or the mask may have changed, since the last look.
fn needs_look(task: &mut Task) -> bool {
    task.tcb.take_attention() | std::mem::take(&mut task.signals.stale)
}

/// At home: deals with whatever signals have come.
pub fn deliver_pending(task: &mut Task) -> Step {
    while needs_look(task) {
        for signal in task.tcb.caught().iter() {
            if !task.signals.mask.contains(signal) {
                deliver(task, task.tcb.take_caught(signal))?;
            }
        }
        if let Some(mask) = task.signals.interrupted_mask.take() {
            task.signals.mask = mask;
        }
        task.signals.stale = false;
        signal::block(task.signals.mask & !Set::RESERVED);
        // Blocked since it was caught: the kernel must have it, for `sigwait` and `signalfd`.
        return_to_kernel(task, task.signals.mask & !Set::RESERVED);
    }
    Ok(())
}

/// At home: runs `work` while no handler can run, and none of their signals interrupts a wait.
pub fn without_handlers(task: &mut Task, work: impl FnOnce(&mut Task) -> Step) -> Step {
    let (mask, handled) = (task.signals.mask, task.handlers().handled());
    (task.signals.mask, task.signals.stale) = (mask | handled, true);
    let step = deliver_pending(task).and_then(|()| work(task));
    (task.signals.mask, task.signals.stale) = (mask, true);
    step
}

pub fn return_to_kernel(task: &mut Task, signals: Set) {
    task.tcb.take_all(signals).for_each(|info| signal::queue(task.tid, &info));
}

/// In a twin, whose only signal says that home wants the process back.
pub fn heed_recall(task: &mut Task) -> Step {
    while needs_look(task) {
        signal::block(!(Set::RESERVED | Set::of(RECALL)));
        // The call that the process came for never blocks here, and a signal must find it begun.
        let is_free = task.process.migration.resolution.is_none() && task.may_pause();
        let has_signal = task.process.role.twin().report.broke_pipe;
        if task.tcb.caught().contains(RECALL) && is_free || has_signal {
            let recall = guest::Action::GoHome("recall".to_owned());
            return Err(if task.is_confined() { guest::Action::AwaitThread } else { recall });
        }
    }
    Ok(())
}

/// At home: the program's own instruction has faulted.
pub fn deliver_fault(task: &mut Task, info: Info) -> Step {
    if task.signals.mask.contains(info.signal) || task.handlers().get(info.signal).handler <= Action::IGNORE {
        visit::die(task, info.signal);
    }
    deliver(task, info)
}

/// Sends the thread SIGPIPE, as the kernel does along with EPIPE.
pub fn raise_sigpipe(task: &mut Task) {
    if let Some(twin) = task.process.role.if_twin() {
        twin.report.broke_pipe = true;
        task.signals.stale = true;
    } else {
        signal::queue(task.tid, &Info::new(libc::SIGPIPE, libc::SI_USER, 0));
    }
}

fn deliver(task: &mut Task, info: Info) -> Step {
    let action = task.handlers().get(info.signal);
    if action.handler <= Action::IGNORE {
        if action.handler == Action::DEFAULT {
            signal::take_default_action(info.signal);
        }
        return Ok(());
    }
    let return_mask = task.signals.interrupted_mask.take().unwrap_or(task.signals.mask);
    match frame::push_frame(task, &info, &action, return_mask) {
        Ok(step) => step?,
        Err(_) if info.signal == SIGSEGV => visit::die(task, SIGSEGV),
        Err(_) => return deliver_fault(task, Info::new(SIGSEGV, libc::SI_KERNEL, 0)),
    }
    let itself = if action.has(SA_NODEFER) { Set::default() } else { Set::of(info.signal) };
    task.signals.set_mask(task.signals.mask | Set(action.mask) | itself);
    if action.has(SA_RESETHAND) {
        let _ = task.handlers().set(info.signal, Action { handler: Action::DEFAULT, ..action });
    }
    Ok(())
}
