//! The real signal state, which belongs to the runtime. The program's is in `crate::signals`.

use derive_more::{BitAnd, BitOr, Not};
use libc::{SIGBUS, SIGFPE, SIGILL, SIGKILL, SIGSEGV, SIGSTOP, SIGSYS, SIGTRAP};
use serde::{Deserialize, Serialize};

use super::switch;
use super::sys::{self, Sys, syscall};

/// Brings a native thread into the runtime. Real-time, so that it never merges with another signal.
const KICK: i32 = 64;
/// The `si_code` that tells a kick from the program's own use of that signal.
const KICK_CODE: i32 = -0x5350;
/// The value of a kick that a timer sends.
const ALARM: u64 = u64::from_le_bytes(*b"SpinKick");

pub const SA_RESTORER: u64 = 0x0400_0000;

#[derive(Clone, Copy, Default, PartialEq, BitAnd, BitOr, Not, Serialize, Deserialize)]
pub struct Set(pub u64);

impl Set {
    /// What instructions raise. Blocked, any of them would kill the process.
    pub const FAULTS: Set = Set::all_of(&[SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS]);
    /// Always handled by the runtime, and never really blocked.
    pub const RESERVED: Set = Set(Set::FAULTS.0 | Set::of(KICK).0);
    pub const UNBLOCKABLE: Set = Set::all_of(&[SIGKILL, SIGSTOP]);
    pub const ALL: Set = Set(!0);

    pub const fn of(signal: i32) -> Set {
        Set(1 << (signal - 1))
    }

    const fn all_of(signals: &[i32]) -> Set {
        match signals {
            [] => Set(0),
            [first, rest @ ..] => Set(Set::of(*first).0 | Set::all_of(rest).0),
        }
    }

    pub fn contains(self, signal: i32) -> bool {
        self.0 & Set::of(signal).0 != 0
    }

    pub fn iter(self) -> impl Iterator<Item = i32> {
        (1..=64).filter(move |&signal| self.contains(signal))
    }
}

/// The kernel's `siginfo_t`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Info {
    pub signal: i32,
    pub errno: i32,
    pub code: i32,
    padding: i32,
    /// For a fault, where.
    pub address: u64,
    pub rest: [u64; 13],
}

impl Info {
    pub fn new(signal: i32, code: i32, address: u64) -> Info {
        Info { signal, errno: 0, code, padding: 0, address, rest: [0; 13] }
    }

    /// Raised by the instruction that was running, rather than sent.
    pub fn is_fault(&self) -> bool {
        Set::FAULTS.contains(self.signal) && self.code > 0
    }

    pub(super) fn is_kick(&self) -> bool {
        self.signal == KICK
            && (self.code == KICK_CODE || (self.code, self.rest[0]) == (libc::SI_TIMER, ALARM))
    }
}

impl From<libc::siginfo_t> for Info {
    fn from(info: libc::siginfo_t) -> Info {
        // SAFETY: both are the kernel's 128 bytes.
        unsafe { std::mem::transmute(info) }
    }
}

/// The kernel's `struct sigaction`.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Action {
    pub handler: u64,
    pub flags: u64,
    pub restorer: u64,
    pub mask: u64,
}

impl Action {
    pub const DEFAULT: u64 = 0;
    pub const IGNORE: u64 = 1;

    pub fn has(&self, flag: i32) -> bool {
        self.flags & u64::from(flag as u32) != 0
    }
}

pub fn action(signal: i32) -> Action {
    let mut action = Action::default();
    // SAFETY: the kernel writes one `Action`.
    let _ = unsafe { syscall!(libc::SYS_rt_sigaction, signal, 0, &raw mut action, 8) };
    action
}

