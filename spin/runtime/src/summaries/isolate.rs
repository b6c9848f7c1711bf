//! Giving long-lived secrets pages of their own.
//!
//! Whatever shares a page with a secret faults each time that native code touches it, and in a heap
//! that is something busy. So during a call that `isolates`, `malloc` becomes `memalign` of whole
//! pages. The block is still the allocator's own, and native code frees it as any other.

use taint::layout::PAGE;
use taint::regs::{self, RDI, RSI};

use crate::guest::Task;
use crate::platform::sys::page_up;

/// At the entry of `malloc`: makes a tail call to `memalign`, unless the size is labelled. Says whether it has.
pub(super) fn allocate_whole_pages(task: &mut Task, memalign: u64) -> bool {
    if !task.process.memory.labels().union(regs::gpr(RDI)).is_public() {
        return false;
    }
    task.set_register(RSI, page_up(task.cpu.gpr[RDI].max(1)));
    task.set_register(RDI, PAGE);
    task.cpu.rip = memalign;
    true
}
