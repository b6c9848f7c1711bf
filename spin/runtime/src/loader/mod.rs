//! What the kernel does for `execve`, done in user space so that no system call precedes the runtime.

mod elf;
mod program;
mod stack;

use std::fs::File;
use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use nix::sys::personality::{self, Persona};
use policy::View;
use rustix::rand::{GetRandomFlags, getrandom};
use taint::Cpu;
use taint::layout::{PAGE, PROGRAM_END};
use taint::regs::RSP;

pub use self::program::Program;
use crate::memory::Memory;

/// Where a position-independent executable goes, with the whole range above it for its heap.
const EXECUTABLE_BASE: u64 = 0x555_0000_0000;
/// Each part of the layout moves by up to this many pages.
const RANDOM_PAGES: u64 = 1 << 26;

pub struct Loaded {
    pub cpu: Cpu,
    /// The executable's first.
    pub code: Vec<Code>,
}

/// An executable mapping of a file.
pub struct Code {
    pub file: Rc<File>,
    pub range: Range<u64>,
    pub offset: u64,
}

pub fn load(memory: &mut Memory, program: Program, view: &View) -> Result<Loaded> {
    let (executable, interpreter) = program.files();
    let mut code = Vec::new();
    memory.mappings.ceiling = PROGRAM_END - (1 << 32) - random_offset(RANDOM_PAGES);
    let image = elf::map(memory, executable, Some(EXECUTABLE_BASE + random_offset(RANDOM_PAGES)), &mut code)?;
    let heap = image.end + random_offset(1 << 13);
    memory.mappings.heap = heap..heap;
    let stack = stack::map(memory, image.executable_stack)?;
    let interpreter = interpreter.map(|file| elf::map(memory, file, None, &mut code)).transpose()?;
    anyhow::ensure!(!code.is_empty(), "it has no code");
    let mut cpu = Cpu::new();
    cpu.rip = interpreter.as_ref().unwrap_or(&image).entry;
    cpu.gpr[RSP] =
        stack::fill(memory, stack.end, &program, &image, interpreter.map_or(0, |image| image.bias), view)?;
    Ok(Loaded { cpu, code })
}

/// Zero under `setarch -R`, as with the kernel's own placement.
fn random_offset(pages: u64) -> u64 {
    let mut random = [0; 8];
    if personality::get().is_ok_and(|persona| !persona.contains(Persona::ADDR_NO_RANDOMIZE)) {
        let _ = getrandom(&mut random, GetRandomFlags::empty());
    }
    u64::from_ne_bytes(random) % pages * PAGE
}
