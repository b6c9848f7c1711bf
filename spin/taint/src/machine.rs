//! The switch between Rust and generated code.
//!
//! Generated code runs with the program's registers and stack, the runtime's FS, and GS near the shadow, so
//! that a prefix reaches the labels of any operand. Its own variables are in the [`Context`]. It leaves by
//! writing a side exit's number there and jumping to `leave`; after a fault, [`on_fault`] does that for it.

use crate::layout::{CACHE, CONTEXT, GS_BASE, Mapping, PAGE};
use crate::{Cpu, Xsave, regs};
use std::arch::{asm, naked_asm};
use std::io;
use std::mem::offset_of;

pub const CACHE_SIZE: u64 = 32 << 20;
/// The side exit that a fault leaves by.
pub const FAULT: u32 = u32::MAX;
/// CF, PF, AF, ZF, SF, DF, OF and ID. The program's other flags are never loaded.
const REAL_FLAGS: u64 = 0x20_0cd5;

#[repr(C)]
pub struct Context {
    /// The program's values of borrowed registers. In `rsp`'s place are the flags, as `lahf; seto al` gives them.
    pub spills: [u64; 16],
    /// Where a mask or vector register is put to be compared.
    pub control: [u8; 64],
    pub fs_base: u64,
    pub gs_base: u64,
    pub lowest_sp: u64,
    /// As in [`Labels`](crate::Labels).
    pub forbidden_branches: u8,
    /// Backward and indirect branches to go before leaving.
    pub budget: u32,
    pub side_exit: u32,
    pub leave: u64,
    entry: u64,
    runtime_sp: u64,
    program_sp: u64,
    pub fault_address: u64,
    pub fault: libc::siginfo_t,
}

/// The address of a field of the [`Context`].
macro_rules! field {
    ($name:ident) => {
        $crate::layout::CONTEXT + std::mem::offset_of!($crate::machine::Context, $name) as u64
    };
}
pub(crate) use field;

const fn from_gs(address: u64) -> i64 {
    address.wrapping_sub(GS_BASE) as i64
}

pub struct Machine {
    context: Mapping,
}

impl Machine {
    pub fn new() -> io::Result<Self> {
        const HWCAP2_FSGSBASE: u64 = 2;
        // SAFETY: `getauxval` has no preconditions.
        if unsafe { libc::getauxval(libc::AT_HWCAP2) } & HWCAP2_FSGSBASE == 0
            || !is_x86_feature_detected!("xsave")
        {
            return Err(io::Error::other(
                "tracking needs a CPU with XSAVE and FSGSBASE, and Linux 5.9 or later",
            ));
        }
        let context = Mapping::new(CONTEXT, PAGE, libc::PROT_READ | libc::PROT_WRITE)?;
        let mut machine = Self { context };
        machine.reset(u64::MAX);
        Ok(machine)
    }

    pub fn context(&mut self) -> &mut Context {
        // SAFETY: `self` owns the mapping, any bytes are a valid context, and generated code runs only
        // while `self` is borrowed by `enter`.
        unsafe { &mut *(CONTEXT as *mut Context) }
    }

    pub fn lowest_sp(&self) -> u64 {
        // SAFETY: as in `context`.
        unsafe { (*(CONTEXT as *const Context)).lowest_sp }
    }

    /// Erases the program's values from the context, and from this thread's vector registers.
    pub fn wipe(&mut self) {
        let lowest_sp = self.lowest_sp();
        self.context.discard(CONTEXT..CONTEXT + PAGE);
        self.reset(lowest_sp);
        let initial = Cpu::new();
        // SAFETY: the image is valid and aligned; it holds the default controls, and the ABI lets a call
        // change every other register in it.
        unsafe {
            asm!("xrstor64 [{}]", in(reg) &initial.xsave, in("rax") Xsave::features(), in("rdx") 0, clobber_abi("C"))
        };
    }

    fn reset(&mut self, lowest_sp: u64) {
        self.context().leave = leave as *const () as u64;
        self.context().lowest_sp = lowest_sp;
    }

    /// Runs generated code until it leaves, and gives the side exit. `cpu.rip` is not used.
    ///
    /// # Safety
    /// `entry` is generated code that ends by leaving. Unless `vectors`, it uses none of the xsave state.
    /// A [`ShadowSegment`] is alive on this thread.
    pub unsafe fn enter(&mut self, entry: u64, cpu: &mut Cpu, vectors: bool) -> u32 {
        let context = self.context();
        (context.entry, context.fs_base, context.gs_base) = (entry, cpu.fs_base, cpu.gs_base);
        let rflags = cpu.rflags;
        cpu.rflags &= REAL_FLAGS;
        // SAFETY: by the caller's promises, the code comes back through `leave`, which restores what the ABI requires.
        unsafe { switch(cpu, if vectors { Xsave::features() } else { 0 }) };
        cpu.rflags = cpu.rflags & REAL_FLAGS | rflags & !REAL_FLAGS;
        self.context().side_exit
    }
}

