//! Moving to where a call is to be made again, and ending the call if that fails.

use super::{OUTAGE, placeholders};
use crate::guest::action::{Missed, Visit};
use crate::guest::served_call::{Next, Stall};
use crate::guest::{Action, Task};
use crate::platform::sys::Errno;
use crate::syscall::paths::Target;
use crate::syscall::{Detour, Outcome, SYSCALL_LENGTH, call_name, conclude};
use crate::visit;

pub struct Departure {
    pub cause: String,
    pub target: Box<Target>,
}

impl Departure {
    /// Asks the run loop for the visit. `then` learns that the call has been made there, or else how it ends here.
    pub fn then(
        self,
        task: &mut Task,
        then: impl FnOnce(&mut Task, Outcome) -> Outcome + 'static,
    ) -> Outcome {
        let Target { owner, resolution, .. } = *self.target;
        let (done, origin, reserved) = (resolution.done, resolution.origin.clone(), resolution.reserved);
        task.cpu.rip -= SYSCALL_LENGTH;
        let visit = Visit::new(owner.clone(), self.cause, move |task, moved| {
            placeholders::conclude_reservation(task, reserved);
            task.cpu.rip += if moved.is_err() { SYSCALL_LENGTH } else { 0 };
            let mut fail = |errno: Errno, reason| {
                visit::report_outage(task, call_name(task), &owner, reason);
                if done > 0 { Ok(done) } else { Err(errno.into()) }
            };
            let outcome = match moved {
                Ok(()) => Err(Detour::Ended(Ok(()))),
                Err(Missed::Again) => Err(Detour::Stall(Stall { done, next: Next::Repeat { origin } })),
                Err(Missed::Down(reason)) => fail(OUTAGE, reason),
                Err(Missed::Unfit(errno, reason)) => fail(errno, reason),
            };
            let outcome = then(task, outcome);
            conclude(task, outcome)
        });
        Err(Action::from(Visit { resolution: Some(resolution), ..visit }).into())
    }
}
