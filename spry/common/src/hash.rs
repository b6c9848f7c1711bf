//! Content hashes of mapped files, each worked out once.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use channel::Blake2b;

use crate::{Locked, Version};

/// BLAKE2b-256.
pub type Hash = [u8; 32];

/// More files than programs map between two upgrades. When it is reached the cache starts afresh.
const MAX_FILES: usize = 4096;

#[derive(Default)]
pub struct Hashes(Mutex<HashMap<Version, Hash>>);

impl Hashes {
    /// The file's size and hash. Blocks.
    pub fn of(&self, file: &File) -> io::Result<(u64, Hash)> {
        let version = Version::of(file)?;
        let size = version.size;
        if let Some(&hash) = self.0.locked().get(&version) {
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
        let mut known = self.0.locked();
        if known.len() == MAX_FILES {
            known.clear();
        }
        known.insert(version, hash);
        Ok((size, hash))
    }
}
