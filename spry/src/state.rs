//! The state directory: the socket and working files, which last as long as the daemon, and the vault, the
//! ledger, the lists of secret files and of their values, and the audit log, which outlast it.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::Access;
use spry_common::{Account, fd_path};
use tempfile::NamedTempFile;
use tokio::net::UnixListener;

pub const SOCKET: &str = wire::SOCKET_NAME;
pub const CONTROL: &str = "spry.control";
pub const WORK: &str = "spry.work";
pub const FILES: &str = "spry.work/files";
pub const VAULT: &str = "spry.vault";
pub const AUDIT: &str = "spry.audit";
pub const INODES: &str = "spry.inodes";
pub const VALUES: &str = "spry.values";
pub const LEDGER: &str = "spry.ledger";

/// With less room than this, a snapshot or a program's files may well not fit.
const LEAST_ROOM: u64 = 1 << 20;

pub fn default_dir() -> PathBuf {
    wire::places::Places::in_use().state
}

/// Whether a reboot empties the default directory. The packaged unit makes the machine's a link to one on disk.
pub fn default_is_in_memory() -> bool {
    let dir = default_dir();
    dir == wire::places::Places::system().state && !dir.is_symlink()
}

/// A state directory that no other Spry is using. Dropping it removes the socket and the working files.
pub struct State {
    dir: PathBuf,
    lock: File,
}

impl State {
    /// `user` is whom Spry is about to become. An empty directory is given to that user.
    pub fn claim(dir: &Path, user: Option<&Account>) -> Result<Self> {
        let unusable = || format!("cannot use {} for state; choose another with --state", dir.display());
        DirBuilder::new().recursive(true).mode(0o711).create(dir).with_context(unusable)?;
        let lock = File::open(dir).with_context(unusable)?;
        let own = rustix::process::geteuid().as_raw();
        if lock.metadata()?.uid() == own && fs::read_dir(dir)?.next().is_none() {
            // A process that has dropped its privileges must be able to come back to the socket.
            lock.set_permissions(Permissions::from_mode(0o711)).with_context(unusable)?;
            fchown(&lock, user.map(|user| user.uid), user.map(|user| user.gid)).with_context(unusable)?;
        }
        let (metadata, uid) = (lock.metadata()?, user.map_or(own, |user| user.uid));
        ensure!(
            metadata.uid() == uid && metadata.mode() & 0o002 == 0,
            "{} is not for user {uid} alone; give --state an empty directory, or one that is",
            dir.display()
        );
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("another Spry is using {}; stop it, or choose another --state", dir.display())
            }
            locked => locked.map_err(io::Error::from).with_context(unusable)?,
        }
        let state = Self { dir: dir.canonicalize()?, lock };
        state.clear();
        Ok(state)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    /// A name that works even if Spry's user may not search the directories above.
    pub fn dir(&self) -> PathBuf {
        if self.dir.exists() { self.dir.clone() } else { fd_path(&self.lock) }
    }

    pub fn listen(&self, name: &str) -> Result<UnixListener> {
        listen(&self.dir(), name).with_context(|| format!("cannot listen at {}", self.path(name).display()))
    }

    /// Any may be absent. Whatever cannot be removed is reported when it is next in the way.
    fn clear(&self) {
        let _ = [SOCKET, CONTROL].map(|name| fs::remove_file(self.dir().join(name)));
        let _ = fs::remove_dir_all(self.dir().join(WORK));
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.clear();
    }
}

pub fn make_private(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)
}

/// Like `make_private`, with the directory named in the error.
pub fn ensure_private(dir: &Path) -> Result<()> {
    make_private(dir).with_context(|| format!("cannot make {}", dir.display()))
}

/// Replaces a private file, so that a loss of power leaves the old or the new.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let next = path.with_added_extension("new");
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&next)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    fs::rename(next, path)?;
    Ok(File::open(path.parent().context("it is in no directory")?)?.sync_all()?)
}

/// Replaces a file in the state directory that any user may read at any moment.
pub fn publish(dir: &Path, name: &str, bytes: &[u8]) -> io::Result<()> {
    let mut draft = NamedTempFile::new_in(dir.join(WORK))?;
    draft.as_file().set_permissions(Permissions::from_mode(0o644))?;
    draft.write_all(bytes)?;
    draft.persist(dir.join(name)).map(drop).map_err(|failure| failure.error)
}

/// What is in a directory, if it can be listed.
pub fn files(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|file| file.path())
}

/// Why files cannot be made in a directory, with the remedy.
pub fn fault(dir: &Path) -> Option<String> {
    let name = dir.display();
    match rustix::fs::access(dir, Access::WRITE_OK).and_then(|()| rustix::fs::statvfs(dir)) {
        Err(error) => Some(format!("cannot write to {name}: {error}; mend that, and restart Spry")),
        // A file system that has no limit gives a total of zero.
        Ok(room) if room.f_blocks > 0 && room.f_bavail.saturating_mul(room.f_frsize) < LEAST_ROOM => {
            Some(format!("{name} has less than {} MiB free; make room there", LEAST_ROOM >> 20))
        }
        Ok(room) if room.f_files > 0 && room.f_favail == 0 => {
            Some(format!("{name} has no inode free; make room there"))
        }
        Ok(_) => None,
    }
}

/// Listens for any user in `dir`, whose path may be longer than a socket address holds.
pub fn listen(dir: &Path, name: &str) -> io::Result<UnixListener> {
    let dir = File::open(dir)?;
    let path = fd_path(&dir).join(name);
    let listener = UnixListener::bind(&path)?;
    fs::set_permissions(&path, Permissions::from_mode(0o666))?;
    Ok(listener)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_state_directory_serves_one_spry_at_a_time_and_keeps_only_what_lasts() {
        let dir = tempfile::tempdir().unwrap();
        let complaint = || State::claim(dir.path(), None).err().unwrap().to_string();
        let state = State::claim(dir.path(), None).unwrap();
        [WORK, VAULT].iter().for_each(|name| make_private(&state.path(name)).unwrap());
        assert!(complaint().contains("another Spry"));
        drop(state);
        assert!(files(dir.path()).eq([dir.path().join(VAULT)]));
        fs::set_permissions(&dir, Permissions::from_mode(0o777)).unwrap();
        assert!(complaint().contains("alone"));
    }
}