/// Sets the real disposition that gives the effect of the program's `wanted`.
pub fn mirror(signal: i32, wanted: &Action) -> Sys<()> {
    let reserved = Set::RESERVED.contains(signal);
    if wanted.handler <= Action::IGNORE && !reserved {
        return install(signal, wanted);
    }
    // SA_RESTART makes the kernel show which calls may restart; `switch` then decides.
    let mut flags = (libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART) as u64 | SA_RESTORER;
    flags |= wanted.flags & (libc::SA_NOCLDSTOP | libc::SA_NOCLDWAIT) as u64;
    // A trap does not return from its handler, so it must leave the mask as it is.
    let mask = if reserved { 0 } else { (!Set::RESERVED).0 };
    if reserved {
        flags |= libc::SA_NODEFER as u64;
    }
    let (handler, restorer) = switch::signal_entry();
    install(signal, &Action { handler, flags, restorer, mask })
}

fn install(signal: i32, action: &Action) -> Sys<()> {
    // SAFETY: the handler is the default, "ignore" or the runtime's entry.
    unsafe { syscall!(libc::SYS_rt_sigaction, signal, action as *const Action, 0, 8) }.map(drop)
}

/// Sets the real mask, and returns the old one.
pub fn block(set: Set) -> Set {
    let mut old = 0u64;
    // SAFETY: both pointers are to eight bytes.
    let _ =
        unsafe { syscall!(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &raw const set.0, &raw mut old, 8) };
    Set(old)
}

/// Queues a signal for a thread of this process.
pub fn queue(tid: i32, info: &Info) {
    // SAFETY: the kernel reads one `Info`.
    let _ =
        unsafe { syscall!(libc::SYS_rt_tgsigqueueinfo, sys::pid(), tid, info.signal, info as *const Info) };
}

/// Queues a signal for whichever thread will take it.
pub fn queue_for_process(info: &Info) {
    // Only the first thread may pass on the kernel's own description of a signal.
    // SAFETY: the kernel reads one `Info`.
    let _ = unsafe {
        syscall!(libc::SYS_rt_sigqueueinfo, sys::pid(), info.signal, info as *const Info)
            .or_else(|_| syscall!(libc::SYS_kill, sys::pid(), info.signal))
    };
}

pub(super) fn kick(tid: i32) {
    queue(tid, &Info::new(KICK, KICK_CODE, 0));
}

/// The blocked signals that the kernel has for this thread.
pub fn pending() -> Set {
    let mut set = Set::default();
    // SAFETY: the kernel writes eight bytes.
    let _ = unsafe { syscall!(libc::SYS_rt_sigpending, &raw mut set.0, 8) };
    set
}

/// Runs `work`, and kicks this thread if that takes so many seconds.
pub fn with_alarm<R>(seconds: u64, work: impl FnOnce() -> R) -> R {
    let mut event = [0u64; 8];
    event[..3].copy_from_slice(&[
        ALARM,
        KICK as u64 | (libc::SIGEV_THREAD_ID as u64) << 32,
        sys::tid() as u64,
    ]);
    let (mut timer, times) = (0i32, [0, 0, seconds, 0]);
    // SAFETY: the kernel reads a `sigevent` and an `itimerspec`, and writes the timer's number.
    let made = unsafe {
        syscall!(libc::SYS_timer_create, libc::CLOCK_MONOTONIC, event.as_ptr(), &raw mut timer)
            .and_then(|_| syscall!(libc::SYS_timer_settime, timer, 0, times.as_ptr(), 0))
    };
    let result = work();
    // SAFETY: the timer is this function's own.
    let _ = made.and_then(|_| unsafe { syscall!(libc::SYS_timer_delete, timer) });
    result
}

/// Takes a blocked signal, waiting until there is one.
pub fn wait_for(signal: i32) {
    let set = Set::of(signal);
    // SAFETY: the kernel reads the set and writes nothing.
    while unsafe { syscall!(libc::SYS_rt_sigtimedwait, &raw const set.0, 0, 0, 8) }.is_err() {}
}

/// Has the kernel take a signal's default action.
pub fn take_default_action(signal: i32) {
    let ours = action(signal);
    let _ = install(signal, &Action::default());
    let mask = block(!Set::of(signal));
    queue(sys::tid(), &Info::new(signal, libc::SI_TKILL, 0));
    block(mask);
    let _ = install(signal, &ours);
}
