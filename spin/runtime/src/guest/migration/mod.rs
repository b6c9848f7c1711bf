//! What one copy of a process knows of its other copies, and of the moves between them.

pub mod degraded;
pub mod mapped_files;
pub mod report;
pub mod withheld;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use wire::local::Receipt;

use self::mapped_files::MappedFiles;
use self::report::Report;
use super::served_call::{Deferred, Resolution};

#[derive(Default)]
pub struct Migration {
    pub role: Role,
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
}

pub enum Role {
    Home(Home),
    Twin(Twin),
}

impl Default for Role {
    fn default() -> Role {
        Role::Home(Home::default())
    }
}

/// The process that was started, which has the descriptors, the threads and the signals. Each map is by domain.
#[derive(Default)]
pub struct Home {
    pub twins: BTreeMap<String, Known>,
    /// The files that the twins have copies of.
    pub mapped_files: MappedFiles,
    /// The snapshot that each domain keeps for the process.
    pub receipts: BTreeMap<String, Receipt>,
    /// Since the domain was last visited: how many visits have come to nothing, and what the user was told.
    pub attempts: BTreeMap<String, u32>,
    pub outages: BTreeMap<String, String>,
    /// Why the snapshot there was last lost.
    pub losses: BTreeMap<String, String>,
    pub degradations: degraded::Degradations,
    /// Every domain that this memory has been in, a parent's visits included.
    pub visited: BTreeSet<String>,
    pub withheld: withheld::Withheld,
}

/// A copy in a peer's domain, with one thread and no descriptor of the program's.
#[derive(Default)]
pub struct Twin {
    pub home: Known,
    pub home_has_threads: bool,
    /// What home will be told when this visit ends.
    pub report: Report,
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
    /// For code that only home's run loop leads to.
    pub fn home(&mut self) -> &mut Home {
        let Role::Home(home) = &mut self.role else { unreachable!("a twin acts as home") };
        home
    }

    pub fn twin(&mut self) -> Option<&mut Twin> {
        if let Role::Twin(twin) = &mut self.role { Some(twin) } else { None }
    }

    /// A reading of this host's monotonic clock, as the program is to see it.
    pub fn monotonic(&self, reading: u64) -> u64 {
        reading.wrapping_add(self.clock_offset).max(self.clock_floor)
    }

    /// The program has finished a system call, or gone native.
    pub fn note_progress(&mut self) {
        self.call_inputs.clear();
        if let Role::Home(home) = &mut self.role {
            home.withheld.note_progress();
        }
    }

    /// Notes that the twin is going home to touch a shared mapping, and gives the cause for the trace.
    pub fn need_shared_memory(&mut self) -> String {
        self.twin().into_iter().for_each(|twin| twin.report.needs_shared_memory = true);
        "shared memory".to_owned()
    }

    /// The next visit to any domain plants a new twin.
    pub fn forget_twins(&mut self) {
        if let Role::Home(home) = &mut self.role {
            home.twins.clear();
        }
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
