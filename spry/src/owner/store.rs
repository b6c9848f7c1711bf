//! The mapped files that home has sent, named by content, so that each travels once.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::{Result, ensure};
use channel::Blake2b;
use spry_common::{Hash, Locked};
use tempfile::{NamedTempFile, TempPath};

/// A file goes when two sweeps in a row find no twin using it, and nothing asked for it in between.
const SWEEP: Duration = Duration::from_secs(3600);

/// Beyond this, files that no twin is using go at once.
const CAPACITY: u64 = 16 << 30;

/// A file whose content has been checked. It stays on disk for as long as this exists.
pub type Content = Arc<Stored>;

pub struct Stored {
    pub path: TempPath,
    size: u64,
}

pub struct Store {
    dir: PathBuf,
    entries: Mutex<HashMap<Hash, Entry>>,
}

struct Entry {
    content: Weak<Stored>,
    /// Once a twin has been planted with it. A planting that fails leaves nothing.
    kept: Option<Content>,
    recently_used: bool,
}

impl Entry {
    fn is_in_use(&self) -> bool {
        self.content.strong_count() > usize::from(self.kept.is_some())
    }
}

impl Store {
    pub fn start(dir: PathBuf) -> Arc<Self> {
        let store = Arc::new(Self { dir, entries: Mutex::default() });
        let swept = store.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(SWEEP).await;
                swept.sweep();
            }
        });
        store
    }

    pub fn get(&self, hash: &Hash) -> Option<Content> {
        let mut entries = self.entries.locked();
        let entry = entries.get_mut(hash)?;
        entry.recently_used = true;
        entry.content.upgrade()
    }

    pub fn begin(&self, size: u64) -> Result<Arriving> {
        let mut entries = self.entries.locked();
        let fits = |entries: &HashMap<Hash, Entry>| {
            let stored = entries.values().filter_map(|entry| Some(entry.content.upgrade()?.size));
            stored.sum::<u64>() + size <= CAPACITY
        };
        if !fits(&entries) {
            entries.retain(|_, entry| entry.is_in_use());
        }
        ensure!(fits(&entries), "the twins' files would take over {} GiB", CAPACITY >> 30);
        Ok(Arriving { file: NamedTempFile::with_prefix_in("file-", &self.dir)?, hasher: Blake2b::default() })
    }

    /// Takes a file that has all arrived, if it is what it was said to be.
    pub fn finish(&self, arrived: Arriving, hash: Hash) -> Result<Content> {
        ensure!(arrived.hasher.finish() == hash, "it changed while it was being sent; try again");
        let size = arrived.file.as_file().metadata()?.len();
        Ok(self.get(&hash).unwrap_or_else(|| {
            let content = Arc::new(Stored { path: arrived.file.into_temp_path(), size });
            let entry = Entry { content: Arc::downgrade(&content), kept: None, recently_used: true };
            self.entries.locked().insert(hash, entry);
            content
        }))
    }

    /// Keeps these files for later twins.
    pub fn keep(&self, hashes: &[Hash]) {
        let mut entries = self.entries.locked();
        for hash in hashes {
            entries.entry(*hash).and_modify(|entry| entry.kept = entry.content.upgrade());
        }
    }

    fn sweep(&self) {
        self.entries.locked().retain(|_, entry| {
            let in_use = entry.is_in_use();
            std::mem::replace(&mut entry.recently_used, in_use) || in_use
        });
    }
}

/// A file on its way in. Dropping it leaves nothing behind.
pub struct Arriving {
    file: NamedTempFile<File>,
    hasher: Blake2b<32>,
}

impl Arriving {
    /// Blocks.
    pub fn append(&mut self, piece: &[u8]) -> io::Result<()> {
        self.hasher.update(piece);
        self.file.write_all(piece)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hash(bytes: &[u8]) -> Hash {
        let mut hasher = Blake2b::default();
        hasher.update(bytes);
        hasher.finish()
    }

    fn add(store: &Store, bytes: &[u8], hash: Hash) -> Result<Content> {
        let mut arriving = store.begin(bytes.len() as u64)?;
        arriving.append(bytes)?;
        store.finish(arriving, hash)
    }

    #[tokio::test]
    async fn content_that_does_not_match_its_hash_is_not_kept() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::start(dir.path().into());
        assert!(add(&store, b"other", hash(b"libc")).is_err());
        assert!(store.get(&hash(b"libc")).is_none());
        assert_eq!(dir.path().read_dir().unwrap().count(), 0);
    }

    #[tokio::test]
    async fn a_file_stays_while_it_is_used_and_for_a_while_after() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::start(dir.path().into());
        let content = add(&store, b"libc", hash(b"libc")).unwrap();
        let path = content.path.to_path_buf();
        store.keep(&[hash(b"libc")]);
        (0..3).for_each(|_| store.sweep());
        drop(content);
        store.sweep();
        assert_eq!(std::fs::read(&path).unwrap(), b"libc");
        store.sweep();
        assert!(!path.exists());
    }

    #[tokio::test]
    async fn a_full_store_drops_only_what_no_twin_uses() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::start(dir.path().into());
        let [_used, unused] = [b"libc", b"libm"].map(|bytes| add(&store, bytes, hash(bytes)).unwrap());
        store.keep(&[hash(b"libc"), hash(b"libm")]);
        drop(unused);
        assert!(store.begin(CAPACITY - 8).is_ok() && store.get(&hash(b"libm")).is_some());
        assert!(store.begin(CAPACITY - 4).is_ok() && store.get(&hash(b"libm")).is_none());
        assert!(store.begin(CAPACITY - 3).is_err() && store.get(&hash(b"libc")).is_some());
    }
}
