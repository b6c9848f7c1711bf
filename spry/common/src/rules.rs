//! The policy in force, and where it is read from. Each of the two processes has one copy, in a [`Current`].

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use policy::{Access, Format, Policy, Rule, View};
use tokio::sync::watch;
use wire::places::Places;

/// The policy as one domain applies it.
pub struct Rules {
    pub policy: Policy,
    /// With files as programs name them.
    pub named: View,
    /// With files as this host names them, which differs where a rule has `at`.
    pub on_host: View,
    /// Whether any guard has `log`.
    pub logs_access: bool,
    /// Whether visitors could be given a copy of a secret file that is no private key.
    pub seeks_copies: bool,
}

impl Rules {
    pub fn new(policy: Policy, domain: &str) -> Self {
        let named = policy.view(domain);
        let logs_access = named.rules.iter().filter_map(|rule| rule.guard.as_ref()).any(|guard| guard.log);
        let is_open = |rule: &Rule| rule.secret.is_none() && rule.access != Access::Deny;
        let files = || named.rules.iter().filter(|rule| named.serves(rule) && rule.path().is_some());
        let seeks_copies = named.domain != named.home && files().any(is_open) && files().any(is_plain_secret);
        Self { policy, on_host: named.on_host(), named, logs_access, seeks_copies }
    }

    /// Whether copies of a rule's files are looked for.
    pub fn is_sought(&self, rule: &Rule) -> bool {
        self.seeks_copies && self.named.serves(rule) && is_plain_secret(rule)
    }
}

/// Whether a rule's files are secret, and cannot be known by their looks as private keys can.
pub fn is_plain_secret(rule: &Rule) -> bool {
    rule.secret.is_some() && rule.format != Format::PrivateKey
}

/// Whoever uses the rules takes them afresh for each request, or subscribes.
pub struct Current(watch::Sender<Arc<Rules>>);

impl Current {
    pub fn new(policy: &Policy, domain: &str) -> Self {
        Self(watch::Sender::new(Arc::new(Rules::new(policy.clone(), domain))))
    }

    pub fn get(&self) -> Arc<Rules> {
        self.0.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<Rules>> {
        self.0.subscribe()
    }

    pub fn replace(&self, rules: Rules) {
        self.0.send_replace(Arc::new(rules));
    }
}

/// What `spry serve` reads again at a reload.
#[derive(Clone, clap::Args)]
pub struct Origin {
    /// The policy
    #[arg(long, value_name = "FILE", default_value_os_t = Places::in_use().policy())]
    pub policy: PathBuf,
    /// This host's private key, from `spry keygen`
    #[arg(long, value_name = "FILE", default_value_os_t = Places::in_use().key())]
    pub key: PathBuf,
}

impl Origin {
    pub fn open_key(&self) -> Result<File> {
        let path = self.key.display();
        File::open(&self.key).map_err(|error| {
            anyhow!("{path}: {error}; make a key with `spry init` or `spry keygen`, or name it with --key")
        })
    }
}
