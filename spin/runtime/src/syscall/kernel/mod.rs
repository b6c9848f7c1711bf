//! Having the kernel make a call at home.
//!
//! A call that may wait gives up the process lock, so that other threads go on. Signals end the wait
//! only if the program would see them: the runtime's own just make the call start again.

mod bounce;

use libc::*;

use self::bounce::BounceBuffers;
pub(super) use self::bounce::PADDING;
use super::{Call, Detour, Outcome};
use crate::guest::Task;
use crate::platform::signal::Set;
use crate::platform::switch::{self, NOT_STARTED, RESTARTABLE};
use crate::platform::sys::{self, Errno, Sys};

pub(super) fn pass(task: &mut Task, call: &Call) -> Outcome {
    let waiting_mask = call.waiting_mask(&task.process.memory).map(Set);
    let among_threads = call.effects.blocks && task.process.is_threaded();
    let is_absent = |buffer| task.process.memory.absent_heap_at(buffer).is_some();
    let result = if among_threads && needs_copies(task, call) || call.effects.writes.iter().any(is_absent) {
        call_on_copies(task, call)
    } else {
        call_in_place(task, call, among_threads)
    };
    after_kernel(task, result, call.takes_inheriting_lock(), waiting_mask)
}

/// How a call ends, given what `switch::interruptible` made of it.
pub(super) fn after_kernel(
    task: &mut Task,
    result: Sys,
    always_restarts: bool,
    waiting_mask: Option<Set>,
) -> Outcome {
    match result {
        Err(NOT_STARTED) => Err(Detour::Again),
        Err(RESTARTABLE) if task.restarts() || always_restarts => Err(Detour::Again),
        Err(RESTARTABLE | Errno::INTR) if task.tcb.wants_attention() => Err(interrupted(task, waiting_mask)),
        result => Ok(result?),
    }
}

fn needs_copies(task: &Task, call: &Call) -> bool {
    let fills_guarded_page =
        || call.effects.writes.iter().any(|buffer| task.process.memory.is_guarded(buffer));
    !call.is_futex() && (task.process.can_read_secrets() || fills_guarded_page())
}

fn call_in_place(task: &mut Task, call: &Call, among_threads: bool) -> Sys {
    let (effects, tcb) = (&call.effects, task.tcb);
    for buffer in effects.reads.iter().chain(&effects.writes) {
        task.process.memory.open(buffer);
    }
    // SAFETY: the calls that could disturb the runtime are emulated, or refused by the table.
    let kernel = || unsafe { switch::interruptible(tcb, call.number as u64, &call.arguments) };
    let result = if among_threads {
        task.activity().reads = effects.reads.clone();
        if call.takes_inheriting_lock() {
            // The word is for the lock's owner to change too, so the wait must not span a move.
            tcb.stay_home();
        } else {
            task.activity().writes = effects.writes.clone();
        }
        let wait = || {
            let result = kernel();
            tcb.allow_moves();
            result
        };
        // SAFETY: it makes a raw system call, and stores to an atomic.
        let result = unsafe { task.waiting(wait) };
        task.activity().rest();
        result
    } else {
        kernel()
    };
    let memory = &mut task.process.memory;
    if effects.writes.iter().any(|buffer| memory.labels().admits(buffer.clone())) {
        for buffer in effects.written(sys::encode(result), memory) {
            memory.clear_labels(buffer);
        }
    }
    result
}

fn call_on_copies(task: &mut Task, call: &Call) -> Sys {
    let (staged, tcb) = (BounceBuffers::new(call, &task.process.memory)?, task.tcb);
    // SAFETY: as for a call in place; and the copies have room for all that the table lets it write.
    let result =
        unsafe { task.waiting(|| switch::interruptible(tcb, call.number as u64, &staged.arguments)) };
    staged.finish(call, sys::encode(result), &mut task.process.memory)?;
    result
}

fn interrupted(task: &mut Task, waiting_mask: Option<Set>) -> Detour {
    if let Some(mask) = waiting_mask {
        task.signals.interrupted_mask = Some(task.signals.mask);
        task.signals.set_mask(mask);
    }
    if task.next_handler().is_some() { Errno::INTR.into() } else { Detour::Again }
}

/// A call that can turn core dumps or huge pages back on. They stay off in a process that has held a secret.
pub(super) fn pass_privately(task: &mut Task, call: &Call) -> Outcome {
    if !task.process.memory.is_private {
        return pass(task, call);
    }
    if call.number == SYS_prctl && call.arguments[1] == 1 {
        return Ok(0);
    }
    let outcome = pass(task, call);
    task.process.memory.make_private();
    outcome
}
