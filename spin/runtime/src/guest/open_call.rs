//! A summarised function that has been entered and has not returned.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use taint::layout::PROGRAM_END;
use wire::delta::{self, Extent};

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

impl From<OpenCall> for delta::OpenCall {
    fn from(call: OpenCall) -> Self {
        let OpenCall { entry, sp, return_address, lowest_sp, sources, handlers, left_at, .. } = call;
        let (arguments, hidden) = (call.arguments.values.into(), call.arguments.hidden);
        let noted_stale = call.stale.is_some();
        let [stale, room, derived] = [call.stale.unwrap_or_default(), call.room, call.derived]
            .map(|all| all.into_iter().map(|Range { start, end }| Extent { start, end }).collect());
        #[rustfmt::skip]
        return Self {
            entry, sp, return_address, lowest_sp, arguments, hidden, stale, noted_stale, room, derived, sources,
            handlers, left_at,
        };
    }
}

impl TryFrom<delta::OpenCall> for OpenCall {
    type Error = anyhow::Error;

    fn try_from(call: delta::OpenCall) -> Result<Self> {
        const MALFORMED: &str = "an open call is malformed";
        let delta::OpenCall { entry, sp, return_address, lowest_sp, sources, handlers, left_at, .. } = call;
        let [stale, room, derived] = [call.stale, call.room, call.derived]
            .map(|all| Vec::from_iter(all.into_iter().map(|Extent { start, end }| start..end)));
        let inside = |it: &Range<u64>| it.start == it.end || it.start < it.end && it.end <= PROGRAM_END;
        let is_frame = entry < PROGRAM_END && sp < PROGRAM_END && lowest_sp <= sp;
        ensure!(is_frame && [&stale, &room, &derived].into_iter().flatten().all(inside), MALFORMED);
        let arguments =
            Arguments { values: call.arguments.try_into().ok().context(MALFORMED)?, hidden: call.hidden };
        let stale = call.noted_stale.then_some(stale);
        Ok(Self {
            entry,
            sp,
            return_address,
            lowest_sp,
            arguments,
            stale,
            room,
            derived,
            sources,
            handlers,
            left_at,
        })
    }
}
