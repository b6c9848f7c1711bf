//! What a restarted Spry needs in order to pick up its running processes.
//!
//! Each process has a *lease*, a FIFO that only it keeps open for writing. So any Spry can see when the process
//! ends, and the descriptor is the process's proof of who it is when it comes back. Beside the lease is its
//! `wire::local::Record`, unless that is empty. Their names start with the uid of the process's launcher.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use prost::Message;
use rustix::fs::{CWD, Mode, OFlags};
use spry_common::{Locked, fd_path};
use tokio::io::Interest;
use tokio::sync::mpsc::{Receiver, Sender, channel};
use wire::local::{Record, Welcome};

use super::slots::serial;
use crate::connection::{Connection, watch};
use crate::state;
use crate::untrusted::{self, Untrusted};

const VERSION: u32 = 1;
const LEASE: &str = "lease";
const RECORD: &str = "record";
const DRAFT: &str = "draft";

/// A lease's device and inode.
type Identity = (u64, u64);

/// A process that has come back with a lease.
pub enum Return {
    /// The process that the lease was made for, which has been welcomed.
    Holder(Connection),
    /// It shares the lease with others, and is to be welcomed as a new process.
    Forked(Connection, Welcome),
}

pub enum Leaseholder {
    /// Where to send its new connection.
    Known(Sender<Return>),
    /// Its entry has gone from the state directory, perhaps with all the rest.
    Lost { launcher: u32 },
}

pub struct Ledger {
    dir: PathBuf,
    /// Where to send each process when it comes back.
    returning: Mutex<HashMap<Identity, Sender<Return>>>,
}

/// One process's files in the ledger. They outlast Spry unless this is closed.
pub struct Entry {
    ledger: Arc<Ledger>,
    pub launcher: u32,
    path: PathBuf,
    identity: Identity,
    returned: Receiver<Return>,
}

impl Ledger {
    pub fn open(dir: PathBuf) -> Result<Arc<Self>> {
        state::ensure_private(&dir)?;
        Ok(Arc::new(Self { dir, returning: Mutex::default() }))
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The entries that an earlier Spry left. Their processes may have ended since.
    pub fn survivors(self: &Arc<Self>) -> Result<Vec<(Entry, Record)>> {
        let mut survivors = Vec::new();
        for file in fs::read_dir(&self.dir)? {
            let path = file?.path();
            if path.extension().is_some_and(|ending| ending == LEASE) {
                let record = read(path.with_extension(RECORD));
                let record =
                    record.with_context(|| format!("cannot pick up the process of {}", path.display()))?;
                match self.entry(path) {
                    Ok(entry) => survivors.push((entry, record)),
                    Err(error) => tracing::error!("the ledger is damaged: {error}; remove that file"),
                }
            }
        }
        Ok(survivors)
    }

    /// An entry for a new process, and its lease.
    pub fn enter(self: &Arc<Self>, launcher: u32) -> io::Result<(Entry, OwnedFd)> {
        let path = self.dir.join(format!("{launcher}-{:x}.{LEASE}", serial()));
        state::make_private(&self.dir)?;
        rustix::fs::mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR)?;
        let opened = rustix::fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
        let lease = opened.inspect_err(|_| _ = fs::remove_file(&path))?;
        Ok((self.entry(path)?, lease))
    }

    fn entry(self: &Arc<Self>, path: PathBuf) -> io::Result<Entry> {
        let (identity, (returning, returned)) = (identity(&path.metadata()?), channel(1));
        let launcher = launcher_of(&path)
            .ok_or_else(|| io::Error::other(format!("{} is not a lease", path.display())))?;
        self.returning.locked().insert(identity, returning);
        Ok(Entry { ledger: self.clone(), launcher, path, identity, returned })
    }

    /// Whose lease a descriptor is, if anyone's.
    pub async fn holder(&self, lease: Untrusted) -> Option<Leaseholder> {
        let examine = |lease: OwnedFd| {
            // Anyone who can see a file can open it as a mere path.
            rustix::fs::fcntl_getfl(&lease).ok().filter(|flags| flags.contains(OFlags::RDWR))?;
            let path = fs::read_link(fd_path(&lease)).ok()?;
            Some((File::from(lease).metadata().ok()?, path))
        };
        let (lease, path) = lease.apply(examine).await?;
        if let Some(reconnect) = self.returning.locked().get(&identity(&lease)) {
            return Some(Leaseholder::Known(reconnect.clone()));
        }
        // Only Spry's user can make or open such a FIFO, so its name can be trusted, even once it is deleted.
        let is_private = lease.uid() == rustix::process::geteuid().as_raw() && lease.mode() & 0o077 == 0;
        let is_in_ledger = path.parent()?.ends_with(state::LEDGER);
        let launcher =
            launcher_of(&path).filter(|_| lease.file_type().is_fifo() && is_private && is_in_ledger);
        launcher.map(|launcher| Leaseholder::Lost { launcher })
    }
}

