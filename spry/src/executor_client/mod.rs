//! The owner's side of call visits: which keys each host has opened, and the executor that holds them.
//!
//! A key is known by who opened it, under which name, and by its fingerprint. An entry is no more than a cache
//! of an `open` that the policy allowed, so losing one costs another `open`. The exception is a key that has been
//! replaced on disk, which lives on only here, for the programs that have yet to reload.

mod process;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Context, Result};
use channel::PublicKey;
use executor::Duty;
use policy::{Format, Rule};
use spry_common::{Locked, Rules, hash_of};
use wire::keys::job::Kind;
use wire::keys::{Credentials, Keep, Outcome, Request, StandIn};

use self::process::Executor;
pub use self::process::run as run_executor;
use crate::controls::Controls;

/// How many keys one host may have open. Beyond this, the half that has gone unused longest is forgotten.
const MOST_ENTRIES: usize = 1 << 16;

/// An executor is started when it is first needed, and again if it fails. Any job but an operation holds the lock.
type Slot = Arc<tokio::sync::Mutex<Option<Arc<Executor>>>>;

pub struct Keys {
    executors: Mutex<Vec<(Duty, Slot)>>,
    hosts: Mutex<HashMap<Vec<u8>, Host>>,
    /// Makes markers that no other domain can guess.
    salt: [u8; 32],
}

/// One host's share, which no other can crowd out.
#[derive(Default)]
struct Host {
    entries: HashMap<Name, (Arc<Permit>, Instant)>,
    /// The versions of credentials for which the file has been read here. Another host may have seen a newer value.
    versions: HashSet<u64>,
    /// Loading an encrypted key is slow, so a host has one file at a time in the executor's queue.
    loading: Arc<tokio::sync::Mutex<()>>,
}

impl Host {
    fn note_version(&mut self, version: u64) {
        if self.versions.len() == MOST_ENTRIES {
            self.versions.clear();
        }
        self.versions.insert(version);
    }
}

#[derive(PartialEq, Eq, Hash)]
struct Name {
    /// The hash of the path, whose length home chooses.
    path: [u8; 32],
    fingerprint: Vec<u8>,
}

impl Name {
    fn new(path: &[u8], fingerprint: Vec<u8>) -> Self {
        Self { path: hash_of(&[path]), fingerprint }
    }
}

