//! Entering the program, and getting back.
//!
//! `run_native` loads the program's registers and returns when any signal arrives: the handler
//! saves the registers and jumps to the runtime's stack, never to return. A signal that finds the
//! runtime or translated code running is only noted in the TCB.
//!
//! Three stretches of code check `attention` and then commit, to the program or to a system call. A
//! signal inside such a *window* sends the thread to the window's way out, so none is slept through.

use std::arch::{asm, global_asm};
use std::ffi::c_void;
use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use libc::{REG_EFL, REG_RAX, REG_RCX, REG_RIP};
use taint::layout::PROGRAM_END;
use taint::{Cpu, Xsave};

use super::signal::{self, Info, Set};
use super::sys::{self, Errno, Sys};
use super::tcb::Tcb;
use super::{descriptors, keys};

/// A signal came before the call had begun.
pub const NOT_STARTED: Errno = Errno::from_raw_os_error(513);
/// A signal interrupted a call that SA_RESTART would restart.
pub const RESTARTABLE: Errno = Errno::from_raw_os_error(512);

/// From this one on, signals are queued and never merged.
const FIRST_REAL_TIME: i32 = 32;

/// Where each general register, in hardware order, is in a signal context.
pub const CONTEXT_ORDER: [i32; 16] = {
    use libc::*;
    [
        REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI, REG_R8, REG_R9, REG_R10,
        REG_R11, REG_R12, REG_R13, REG_R14, REG_R15,
    ]
};

pub(super) static RUNTIME_FS: AtomicU64 = AtomicU64::new(0);

global_asm!(
    include_str!("routine.s"),
    include_str!("switch.s"),
    runtime_fs = sym RUNTIME_FS,
    on_signal = sym on_signal,
    key = sym keys::KEY,
    native_rights = const keys::NATIVE_RIGHTS,
    runtime_sp = const offset_of!(Tcb, runtime_sp),
    attention = const offset_of!(Tcb, attention),
    gpr = const offset_of!(Cpu, gpr),
    rip = const offset_of!(Cpu, rip),
    rflags = const offset_of!(Cpu, rflags),
    fs_base = const offset_of!(Cpu, fs_base),
    gs_base = const offset_of!(Cpu, gs_base),
);

#[expect(improper_ctypes, reason = "the assembly is given the offset of each field that it uses")]
unsafe extern "C" {
    fn spin_enter(tcb: *const Tcb, cpu: *mut Cpu, features: u64, xsave: *const u8);
    fn spin_enter_window();
    fn spin_enter_window_end();
    fn spin_leave(tcb: *const Tcb) -> !;
    fn spin_syscall(number: u64, arguments: *const [u64; 6], tcb: *const c_void) -> i64;
    fn spin_syscall_window();
    fn spin_syscall_window_end();
    fn spin_copy(to: *mut u8, from: *const u8, length: usize) -> bool;
    fn spin_copy_access();
    fn spin_copy_failed();
    fn spin_return_window();
    fn spin_return_window_end();
    fn spin_signal_entry();
    fn spin_signal_return();
}

fn at(label: unsafe extern "C" fn()) -> u64 {
    label as usize as u64
}

/// The handler and restorer for `sigaction`. Also notes the thread pointer that the handler needs.
pub(super) fn signal_entry() -> (u64, u64) {
    let fs: u64;
    // SAFETY: reads a register. The runtime is running, so it holds the runtime's value.
    unsafe { asm!("rdfsbase {}", out(reg) fs, options(nomem, nostack)) };
    RUNTIME_FS.store(fs, SeqCst);
    (at(spin_signal_entry), at(spin_signal_return))
}

/// Runs the program's own code until a signal comes. Gives the fault or system call, if it was one.
pub fn run_native(tcb: &Tcb, cpu: &mut Cpu) -> Option<Info> {
    let xsave = cpu.xsave.bytes().as_ptr();
    let cpu = &raw mut *cpu;
    // SAFETY: `spin_enter` returns like a C function, with the callee-saved registers intact.
    // Meanwhile only this thread's handler uses the TCB's cells and `cpu`.
    let trap = unsafe {
        *tcb.cpu.get() = cpu;
        spin_enter(tcb, cpu, Xsave::features(), xsave);
        (*tcb.trap.get()).take()
    };
    keys::open_all();
    tcb.native.store(false, SeqCst);
    trap
}

