//! A fiber's stack, and switching to and from it.
//!
//! A switch happens only at a function's entry or return, so just the general registers are live. They wait at the top
//! of the stack, in the program's memory, where a move treats any labels that they have like all others.

use std::ops::Range;

use taint::layout::PAGE;
use taint::regs::{self, R12, R13, R14, R15, RAX, RBP, RBX, RDI, RDX, RSI, RSP};

use crate::guest::Task;
use crate::guest::fibers::{Frame, SAVED, top};
use crate::memory::READ_WRITE;
use crate::platform::sys::{Sys, extent};

/// With a guard of `GUARD` at the bottom. Only the pages that are used take memory.
const SIZE: u64 = 1 << 20;
const GUARD: u64 = 16 * PAGE;
const MOST_SPARE: usize = 64;

pub const CALLEE_SAVED: &[usize] = &[RBX, RSP, RBP, R12, R13, R14, R15];
pub const EVERY_REGISTER: &[usize] = &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];

pub fn take(task: &mut Task) -> Option<Range<u64>> {
    let process = &mut *task.process;
    process.suspensions.spare_stacks.pop().or_else(|| {
        let stack = process.memory.allocate(SIZE, libc::PROT_NONE).ok()?;
        process.memory.protect(&(stack.start + GUARD..stack.end), READ_WRITE).ok().map(|()| stack)
    })
}

pub fn give_back(task: &mut Task, stack: Range<u64>) {
    if task.process.suspensions.spare_stacks.len() < MOST_SPARE {
        task.process.suspensions.spare_stacks.push(stack);
    } else {
        let _ = task.process.memory.unmap(&stack);
    }
}

/// The source is the result of the call that has just returned.
pub fn pass_probe_arguments(task: &mut Task, stack: &Range<u64>) {
    for (register, value) in [(RDI, task.cpu.gpr[RAX]), (RSI, top(stack)), (RDX, 1)] {
        task.set_register(register, value);
    }
}

pub fn save(task: &mut Task, stack: &Range<u64>, frame: Frame) -> Sys<()> {
    let (at, memory) = (frame.on(stack), &mut task.process.memory);
    if memory.labels().registers_clean() {
        return memory.store(at, task.cpu.gpr);
    }
    memory.labels_mut().copy(regs::GPRS.start, at, SAVED);
    memory.overwrite(at, bytemuck::bytes_of(&task.cpu.gpr))
}

pub fn load(task: &mut Task, stack: &Range<u64>, frame: Frame, registers: &[usize]) -> Sys<()> {
    let at = frame.on(stack);
    let values: [u64; 16] = task.process.memory.load(at)?;
    let has_labels = task.process.memory.is_guarded(&extent(at, SAVED));
    for &register in registers {
        task.set_register(register, values[register]);
        if has_labels {
            task.process.memory.labels_mut().copy(at + 8 * register as u64, regs::gpr(register).start, 8);
        }
    }
    Ok(())
}

/// Enters a function with a frame that ends at `sp`. Gives the stack pointer with which it will return.
pub fn call(task: &mut Task, sp: u64, function: u64, return_address: u64) -> Sys {
    task.process.memory.store(sp - 8, return_address)?;
    task.set_register(RSP, sp - 8);
    task.cpu.rip = function;
    Ok(sp)
}
