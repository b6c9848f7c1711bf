//! Which version of the policy the process goes by.

use std::collections::BTreeSet;

use summary::Summary;

#[derive(Default)]
pub struct PolicyVersion {
    pub looked_at: u64,
    /// The file's inode and time, when it was last read.
    pub stamp: Option<(u64, i64, u64)>,
    /// Those that the program started with, once the view has changed.
    pub applied: Option<Vec<Summary>>,
    pub barred: BTreeSet<String>,
}

impl PolicyVersion {
    /// When to look again, on the coarse monotonic clock.
    pub fn due(&self) -> u64 {
        self.looked_at + wire::VIEW_LAG.as_nanos() as u64
    }
}
