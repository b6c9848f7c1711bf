//! What one copy of a process knows of its other copies, and of the moves between them.

pub mod degraded;
pub mod mapped_files;
pub mod report;
pub mod withheld;

use std::collections::BTreeSet;
use std::ops::Range;

use super::served_call::{Deferred, Resolution};

#[derive(Default)]
pub struct Migration {
    /// Raised by every move.
    pub epoch: u64,
    /// What is known of the system call at the instruction pointer, which the process has moved or waited for.
    pub resolution: Option<Resolution>,
    /// The registers and memory that an unfinished system call reads. They travel unless they have a label.
    pub call_inputs: Vec<Range<u64>>,
    /// What home has yet to do about calls on a Spry's resources.
    pub deferred: Deferred,
    /// What to add to this host's monotonic clock, and the latest time that the program may have seen.
    pub clock_offset: u64,
    pub clock_floor: u64,
    /// Secrets whose traces a call has left in memory for good. The process can go only to their readers.
    pub stray_traces: BTreeSet<String>,
    /// At home, while it makes a system call for a twin.
    pub errand: Option<OnErrand>,
}

pub struct OnErrand {
    pub peer: String,
    /// Where the twin says that the program is.
    pub stack: Vec<u64>,
}

/// What another copy had when it last ran.
#[derive(Clone, Copy, Default)]
pub struct Known {
    pub epoch: u64,
    pub layout_version: u64,
    pub keys: usize,
    pub newest_file: u64,
    /// At home: the twin is that of a process that this one was forked from.
    pub is_inherited: bool,
}

impl Migration {
    /// A reading of this host's monotonic clock, as the program is to see it.
    pub fn monotonic(&self, reading: u64) -> u64 {
        reading.wrapping_add(self.clock_offset).max(self.clock_floor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_programs_clock_never_runs_backwards_on_a_host_that_is_behind() {
        let migration =
            Migration { clock_offset: 0u64.wrapping_sub(500), clock_floor: 1000, ..Migration::default() };
        assert_eq!([1400, 1600].map(|reading| migration.monotonic(reading)), [1000, 1100]);
    }
}
