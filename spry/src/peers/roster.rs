//! Which hosts the policy links this one to, and which end of each link dials.

use std::collections::BTreeMap;
use std::sync::Arc;

use channel::{PublicKey, SecretKey};
use policy::Policy;
use spry_common::Rules;

use super::Host;

/// The hosts of each domain that this one talks to: at home every other, and elsewhere home alone.
pub type Peers = BTreeMap<String, Vec<Arc<Host>>>;

/// A host is the same for as long as its domain, key and replica number are, and is taken from `known` if it is there.
pub fn of(policy: &Policy, own: &str, known: &Peers) -> Peers {
    let hosts = |(name, domain): (&String, &policy::Domain)| {
        let host = |entry: &policy::Host, replica: Option<usize>| {
            let key = PublicKey(entry.key.expect("a policy that is served has every key"));
            let same =
                known.get(name).into_iter().flatten().find(|host| (host.key, host.replica) == (key, replica));
            same.cloned().unwrap_or_else(|| Arc::new(Host::new(name, key, replica, domain.timeout)))
        };
        let count = if own == policy.home { domain.replicas } else { 1 };
        let replicas = |entry| (0..count).map(move |number| host(entry, (count > 1).then_some(number)));
        (name.clone(), domain.hosts.iter().flat_map(replicas).collect())
    };
    let meets = |other: &String| other != own && (own == policy.home || *other == policy.home);
    policy.domains.iter().filter(|(other, _)| meets(other)).map(hosts).collect()
}

pub fn address<'a>(policy: &'a Policy, domain: &str, key: [u8; 32]) -> Option<&'a String> {
    policy.domains.get(domain)?.hosts.iter().find(|host| host.key == Some(key))?.address.as_ref()
}

/// Where to dial a host, or `None` if that host dials this one.
pub fn dial_address(Rules { policy, named, .. }: &Rules, own: &SecretKey, host: &Host) -> Option<String> {
    let dials = named.domain == named.home || address(policy, &named.domain, own.public().0).is_none();
    address(policy, &host.name, host.key.0).filter(|_| dials).cloned()
}

/// Where to listen, if any host is to dial this one.
pub fn listen_address(Rules { policy, named, .. }: &Rules, own: &SecretKey) -> Option<String> {
    let mut peers =
        policy.domains.iter().filter(|(name, _)| **name != named.home).flat_map(|(_, it)| &it.hosts);
    let is_dialled = named.domain != named.home || peers.any(|host| host.address.is_none());
    address(policy, &named.domain, own.public().0).filter(|_| is_dialled).cloned()
}
