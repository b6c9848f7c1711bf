//! What the root process can vouch for about a file, for `spry attest`.

use std::fs::File;
use std::sync::Arc;

use anyhow::{anyhow, ensure};
use rustix::fs::{Mode, OFlags};
use serde_json::{Value, json};
use spry_common::resources::{Failure, Kind};
use spry_common::{Hashes, Rules, Who};
use wire::local::Reply;

use super::privilege::Privileged;
use super::updates;

/// Blocks. `path` is as programs name it.
pub fn facts(rules: &Arc<Rules>, path: &str) -> anyhow::Result<Value> {
    let explain = |failure: Failure| match Reply::from(failure) {
        Reply { result, refusal, .. } if refusal.is_empty() => {
            anyhow!("{path}: {}", std::io::Error::from_raw_os_error(-result as i32))
        }
        Reply { refusal, .. } => anyhow!(refusal),
    };
    let (who, privileged) = (Who::default(), Privileged { rules: rules.clone(), inodes: Arc::default() });
    let caller = privileged.caller(&who);
    let mut located = caller.locate(Kind::File, path.as_bytes(), true).map_err(explain)?;
    if let Some(file) = located.inode {
        caller.restrict_by_inode(&mut located.grant, &file).map_err(explain)?;
    }
    let (rule, grant) = (located.rule, &located.grant);
    ensure!(
        grant.labels.is_empty(),
        "{path} holds a secret, and its hash would let anyone test a guess at that"
    );
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = File::from(located.open(flags, Mode::empty()).map_err(explain)?);
    ensure!(file.metadata()?.is_file(), "{path} is not a regular file");
    let (size, hash) = Hashes::default().of(&file)?;
    let guards = Vec::from_iter(grant.guards.iter().map(ToString::to_string));
    Ok(json!({
        "path": path,
        "size": size,
        "blake2b_256": hex::encode(hash),
        "update": updates::version(&file).map_err(explain)?,
        "rule": { "path": rule.resource.to_string(), "owner": rule.owner, "write": rule.write, "guards": guards },
    }))
}
