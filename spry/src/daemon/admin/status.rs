//! What `spry status` shows. It is what `--json` prints, and what the metrics are made from.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::daemon::reload::Reloader;
use crate::home::Notices;
use crate::peers::{self, Host, Latest};

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub domain: String,
    pub home: String,
    pub key: String,
    /// Why the latest reload failed, if it did.
    pub reload_error: Option<String>,
    /// Why files cannot be made in the state directory, if they cannot.
    pub state_error: Option<String>,
    /// Whether the policy moves any process from here or to here.
    pub needs_criu: bool,
    /// Those that started here, and have not ended.
    pub processes: u64,
    /// Processes that Spin has stopped, and calls that it has refused.
    pub stops: u64,
    pub last_stop: Option<Latest>,
    pub refusals: u64,
    pub last_refusal: Option<Latest>,
    pub peers: Vec<Peer>,
}

/// One host of another domain.
#[derive(Serialize, Deserialize)]
pub struct Peer {
    pub domain: String,
    pub key: String,
    pub address: Option<String>,
    /// At home: which of an owner's replicas it is.
    pub replica: Option<usize>,
    pub up: bool,
    /// How many links there are. An owner has one to each of home's replicas.
    pub connected: u64,
    /// Why it is not up, with the remedy.
    pub reason: Option<String>,
    /// Calls that need it fail without waiting.
    pub given_up: bool,
    pub twins: u64,
    pub calls: u64,
    pub moves: u64,
    pub plantings: u64,
    pub failures: u64,
    pub last_failure: Option<Latest>,
    /// Nothing has succeeded since then.
    pub failing: bool,
    /// Processes that have read a fallback for a file of its domain's, or need bytes that are lost.
    pub degraded: u64,
    pub degraded_reason: Option<String>,
    pub links: u64,
}

impl Status {
    pub fn of(reloader: &Reloader) -> Self {
        let (domain, home) = (reloader.role.domain(), reloader.role.home());
        let (rules, none) = (domain.rules.get(), Notices::default());
        let notices = home.map_or(&none, |home| &home.notices);
        let peer = |host: &Arc<Host>| {
            let (link, counters) = (host.link(), &host.counters);
            let mut degraded = notices.degraded(&host.name);
            Peer {
                domain: host.name.clone(),
                key: host.key.to_string(),
                address: peers::address(&rules.policy, &host.name, host.key.0).cloned(),
                replica: host.replica,
                up: link.is_ok(),
                connected: host.links().len() as u64,
                reason: link.as_ref().err().map(ToString::to_string),
                given_up: host.is_given_up(),
                twins: link.map_or(0, |link| link.twins.get()),
                calls: counters.calls.get(),
                moves: 2 * counters.visits.get(),
                plantings: counters.plantings.get(),
                failures: counters.failures.counter.count(),
                last_failure: counters.failures.counter.latest(),
                failing: counters.failures.is_failing(),
                degraded: degraded.len() as u64,
                degraded_reason: degraded.pop(),
                links: counters.links.get(),
            }
        };
        Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            domain: domain.name.clone(),
            home: domain.home.clone(),
            key: domain.key().public().to_string(),
            reload_error: reloader.error(),
            state_error: reloader.role.state_error(),
            needs_criu: rules.policy.needs_criu(&domain.name),
            processes: home.map_or(0, |home| home.living.receiver_count() as u64),
            stops: notices.stops.count(),
            last_stop: notices.stops.latest(),
            refusals: notices.refusals.count(),
            last_refusal: notices.refusals.latest(),
            peers: domain.peers().values().flatten().map(peer).collect(),
        }
    }

    /// Whether programs can start: home has a link to each domain. An owner is ready once it listens.
    pub fn is_ready(&self) -> bool {
        let is_reached = |peer: &Peer| self.peers.iter().any(|host| host.domain == peer.domain && host.up);
        self.domain != self.home || self.peers.iter().all(is_reached)
    }

    /// Stops and refusals, if there have been any.
    pub fn incidents(&self) -> impl Iterator<Item = (&str, u64, &Latest)> {
        let both = [("stops", self.stops, &self.last_stop), ("refusals", self.refusals, &self.last_refusal)];
        both.into_iter().filter_map(|(what, count, latest)| Some((what, count, latest.as_ref()?)))
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { version, domain, home, key, reload_error, processes, peers, .. } = self;
        let role = if domain == home { "home".to_owned() } else { format!("visited from {home}") };
        writeln!(f, "domain:    {domain} ({role})\nkey:       {key}\nversion:   {version}")?;
        if domain == home {
            writeln!(f, "processes: {processes}")?;
        }
        if let Some(error) = reload_error {
            writeln!(f, "policy:    the old one, since the reload failed: {error}")?;
        }
        if let Some(error) = &self.state_error {
            writeln!(f, "state:     {error}")?;
        }
        for (what, count, latest) in self.incidents() {
            writeln!(f, "{:<10} {count}, the latest {latest}", format!("{what}:"))?;
        }
        peers.iter().try_for_each(|peer| write!(f, "\n{peer}"))
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { key, calls, twins, moves, plantings, failures, .. } = self;
        writeln!(f, "peer:      {}\n  key:     {key}\n  link:    {}", self.name(), self.condition())?;
        writeln!(f, "  calls:   {calls}")?;
        writeln!(f, "  twins:   {twins} now, {plantings} planted")?;
        writeln!(f, "  moves:   {moves}, and {failures} failed")?;
        if let Some(latest) = &self.last_failure {
            writeln!(f, "  {} {latest}", if self.failing { "failing:" } else { "failed: " })?;
        }
        self.degradation().map_or(Ok(()), |degradation| writeln!(f, "  degraded: {degradation}"))
    }
}

impl Peer {
    pub fn name(&self) -> String {
        let place = self.address.as_ref().map(|address| format!(" at {address}"));
        let replica = self.replica.map(|number| format!(", replica {number}"));
        [self.domain.clone(), place.unwrap_or_default(), replica.unwrap_or_default()].concat()
    }

    pub fn degradation(&self) -> Option<String> {
        let noun = if self.degraded == 1 { "process" } else { "processes" };
        Some(format!("{} {noun}: {}", self.degraded, self.degraded_reason.as_ref()?))
    }

    pub fn condition(&self) -> String {
        match (&self.reason, self.given_up) {
            (None, false) if self.connected > 1 => format!("up, to {} replicas", self.connected),
            (None, false) => "up".to_owned(),
            (None, true) => "up, but given up on: its visits keep timing out; ask its owner why".to_owned(),
            (Some(reason), false) => format!("down: {reason}"),
            (Some(reason), true) => format!("down, and given up on: {reason}"),
        }
    }
}
