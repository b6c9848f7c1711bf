//! This host's private key, and its place in the policy.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use channel::{PublicKey, SecretKey};
use policy::Policy;
use spry_common::Origin;

pub fn read_key(source: impl Read) -> Result<SecretKey> {
    let mut line = Vec::new();
    source.take(1024).read_to_end(&mut line)?;
    Ok(String::from_utf8_lossy(&line).parse()?)
}

pub fn own_entry<'a>(origin: &Origin, policy: &'a Policy, name: &str) -> Result<&'a policy::Domain> {
    let names = || Vec::from_iter(policy.domains.keys().map(String::as_str)).join(", ");
    let entry = policy.domains.get(name);
    entry.with_context(|| format!("unknown domain {name:?}; {} has {}", origin.policy.display(), names()))
}

pub fn check_key(origin: &Origin, policy: &Policy, name: &str, key: &SecretKey) -> Result<()> {
    let entry = own_entry(origin, policy, name)?;
    let (public, path) = (key.public(), origin.key.display());
    ensure!(
        entry.hosts.iter().any(|host| host.key.map(PublicKey) == Some(public)),
        "{path} is not the key that the policy gives {name}; use that key, or put {public} in every policy"
    );
    Ok(())
}

pub fn own_key(origin: &Origin) -> Result<SecretKey> {
    read_key(origin.open_key()?).with_context(|| origin.key.display().to_string())
}

pub fn own_name(origin: &Origin, policy: &Policy) -> Result<String> {
    let (public, path) = (own_key(origin)?.public(), origin.key.display());
    let is_own = |(_, it): &(_, &policy::Domain)| it.hosts.iter().any(|host| host.key == Some(public.0));
    let name = policy.domains.iter().find(is_own).map(|(name, _)| name.clone());
    name.with_context(|| format!("no domain has the key in {path}; put {public} in every policy"))
}
