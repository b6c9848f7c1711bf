//! The parties to a policy, and the hosts that they run on.

use std::net::SocketAddr;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use yaml::{Entry, Fields, Node, Place, Result, enumerate};

use crate::fields::{DOMAIN, HOST};
use crate::names::new_name;
use crate::{Audit, CREATOR, Policy, Twins};

const MOST_REPLICAS: usize = 4096;
const TIMEOUT: Duration = Duration::from_secs(10);
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(50);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug)]
pub struct Domain {
    /// At least one.
    pub hosts: Vec<Host>,
    /// How many Sprys may use each host's key at once.
    pub replicas: usize,
    /// A process that visits it visits no other.
    pub exclusive: bool,
    /// How long others wait for it.
    pub timeout: Duration,
    /// By name or number, who may use it from home, besides root and whoever started Spry.
    pub users: Vec<String>,
    pub twins: Twins,
    pub audit: Audit,
}

/// One Spry.
#[derive(Clone, Debug)]
pub struct Host {
    /// `host:port`. A Spry without one dials its peers.
    pub address: Option<String>,
    pub key: Option<[u8; 32]>,
    place: Place,
}

impl Domain {
    /// Where it is, in words.
    pub(crate) fn addresses(&self) -> String {
        let address =
            |host: &Host| host.address.as_ref().map_or("no address".into(), |at| format!("at {at}"));
        let hosts = enumerate(self.hosts.iter().map(address));
        if self.replicas > 1 { format!("{hosts}, with up to {} replicas", self.replicas) } else { hosts }
    }
}

impl Policy {
    pub(crate) fn add_domain(&mut self, entry: &Entry) -> Result<()> {
        let name = new_name(entry)?;
        if name == CREATOR {
            let cause = "`creator` has a meaning of its own in rules";
            return Err(entry.place.error(cause, "choose another name"));
        }
        let fields = DOMAIN.read(&entry.value)?;
        let domain = Domain {
            hosts: Vec::new(),
            replicas: fields.optional("replicas", replicas)?.unwrap_or(1),
            exclusive: fields.optional("exclusive", Node::boolean)?.unwrap_or(true),
            timeout: fields.optional("timeout", timeout)?.unwrap_or(TIMEOUT),
            users: fields.each("users", |node| node.text().map(str::to_owned))?,
            audit: fields.optional("audit", Audit::parse)?.unwrap_or_default(),
            twins: fields.optional("twins", Twins::parse)?.unwrap_or_default(),
        };
        self.domains.insert(name.clone(), domain);
        match (fields.get("hosts"), fields.get("address").or(fields.get("key"))) {
            (None, _) => self.add_host(&name, &fields, &entry.place),
            (Some(_), Some(single)) => {
                Err(single.error("this domain has `hosts` too", "move this into that list"))
            }
            (Some(hosts), None) if hosts.list().is_empty() => {
                Err(hosts
                    .error("`hosts` is empty", "list each host's `key`, and its `address` if it has one"))
            }
            (Some(hosts), None) => (hosts.list().iter())
                .try_for_each(|host| self.add_host(&name, &HOST.read(host)?, &host.place)),
        }
    }

    fn add_host(&mut self, name: &str, fields: &Fields, place: &Place) -> Result<()> {
        // In a template, `$NAME` stands for a key that has yet to be made.
        let given = fields.get("key").filter(|node| !node.text().is_ok_and(|text| text.starts_with('$')));
        let (address, key) = (fields.optional("address", address)?, given.map(key).transpose()?);
        for (other, domain) in &self.domains {
            let other = if other == name { "another of its hosts" } else { other };
            if let Some(node) = given.filter(|_| domain.hosts.iter().any(|host| host.key == key)) {
                let cause = format!("{name} has the same key as {other}");
                return Err(node.error(cause, "make each host its own with `spry keygen`"));
            }
            if let Some(node) = fields.get("address")
                && domain.hosts.iter().any(|host| host.address == address)
            {
                let cause = format!("{name} has the same address as {other}");
                return Err(node.error(cause, "give each its own host or port"));
            }
        }
        let domain = self.domains.get_mut(name).expect("it has just been added");
        domain.hosts.push(Host { address, key, place: place.clone() });
        Ok(())
    }

    /// Checks what daemons on separate machines need: every key, and a way for each host to meet home's.
    pub fn require_keys(&self) -> Result<()> {
        let home = &self.home;
        let home_listens = self.domains[home].hosts.iter().all(|host| host.address.is_some());
        for (name, domain) in &self.domains {
            let is_shared = self.secrets.values().any(|secret| {
                secret.readers.contains(name)
                    && secret.readers.iter().any(|reader| reader != name && reader != home)
            });
            if let Some(second) = domain.hosts.get(1).filter(|_| is_shared && name != home) {
                return Err(second.place.error(
                    format!("{name} shares a secret with another reader, which seals it for one host's key"),
                    format!("give {name} one host"),
                ));
            }
            if domain.replicas > 1 && self.needs_criu(name) {
                let cause =
                    format!("{name} has `replicas`, and a process that moves must find the same host again");
                return Err(domain.hosts[0].place.error(cause, "list its `hosts`, each with its own key"));
            }
            for host in &domain.hosts {
                if name != home
                    && host.address.is_none()
                    && domain.replicas.max(self.domains[home].replicas) > 1
                {
                    let cause =
                        format!("{name} has no address, which it needs since it or {home} has `replicas`");
                    return Err(host.place.error(cause, "add `address: HOST:PORT`"));
                }
                if host.key.is_none() {
                    let remedy = "add `key:` with what `spry pubkey` prints on its machine, or run its `spry pair` line";
                    return Err(host.place.error(format!("domain {name} has no key"), remedy));
                }
                if name != home && host.address.is_none() && !home_listens {
                    let remedy = "add `address: HOST:PORT` to the one that the other can reach";
                    let cause = format!("neither {name} nor {home} has an address");
                    return Err(host.place.error(cause, remedy));
                }
            }
        }
        Ok(())
    }
}

fn timeout(node: &Node) -> Result<Duration> {
    match node.duration()? {
        timeout if (SHORTEST_TIMEOUT..=LONGEST_TIMEOUT).contains(&timeout) => Ok(timeout),
        _ => Err(node.error("`timeout` is out of range", "give from 50ms to 1h")),
    }
}

fn replicas(node: &Node) -> Result<usize> {
    let count = node.text()?.parse().ok().filter(|count| (1..=MOST_REPLICAS).contains(count));
    count.ok_or_else(|| node.error("`replicas` is out of range", format!("give from 1 to {MOST_REPLICAS}")))
}

fn address(node: &Node) -> Result<String> {
    let text = node.text()?;
    let is_name =
        |host: &str| !host.is_empty() && host.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
    let port = match text.parse::<SocketAddr>() {
        Ok(address) => Some(address.port()),
        Err(_) => {
            text.split_once(':').filter(|(host, _)| is_name(host)).and_then(|(_, port)| port.parse().ok())
        }
    };
    let bad =
        || node.error(format!("bad address {text:?}"), "write HOST:PORT, with an IPv6 host in brackets");
    port.filter(|&port| port > 0).map(|_| text.to_owned()).ok_or_else(bad)
}

pub(crate) fn key(node: &Node) -> Result<[u8; 32]> {
    let bytes = BASE64_STANDARD.decode(node.text()?.trim()).ok();
    let remedy = "paste the 44 characters that `spry pubkey` prints";
    let bad = || node.error("bad key: it is not 32 bytes in base64", remedy);
    bytes.and_then(|bytes| bytes.try_into().ok()).ok_or_else(bad)
}
