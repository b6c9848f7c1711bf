//! Making, replacing, signalling and awaiting processes and threads.

use crate::call::{Call, field};
use crate::output::{Extent, When};

/// The flags of `clone`, which say which of the other arguments count.
///
/// The child's ID word is written in the child, after the call has returned in the parent.
pub fn clone_flags(call: &mut Call, index: usize) {
    let (parent_word, child_word, tls) = (2, 3, 4);
    if call.has(index, (libc::CLONE_PARENT_SETTID | libc::CLONE_PIDFD) as u32) {
        call.output(call.arg(parent_word), 4, When::Above(0), Extent::Whole);
    } else {
        call.ignore(parent_word);
    }
    if call.has(index, (libc::CLONE_CHILD_SETTID | libc::CLONE_CHILD_CLEARTID) as u32) {
        call.may_write(call.arg(child_word), 4);
    } else {
        call.ignore(child_word);
    }
    if !call.has(index, libc::CLONE_SETTLS as u32) {
        call.ignore(tls);
    }
}

/// A `clone_args`, followed by its size.
pub fn clone_arguments(call: &mut Call, index: usize) {
    let (arguments, size) = (call.arg(index), call.arg(index + 1));
    call.read(arguments, size);
    let [flags, pidfd, child_word, parent_word, ids, id_count] = [0, 8, 16, 24, 64, 72]
        .map(|offset| call.load(arguments, offset, 8).filter(|_| offset < size).unwrap_or(0));
    for (flag, word) in [(libc::CLONE_PIDFD, pidfd), (libc::CLONE_PARENT_SETTID, parent_word)] {
        if flags as i32 & flag != 0 {
            call.output(word, 4, When::Above(0), Extent::Whole);
        }
    }
    if flags as i32 & (libc::CLONE_CHILD_SETTID | libc::CLONE_CHILD_CLEARTID) != 0 {
        call.may_write(child_word, 4);
    }
    call.read(ids, id_count.saturating_mul(4));
}

/// `argv` or `envp`: pointers to strings, up to a null one.
pub fn strings(call: &mut Call, index: usize) {
    const MAX_ARG_STRLEN: u64 = 32 * 4096;
    let array = call.arg(index);
    let mut size = 0;
    while let Some(string @ 1..) = call.load(array, size, 8) {
        call.string(string, MAX_ARG_STRLEN);
        size += 8;
    }
    call.read(array, size + 8);
}

/// A task's name, which the kernel cuts to 15 bytes.
pub fn task_name(call: &mut Call, index: usize) {
    call.string(call.arg(index), 15);
}

/// The `siginfo_t` of `waitid`, of which the kernel stores six fields.
pub fn child_report(call: &mut Call, index: usize) {
    call.write(call.arg(index), 12);
    call.write(field(call.arg(index), 16), 12);
}

/// A `stack_t`, of which only the flags count when they disable the stack.
pub fn signal_stack(call: &mut Call, index: usize) {
    let stack = call.arg(index);
    match call.load(stack, 8, 4) {
        Some(flags) if flags as i32 & libc::SS_DISABLE != 0 => call.fields(stack, &[(8, 4)]),
        _ => call.fields(stack, &[(0, 12), (16, 8)]),
    }
}

/// A `sigevent`, whose union counts only if it names a thread or, for a message queue, a cookie.
pub fn notification(call: &mut Call, index: usize) {
    const NOTIFY_COOKIE_LEN: u64 = 32;
    let event = call.arg(index);
    match call.load(event, 12, 4).map(|how| how as i32) {
        Some(libc::SIGEV_NONE) => call.read(field(event, 12), 4),
        Some(libc::SIGEV_THREAD_ID) => call.read(event, 20),
        Some(libc::SIGEV_THREAD) => {
            call.read(event, 16);
            call.read(call.load(event, 0, 8).unwrap_or(0), NOTIFY_COOKIE_LEN);
        }
        _ => call.read(event, 16),
    }
}

/// The size of the capability sets, which depends on the version in the header before them.
fn capabilities_size(call: &Call, index: usize) -> u64 {
    const VERSION_1: u64 = 0x1998_0330;
    if call.load(call.arg(index - 1), 0, 4) == Some(VERSION_1) { 12 } else { 24 }
}

pub fn capabilities_in(call: &mut Call, index: usize) {
    call.read(call.arg(index), capabilities_size(call, index));
}

pub fn capabilities_out(call: &mut Call, index: usize) {
    call.write(call.arg(index), capabilities_size(call, index));
}

/// A `sched_attr`, which starts with its size; zero stands for the first version's.
pub fn scheduling(call: &mut Call, index: usize) {
    let attributes = call.arg(index);
    call.read(attributes, call.load(attributes, 0, 4).unwrap_or(0).max(48));
    call.may_write(attributes, 4);
}

/// The size of a mask of NUMA nodes, given one more than its number of bits.
fn nodes_size(call: &Call, index: usize) -> u64 {
    8 * call.arg(index).saturating_sub(1).div_ceil(64)
}

/// A mask of nodes to read, measured by the argument at `BITS`.
pub fn nodes_in<const BITS: usize>(call: &mut Call, index: usize) {
    call.read(call.arg(index), nodes_size(call, BITS));
}

/// A mask of nodes to fill, measured by the next argument.
pub fn nodes_out(call: &mut Call, index: usize) {
    call.write(call.arg(index), nodes_size(call, index + 1));
}

/// The array of `semctl`'s `SETALL`, as long as the set.
pub fn semaphores_in(call: &mut Call, index: usize) {
    const SEMMSL: u64 = 32_000;
    // A caller may alter a set that it may not ask about; assume the largest.
    call.read(call.arg(index), 2 * semaphore_count(call).unwrap_or(SEMMSL));
}

/// The array of `semctl`'s `GETALL`.
pub fn semaphores_out(call: &mut Call, index: usize) {
    call.write(call.arg(index), 2 * semaphore_count(call).unwrap_or(0));
}

/// Asks the kernel for the size of the set that the first argument names.
fn semaphore_count(call: &Call) -> Option<u64> {
    // SAFETY: `semid_ds` holds only integers, so zeroes are a valid value.
    let mut status: libc::semid_ds = unsafe { std::mem::zeroed() };
    // SAFETY: `IPC_STAT` writes one `semid_ds`, and `status` is one.
    let result = unsafe { libc::semctl(call.arg(0) as i32, 0, libc::IPC_STAT, &raw mut status) };
    (result == 0).then_some(status.sem_nsems)
}

/// A `sched_attr` to fill, followed by its capacity.
pub fn scheduling_out(call: &mut Call, index: usize) {
    let attributes = call.arg(index);
    call.output(attributes, call.arg(index + 1), When::SUCCESS, Extent::Stored { at: attributes, skip: 0 });
}

/// The set of `rt_sigpending`, followed by its size, which may be less than a whole set's.
pub fn pending(call: &mut Call, index: usize) {
    call.write(call.arg(index), call.arg(index + 1).min(8));
}
