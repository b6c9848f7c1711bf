//! Giving long-lived secrets pages of their own.
//!
//! Whatever shares a page with a secret faults each time that native code touches it, and in a heap
//! that is something busy. So during a call that `isolates`, `malloc` becomes `memalign` of whole
//! pages. The block is still the allocator's own, and native code frees it as any other.

use taint::layout::PAGE;
use taint::regs::{self, RDI, RSI};

use crate::machine::sys::page_up;
use crate::task::Task;

impl Task {
    pub(super) fn is_isolating(&self) -> bool {
        self.is_inside(|rule| rule.function.isolates)
    }

    pub(super) fn hook_allocators(&mut self, hooked: bool) {
        let process = &mut *self.process;
        for &entry in process.sites.allocators() {
            if hooked { process.memory.hook(entry) } else { process.memory.unhook(entry) }
        }
    }

    /// At the entry of `malloc`: makes a tail call to `memalign`.
    pub(super) fn allocate_whole_pages(&mut self, memalign: u64) {
        if !self.process.memory.labels().union(regs::gpr(RDI)).is_public() {
            self.passed_hook = Some(self.cpu.rip);
            return;
        }
        self.set_register(RSI, page_up(self.cpu.gpr[RDI].max(1)));
        self.set_register(RDI, PAGE);
        self.cpu.rip = memalign;
    }
}
