//! What an owner allows to be done with a secret, and whether it keeps a log of that.

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use derive_more::Display;
use serde::{Deserialize, Serialize};
use yaml::{Fields, Node, Result, enumerate};

use crate::domains::key;
use crate::{Policy, Secret};

/// Spry remembers the time of each release in a period.
const HIGHEST_COUNT: usize = 1_000_000;

/// A domain's `audit`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Audit {
    #[default]
    Off,
    On,
    /// Each entry is on the disk before its result leaves.
    Sync,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    pub peers: Option<Vec<Peer>>,
    pub rate: Option<Rate>,
    /// In bytes, for one release.
    pub max_output: Option<u64>,
    pub expires: Option<SystemTime>,
    pub revoked: bool,
    /// For `aws/sigv4`.
    pub regions: Option<Vec<String>>,
    pub services: Option<Vec<String>>,
}

/// All of a domain's hosts, or the one that has a key.
#[derive(Clone, Debug, Display, PartialEq, Eq, Serialize, Deserialize)]
pub enum Peer {
    Domain(String),
    #[display("the host with key {}", BASE64_STANDARD.encode(_0))]
    Host([u8; 32]),
}

/// No stretch of time as long as `period` has more than `count` releases.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq)]
#[display("{count} in any {}", humantime::format_duration(*period))]
pub struct Rate {
    pub count: usize,
    pub period: Duration,
}

impl Audit {
    pub(crate) fn parse(node: &Node) -> Result<Self> {
        match (node.text()?, node.boolean()) {
            ("sync", _) => Ok(Self::Sync),
            (_, Ok(true)) => Ok(Self::On),
            (_, Ok(false)) => Ok(Self::Off),
            (other, _) => Err(node.error(format!("`audit` is {other:?}"), "there are off, on and sync")),
        }
    }

    pub(crate) fn describe(self) -> Option<String> {
        let outlasts = match self {
            Self::Off => return None,
            Self::On => "a crash of Spry, but not a loss of power",
            Self::Sync => "even a loss of power",
        };
        Some(format!(
            "  logs each read and release of a secret here before it takes effect; that outlasts {outlasts}"
        ))
    }
}

impl Peer {
    /// Whether a list has a host or its domain. `None` stands for all peers.
    pub(crate) fn is_listed(list: &Option<Vec<Self>>, domain: &str, host: &[u8]) -> bool {
        let is_it = |peer: &Self| match peer {
            Self::Domain(name) => name == domain,
            Self::Host(key) => key == host,
        };
        list.as_ref().is_none_or(|peers| peers.iter().any(is_it))
    }
}

impl Limits {
    /// Why a host's processes may not have the secret at all, if they may not, in words that follow its name.
    pub fn bar(&self, domain: &str, host: &[u8], now: SystemTime) -> Option<String> {
        if self.revoked {
            return Some("has been revoked".into());
        }
        if let Some(end) = self.expires.filter(|&end| end <= now) {
            return Some(format!("expired at {}", humantime::format_rfc3339_seconds(end)));
        }
        let is_listed = Peer::is_listed(&self.peers, domain, host);
        (!is_listed).then(|| format!("does not list this host of {domain} among its `peers`"))
    }

    /// The field that does not list this region or service, if one does not.
    pub fn excludes_scope(&self, region: &[u8], service: &[u8]) -> Option<&'static str> {
        let lacks = |list: &Option<Vec<String>>, name| {
            list.as_ref().is_some_and(|it| it.iter().all(|it| it.as_bytes() != name))
        };
        lacks(&self.regions, region)
            .then_some("regions")
            .or(lacks(&self.services, service).then_some("services"))
    }

    pub(crate) fn describe(&self) -> impl Iterator<Item = String> {
        let date = humantime::format_rfc3339_seconds;
        let lines = [
            self.revoked.then(|| "revoked: no process may use it, and what twins kept of it is wiped".into()),
            self.expires.map(|end| format!("usable until {}, and then as if revoked", date(end))),
            self.peers.as_ref().map(|peers| format!("used only by processes from {}", enumerate(peers))),
            self.rate.map(|rate| format!("releases are limited to {rate}, for all peers together")),
            self.max_output.map(|most| format!("no release may have more than {most} bytes")),
            self.regions.as_ref().map(|regions| format!("signs only for the regions {}", enumerate(regions))),
            self.services
                .as_ref()
                .map(|services| format!("signs only for the services {}", enumerate(services))),
        ];
        lines.into_iter().flatten().map(|line| format!("  {line}"))
    }
}

