//! Standing in for the C library's allocator, where a block is or will be in a [resident heap](crate::memory::heap), or
//! is to have pages of its own.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic, OpKind, Register};
use summary::Allocator;
use taint::layout::PAGE;
use taint::regs::{self, RDI, RSI, RSP};

use super::resident::current_heap;
use super::traces::{forbidden_branches, note_branch};
use crate::guest::action::{need, stop};
use crate::guest::task::ARGUMENTS;
use crate::guest::{Action, Step, Task};
use crate::memory::Memory;
use crate::memory::heap::Blocks;
use crate::platform::sys::{Errno, Sys, extent, page_up};

/// More bytes of code than an allocator has before it reads a block's header.
const LONGEST_PROLOGUE: u64 = 256;

/// At the entry of one of the allocator's functions. Says whether the call has been answered.
pub(super) fn answer(task: &mut Task, function: Allocator) -> Step<bool> {
    use Allocator::*;
    let [first, second, third, ..] = ARGUMENTS.map(|register| task.cpu.gpr[register]);
    let memory = &task.process.memory;
    let names_block = matches!(function, Free | UsableSize) || function == Realloc && first != 0;
    let heap = if names_block { memory.heap_at(&extent(first, 1)) } else { current_heap(task) };
    let pointer = memory.labels().runs(regs::gpr(RDI));
    if matches!(function, Free | UsableSize | Realloc) && pointer.iter().any(|run| run.label.is_foreign()) {
        return need(&pointer);
    }
    let Some(heap) = heap else { return Ok(false) };
    let inputs = memory.runs_in(ARGUMENTS[..function.arity()].iter().map(|&it| regs::gpr(it)));
    if inputs.iter().any(|run| run.label.is_foreign()) {
        return need(&inputs);
    }
    inputs.iter().for_each(|run| _ = note_branch(task, run.label));
    if inputs.iter().any(|run| run.label.0 & forbidden_branches(task).0 != 0) {
        return stop("it gives the allocator a labelled value, which only `branches:` can allow");
    }
    if task.process.memory.heaps[heap].is_away() {
        return Err(Action::NeedHeap(heap));
    }
    let (sp, memory) = (task.sp(), &mut task.process.memory);
    let result = match function {
        Malloc => Blocks::of(memory, heap).allocate(first, 1),
        Calloc => {
            let size = first.saturating_mul(second);
            let block = Blocks::of(memory, heap).allocate(size, 1);
            block.and_then(|block| memory.erase(extent(block, size)).map(|()| block))
        }
        Memalign => Blocks::of(memory, heap).allocate(second, first.min(1 << 62).next_power_of_two()),
        PosixMemalign if !second.is_power_of_two() || second < 8 => Ok(libc::EINVAL as u64),
        PosixMemalign => match Blocks::of(memory, heap).allocate(third, second) {
            Ok(block) => memory.store(first, block).map(|()| 0),
            Err(_) => Ok(libc::ENOMEM as u64),
        },
        Realloc if first == 0 => Blocks::of(memory, heap).allocate(second, 1),
        Realloc if second != 0 => reallocate(memory, heap, first, second),
        Realloc | Free => Blocks::of(memory, heap).free(first).map(|()| 0),
        UsableSize => Blocks::of(memory, heap).around(first).map(|block| block.end - first),
    };
    if result == Err(Errno::NOMEM) {
        // Asked for the impossible, the library's own function fails too, and sets `errno`.
        let request = match function {
            Realloc => [0, u64::MAX],
            Memalign => [16, u64::MAX],
            _ => [u64::MAX; 2],
        };
        ARGUMENTS.into_iter().zip(request).for_each(|(register, value)| task.set_register(register, value));
        return Ok(false);
    }
    let (Ok(result), Ok(return_address)) = (result, memory.load(sp)) else {
        return stop("it gives the allocator an address that is no block of its resident heap");
    };
    task.turn_away(return_address, result as i64);
    Ok(true)
}

fn reallocate(memory: &mut Memory, heap: usize, old: u64, size: u64) -> Sys {
    let room = Blocks::of(memory, heap).around(old)?.end - old;
    if size <= room {
        return Ok(old);
    }
    let new = Blocks::of(memory, heap).allocate(size, 1)?;
    memory.copy(old, new, room)?;
    Blocks::of(memory, heap).free(old).map(|()| new)
}

/// Native code has touched a resident heap. If that was the allocator, reading a block's header, goes back to its entry.
pub fn restart_allocator(task: &mut Task, address: u64) {
    let (rip, allocators) = (task.cpu.rip, task.process.sites.allocators.iter());
    let entry = allocators.filter(|&&entry| entry <= rip && rip - entry < LONGEST_PROLOGUE).max();
    if let Some(&entry) = entry.filter(|_| task.cpu.gpr[RDI].wrapping_sub(address) == 8)
        && let Some(registers) = undo_prologue(task, entry)
    {
        (task.cpu.rip, task.cpu.gpr) = (entry, registers);
    }
}

/// The registers that matter as they were at `entry`, if the code from there on is straight and keeps its arguments.
fn undo_prologue(task: &Task, entry: u64) -> Option<[u64; 16]> {
    let (memory, mut registers) = (&task.process.memory, task.cpu.gpr);
    let code = memory.bytes(&(entry..task.cpu.rip)).ok()?;
    let instructions = Vec::from_iter(Decoder::with_ip(64, &code, entry, DecoderOptions::NONE));
    for instruction in instructions.iter().rev() {
        let target = instruction.op0_register().full_register();
        match (instruction.mnemonic(), target) {
            (Mnemonic::Push, _) if target.is_gpr64() => {
                registers[target.number()] = memory.load(registers[RSP]).ok()?;
                registers[RSP] += 8;
            }
            (Mnemonic::Sub, Register::RSP) if instruction.op1_kind() != OpKind::Register => {
                registers[RSP] += instruction.try_immediate(1).ok()?;
            }
            (Mnemonic::Test | Mnemonic::Cmp, _) => {}
            (Mnemonic::Push | Mnemonic::Pop, _) | (_, Register::RSP | Register::RDI) => return None,
            // `free` has no second argument.
            (_, Register::RSI) if task.process.sites.at(entry)?.allocator == Some(Allocator::Realloc) => {
                return None;
            }
            _ if matches!(instruction.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch) => {
            }
            _ => return None,
        }
    }
    Some(registers)
}

/// At the entry of `malloc`: makes a tail call to `memalign`, unless the size is labelled. Says whether it has.
///
/// Whatever shares a page with a secret faults each time that native code touches it, and in a heap that is something
/// busy. So a call that `isolates` gets whole pages. The block is still the allocator's own, and is freed as any other.
pub(super) fn allocate_whole_pages(task: &mut Task, memalign: u64) -> bool {
    if !task.process.memory.is_public(&regs::gpr(RDI)) {
        return false;
    }
    task.set_register(RSI, page_up(task.cpu.gpr[RDI].max(1)));
    task.set_register(RDI, PAGE);
    task.cpu.rip = memalign;
    true
}
