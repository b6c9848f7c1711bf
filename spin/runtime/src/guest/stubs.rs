//! Patching the program's busiest system calls, so that they enter the runtime without a signal.
//!
//! The instruction that loads the call's number, just before `syscall`, becomes a jump to a stub. The
//! `syscall` itself stays, for whatever jumps to it or restarts it, and the call then takes the usual road.
//! As with a breakpoint, only native code sees the patch, and no delta carries it.
//!
//! From glibc 2.41, calls that can be cancelled share two `syscall`s, and the instruction before each moves a word of
//! the stack. Those are patched in the same way.
//!
//! `xor eax, eax` is too short for a jump, so the three bytes after it serve as the top of the distance.
//! That leaves 256 addresses for the stub. They are usually 1.1 GiB up, above all that Spin places.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use iced_x86::Decoder;
use libc::{PROT_EXEC, PROT_READ};
use taint::LONGEST_INSTRUCTION;
use taint::layout::{PAGE, PROGRAM_END};

use crate::memory::Memory;
use crate::memory::mappings::{Kind, Mapping, Watch};
use crate::platform::stub::{self, STUB_SIZE};
use crate::platform::sys::{Errno, Sys, extent, overlap, page_of, page_up};
use crate::platform::tricks::Trick;

/// Patching costs about as much as this many signals.
const BUSY: u32 = 16;
const JUMP: u8 = 0xe9;
/// How far back to start decoding, to find where instructions begin.
const RUN_UP: usize = 96;
/// `syscall`, and the start of the `cmp rax` that usually follows it.
const USUAL_DISTANCE: [u8; 3] = [0x0f, 0x05, 0x48];

#[derive(Default)]
pub struct Stubs {
    /// How often each `syscall` has trapped.
    traps: BTreeMap<u64, u32>,
    /// By stub: the place of the instruction that it stands for.
    stubs: BTreeMap<u64, Range<u64>>,
    /// The stubs whose instruction stores `r11`. They go on to change it, and so cannot be started again.
    storing: BTreeSet<u64>,
    /// With the mapping that each was given.
    pages: BTreeMap<u64, Mapping>,
}

impl Stubs {
    pub fn any(&self) -> bool {
        !self.stubs.is_empty()
    }

    /// Where a thread is, for all but native code. One that was stopped in a stub starts it again.
    pub fn outside_stubs(&self, rip: u64) -> u64 {
        if self.stubs.first_key_value().is_none_or(|(&first, _)| rip < first) {
            return rip;
        }
        let stub = rip - rip % STUB_SIZE;
        let has_stored = rip != stub && self.storing.contains(&stub);
        self.stubs.get(&stub).map_or(rip, |load| if has_stored { load.end } else { load.start })
    }

    /// Notes that the `syscall` at an address has trapped, with this in `rax`.
    pub fn count(&mut self, syscall: u64, number: u64, memory: &mut Memory) {
        let traps = self.traps.entry(syscall).or_default();
        *traps = traps.saturating_add(1);
        if *traps == BUSY && Trick::Stubs.is_on() {
            // If it cannot be patched, it goes on trapping.
            let _ = self.patch(syscall, number, memory);
        }
    }