/// What a file is to be read for.
pub enum Content<'a> {
    Keys { password: Option<BorrowedFd<'a>> },
    Credentials(Format, &'a [String]),
}

/// The terms on which a key file was opened.
#[derive(Clone)]
pub struct Permit {
    pub secrets: BTreeSet<String>,
    /// Where the file is, with no links.
    pub real: String,
    pub rule: Rule,
    pub rules: Arc<Rules>,
    /// The size of each signature, in bytes.
    pub size: u64,
}

impl Permit {
    /// Which executor has the key.
    fn duty(&self) -> Duty {
        let mut secrets = self.secrets.iter().filter_map(|name| self.rules.named.secrets.get_key_value(name));
        match (&self.rule.token, secrets.find(|(_, secret)| !secret.offers.is_empty())) {
            (Some(module), _) => Duty::Token(module.clone()),
            (_, Some((name, secret))) => Duty::Offers(name.clone(), secret.offers.clone()),
            _ => Duty::Plain,
        }
    }

    fn holds_under(&self, rules: &Arc<Rules>) -> bool {
        Arc::ptr_eq(&self.rules, rules)
            || self.rules.named.keeps_open(&rules.named, &self.rule, self.real.as_bytes())
    }
}

impl Keys {
    pub fn new() -> Self {
        Self { executors: Mutex::default(), hosts: Mutex::default(), salt: channel::random() }
    }

    fn slot(&self, duty: &Duty) -> Slot {
        let mut executors = self.executors.locked();
        let position = executors.iter().position(|(its, _)| its == duty).unwrap_or_else(|| {
            executors.push((duty.clone(), Slot::default()));
            executors.len() - 1
        });
        executors[position].1.clone()
    }

    /// Gives the last job's outcome. An executor that has died since its last job is replaced unnoticed.
    async fn perform(&self, duty: &Duty, jobs: &[(Kind, Option<BorrowedFd<'_>>)]) -> Result<Outcome> {
        let slot = self.slot(duty);
        let attempt = async || {
            let mut turn = slot.lock().await;
            let executor = turn.take().map_or_else(|| Executor::start(duty).map(Arc::new), Ok)?;
            *turn = Some(executor.clone());
            let turn = (!matches!(jobs, [(Kind::Perform(_), _)])).then_some(turn);
            let mut outcome = Ok(Outcome::default());
            for (job, file) in jobs {
                if outcome.is_ok() {
                    outcome = executor.perform(job.clone(), *file).await;
                }
            }
            drop(turn);
            if outcome.is_err() {
                slot.lock().await.take_if(|current| Arc::ptr_eq(current, &executor));
            }
            outcome
        };
        match attempt().await {
            Err(error) => {
                tracing::warn!("the executor has failed, and is started again: {error:#}");
                attempt().await.context("the owner's executor has failed; see its Spry's log")
            }
            done => done,
        }
    }

    /// The stand-in for a password file.
    pub async fn mask(&self, file: BorrowedFd<'_>) -> Result<Outcome> {
        self.perform(&Duty::Plain, &[(Kind::Mask(true), Some(file))]).await
    }

    /// Gives a key file to the executor, and lets a host use its keys. The outcome has its stand-in.
    pub async fn load(
        &self,
        (host, path): (&[u8], &[u8]),
        permit: Permit,
        file: BorrowedFd<'_>,
        content: Content<'_>,
    ) -> Result<Outcome> {
        let (job, password) = match content {
            Content::Keys { password } => (Kind::Load(hash_of(&[&self.salt, path]).into()), password),
            Content::Credentials(format, fields) => {
                // With its secrets in its name, no credential can be reached under another secret's terms.
                let name = hash_of(&[format!("{:?}", permit.secrets).as_bytes(), path]).into();
                let credentials = Credentials { format: format.to_string(), fields: fields.into(), name };
                (Kind::Credentials(credentials), None)
            }
        };
        let jobs = [(Kind::Password(true), password), (job, Some(file))];
        let loading = self.hosts.locked().entry(host.into()).or_default().loading.clone();
        let _turn = loading.lock().await;
        let outcome = self.perform(&permit.duty(), &jobs[usize::from(password.is_none())..]).await?;
        let mut hosts = self.hosts.locked();
        let share = hosts.entry(host.into()).or_default();
        outcome.keys.iter().flat_map(|held| &held.stand_in).for_each(|it| share.note_version(it.version));
        let entries = &mut share.entries;
        for held in &outcome.keys {
            let StandIn { fingerprint, .. } = held.stand_in.clone().unwrap_or_default();
            let name = Name::new(path, fingerprint);
            entries.insert(name, (Permit { size: held.size, ..permit.clone() }.into(), Instant::now()));
        }
        if entries.len() > MOST_ENTRIES {
            let mut uses = Vec::from_iter(entries.values().map(|&(_, used)| used));
            let (_, &mut median, _) = uses.select_nth_unstable(MOST_ENTRIES / 2);
            entries.retain(|_, &mut (_, used)| used >= median);
        }
        Ok(outcome)
    }

    /// The terms on which a host opened the key that it asks for, if they still hold. `is_fresh` says that the file has
    /// just been read for this request.
    pub fn permit(
        &self,
        host: &[u8],
        request: &Request,
        rules: &Arc<Rules>,
        is_fresh: bool,
    ) -> Option<Arc<Permit>> {
        let (name, mut hosts) = (Name::new(&request.path, request.fingerprint.clone()), self.hosts.locked());
        let share =
            hosts.get_mut(host).filter(|share| is_fresh || share.versions.contains(&request.version))?;
        if is_fresh {
            share.note_version(request.version);
        }
        let (permit, used) = share.entries.get_mut(&name)?;
        *used = Instant::now();
        permit.holds_under(rules).then(|| permit.clone())
    }

    pub async fn call(&self, permit: &Permit, request: Request) -> Result<Outcome> {
        self.perform(&permit.duty(), &[(Kind::Perform(request), None)]).await
    }

    /// Forgets what the policy no longer allows, and has the executor wipe the keys that no host may use.
    pub async fn purge(&self, rules: &Arc<Rules>, controls: &Controls) {
        let executors = self.executors.locked().clone();
        for (duty, slot) in executors {
            let mut turn = slot.lock().await;
            let fingerprints = self.keep_allowed(rules, controls, &duty);
            if let Some(executor) = turn.take().filter(|_| !fingerprints.is_empty())
                && executor.perform(Kind::Keep(Keep { fingerprints }), None).await.is_ok()
            {
                *turn = Some(executor);
            }
        }
    }

    /// Gives the fingerprints of the keys that are left to one executor.
    fn keep_allowed(&self, rules: &Arc<Rules>, controls: &Controls, duty: &Duty) -> Vec<Vec<u8>> {
        let mut fingerprints = Vec::new();
        for (host, Host { entries, .. }) in self.hosts.locked().iter_mut() {
            let barred = controls.barred(PublicKey(host[..].try_into().unwrap_or_default()));
            entries.retain(|_, (permit, _)| {
                let is_kept = permit.holds_under(rules) && permit.secrets.is_disjoint(&barred);
                Arc::make_mut(permit).rules = rules.clone();
                is_kept
            });
            let held = entries.iter().filter(|(_, (permit, _))| permit.duty() == *duty);
            fingerprints.extend(held.map(|(name, _)| name.fingerprint.clone()));
        }
        fingerprints
    }
}
