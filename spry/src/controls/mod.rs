//! The owner's say in each use of a secret: its limits, and then the audit log.
//!
//! A read passes through here on its way to the process. A release happens inside the process, which asks first
//! and keeps the output labelled unless it is told to go ahead. So by whatever route a result leaves, its entry
//! was written before. A call visit's release is made by the executor, after the same check, so there the limits
//! bind a hostile peer too.

mod journal;
mod rate;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use audit::Event;
use channel::{PublicKey, SecretKey};
use policy::{Audit, Limits};
use spry_common::resources::Failure;
use spry_common::{Current, Rules, Who};
use tokio::time::timeout;
use wire::local::{Release, Reply};

use self::journal::Journal;
use self::rate::Rates;

/// How soon an expiry is noticed if the clock is set forward. Reads and releases are judged exactly.
const CLOCK_CHECK: Duration = Duration::from_secs(60);
/// Bounds what a twin can have written in one entry.
const LONGEST_NAME: usize = 256;

pub struct Controls {
    rules: Arc<Current>,
    journal: Arc<Journal>,
    rates: Rates,
}

impl Controls {
    pub fn new(rules: Arc<Current>, log: PathBuf, key: SecretKey) -> Self {
        let journal = Journal::new(log, key);
        if audit(&rules.get()) != Audit::Off {
            journal.prepare();
        }
        Self { rules, journal, rates: Rates::default() }
    }

    /// Has the log signed by another key from now on.
    pub fn rekey(&self, key: SecretKey) {
        self.journal.key.send_replace(key);
    }

    /// The reply to a call on a resource, or a refusal in its place.
    pub async fn screen(&self, who: &Who, resource: impl FnOnce() -> String, reply: Reply) -> Reply {
        if reply.stand_in.is_some() {
            return reply;
        }
        let read = BTreeSet::from_iter(reply.labelled.iter().flat_map(|run| &run.secrets));
        let judge = async {
            let rules = self.rules.get();
            for secret in reply.secrets.iter().chain(read.iter().copied()) {
                limits(&rules, secret, &who.host)?;
            }
            if read.is_empty() || audit(&rules) == Audit::Off {
                return Ok(());
            }
            let (secrets, bytes) =
                (read.iter().copied().cloned().collect(), reply.labelled.iter().map(|run| run.length).sum());
            let (event, resource) = ("read".into(), resource());
            self.record(who, Event { event, secrets, resource, bytes, ..Event::default() }).await
        };
        judge.await.map_or_else(|error| Failure::from(error).into(), |()| reply)
    }

    /// Says whether a process may make a release, which counts as made if so.
    pub async fn release(&self, who: &Who, Release { function, secrets, bytes }: Release) -> Reply {
        let judge = async {
            ensure!(function.len() <= LONGEST_NAME, "the function's name is too long to log");
            self.count(who, &BTreeSet::from_iter(secrets), bytes, || Event { function, ..Event::default() })
                .await
        };
        judge.await.map_or_else(|error| Failure::from(error).into(), |()| Reply::default())
    }

    /// Holds one release of so many bytes to the limits, and logs it. It counts as made unless this fails.
    pub async fn count(
        &self,
        who: &Who,
        secrets: &BTreeSet<String>,
        bytes: u64,
        details: impl FnOnce() -> Event,
    ) -> Result<()> {
        let (rules, mut rates) = (self.rules.get(), Vec::new());
        for secret in secrets {
            let limits = limits(&rules, secret, &who.host)?;
            if let Some(most) = limits.max_output.filter(|&most| bytes > most) {
                bail!(
                    "its output has {bytes} bytes, and the `max_output` of secret {secret} is {most}; ask its owner"
                );
            }
            rates.extend(limits.rate.map(|rate| (&**secret, rate)));
        }
        self.rates.count(&rates, Instant::now())?;
        if audit(&rules) == Audit::Off {
            return Ok(());
        }
        let secrets = secrets.iter().cloned().collect();
        self.record(who, Event { event: "release".into(), secrets, bytes, ..details() }).await
    }

    /// Fails if a host may not have one of these secrets at all.
    pub fn check_secrets(&self, who: &Who, secrets: &BTreeSet<String>) -> Result<()> {
        let rules = self.rules.get();
        secrets.iter().try_for_each(|secret| limits(&rules, secret, &who.host).map(drop))
    }

    /// Writes an entry, even if `audit` is off. Whatever it tells of must not happen unless this succeeds.
    pub async fn record(&self, who: &Who, event: Event) -> Result<()> {
        let rules = self.rules.get();
        let host = who.host[..].try_into().map(|key| PublicKey(key).to_string()).unwrap_or_default();
        let program = hex::encode(&who.program);
        let event = Event { peer: rules.named.home.clone(), host, program, ..event };
        let written = self.journal.write(event, audit(&rules) == Audit::Sync).await;
        let domain = &rules.named.domain;
        written.ok().with_context(|| format!("{domain} cannot write to its audit log; ask its owner"))
    }

    /// The secrets that a host's processes may not have at all.
    pub fn barred(&self, host: PublicKey) -> BTreeSet<String> {
        let rules = self.rules.get();
        let watched = rules.named.watched.iter();
        watched.filter(|secret| limits(&rules, secret, &host.0).is_err()).cloned().collect()
    }

    /// Returns at the first reload or expiry after this call.
    pub fn change(&self) -> impl Future<Output = ()> + use<> {
        let (mut reloads, rules, now) = (self.rules.subscribe(), self.rules.get(), SystemTime::now());
        let ends =
            rules.named.watched.iter().filter_map(|secret| rules.policy.secrets[secret].limits.expires);
        let end = ends.filter(|&end| end > now).min();
        async move {
            let Some(end) = end else { return drop(reloads.changed().await) };
            while let Ok(left) = end.duration_since(SystemTime::now())
                && timeout(left.min(CLOCK_CHECK), reloads.changed()).await.is_err()
            {}
        }
    }
}

fn audit(rules: &Rules) -> Audit {
    rules.policy.domains[&rules.named.domain].audit
}

/// Fails if a host's processes may not have the secret at all.
fn limits<'a>(rules: &'a Rules, name: &str, host: &[u8]) -> Result<&'a Limits> {
    let domain = &rules.named.domain;
    let secret =
        rules.policy.secrets.get(name).with_context(|| format!("{domain}'s policy has no such secret"))?;
    match secret.limits.bar(&rules.named.home, host, SystemTime::now()) {
        Some(why) => bail!("secret {name} {why}; only {domain} can change that"),
        None => Ok(&secret.limits),
    }
}
