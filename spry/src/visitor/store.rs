//! The mapped files that home has sent, named by content, so that each travels once.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Result, ensure};
use channel::Blake2b;
use tempfile::{NamedTempFile, TempPath};

/// BLAKE2b-256.
pub type Hash = [u8; 32];

/// A file goes when two sweeps in a row find no twin using it, and nothing asked for it in between.
const SWEEP: Duration = Duration::from_secs(3600);

/// A file whose content has been checked. It stays on disk for as long as this exists.
pub type Content = Arc<TempPath>;

pub struct Store {
    dir: PathBuf,
    entries: Mutex<HashMap<Hash, Entry>>,
}

struct Entry {
    content: Content,
    recently_used: bool,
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
        let mut entries = self.entries();
        let entry = entries.get_mut(hash)?;
        entry.recently_used = true;
        Some(entry.content.clone())
    }

    pub fn begin(&self) -> io::Result<Arriving> {
        Arriving::new(&self.dir)
    }

    /// Keeps a file that has all arrived, if it is what it was said to be.
    pub fn finish(&self, arrived: Arriving, hash: Hash) -> Result<Content> {
        ensure!(arrived.hasher.finish() == hash, "it changed while it was being sent; try again");
        let content = Arc::new(arrived.file.into_temp_path());
        Ok(self.entries().entry(hash).or_insert(Entry { content, recently_used: true }).content.clone())
    }

    fn sweep(&self) {
        self.entries().retain(|_, entry| {
            let in_use = Arc::strong_count(&entry.content) > 1;
            std::mem::replace(&mut entry.recently_used, in_use) || in_use
        });
    }

    fn entries(&self) -> MutexGuard<'_, HashMap<Hash, Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A file on its way in. Dropping it leaves nothing behind.
pub struct Arriving {
    file: NamedTempFile<File>,
    hasher: Blake2b<32>,
}

impl Arriving {
    fn new(dir: &Path) -> io::Result<Self> {
        Ok(Self { file: NamedTempFile::with_prefix_in("file-", dir)?, hasher: Blake2b::default() })
    }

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
        let mut arriving = store.begin()?;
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
        let path = content.to_path_buf();
        (0..3).for_each(|_| store.sweep());
        drop(content);
        store.sweep();
        assert_eq!(std::fs::read(&path).unwrap(), b"libc");
        store.sweep();
        assert!(!path.exists());
    }
}
