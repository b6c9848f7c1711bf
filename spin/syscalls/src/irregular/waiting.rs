//! Polling, sleeping, futexes and System V queues.

use crate::call::{Call, field};
use crate::output::{Extent, When};

/// An array of `pollfd`, followed by its length. The events of a negative descriptor are ignored.
pub fn poll_set(call: &mut Call, index: usize) {
    for entry in 0..call.arg(index + 1) {
        let at = field(call.arg(index), 8 * entry);
        let Some(fd) = call.load(at, 0, 4) else { return call.read(at, 6) };
        call.read(at, if (fd as i32) < 0 { 4 } else { 6 });
        call.write(field(at, 6), 2);
    }
}

/// An `fd_set` of as many bits as the first argument says, which the kernel stores in whole words.
pub fn select_set(call: &mut Call, index: usize) {
    let bits = (call.arg(0) as i32).max(0) as u64;
    call.read(call.arg(index), bits.div_ceil(8));
    call.may_write(call.arg(index), 8 * bits.div_ceil(64));
}

/// The last argument of `pselect6`: a pointer to a signal mask, and its size.
pub fn select_mask(call: &mut Call, index: usize) {
    let mask = call.follow(call.arg(index), 0).unwrap_or(0);
    call.read(call.arg(index), if mask == 0 { 8 } else { 16 });
    call.read(mask, 8);
}

/// An optional signal mask, followed by its size.
pub fn mask(call: &mut Call, index: usize) {
    match call.arg(index) {
        0 => call.ignore(index + 1),
        mask => call.read(mask, 8),
    }
}

/// Where `nanosleep` stores the time left.
pub fn time_left(call: &mut Call, index: usize) {
    call.output(call.arg(index), 16, When::Interrupted, Extent::Whole);
}

/// The same for `clock_nanosleep`, which has none to store when it waits for a deadline.
pub fn clock_time_left(call: &mut Call, index: usize) {
    if !call.has(1, libc::TIMER_ABSTIME as u32) {
        time_left(call, index);
    }
}

/// A futex that is only named. For a shared one, the kernel still needs access to the page.
pub fn futex_key(call: &mut Call, index: usize) {
    if !call.has(1, libc::FUTEX_PRIVATE_FLAG as u32) {
        call.may_write(call.arg(index), 4);
    }
}

/// An array of `futex_waitv`, followed by its length.
pub fn futex_set(call: &mut Call, index: usize) {
    const MAX_FUTEXES: u64 = 128;
    let (set, count) = (call.arg(index), call.arg(index + 1).min(MAX_FUTEXES));
    call.read(set, 24 * count);
    for entry in 0..count {
        call.read(call.load(set, 24 * entry + 8, 8).unwrap_or(0), 4);
    }
}

/// A `msgbuf` to send: a type and some text, whose size follows.
pub fn message_out(call: &mut Call, index: usize) {
    call.read(call.arg(index), call.arg(index + 1).saturating_add(8));
}

/// A `msgbuf` to fill.
pub fn message_in(call: &mut Call, index: usize) {
    let message = call.arg(index);
    call.write(message, 8);
    call.output(field(message, 8), call.arg(index + 1), When::SUCCESS, Extent::Returned { unit: 1, skip: 0 });
}
