//! Keeps the root process's list of protected files in the state directory, so that it outlasts a restart, and the
//! [`EarlierValues`] beside it. The machine's default one is in memory, so a policy that depends on the list has it kept on disk instead.
//!
//! This process does the reading and writing, since root must not write where another user can. The file is `VERSION`,
//! a hash, and the list. A damaged one is left as it is, so that only its owner's decision puts an end to the refusals.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow};
use channel::SecretKey;
use policy::{Access, View};
use spry_common::protocol::{Connection, Remembered, Store, Value};
use spry_common::{Account, Locked, hash_of};
use wire::local::Inode;
use wire::places::Places;

use crate::earlier_values::EarlierValues;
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

/// Brings along the lists that were kept under an earlier policy, unless they are on disk already.
pub fn carry_over(from: &State, to: &State) -> Result<()> {
    for name in [state::INODES, state::VALUES] {
        let [old, new] = [from, to].map(|state| state.dir().join(name));
        if old.exists() && !new.exists() {
            let copied =
                fs::read(old).map_err(anyhow::Error::from).and_then(|list| state::replace(&new, &list));
            copied.with_context(|| format!("cannot write {}; make room there", new.display()))?;
        }
    }
    Ok(())
}

pub struct InodeList {
    path: PathBuf,
    /// At home: the directory in which processes find the list, without its names, while Spry is down.
    public_dir: Option<PathBuf>,
    values: Mutex<EarlierValues>,
    /// By file.
    faults: Mutex<BTreeMap<PathBuf, String>>,
}

impl InodeList {
    /// Starts a thread that serves the socket which is returned, until that closes.
    pub fn keep(dir: &Path, public_dir: Option<&Path>, key: SecretKey) -> Result<(Arc<Self>, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        let list = Arc::new(Self {
            path: dir.join(state::INODES),
            public_dir: public_dir.map(Path::to_owned),
            values: EarlierValues { path: dir.join(state::VALUES), key }.into(),
            faults: Mutex::default(),
        });
        let served = list.clone();
        std::thread::Builder::new().spawn(move || served.serve(&Connection(ours)))?;
        Ok((list, theirs))
    }

    /// Why a list cannot be read or written, with the remedy.
    pub fn fault(&self) -> Option<String> {
        self.faults.locked().values().next().cloned()
    }

    /// Seals the values anew. A file that does not open stays as it is.
    pub fn rekey(&self, key: SecretKey) {
        let mut file = self.values.locked();
        let loaded = file.load().ok().filter(|_| file.path.exists());
        file.key = key;
        // A failure is noted.
        let _ = loaded.map(|values| self.save_values(&file, &values));
    }

    fn serve(&self, root: &Connection) {
        const REFUSED: &str = "files that are not secret are refused";
        let (path, names) = (self.path.display(), self.load());
        self.publish(names.as_deref().ok());
        let names = self.noted(&self.path, REFUSED, names.map_err(|error| anyhow!(
            "cannot read the list of secret files, {path}: {error}; restore it, or else remove it once sure that \
             no secret file has been renamed to a public name, and restart Spry"
        )));
        let file = self.values.locked();
        let values = self.noted(&file.path, REFUSED, file.load().map_err(|error| anyhow!(
            "cannot read the earlier values of secret files, {}: {error}; restore it, or else remove it once sure that \
             no public file holds such a value, and restart Spry", file.path.display()
        )));
        drop(file);
        answer(root, names.and_then(|names| Ok((names, values?))));
        while let Ok((list, _)) = root.receive() {
            answer(
                root,
                match list {
                    Store::Values(values) => self.save_values(&self.values.locked(), &values),
                    Store::Names(names) => {
                        self.publish(Some(&names));
                        self.noted(&self.path, "a restart would forget renamed secret files", self.save(&names).map_err(|error| anyhow!(
                        "cannot write the list of secret files, {path}: {error}; make room there, or mend the directory"
                    )))
                    }
                },
            );
        }
    }

    fn save_values(&self, file: &EarlierValues, values: &[Value]) -> Result<()> {
        let path = file.path.display();
        self.noted(&file.path, "a restart would let out old copies of secrets", file.save(values).map_err(|error| anyhow!(
            "cannot write the earlier values of secret files, {path}: {error}; make room there, or mend the directory"
        )))
    }

    /// With no such file, processes refuse whatever they cannot ask about. So one that is out of date is removed.
    fn publish(&self, names: Option<&[Remembered]>) {
        let Some(dir) = &self.public_dir else { return };
        let listed =
            names.map(|names| Vec::from_iter(names.iter().flat_map(|it| Inode::listed(it.number, it.born))));
        if listed.is_none_or(|listed| state::publish(dir, wire::PROTECTED_NAME, &listed).is_err()) {
            let _ = fs::remove_file(dir.join(wire::PROTECTED_NAME));
        }
    }

    /// Logs a file's fault when it begins, with its `effect`, and when it ends.
    fn noted<T>(&self, path: &Path, effect: &str, result: Result<T>) -> Result<T> {
        let mut faults = self.faults.locked();
        match &result {
            Err(fault) if faults.insert(path.into(), fault.to_string()).is_none() => {
                tracing::error!("{effect}: {fault}")
            }
            Ok(_) if faults.remove(path).is_some() => {
                tracing::info!("{} can be written again", path.display())
            }
            _ => {}
        }
        result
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
        state::replace(&self.path, &[VERSION, &hash_of(&[&list]), &list].concat())
    }
}

fn answer(root: &Connection, result: Result<impl serde::Serialize>) {
    match result {
        Ok(answer) => drop(root.send(answer, None)),
        Err(error) => root.report(&error),
    }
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
