//! Reloading in two steps, so that both processes change policy or neither does.
//!
//! Root reads the files that Spry was started with, and shows the main process what it read. It never takes a
//! policy from there.

use std::os::fd::AsFd;

use anyhow::{Context, Result, ensure};
use policy::Sources;
use spry_common::protocol::Connection;
use spry_common::{Current, Origin, Rules};

use crate::listen;

/// Reads the policy, and puts it into force if the main process accepts it.
pub fn handle(connection: &Connection, current: &Current, origin: Option<&Origin>) -> Result<()> {
    let origin = origin.context("a trial cannot reload")?;
    let (sources, old) = (Sources::new(&origin.policy), current.get());
    let (policy, name) = (sources.load()?, &old.named.domain);
    policy.require_keys()?;
    ensure!(policy.home == old.policy.home, "the policy has another home; restart Spry to take it");
    ensure!(policy.domains.contains_key(name), "the policy no longer has {name}; restore it, or stop Spry");
    let rules = Rules::new(policy, name);
    connection.send(serde_json::to_string(&sources)?, Some(origin.open_key()?.as_fd()))?;
    while let (Some(address), _) = connection.receive::<Option<String>>()? {
        connection.send((), Some(listen(&rules, &address)?.as_fd()))?;
    }
    current.replace(rules);
    connection.send((), None)
}
