//! A system call in a twin. It makes the few that need nothing of home's, and goes home for the rest.

use libc::*;
use syscalls::Family;

use super::paths::Target;
use super::{Call, Detour, Outcome, checks, conclude, emulated, inputs, remote};
use crate::guest::served_call::Next;
use crate::guest::{Process, Step, Task};
use crate::platform::sys::{self, extent};

/// The thread has just executed `syscall`.
pub fn handle(task: &mut Task) -> Step {
    let outcome = dispatch(task);
    conclude(task, outcome)
}

fn dispatch(task: &mut Task) -> Outcome {
    let mut call = inputs::gather(task)?;
    let mut buffers = call.effects.reads.iter().chain(&call.effects.writes);
    if call.resolution.is_none() && buffers.any(|buffer| task.process.memory.is_shared(buffer)) {
        return Err(Detour::Home(task.process.role.need_shared_memory()));
    }
    // Only home's policy need name the secret variables that it may pass on.
    if call.family == Family::Exec {
        return Err(Detour::home_for(&call));
    }
    let payload = inputs::check(task, &mut call, None)?;
    if checks::filter(task, &call)?.is_some() {
        return Err(Detour::home_for(&call));
    }
    call.check_form()?;
    // Only home knows whether a name or an address has a rule.
    let has_address = remote::names_address(task, &call);
    let open = Target::by_descriptor(&task.process, &call);
    let is_on_open = open.is_some();
    if let Some(target) = target(&task.process, &call, open) {
        return remote::serve_in_twin(task, &call, &target);
    }
    let view = &task.process.view;
    let names_something = has_address || !call.effects.paths.is_empty();
    if names_something && view.has_creator_rules() && !is_on_open {
        return Err(Next::Repeat { origin: Some(view.domain.clone()) }.into());
    }
    if !has_address {
        inputs::refuse_labelled(task, call.name(), payload)?;
    }
    answer(task, &call)
}

/// The resource that a call is on, if it is `open` or home has sent the process here for it.
fn target(process: &Process, call: &Call, open: Option<Target>) -> Option<Target> {
    match open {
        Some(target) => Some(target).filter(|it| call.resolution.is_some() || !it.is_for_placeholder(call)),
        None => Some(Target {
            owner: process.view.domain.clone(),
            open: None,
            resolution: call.resolution.clone()?,
        }),
    }
}

fn answer(task: &mut Task, call: &Call) -> Outcome {
    let [address, length, ..] = call.arguments;
    Ok(match call.number {
        SYS_getrandom => {
            task.process.memory.open(&extent(address, length));
            // SAFETY: the kernel writes to the program's buffer only.
            let filled = unsafe { sys::raw(call.number as u64, &call.arguments) }?;
            task.process.memory.clear_labels(extent(address, filled));
            filled
        }
        // With no other thread, nothing can be waiting. `pthread_once` wakes regardless.
        SYS_futex if !task.process.is_threaded() && call.int(1) == FUTEX_WAKE | FUTEX_PRIVATE_FLAG => 0,
        _ if call.family == Family::Map && emulated::is_anonymous(task, call) => {
            emulated::change_mapping(task, call)?
        }
        // A twin's vDSO has no data, and would give zero for a coarse clock.
        _ => {
            emulated::answer_anywhere(task, call, CLOCK_REALTIME).ok_or_else(|| Detour::home_for(call))??
        }
    })
}
