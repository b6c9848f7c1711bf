//! From YAML to a checked [`Policy`].

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use strum::VariantNames;
use summary::{Operation, Summary};
use yaml::{Entry, Fields, Node, Place, Result, enumerate};

use crate::fields::{INCLUDED, POLICY, RELEASE, RULE, SECRET};
use crate::glob::path_pattern;
use crate::include::{self, Part};
use crate::names::{declared, new_name};
use crate::rule::by_precedence;
use crate::visits::is_password;
use crate::{
    Access, CREATOR, Format, Glob, Inputs, MAX_READABLE_SECRETS, Policy, Resource, Rule, Secret, Sources,
    Visits,
};

pub fn policy(root: &Node, sources: &Sources) -> Result<Policy> {
    let fields = POLICY.read(root)?;
    fields.version(1)?;
    let mut policy = Policy {
        home: String::new(),
        cpu: fields.optional("cpu", crate::Baseline::parse)?,
        domains: BTreeMap::new(),
        secrets: BTreeMap::new(),
        rules: Vec::new(),
        summaries: Summary::shipped()?,
        allowed: crate::world::parse(&fields)?,
    };
    fields.require("domains", "an entry for each party")?;
    let home = fields.require("home", "the domain where programs start")?;
    let parts = include::parts(&fields, sources)?;
    let mut files = vec![(fields, Path::new(""))];
    for Part { root, folder } in &parts {
        files.push((INCLUDED.read(root)?, folder));
    }

    for (entry, _) in declarations(&files, "domains")? {
        policy.add_domain(entry)?;
    }
    policy.home = policy.domain(home)?;
    let secrets = declarations(&files, "secrets")?;
    let names = secrets.iter().map(|(entry, _)| (entry.name.to_string(), ())).collect();
    for &(entry, folder) in &secrets {
        policy.add_secret(entry, &names, sources, folder)?;
    }
    let mut rules = Vec::new();
    for (fields, _) in &files {
        rules.extend(fields.each("resources", |node| Ok((node.place.clone(), policy.rule(node)?)))?);
    }
    policy.check_calls(&Vec::from_iter(secrets.iter().map(|&(entry, _)| entry)), &rules)?;
    policy.check_key_sources(&rules)?;
    check_fallbacks(&rules)?;
    policy.rules = by_precedence(rules)?;
    Ok(policy)
}

/// The entries under one heading in all the files, each with its file's folder. No name may repeat.
fn declarations<'a>(files: &[(Fields<'a>, &'a Path)], heading: &str) -> Result<Vec<(&'a Entry, &'a Path)>> {
    let mut all: Vec<(&Entry, &Path)> = Vec::new();
    for (fields, folder) in files {
        for entry @ Entry { name, place, .. } in fields.optional(heading, Node::entries)?.unwrap_or_default()
        {
            if let Some((earlier, _)) = all.iter().find(|(earlier, _)| earlier.name == *name) {
                let cause = format!("{name} is already declared on {}", earlier.place.seen_from(place));
                return Err(place.error(cause, "rename one, or keep one of the two"));
            }
            all.push((entry, folder));
        }
    }
    Ok(all)
}

impl Policy {
    fn add_secret(
        &mut self,
        entry: &Entry,
        all: &BTreeMap<String, ()>,
        sources: &Sources,
        folder: &Path,
    ) -> Result<()> {
        let name = new_name(entry)?;
        let fields = SECRET.read(&entry.value)?;
        let owner = self.domain(fields.require("owner", "the domain that it belongs to")?)?;
        let mut readers = BTreeSet::from_iter(distinct(&fields, "readers", |node| self.domain(node))?);
        readers.insert(owner.clone());
        for reader in &readers {
            if self.secrets.values().filter(|s| s.readers.contains(reader)).count() == MAX_READABLE_SECRETS {
                return Err(entry.place.error(
                    format!("{name} makes more than {MAX_READABLE_SECRETS} secrets that {reader} may read"),
                    "let resources with the same readers and releases share one secret",
                ));
            }
        }
        let mut released_as = BTreeMap::new();
        let listed = distinct(&fields, "release", |node| {
            if node.is_text() && Operation::named(node.text()?).is_some() {
                return node.text().map(str::to_owned);
            }
            if node.is_text() {
                return self.add_summary(node, sources, folder);
            }
            let fields = RELEASE.read(node)?;
            let summary =
                self.add_summary(fields.require("summary", "a summary's name or path")?, sources, folder)?;
            released_as.extend(
                fields.optional("as", |node| declared(node, "secret", all))?.map(|to| (summary.clone(), to)),
            );
            Ok(summary)
        })?;
        let operations = BTreeSet::from_iter(listed.iter().filter_map(|name| Operation::named(name)));
        let summaries = |name: String| match Operation::named(&name) {
            Some(operation) => self.summaries_of(operation).cloned().collect(),
            None => vec![name],
        };
        let release = Vec::from_iter(BTreeSet::from_iter(listed.into_iter().flat_map(summaries)));
        let home_reads = readers.contains(&self.home);
        let mut secret = Secret {
            owner,
            readers,
            visits: Visits::parse(&fields, &self.home, home_reads)?,
            operations,
            offers: Vec::new(),
            release,
            released_as,
            public_addresses: is_public(&fields, "addresses")?,
            public_branches: is_public(&fields, "branches")?,
            inputs: Inputs::parse(&name, &fields, self, home_reads)?,
            limits: self.limits(&fields)?,
            code: fields.optional("code", crate::code::parse)?,
        };
        self.settle_visits(&name, &fields, &mut secret)?;
        self.secrets.insert(name, secret);
        Ok(())
    }