impl Entry {
    /// Replaces the record, whole. If that fails, the process goes on, and loses its snapshots in a restart.
    pub fn write(&self, record: Record) {
        let draft = self.path.with_extension(DRAFT);
        let written = fs::write(&draft, Record { version: VERSION, ..record }.encode_to_vec());
        if let Err(error) = written.and_then(|()| fs::rename(&draft, self.path.with_extension(RECORD))) {
            let _ = fs::remove_file(&draft);
            let path = draft.display();
            tracing::warn!("cannot write to the ledger, {path}: {error}; make room before Spry restarts");
        }
    }

    /// For a process that has no connection: its next one, or `None` once it has ended.
    pub async fn await_return(&mut self) -> Option<Return> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        loop {
            // Despite `NONBLOCK`, a process that is splicing into its lease holds up whoever opens, reads or closes it.
            let (path, launcher) = (self.path.clone(), self.launcher);
            let look = move || {
                let lease = rustix::fs::open(path, flags, Mode::empty())?;
                // A FIFO that has lost its writer before it was opened never shows as ready.
                let is_held = rustix::io::read(&lease, &mut [0; 4096]) != Ok(0);
                io::Result::Ok(is_held.then(|| Untrusted::new(launcher, lease)))
            };
            let watched =
                |lease: Option<Untrusted>| lease.map(|lease| watch(lease, Interest::READABLE)).transpose();
            match untrusted::run(launcher, look).await.and_then(watched) {
                Ok(None) => return None,
                Ok(Some(lease)) => tokio::select! {
                    returned = self.returned.recv() => return returned,
                    _ = lease.readable() => {}
                },
                Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
                // That Spry is out of descriptors says nothing of the process.
                Err(_) => tokio::time::sleep(std::time::Duration::from_secs(1)).await,
            }
        }
    }

    pub fn close(self) {
        self.ledger.returning.locked().remove(&self.identity);
        [DRAFT, RECORD, LEASE]
            .iter()
            .for_each(|ending| _ = fs::remove_file(self.path.with_extension(ending)));
    }
}

fn launcher_of(lease: &Path) -> Option<u32> {
    lease.file_name()?.to_str()?.split('-').next()?.parse().ok()
}

fn identity(lease: &fs::Metadata) -> Identity {
    (lease.dev(), lease.ino())
}

fn read(path: PathBuf) -> Result<Record> {
    let bytes = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Record::default()),
        bytes => bytes,
    };
    let Some(record) = bytes.ok().and_then(|bytes| Record::decode(&*bytes).ok()).filter(|it| it.version > 0)
    else {
        tracing::error!(
            "the ledger is damaged: {} cannot be read; if its process still runs, reload or restart it",
            path.display()
        );
        return Ok(Record::default());
    };
    ensure!(
        record.version <= VERSION,
        "its record has version {}; install that release again",
        record.version
    );
    Ok(record)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_entry_outlasts_its_ledger_until_its_lease_is_closed() {
        let state = tempfile::tempdir().unwrap();
        let open = || Ledger::open(state.path().join(state::LEDGER)).unwrap();
        let (entry, lease) = open().enter(1001).unwrap();
        let degraded = [("shop".to_owned(), "why".to_owned())].into();
        entry.write(Record { degraded, ..Record::default() });

        let ledger = open();
        let (mut entry, record) = ledger.survivors().unwrap().pop().unwrap();
        assert_eq!((entry.launcher, &*record.degraded["shop"]), (1001, "why"));
        let holder = |fd: OwnedFd| ledger.holder(Untrusted::new(1001, fd));
        assert!(matches!(holder(lease.try_clone().unwrap()).await, Some(Leaseholder::Known(_))));
        let mere_path = rustix::fs::open(&entry.path, OFlags::PATH, Mode::empty()).unwrap();
        assert!(holder(mere_path).await.is_none());

        drop(lease);
        assert!(entry.await_return().await.is_none());
        entry.close();
        assert!(open().survivors().unwrap().is_empty());
    }
}
