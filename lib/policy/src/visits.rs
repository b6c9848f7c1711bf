//! `visits:`, which says whether a secret is used by calls or by moving the process, and what follows from that.

use serde::{Deserialize, Serialize};
use summary::{ByCall, Operation, Summary};
use yaml::{Entry, Error, Fields, Node, Place, Result};

use crate::{Access, CREATOR, Format, MAX_READABLE_SECRETS, Policy, Rule, Secret};

/// The label on a stand-in, which a view lists among its secrets. No policy can give a secret this name.
pub const TRIPWIRE: &str = "stand-in key";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Visits {
    /// Programs read a stand-in, and the owner's executor performs each operation. No twin is given it.
    #[default]
    Call,
    /// The process moves to where the secret is.
    Process,
    /// Home may read it, so it is no reason to visit anyone.
    Needless,
}

impl Visits {
    pub(crate) fn parse(fields: &Fields, home: &str, home_reads: bool) -> Result<Self> {
        let choices = [("call", Self::Call), ("process", Self::Process)];
        let chosen = fields.optional("visits", |node| match node.choice("kind of visit", &choices)? {
            Self::Call if home_reads => Err(node.error(
                format!("calls keep a secret from {home}, which may read this one"),
                "remove `visits`, or give the secret to another domain",
            )),
            chosen => Ok(chosen),
        })?;
        Ok(chosen.unwrap_or(if home_reads { Self::Needless } else { Self::Call }))
    }
}

impl Secret {
    pub fn is_by_calls(&self) -> bool {
        self.visits == Visits::Call
    }

    /// Whether its owner performs the operation of this name.
    pub fn releases(&self, operation: &str) -> bool {
        self.operations.iter().any(|it| it.name() == operation)
    }

    /// Whether it is used as a password or the like, where a private key is not.
    fn is_credential(&self) -> bool {
        self.operations.iter().any(|it| it.is_for_credentials()) || !self.offers.is_empty()
    }

    pub(crate) fn tripwire(home: &str) -> Self {
        Self { owner: home.to_owned(), readers: [home.to_owned()].into(), ..Self::default() }
    }
}

impl Policy {
    /// The error for something that calls cannot do. It says what each side would see instead.
    fn needs_process(&self, place: &Place, what: &str, name: &str, secret: &Secret) -> Error {
        let (home, owner) = (&self.home, &secret.owner);
        place.error(
            format!("{what} needs the process to move, and secret {name} is used by calls"),
            format!(
                "add `visits: process` to {name} in both policies: {owner} then sees the process's unlabelled \
                 memory, and a dishonest {home} can extract {name}"
            ),
        )
    }

    /// Turns the summaries that a secret lists into operations, if it is used by calls.
    pub(crate) fn settle_visits(&self, name: &str, fields: &Fields, secret: &mut Secret) -> Result<()> {
        if !secret.is_by_calls() {
            let operations = std::mem::take(&mut secret.operations).into_iter();
            let unserved = operations.filter(|&it| self.summaries_of(it).next().is_none());
            let offering = self.releases(secret).filter(|it| !it.offers.is_empty()).map(|it| &*it.name);
            let mut by_calls_only = unserved.map(|operation| operation.name()).chain(offering);
            return match by_calls_only.next().zip(fields.get("release")) {
                None => Ok(()),
                Some((listed, node)) => Err(node.error(
                    format!("only a call serves {listed}, and secret {name} is not used by calls"),
                    format!("remove `visits: process`, and keep {} from its readers", self.home),
                )),
            };
        }
        let refusal = |field: &str, what: &str| {
            let node: &Node = fields.get(field).expect("the field has been read");
            Err(self.needs_process(&node.place, what, name, secret))
        };
        let (mut operations, mut offered) = (Vec::new(), Vec::new());
        for Summary { name: summary, by_call, offers, .. } in self.releases(secret) {
            offered.extend_from_slice(offers);
            let by_call = by_call.or((!offers.is_empty()).then_some(ByCall::Nothing));
            match by_call.filter(|_| !secret.released_as.contains_key(summary)) {
                Some(ByCall::Operation(operation)) => operations.push(operation),
                Some(ByCall::Nothing) => {}
                None => return refusal("release", &format!("releasing through {summary}")),
            }
        }
        if secret.public_addresses {
            return refusal("addresses", "`addresses: public`");
        }
        if secret.public_branches {
            return refusal("branches", "`branches: public`");
        }
        if let Some(node) = fields.get("code") {
            let remedy =
                "remove it, since no code of home's meets the key; or add `visits: process` in both policies";
            return Err(node.error(format!("`code` binds twins, and secret {name} is used by calls"), remedy));
        }
        secret.operations.extend(operations);
        (secret.offers, secret.release) = (offered, Vec::new());
        let scoped = ["regions", "services"].into_iter().find_map(|field| fields.get(field));
        if let Some(node) = scoped.filter(|_| !secret.operations.contains(&Operation::Sigv4)) {
            return Err(node.error(
                "this limits `aws/sigv4`, which is not released",
                "add that to `release`, or remove this",
            ));
        }
        Ok(())
    }

    /// The shipped summaries that perform an operation inside a process.
    pub(crate) fn summaries_of(&self, operation: Operation) -> impl Iterator<Item = &String> {
        let performs = move |summary: &&Summary| summary.by_call == Some(ByCall::Operation(operation));
        self.summaries.iter().filter(performs).filter(|summary| !summary.is_users()).map(|it| &it.name)
    }

    /// A rule moves the process only if a secret of its own asks for that. A creator's file is where it was made.
    pub(crate) fn default_access(&self, rule: &Rule) -> Access {
        let moves = |name: &String| self.secrets[name].visits == Visits::Process;
        if rule.owner == CREATOR || rule.secret.iter().chain(&rule.accepts).any(moves) {
            Access::Migrate
        } else {
            Access::Forward
        }
    }

