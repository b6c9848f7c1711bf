//! Which secrets a twin may be given, by the code that it was planted with.
//!
//! A secret reaches a twin in the reply to a call, in a snapshot or in a parcel. Spry reads neither of the last
//! two, so a snapshot is taken to hold every secret that its twin had been given, and a parcel every secret that
//! its sender shares with this domain.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use policy::Policy;
use spry_common::resources::Failure;
use spry_common::{Hash, hash_of};
use wire::local::Reply;

/// A twin's programs and libraries: the files that it has mapped as code, or could.
#[derive(Clone, Default)]
pub struct Code(pub BTreeMap<PathBuf, Hash>);

impl Code {
    /// One digest for all the files, whatever their names.
    pub fn digest(&self) -> Hash {
        let hashes = BTreeSet::from_iter(self.0.values().map(|hash| &hash[..]));
        hash_of(&Vec::from_iter(hashes))
    }
}

pub fn is_elf(path: &Path) -> io::Result<bool> {
    let mut start = Vec::new();
    File::open(path)?.take(4).read_to_end(&mut start)?;
    Ok(start == b"\x7fELF")
}

/// The two parts of what `Clearance::wrap` made. The first has its newline.
pub fn split(kept: &[u8]) -> (&[u8], &[u8]) {
    kept.split_at(kept.iter().position(|&byte| byte == b'\n').map_or(0, |end| end + 1))
}

#[derive(Clone)]
pub struct Clearance {
    pub code: Code,
    given: BTreeSet<String>,
}

impl Clearance {
    pub fn new(code: Code) -> Self {
        Self { code, given: BTreeSet::new() }
    }

    /// Whether the twin has been given a secret that only listed code may have.
    pub fn is_bound(&self, policy: &Policy) -> bool {
        self.given.iter().any(|name| policy.secrets.get(name).is_some_and(|secret| secret.code.is_some()))
    }

    /// The reply itself, or a refusal in its place.
    pub fn reply(&mut self, policy: &Policy, reply: Reply) -> Reply {
        let secrets = reply.secrets.iter().chain(reply.labelled.iter().flat_map(|run| &run.secrets));
        self.give(policy, secrets.map(String::as_str))
            .map_or_else(|why| Failure::from(why).into(), |()| reply)
    }

    pub fn allow_parcel(&mut self, policy: &Policy, sender: &str, recipient: &str) -> Result<()> {
        let shared = (policy.secrets.iter())
            .filter(|(_, secret)| secret.readers.contains(sender) && secret.readers.contains(recipient));
        self.give(policy, shared.map(|(name, _)| &**name))
    }

    /// What the vault keeps: a line with the names of the secrets, and the snapshot.
    pub fn wrap(&self, snapshot: &[u8]) -> Vec<u8> {
        [Vec::from_iter(self.given.iter().map(String::as_str)).join(" ").as_bytes(), b"\n", snapshot].concat()
    }

    pub fn unwrap(&mut self, policy: &Policy, kept: &[u8]) -> Result<Vec<u8>> {
        let (names, snapshot) = split(kept);
        self.give(policy, str::from_utf8(names)?.split_whitespace())?;
        Ok(snapshot.to_vec())
    }

    fn give<'a>(&mut self, policy: &Policy, secrets: impl Iterator<Item = &'a str> + Clone) -> Result<()> {
        for name in secrets.clone() {
            if policy.secrets.get(name).is_some_and(|secret| secret.is_by_calls()) {
                bail!("secret {name} is used by calls now, so no twin is given it; start the program again");
            }
            let Some(listed) = policy.secrets.get(name).and_then(|secret| secret.code.as_ref()) else {
                continue;
            };
            if let Some((path, hash)) =
                self.code.0.iter().find(|(_, hash)| !listed.contains(&hex::encode(hash)))
            {
                bail!(
                    "{} may not read secret {name}; if its owner trusts that file, it can add {} to the secret's `code`",
                    path.display().to_string().escape_debug(),
                    hex::encode(hash)
                );
            }
        }
        self.given.extend(secrets.map(str::to_owned));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unlisted_code_is_refused_only_what_may_hold_the_listed_secret() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let secrets = format!(
            "{{ pin: {{ owner: bank, visits: process, readers: shop, code: '{}' }}, log: {{ owner: post, visits: process, readers: shop }} }}",
            hex::encode([1; 32])
        );
        let domains = "{ cdn: {}, shop: {}, bank: {}, post: {} }";
        std::fs::write(&file, format!("{{ version: 1, home: cdn, domains: {domains}, secrets: {secrets} }}"))
            .unwrap();
        let policy = Policy::load(file.path()).unwrap();
        let twin = |byte| Clearance::new(Code([("/lib/a.so".into(), [byte; 32])].into()));

        let (mut listed, mut unlisted) = (twin(1), twin(2));
        unlisted.allow_parcel(&policy, "post", "shop").unwrap();
        assert_eq!(twin(2).unwrap(&policy, &unlisted.wrap(b"a\nb")).unwrap(), b"a\nb");
        let refusal = unlisted.allow_parcel(&policy, "bank", "shop").unwrap_err().to_string();
        assert!(refusal.starts_with("/lib/a.so may not read secret pin"), "{refusal}");

        // What a twin was given passes to the next through the vault.
        listed.allow_parcel(&policy, "bank", "shop").unwrap();
        let mut next = twin(1);
        next.unwrap(&policy, &listed.wrap(b"")).unwrap();
        assert!(unlisted.unwrap(&policy, &next.wrap(b"")).is_err());
    }
}