/// Points this thread's GS at the shadow for as long as it lives.
pub struct ShadowSegment(u64);

impl ShadowSegment {
    pub fn new(_: &Machine) -> Self {
        let previous;
        // SAFETY: there is a `Machine` only where FSGSBASE works, and Rust does not use GS.
        unsafe { asm!("rdgsbase {}", "wrgsbase {}", out(reg) previous, in(reg) GS_BASE, options(nostack)) };
        Self(previous)
    }
}

impl Drop for ShadowSegment {
    fn drop(&mut self) {
        // SAFETY: as in `new`.
        unsafe { asm!("wrgsbase {}", in(reg) self.0, options(nostack)) };
    }
}

/// Leaves on the runtime's stack, from the top: the `Cpu`, the xsave mask, MXCSR and the callee-saved registers.
#[unsafe(naked)]
unsafe extern "sysv64" fn switch(cpu: *mut Cpu, features: u64) {
    naked_asm!(
        ".irp register, rbx, rbp, r12, r13, r14, r15",
        "push \\register",
        ".endr",
        "push rax",
        "push rsi",
        "push rdi",
        "mov gs:[{runtime_sp}], rsp",
        "test esi, esi",
        "jz 2f",
        "stmxcsr [rsp + 16]",
        "mov eax, esi",
        "xor edx, edx",
        "xrstor64 [rdi + {xsave}]",
        "2:",
        "push qword ptr [rdi + {rflags}]",
        "popfq",
        "mov rax, rdi",
        ".set .Lgpr, 8",
        ".irp register, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15",
        "mov \\register, [rax + .Lgpr]",
        ".set .Lgpr, .Lgpr + 8",
        ".endr",
        "mov rax, [rax]",
        "jmp qword ptr gs:[{entry}]",
        runtime_sp = const from_gs(field!(runtime_sp)),
        entry = const from_gs(field!(entry)),
        xsave = const offset_of!(Cpu, xsave),
        rflags = const offset_of!(Cpu, rflags),
    )
}

/// Returns from [`switch`].
#[unsafe(naked)]
unsafe extern "sysv64" fn leave() {
    naked_asm!(
        "mov gs:[{program_sp}], rsp",
        "mov rsp, gs:[{runtime_sp}]",
        "mov gs:[{entry}], rax",
        "pop rax",
        ".set .Lgpr, 8",
        ".irp register, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15",
        "mov [rax + .Lgpr], \\register",
        ".set .Lgpr, .Lgpr + 8",
        ".endr",
        "mov rdi, rax",
        "mov rax, gs:[{entry}]",
        "mov [rdi], rax",
        "mov rax, gs:[{program_sp}]",
        "mov [rdi + {rsp}], rax",
        "pushfq",
        "pop qword ptr [rdi + {rflags}]",
        "cld",
        "pop rax",
        "test eax, eax",
        "jz 4f",
        "xor edx, edx",
        "xsave64 [rdi + {xsave}]",
        "ldmxcsr [rsp]",
        "test byte ptr [rdi + {in_use}], 1",
        "jz 3f",
        "fninit",
        "3:",
        "test al, 4",
        "jz 4f",
        "vzeroupper",
        "4:",
        "pop rax",
        ".irp register, r15, r14, r13, r12, rbp, rbx",
        "pop \\register",
        ".endr",
        "ret",
        program_sp = const from_gs(field!(program_sp)),
        runtime_sp = const from_gs(field!(runtime_sp)),
        entry = const from_gs(field!(entry)),
        rsp = const 8 * regs::RSP,
        xsave = const offset_of!(Cpu, xsave),
        in_use = const offset_of!(Cpu, xsave) + crate::cpu::HEADER_OFFSET,
        rflags = const offset_of!(Cpu, rflags),
    )
}

/// Claims a fault in generated code: the context then resumes so that the engine deals with it.
///
/// # Safety
/// The arguments are those of an `SA_SIGINFO` handler, which runs on an alternate stack and returns.
pub unsafe fn on_fault(signal: i32, info: *const libc::siginfo_t, context: *mut libc::ucontext_t) -> bool {
    // SAFETY: the kernel gave the handler these pointers.
    let (info, rip) = unsafe { (&*info, &mut (*context).uc_mcontext.gregs[libc::REG_RIP as usize]) };
    let synchronous =
        matches!(signal, libc::SIGSEGV | libc::SIGBUS | libc::SIGILL | libc::SIGFPE | libc::SIGTRAP);
    // A code of zero or less means that a process sent the signal.
    if !synchronous || info.si_code <= 0 || !(CACHE..CACHE + CACHE_SIZE).contains(&(*rip as u64)) {
        return false;
    }
    // SAFETY: generated code was running on this thread, so the context is mapped and Rust is not using it.
    let shared = unsafe { &mut *(CONTEXT as *mut Context) };
    (shared.side_exit, shared.fault_address, shared.fault) = (FAULT, *rip as u64, *info);
    *rip = shared.leave as i64;
    true
}