/// A system call that gives up when a signal comes, however early.
///
/// # Safety
/// As for `sys::raw`.
pub unsafe fn interruptible(tcb: &Tcb, number: u64, arguments: &[u64; 6]) -> Sys {
    // SAFETY: the caller vouches for the call.
    sys::decode(unsafe { spin_syscall(number, arguments, std::ptr::from_ref(tcb).cast()) })
}

/// Copies bytes, and fails if either end cannot be reached.
///
/// # Safety
/// Each end is either valid for Rust to use so, or in the program's range.
pub unsafe fn copy(to: *mut u8, from: *const u8, length: usize) -> Sys<()> {
    // SAFETY: a fault in the copy resumes at `spin_copy_failed`.
    unsafe { spin_copy(to, from, length) }.then_some(()).ok_or(Errno::FAULT)
}

/// The same two routines, for the fast path.
pub const MEANS: fastpath::Means = fastpath::Means { call: spin_syscall, copy: spin_copy };

/// The first call on a TCB's stack. `next` is moved off the old stack before it is called.
type Start<'a> = Option<&'a mut dyn FnMut() -> std::convert::Infallible>;

extern "C" fn start(next: *mut Start) -> ! {
    // SAFETY: `next` points to the caller's `Start`, which is alive until it has been called.
    match unsafe { (*next).take() }.expect("started once")() {}
}

/// Abandons the current stack for the TCB's, with no register carried over.
pub fn restart_on(tcb: &Tcb, next: impl FnOnce() -> std::convert::Infallible) -> ! {
    let mut next = Some(next);
    let mut call = || next.take().expect("called once")();
    let mut slot: Start = Some(&mut call);
    let blank = Cpu::new();
    let features = Xsave::features();
    // SAFETY: the new stack is unused, and nothing returns to the old one.
    unsafe {
        asm!(
            "xrstor64 [rsi]",
            "mov rsp, rcx",
            ".irp r, eax, ebx, ecx, edx, esi, ebp, r8d, r9d, r10d, r11d, r12d, r13d, r14d, r15d",
            "xor \\r, \\r",
            ".endr",
            "push 0", // A return address at which a backtrace ends.
            "jmp {start}",
            start = sym start,
            in("rdi") &raw mut slot, in("rsi") blank.xsave.bytes().as_ptr(), in("rcx") tcb.stack_top(),
            in("eax") features as u32, in("edx") (features >> 32) as u32, options(noreturn),
        )
    }
}

/// Starts a thread on the TCB's stack, with `flags` for `clone`. It begins without the process lock.
pub fn spawn<T>(tcb: &Tcb, flags: u64, entry: extern "C" fn(*mut T) -> !, argument: *mut T) -> Sys {
    let flags = flags | (libc::CLONE_PARENT_SETTID | libc::CLONE_CHILD_CLEARTID) as u64;
    let result: i64;
    // SAFETY: the child runs on its own stack and never returns into this frame.
    unsafe {
        asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, r13",
            "push 0",
            "jmp r12",
            "2:",
            inlateout("rax") libc::SYS_clone => result,
            in("rdi") flags, in("rsi") tcb.stack_top(), in("rdx") tcb.tid.as_ptr(), in("r10") tcb.tid.as_ptr(),
            in("r12") entry, in("r13") argument, out("rcx") _, out("r11") _,
        );
    }
    sys::decode(result).inspect_err(|_| tcb.tid.store(0, SeqCst))
}

