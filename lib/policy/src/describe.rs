//! A policy in plain words, for whoever must agree to it.

use std::collections::BTreeSet;
use std::path::Path;

use summary::{Function, Summary};
use yaml::enumerate;

use crate::{Access, Allowance, CREATOR, Format, Policy, Rule, Secret};

impl Policy {
    /// Who can see what, and then anything that looks like a mistake.
    pub fn describe(&self) -> String {
        let home = &self.home;
        let mut lines = vec![format!("Programs start in {home}, which owns whatever no rule names.")];
        lines.extend(self.allowed.iter().map(|allowed| {
            let entry = |Allowance { resource, write }: &_| {
                format!("\n  {resource}{}", if *write { ", to write" } else { "" })
            };
            format!("Of that, they may use only:{}", String::from_iter(allowed.iter().map(entry)))
        }));
        for (name, domain) in &self.domains {
            lines.push(format!("\nDomain {name} ({})", domain.addresses()));
            lines.extend(
                (name == home).then(|| "  chooses the programs, and sees all that is not secret".into()),
            );
            lines.extend(
                self.rules.iter().filter(|rule| rule.owner == *name).map(|rule| self.rule_line(rule)),
            );
            let is_alone = domain.exclusive && self.moves_to(name);
            lines.extend(is_alone.then(|| "  a process that visits it visits no other domain".into()));
            lines.extend(domain.audit.describe());
            let readable = self.secrets.iter().filter(|(_, secret)| secret.readers.contains(name));
            lines.push(format!("  secrets it may read: {}", enumerate(readable.map(|(name, _)| name))));
        }
        let unowned: Vec<_> = self.rules.iter().filter(|rule| rule.owner == CREATOR).collect();
        if !unowned.is_empty() {
            lines.push("\nWhichever domain opens it".into());
            lines.extend(unowned.into_iter().map(|rule| self.rule_line(rule)));
        }
        for (name, secret) in &self.secrets {
            lines.push(format!("\nSecret {name}, owned by {}", secret.owner));
            lines.extend(self.secret_lines(secret));
        }
        let visited = Vec::from_iter(self.domains.keys().filter(|name| self.moves_to(name)));
        lines.push(match &visited[..] {
            [] => format!("\nNo process leaves {home}."),
            _ => format!("\nProcesses may move to {}.\nEvery domain that a process visits sees all of its memory that is not secret, and can take it over.", enumerate(&visited)),
        });
        let sharing = Vec::from_iter(visited.into_iter().filter(|&name| !self.domains[name].exclusive));
        if sharing.len() > 1 {
            lines.push(format!("So {} see each other's traffic and session keys wherever they share a process; removing `exclusive: false` forbids that.", enumerate(sharing)));
        }
        if let Err(error) = self.require_keys() {
            lines.push(format!("note: this policy suits `spin --policy` but not yet `spry serve`: {error}"));
        }
        let of_secrets = self.secrets.iter().flat_map(|(name, secret)| self.secret_warnings(name, secret));
        let of_rules = self.rules.iter().flat_map(|rule| self.rule_warnings(rule));
        lines.extend(of_secrets.chain(of_rules).map(|warning| format!("warning: {warning}")));
        lines.join("\n") + "\n"
    }

    fn rule_line(&self, rule: &Rule) -> String {
        if rule.access == Access::Deny {
            return format!("  owns {}: no program may use it", rule.resource);
        }
        let mut facts = vec![match (&rule.secret, rule.format) {
            (Some(secret), Format::Raw) => format!("every byte read is secret {secret}"),
            (Some(secret), Format::Lines) => format!("each line is secret {secret}, but not its length"),
            (Some(secret), Format::PrivateKey) => format!("its private keys are secret {secret}"),
            (Some(secret), Format::Pgpass) => format!("its passwords are secret {secret}"),
            (Some(secret), _) => format!("each value of {} is secret {secret}", enumerate(&rule.fields)),
            (None, _) if rule.labels().is_empty() => "what is read is not secret".into(),
            (None, _) => format!("every byte read is as secret as {}", enumerate(rule.labels())),
        }];
        facts.extend(rule.expose_private_keys.then(|| "any private key in it is exposed".into()));
        facts.extend(
            rule.sample_for_copies.then(|| "a short excerpt of it in another file is exposed".into()),
        );
        if !rule.accepts.is_empty() {
            facts.push(format!("{} may be written to it", enumerate(&rule.accepts)));
        }
        if rule.owner != self.home {
            facts.push(if rule.write { "visitors may write" } else { "visitors may only read" }.into());
        }
        match rule.access {
            _ if rule.owner == self.home || rule.owner == CREATOR => {}
            Access::Forward => facts.push("calls come to it, and the process stays at home".into()),
            _ => facts.push("the process moves to it".into()),
        }
        facts.extend(rule.token.iter().map(|module| format!("in the token of {module}")));
        facts.extend(rule.at.iter().map(|at| format!("kept at {at}")));
        facts
            .extend(rule.fallback.iter().map(|path| format!("while it is down, {} opens {path}", self.home)));
        facts.extend(rule.user.iter().map(|user| format!("opened as user {user}")));
        facts.extend(rule.guard.iter().map(ToString::to_string));
        format!("  owns {}: {}", rule.resource, facts.join("; "))
    }

