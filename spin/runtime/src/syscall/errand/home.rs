//! Home's side of an errand: the thread is given the call's registers, and makes it as it would any other.

use std::ops::Range;

use fastpath::ARGUMENTS;
use syscalls::Family;
use taint::layout::PAGE;
use taint::regs::RAX;
use wire::delta::Errand;

use super::{AREA, area_of, can_be_errand, pages_of};
use crate::guest::action::stop;
use crate::guest::{Step, Task};
use crate::memory::READ_WRITE;
use crate::memory::mappings::Kind;
use crate::platform::sys::extent;
use crate::syscall::{Call, SYSCALL_LENGTH, home};

/// Where the thread stands until the call has ended. Nothing runs there.
const START: u64 = AREA;

/// The area, for as long as it is mapped.
pub struct Area {
    range: Range<u64>,
    births: u64,
}

/// Puts the thread just before the call.
pub fn begin(task: &mut Task, errand: &Errand) -> Step<Area> {
    let bytes = area_of(errand.room, &errand.pages).filter(|_| errand.arguments.len() == ARGUMENTS.len());
    let Some(bytes) = bytes else { return stop("a twin has asked for a system call that is malformed") };
    let memory = &mut task.process.memory;
    let area = Area {
        range: extent(AREA, (errand.room + 1).next_multiple_of(PAGE)),
        births: memory.mappings.births,
    };
    if memory.mappings.any(&area.range, |_| true)
        || memory
            .map_anonymous(area.range.clone(), READ_WRITE)
            .and_then(|()| memory.write(AREA, &bytes))
            .is_err()
    {
        return stop(format!("there is no room at {AREA:#x} for the buffers of a twin's system call"));
    }
    (task.cpu.rip, task.cpu.gpr) = (START, Default::default());
    task.cpu.gpr[RAX] = errand.rax;
    ARGUMENTS
        .into_iter()
        .zip(&errand.arguments)
        .for_each(|(register, &value)| task.cpu.gpr[register] = value);
    let (call, memory) = (Call::of(task), &task.process.memory);
    let is_there = |buffer: &Range<u64>| {
        let is_shared =
            memory.mappings.covers(buffer) && !memory.mappings.any(buffer, |it| it.kind != Kind::Shared);
        is_shared || buffer.start >= AREA && buffer.end <= area.range.end
    };
    if !can_be_errand(&call, memory) || !call.effects.reads.iter().chain(&call.effects.writes).all(is_there) {
        return stop(format!("a twin has asked for a `{}` that home cannot make for it", call.name()));
    }
    Ok(area)
}

pub fn has_ended(task: &Task) -> bool {
    task.cpu.rip != START
}

pub fn attempt(task: &mut Task) -> Step {
    task.cpu.rip += SYSCALL_LENGTH;
    home::handle(task)
}

pub enum Nature {
    IsAboutMask,
    SendsSignal,
    MayWait,
    IsBrief,
}

pub fn nature(task: &Task) -> Nature {
    match Call::of(task) {
        Call { number: libc::SYS_rt_sigprocmask | libc::SYS_rt_sigpending, .. } => Nature::IsAboutMask,
        Call {
            number: libc::SYS_kill | libc::SYS_tkill | libc::SYS_tgkill | libc::SYS_rt_sigqueueinfo,
            ..
        } => Nature::SendsSignal,
        call if call.effects.blocks => Nature::MayWait,
        _ => Nature::IsBrief,
    }
}

/// Gives the result and the outputs, unless those have a label.
pub fn end(task: &mut Task, Area { range, births }: Area) -> Option<Errand> {
    let memory = &mut task.process.memory;
    let bytes = memory.bytes(&range).ok().filter(|_| memory.is_public(&range));
    let _ = memory.unmap(&range);
    // The twin counts on from where it left.
    memory.mappings.births = births;
    Some(Errand { rax: task.cpu.gpr[RAX], pages: pages_of(&bytes?), ..Errand::default() })
}

/// Whether a signal would end the call early with part of its data, where another call would start again.
pub fn can_be_cut_short(task: &Task) -> bool {
    let call = Call::of(task);
    match call.number {
        libc::SYS_recvfrom | libc::SYS_recvmmsg => call.int(3) & libc::MSG_WAITALL != 0,
        libc::SYS_recvmsg => call.int(2) & libc::MSG_WAITALL != 0,
        _ => matches!(call.family, Family::Write | Family::Relay),
    }
}
