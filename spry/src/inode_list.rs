//! Keeps the root process's list of protected files in the state directory, so that it outlasts a restart.
//!
//! This process does the reading and writing, since root must not write where another user can. The file is `VERSION`,
//! a hash, and the list. A damaged one is left as it is, so that only its owner's decision puts an end to the refusals.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow};
use spry_common::protocol::{Connection, Remembered};
use spry_common::{Locked, hash_of};

use crate::state;

const VERSION: &[u8] = b"spry inodes 1\n";

pub struct InodeList {
    path: PathBuf,
    fault: Mutex<Option<String>>,
}

impl InodeList {
    /// Starts a thread that serves the socket which is returned, until that closes.
    pub fn keep(dir: &Path) -> Result<(Arc<Self>, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        let list = Arc::new(Self { path: dir.join(state::INODES), fault: Mutex::default() });
        let served = list.clone();
        std::thread::Builder::new().spawn(move || served.serve(&Connection(ours)))?;
        Ok((list, theirs))
    }

    /// Why the list cannot be read or written, with the remedy.
    pub fn fault(&self) -> Option<String> {
        self.fault.locked().clone()
    }

    fn serve(&self, root: &Connection) {
        let path = self.path.display();
        self.answer(root, self.load().map_err(|error| anyhow!(
            "cannot read the list of secret files, {path}: {error}; restore it, or else remove it once sure that \
             no secret file has been renamed to a public name, and restart Spry"
        )));
        while let Ok((names, _)) = root.receive::<Vec<Remembered>>() {
            self.answer(root, self.save(&names).map_err(|error| anyhow!(
                "cannot write the list of secret files, {path}: {error}; make room there, or mend the directory"
            )));
        }
    }

    fn answer(&self, root: &Connection, result: Result<impl serde::Serialize>) {
        let fault = result.as_ref().err().map(ToString::to_string);
        match (std::mem::replace(&mut *self.fault.locked(), fault.clone()), fault) {
            (None, Some(fault)) => tracing::error!("files that are not secret are refused: {fault}"),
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
        let (list, next) = (postcard::to_stdvec(names)?, self.path.with_added_extension("new"));
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&next)?;
        file.write_all(&[VERSION, &hash_of(&[&list]), &list].concat())?;
        file.sync_all()?;
        fs::rename(next, &self.path)?;
        Ok(File::open(self.path.parent().context("it is in no directory")?)?.sync_all()?)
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
