//! A system call in a twin. It makes the few that need nothing of home's, and goes home for the rest.

use libc::*;
use syscalls::Family;

use super::paths::Target;
use super::{Call, Detour, Outcome, SYSCALL_LENGTH, checks, conclude, emulated, inputs, remote};
use crate::guest::files::Kind;
use crate::guest::served_call::Next;
use crate::guest::{Action, Process, Step, Task};
use crate::platform::sys::{self, Errno, extent};

/// A thread that yields so often in one visit is waiting for another.
const MOST_YIELDS: u32 = 64;

/// The thread has just executed `syscall`.
pub fn handle(task: &mut Task) -> Step {
    let outcome = dispatch(task);
    match conclude(task, outcome) {
        Err(Action::GoHome(_)) if task.is_confined() => Err(Action::Errand),
        step => step,
    }
}

fn dispatch(task: &mut Task) -> Outcome {
    let mut call = inputs::gather(task)?;
    let mut buffers = call.effects.reads.iter().chain(&call.effects.writes);
    if call.resolution.is_none() && buffers.any(|buffer| task.process.memory.is_shared(buffer)) {
        // Home would see no labels in an errand.
        if task.is_confined() {
            inputs::check(task, &mut call, None)?;
        }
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
    if let Some(outcome) = around_close(task, &call) {
        return outcome;
    }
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

/// An errand could not be undone, so a call that cannot leave closes this domain's files when home next hears of it.
fn around_close(task: &mut Task, call: &Call) -> Option<Outcome> {
    let (is_confined, Process { files, migration, view, .. }) = (task.is_confined(), &mut *task.process);
    let closed = &mut migration.deferred.closed;
    // Closing a file releases its locks.
    let may_lock = !closed.is_empty() && matches!(call.number, SYS_flock | SYS_fcntl);
    if may_lock || call.effects.fds.iter().any(|fd| closed.contains(fd)) {
        return Some(Err(Detour::home_for(call)));
    }
    let file = files.descriptors.get(&call.int(0)).filter(|_| is_confined && call.number == SYS_close)?;
    (file.owner == view.domain && file.kind == Kind::File).then(|| {
        closed.push(call.int(0));
        Ok(0)
    })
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
        SYS_futex | SYS_sched_yield if task.is_confined() => among_threads(task, call)?,
        _ if call.family == Family::Map && emulated::is_anonymous(task, call) => {
            emulated::change_mapping(task, call)?
        }
        // A twin's vDSO has no data, and would give zero for a coarse clock.
        _ => {
            emulated::answer_anywhere(task, call, CLOCK_REALTIME).ok_or_else(|| Detour::home_for(call))??
        }
    })
}

/// No other thread can run until the process leaves. Waking one can wait for that, and waiting for one cannot.
fn among_threads(task: &mut Task, call: &Call) -> Outcome {
    let (word, operation) = (call.arguments[0], call.int(1) & FUTEX_CMD_MASK);
    let is_one_of = |commands: [i32; 2]| commands.contains(&operation);
    if call.number == SYS_sched_yield {
        let twin = task.process.role.twin();
        twin.yields += 1;
        if twin.yields < MOST_YIELDS || !twin.home_has_threads {
            return Ok(0);
        }
    } else if is_one_of([FUTEX_WAKE, FUTEX_WAKE_BITSET]) {
        let wakes = &mut task.process.migration.deferred.wakes;
        wakes.extend((!wakes.contains(&word)).then_some(word));
        return Ok(0);
    } else if is_one_of([FUTEX_WAIT, FUTEX_WAIT_BITSET])
        && task.process.memory.load::<i32>(word)? != call.int(2)
    {
        return Err(Errno::AGAIN.into());
    } else if !task.process.is_threaded() {
        return Err(Detour::home_for(call));
    }
    task.cpu.rip -= SYSCALL_LENGTH;
    Err(Action::AwaitThread.into())
}
