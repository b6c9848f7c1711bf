//! A rule's `guard`: conditions on reading, changing and deleting its files.

use std::fmt;
use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use yaml::{Node, Result, enumerate};

use crate::code::{self, Digests};
use crate::domains::key;
use crate::fields::{CONDITION, GUARD};
use crate::{Access, CREATOR, Peer, Policy, Rule};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Guard {
    read: Condition,
    change: Condition,
    delete: Condition,
    append_only: bool,
    frozen_until: Option<SystemTime>,
    /// The key whose updates alone may replace the file.
    pub signed_by: Option<[u8; 32]>,
    /// Every access goes in the audit log.
    pub log: bool,
}

/// Who may do something. `None` stands for any.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Condition {
    peers: Option<Vec<Peer>>,
    programs: Option<Digests>,
}

/// Where a call comes from.
pub struct Party<'a> {
    pub domain: &'a str,
    /// Its host's key, and its program's digest. Each is empty if it is not known.
    pub host: &'a [u8],
    pub program: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Act {
    Read,
    /// Making the file, or writing at its end.
    Append,
    /// Any other change to its content or attributes.
    Change,
    /// Replacing it with an update, whose signature is checked elsewhere.
    Update,
    /// Taking its name away.
    Delete,
}

impl Guard {
    /// Why not, if an act is not allowed.
    pub fn objection(&self, act: Act, party: &Party) -> Option<String> {
        let (field, condition) = match act {
            Act::Read => ("read", &self.read),
            Act::Delete => ("delete", &self.delete),
            Act::Append | Act::Change | Act::Update => ("change", &self.change),
        };
        if let Some(unlisted) = condition.unlisted(party) {
            return Some(format!("its guard does not let {unlisted} {field} it"));
        }
        match (act, self.frozen_until) {
            (Act::Read, _) => None,
            (_, Some(end)) if SystemTime::now() < end => {
                Some(format!("its guard keeps it as it is until {}", humantime::format_rfc3339_seconds(end)))
            }
            (Act::Append | Act::Change | Act::Delete, _) if self.signed_by.is_some() => {
                Some("its guard lets it change only by renaming the output of `spry sign` over it".to_owned())
            }
            (Act::Change | Act::Update | Act::Delete, _) if self.append_only => {
                Some("its guard only lets it be appended to, with O_APPEND".to_owned())
            }
            _ => None,
        }
    }
}

/// In words, and in full: an attestation has this.
impl fmt::Display for Guard {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let phrases = [
            self.read.describe("read"),
            self.change.describe("changed"),
            self.delete.describe("deleted"),
            self.append_only.then(|| "append-only".to_owned()),
            self.frozen_until.map(|end| format!("frozen until {}", humantime::format_rfc3339_seconds(end))),
            self.signed_by
                .map(|key| format!("replaced only by updates that {} signs", BASE64_STANDARD.encode(key))),
            self.log.then(|| "every access logged".to_owned()),
        ];
        f.write_str(&Vec::from_iter(phrases.into_iter().flatten()).join("; "))
    }
}

impl Condition {
    fn unlisted(&self, party: &Party) -> Option<String> {
        if !Peer::is_listed(&self.peers, party.domain, party.host) {
            return Some(format!("this host of {}", party.domain));
        }
        let programs = self.programs.as_ref()?;
        let digest = hex::encode(party.program);
        (!programs.contains(&digest))
            .then(|| format!("program {}", if digest.is_empty() { "(unknown)" } else { &digest }))
    }

    fn describe(&self, done: &str) -> Option<String> {
        if self.peers.as_ref().is_some_and(Vec::is_empty) {
            return Some(format!("never {done}"));
        }
        let peers = self.peers.as_ref().map(|peers| format!(" from {}", enumerate(peers)));
        let programs = self.programs.as_ref().map(|programs| format!(" by {}", enumerate(programs)));
        (*self != Self::default())
            .then(|| format!("{done} only{}", String::from_iter(peers.into_iter().chain(programs))))
    }
}

impl Policy {
    pub(crate) fn guard(&self, node: &Node, rule: &Rule) -> Result<Guard> {
        if rule.path().is_none() {
            return Err(node.error("`guard` is for files", "remove it"));
        }
        let fields = GUARD.read(node)?;
        let condition = |field| fields.optional(field, |node| self.condition(node, rule));
        let change = condition("change")?.unwrap_or_default();
        let guard = Guard {
            read: condition("read")?.unwrap_or_default(),
            delete: condition("delete")?.unwrap_or_else(|| change.clone()),
            change,
            append_only: fields.flag("append_only")?,
            frozen_until: fields.optional("frozen_until", Node::date)?,
            signed_by: fields.optional("signed_by", key)?,
            log: fields.flag("log")?,
        };
        if guard.append_only && guard.signed_by.is_some() {
            return Err(
                node.error("an append-only file cannot be replaced", "remove `append_only` or `signed_by`")
            );
        }
        Ok(guard)
    }

    fn condition(&self, node: &Node, rule: &Rule) -> Result<Condition> {
        if node.is_text() {
            return match node.text()? {
                "never" => Ok(Condition { peers: Some(Vec::new()), programs: None }),
                other => {
                    Err(node
                        .error(format!("unknown condition {other:?}"), "give `peers`, `programs` or never"))
                }
            };
        }
        let fields = CONDITION.read(node)?;
        if let Some(programs) = fields.get("programs")
            && (rule.access == Access::Forward || [&self.home, CREATOR].contains(&&*rule.owner))
        {
            let cause = "only a visiting twin's program is known";
            return Err(programs.error(cause, "give the file to a peer, with `access: migrate`"));
        }
        Ok(Condition {
            peers: fields
                .optional("peers", |list| list.list().iter().map(|node| self.peer(node)).collect())?,
            programs: fields.optional("programs", code::parse)?,
        })
    }
}
