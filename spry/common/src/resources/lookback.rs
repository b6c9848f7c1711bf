//! Looks for the start of packed data before a read that has skipped part of a file, since the read could be inside that data.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::{LazyLock, Mutex};

use archive::{has_embedded, may_be_packed};
use keyfile::LOOKAHEAD;
use rustix::fs::{self, FileType, SeekFrom};

use super::{Failure, OpenFile, Result, read_up_to, unsearched, with_data};
use crate::{Locked, Version};

/// How much of a file one attempt at a call may go through, before Spry serves others.
pub const SLICE: u64 = 8 << 20;
const CHUNK: u64 = 256 << 10;
/// The length of a landmark, unless its bytes are all alike.
const LANDMARK: usize = 4 << 10;
/// When so many files are remembered, that starts afresh.
const MOST_FILES: usize = 1 << 14;

/// For each version of a file, how many of its first bytes start no packed data.
static LOOKED: LazyLock<Mutex<HashMap<Version, u64>>> = LazyLock::new(Mutex::default);

/// What one handle knows.
#[derive(Default)]
pub struct Looked {
    /// No packed data reaches into this, while the file's size and time of change are as in `stamp`.
    clear: Range<u64>,
    stamp: (u64, (i64, u64)),
    /// By offset, the length and hash of some bytes that were in no packed data. New packed data would have overwritten them, so after a
    /// change it is enough to look on from the nearest that is intact. A database would otherwise be read through each time.
    landmarks: BTreeMap<u64, (usize, u64)>,
    hasher: RandomState,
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
        if std::mem::replace(&mut looked.stamp, stamp) != stamp || start < looked.clear.start {
            looked.clear = 0..0;
        }
        if looked.clear.end < start {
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
        self.looked.clear.end = self.looked.clear.end.max(end);
        Ok(())
    }

    fn look_up_to(&mut self, end: u64, version: Version) -> Result<()> {
        let is_settled = version.time_to_settle().is_zero();
        let looked = &mut self.looked;
        if let Some(&known) = LOOKED.locked().get(&version).filter(|&&known| known > looked.clear.end) {
            looked.clear = 0..known;
        }
        while let Some((&at, &(length, hash))) =
            looked.landmarks.range(..end).next_back().filter(|it| *it.0 > looked.clear.end)
        {
            if looked.hasher.hash_one(&read_up_to(&self.fd, at, length)?[..]) == hash {
                looked.clear = at..at;
            } else {
                looked.landmarks.remove(&at);
            }
        }
        let from = looked.clear.end;
        // Seeking data moves the position.
        let position = fs::tell(&self.fd)?;
        let chunks = Vec::from_iter(with_data(&self.fd, from..end, CHUNK).take((SLICE / CHUNK) as usize + 1));
        fs::seek(&self.fd, SeekFrom::Start(position))?;
        let (slice, rest) = chunks.split_at(chunks.len().min((SLICE / CHUNK) as usize));
        for &at in slice {
            let chunk = read_up_to(&self.fd, at, CHUNK as usize + LOOKAHEAD)?;
            if has_embedded(&chunk) {
                return Err(unsearched(&self.grant));
            }
            // Packed data can have a long run of one byte.
            let is_varied = chunk.iter().take(LANDMARK).any(|&byte| byte != chunk[0]);
            if let Some(first) = chunk.get(..if is_varied { LANDMARK } else { CHUNK as usize }) {
                looked.landmarks.insert(at, (first.len(), looked.hasher.hash_one(first)));
            }
        }
        looked.clear.end = rest.first().copied().unwrap_or(end.max(from));
        if is_settled && looked.clear.start == 0 {
            let mut known = LOOKED.locked();
            if known.len() == MOST_FILES {
                known.clear();
            }
            known.insert(version, looked.clear.end);
        }
        if rest.is_empty() { Ok(()) } else { Err(Failure::unfinished(&self.grant)) }
    }
}
