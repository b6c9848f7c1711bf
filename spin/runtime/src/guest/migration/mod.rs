//! What one copy of a process knows of its other copies, and of the moves between them.

pub mod degraded;
pub mod early_return;
pub mod mapped_files;

use std::collections::{BTreeMap, BTreeSet};

use wire::delta::{Report, Resolution};
use wire::local::Receipt;

use self::mapped_files::MappedFiles;

#[derive(Default)]
pub struct Migration {
    /// Raised by every move.
    pub epoch: u64,
    /// At home, each twin; in a twin, home.
    pub others: BTreeMap<String, Known>,
    /// At home: the files that the twins have copies of.
    pub mapped_files: MappedFiles,
    /// At home: the snapshot that each domain keeps for the process.
    pub receipts: BTreeMap<String, Receipt>,
    /// By domain, since it was last visited: how many visits have come to nothing, and what the user was told.
    pub attempts: BTreeMap<String, u32>,
    pub outages: BTreeMap<String, String>,
    /// By domain, why the snapshot there was last lost.
    pub losses: BTreeMap<String, String>,
    pub degradations: degraded::Degradations,
    /// For the system call that the process is moving for.
    pub resolution: Option<Resolution>,
    pub report: Report,
    pub threads_at_home: bool,
    pub predictor: early_return::ReturnPredictor,
    /// Every domain that this memory has been in, a parent's visits included.
    pub visited: BTreeSet<String>,
    /// The reader that the twin on this visit is to hand bytes over to.
    pub recipient: Option<String>,
    /// What to add to this host's monotonic clock, and the latest time that the program may have seen.
    pub clock_offset: u64,
    pub clock_floor: u64,
}

/// What another copy had when it last ran.
#[derive(Clone, Copy)]
pub struct Known {
    pub epoch: u64,
    pub layout_version: u64,
    pub keys: usize,
    pub newest_file: u64,
}

impl Migration {
    /// A reading of this host's monotonic clock, as the program is to see it.
    pub fn monotonic(&self, reading: u64) -> u64 {
        reading.wrapping_add(self.clock_offset).max(self.clock_floor)
    }

    /// Notes that the twin is going home to touch a shared mapping, and gives the cause for the trace.
    pub fn need_shared_memory(&mut self) -> String {
        self.report.needs_shared_memory = true;
        "shared memory".to_owned()
    }

    /// The next visit to any domain plants a new twin.
    pub fn forget_twins(&mut self) {
        self.others.clear();
    }
}