    /// Refuses each use of a secret that calls cannot serve. `secrets` has their declarations.
    pub(crate) fn check_calls(&self, secrets: &[&Entry], rules: &[(Place, Rule)]) -> Result<()> {
        let by_calls = |name: &String| self.secrets.get_key_value(name).filter(|(_, it)| it.is_by_calls());
        for Entry { place, name: source, .. } in secrets {
            if let Some((name, secret)) = self.secrets[&**source].released_as.values().find_map(by_calls) {
                return Err(self.needs_process(place, &format!("making {source} into {name}"), name, secret));
            }
        }
        for (place, rule) in rules.iter().filter(|(_, rule)| rule.access != Access::Deny) {
            let resource = &rule.resource;
            if let Some((name, secret)) = rule.accepts.iter().find_map(by_calls) {
                let what = format!("writing {name} to {resource}");
                return Err(self.needs_process(place, &what, name, secret));
            }
            let Some((name, secret)) = rule.secret.as_ref().and_then(by_calls) else { continue };
            let has_passwords =
                rules.iter().any(|(_, key)| key.password.is_some() && key.secret == rule.secret);
            let what = match rule.format {
                Format::Raw | Format::Lines
                    if !is_password(rule, rules) && (!secret.is_credential() || rule.path().is_none()) =>
                {
                    format!(
                        "{resource}, which is not a private key, nor a credential with an operation such as `hmac`,"
                    )
                }
                Format::Raw | Format::Lines if !is_password(rule, rules) && has_passwords => {
                    let cause = format!("{resource} could be taken for the password of a key of {name}");
                    return Err(place.error(cause, "give it a secret of its own"));
                }
                _ if rule.access == Access::Migrate => "`access: migrate`, or `owner: creator`,".into(),
                _ if rule.write => {
                    let cause = format!("a peer that can change part of {resource} can work out the rest");
                    return Err(place.error(cause, "remove `write`"));
                }
                _ => continue,
            };
            return Err(self.needs_process(place, &what, name, secret));
        }
        let at_home = self.secrets.values().filter(|secret| secret.readers.contains(&self.home)).count();
        match secrets.iter().find(|entry| self.secrets[&*entry.name].is_by_calls()) {
            Some(Entry { place, name, .. }) if at_home == MAX_READABLE_SECRETS => Err(place.error(
                format!("{name}'s stand-in needs a label, and {} reads {at_home} secrets already", self.home),
                "let resources with the same readers and releases share one secret",
            )),
            _ => Ok(()),
        }
    }

    /// Whether this policy lets a process move to a domain.
    pub fn moves_to(&self, domain: &str) -> bool {
        let reads = |secret: &Secret| secret.visits == Visits::Process && secret.readers.contains(domain);
        let owns = |rule: &Rule| rule.access == Access::Migrate && rule.owner == domain;
        domain != self.home && (self.secrets.values().any(reads) || self.rules.iter().any(owns))
    }

    /// Whether any process may move from a domain or to it, so that it needs CRIU.
    pub fn needs_criu(&self, domain: &str) -> bool {
        self.moves_to(domain) || domain == self.home && self.domains.keys().any(|peer| self.moves_to(peer))
    }

    /// What each side can see and do, for `spin check`.
    pub(crate) fn visit_lines(&self, secret: &Secret) -> Vec<String> {
        let (home, owner) = (&self.home, &secret.owner);
        let peers = yaml::enumerate(secret.readers.iter().filter(|&reader| reader != home));
        let lines = match secret.visits {
            Visits::Call => vec![
                format!("used by calls, which holds even if {home} or {owner} is hostile"),
                format!("{home} sees {}, and {}", shown(secret), allowed(secret)),
                format!(
                    "{owner} sees each call's input and nothing else of the process, and can only fail a call"
                ),
            ],
            Visits::Process if secret.readers.contains(home) => {
                vec![format!("a process that uses it may move to {peers}, and takes it along")]
            }
            Visits::Process => vec![
                "used by moving the process, which holds only if both sides are honest".to_owned(),
                format!("{home} chooses the code that meets the secret, and so can extract it"),
                format!("{peers} can see all of the process that is not secret, and take it over"),
            ],
            Visits::Needless => vec![format!("programs at {home} hold it themselves, labelled")],
        };
        lines.into_iter().map(|line| format!("  {line}")).collect()
    }
}

fn shown(secret: &Secret) -> &'static str {
    if secret.is_credential() { "its length" } else { "the public key" }
}

/// What home can have the owner do.
fn allowed(secret: &Secret) -> String {
    let can = |operation: &Operation| match operation {
        Operation::Sign if secret.operations.contains(&Operation::Decrypt) => "can have anything signed",
        Operation::Sign => "can have anything signed but nothing decrypted",
        Operation::Decrypt => "can have any RSA-OAEP message decrypted",
        Operation::Hmac => "can have the HMAC of anything",
        Operation::Sigv4 => "can have any AWS request signed, for any date",
        Operation::Scram => "can log in by SCRAM, and test guesses at the password",
    };
    let offers = secret.offers.iter().map(|offer| format!("can have {} run on any input", offer.symbol));
    match Vec::from_iter(secret.operations.iter().map(|it| can(it).to_owned()).chain(offers)) {
        all if all.is_empty() => "can do nothing with the key".to_owned(),
        all => all.join(", and "),
    }
}

/// Whether a rule names the password of another's encrypted key.
pub(crate) fn is_password(rule: &Rule, rules: &[(Place, Rule)]) -> bool {
    let name = rule.resource.to_string();
    rules.iter().any(|(_, key)| key.password.as_ref() == Some(&name))
}