    /// A user's summary goes by its path from the policy's directory, so two folders may use one file name.
    fn add_summary(&mut self, node: &Node, sources: &Sources, folder: &Path) -> Result<String> {
        let written = node.text()?;
        let is_path =
            written.starts_with(['.', '/']) || written.ends_with(".yaml") || written.ends_with(".yml");
        let name = &if is_path && !folder.as_os_str().is_empty() {
            folder.join(written.trim_start_matches("./")).display().to_string()
        } else {
            written.to_owned()
        };
        if self.summaries.iter().all(|summary| summary.name != *name) {
            if !is_path {
                let known = enumerate(self.summaries.iter().filter(|s| !s.always).map(|s| &s.name));
                return Err(node.error(
                    format!("unknown summary {name:?}"),
                    format!(
                        "choose from {}, {known}, or give the path of your own, such as ./mine.yaml",
                        Operation::ALL.map(Operation::name).join(", ")
                    ),
                ));
            }
            let path = sources.directory().join(name.trim_start_matches("./"));
            if sources.real_path(&path).is_none() {
                let cause = format!("there is no summary file {}", path.display());
                return Err(node.error(cause, "give its path from this file's directory"));
            }
            self.summaries.push(Summary::parse(name, &path.to_string_lossy(), &sources.text(&path)?)?);
        }
        Ok(name.to_owned())
    }

    fn rule(&self, node: &Node) -> Result<Rule> {
        let fields = RULE.read(node)?;
        let resource = Resource::parse(node, &fields)?;
        let owner = match fields.require("owner", "the domain that holds the resource")? {
            node if node.text()? == CREATOR => CREATOR.to_owned(),
            node => self.domain(node)?,
        };
        // A socket that cannot send is of little use, and its rule already lets visitors reach the other end.
        let is_socket = matches!(resource, Resource::Socket(..));
        let mut rule = Rule::new(resource, owner);
        rule.secret = fields.optional("secret", |node| self.secret_read_by(&rule.owner, node))?;
        rule.accepts = distinct(&fields, "accepts", |node| self.secret_read_by(&rule.owner, node))?;
        rule.accepts.sort();
        rule.write = fields.optional("write", Node::boolean)?.unwrap_or(is_socket);
        rule.user = fields.optional("user", Node::text)?.map(str::to_owned);
        rule.access =
            fields.optional("access", |node| self.access(node, &rule))?.unwrap_or(self.default_access(&rule));
        rule.at = fields.optional("at", |node| self.at(node, &rule))?;
        rule.fallback = fields.optional("fallback", |node| self.fallback(node, &rule))?;
        rule.guard = fields.optional("guard", |node| self.guard(node, &rule).map(Box::new))?;
        rule.format = fields.optional("format", |node| format(node, &rule))?.unwrap_or_default();
        rule.fields = secret_fields(&fields, rule.format)?;
        rule.expose_private_keys =
            fields.optional("expose_private_keys", |node| exposes_keys(node, &rule))?.unwrap_or_default();
        rule.sample_for_copies =
            fields.optional("sample_for_copies", |node| is_sampled(node, &rule))?.unwrap_or_default();
        rule.password = fields.optional("password", |node| password(node, &rule))?;
        rule.token = fields.optional("token", |node| self.token(node, &rule))?;
        Ok(rule)
    }

