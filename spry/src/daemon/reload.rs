//! Putting a policy into force: the first, and another at each SIGHUP or `spry reload`.
//!
//! All that can fail comes first. The change itself never yields, so no task sees a part of it. Twins and open
//! files then find out for themselves whether they may go on, before they next do anything.

use std::fs;
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use channel::SecretKey;
use policy::View;
use spry_common::{Locked, Origin, Rules};
use tokio::signal::unix::Signal;
use tokio::task::JoinHandle;

use super::role::Role;
use super::{links, privilege};
use crate::identity::check_key;
use crate::owner::Vault;
use crate::tasks::{blocking, failure};
use crate::{inode_list, peers, state};

/// What Spry did without since its first policy had no need of it, and cannot get later.
pub struct Lacks {
    /// Root started Spry, and there is no root process.
    pub root: bool,
    /// The list of secret files is in memory, by default.
    pub disk: bool,
}

pub struct Reloader {
    pub role: Role,
    origin: Origin,
    lacks: Lacks,
    /// Where peers dial, and the task that listens there. Its lock also serialises reloads.
    listening: tokio::sync::Mutex<Option<(String, JoinHandle<()>)>>,
    error: Mutex<Option<String>>,
}

impl Reloader {
    /// Starts meeting peers under the domain's first policy.
    pub fn start(role: Role, origin: Origin, lacks: Lacks) -> Result<Arc<Self>> {
        let mut this = Self { role, origin, lacks, listening: None.into(), error: None.into() };
        this.prune();
        let (domain, rules) = (this.role.domain(), this.role.domain().rules.get());
        this.publish(&rules.named)?;
        if let Some(address) = peers::listen_address(&rules, &domain.key()) {
            let listener = this.adopt_listener(&address, domain.root.listen(&address))?;
            *this.listening.get_mut() =
                Some((address, tokio::spawn(links::listen(this.role.clone(), listener))));
        }
        for host in domain.peers().values().flatten() {
            tokio::spawn(links::dial(this.role.clone(), host.clone()));
        }
        Ok(Arc::new(this))
    }

    pub async fn reload_on_hangup(self: Arc<Self>, mut hangups: Signal) {
        while hangups.recv().await.is_some() {
            let _ = self.reload().await;
        }
    }

    /// Removes, as their time comes, the snapshots of hosts that have left the policy.
    pub async fn prune_hourly(self: Arc<Self>) {
        loop {
            tokio::time::sleep(Duration::from_secs(60 * 60)).await;
            self.prune();
        }
    }

    fn prune(&self) {
        let domain = self.role.domain();
        Vault::prune(&domain.vault(), domain.peers().values().flatten().map(|host| host.key));
    }

    /// Why the latest reload failed, if it did.
    pub fn error(&self) -> Option<String> {
        self.error.locked().clone()
    }

    /// Returns once every process at home would go by the new policy in its next system call.
    pub async fn reload(&self) -> Result<()> {
        let result = self.replace().await;
        let error = result.as_ref().err().map(|error| failure(error).message);
        self.error.locked().clone_from(&error);
        match error {
            Some(error) => tracing::error!("the old policy stays in force: {error}"),
            None => {
                tokio::time::sleep(2 * wire::VIEW_LAG).await;
                tracing::info!("reloaded {}", self.origin.policy.display());
            }
        }
        result
    }

    async fn replace(&self) -> Result<()> {
        let (domain, mut listening) = (self.role.domain(), self.listening.lock().await);
        let (root, origin) = (domain.root.clone(), self.origin.clone());
        let (proposal, policy, key) = blocking("reading the policy", move || root.propose(&origin)).await?;
        check_key(&self.origin, &policy, &domain.name, &key)?;
        let rules = Rules::new(policy, &domain.name);
        if self.lacks.root
            && let Err(reason) = privilege::do_without_root(&self.origin, &rules)
        {
            bail!("Spry has given up root, and would need it since {reason}; change that, or restart Spry");
        }
        if self.lacks.disk && inode_list::is_needed(&rules.on_host) {
            bail!(
                "this policy needs the list of secret files to be on disk; restart Spry, which puts it there"
            );
        }
        let address = peers::listen_address(&rules, &key);
        let moves = address.as_ref() != listening.as_ref().map(|(address, _)| address);
        let bind = |address: &String| self.adopt_listener(address, proposal.listen(address));
        let listener = address.as_ref().filter(|_| moves).map(bind).transpose()?;

        self.publish(&rules.named)?;
        // This fails only if the root process has gone, which ends Spry.
        proposal.accept()?;
        self.apply(rules, key);
        if moves {
            listening.take().inspect(|(_, task)| task.abort());
            *listening = address.zip(listener.map(|it| tokio::spawn(links::listen(self.role.clone(), it))));
        }
        Ok(())
    }

    fn apply(&self, rules: Rules, key: SecretKey) {
        let domain = self.role.domain();
        let (old, is_rekeyed) = (domain.rules.get(), key.public() != domain.key().public());
        if !domain.is_home() && (is_rekeyed || !old.policy.keeps_snapshots(&rules.policy, &domain.name)) {
            Vault::empty(&domain.vault());
            tracing::info!("emptied the vault; programs must read their secrets again");
        }
        if let Some(lists) = domain.resources.root.inodes.as_ref().filter(|_| is_rekeyed) {
            lists.rekey(key.clone());
        }
        domain.controls.rekey(key.clone());
        domain.rules.replace(rules);
        links::change(&self.role, &old, key);
        self.prune();
    }

    fn adopt_listener(&self, address: &str, bound: Result<TcpListener>) -> Result<tokio::net::TcpListener> {
        let name = &self.role.domain().name;
        let listener = bound.with_context(|| {
            format!("cannot listen at {address}; the policy must give {name} a free address here")
        })?;
        listener.set_nonblocking(true)?;
        Ok(listener.try_into()?)
    }

    /// Leaves the view where running processes look for it. Any user can ask for the view anyway.
    fn publish(&self, view: &View) -> Result<()> {
        let dir = &self.role.domain().dir;
        let (json, path) = (view.to_json(), dir.join(wire::VIEW_NAME));
        if self.role.home().is_none() || fs::read_to_string(&path).is_ok_and(|old| old == json) {
            return Ok(());
        }
        state::publish(dir, wire::VIEW_NAME, json.as_bytes())
            .with_context(|| format!("cannot write {}; make room there", path.display()))
    }
}
