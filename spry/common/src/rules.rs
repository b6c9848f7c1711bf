//! The policy in force, and where it is read from. Each of the two processes has one copy, in a [`Current`].

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use policy::{Policy, View};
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
}

impl Rules {
    pub fn new(policy: Policy, domain: &str) -> Self {
        let named = policy.view(domain);
        let logs_access = named.rules.iter().filter_map(|rule| rule.guard.as_ref()).any(|guard| guard.log);
        Self { policy, on_host: named.on_host(), named, logs_access }
    }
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
