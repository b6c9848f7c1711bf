//! Which hosts the policy has this one meet, and on what footing. A reload disturbs no link whose footing stays.

use std::collections::BTreeMap;
use std::sync::Arc;

use channel::SecretKey;
use policy::Policy;

use super::{Host, dial};
use crate::domain::Domain;
use crate::rules::Rules;

/// The hosts of each domain that this one talks to: at home every other, and elsewhere home alone.
pub type Peers = BTreeMap<String, Vec<Arc<Host>>>;

/// A host is the same for as long as its domain and key are, and is taken from `known` if it is there.
pub fn of(policy: &Policy, own: &str, known: &Peers) -> Peers {
    let hosts = |(name, domain): (&String, &policy::Domain)| {
        let host = |entry: &policy::Host| {
            let same = known.get(name).into_iter().flatten().find(|host| Some(host.key.0) == entry.key);
            same.cloned().unwrap_or_else(|| Arc::new(Host::new(name, entry, domain.timeout)))
        };
        (name.clone(), domain.hosts.iter().map(host).collect())
    };
    let meets = |other: &String| other != own && (own == policy.home || *other == policy.home);
    policy.domains.iter().filter(|(other, _)| meets(other)).map(hosts).collect()
}

pub fn address<'a>(policy: &'a Policy, domain: &str, key: [u8; 32]) -> Option<&'a String> {
    policy.domains.get(domain)?.hosts.iter().find(|host| host.key == Some(key))?.address.as_ref()
}

/// Where to dial a host, unless it is the one to dial.
pub fn number(Rules { policy, named, .. }: &Rules, own: &SecretKey, host: &Host) -> Option<String> {
    let dials = named.domain == named.home || address(policy, &named.domain, own.public().0).is_none();
    address(policy, &host.name, host.key.0).filter(|_| dials).cloned()
}

/// Where to listen, if any host is to dial this one.
pub fn door(Rules { policy, named, .. }: &Rules, own: &SecretKey) -> Option<String> {
    let mut peers =
        policy.domains.iter().filter(|(name, _)| **name != named.home).flat_map(|(_, it)| &it.hosts);
    let is_dialled = named.domain != named.home || peers.any(|host| host.address.is_none());
    address(policy, &named.domain, own.public().0).filter(|_| is_dialled).cloned()
}

/// Brings the links into line with the domain's rules, which have just replaced `old`.
pub fn change(domain: &Arc<Domain>, old: &Rules, key: SecretKey) {
    let (before, old_key, new) = (domain.peers(), domain.key(), domain.rules.get());
    domain.replace_roster(key, of(&new.policy, &domain.name, &before));
    let (after, key) = (domain.peers(), domain.key());
    let has = |peers: &Peers, host| peers.values().flatten().any(|other| Arc::ptr_eq(other, host));
    for host in before.values().flatten() {
        // All that a link takes from the policy when it is made.
        let footing = |rules: &Rules, key: &SecretKey| {
            let Policy { domains, cpu, .. } = &rules.policy;
            let ours =
                (key.public(), cpu.clone().filter(|_| domain.is_home()), domains[&domain.name].twins.most);
            let theirs = (number(rules, key, host), domains[&host.name].timeout);
            (ours, theirs, rules.policy.terms(&domain.name, &host.name))
        };
        if !has(&after, host) {
            host.retire();
        } else if footing(old, &old_key) != footing(&new, &key) {
            host.renew(new.policy.domains[&host.name].timeout);
        }
    }
    after.values().flatten().filter(|host| !has(&before, host)).for_each(|host| dial(domain, host));
}
