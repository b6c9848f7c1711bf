//! The snapshots that visitors leave behind: a file for each slot, encrypted under this domain's key.
//!
//! Home never has a slot written while it needs what is there, and refers to a snapshot only once it is told
//! that all of it has been written. So a crash at any moment leaves every snapshot that is in use whole. Each
//! is bound to its home and its receipt, so a torn, stale or misplaced file is refused like a missing one.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use channel::{PublicKey, SecretKey, rest};
use hex::FromHex;
use spry_common::Locked;
use wire::local::Receipt;

use crate::state::{self, files};

/// The first line of each file. The receipt's serial comes next.
const HEADING: &[u8] = b"spry vault 1\n";

const MOST_OPEN: usize = 128;

/// How long a host's snapshots stay once the policy has lost its key, which may be a typing mistake.
const GRACE: Duration = Duration::from_secs(24 * 60 * 60);
/// An empty file among such a host's snapshots. Its time says since when.
const DEPARTED: &str = "departed";

/// The part of the vault that belongs to one of home's hosts.
pub struct Vault {
    dir: PathBuf,
    key: rest::Key,
    /// By slot, files that were written lately.
    open: Mutex<BTreeMap<u64, File>>,
}

impl Vault {
    pub fn open(root: &Path, own: &SecretKey, home: PublicKey) -> Result<Self> {
        let dir = root.join(hex::encode(home.0));
        state::ensure_private(&dir)?;
        Ok(Self { dir, key: rest::Key::derive(own, &[HEADING, &home.0].concat()), open: Mutex::default() })
    }

    /// The keys of the hosts that have snapshots here.
    pub fn homes(root: &Path) -> impl Iterator<Item = PublicKey> {
        files(root).filter_map(|dir| FromHex::from_hex(dir.file_name()?.to_str()?).ok()).map(PublicKey)
    }

    /// Removes the snapshots of hosts that the policy has been without for `GRACE`.
    pub fn prune(root: &Path, homes: impl Iterator<Item = PublicKey>) {
        let known: BTreeSet<_> = homes.map(|home| root.join(hex::encode(home.0))).collect();
        for dir in files(root) {
            let mark = dir.join(DEPARTED);
            let _ = match mark.metadata().and_then(|mark| mark.modified()) {
                _ if known.contains(&dir) => fs::remove_file(mark),
                Ok(since) if since.elapsed().is_ok_and(|absence| absence >= GRACE) => fs::remove_dir_all(dir),
                Ok(_) => Ok(()),
                Err(_) => File::create(mark).map(drop),
            };
        }
    }

    pub fn empty(root: &Path) {
        files(root).for_each(|dir| files(&dir).for_each(|file| _ = fs::remove_file(file)));
    }

    pub fn save(&self, receipt: Receipt, snapshot: &[u8]) -> Result<()> {
        let bytes =
            [HEADING, &receipt.serial.to_le_bytes(), &self.key.lock(&context(receipt), snapshot)].concat();
        let written = self.write(receipt.slot, &bytes).inspect_err(|_| self.discard(receipt.slot));
        written.map_err(|error| anyhow!("{error}, in {}", self.dir.display()))
    }

    /// Writing over the old contents spares the file system a new allocation at each move.
    fn write(&self, slot: u64, bytes: &[u8]) -> io::Result<()> {
        let kept = self.open.locked().remove(&slot).and_then(|file| Some((file.metadata().ok()?, file)));
        let (length, file) = match kept {
            Some((status, file)) if status.nlink() > 0 => (Some(status.len()), file),
            _ => {
                state::make_private(&self.dir)?;
                let path = self.path(slot);
                (None, File::options().write(true).create(true).truncate(false).mode(0o600).open(path)?)
            }
        };
        file.write_all_at(bytes, 0)?;
        if length != Some(bytes.len() as u64) {
            file.set_len(bytes.len() as u64)?;
        }
        let mut open = self.open.locked();
        if open.len() == MOST_OPEN {
            open.pop_first();
        }
        open.insert(slot, file);
        Ok(())
    }

    /// The error says what became of the snapshot.
    pub fn load(&self, receipt: Receipt) -> Result<Vec<u8>> {
        let path = self.path(receipt.slot);
        let (found, snapshot) = self.read(receipt.slot).ok_or_else(|| match path.exists() {
            true => anyhow!("its vault is damaged: {} does not open with its key", path.display()),
            false => {
                anyhow!("its vault lacks the snapshot: the state directory was lost, or a reload emptied it")
            }
        })?;
        ensure!(found == receipt, "its vault is out of date: {} is from another time", path.display());
        Ok(snapshot)
    }

    /// Replaces each snapshot for which `change` has another, under the same receipt.
    pub fn revise(&self, change: impl Fn(&[u8]) -> Option<Vec<u8>>) {
        let slots =
            files(&self.dir).filter_map(|file| u64::from_str_radix(file.file_name()?.to_str()?, 16).ok());
        for (receipt, snapshot) in slots.filter_map(|slot| self.read(slot)) {
            // If this fails, the old one is gone all the same.
            let _ = change(&snapshot).map(|changed| self.save(receipt, &changed));
        }
    }

