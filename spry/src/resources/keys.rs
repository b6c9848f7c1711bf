//! Files with `format: private-key`.

use std::ops::Range;
use std::sync::Arc;

use rustix::fs::FileType;
use wire::keys;
use wire::local::call::Op;
use wire::local::{Open, PublicKey};
use zeroize::Zeroizing;

use super::file::OpenFile;
use super::grant::Grant;
use super::{Caller, Failure, Result};
use crate::root::Calls;

/// The file as it was when opened. Reads come from here, so that bytes and labels cannot drift apart.
pub struct KeyText {
    bytes: Zeroizing<Vec<u8>>,
    secret: Vec<Range<usize>>,
    /// If this is a stand-in, its keys and status.
    stand_in: Option<keys::File>,
}

impl KeyText {
    /// Reads and checks the file, and says what is public about its keys.
    pub fn load(caller: Caller, root: &Arc<Calls>, file: &OpenFile) -> Result<(Self, Vec<PublicKey>)> {
        let (view, grant) = (caller.view, &file.grant);
        let bytes = read_whole(file)?;
        let passwords = open_passwords(caller, root, grant)?.as_ref().map(read_whole).transpose()?;
        let parsed = keyfile::parse(&bytes, passwords.as_ref().map(|text| text.as_slice()))
            .map_err(|error| grant.refuse(error))?;

        let mut keys = Vec::new();
        for secret in &grant.labels {
            for key in &parsed.keys {
                let mut choosy = view.releases(secret).filter(|summary| !summary.keys.is_empty());
                if let Some(summary) = choosy.find(|summary| summary.keys.iter().all(|k| k != key.algorithm))
                {
                    return Err(grant.refuse(format!(
                        "{} is not safe to release for {} keys; use one of {}",
                        summary.name,
                        key.algorithm.to_uppercase(),
                        summary.keys.join(", ").to_uppercase(),
                    )));
                }
                keys.push(PublicKey {
                    secret: secret.clone(),
                    skeleton: key.skeleton.clone(),
                    public: key.public.iter().map(|&public| public.into()).collect(),
                    derived: key.derived.clone(),
                });
            }
        }
        if grant.raw {
            // Another rule makes every byte secret, the skeleton's too.
            return Ok((
                Self { secret: std::iter::once(0..bytes.len()).collect(), bytes, stand_in: None },
                Vec::new(),
            ));
        }
        Ok((Self { bytes, secret: parsed.secret, stand_in: None }, keys))
    }

    pub fn of_stand_in(mut file: keys::File) -> Self {
        let secret = file.tripwire.drain(..).map(|at| at as usize..at as usize + 1).collect();
        Self { bytes: std::mem::take(&mut file.content).into(), secret, stand_in: Some(file) }
    }

    /// Each read of a stand-in comes with these, since the descriptor may have been inherited.
    pub fn stand_in_keys(&self) -> Option<keys::File> {
        self.stand_in.as_ref().map(|file| keys::File { keys: file.keys.clone(), ..keys::File::default() })
    }

    pub fn stand_in_status(&self) -> Option<Vec<u8>> {
        self.stand_in.as_ref().map(|file| file.status.clone())
    }

    pub fn size(&self) -> i64 {
        self.bytes.len() as i64
    }

    /// Up to `length` bytes from `offset`, and which of those are secret.
    pub fn read(&self, offset: u64, length: usize) -> (Vec<u8>, Vec<Range<usize>>) {
        let start = self.bytes.len().min(offset as usize);
        let end = self.bytes.len().min(start + length);
        let clipped = self.secret.iter().map(|run| run.start.clamp(start, end)..run.end.clamp(start, end));
        (self.bytes[start..end].to_vec(), clipped.map(|run| run.start - start..run.end - start).collect())
    }
}

/// The file with a key's password, if its rule names one. The program reads that file for itself too.
pub fn open_passwords(caller: Caller, root: &Arc<Calls>, key: &Grant) -> Result<Option<OpenFile>> {
    let Some(path) = &key.rule.password else { return Ok(None) };
    let file = match caller.obtain(root, Op::Open(Open { path: path.clone().into(), ..Open::default() })) {
        Err(Failure::Os(_)) => {
            return Err(key.refuse(format!("its password file, {path}, cannot be opened; check `password:`")));
        }
        other => other?,
    };
    if !file.grant.raw || file.grant.labels != key.labels {
        return Err(file
            .grant
            .refuse("a key's password must be as secret as the key; give it the same `secret:`"));
    }
    Ok(Some(file))
}

fn read_whole(file: &OpenFile) -> Result<Zeroizing<Vec<u8>>> {
    let size = rustix::fs::fstat(&file.fd)?.st_size as usize;
    if file.kind != FileType::RegularFile || size > keys::LARGEST_FILE {
        return Err(file
            .grant
            .refuse("`format: private-key` needs a regular file of up to 1 MiB; check the path"));
    }
    let mut bytes = Zeroizing::new(vec![0; size]);
    let mut length = 0;
    while let count @ 1.. = rustix::io::pread(&file.fd, &mut bytes[length..], length as u64)? {
        length += count;
    }
    bytes.truncate(length);
    Ok(bytes)
}
