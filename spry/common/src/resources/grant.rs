//! What the policy allows on one resource.

use std::collections::BTreeSet;

use policy::{Format, Guard, Rule};
use rustix::fs::Mode;
use serde::{Deserialize, Serialize};

use super::{Failure, Result};

/// The strictest reading of every rule that names a resource, since links may give it several names.
#[derive(Clone, Serialize, Deserialize)]
pub struct Grant {
    /// The resource as the program named it, for messages.
    pub name: String,
    /// Where that name leads, for the audit log.
    pub real: String,
    /// Where it leads as programs would name that, if through links and to where the same rules apply.
    pub direct_name: Vec<u8>,
    /// The rule for that name, which says who to act as.
    pub rule: Rule,
    /// The secrets that label what is read.
    pub labels: BTreeSet<String>,
    /// Each format in which some rule says that only parts of it are secret, with that rule's `fields`.
    pub layouts: BTreeSet<(Format, Vec<String>)>,
    /// Some rule labels every byte, but perhaps for line ends.
    pub raw: bool,
    /// Some rule that labels anything does not say that line ends are public.
    pub hides_line_ends: bool,
    /// Some rule has `secret`, and does not just accept one.
    pub has_secret_rule: bool,
    /// Every rule lets private keys be read without a label.
    pub exposes_keys: bool,
    pub guards: Vec<Guard>,
    accepts: BTreeSet<String>,
    visitors_write: bool,
}

impl Grant {
    pub fn new(name: String, rule: &Rule) -> Self {
        let is_parsed = !matches!(rule.format, Format::Raw | Format::Lines);
        let labels = rule.labels();
        let is_partly_public = rule.format != Format::Raw && rule.path().is_some();
        Self {
            real: name.clone(),
            name,
            direct_name: Vec::new(),
            rule: rule.clone(),
            raw: !is_parsed && !labels.is_empty(),
            hides_line_ends: rule.format != Format::Lines && !labels.is_empty(),
            labels,
            layouts: is_parsed.then(|| (rule.format, rule.fields.clone())).into_iter().collect(),
            has_secret_rule: rule.secret.is_some(),
            exposes_keys: rule.expose_private_keys,
            guards: Vec::new(),
            // A secret that was written to a file which is only partly labelled could come back without its label.
            accepts: rule.secret.iter().chain(&rule.accepts).filter(|_| !is_partly_public).cloned().collect(),
            visitors_write: rule.write,
        }
    }

    /// Whether the file must be parsed to find what is secret.
    pub fn is_parsed(&self) -> bool {
        !self.layouts.is_empty()
    }

    /// Its format and fields.
    pub fn layout(&self) -> Result<(Format, &[String])> {
        match Vec::from_iter(&self.layouts)[..] {
            [] => Ok((Format::Raw, &[])),
            [(format, fields)] => Ok((*format, fields)),
            _ => Err(self.refuse("rules of different formats lead to it; give it one rule")),
        }
    }

    /// What a new file may not allow: others who could write to it would bypass its guard.
    pub fn closed_modes(&self) -> Mode {
        if self.guards.is_empty() { Mode::empty() } else { Mode::WGRP | Mode::WOTH }
    }

    /// Adds the rule for another name of the same resource.
    pub fn restrict(&mut self, rule: &Rule) {
        self.narrow(&Self::new(String::new(), rule));
    }

    pub fn narrow(&mut self, other: &Self) {
        self.labels.extend(other.labels.iter().cloned());
        self.layouts.extend(other.layouts.iter().cloned());
        self.raw |= other.raw;
        self.hides_line_ends |= other.hides_line_ends;
        self.has_secret_rule |= other.has_secret_rule;
        self.exposes_keys &= other.exposes_keys;
        self.accepts.retain(|secret| other.accepts.contains(secret));
        self.visitors_write &= other.visitors_write;
    }

    /// For a link to a file that no rule names: nothing would label what was written there.
    pub fn restrict_to_reading(&mut self) {
        self.accepts.clear();
        self.visitors_write = false;
    }

    pub fn labels_like(&self, other: &Self) -> bool {
        (&self.labels, &self.layouts, self.raw, self.hides_line_ends)
            == (&other.labels, &other.layouts, other.raw, other.hides_line_ends)
    }

    /// Checks any change to the resource. `secrets` label the bytes to be written.
    pub fn allow_write(&self, visitor: bool, secrets: &[String]) -> Result<()> {
        if visitor && !self.visitors_write {
            let remedy = match self.rule.format {
                Format::PrivateKey => "change the key on its owner's host",
                _ => "its owner can add `write: true` to its rule",
            };
            return Err(self.refuse(format!("visitors may only read it; {remedy}")));
        }
        match secrets.iter().find(|secret| !self.accepts.contains(*secret)) {
            None => Ok(()),
            Some(secret) if self.is_parsed() => Err(self.refuse(format!(
                "a file with a `format` cannot take bytes of secret {secret}; write them to a file that accepts it"
            ))),
            Some(secret) if self.rule.format == Format::Lines => Err(self.refuse(format!(
                "`format: lines` would show the line ends in bytes of secret {secret}; write them to a file that accepts it"
            ))),
            Some(secret) => Err(self.refuse(format!(
                "it does not accept secret {secret}; add `accepts: [{secret}]` to its rule"
            ))),
        }
    }

    pub fn refuse(&self, why: impl std::fmt::Display) -> Failure {
        Failure::Refused(format!("{}: {why}", self.name))
    }
}
