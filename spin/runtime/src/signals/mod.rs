//! The program's signals: handlers, masks and alternate stacks, all virtual.
//!
//! The real mask and dispositions follow the program's, so the kernel still chooses the thread,
//! queues what is blocked and takes default actions. A signal that has a handler is caught by the
//! runtime and given to the program between two of its instructions, always at home.

mod cause;
mod frame;
mod requests;

use libc::{SA_NODEFER, SA_RESETHAND, SIGSEGV};
use wire::delta::Fault;

pub use self::frame::pop_frame;
pub use self::requests::{
    may_change_mask, sigaction, sigaltstack, sigpending, sigprocmask, take_awaited, waiting_mask,
};
use crate::guest::Task;
use crate::guest::signals::RECALL;
use crate::platform::signal::{self, Action, Info, Set};
use crate::platform::sys::extent;
use crate::visit;

/// Deals with whatever signals have come. Runs between any two stretches of the program.
pub fn deliver_pending(task: &mut Task) {
    while task.tcb.take_attention() | std::mem::take(&mut task.signals.stale) {
        if task.process.is_abroad() {
            heed_recall(task);
            continue;
        }
        for signal in task.tcb.caught().iter() {
            if !task.signals.mask.contains(signal) {
                deliver(task, task.tcb.take_caught(signal));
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
}

pub fn return_to_kernel(task: &mut Task, signals: Set) {
    (task.tcb.caught() & signals)
        .iter()
        .for_each(|signal| signal::queue(task.tid, &task.tcb.take_caught(signal)));
}

pub fn take_all_caught(task: &mut Task) -> Vec<Info> {
    task.tcb.caught().iter().map(|signal| task.tcb.take_caught(signal)).collect()
}

fn heed_recall(task: &mut Task) {
    signal::block(!(Set::RESERVED | Set::of(RECALL)));
    // The call that the process came for never blocks here, and a signal must find it begun.
    let is_free = !task.is_scrubbing() && task.process.migration.resolution.is_none();
    if task.tcb.caught().contains(RECALL) && is_free || task.process.migration.report.sent != 0 {
        visit::go_home(task, "recall".to_owned());
    }
}

/// The program's own instruction faulted.
pub fn fault(task: &mut Task, info: Info) {
    let memory = &task.process.memory;
    if task.process.is_abroad() {
        if info.signal == SIGSEGV && memory.is_shared(&extent(info.address, 1)) {
            let cause = task.process.migration.need_shared_memory();
            return visit::go_home(task, cause);
        }
        let address = if cause::address_label(task, &info).is_public() { info.address } else { 0 };
        task.process.migration.report.fault = Some(Fault { signal: info.signal, code: info.code, address });
        return visit::go_home(task, "fault".to_owned());
    }
    if task.signals.mask.contains(info.signal)
        || task.process.handlers.get(info.signal).handler <= Action::IGNORE
    {
        visit::die(task, info.signal);
    }
    deliver(task, info);
}

/// Sends the thread a signal, as the kernel does along with an error.
pub fn send_at_home(task: &mut Task, signal: i32) {
    if task.process.is_abroad() {
        task.process.migration.report.sent = signal;
        task.signals.stale = true;
    } else {
        signal::queue(task.tid, &Info::new(signal, libc::SI_USER, 0));
    }
}

fn deliver(task: &mut Task, info: Info) {
    let action = task.process.handlers.get(info.signal);
    match action.handler {
        Action::IGNORE => return,
        Action::DEFAULT => return signal::take_default_action(info.signal),
        _ => {}
    }
    let return_mask = task.signals.interrupted_mask.take().unwrap_or(task.signals.mask);
    if frame::push_frame(task, &info, &action, return_mask).is_err() {
        return match info.signal {
            SIGSEGV => visit::die(task, SIGSEGV),
            _ => fault(task, Info::new(SIGSEGV, libc::SI_KERNEL, 0)),
        };
    }
    let itself = if action.has(SA_NODEFER) { Set::default() } else { Set::of(info.signal) };
    task.signals.set_mask(task.signals.mask | Set(action.mask) | itself);
    if action.has(SA_RESETHAND) {
        let _ = task.process.handlers.set(info.signal, Action { handler: Action::DEFAULT, ..action });
    }
}