    fn token(&self, node: &Node, rule: &Rule) -> Result<String> {
        match node.text()? {
            _ if rule.format != Format::PrivateKey || rule.password.is_some() => Err(node.error(
                "`token` is for a key that has no file",
                "give `format: private-key`, and no `password`",
            )),
            _ if !rule.secret.iter().all(|name| self.secrets[name].is_by_calls()) => Err(node.error(
                "a key in a token can be used only by calls",
                "remove `visits: process`, and keep it from home",
            )),
            path if path.starts_with('/') => Ok(path.to_owned()),
            // It is not shown, in case it is a URI with a PIN.
            _ => Err(node.error(
                "`token` is not an absolute path",
                "name the PKCS#11 module, and put the URI in the file",
            )),
        }
    }

    /// A release that is safe only for some algorithms needs every key to be looked at.
    fn check_key_sources(&self, rules: &[(Place, Rule)]) -> Result<()> {
        let is_unchecked = |rule: &Rule| rule.format != Format::PrivateKey && !is_password(rule, rules);
        for (place, rule) in rules.iter().filter(|(_, rule)| is_unchecked(rule)) {
            let mut releases = rule.secret.iter().flat_map(|name| self.releases(&self.secrets[name]));
            if let Some(summary) = releases.find(|summary| !summary.keys.is_empty()) {
                let cause = format!(
                    "{} is safe only for some keys, and {} is not checked",
                    summary.name, rule.resource
                );
                return Err(place.error(cause, "add `format: private-key`"));
            }
        }
        Ok(())
    }

    fn access(&self, node: &Node, rule: &Rule) -> Result<Access> {
        let home = &self.home;
        let hidden = rule.accepts.iter().find(|&secret| !self.secrets[secret].readers.contains(home));
        let stays_away =
            |name: &String| !self.secrets[name].is_by_calls() && !self.secrets[name].readers.contains(home);
        let choices = [("migrate", Access::Migrate), ("forward", Access::Forward), ("deny", Access::Deny)];
        match node.choice("access", &choices)? {
            Access::Forward if rule.secret.as_ref().is_some_and(stays_away) => {
                let cause = "`access: forward` would send the secret to home";
                Err(node.error(cause, "remove `access` or `secret`"))
            }
            Access::Forward if rule.owner == CREATOR => {
                Err(node.error("`access: forward` needs to know where to", "name a domain as the owner"))
            }
            Access::Forward if let Some(secret) = hidden => Err(node.error(
                format!("`access: forward` passes all data through {home}, which may not read {secret}"),
                "remove `access`, or take that secret out of `accepts`",
            )),
            access => Ok(access),
        }
    }

    /// The rule's pattern, with the given path in place of its part before any wildcard.
    fn at(&self, node: &Node, rule: &Rule) -> Result<Glob> {
        let Some(named) = rule.path() else {
            return Err(node.error("`at` is for files", "remove it"));
        };
        if rule.owner == self.home || rule.owner == CREATOR {
            // Programs could open the file there by its real name, which no rule would cover.
            return Err(node.error("`at` is for another host than home's", "put the real path in `path`"));
        }
        let (text, wild) = (node.text()?, &named.as_str()[named.fixed_part().len()..]);
        let bad = |remedy| node.error(format!("bad path {text:?}"), remedy);
        let fixed = text.strip_suffix(wild).unwrap_or(text);
        if fixed.contains('*') || wild.is_empty() && fixed.ends_with('/') {
            return Err(bad("give what stands for `path` up to its first wildcard: a file or a directory"));
        }
        path_pattern(&format!("{fixed}{wild}")).map_err(bad)
    }

    fn fallback(&self, node: &Node, rule: &Rule) -> Result<String> {
        match node.text()? {
            _ if rule.path().is_none() || rule.owner == self.home => {
                Err(node.error("`fallback` is for a peer's files", "remove it"))
            }
            path if path.starts_with('/') && !path.contains('\0') => Ok(path.to_owned()),
            path => Err(node.error(format!("bad path {path:?}"), "give the absolute path of a file at home")),
        }
    }

    pub(crate) fn domain(&self, node: &Node) -> Result<String> {
        declared(node, "domain", &self.domains)
    }

    fn secret_read_by(&self, domain: &str, node: &Node) -> Result<String> {
        let name = declared(node, "secret", &self.secrets)?;
        // Whether a creator may read it is judged when it opens the resource.
        if domain != CREATOR && !self.secrets[&name].readers.contains(domain) {
            return Err(node.error(
                format!("{domain} owns this resource but may not read {name}"),
                format!("change the rule's owner, or add {domain} to the secret's `readers`"),
            ));
        }
        Ok(name)
    }
}

