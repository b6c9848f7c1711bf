//! The program's code as tracked mode sees it, which differs from what runs natively.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, Instruction};
use rustc_hash::FxHashSet;
use taint::layout::PAGE;
use taint::{Cpu, Culprit, Exit};

use super::Memory;
use super::mappings::{Kind, Mappings};
use crate::platform::signal::Info;
use crate::platform::switch;
use crate::platform::sys::{Errno, Sys, extent, page_of};

const BREAKPOINT: u8 = 0xcc;

#[derive(Default)]
pub struct Patches {
    /// Bytes that tracked mode sees in place of those in memory.
    overlay: BTreeMap<u64, u8>,
    /// Where tracked mode stops.
    hooks: FxHashSet<u64>,
}

impl Patches {
    pub fn forget(&mut self, range: &Range<u64>) {
        self.overlay.extract_if(range.clone(), |_, _| true).for_each(drop);
        self.hooks.retain(|hook| !range.contains(hook));
    }

    /// Whether a breakpoint at this address is the runtime's.
    pub fn is_breakpoint(&self, address: u64) -> bool {
        self.overlay.contains_key(&address) && self.hooks.contains(&address)
    }

    pub fn is_hooked(&self, address: u64) -> bool {
        self.hooks.contains(&address)
    }
}

impl Memory {
    /// Stops tracked code at an address.
    pub fn hook(&mut self, address: u64) {
        if self.patches.hooks.insert(address) {
            self.engine.hook(address);
        }
        self.engine.set_idle(address, false);
    }

    /// Lets tracked code run through a hook, though it may stop there all the same. To remove the hook would cost a new
    /// translation each time that it came back, and leave an ever longer chain of jumps to that.
    pub fn unhook(&mut self, address: u64) {
        if self.patches.is_hooked(address) && !self.patches.is_breakpoint(address) {
            self.engine.set_idle(address, true);
        }
    }

    /// Stops native code there too.
    pub fn plant_breakpoint(&mut self, address: u64) -> Sys<()> {
        if !self.patches.is_breakpoint(address) {
            self.overlay(address, &[self.load(address)?]);
            self.poke(address, &[BREAKPOINT])?;
            self.hook(address);
        }
        self.arm_breakpoint(address, true)
    }

    /// Lets native code run through a breakpoint, or stops it there again. The breakpoint stays the runtime's.
    pub fn arm_breakpoint(&mut self, address: u64, is_armed: bool) -> Sys<()> {
        let original = *self.patches.overlay.get(&address).ok_or(Errno::FAULT)?;
        let byte = if is_armed { BREAKPOINT } else { original };
        if self.load(address) == Ok(byte) { Ok(()) } else { self.poke(address, &[byte]) }
    }

    /// Gives tracked mode other instructions at an address.
    pub fn overlay(&mut self, address: u64, bytes: &[u8]) {
        self.patches.overlay.extend((address..).zip(bytes.iter().copied()));
    }

    /// Gives native code the bytes that tracked mode sees.
    pub fn remove_patch(&mut self, range: Range<u64>) {
        for (address, byte) in Vec::from_iter(self.patches.overlay.extract_if(range, |_, _| true)) {
            self.poke(address, &[byte]).expect("code that has an overlay is mapped");
        }
    }

    /// Runs translated code for about `budget` blocks.
    pub fn run_tracked(&mut self, cpu: &mut Cpu, budget: u32) -> Exit {
        // With no page that can have a label, native threads are in nobody's way.
        if !self.labels().admitted().is_empty() || !self.heaps.is_empty() {
            self.exclude_native_threads();
        }
        let code = Code { mappings: &self.mappings, patches: &self.patches, locked: &self.locked };
        let exit = self.engine.run(cpu, &code, budget);
        self.screen_fault(exit, cpu)
    }

    /// Runs one instruction, and tells which memory it wrote.
    pub fn step_tracked(&mut self, cpu: &mut Cpu) -> (Exit, Option<Range<u64>>) {
        self.exclude_native_threads();
        let code = Code { mappings: &self.mappings, patches: &self.patches, locked: &self.locked };
        let (exit, written) = self.engine.step(cpu, &code);
        (self.screen_fault(exit, cpu), written)
    }

    /// The program's own, whatever has been patched over it.
    pub fn instruction_at(&self, address: u64) -> Instruction {
        let code = Code { mappings: &self.mappings, patches: &self.patches, locked: &self.locked };
        let mut bytes = [0; taint::LONGEST_INSTRUCTION];
        let length = taint::Code::fetch(&code, address, &mut bytes);
        Decoder::with_ip(64, &bytes[..length], address, DecoderOptions::NONE).decode()
    }

    pub fn tested_flags(&mut self, cpu: &Cpu) -> Vec<Range<u64>> {
        let code = Code { mappings: &self.mappings, patches: &self.patches, locked: &self.locked };
        self.engine.tested_flags(cpu, &code)
    }

    pub fn is_spinning(&mut self, cpu: &Cpu) -> bool {
        let code = Code { mappings: &self.mappings, patches: &self.patches, locked: &self.locked };
        self.engine.is_spinning(cpu, &code)
    }

    /// Under `--study`: the value that tracked code has just stopped for.
    pub fn culprit(&mut self, cpu: &Cpu) -> Option<Culprit> {
        let code = Code { mappings: &self.mappings, patches: &self.patches, locked: &self.locked };
        self.engine.culprit(cpu, &code)
    }

    /// Turns a fault that a secret may have caused into a stop. One on a locked page is the runtime's own.
    fn screen_fault(&mut self, exit: Exit, cpu: &Cpu) -> Exit {
        let Exit::Fault { signal, info } = &exit else { return exit };
        let address = Info::from(*info).address;
        self.require_files(&extent(address, 1));
        let page = page_of(address);
        let is_in_heap = self.heaps.iter().any(|heap| !heap.is_away() && heap.range.contains(&page));
        if *signal == libc::SIGSEGV && (is_in_heap || self.locked.borrow().contains(&page)) {
            return exit;
        }
        let code = Code { mappings: &self.mappings, patches: &self.patches, locked: &self.locked };
        self.engine.stop_for_fault(cpu, &code, info).unwrap_or(exit)
    }
}

struct Code<'a> {
    mappings: &'a Mappings,
    patches: &'a Patches,
    locked: &'a RefCell<BTreeSet<u64>>,
}

impl taint::Code for Code<'_> {
    fn fetch(&self, address: u64, buffer: &mut [u8]) -> usize {
        let mut filled = 0;
        while filled < buffer.len() {
            let from = address.wrapping_add(filled as u64);
            let length = (buffer.len() - filled).min((PAGE - from % PAGE) as usize);
            let runnable = self.mappings.at(from).is_some_and(|(_, mapping)| mapping.allows(libc::PROT_EXEC))
                && !self.locked.borrow().contains(&page_of(from));
            // SAFETY: the source is one of the program's mappings.
            if !runnable || unsafe { switch::copy(buffer[filled..].as_mut_ptr(), from as _, length) }.is_err()
            {
                break;
            }
            filled += length;
        }
        for (patched, &byte) in self.patches.overlay.range(address..address + filled as u64) {
            buffer[(patched - address) as usize] = byte;
        }
        filled
    }

    fn is_volatile(&self, address: u64) -> bool {
        let mapping = self.mappings.at(address);
        mapping.is_some_and(|(_, mapping)| mapping.allows(libc::PROT_WRITE) || mapping.kind == Kind::Shared)
    }

    fn is_hooked(&self, address: u64) -> bool {
        self.patches.is_hooked(address)
    }
}
