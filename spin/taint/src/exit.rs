//! The engine's contract with the runtime: where code comes from, and why it stops running.

use crate::{Label, Run};
use iced_x86::{Formatter, Instruction, IntelFormatter};

/// The program's code, as the runtime knows it.
pub trait Code {
    /// Copies program bytes as tracked mode should see them. Short, or 0, where they are not executable.
    fn fetch(&self, address: u64, buffer: &mut [u8]) -> usize;
    /// Whether the code is writable or shared, and so must be compared each time that it runs.
    fn is_volatile(&self, address: u64) -> bool;
    fn is_hooked(&self, address: u64) -> bool;
}

/// Registers and labels are exact at an instruction boundary. Unless a variant says otherwise, `rip` is
/// at an instruction that has not run.
#[derive(derive_more::Debug)]
pub enum Exit {
    /// The budget is spent, or [`interrupt`](crate::interrupt) was called.
    Budget,
    /// `rip` is after a `syscall`, and `rcx` and `r11` are set. The arguments' labels are unchecked.
    Syscall,
    /// The address is hooked.
    Hook,
    /// The instruction computes with, branches on or addresses through foreign bytes. These are all its
    /// labelled inputs, foreign or not.
    #[debug("Foreign({needs:x?})")]
    Foreign { needs: Vec<Run> },
    /// The instruction would store a labelled or foreign byte in a page that is not admitted.
    #[debug("FirstLabel({page:#x})")]
    FirstLabel { page: u64 },
    /// The instruction faulted, as it would natively. After a trap, `rip` is past it.
    #[debug("Fault({signal})")]
    Fault { signal: i32, info: libc::siginfo_t },
    /// The instruction may not run. The reason holds no data.
    #[debug("Stop({reason})")]
    Stop { reason: String, label: Label },
    /// Translated code has just stored above the program's memory. Nothing is exact any more.
    Strayed,
}

/// A fault that the engine raises itself.
pub(crate) fn fault(signal: i32, code: i32, address: u64) -> Exit {
    // SAFETY: zeros are a valid `siginfo_t`.
    let mut info: libc::siginfo_t = unsafe { std::mem::zeroed() };
    (info.si_signo, info.si_code) = (signal, code);
    // SAFETY: on x86-64, `si_addr` is the third word of the 128-byte structure.
    unsafe { (&raw mut info).cast::<u64>().add(2).write(address) };
    Exit::Fault { signal, info }
}

/// The fault of the program's instruction at `rip`, given that of its copy in generated code.
pub(crate) fn program_fault(info: libc::siginfo_t, rip: u64) -> Exit {
    match info.si_signo {
        signal @ (libc::SIGILL | libc::SIGFPE) => fault(signal, info.si_code, rip),
        signal => Exit::Fault { signal, info },
    }
}

/// Stops at an instruction, which `problem` goes on to describe.
pub(crate) fn stop(instruction: &Instruction, problem: &str, label: Label) -> Exit {
    let mut reason = String::from("`");
    IntelFormatter::new().format(instruction, &mut reason);
    Exit::Stop { reason: format!("{reason}` {problem}"), label }
}
