//! System calls. [Home](home) and [a twin](twin) each take one along the same road, as far as they can:
//!
//! 1. its row in the table, which makes a [`Call`];
//! 2. the check that no labelled byte is among its [`inputs`], other than data that a Spry is to judge;
//! 3. the program's own seccomp filters, and then the table's refusal, if it has one;
//! 4. a Spry, if it names a resource that the policy does, after a move to the owner unless it is forwarded;
//! 5. whichever copy is running, if any can answer it;
//! 6. at home, and within `default: deny`: the runtime, if it keeps that state, or else the kernel.
//!
//! A busy call that is sure to end in the kernel at home may take [the fast path](fast_path) instead.

#![expect(non_upper_case_globals, reason = "libc spells system calls as the kernel does")]

mod call;
mod checks;
mod emulated;
pub mod errand;
mod fast_path;
pub mod home;
mod inputs;
mod kernel;
mod paths;
mod reload;
mod remote;
pub mod twin;

use taint::regs::RAX;

use self::call::Call;
pub use self::call::call_name;
pub use self::checks::check_inherited_descriptors;
pub use self::emulated::{Handover, RESUME, erase_first_stack};
pub use self::fast_path::{new_fast_path, open_fast_path};
pub use self::remote::{follow_up, hand_over_stdin, resume_call};
use crate::guest::served_call::{Next, Stall};
use crate::guest::{Action, Step, Task};
use crate::platform::sys::{self, Errno, Sys};
use crate::visit;

const SYSCALL_LENGTH: u64 = 2;

/// Every way for a call to end, other than with a result.
#[derive(derive_more::From)]
pub enum Detour {
    #[from]
    Failed(Errno),
    /// Make it again, once signals have been dealt with.
    Again,
    /// Make it again at home, for this cause.
    Home(String),
    /// It is unfinished, and is to be seen through at home.
    Stall(Stall),
    /// The registers are as they should be, and the run loop may have something to do.
    Ended(Step),
}

impl Detour {
    fn home_for(call: &Call) -> Detour {
        Detour::Home(call.name().to_owned())
    }
}

impl From<Next> for Detour {
    fn from(next: Next) -> Detour {
        Detour::Stall(Stall { done: 0, next })
    }
}

impl From<Action> for Detour {
    fn from(action: Action) -> Detour {
        Detour::Ended(Err(action))
    }
}

pub type Outcome<T = u64> = Result<T, Detour>;

fn conclude(task: &mut Task, outcome: Outcome) -> Step {
    let step = match outcome {
        Ok(result) => return give_result(task, Ok(result)),
        Err(Detour::Failed(errno)) => return give_result(task, Err(errno)),
        Err(Detour::Ended(step)) => return step,
        Err(Detour::Again) => Ok(()),
        Err(Detour::Home(cause)) => Err(Action::GoHome(cause)),
        Err(Detour::Stall(stall)) => Err(Action::Block(stall)),
    };
    task.cpu.rip -= SYSCALL_LENGTH;
    step
}

fn give_result(task: &mut Task, result: Sys) -> Step {
    task.process.note_progress();
    task.set_register(RAX, sys::encode(result) as u64);
    Ok(())
}

/// Refuses the call that the thread is making.
fn deny(task: &mut Task, reason: impl Into<String>) -> Detour {
    visit::refuse(task, call_name(task), reason);
    Errno::ACCESS.into()
}
