//! Remembers how much of a file is a visitor's, so that those bytes are never compared with a secret.
//!
//! A mark covers a file from its start, and lapses once any of those bytes is seen to have been changed by someone else. It is
//! an extended attribute, so it outlasts Spry and goes with its file.
//!
//! A mark has the sum of the digests of the file's blocks. The digests themselves are kept in memory, so a call reads only the
//! blocks that it concerns, and the last. Where they have been lost, they are worked out again and must give that sum.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::os::fd::OwnedFd;

use rustix::fs::{self, AtFlags, XattrFlags};
use rustix::io::Result;
use serde::{Deserialize, Serialize};
use spry_common::Version;
use spry_common::resources::{Identity, SLICE, identity, read_up_to, with_data};
use twox_hash::XxHash3_64;
use wire::local::Inode;

const ATTRIBUTE: &str = "user.spry.written";
const BLOCK: u64 = 16 << 10;
/// None may be forgotten, or a visitor could have its guesses searched by writing many files.
pub const MOST_IN_MEMORY: usize = 1 << 20;
/// When digests are kept for so many files, those of the small ones go. When there are so many digests, all go.
const MOST_TABLES: usize = 1 << 10;
const MOST_DIGESTS: usize = 1 << 21;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Mark {
    end: u64,
    sum: u64,
    /// The last block's digest, so that an addition needs no other.
    last: u64,
}

/// By its offset, the digest of each block. A hole's is 0, and may be left out.
pub type Digests = BTreeMap<u64, u64>;

#[derive(Default)]
struct Table {
    mark: Mark,
    digests: Digests,
    /// The blocks whose digests have yet to be worked out again.
    unread: Range<u64>,
}

#[derive(Default)]
pub struct Marks {
    /// The marks of files that can have no extended attribute, and empty ones in place of those that have lapsed.
    in_memory: HashMap<Identity, Mark>,
    tables: HashMap<Identity, Table>,
}

impl Marks {
    /// How many of its first bytes a file's mark covers, judging by those in `range`. `None` means to ask again.
    pub fn end(&mut self, file: &OwnedFd, range: Range<u64>) -> Result<Option<u64>> {
        let (key, size) = (key(file)?, Version::of(file)?.size);
        let Some(mark) = self.mark(file, key).filter(|mark| (1..=size).contains(&mark.end)) else {
            return Ok(Some(0));
        };
        let (table, range) = (self.table(key, mark), range.start..range.end.min(mark.end));
        let mut is_kept = true;
        if range.start < table.unread.end && !table.unread.is_empty() {
            let slice = table.unread.start..table.unread.end.min(table.unread.start + SLICE);
            table.digests.extend(digests(file, slice.clone(), mark.end)?);
            table.unread.start =
                with_data(file, slice.end..table.unread.end, BLOCK).next().unwrap_or(table.unread.end);
            if !table.unread.is_empty() {
                return Ok(None);
            }
            is_kept = table.digests.values().fold(0, |sum: u64, it| sum.wrapping_add(*it)) == mark.sum;
        }
        let before_last = range.start..range.end.min(last_block(mark.end));
        for range in [before_last, last_block(mark.end)..mark.end] {
            is_kept =
                is_kept && digests(file, range, mark.end)?.iter().all(|(at, it)| table.digest(*at) == *it);
        }
        if !is_kept {
            // To remove the attribute would give the file a new version, in the middle of a read.
            self.in_memory.insert(key, Mark::default());
        }
        Ok(Some(if is_kept { mark.end } else { 0 }))
    }

    /// Makes a mark that covered `from` bytes cover `end`. `changed` has the blocks that are new or different.
    pub fn set(&mut self, file: &OwnedFd, from: u64, end: u64, mut changed: Digests) -> Result<()> {
        let key = key(file)?;
        let old = self.mark(file, key).filter(|_| from > 0).unwrap_or_default();
        if end < old.end {
            changed.extend(digests(file, last_block(end)..end, end)?);
        }
        let table = self.table(key, old);
        let dropped = table.digests.split_off(&end);
        let mut sum = dropped.values().fold(old.sum, |sum, it| sum.wrapping_sub(*it));
        for (&at, &digest) in changed.range(..end) {
            sum = sum.wrapping_sub(table.digests.insert(at, digest).unwrap_or(0)).wrapping_add(digest);
        }
        let mark = Mark { end, sum, last: table.digest(last_block(end)) };
        table.mark = mark;
        let store = |bytes: Vec<u8>| fs::fsetxattr(file, ATTRIBUTE, &bytes, XattrFlags::empty()).is_ok();
        match postcard::to_stdvec(&mark).is_ok_and(store) {
            true => self.in_memory.remove(&key),
            false => self.in_memory.insert(key, mark),
        };
        Ok(())
    }

    pub fn has_room(&self, file: &OwnedFd) -> Result<bool> {
        Ok(self.in_memory.len() < MOST_IN_MEMORY || self.in_memory.contains_key(&key(file)?))
    }

    fn mark(&self, file: &OwnedFd, key: Identity) -> Option<Mark> {
        self.in_memory.get(&key).copied().or_else(|| {
            let mut stored = [0; 64];
            fs::fgetxattr(file, ATTRIBUTE, &mut stored).ok().and_then(|_| postcard::from_bytes(&stored).ok())
        })
    }

    fn table(&mut self, key: Identity, mark: Mark) -> &mut Table {
        if !self.tables.contains_key(&key) {
            if self.tables.len() >= MOST_TABLES {
                self.tables.retain(|_, table| table.digests.len() > MOST_DIGESTS / MOST_TABLES);
            }
            if self.tables.values().map(|table| table.digests.len()).sum::<usize>() > MOST_DIGESTS {
                self.tables.clear();
            }
        }
        let table = self.tables.entry(key).or_default();
        if table.mark != mark {
            let last = last_block(mark.end);
            *table = Table { mark, digests: [(last, mark.last)].into(), unread: 0..last };
        }
        table
    }
}

impl Table {
    fn digest(&self, block: u64) -> u64 {
        self.digests.get(&block).copied().unwrap_or(0)
    }
}

/// For the blocks that have some of `range`, as if the file stopped at `end`. Zeroes at a block's end make no difference.
pub fn digests(file: &OwnedFd, range: Range<u64>, end: u64) -> Result<Digests> {
    let digest = |at: u64| {
        let bytes = read_up_to(file, at, BLOCK.min(end - at) as usize)?;
        let last = bytes.iter().rposition(|&byte| byte != 0);
        Ok((at, last.map_or(0, |last| XxHash3_64::oneshot_with_seed(at, &bytes[..=last]))))
    };
    let range = range.start..range.end.min(end);
    let first = if range.is_empty() { range.end } else { range.start / BLOCK * BLOCK };
    with_data(file, first..range.end, BLOCK).map(digest).collect()
}

fn last_block(end: u64) -> u64 {
    end.saturating_sub(1) / BLOCK * BLOCK
}

/// The time of birth is left out, since without one it is that of the last change. The digests tell a later file apart.
fn key(file: &OwnedFd) -> Result<Identity> {
    Ok(identity(&Inode { born: 0, ..Inode::at(file, "", AtFlags::EMPTY_PATH)? }))
}
