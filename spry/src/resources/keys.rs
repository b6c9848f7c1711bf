//! Files with `format: private-key`.

use std::ops::Range;
use std::sync::Arc;

use rustix::fs::FileType;
use wire::local::call::Op;
use wire::local::{Open, PublicKey};
use zeroize::Zeroizing;

use super::file::OpenFile;
use super::grant::Grant;
use super::{Caller, Failure, Result};
use crate::root::Calls;

const MAX_BYTES: usize = 1 << 20;

/// The file as it was when opened. Reads come from here, so that bytes and labels cannot drift apart.
pub struct KeyText {
    bytes: Zeroizing<Vec<u8>>,
    secret: Vec<Range<usize>>,
}

impl KeyText {
    /// Reads and checks the file, and says what is public about its keys.
    pub fn load(caller: Caller, root: &Arc<Calls>, file: &OpenFile) -> Result<(Self, Vec<PublicKey>)> {
        let (view, grant) = (caller.view, &file.grant);
        let bytes = read_whole(file)?;
        let passwords =
            grant.rule.password.as_ref().map(|path| passwords(caller, root, grant, path)).transpose()?;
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
            return Ok((Self { secret: std::iter::once(0..bytes.len()).collect(), bytes }, Vec::new()));
        }
        Ok((Self { bytes, secret: parsed.secret }, keys))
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

/// Spry decrypts the key only to learn its skeleton. The program reads the password for itself.
fn passwords(caller: Caller, root: &Arc<Calls>, key: &Grant, path: &str) -> Result<Zeroizing<Vec<u8>>> {
    let file = match caller.obtain(root, Op::Open(Open { path: path.into(), ..Open::default() })) {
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
    read_whole(&file)
}

fn read_whole(file: &OpenFile) -> Result<Zeroizing<Vec<u8>>> {
    let size = rustix::fs::fstat(&file.fd)?.st_size as usize;
    if file.kind != FileType::RegularFile || size > MAX_BYTES {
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