unsafe extern "C" fn on_signal(
    signal: i32,
    raw: *const libc::siginfo_t,
    context: *mut libc::ucontext_t,
    fs: u64,
) {
    // SAFETY: the kernel put both structures on the signal stack, which is in this thread's block.
    let (tcb, info) = unsafe { (Tcb::around(context as u64), Info::from(*raw)) };
    // SAFETY: this is a synchronous signal's own context.
    if info.is_fault() && signal != libc::SIGSYS && unsafe { taint::on_fault(signal, raw, context) } {
        return;
    }
    // SAFETY: nothing else refers to the context now.
    let context = unsafe { &mut *context };
    let rip = context.uc_mcontext.gregs[REG_RIP as usize] as u64;
    let entering = (at(spin_enter_window)..at(spin_enter_window_end)).contains(&rip);
    if !info.is_fault() {
        note(tcb, &info);
    }
    // A wild jump can leave the program's range, but then the fault is at the instruction itself.
    let strayed = info.is_fault() && tcb.native.load(SeqCst) && (entering || info.address == rip);
    if rip < PROGRAM_END || strayed || entering {
        // SAFETY: `run_native` is in progress on this thread, and has lent `cpu` to the TCB.
        unsafe {
            if !entering {
                save(context, fs, &mut **tcb.cpu.get());
            }
            *tcb.trap.get() = info.is_fault().then_some(info);
            spin_leave(tcb);
        }
    }
    let registers = &mut context.uc_mcontext.gregs;
    if info.is_fault() {
        if rip != at(spin_copy_access) {
            crash(signal, rip);
        }
        registers[REG_RIP as usize] = at(spin_copy_failed) as i64;
        return;
    }
    if (at(spin_return_window)..at(spin_return_window_end)).contains(&rip) {
        registers[REG_RIP as usize] = at(spin_return_window_end) as i64;
    }
    let end = at(spin_syscall_window_end);
    if (at(spin_syscall_window)..end).contains(&rip) {
        // `syscall` leaves its return address in rcx, which stays when the kernel backs up to restart.
        let why = if registers[REG_RCX as usize] as u64 == end { RESTARTABLE } else { NOT_STARTED };
        registers[REG_RAX as usize] = sys::encode(Err(why));
        registers[REG_RIP as usize] = end as i64;
    }
    // SAFETY: the kernel's mask is the first word of the C library's.
    unsafe { (&raw mut context.uc_sigmask).cast::<u64>().write((!Set::RESERVED).0) };
    taint::interrupt();
}

fn note(tcb: &Tcb, info: &Info) {
    if !info.is_kick() && !tcb.caught().contains(info.signal) {
        // SAFETY: the thread reads a slot only while its bit is set.
        unsafe { (*tcb.infos.get())[info.signal as usize - 1] = *info };
        tcb.caught.fetch_or(Set::of(info.signal).0, SeqCst);
    } else if info.signal >= FIRST_REAL_TIME && !Set::RESERVED.contains(info.signal) {
        // The one before came during a fault's handler, whose return unblocked this. A thread's own queue is served first.
        signal::queue(sys::tid(), info);
    }
    tcb.attention.store(1, SeqCst);
}

/// # Safety
/// `context` is a signal's, with its XSAVE image.
unsafe fn save(context: &libc::ucontext_t, fs: u64, cpu: &mut Cpu) {
    let registers = &context.uc_mcontext.gregs;
    cpu.gpr = CONTEXT_ORDER.map(|index| registers[index as usize] as u64);
    cpu.rip = registers[REG_RIP as usize] as u64;
    cpu.rflags = registers[REG_EFL as usize] as u64;
    cpu.fs_base = fs;
    let image = cpu.xsave.bytes_mut();
    // SAFETY: the kernel saves at least the components that `Xsave` does, in the standard format.
    unsafe {
        asm!("rdgsbase {}", out(reg) cpu.gs_base, options(nomem, nostack));
        image.as_mut_ptr().copy_from_nonoverlapping(context.uc_mcontext.fpregs.cast(), image.len());
    }
    make_restorable(&mut cpu.xsave);
}

/// Clears whatever in an XSAVE image would make `xrstor` fault.
pub fn make_restorable(xsave: &mut Xsave) {
    const MXCSR_RESERVED: std::ops::Range<usize> = 26..28;
    const HEADER: std::ops::Range<usize> = 512..576;
    let image = xsave.bytes_mut();
    let (present, rest) = image[HEADER].split_at_mut(8);
    let known = bytemuck::pod_read_unaligned::<u64>(present) & Xsave::features();
    present.copy_from_slice(&known.to_le_bytes());
    rest.fill(0);
    image[MXCSR_RESERVED].fill(0);
}

/// A fault in the runtime itself. The heap may be at fault, so this allocates nothing.
fn crash(signal: i32, rip: u64) -> ! {
    use std::io::Write;
    let mut line = std::io::Cursor::new([0; 128]);
    let offset = rip.wrapping_sub(at(spin_signal_entry)) as i64;
    let _ = writeln!(line, "spin: internal error: signal {signal}, {offset} bytes from spin_signal_entry");
    let _ = rustix::io::write(descriptors::program(2), &line.get_ref()[..line.position() as usize]);
    sys::exit(crate::FAILURE)
}
