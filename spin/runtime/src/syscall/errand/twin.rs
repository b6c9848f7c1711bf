//! A twin's side of an errand.

use std::ops::Range;

use wire::delta::Errand;

use super::layout::Layout;
use super::{MOST_ROOM, area_of, can_be_errand, pages_of};
use crate::guest::served_call::Stall;
use crate::guest::{Step, Task};
use crate::platform::sys::{self, Errno, Sys, subtract};
use crate::syscall::paths::Target;
use crate::syscall::{Call, SYSCALL_LENGTH, give_result, remote};
use crate::visit;

/// The thread is at a system call that only home can make, or see through if it has stalled.
pub fn send(task: &mut Task, stall: Option<Stall>) -> Step {
    let (call, wanted) = (Call::of(task), task.process.role.twin().report.wanted.take());
    let obstacle = |what: &str| visit::cannot_leave(task, &format!("`{}`{what}", call.name()));
    // Home has those that are in shared mappings.
    let is_private = |buffer: &&Range<u64>| !task.process.memory.is_shared(buffer);
    let buffers =
        Vec::from_iter(call.effects.reads.iter().chain(&call.effects.writes).filter(is_private).cloned());
    // Home only resolves a call on this domain's own descriptor, or waits for it.
    let is_own =
        Target::by_descriptor(&task.process, &call).is_some_and(|it| it.owner == task.process.view.domain);
    let payload = if is_own { remote::payload(task, &call) } else { Vec::new() };
    let reads = call.effects.reads.iter().filter(is_private).cloned();
    let inputs = Vec::from_iter(reads.flat_map(|buffer| subtract(buffer, payload.clone())));
    let memory = &task.process.memory;
    if !can_be_errand(&call, memory) {
        return obstacle("");
    } else if !call.registers().chain(inputs.iter().cloned()).all(|input| memory.is_public(&input)) {
        return obstacle(" of labelled bytes");
    } else if wanted.is_some() {
        return obstacle(" of bytes that another domain holds");
    } else if !buffers.iter().all(|buffer| memory.mappings.covers(buffer)) {
        return finish(task, Err(Errno::FAULT));
    }
    let layout = Layout::of(&call, &buffers);
    if layout.room > MOST_ROOM {
        return obstacle(&format!(" with over {} MiB of buffers", MOST_ROOM >> 20));
    }
    let (area, arguments) = match layout.pack(&inputs, memory) {
        Ok(packed) => packed,
        Err(errno) => return finish(task, Err(errno)),
    };
    // What a stalled call has done is in the program's buffers already.
    let has_outputs = stall.as_ref().is_none_or(|stall| stall.done == 0);
    task.process.migration.deferred.stall = stall;
    let (rax, room, pages) = (call.number as u64, layout.room, pages_of(&area));
    // Without an answer, the call is now this domain's to make.
    let Some(answer) = visit::send_errand(task, Errand { rax, arguments, room, pages, ..Errand::default() })
    else {
        return Ok(());
    };
    let after = area_of(room, &answer.pages).filter(|_| has_outputs);
    let memory = &mut task.process.memory;
    let unpacked = after.map_or(Ok(()), |after| layout.unpack(answer.rax as i64, (&area, &after), memory));
    finish(task, unpacked.and(sys::decode(answer.rax as i64)))
}

fn finish(task: &mut Task, result: Sys) -> Step {
    task.cpu.rip += SYSCALL_LENGTH;
    give_result(task, result)
}
