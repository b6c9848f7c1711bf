//! Keeps the root process's list of protected files in the state directory, so that it outlasts a restart.
//! The machine's default one is in memory, so a policy that depends on the list has it kept on disk instead.
//!
//! This process does the reading and writing, since root must not write where another user can. The file is `VERSION`,
//! a hash, and the list. A damaged one is left as it is, so that only its owner's decision puts an end to the refusals.

use std::fs::{self, File, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow};
use policy::{Access, View};
use spry_common::protocol::{Connection, Remembered};
use spry_common::{Account, Locked, hash_of};
use wire::local::Inode;
use wire::places::Places;

use crate::state::{self, State};

const VERSION: &[u8] = b"spry inodes 1\n";

/// The packaged unit's state directory, so that the list is the same however Spry is started.
const ROOTS_DIR: &str = "/var/lib/spry";

/// Whether a file that this domain hides could be read with no label after a rename, but for the list.
pub fn is_needed(view: &View) -> bool {
    let own = || view.rules.iter().filter(|rule| view.serves(rule) && rule.path().is_some());
    own().any(|rule| rule.access == Access::Deny || !rule.labels().is_empty())
        && (view.domain == view.home
            || own().any(|rule| rule.access != Access::Deny && rule.secret.is_none()))
}

/// A directory on disk for the list. `user` is whom Spry is about to become.
pub fn claim_lasting(user: Option<&Account>) -> Result<State> {
    let dir = match rustix::process::geteuid().is_root() {
        true => ROOTS_DIR.into(),
        false => Places::personal().context("there is no $HOME; give --state a directory on disk")?.state,
    };
    State::claim(&dir, user).context("the list of secret files must outlast a reboot")
}

/// Brings along the list that was kept under an earlier policy, unless there is one on disk already.
pub fn carry_over(from: &State, to: &State) -> Result<()> {
    let [old, new] = [from, to].map(|state| state.dir().join(state::INODES));
    if old.exists() && !new.exists() {
        let copied = fs::read(old).map_err(anyhow::Error::from).and_then(|list| replace(&new, &list));
        copied.with_context(|| format!("cannot write {}; make room there", new.display()))?;
    }
    Ok(())
}

pub struct InodeList {
    path: PathBuf,
    /// At home: where processes find the list, without its names, while Spry is down.
    published: Option<PathBuf>,
    fault: Mutex<Option<String>>,
}

impl InodeList {
    /// Starts a thread that serves the socket which is returned, until that closes.
    pub fn keep(dir: &Path, public_dir: Option<&Path>) -> Result<(Arc<Self>, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        let published = public_dir.map(|dir| dir.join(wire::PROTECTED_NAME));
        let list = Arc::new(Self { path: dir.join(state::INODES), published, fault: Mutex::default() });
        let served = list.clone();
        std::thread::Builder::new().spawn(move || served.serve(&Connection(ours)))?;
        Ok((list, theirs))
    }

    /// Why the list cannot be read or written, with the remedy.
    pub fn fault(&self) -> Option<String> {
        self.fault.locked().clone()
    }

    fn serve(&self, root: &Connection) {
        let (path, loaded) = (self.path.display(), self.load());
        self.publish(loaded.as_deref().ok());
        self.answer(root, "files that are not secret are refused", loaded.map_err(|error| anyhow!(
            "cannot read the list of secret files, {path}: {error}; restore it, or else remove it once sure that \
             no secret file has been renamed to a public name, and restart Spry"
        )));
        while let Ok((names, _)) = root.receive::<Vec<Remembered>>() {
            self.publish(Some(&names));
            self.answer(root, "a restart would forget renamed secret files", self.save(&names).map_err(|error| anyhow!(
                "cannot write the list of secret files, {path}: {error}; make room there, or mend the directory"
            )));
        }
    }

    /// With no such file, processes refuse whatever they cannot ask about. So one that is out of date is removed.
    fn publish(&self, names: Option<&[Remembered]>) {
        let Some(path) = &self.published else { return };
        let write = |names: &[Remembered]| {
            let next = path.with_added_extension("new");
            fs::write(&next, Vec::from_iter(names.iter().flat_map(|it| Inode::listed(it.number, it.born))))?;
            fs::set_permissions(&next, Permissions::from_mode(0o644))?;
            fs::rename(next, path)
        };
        if names.is_none_or(|names| write(names).is_err()) {
            let _ = fs::remove_file(path);
        }
    }

    fn answer(&self, root: &Connection, effect: &str, result: Result<impl serde::Serialize>) {
        let fault = result.as_ref().err().map(ToString::to_string);
        match (std::mem::replace(&mut *self.fault.locked(), fault.clone()), fault) {
            (None, Some(fault)) => tracing::error!("{effect}: {fault}"),
            (Some(_), None) => tracing::info!("{} can be written again", self.path.display()),
            _ => {}
        }
        match result {
            Ok(answer) => drop(root.send(answer, None)),
            Err(error) => root.report(&error),
        }
    }

    fn load(&self) -> Result<Vec<Remembered>> {
        let bytes = match fs::read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            read => read?,
        };
        decode(&bytes).context("it is damaged, or from a later release")
    }

    fn save(&self, names: &[Remembered]) -> Result<()> {
        let list = postcard::to_stdvec(names)?;
        replace(&self.path, &[VERSION, &hash_of(&[&list]), &list].concat())
    }
}

fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let next = path.with_added_extension("new");
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&next)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    fs::rename(next, path)?;
    Ok(File::open(path.parent().context("it is in no directory")?)?.sync_all()?)
}

fn decode(bytes: &[u8]) -> Option<Vec<Remembered>> {
    let (hash, list) = bytes.strip_prefix(VERSION)?.split_first_chunk()?;
    postcard::from_bytes(list).ok().filter(|_| *hash == hash_of(&[list]))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &[u8] = include_bytes!("../tests/samples/inodes-1");

    #[test]
    fn the_first_version_is_read_and_no_damage_to_it_is() {
        let [Remembered { number: 7, born: 8, seen: 9, name }] = &decode(SAMPLE).unwrap()[..] else {
            panic!()
        };
        assert_eq!(name, b"/srv/token");
        for at in 0..SAMPLE.len() {
            let mut damaged = SAMPLE.to_vec();
            damaged[at] ^= 1;
            assert!(decode(&damaged).is_none() && decode(&SAMPLE[..at]).is_none());
        }
    }
}
