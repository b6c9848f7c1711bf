//! String functions that never read a neighbour's bytes.
//!
//! The C library's are fast because they read whole vectors, past the end of the string. Tracked,
//! that would compute with whatever lies there, and perhaps move the process for it. So each IFUNC
//! resolver returns a thunk instead. Natively the thunk saves its registers and calls the library's
//! routine. Tracked mode sees a jump to a byte-exact routine in its place, and a native call that
//! touches a guarded page starts again there, from the saved registers.

use std::collections::BTreeMap;

use taint::layout::PAGE;
use taint::regs::{R12, R13, R14, R15, RBP, RBX, RCX, RDI, RDX, RSI, RSP};

use crate::memory::{Memory, READ_WRITE};
use crate::platform::sys::{Errno, Sys};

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
const SLOT: u64 = 64;
const SLOTS: u64 = PAGE / SLOT;

#[derive(Clone, Copy)]
pub struct Thunk {
    pub entry: u64,
    /// Holds the address of the library's routine. It is program memory, so it moves with the process.
    pub cell: u64,
}

impl Thunk {
    /// Takes a resolver's choice, and gives what the resolver is to return.
    pub fn bind(self, chosen: u64, memory: &mut Memory) -> u64 {
        memory.store(self.cell, chosen).map_or(chosen, |()| self.entry)
    }
}

#[derive(Default)]
pub struct Thunks {
    pub by_return: BTreeMap<u64, Thunk>,
    /// A page of thunks, then a page of cells, then the exact routines; and how many slots are used.
    area: Option<(u64, u64)>,
}

impl Thunks {
    /// Tracked code comes here with no registers saved. If it went on natively, the call could not start again.
    pub fn is_jumping(&self, rip: u64) -> bool {
        self.area.is_some_and(|(area, _)| rip.wrapping_sub(area) < PAGE && rip % SLOT >= INNER)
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
            return Ok(Thunk { entry: exact, cell });
        }
        let relative = |target: u64, next: u64| (target.wrapping_sub(entry + next) as u32).to_le_bytes();
        memory.overlay(entry, &[0xeb, INNER as u8 - 2]);
        memory.overlay(entry + JUMP, &[&[0xe9], &relative(exact, JUMP + 5)[..]].concat());
        Ok(*self.by_return.entry(entry + RETURN).or_insert(Thunk { entry, cell }))
    }

    fn map_area(memory: &mut Memory) -> Sys {
        let area =
            memory.allocate(2 * PAGE + exact::code().len() as u64, libc::PROT_READ | libc::PROT_EXEC)?.start;
        memory.protect(&(area + PAGE..area + 2 * PAGE), READ_WRITE)?;
        let thunk = |slot: u64| {
            let (mut code, to_cell) = ([0; SLOT as usize], PAGE + slot * 8 - (slot * SLOT + JUMP));
            code[..TEMPLATE.len()].copy_from_slice(&TEMPLATE);
            code[JUMP as usize - 4..JUMP as usize].copy_from_slice(&(to_cell as u32).to_le_bytes());
            code
        };
        memory.poke(area, &Vec::from_iter((0..SLOTS).flat_map(thunk)))?;
        memory.poke(area + 2 * PAGE, exact::code())?;
        Ok(area)
    }
}