/// A fallback is opened as an ordinary file of home's.
fn check_fallbacks(rules: &[(Place, Rule)]) -> Result<()> {
    for (place, fallback) in rules.iter().filter_map(|(place, rule)| Some((place, rule.fallback.as_ref()?))) {
        let path = crate::normalise(fallback.as_bytes());
        if let Some(glob) = rules.iter().filter_map(|(_, rule)| rule.path()).find(|glob| glob.matches(&path))
        {
            let cause = format!("the fallback {fallback} is under the rule for {glob}");
            return Err(place.error(cause, "keep it where no rule applies"));
        }
    }
    Ok(())
}

/// Reads a list of names in which none repeats.
fn distinct(
    fields: &Fields,
    field: &str,
    mut read: impl FnMut(&Node) -> Result<String>,
) -> Result<Vec<String>> {
    let mut seen = BTreeSet::new();
    fields.each(field, |node| match read(node)? {
        name if seen.insert(name.clone()) => Ok(name),
        name => Err(node.error(format!("`{field}` lists {name} twice"), "remove one")),
    })
}

fn is_public(fields: &Fields, field: &str) -> Result<bool> {
    let Some(node) = fields.get(field) else { return Ok(false) };
    match node.text()? {
        "public" => Ok(true),
        "secret" => Ok(false),
        other => {
            Err(node.error(format!("unknown choice {other:?} for `{field}`"), "there are secret and public"))
        }
    }
}

fn exposes_keys(node: &Node, rule: &Rule) -> Result<bool> {
    match node.boolean()? {
        true if rule.path().is_none() => Err(node.error("`expose_private_keys` is for files", "remove it")),
        true if rule.secret.is_some() => Err(node
            .error("`secret` hides the keys that `expose_private_keys` would show", "remove one of the two")),
        exposes => Ok(exposes),
    }
}

fn is_sampled(node: &Node, rule: &Rule) -> Result<bool> {
    match node.boolean()? {
        true if rule.path().is_none() || rule.secret.is_none() => {
            Err(node.error("`sample_for_copies` is for secret files", "move it to their rule"))
        }
        is_sampled => Ok(is_sampled),
    }
}

fn password(node: &Node, rule: &Rule) -> Result<String> {
    // It is not shown, in case it is the password itself.
    match node.text()? {
        _ if rule.format != Format::PrivateKey => {
            Err(node.error("`password` is for an encrypted key", "add `format: private-key`, or remove it"))
        }
        path if path.starts_with('/') => Ok(path.to_owned()),
        _ => Err(node.error("`password` is not an absolute path", "name the file that holds the password")),
    }
}

fn format(node: &Node, rule: &Rule) -> Result<Format> {
    let name = node.text()?;
    match name.parse().ok() {
        None => {
            let known = enumerate(Format::VARIANTS);
            Err(node.error(format!("unknown format {name:?}"), format!("there are {known}")))
        }
        _ if rule.secret.is_none() => {
            Err(node.error("`format` without `secret` labels nothing", "add `secret:`, or remove `format`"))
        }
        Some(Format::Raw) => Ok(Format::Raw),
        Some(Format::Lines) if rule.path().is_some() && !rule.accepts.is_empty() => Err(node.error(
            "a secret that was written to a file of `lines` would show its line ends",
            "remove `accepts` or `format`",
        )),
        Some(Format::Lines) => Ok(Format::Lines),
        _ if rule.path().is_none() => {
            Err(node
                .error(format!("`format: {name}` is for files"), "remove it to label every byte received"))
        }
        _ if !rule.accepts.is_empty() => Err(node
            .error(format!("secrets may not be written to a {name} file"), "remove `accepts` or `format`")),
        Some(format) => Ok(format),
    }
}

fn secret_fields(rule: &Fields, format: Format) -> Result<Vec<String>> {
    let names = distinct(rule, "fields", |node| match node.text()?.trim() {
        "" => Err(node.error("a field has no name", "give the name whose value is secret")),
        name => Ok(name.to_owned()),
    })?;
    match (matches!(format, Format::Ini | Format::Env | Format::Json), rule.get("fields"), rule.get("format"))
    {
        (true, _, Some(node)) if names.is_empty() => Err(node.error(
            format!("`format: {format}` does not say which values are secret"),
            "list their names in `fields:`",
        )),
        (false, Some(node), _) => Err(node.error(
            "`fields` is for a file of named values",
            "add `format:` with ini, env or json, or remove it",
        )),
        _ => Ok(names),
    }
}