impl Policy {
    pub(crate) fn limits(&self, fields: &Fields) -> Result<Limits> {
        let peers = |list: &Node| match list.list() {
            [] => Err(list.error("`peers` is empty", "list some, or write `revoked: true`")),
            peers => peers.iter().map(|peer| self.peer(peer)).collect(),
        };
        let names = |list: &Node| match list.list() {
            [] => Err(list.error("this list is empty", "list some, or leave it out to allow any")),
            names => names.iter().map(|name| name.text().map(str::to_owned)).collect(),
        };
        Ok(Limits {
            regions: fields.optional("regions", names)?,
            services: fields.optional("services", names)?,
            peers: fields.optional("peers", peers)?,
            rate: fields.optional("rate", rate)?,
            max_output: fields.optional("max_output", max_output)?,
            expires: fields.optional("expires", Node::date)?,
            revoked: fields.flag("revoked")?,
        })
    }

    pub(crate) fn peer(&self, node: &Node) -> Result<Peer> {
        let mut hosts = self.domains.values().flat_map(|domain| &domain.hosts);
        match key(node) {
            Ok(key) if hosts.any(|host| host.key == Some(key)) => Ok(Peer::Host(key)),
            Ok(_) => Err(node.error("no host has this key", "copy one from under `domains`")),
            Err(_) => self.domain(node).map(Peer::Domain),
        }
    }

    /// Whether a domain's Spry must be asked before each release of a secret.
    pub(crate) fn watches(&self, domain: &str, secret: &Secret) -> bool {
        let audits = self.domains.get(domain).is_some_and(|domain| domain.audit != Audit::Off);
        secret.readers.contains(domain) && (audits || secret.limits != Limits::default())
    }

    pub(crate) fn limit_warnings(&self, name: &str, secret: &Secret) -> impl Iterator<Item = String> {
        let Secret { owner, readers, limits, .. } = secret;
        let (home, now) = (&self.home, SystemTime::now());
        let bars =
            self.domains[home].hosts.iter().map(|host| limits.bar(home, &host.key.unwrap_or_default(), now));
        let barred = bars.collect::<Option<Vec<_>>>().filter(|_| !limits.revoked);
        let others = Vec::from_iter(readers.iter().filter(|&reader| reader != owner));
        let warnings = [
            barred.map(|why| format!("no process can use {name}: it {}", why[0])),
            (self.watches(owner, secret) && !others.is_empty()).then(|| {
                format!(
                    "{owner} can neither log nor limit what is done with {name} in {}",
                    enumerate(&others)
                )
            }),
        ];
        warnings.into_iter().flatten()
    }
}

fn rate(node: &Node) -> Result<Rate> {
    let read = |(count, period): (&str, &str)| {
        let (count, period) = (count.trim().parse().ok()?, period.trim());
        let one = if period.starts_with(char::is_alphabetic) { "1" } else { "" };
        Some(Rate { count, period: humantime::parse_duration(&format!("{one}{period}")).ok()? })
    };
    let is_sound = |rate: &Rate| (1..=HIGHEST_COUNT).contains(&rate.count) && !rate.period.is_zero();
    let remedy = format!("write from 1 to {HIGHEST_COUNT} in a period, such as 100/s or 5000/10m");
    node.value(&remedy, |text| text.split_once('/').and_then(read).filter(is_sound))
}

fn max_output(node: &Node) -> Result<u64> {
    node.value("write a number of bytes, such as 512", |text| text.parse().ok().filter(|&most| most > 0))
}
