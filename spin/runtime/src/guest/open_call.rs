//! A summarised function that has been entered and has not returned.

use std::ops::Range;

use crate::codec::{Wire, fields};
use crate::platform::sys::overlap;

/// The six in registers. A labelled one is zero, and has its bit set in `hidden`.
#[derive(Clone, Copy)]
pub struct Arguments {
    pub values: [u64; 6],
    pub hidden: u32,
}

#[derive(Clone)]
pub struct OpenCall {
    pub entry: u64,
    /// The stack pointer on entry, and the return address that it pointed to.
    pub sp: u64,
    pub return_address: u64,
    pub lowest_sp: u64,
    pub arguments: Arguments,
    /// Ascending: bytes that were labelled on entry and are not known to have been written since. They are never
    /// released; nor is anything, unless they were noted.
    pub stale: Option<Vec<Range<u64>>>,
    /// The outputs as they were sized on entry.
    pub room: Vec<Range<u64>>,
    /// On return, these outputs are labelled with these secrets.
    pub derived: Vec<Range<u64>>,
    pub sources: Vec<String>,
    /// How many signal handlers are running on top of it. They may not branch as it may.
    pub handlers: u32,
    /// The thread has gone to another stack from this stack pointer, and may not branch there either.
    pub left_at: Option<u64>,
    /// The stack pointer of the outermost of its frames that has saved a context, until that frame is seen to have returned.
    pub saved_at: Option<u64>,
    /// The secrets that it has branched on. Until it ends, its registers, frames and blocks may show them, with no label.
    pub traces: Vec<String>,
}

/// The thread is about to leave the frames around this stack pointer.
#[derive(Clone, Copy)]
pub struct Jump {
    pub from: u64,
    pub kind: JumpKind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum JumpKind {
    /// By `longjmp`, which ends with an indirect jump.
    Unwinds,
    /// By an exception, which lands here.
    LandsAt(u64),
    /// For a coroutine.
    Switches,
}

impl OpenCall {
    /// Whether the thread is in the function itself or in what that has called.
    pub fn is_running(&self) -> bool {
        self.handlers == 0 && self.left_at.is_none()
    }

    /// Whether any of these places still has a label from before the call.
    pub fn has_stale(&self, places: &Range<u64>) -> bool {
        let stale = self.stale.as_deref().unwrap_or_default();
        let first = stale.partition_point(|stale| stale.end <= places.start);
        stale.get(first).is_some_and(|stale| overlap(stale, places).is_some())
    }
}

fields! {
    OpenCall { entry, sp, return_address, lowest_sp, sources, handlers, left_at, saved_at, traces; room, derived }
    to_wire(it) {
        arguments: it.arguments.values.into(),
        hidden: it.arguments.hidden,
        stale: it.stale.to_wire().unwrap_or_default(),
        noted_stale: it.stale.is_some(),
    }
    from_wire(it) {
        arguments: Arguments { values: it.arguments[..].try_into()?, hidden: it.hidden },
        stale: it.noted_stale.then_some(Wire::from_wire(it.stale)?),
    }
}
