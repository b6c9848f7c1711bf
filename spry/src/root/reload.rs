//! Reloading in two steps, so that both processes change policy or neither does.
//!
//! Root reads the files that Spry was started with, and shows the main process what it read. It never takes a
//! policy from there.

use std::fs::File;
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use channel::SecretKey;
use policy::Sources;
use wire::local::Empty;

use super::Root;
use super::line::{DONE, Line, Word, carried, out_of_turn};
use super::server::listen;
use crate::identity::read_key;
use crate::rules::{Current, Rules};

/// What `spry serve` reads again at a reload.
#[derive(Clone, clap::Args)]
pub struct Origin {
    /// The policy
    #[arg(long, value_name = "FILE", default_value = "/etc/spry/policy.yaml")]
    pub policy: PathBuf,
    /// This host's private key, from `spry keygen`
    #[arg(long, value_name = "FILE", default_value = "/etc/spry/key")]
    pub key: PathBuf,
}

impl Origin {
    pub fn open_key(&self) -> Result<File> {
        let path = self.key.display();
        File::open(&self.key)
            .map_err(|error| anyhow!("{path}: {error}; make a key with `spry keygen`, or name it with --key"))
    }
}

/// Root's side.
pub fn attend(line: &Line, current: &Current, origin: Option<&Origin>) -> Result<()> {
    let origin = origin.context("a trial cannot reload")?;
    let (sources, old) = (Sources::new(&origin.policy), current.get());
    let (policy, name) = (sources.load()?, &old.named.domain);
    policy.require_keys()?;
    ensure!(policy.home == old.policy.home, "the policy has another home; restart Spry to take it");
    ensure!(policy.domains.contains_key(name), "the policy no longer has {name}; restore it, or stop Spry");
    let rules = Rules::new(policy, name);
    line.send(Word::Sources(serde_json::to_string(&sources)?), Some(origin.open_key()?.as_fd()))?;
    loop {
        match line.receive()?.0 {
            Word::Listen(address) => line.send(DONE, Some(listen(&rules, &address)?.as_fd()))?,
            Word::Done(_) => break current.replace(rules),
            _ => return Err(out_of_turn()),
        }
    }
    line.send(DONE, None)
}

/// A policy that root has read. Dropping it leaves the old one in force.
pub struct Proposal(Line);

impl Root {
    /// Blocks.
    pub fn propose(&self, origin: &Origin) -> Result<(Proposal, policy::Policy, SecretKey)> {
        let line = self.line()?;
        let (Word::Sources(sources), key) = line.ask(Word::Reload(Empty {}), None)? else {
            return Err(out_of_turn());
        };
        let key = read_key(File::from(carried(key)?)).with_context(|| origin.key.display().to_string())?;
        Ok((Proposal(line), serde_json::from_str::<Sources>(&sources)?.load()?, key))
    }
}

impl Proposal {
    pub fn listen(&self, address: &str) -> Result<TcpListener> {
        Ok(carried(self.0.ask(Word::Listen(address.to_owned()), None)?.1)?.into())
    }

    pub fn accept(self) -> Result<()> {
        self.0.ask(DONE, None).map(drop)
    }
}
