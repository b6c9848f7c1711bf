//! Looks for the start of packed data before a read that has skipped part of a file, since the read could be inside that data.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};

use archive::{has_embedded, may_be_packed};
use keyfile::LOOKAHEAD;
use rustix::fs::{self, FileType, SeekFrom};

use super::{Failure, OpenFile, Result, read_up_to, unsearched, with_data};
use crate::{Locked, Version};

/// How much of a file one attempt at a call may go through, before Spry serves others.
pub const SLICE: u64 = 8 << 20;
const CHUNK: u64 = 256 << 10;
/// A handle that has got further than this does not start again when someone else changes the file, as a database's would have to.
const MOST_REPEATED: u64 = 16 << 20;
/// When so many files are remembered, that starts afresh.
const MOST_FILES: usize = 1 << 14;

/// For each version of a file, how many of its first bytes start no packed data.
static LOOKED: LazyLock<Mutex<HashMap<Version, u64>>> = LazyLock::new(Mutex::default);

/// The same for one handle, with the file's size and time of change as that last knew them.
#[derive(Default)]
pub struct Looked {
    end: u64,
    stamp: (u64, (i64, u64)),
}

impl Looked {
    pub fn note_own_write(&mut self, version: Version) {
        self.stamp = (version.size, version.modified);
    }
}

impl OpenFile {
    /// Follows the search of a window at `start`, in which `before` comes before the bytes that are read, and those go to `end`.
    pub(super) fn look_back(&mut self, start: u64, before: &[u8], end: u64) -> Result<()> {
        let (version, looked) = (Version::of(&self.fd)?, &mut self.looked);
        let stamp = (version.size, version.modified);
        if std::mem::replace(&mut looked.stamp, stamp) != stamp && looked.end <= MOST_REPEATED {
            looked.end = 0;
        }
        if looked.end < start {
            // Packed data has no hole in it, and not every file system can skip one.
            let is_sparse = || fs::fstat(&self.fd).is_ok_and(|it| it.st_blocks < it.st_size / 512);
            let is_hole = || before.iter().all(|&byte| byte == 0) && is_sparse();
            if self.kind != FileType::RegularFile
                || !may_be_packed(before)
                || is_hole()
                || self.is_archive()?
            {
                return Ok(());
            }
            self.look_up_to(start, version)?;
        }
        self.looked.end = self.looked.end.max(end);
        Ok(())
    }

    fn look_up_to(&mut self, end: u64, version: Version) -> Result<()> {
        let is_settled = version.time_to_settle().is_zero();
        let from = LOOKED.locked().get(&version).map_or(self.looked.end, |&it| it.max(self.looked.end));
        // Seeking data moves the position.
        let position = fs::tell(&self.fd)?;
        let chunks = Vec::from_iter(with_data(&self.fd, from..end, CHUNK).take((SLICE / CHUNK) as usize + 1));
        fs::seek(&self.fd, SeekFrom::Start(position))?;
        let (slice, rest) = chunks.split_at(chunks.len().min((SLICE / CHUNK) as usize));
        for &at in slice {
            if has_embedded(&read_up_to(&self.fd, at, CHUNK as usize + LOOKAHEAD)?) {
                return Err(unsearched(&self.grant));
            }
        }
        self.looked.end = rest.first().copied().unwrap_or(end.max(from));
        // What the handle knows of a file that has since changed is not passed on.
        if is_settled && (from <= MOST_REPEATED || LOOKED.locked().get(&version) == Some(&from)) {
            let mut known = LOOKED.locked();
            if known.len() == MOST_FILES {
                known.clear();
            }
            known.insert(version, self.looked.end);
        }
        if rest.is_empty() { Ok(()) } else { Err(Failure::unfinished(&self.grant)) }
    }
}
