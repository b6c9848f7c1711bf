//! Content hashes of mapped files, each worked out once.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Mutex, MutexGuard, PoisonError};

use channel::Blake2b;

use crate::visitor::Hash;

/// More files than programs map between two upgrades. When it is reached the cache starts afresh.
const MAX_FILES: usize = 4096;

/// Device, inode, size, and the times of the last modification and change.
type Version = (u64, u64, u64, [i64; 4]);

#[derive(Default)]
pub struct Hashes(Mutex<HashMap<Version, Hash>>);

impl Hashes {
    /// The file's size and hash. Blocks.
    pub fn of(&self, file: &File) -> io::Result<(u64, Hash)> {
        let metadata = file.metadata()?;
        let (size, version) = (metadata.len(), version(&metadata));
        if let Some(&hash) = self.known().get(&version) {
            return Ok((size, hash));
        }
        let mut hasher = Blake2b::default();
        let mut buffer = [0; 1 << 16];
        for offset in (0..size).step_by(buffer.len()) {
            let length = buffer.len().min((size - offset) as usize);
            file.read_exact_at(&mut buffer[..length], offset)?;
            hasher.update(&buffer[..length]);
        }
        let hash = hasher.finish();
        let mut known = self.known();
        if known.len() == MAX_FILES {
            known.clear();
        }
        known.insert(version, hash);
        Ok((size, hash))
    }

    fn known(&self) -> MutexGuard<'_, HashMap<Version, Hash>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn version(file: &Metadata) -> Version {
    (file.dev(), file.ino(), file.len(), [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()])
}
