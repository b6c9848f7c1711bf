//! The system calls that read and set the program's signal state.

use crate::guest::Task;
use crate::platform::signal::{self, Action, Set};
use crate::platform::sys::{Errno, Sys};

const SET_SIZE: u64 = 8;

pub fn sigaction(task: &mut Task, [signal, new, old, size, ..]: [u64; 6]) -> Sys {
    let signal = signal as i32;
    if size != SET_SIZE || !(1..=64).contains(&signal) {
        return Err(Errno::INVAL);
    }
    let before = task.handlers().get(signal);
    if let Some(action) = task.process.memory.load_optional::<Action>(new)? {
        task.handlers().set(signal, Action { mask: action.mask & !Set::UNBLOCKABLE.0, ..action })?;
    }
    task.process.memory.store_optional(old, before).map(|()| 0)
}

pub fn sigprocmask(task: &mut Task, [how, new, old, size, ..]: [u64; 6]) -> Sys {
    if size != SET_SIZE {
        return Err(Errno::INVAL);
    }
    let before = task.signals.mask;
    if let Some(set) = task.process.memory.load_optional(new)?.map(Set) {
        task.signals.set_mask(match how as i32 {
            libc::SIG_BLOCK => before | set,
            libc::SIG_UNBLOCK => before & !set,
            libc::SIG_SETMASK => set,
            _ => return Err(Errno::INVAL),
        });
    }
    task.process.memory.store_optional(old, before.0).map(|()| 0)
}

/// Whether no signal has come that the mask lets in. If so, none will until `deliver_pending` has run.
///
/// One that has come is this thread's to handle, so it must be delivered before the mask changes.
pub fn may_change_mask(task: &mut Task) -> bool {
    signal::block(!Set::RESERVED);
    task.signals.stale = true;
    !task.tcb.wants_attention()
}

pub fn sigpending(task: &mut Task, [set, size, ..]: [u64; 6]) -> Sys {
    let pending = ((signal::pending() | task.tcb.caught()) & task.signals.mask).0.to_ne_bytes();
    task.process.memory.write(set, pending.get(..size as usize).ok_or(Errno::INVAL)?).map(|()| 0)
}

/// `rt_sigtimedwait`, if it is for a signal that the runtime has already taken from the kernel.
pub fn take_awaited(task: &mut Task, [set, info, ..]: [u64; 6]) -> Sys<Option<u64>> {
    let awaited = Set(task.process.memory.load(set)?) & task.tcb.caught() & task.signals.mask;
    let Some(signal) = awaited.iter().next() else { return Ok(None) };
    task.process.memory.store_optional(info, task.tcb.take_caught(signal))?;
    Ok(Some(signal as u64))
}

pub fn sigaltstack(task: &mut Task, [new, old, ..]: [u64; 6]) -> Sys {
    let sp = task.sp();
    let before = task.signals.stack.seen_from(sp);
    if let Some(stack) = task.process.memory.load_optional(new)? {
        task.signals.stack.replace(stack, sp)?;
    }
    task.process.memory.store_optional(old, before).map(|()| 0)
}