    fn patch(&mut self, syscall: u64, number: u64, memory: &mut Memory) -> Sys<()> {
        let code: [u8; 9] = memory.load(syscall.wrapping_sub(6))?;
        let (load, distance) = match code {
            [_, 0xb8, a, b, c, d, 0x0f, 0x05, _] if number == u64::from(u32::from_le_bytes([a, b, c, d])) => {
                (&code[1..6], USUAL_DISTANCE)
            }
            [.., 0x31, 0xc0, 0x0f, 0x05, next] if number == 0 => (&code[4..6], [0x0f, 0x05, next]),
            // `mov rax, [rsp + N]` and `mov [rsp + N], r11`.
            [_, 0x48, 0x8b, 0x44, 0x24, _, 0x0f, 0x05, _] | [_, 0x4c, 0x89, 0x5c, 0x24, _, 0x0f, 0x05, _] => {
                (&code[1..6], USUAL_DISTANCE)
            }
            _ => return Err(Errno::INVAL),
        };
        let place = syscall - load.len() as u64..syscall;
        let is_fixed = memory.mappings.at(place.start).is_some_and(|(range, mapping)| {
            syscall + 3 <= range.end && mapping.kind == Kind::File && mapping.watch == Watch::NeverWritable
        });
        // Its first byte may be part of the jump just before.
        let follows_patch = self.stubs.values().any(|load| load.end + 2 == place.start);
        if !is_fixed
            || follows_patch
            || memory.patches.is_hooked(place.start)
            || !ends_instruction(&memory.load(place.start.wrapping_sub(RUN_UP as u64))?)
        {
            return Err(Errno::INVAL);
        }

        let [low, middle, high] = distance;
        let nearest =
            (place.start + 5).wrapping_add_signed(i32::from_le_bytes([0, low, middle, high]).into());
        let stub = self.find_room(extent(nearest, 256), memory)?;
        memory.exclude_native_threads();
        memory.poke(stub, &stub::stub(stub, load, syscall))?;
        memory.overlay(place.start, load);
        memory.poke(place.start, &[JUMP, (stub - nearest) as u8, low, middle, high][..load.len()])?;
        self.stubs.insert(stub, place);
        self.storing.extend(load.starts_with(&[0x4c, 0x89]).then_some(stub));
        Ok(())
    }

    fn find_room(&mut self, within: Range<u64>, memory: &mut Memory) -> Sys {
        let is_free = |&stub: &u64| {
            let page = extent(page_of(stub), PAGE);
            !self.stubs.contains_key(&stub)
                && (self.pages.contains_key(&page.start) || memory.mappings.is_free(&page))
        };
        let mut stubs = (within.start..within.end.min(PROGRAM_END)).filter(|stub| stub % STUB_SIZE == 0);
        let stub = stubs.find(is_free).ok_or(Errno::NOMEM)?;
        if !self.pages.contains_key(&page_of(stub)) {
            memory.map_anonymous(extent(page_of(stub), PAGE), PROT_READ | PROT_EXEC)?;
            self.pages.extend(memory.mappings.at(stub).map(|(_, mapping)| (page_of(stub), mapping)));
        }
        Ok(stub)
    }

    /// Takes back the patches on pages that the program is about to move, replace or make writable.
    pub fn undo(&mut self, address: u64, length: u64, memory: &mut Memory) {
        let pages = page_of(address)..page_up(address.saturating_add(length));
        let affected = |stub: &u64, load: &mut Range<u64>| {
            pages.contains(stub) || overlap(&pages, &(load.start..load.end + 3)).is_some()
        };
        for (stub, load) in self.stubs.extract_if(.., affected) {
            self.storing.remove(&stub);
            self.traps.remove(&load.end);
            memory.exclude_native_threads();
            memory.remove_patch(load);
        }
        self.pages.retain(|page, _| !pages.contains(page));
    }

    /// The same for the pages of stubs that the program has replaced while it was in another domain.
    pub fn follow_layout(&mut self, memory: &mut Memory) {
        for (page, made) in self.pages.clone() {
            let now = memory.mappings.at(page).map(|(_, now)| (now.birth, now.protection));
            if now != Some((made.birth, made.protection)) {
                self.undo(page, PAGE, memory);
            }
        }
    }
}

/// Whether an instruction ends where this code does. One of its first bytes starts one, so every reading must agree.
fn ends_instruction(code: &[u8; RUN_UP]) -> bool {
    (0..LONGEST_INSTRUCTION).all(|start| {
        let mut decoder = Decoder::new(64, &code[start..], 0);
        decoder.iter().last().is_some_and(|last| !last.is_invalid())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_load_inside_another_instruction_is_not_one() {
        let after = |code: &[u8]| {
            ends_instruction(&[&[0x90; RUN_UP][code.len()..], code].concat().try_into().unwrap())
        };
        // `mov rdi, rax`; then the starts of `mov r8d, 0`, `mov dword [rsp-0x48], 0` and `lea rsi, [rcx+rsi-0x40]`.
        assert!(after(&[0x48, 0x89, 0xc7]));
        assert!(!after(&[0x41]) && !after(&[0xc7, 0x44, 0x24]) && !after(&[0x48, 0x8d, 0x74]));
    }
}
