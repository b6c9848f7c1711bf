//! A twin's side of an errand: packing the call, and taking its outputs back.

use std::ops::Range;

use libc::*;
use rangemap::RangeSet;
use syscalls::Family;
use wire::delta::Errand;

use super::{AREA, MOST_ROOM, area_of, offsets, pages_of};
use crate::guest::served_call::Stall;
use crate::guest::{Step, Task};
use crate::memory::Memory;
use crate::platform::sys::{self, Errno, Sys, differences, extent, subtract};
use crate::syscall::kernel::PADDING;
use crate::syscall::paths::Target;
use crate::syscall::{Call, SYSCALL_LENGTH, give_result, remote};
use crate::visit;

/// The thread is at a system call that only home can make, or see through if it has stalled.
pub fn send(task: &mut Task, stall: Option<Stall>) -> Step {
    let call = Call::of(task);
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
    } else if !inputs.iter().all(|input| memory.is_public(input)) {
        return obstacle(" of labelled bytes");
    } else if !buffers.iter().all(|buffer| memory.mappings.covers(buffer)) {
        return finish(task, Err(Errno::FAULT));
    }
    let layout = Layout::of(&buffers);
    if layout.room > MOST_ROOM {
        return obstacle(&format!(" with over {} MiB of buffers", MOST_ROOM >> 20));
    }
    let (area, arguments) = match layout.pack(&call, &inputs, memory) {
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
    let unpacked =
        after.map_or(Ok(()), |after| layout.unpack(&call, answer.rax as i64, (&area, &after), memory));
    finish(task, unpacked.and(sys::decode(answer.rax as i64)))
}

fn finish(task: &mut Task, result: Sys) -> Step {
    task.cpu.rip += SYSCALL_LENGTH;
    give_result(task, result)
}

/// Home's copy of the program is out of date, so a call cannot be about its memory, its registers or a handler.
fn can_be_errand(call: &Call, memory: &Memory) -> bool {
    let is_about_process = matches!(call.family, Family::Map | Family::Clone | Family::Exec)
        || call.is_futex() && !memory.is_shared(&extent(call.arguments[0], 1))
        || call.waiting_mask(memory).is_some();
    !is_about_process
        && !matches!(call.number, SYS_shmat | SYS_shmdt | SYS_mlock | SYS_mlock2 | SYS_munlock | SYS_mlockall)
        && !matches!(
            call.number,
            SYS_msync | SYS_mincore | SYS_mbind | SYS_arch_prctl | SYS_prctl | SYS_seccomp
        )
        && !matches!(call.number, SYS_rt_sigreturn | SYS_sigaltstack | SYS_pause | SYS_exit)
        && !matches!(call.number, SYS_set_tid_address | SYS_set_robust_list)
}

/// Where a call's buffers are in the area. Those that lie close together may be fields of one structure, and stay so.
struct Layout {
    blocks: Vec<(Range<u64>, u64)>,
    room: u64,
}

impl Layout {
    fn of(buffers: &[Range<u64>]) -> Layout {
        let padded = RangeSet::from_iter(buffers.iter().map(|it| it.start..it.end.saturating_add(PADDING)));
        let mut layout = Layout { blocks: Vec::new(), room: 0 };
        // In the order of the call's arguments: that of their addresses is none of home's business.
        for block in buffers.iter().filter_map(|buffer| padded.get(&buffer.start)) {
            if layout.place_of(block.start).is_none() {
                layout.blocks.push((block.clone(), AREA + layout.room));
                layout.room += (block.end - block.start).next_multiple_of(16);
            }
        }
        layout
    }

    fn place_of(&self, address: u64) -> Option<u64> {
        let (block, place) = self.blocks.iter().find(|(block, _)| block.contains(&address))?;
        Some(place + (address - block.start))
    }

    /// Where the copy of part of a buffer is.
    fn part(&self, range: &Range<u64>) -> Range<usize> {
        offsets(&extent(
            self.place_of(range.start).expect("every buffer is in a block"),
            range.end - range.start,
        ))
    }

    /// A pointer to no listed buffer has no bytes behind it.
    fn relocate(&self, pointer: u64, memory: &Memory) -> u64 {
        if memory.is_shared(&extent(pointer, 1)) {
            return pointer;
        }
        self.place_of(pointer).unwrap_or(u64::from(pointer != 0))
    }

    /// Gives the area, and the arguments that point into it.
    fn pack(&self, call: &Call, inputs: &[Range<u64>], memory: &Memory) -> Sys<(Vec<u8>, Vec<u64>)> {
        let (effects, mut area) = (&call.effects, vec![0; self.room as usize]);
        inputs.iter().try_for_each(|input| memory.read(input.start, &mut area[self.part(input)]))?;
        for &place in &effects.pointers {
            let moved = self.relocate(memory.load(place)?, memory);
            area[self.part(&extent(place, 8))].copy_from_slice(&moved.to_ne_bytes());
        }
        let is_start =
            |value| effects.reads.iter().chain(&effects.writes).any(|buffer| buffer.start == value);
        let argument = |position: usize| {
            let value = call.used_argument(position);
            if effects.is_pointer[position] || is_start(value) { self.relocate(value, memory) } else { value }
        };
        Ok((area, (0..6).map(argument).collect()))
    }

    /// Gives the program what the kernel wrote.
    fn unpack(
        &self,
        call: &Call,
        result: i64,
        (before, after): (&[u8], &[u8]),
        memory: &mut Memory,
    ) -> Sys<()> {
        let effects = &call.effects;
        let mut outputs = effects.written(result, &Answer { layout: self, area: after }).into_vec();
        outputs.retain(|output| !memory.is_shared(output));
        for buffer in effects.writes.iter().filter(|buffer| !memory.is_shared(buffer)) {
            let changes = differences(&before[self.part(buffer)], &after[self.part(buffer)]);
            // Home had zeroes for what is only written, so a zero that the kernel wrote there is no change.
            if !effects.is_sure_of(buffer.start) && (result >= 0 || !changes.is_empty()) {
                outputs.extend(subtract(buffer.clone(), effects.reads.iter().cloned()));
            }
            outputs.extend(
                changes.into_iter().map(|run| extent(buffer.start + run.start as u64, run.len() as u64)),
            );
        }
        outputs.iter().try_for_each(|output| memory.write(output.start, &after[self.part(output)]))
    }
}

/// The area as it has come back, by the program's addresses.
struct Answer<'a> {
    layout: &'a Layout,
    area: &'a [u8],
}

impl syscalls::Memory for Answer<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool {
        let place = self.layout.place_of(address);
        let bytes = place.and_then(|place| self.area.get(offsets(&extent(place, buffer.len() as u64))));
        bytes.map(|bytes| buffer.copy_from_slice(bytes)).is_some()
    }
}
