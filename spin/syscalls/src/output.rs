//! Works out, after a call, which bytes of its output buffers it overwrote.

use std::ops::Range;

use crate::{Memory, Ranges, append, load, span};

/// The size of a `cmsghdr`, whose first field is the length of its message without padding.
pub const CONTROL_HEADER: u64 = 16;

/// A buffer, and how to tell what the kernel put in it. Nothing outside `range` is ever reported.
#[derive(Clone, Debug)]
pub struct Output {
    pub range: Range<u64>,
    pub when: When,
    pub extent: Extent,
}

#[derive(Clone, Copy, Debug)]
pub enum When {
    /// The result is greater than this.
    Above(i64),
    Interrupted,
}

impl When {
    pub const SUCCESS: Self = Self::Above(-1);
}

/// In a scattered transfer, `skip` is the number of bytes that earlier buffers take.
#[derive(Clone, Copy, Debug)]
pub enum Extent {
    Whole,
    /// As many units as the result says.
    Returned {
        unit: u64,
        skip: u64,
    },
    /// As many bytes as the 32-bit integer `at` this address says.
    Stored {
        at: u64,
        skip: u64,
    },
    /// A string and its NUL.
    Text,
    /// Directory entries, without the padding after each name, which starts at offset `name`.
    Entries {
        name: u64,
    },
    /// Control messages without their padding; their total length is `at` this address.
    Control {
        at: u64,
    },
    /// The whole, unless the 16-bit integer `at` this address has this value.
    Unless {
        at: u64,
        value: u64,
    },
}

impl Output {
    pub fn collect(&self, result: i64, memory: &dyn Memory, written: &mut Ranges) {
        let happened = match self.when {
            When::Above(floor) => result > floor,
            When::Interrupted => result == -i64::from(libc::EINTR),
        };
        if !happened {
            return;
        }
        let stored = |at| load(memory, at, 4).unwrap_or(0);
        let prefix = |size: u64| self.range.start..self.range.start.saturating_add(size).min(self.range.end);
        match self.extent {
            Extent::Whole => append(written, self.range.clone()),
            Extent::Returned { unit, skip } => {
                append(written, prefix((result as u64).saturating_mul(unit).saturating_sub(skip)));
            }
            Extent::Stored { at, skip } => append(written, prefix(stored(at).saturating_sub(skip))),
            Extent::Text => {
                if let Some(nul) = self.range.clone().find(|&at| load(memory, at, 1) == Some(0)) {
                    append(written, self.range.start..nul + 1);
                }
            }
            Extent::Entries { name } => entries(prefix(result as u64), name, memory, written),
            Extent::Control { at } => {
                control_messages(prefix(stored(at)), memory, |message| append(written, message))
            }
            Extent::Unless { at, value } => {
                if load(memory, at, 2).is_some_and(|found| found != value) {
                    append(written, self.range.clone());
                }
            }
        }
    }
}

fn entries(mut rest: Range<u64>, name: u64, memory: &dyn Memory, written: &mut Ranges) {
    const D_RECLEN: u64 = 16;
    const OLD_D_NAME: u64 = 18;
    while !rest.is_empty() {
        let size = load(memory, rest.start.saturating_add(D_RECLEN), 2).unwrap_or(0);
        if size <= name || size > rest.end - rest.start {
            return;
        }
        // An entry is padded to eight bytes, so its NUL is among the last nine.
        let end = rest.start + size;
        let mut tail = (rest.start + name).max(end - 9)..end;
        let Some(nul) = tail.find(|&at| load(memory, at, 1) == Some(0)) else { return };
        append(written, rest.start..nul + 1);
        if name == OLD_D_NAME {
            // The old layout keeps the file's type in the entry's last byte.
            append(written, end - 1..end);
        }
        rest.start = end;
    }
}

/// Visits each well-formed control message in a buffer, header and data.
pub fn control_messages(mut rest: Range<u64>, memory: &dyn Memory, mut visit: impl FnMut(Range<u64>)) {
    while rest.end.saturating_sub(rest.start) >= CONTROL_HEADER {
        let size = load(memory, rest.start, 8).unwrap_or(0);
        if size < CONTROL_HEADER || size > rest.end - rest.start {
            return;
        }
        visit(span(rest.start, size));
        rest.start = rest.start.saturating_add(size.saturating_add(7) & !7);
    }
}
