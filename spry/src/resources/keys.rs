//! Files that have a `format`, for a process that may hold their secret.

use policy::Format;
use rustix::fs::FileType;
use spry_common::resources::{Failure, Grant, KeyText, OpenFile, Result, read_up_to};
use wire::keys;
use wire::local::call::Op;
use wire::local::{Open, PublicKey};
use zeroize::Zeroizing;

use super::relay::{Relay, Served};

/// Reads and checks the file, and says what is public about its keys.
pub fn load(relay: Relay, file: &OpenFile) -> Result<(KeyText, Vec<PublicKey>)> {
    let (view, grant) = (relay.caller.view, &file.grant);
    let bytes = read_whole(file)?;
    if let (format @ (Format::Ini | Format::Env | Format::Json | Format::Pgpass), fields) = grant.layout()? {
        return Ok((with_secret_values(grant, bytes, format, fields)?, Vec::new()));
    }
    let passwords = open_passwords(relay, grant)?.map(|served| read_whole(&served.file)).transpose()?;
    let parsed = keyfile::parse(&bytes, passwords.as_ref().map(|text| text.as_slice()))
        .map_err(|error| grant.refuse(error))?;

    let mut keys = Vec::new();
    for secret in &grant.labels {
        for key in &parsed.keys {
            let mut choosy = view.releases(secret).filter(|summary| !summary.keys.is_empty());
            if let Some(summary) = choosy.find(|summary| summary.keys.iter().all(|k| k != key.algorithm)) {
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
        let secret = std::iter::once(0..bytes.len()).collect();
        return Ok((KeyText { secret, bytes, stand_in: None }, Vec::new()));
    }
    Ok((KeyText { bytes, secret: parsed.secret, stand_in: None }, keys))
}

fn with_secret_values(
    grant: &Grant,
    bytes: Zeroizing<Vec<u8>>,
    format: Format,
    fields: &[String],
) -> Result<KeyText> {
    let found = credential::find(&bytes, format.into(), fields).map_err(|error| grant.refuse(error))?;
    let secret = if grant.raw { std::iter::once(0..bytes.len()).collect() } else { found.secret() };
    let mut public = bytes.clone();
    secret.iter().for_each(|place| public[place.clone()].fill(0));
    if keyfile::find_key(&public).is_some() {
        let why = "it has a private key outside its secret fields; list that field too, or move the key";
        return Err(grant.refuse(why));
    }
    Ok(KeyText { bytes, secret, stand_in: None })
}

/// The file with a key's password, if its rule names one. The program reads that file for itself too.
pub fn open_passwords(relay: Relay, key: &Grant) -> Result<Option<Served>> {
    let Some(path) = &key.rule.password else { return Ok(None) };
    let served = match relay.obtain(Op::Open(Open { path: path.clone().into(), ..Open::default() })) {
        Err(Failure::Os(_)) => {
            return Err(key.refuse(format!("its password file, {path}, cannot be opened; check `password:`")));
        }
        other => other?,
    };
    let file = &served.file;
    if !file.grant.raw || file.grant.labels != key.labels {
        let why = "a key's password must be as secret as the key; give it the same `secret:`";
        return Err(file.grant.refuse(why));
    }
    Ok(Some(served))
}

fn read_whole(file: &OpenFile) -> Result<Zeroizing<Vec<u8>>> {
    let size = rustix::fs::fstat(&file.fd)?.st_size as usize;
    if file.kind != FileType::RegularFile || size > keys::LARGEST_FILE {
        let why = "its `format` needs a regular file of up to 1 MiB; check the path";
        return Err(file.grant.refuse(why));
    }
    Ok(read_up_to(&file.fd, 0, size)?.into())
}
