//! Writes the key and the policy's files, so that a command that fails leaves them as they were.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use channel::SecretKey;
use spry_common::Account;
use tempfile::NamedTempFile;

/// The machine's Spry can read the key, so that it needs no root process to reload.
pub fn save_key(path: &Path, key: &SecretKey) -> Result<()> {
    let service = Account::look_up("spry").filter(|_| rustix::process::geteuid().is_root());
    let mode = if service.is_some() { 0o640 } else { 0o600 };
    replace(path, &format!("{}\n", *key.reveal()), mode, service.map(|it| it.gid))
}

/// Puts a whole file in place, or none. One that was there passes on its owner and mode.
fn replace(path: &Path, text: &str, mode: u32, group: Option<u32>) -> Result<()> {
    let write = || {
        let directory = std::path::absolute(path)?.with_file_name("");
        fs::create_dir_all(&directory)?;
        let (mut draft, old) = (NamedTempFile::new_in(directory)?, path.metadata().ok());
        fchown(&draft, old.as_ref().map(MetadataExt::uid), old.as_ref().map(MetadataExt::gid).or(group))?;
        draft.as_file().set_permissions(old.map_or(Permissions::from_mode(mode), |old| old.permissions()))?;
        draft.write_all(text.as_bytes())?;
        draft.as_file().sync_all()?;
        draft.persist(path).map(drop).map_err(|failure| failure.error)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Files that have been written, each with its former text. Dropping this puts them back as they were.
#[derive(Default)]
pub struct Changes(Vec<(PathBuf, Option<String>)>);

impl Changes {
    pub fn write(&mut self, path: &Path, text: &str) -> Result<()> {
        let former = path.exists().then(|| fs::read_to_string(path)).transpose();
        let former = former.with_context(|| format!("cannot read {}", path.display()))?;
        replace(path, text, 0o644, None)?;
        self.0.push((path.to_owned(), former));
        Ok(())
    }

    pub fn keep(mut self) {
        self.0.clear();
    }
}

impl Drop for Changes {
    fn drop(&mut self) {
        for (path, former) in &self.0 {
            let _ = former
                .as_ref()
                .map_or_else(|| Ok(fs::remove_file(path)?), |text| replace(path, text, 0o644, None));
        }
    }
}
