//! Entering the runtime for a system call without a signal.
//!
//! While a thread is native, its GS leads to its TCB, unless the program has a use for GS. A *stub* checks
//! that, and jumps to `spin_stub_entry`, which does what the signal handler would: it saves the registers as
//! they are after `syscall`, and returns from `run_native`. A signal meanwhile finds the runtime running.
//!
//! On the way it offers the call to [the fast path](fastpath), and goes straight back to the program if that
//! has seen it through. The way back is a window, as in `switch`.

use std::arch::{asm, global_asm};
use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fastpath::{FastPath, Way};
use taint::layout::PROGRAM_END;
use taint::{Cpu, Xsave};

use super::signal::Info;
use super::switch::{self, RUNTIME_FS};
use super::tcb::{SIGNAL_STACK, SPILL, Tcb};

pub const SYS_USER_DISPATCH: i32 = 2;
pub const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
/// What a stub has for `errno` in the trap that it stands for.
pub const TAKEN: i32 = 1;
/// The same, if the fast path has made the call. Its result is the trap's second word.
pub const MADE: i32 = 2;
pub const STUB_SIZE: u64 = 64;

/// Where GS points in the TCB's block: at its guard page, so that a stray use of GS still faults.
const GS_OFFSET: u64 = SIGNAL_STACK.end;
const TRAP_FLAG: u64 = 1 << 8;

static FEATURES: AtomicU64 = AtomicU64::new(0);
static DEFAULT_MXCSR: u32 = 0x1f80;

global_asm!(
    include_str!("routine.s"),
    include_str!("stub.s"),
    key = sym super::keys::KEY,
    native_rights = const super::keys::NATIVE_RIGHTS,
    spill = const SPILL.start as i64 - GS_OFFSET as i64,
    gs_offset = const GS_OFFSET,
    cpu = const offset_of!(Tcb, cpu),
    fast_path = const offset_of!(Tcb, fast_path),
    result = const offset_of!(Tcb, result),
    attention = const offset_of!(Tcb, attention),
    runtime_sp = const offset_of!(Tcb, runtime_sp),
    gpr = const offset_of!(Cpu, gpr),
    rip = const offset_of!(Cpu, rip),
    rflags = const offset_of!(Cpu, rflags),
    fs_base = const offset_of!(Cpu, fs_base),
    gs_base = const offset_of!(Cpu, gs_base),
    xsave = const offset_of!(Cpu, xsave),
    runtime_fs = sym RUNTIME_FS,
    features = sym FEATURES,
    default_mxcsr = sym DEFAULT_MXCSR,
    drive = sym fastpath::drive,
    declined = const Way::Declined as u64,
    done = const Way::Done as u64,
    taken = const TAKEN,
    made = const MADE,
);

/// Code for the address `stub` that runs `load`, and then makes the system call at `syscall`.
/// It changes no flag, and no register but those that `syscall` does.
pub fn stub(stub: u64, load: &[u8], syscall: u64) -> Vec<u8> {
    const { assert!(PROGRAM_END == 1 << 44) };
    let entry: u64;
    // SAFETY: only takes an address.
    unsafe { asm!("lea {}, [rip + spin_stub_entry]", out(reg) entry, options(nomem, nostack)) };
    let after = (syscall + 2).wrapping_sub(stub + load.len() as u64 + 32) as u32;
    let back = syscall.wrapping_sub(stub + load.len() as u64 + 50) as u32;
    #[rustfmt::skip]
    let code: &[&[u8]] = &[
        load,
        &[0xf3, 0x48, 0x0f, 0xae, 0xc9],                            // rdgsbase rcx
        &[0x48, 0x8d, 0x0c, 0xcd, 0, 0, 0, 0],                      // lea rcx, [rcx * 8]
        &[0x48, 0x8d, 0x0c, 0x09],                                  // lea rcx, [rcx * 2]
        &[0x48, 0x0f, 0xc9, 0x0f, 0xb7, 0xc9],                      // bswap rcx; movzx ecx, cx
        &[0xe3, 20],                                                // jrcxz TRAP, if GS is below PROGRAM_END
        &[0x48, 0x8d, 0x0d], &after.to_le_bytes(),                  // lea rcx, [after the syscall]
        &[0x49, 0xbb], &entry.to_le_bytes(), &[0x41, 0xff, 0xe3],   // mov r11, spin_stub_entry; jmp r11
        &[0xe9], &back.to_le_bytes(),                               // TRAP: jmp syscall
    ];
    code.concat()
}

/// Whether the program traps after each of its instructions.
pub fn is_stepping(cpu: &Cpu) -> bool {
    cpu.rflags & TRAP_FLAG != 0
}

/// As `switch::run_native`, for a program that has stubs.
pub fn run_native(tcb: &Tcb, cpu: &mut Cpu, fast_path: Option<&FastPath>) -> Option<Info> {
    // A twin inherits its stubs, perhaps from another CPU.
    FEATURES.store(Xsave::features(), Relaxed);
    let base = std::ptr::from_ref(tcb) as u64;
    // Otherwise stubs fall back on `syscall`, unless the program puts back a value that it read here.
    if cpu.gs_base == 0 && !is_stepping(cpu) {
        cpu.gs_base = base + GS_OFFSET;
    }
    // SAFETY: the cell is this thread's, and only a stub reads it, before `run_native` returns.
    unsafe { *tcb.fast_path.get() = fast_path.map_or(std::ptr::null(), std::ptr::from_ref) };
    let mut trap = switch::run_native(tcb, cpu);
    // A stub says what it did in place of GS.
    let way = [TAKEN, MADE].into_iter().find(|&way| cpu.gs_base == base + way as u64);
    if let Some(way) = way {
        let info = trap.insert(Info::new(libc::SIGSYS, SYS_USER_DISPATCH, cpu.rip));
        (info.errno, info.rest[0]) = (way, u64::from(AUDIT_ARCH_X86_64) << 32);
        // SAFETY: as above.
        info.rest[1] = unsafe { *tcb.result.get() } as u64;
    }
    if way.is_some() || cpu.gs_base == base + GS_OFFSET {
        cpu.gs_base = 0;
    }
    trap
}
