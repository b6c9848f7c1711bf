//! String functions that never read a neighbour's bytes.
//!
//! The C library's are fast because they read whole vectors, past the end of the string. Tracked,
//! that would compute with whatever lies there, and perhaps move the process for it. So each IFUNC
//! resolver returns a thunk instead. Natively the thunk saves its registers and calls the library's
//! routine. Tracked mode sees a jump to a byte-exact routine in its place, and a native call that
//! touches a guarded page starts again there, from the saved registers.
//!
//! Most routines are leaves, and get a *lean* thunk. It puts only the arguments in the red zone, and jumps.

use std::collections::BTreeMap;
use std::ops::Range;

use taint::layout::PAGE;
use taint::regs::{R12, R13, R14, R15, RBP, RBX, RCX, RDI, RDX, RSI, RSP};

use super::leaf::Leaf;
use crate::memory::{Memory, READ_WRITE};
use crate::platform::sys::{Errno, Sys};
use crate::platform::tricks::Trick;

/// In the order of the thunk's pushes. The last tells its frame from a signal's, which may hold RETURN too.
pub const SAVED: [usize; 11] = [RDI, RSI, RDX, RCX, RBX, RBP, R12, R13, R14, R15, RSP];
/// These overwrite the terminator that they search for, so they cannot start again.
const NOT_RESTARTABLE: [&str; 4] = ["strcat", "strncat", "wcscat", "wcsncat"];

#[rustfmt::skip]
const TEMPLATE: [u8; 52] = [
    0x66, 0x90,                                     // nop                      tracked: jmp INNER
    0x57, 0x56, 0x52, 0x51, 0x53, 0x55,             // push SAVED
    0x41, 0x54, 0x41, 0x55, 0x41, 0x56, 0x41, 0x57, 0x54,
    0xe8, 0x12, 0, 0, 0,                            // call INNER
    0x48, 0xc7, 0x44, 0x24, 0xf8, 0, 0, 0, 0,       // RETURN: mov qword [rsp-8], 0, so no stale copy is found
    0x48, 0x8d, 0x64, 0x24, 0x58,                   // lea rsp, [rsp+88]
    0xc3, 0xcc, 0xcc, 0xcc,                         // ret
    0x4c, 0x8b, 0x1d, 0, 0, 0, 0,                   // INNER: mov r11, [the library's routine]
    0x41, 0xff, 0xe3, 0xcc, 0xcc,                   // JUMP: jmp r11            tracked: jmp the exact routine
];
pub const RETURN: u64 = 22;
pub const INNER: u64 = 40;
const JUMP: u64 = 47;

#[rustfmt::skip]
const LEAN_TEMPLATE: [u8; 42] = [
    0x48, 0x89, 0x7c, 0x24, 0xd8,                   // mov [rsp-40], rdi        tracked: jmp the exact routine
    0x48, 0x89, 0x74, 0x24, 0xe0,                   // mov [rsp-32], rsi
    0x48, 0x89, 0x54, 0x24, 0xe8,                   // mov [rsp-24], rdx
    0x48, 0x89, 0x4c, 0x24, 0xf0,                   // mov [rsp-16], rcx
    0x4c, 0x8d, 0x1d, 0xe5, 0xff, 0xff, 0xff,       // lea r11, [this thunk]
    0x4c, 0x33, 0x1c, 0x24,                         // xor r11, [rsp], so no other caller's copy is found
    0x4c, 0x89, 0x5c, 0x24, 0xf8,                   // mov [rsp-8], r11
    0xff, 0x25, 0, 0, 0, 0,                         // LEAN_JUMP: jmp [the library's routine]     tracked: as above
];
const LEAN_JUMP: u64 = 36;
/// Where the lean thunk is in a slot.
pub const LEAN: u64 = 64;
const SLOT: u64 = 128;
const SLOTS: u64 = PAGE / SLOT;

#[derive(Clone, Copy)]
pub struct Thunk {
    pub entry: u64,
    /// Holds the address of the library's routine. It is program memory, so it moves with the process.
    pub cell: u64,
    may_be_lean: bool,
}

#[derive(Default)]
pub struct Thunks {
    pub by_return: BTreeMap<u64, Thunk>,
    /// A page of thunks, then a page of cells, then the exact routines; and how many slots are used.
    area: Option<(u64, u64)>,
    /// By entry, the routines that have been looked at.
    leaves: BTreeMap<u64, Option<Leaf>>,
}

impl Thunks {
    /// Takes a resolver's choice, and gives what the resolver is to return.
    pub fn bind(&mut self, thunk: Thunk, chosen: u64, memory: &mut Memory) -> u64 {
        let is_lean = Trick::LeanThunks.is_on() && thunk.may_be_lean && self.leaf(chosen, memory).is_some();
        memory.store(thunk.cell, chosen).map_or(chosen, |()| thunk.entry + if is_lean { LEAN } else { 0 })
    }

    pub fn leaf(&mut self, entry: u64, memory: &Memory) -> Option<&Leaf> {
        self.leaves.entry(entry).or_insert_with(|| Leaf::at(entry, memory)).as_ref()
    }

    /// Says that other code is mapped here now.
    pub fn forget(&mut self, code: &Range<u64>) {
        self.leaves.retain(|entry, _| !code.contains(entry));
    }

    pub fn add(&mut self, routine: &str, memory: &mut Memory) -> Sys<Thunk> {
        let offset = exact::offset(routine).ok_or(Errno::NOENT)? as u64;
        let (area, used) = match self.area {
            Some((area, used)) if used < SLOTS => (area, used),
            _ => (Self::map_area(memory)?, 0),
        };
        self.area = Some((area, used + 1));
        let (entry, cell, exact) = (area + used * SLOT, area + PAGE + used * 8, area + 2 * PAGE + offset);
        if NOT_RESTARTABLE.contains(&routine) {
            return Ok(Thunk { entry: exact, cell, may_be_lean: false });
        }
        let relative = |target: u64, next: u64| (target.wrapping_sub(entry + next) as u32).to_le_bytes();
        let mut code = TEMPLATE;
        code[JUMP as usize - 4..JUMP as usize].copy_from_slice(&relative(cell, JUMP));
        memory.poke(entry, &code)?;
        memory.overlay(entry, &[0xeb, INNER as u8 - 2]);
        for jump in [JUMP, LEAN, LEAN + LEAN_JUMP] {
            memory.overlay(entry + jump, &[&[0xe9], &relative(exact, jump + 5)[..]].concat());
        }
        let mut lean = LEAN_TEMPLATE;
        lean[LEAN_JUMP as usize + 2..].copy_from_slice(&relative(cell, LEAN + LEAN_JUMP + 6));
        memory.poke(entry + LEAN, &lean)?;
        let thunk = Thunk { entry, cell, may_be_lean: !exact::falls_back(routine) };
        Ok(*self.by_return.entry(entry + RETURN).or_insert(thunk))
    }

    fn map_area(memory: &mut Memory) -> Sys {
        let area =
            memory.allocate(2 * PAGE + exact::code().len() as u64, libc::PROT_READ | libc::PROT_EXEC)?.start;
        memory.protect(&(area + PAGE..area + 2 * PAGE), READ_WRITE)?;
        memory.poke(area + 2 * PAGE, exact::code())?;
        Ok(area)
    }
}