    fn read(&self, slot: u64) -> Option<(Receipt, Vec<u8>)> {
        let bytes = fs::read(self.path(slot)).ok()?;
        let (&serial, locked) = bytes.strip_prefix(HEADING)?.split_first_chunk()?;
        let receipt = Receipt { slot, serial: u64::from_le_bytes(serial) };
        Some((receipt, self.key.unlock(&context(receipt), locked)?))
    }

    pub fn discard(&self, slot: u64) {
        self.open.locked().remove(&slot);
        let _ = fs::remove_file(self.path(slot));
    }

    pub fn keep_only(&self, slots: &[u64]) {
        self.open.locked().clear();
        let kept: BTreeSet<_> = slots.iter().map(|&slot| self.path(slot)).collect();
        files(&self.dir).filter(|file| !kept.contains(file)).for_each(|file| _ = fs::remove_file(file));
    }

    fn path(&self, slot: u64) -> PathBuf {
        self.dir.join(format!("{slot:016x}"))
    }
}

fn context(Receipt { slot, serial }: Receipt) -> Vec<u8> {
    [slot.to_le_bytes(), serial.to_le_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    const RECEIPT: Receipt = Receipt { slot: 7, serial: 9 };
    const SNAPSHOT: &[u8] = b"the labelled bytes that stay behind";

    fn vault(root: &Path, home: u8) -> Vault {
        let own = "AQIDBAUGBwgJCgsMDQ4PEBESExQVFhcYGRobHB0eHyA=".parse().unwrap();
        Vault::open(root, &own, PublicKey([home; 32])).unwrap()
    }

    #[test]
    fn a_file_of_version_1_opens() {
        let root = tempfile::tempdir().unwrap();
        let vault = vault(root.path(), 1);
        fs::write(vault.path(RECEIPT.slot), include_bytes!("../../tests/samples/vault-1")).unwrap();
        assert_eq!(vault.load(RECEIPT).unwrap(), SNAPSHOT);
    }

    #[test]
    fn a_file_that_another_has_changed_or_removed_is_written_whole() {
        let root = tempfile::tempdir().unwrap();
        let (ours, again) = (vault(root.path(), 1), vault(root.path(), 1));
        let meddlers: [&dyn Fn(); 2] =
            [&|| again.revise(|_| Some(vec![1; 500])), &|| again.discard(RECEIPT.slot)];
        for meddle in meddlers {
            ours.save(RECEIPT, SNAPSHOT).unwrap();
            meddle();
            ours.save(RECEIPT, SNAPSHOT).unwrap();
            assert_eq!(ours.load(RECEIPT).unwrap(), SNAPSHOT);
        }
    }

    #[test]
    fn a_host_that_the_policy_lacks_keeps_its_snapshots_for_a_day() {
        let root = tempfile::tempdir().unwrap();
        let (ours, home) = (vault(root.path(), 1), PublicKey([1; 32]));
        let age = || {
            let mark = File::open(ours.dir.join(DEPARTED)).unwrap();
            mark.set_modified(std::time::SystemTime::now() - GRACE).unwrap();
        };
        ours.save(RECEIPT, SNAPSHOT).unwrap();
        Vault::prune(root.path(), [].into_iter());
        age();
        // Its return starts the count afresh.
        Vault::prune(root.path(), [home].into_iter());
        (0..2).for_each(|_| Vault::prune(root.path(), [].into_iter()));
        assert_eq!(ours.load(RECEIPT).unwrap(), SNAPSHOT);
        assert!(Vault::homes(root.path()).eq([home]));
        age();
        Vault::prune(root.path(), [].into_iter());
        assert_eq!(Vault::homes(root.path()).count(), 0);
    }

    #[test]
    fn a_file_that_is_torn_altered_stale_or_another_homes_is_refused() {
        let root = tempfile::tempdir().unwrap();
        let (ours, theirs) = (vault(root.path(), 1), vault(root.path(), 2));
        ours.save(RECEIPT, &[1; 500]).unwrap();
        ours.save(RECEIPT, SNAPSHOT).unwrap();
        assert_eq!(ours.load(RECEIPT).unwrap(), SNAPSHOT);
        let why = |vault: &Vault, receipt| vault.load(receipt).unwrap_err().to_string();
        assert!(why(&ours, Receipt { serial: 10, ..RECEIPT }).contains("out of date"));
        assert!(why(&theirs, RECEIPT).contains("lacks the snapshot"));
        let whole = fs::read(ours.path(RECEIPT.slot)).unwrap();
        fs::write(theirs.path(RECEIPT.slot), &whole).unwrap();
        assert!(why(&theirs, RECEIPT).contains("damaged"));
        for index in 0..whole.len() {
            let mut altered = whole.clone();
            altered[index] ^= 1;
            for damaged in [&whole[..index], &altered] {
                fs::write(ours.path(RECEIPT.slot), damaged).unwrap();
                assert!(why(&ours, RECEIPT).contains("damaged"));
            }
        }
    }
}
