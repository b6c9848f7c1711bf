//! What one policy changes of another, for those who are still running under the old one.

use summary::Summary;

use crate::{Domain, Policy, Rule, Secret, View};

impl Policy {
    /// Whether the twins in a domain, and the files that it has open for them, can go on under `new`.
    pub fn keeps_twins(&self, new: &Self, domain: &str) -> bool {
        let settings =
            |policy: &Self| format!("{:?}", Domain { hosts: Vec::new(), ..policy.domains[domain].clone() });
        let (rules, new_rules) = (self.rules_for(domain), new.rules_for(domain));
        // Their order follows from what they are, except among those that never meet.
        rules.len() == new_rules.len()
            && rules.iter().all(|rule| new_rules.contains(rule))
            && self.secrets_for(domain).eq(new.secrets_for(domain))
            && settings(self) == settings(new)
    }

    /// Whether `new` would have let twins read all that they may have left in a domain's vault.
    pub fn keeps_snapshots(&self, new: &Self, domain: &str) -> bool {
        let reads_alike = |old: &Rule, rule: &Rule| {
            (&old.resource, &old.at, &old.owner, old.labels(), old.format, old.access)
                == (&rule.resource, &rule.at, &rule.owner, rule.labels(), rule.format, rule.access)
                && old.fields == rule.fields
        };
        let is_kept = |old: &Rule| {
            let is_hole =
                |rule: &Rule| !self.rules.contains(rule) && rule.resource.compare(&old.resource).both;
            new.rules.iter().any(|rule| reads_alike(old, rule))
                && !new.rules.iter().any(|rule| is_hole(rule) && !reads_alike(old, rule))
        };
        let keeps_secret = |(name, old, releases): (&String, &Secret, Vec<&Summary>)| {
            // A key's algorithm is checked against the releases only when it is read.
            let is_checked = |summary: &Summary| summary.keys.is_empty() || releases.contains(&summary);
            new.secrets.get(name).is_some_and(|it| {
                it.readers.contains(domain) && it.visits == old.visits && new.releases(it).all(is_checked)
            })
        };
        self.rules_for(domain).into_iter().filter(|rule| !rule.labels().is_empty()).all(is_kept)
            && self.secrets_for(domain).all(keeps_secret)
    }

    fn rules_for(&self, domain: &str) -> Vec<&Rule> {
        self.rules.iter().filter(|rule| self.concerns(domain, rule)).collect()
    }

    fn secrets_for(&self, domain: &str) -> impl Iterator<Item = (&String, &Secret, Vec<&Summary>)> {
        let readable = self.secrets.iter().filter(move |(_, secret)| secret.readers.contains(domain));
        readable.map(|(name, secret)| (name, secret, self.releases(secret).collect()))
    }
}

impl View {
    /// Whether a resource that was opened under `rule` of this view would be opened alike under `new`.
    /// `real` is the file's path with no links.
    pub fn keeps_open(&self, new: &Self, rule: &Rule, real: &[u8]) -> bool {
        let is_in =
            |view: &Self, rule| view.rules.contains(rule) || view.rule_for_stdin().as_ref() == Some(rule);
        let covers = |other: &Rule| {
            other.resource.compare(&rule.resource).both
                || other.at.as_ref().or(other.path()).is_some_and(|glob| glob.matches(real))
        };
        let readers = |view: &Self, secret| view.secrets.get(secret).map(|secret| secret.readers.clone());
        let mut changed =
            self.rules.iter().chain(&new.rules).filter(|it| !is_in(self, it) || !is_in(new, it));
        let keeps_readers = |secret| readers(self, secret) == readers(new, secret);
        is_in(new, rule) && !changed.any(covers) && rule.secret.iter().chain(&rule.accepts).all(keeps_readers)
    }

    /// The summaries that must be applied to a program's code for it to use a secret.
    pub fn summaries_for(&self, secret: &str) -> impl Iterator<Item = &Summary> {
        let has_stand_in = self.is_by_calls(secret);
        let is_due = move |summary: &&Summary| summary.always && (summary.stand_ins || !has_stand_in);
        self.summaries.iter().filter(is_due).chain(self.releases(secret))
    }
}