    fn secret_lines(&self, secret: &Secret) -> Vec<String> {
        let mut lines = vec![format!("  seen by {}", enumerate(&secret.readers))];
        let others: Vec<_> = self.domains.keys().filter(|name| !secret.readers.contains(*name)).collect();
        if !others.is_empty() {
            lines.push(format!("  hidden from {}", enumerate(others)));
        }
        lines.extend(self.visit_lines(secret));
        lines.extend(secret.inputs.describe());
        lines.extend(secret.limits.describe());
        if let Some(code) = &secret.code {
            lines.push(format!("  given only to twins whose code is among {} listed files", code.len()));
        }
        if secret.public_addresses {
            lines.push("  its addresses are public: whatever is looked up or stored by its bytes, such as a hash table or a base64 decoding, is not secret, and can give it away".into());
        }
        if secret.public_branches {
            lines.push("  its branches are public: whatever a program learns by comparing its bytes, as any parser or search does, is not secret, and can give all of it away".into());
        } else if !secret.is_by_calls() {
            lines.push("  a program that branches on it stops, except where a summary allows that".into());
        }
        if secret.release.is_empty() && secret.operations.is_empty() {
            lines.push("  nothing computed from it is released".into());
        }
        for summary in self.releases(secret) {
            let name = &summary.name;
            let symbols = |has: fn(&Function) -> bool| {
                summary.functions.iter().filter(move |it| has(it)).flat_map(|it| &it.symbols)
            };
            let releasing = Vec::from_iter(symbols(|it| !it.release.is_empty()));
            if !releasing.is_empty() {
                let readers = secret.released_as.get(name).map(|other| &self.secrets[other].readers);
                let audience = readers.map_or("everyone".into(), enumerate);
                lines.push(format!("  {name} shows {audience} the output of {}", enumerate(releasing)));
            }
            let lengths = BTreeSet::from_iter(symbols(|it| !it.public.is_empty()));
            if !lengths.is_empty() {
                lines.push(format!("  {name} lets everyone see lengths from {}", enumerate(lengths)));
            }
            let branching = BTreeSet::from_iter(symbols(Function::allows_branches));
            if !branching.is_empty() {
                lines.push(format!("  {name} lets {} branch on it", enumerate(branching)));
            }
            if !summary.keys.is_empty() {
                lines.push(format!("  {} allows only {} keys", summary.name, enumerate(&summary.keys)));
            }
            lines.push(format!("  {} is said by its author to be safe because:", summary.name));
            let paragraph = textwrap::Options::new(100).initial_indent("      ").subsequent_indent("      ");
            lines.push(textwrap::fill(summary.why.trim(), paragraph));
        }
        lines
    }

    pub(crate) fn releases(&self, secret: &Secret) -> impl Iterator<Item = &Summary> {
        self.summaries.iter().filter(|summary| secret.release.contains(&summary.name))
    }

    fn secret_warnings(&self, name: &str, secret: &Secret) -> Vec<String> {
        let mut warnings = Vec::new();
        let sources: Vec<_> = self.rules.iter().filter(|rule| rule.secret.as_deref() == Some(name)).collect();
        let is_output =
            self.secrets.values().any(|other| other.released_as.values().any(|output| output == name));
        let is_apart = |output: &&String| self.secrets[*output].readers.is_disjoint(&secret.readers);
        warnings.extend(secret.released_as.values().filter(is_apart).map(|output| {
            format!("no reader of {name} may read {output}, so nowhere can one become the other")
        }));
        if sources.is_empty() && secret.inputs.is_empty() && !is_output {
            warnings.push(format!("no rule has `secret: {name}`, so it protects nothing"));
        } else {
            warnings.extend(crate::code::warning(name, secret, &self.home));
        }
        warnings.extend(self.limit_warnings(name, secret));
        if secret.readers.len() == self.domains.len() && self.domains.len() > 1 {
            warnings.push(format!("every domain may read {name}"));
        }
        let is_mute = secret.release.is_empty() && secret.operations.is_empty();
        let keys = sources.iter().filter(|rule| rule.format == Format::PrivateKey && is_mute);
        warnings.extend(keys.map(|Rule { resource, .. }| {
            format!("no signature by {resource} can leave; add `release: [sign]` to {name} to allow it")
        }));
        warnings
    }

    fn rule_warnings(&self, rule: &Rule) -> Vec<String> {
        let mut warnings = Vec::new();
        let resource = &rule.resource;
        let mut secret_rules = self.rules.iter().filter(|other| other.secret.is_some());
        if rule.secret.is_none()
            && rule.guard.is_none()
            && let Some(wider) = secret_rules.find(|other| !resource.compare(&other.resource).only_left)
        {
            warnings
                .push(format!("{resource} never applies, because the secret rule {} wins", wider.resource));
        }
        if rule.path().is_some_and(|glob| Path::new(glob.as_str()).is_dir()) {
            warnings.push(format!("{resource} is a directory here; write {resource}/** to cover its files"));
        }
        if rule.owner != self.home && !rule.write && !rule.accepts.is_empty() {
            warnings.push(format!(
                "{resource} accepts secrets, but visitors cannot write to it; add `write: true`"
            ));
        }
        let is_unaccepted = rule.secret.as_ref().is_some_and(|secret| !rule.accepts.contains(secret));
        if rule.write && rule.path().is_some() && is_unaccepted {
            warnings.push(format!("visitors may overwrite the secret in {resource}"));
        }
        warnings
    }
}
