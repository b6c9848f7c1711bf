//! Patching the program's busiest system calls, so that they enter the runtime without a signal.
//!
//! The instruction that loads the call's number, just before `syscall`, becomes a jump to a stub. The
//! `syscall` itself stays, for whatever jumps to it or restarts it, and the call then takes the usual road.
//! As with a breakpoint, only native code sees the patch, and no delta carries it.
//!
//! `xor eax, eax` is too short for a jump, so the three bytes after it serve as the top of the distance.
//! That leaves 256 addresses for the stub. They are usually 1.1 GiB up, above all that Spin places.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use libc::{PROT_EXEC, PROT_READ};
use taint::layout::{PAGE, PROGRAM_END};

use crate::machine::shortcut::{self, STUB_SIZE};
use crate::machine::sys::{Errno, Sys, extent, overlap, page_of, page_up};
use crate::memory::Memory;
use crate::memory::mappings::{Kind, Watch};

/// Patching costs about as much as this many signals.
const BUSY: u32 = 16;
const JUMP: u8 = 0xe9;
/// `syscall`, and the start of the `cmp rax` that usually follows it.
const USUAL_DISTANCE: [u8; 3] = [0x0f, 0x05, 0x48];

#[derive(Default)]
pub struct Shortcuts {
    /// How often each `syscall` has trapped.
    traps: BTreeMap<u64, u32>,
    /// By stub: the place of the instruction that it stands for.
    stubs: BTreeMap<u64, Range<u64>>,
    pages: BTreeSet<u64>,
}

impl Shortcuts {
    pub fn any(&self) -> bool {
        !self.stubs.is_empty()
    }

    /// Where a thread is, for all but native code. One that was stopped in a stub starts it again.
    pub fn outside_stubs(&self, rip: u64) -> u64 {
        if self.stubs.first_key_value().is_none_or(|(&first, _)| rip < first) {
            return rip;
        }
        self.stubs.get(&(rip - rip % STUB_SIZE)).map_or(rip, |load| load.start)
    }

    /// Notes that the `syscall` at an address has trapped, with this in `rax`.
    pub fn count(&mut self, syscall: u64, number: u64, memory: &mut Memory) {
        let traps = self.traps.entry(syscall).or_default();
        *traps = traps.saturating_add(1);
        if *traps == BUSY && !memory.is_twin {
            // If it cannot be patched, it goes on trapping.
            let _ = self.patch(syscall, number, memory);
        }
    }

    fn patch(&mut self, syscall: u64, number: u64, memory: &mut Memory) -> Sys<()> {
        let code: [u8; 9] = memory.load(syscall.wrapping_sub(6))?;
        let (load, distance) = match code {
            // After a REX prefix, either would load another register.
            [prefix, 0xb8, a, b, c, d, 0x0f, 0x05, _]
                if prefix >> 4 != 4 && number == u64::from(u32::from_le_bytes([a, b, c, d])) =>
            {
                (&code[1..6], USUAL_DISTANCE)
            }
            [.., prefix, 0x31, 0xc0, 0x0f, 0x05, next] if prefix >> 4 != 4 && number == 0 => {
                (&code[4..6], [0x0f, 0x05, next])
            }
            _ => return Err(Errno::INVAL),
        };
        let place = syscall - load.len() as u64..syscall;
        let is_fixed = memory.mappings.at(place.start).is_some_and(|(range, mapping)| {
            syscall + 3 <= range.end && mapping.kind == Kind::File && mapping.watch == Watch::NeverWritable
        });
        if !is_fixed || memory.patches.is_hooked(place.start) {
            return Err(Errno::INVAL);
        }

        let [low, middle, high] = distance;
        let nearest =
            (place.start + 5).wrapping_add_signed(i32::from_le_bytes([0, low, middle, high]).into());
        let stub = self.find_room(extent(nearest, 256), memory)?;
        memory.exclude_native_threads();
        memory.poke(stub, &shortcut::stub(stub, load, syscall))?;
        memory.overlay(place.start, load);
        memory.poke(place.start, &[JUMP, (stub - nearest) as u8, low, middle, high][..load.len()])?;
        self.stubs.insert(stub, place);
        Ok(())
    }

    fn find_room(&mut self, within: Range<u64>, memory: &mut Memory) -> Sys {
        let is_free = |&stub: &u64| {
            let page = extent(page_of(stub), PAGE);
            !self.stubs.contains_key(&stub)
                && (self.pages.contains(&page.start) || memory.mappings.is_free(&page))
        };
        let mut stubs = (within.start..within.end.min(PROGRAM_END)).filter(|stub| stub % STUB_SIZE == 0);
        let stub = stubs.find(is_free).ok_or(Errno::NOMEM)?;
        if !self.pages.contains(&page_of(stub)) {
            memory.map_anonymous(extent(page_of(stub), PAGE), PROT_READ | PROT_EXEC)?;
            self.pages.insert(page_of(stub));
        }
        Ok(stub)
    }

    /// Takes back the patches on pages that the program is about to move, replace or make writable.
    pub fn undo(&mut self, address: u64, length: u64, memory: &mut Memory) {
        let pages = page_of(address)..page_up(address.saturating_add(length));
        let affected =
            |_: &u64, load: &mut Range<u64>| overlap(&pages, &(load.start..load.end + 3)).is_some();
        for (_, load) in self.stubs.extract_if(.., affected) {
            self.traps.remove(&load.end);
            memory.exclude_native_threads();
            memory.remove_patch(load);
        }
    }
}
