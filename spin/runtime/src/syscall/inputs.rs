//! Keeping labelled bytes out of system calls.

use std::ops::Range;

use libc::*;
use taint::regs::{self, RAX};

use super::{Call, Detour, Outcome, SYSCALL_LENGTH, checks, remote};
use crate::events::{Event, announce};
use crate::guest::Task;
use crate::guest::action::{need, stop};
use crate::platform::sys::{Errno, extent, subtract};
use crate::secrets::{Class, Content};
use crate::visit;

/// The call that the thread is making, once its unlabelled inputs are here. If a domain has kept one back, the
/// process goes there. That domain then meets the same call, and sends the input.
pub(super) fn gather(task: &mut Task) -> Outcome<Call> {
    let resolution = task.process.migration.resolution.take();
    refuse_labelled(task, "a system call", [extent(regs::gpr(RAX).start, 4)])?;
    let mut call = Call::of(task);
    call.resolution = resolution;
    let process = &mut *task.process;
    let inputs = &mut process.migration.call_inputs;
    inputs.clear();
    inputs.extend(call.registers().chain(call.effects.reads.iter().cloned()));
    let is_kept_back = |class: &Class| {
        !matches!(class.content, Content::Labelled { .. }) && class.holder != process.view.domain
    };
    if !process.secrets.classes.iter().any(is_kept_back) {
        return Ok(call);
    }
    let mut runs = inputs.iter().flat_map(|places| process.memory.labels().runs(places.clone()));
    let Some(run) = runs.find(|run| process.secrets.class(run).is_some_and(is_kept_back)) else {
        return Ok(call);
    };
    task.cpu.rip -= SYSCALL_LENGTH;
    Err(Detour::Ended(need(&[run])))
}

/// Refuses a call with labelled input. The data that it writes is returned unchecked, since if it is
/// for a Spry's resource, that Spry is the judge. `reads` narrows the memory that is checked.
pub(super) fn check(
    task: &mut Task,
    call: &mut Call,
    reads: Option<Vec<Range<u64>>>,
) -> Outcome<Vec<Range<u64>>> {
    checks::refuse_resident_input(task, call)?;
    // The unused part of a register may be left over from a secret. No one is to see it.
    call.arguments = std::array::from_fn(|position| call.used_argument(position));
    let process = &*task.process;
    if process.memory.labels().registers_clean()
        && call.effects.reads.iter().all(|it| process.memory.is_public(it))
    {
        return Ok(Vec::new());
    }
    // A size or a status that a stand-in has steered is no copy of it.
    let registers = Vec::from_iter(call.registers().filter(|it| process.has_secret(it))).into_iter();
    let payload = remote::payload(task, call);
    let reads = reads.as_deref().unwrap_or(&call.effects.reads);
    let memory = reads.iter().flat_map(|buffer| subtract(buffer.clone(), payload.iter().cloned()));
    let in_memory = |buffer: Range<u64>| buffer.start.min(regs::ALL.start)..buffer.end.min(regs::ALL.start);
    let checked = refuse_labelled(task, call.name(), registers.chain(memory.map(in_memory)));
    if checked.is_err() && matches!(call.number, SYS_exit | SYS_exit_group) {
        stop("its exit status is labelled")?;
    }
    checked.map(|()| payload.into_iter().map(in_memory).collect())
}

pub(super) fn refuse_labelled(
    task: &mut Task,
    call: &str,
    inputs: impl IntoIterator<Item = Range<u64>>,
) -> Outcome<()> {
    let memory = &task.process.memory;
    let runs = memory.runs_in(inputs.into_iter().filter(|places| !memory.is_public(places)));
    if runs.is_empty() {
        return Ok(());
    }
    announce(task, Event::Offence(&runs));
    let reason = if runs.iter().all(|run| task.process.secrets.has_no_secret(run.label)) {
        visit::tripwire_reason(task)
    } else {
        let secrets = task.process.describe_secrets_in(&runs);
        Some(format!("it would let out bytes of {secrets}; only `release:` or `accepts:` can allow that"))
    };
    reason.into_iter().for_each(|reason| visit::refuse(task, call, reason));
    Err(Errno::ACCESS.into())
}
