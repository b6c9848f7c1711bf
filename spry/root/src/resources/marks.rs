//! Remembers how much of a file is a visitor's, so that those bytes are never compared with a secret.
//!
//! A mark covers a file from its start. It outlasts a rename, a change of mode, and an addition by someone else, which it
//! does not cover. It lapses at any other change. It is an extended attribute, so it also outlasts Spry, and goes with its file.

use std::collections::HashMap;
use std::os::fd::OwnedFd;

use rustix::fs::{self, AtFlags, XattrFlags};
use rustix::io::Result;
use serde::{Deserialize, Serialize};
use spry_common::resources::{Identity, identity, read_up_to};
use spry_common::{Version, hash_of};
use wire::local::Inode;

const ATTRIBUTE: &str = "user.spry.written";
/// A longer file is taken to have been added to if so many of the last bytes that are covered are as they were.
const TAIL: u64 = 4 << 10;
/// None may be forgotten, or a visitor could have its guesses searched by writing many files.
pub const MOST_IN_MEMORY: usize = 1 << 20;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Mark {
    end: u64,
    /// The file's, when it was marked.
    size: u64,
    modified: (i64, u64),
    tail: [u8; 16],
}

/// The marks of files that can have no extended attribute.
#[derive(Default)]
pub struct Marks(HashMap<Identity, Mark>);

impl Marks {
    /// How many of its first bytes a file's mark covers.
    pub fn end(&self, file: &OwnedFd) -> Result<u64> {
        let mut stored = [0; 64];
        let stored =
            fs::fgetxattr(file, ATTRIBUTE, &mut stored).ok().and_then(|_| postcard::from_bytes(&stored).ok());
        let Some(mark) = self.0.get(&key(file)?).copied().or(stored) else { return Ok(0) };
        let fits = |it: Version| it.size > mark.size || (it.size, it.modified) == (mark.size, mark.modified);
        let is_kept = mark.end <= TAIL || fits(Version::of(file)?) || fits(version_after_writes(file)?);
        Ok(if is_kept && tail(file, mark.end)? == mark.tail { mark.end } else { 0 })
    }

    pub fn set(&mut self, file: &OwnedFd, end: u64) -> Result<()> {
        let Version { size, modified, .. } = Version::of(file)?;
        let end = end.min(size);
        let mark = Mark { end, size, modified, tail: tail(file, end)? };
        let store = |bytes: Vec<u8>| fs::fsetxattr(file, ATTRIBUTE, &bytes, XattrFlags::empty()).is_ok();
        match postcard::to_stdvec(&mark).is_ok_and(store) {
            true => self.0.remove(&key(file)?),
            false => self.0.insert(key(file)?, mark),
        };
        Ok(())
    }

    pub fn has_room(&self, file: &OwnedFd) -> Result<bool> {
        Ok(self.0.len() < MOST_IN_MEMORY || self.0.contains_key(&key(file)?))
    }
}

/// An addition changes a file's time before its size, and in between looks like an edit.
fn version_after_writes(file: &OwnedFd) -> Result<Version> {
    // This fails, but first waits for the inode's lock, which a write holds.
    let _ = fs::fremovexattr(file, "user.spry.absent");
    Version::of(file)
}

/// The time of birth is left out, since without one it is that of the last change. `tail` tells a later file apart.
fn key(file: &OwnedFd) -> Result<Identity> {
    Ok(identity(&Inode { born: 0, ..Inode::at(file, "", AtFlags::EMPTY_PATH)? }))
}

fn tail(file: &OwnedFd, end: u64) -> Result<[u8; 16]> {
    let hash = hash_of(&[&read_up_to(file, end.saturating_sub(TAIL), end.min(TAIL) as usize)?]);
    Ok(std::array::from_fn(|at| hash[at]))
}
