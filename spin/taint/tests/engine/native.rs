//! Runs code natively from a given state. It shares no code with the engine, which it is the oracle for.

use std::arch::{asm, naked_asm};
use std::mem::offset_of;
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::Relaxed};
use taint::{Cpu, Xsave};

static STACK: AtomicU64 = AtomicU64::new(0);
static SCRATCH: AtomicU64 = AtomicU64::new(0);
static SIGNAL: AtomicI32 = AtomicI32::new(0);

/// Runs until the code jumps to [`finish`] or faults, and gives the signal if it does.
pub fn run(cpu: &mut Cpu) -> Option<i32> {
    SIGNAL.store(0, Relaxed);
    let initial = Cpu::new();
    // SAFETY: the tests' code ends in `finish` or faults, and touches only the bench's memory. FS and the
    // floating-point controls are put back before any Rust runs.
    unsafe {
        asm!(
            "rdfsbase r12", "call {start}", "wrfsbase r12", "mov eax, r14d", "xor edx, edx", "xrstor64 [r13]",
            start = sym start, in("rdi") cpu, in("r14") Xsave::features(), in("r13") &initial.xsave, out("r12") _,
            clobber_abi("C"),
        );
    }
    Some(SIGNAL.load(Relaxed)).filter(|&signal| signal != 0)
}

/// Ends the native run that has faulted.
pub fn abandon(signal: i32, context: &mut libc::ucontext_t) {
    SIGNAL.store(signal, Relaxed);
    context.uc_mcontext.gregs[libc::REG_RIP as usize] = finish as *const () as i64;
}

#[unsafe(naked)]
unsafe extern "C" fn start() {
    naked_asm!(
        "push rbx; push rbp; push r12; push r13; push r14; push r15; push rdi",
        "mov [rip + {stack}], rsp",
        "mov rax, [rdi + {fs}]; wrfsbase rax; mov rax, [rdi + {gs}]; wrgsbase rax",
        "mov rax, [rdi + {rip}]; mov [rip + {scratch}], rax",
        "mov eax, r14d; xor edx, edx; xrstor64 [rdi + {xsave}]",
        "push [rdi + {rflags}]; popfq",
        "mov rsp, rdi",
        "pop rax; pop rcx; pop rdx; pop rbx; pop rbp; pop rbp; pop rsi; pop rdi",
        "pop r8; pop r9; pop r10; pop r11; pop r12; pop r13; pop r14; pop r15",
        "mov rsp, [rsp - 96]",
        "jmp [rip + {scratch}]",
        stack = sym STACK, scratch = sym SCRATCH,
        fs = const offset_of!(Cpu, fs_base), gs = const offset_of!(Cpu, gs_base), rip = const offset_of!(Cpu, rip),
        rflags = const offset_of!(Cpu, rflags), xsave = const offset_of!(Cpu, xsave),
    )
}

#[unsafe(naked)]
pub unsafe extern "C" fn finish() {
    naked_asm!(
        "mov [rip + {scratch}], rsp",
        "mov rsp, [rip + {stack}]; mov rsp, [rsp]; lea rsp, [rsp + 128]",
        "push r15; push r14; push r13; push r12; push r11; push r10; push r9; push r8",
        "push rdi; push rsi; push rbp; push [rip + {scratch}]; push rbx; push rdx; push rcx; push rax",
        "mov rsp, [rip + {stack}]; pop rdi",
        "pushfq; pop [rdi + {rflags}]; cld",
        "rdfsbase rax; mov [rdi + {fs}], rax; rdgsbase rax; mov [rdi + {gs}], rax",
        "pop r15; pop r14; pop r13; pop r12; pop rbp; pop rbx",
        "mov eax, r14d; xor edx, edx; xsave64 [rdi + {xsave}]",
        "ret",
        stack = sym STACK, scratch = sym SCRATCH,
        fs = const offset_of!(Cpu, fs_base), gs = const offset_of!(Cpu, gs_base),
        rflags = const offset_of!(Cpu, rflags), xsave = const offset_of!(Cpu, xsave),
    )
}
