//! The policy language: who owns which resources and secrets.
//!
//! A [`Policy`] is the checked file. A [`View`] is what one domain's processes and resource server need
//! of it: no addresses and no keys. `docs/policy.md` is the reference.

#![forbid(unsafe_code)]

mod change;
mod code;
mod cpu;
mod describe;
mod domains;
mod fields;
mod glob;
mod guard;
mod include;
mod inputs;
mod limits;
mod names;
mod overlap;
mod parse;
mod rule;
mod schema;
mod socket;
mod sources;
mod twins;
mod view;
mod visits;
mod world;

use std::collections::BTreeMap;
use std::path::Path;

use summary::Summary;
use yaml::{Result, enumerate};

pub use cpu::Baseline;
pub use domains::{Domain, Host};
pub use fields::json_schema;
pub use glob::{Glob, normalise};
pub use guard::{Act, Guard, Party};
pub use inputs::Inputs;
pub use limits::{Audit, Limits, Peer, Rate};
pub use rule::{Access, Format, LINE_ENDS, Resource, Rule, lines};
pub use socket::{Endpoint, Role};
pub use sources::Sources;
pub use summary::Operation;
pub use twins::Twins;
pub use view::{Secret, View};
pub use visits::{TRIPWIRE, Visits};
pub use world::{Allowance, Use};
pub use yaml::Error;

/// As a rule's owner: whichever domain opens the resource.
pub const CREATOR: &str = "creator";

/// In [`Policy::terms`], a value that agrees with any other.
pub const ANY: &str = "any";

/// A label in memory is one byte: a bit for each secret readable here, and one for foreign bytes.
pub const MAX_READABLE_SECRETS: usize = 7;

#[derive(Clone, Debug)]
pub struct Policy {
    /// Where programs start. It owns whatever no rule names.
    pub home: String,
    pub cpu: Option<Baseline>,
    pub domains: BTreeMap<String, Domain>,
    pub secrets: BTreeMap<String, Secret>,
    /// In order of precedence: the first that matches applies.
    rules: Vec<Rule>,
    summaries: Vec<Summary>,
    allowed: Option<Vec<Allowance>>,
}

impl Policy {
    pub fn load(path: &Path) -> Result<Self> {
        Sources::new(path).load()
    }

    /// What two domains' policies must agree on, as field and value. The rest is each one's own business.
    pub fn terms(&self, a: &str, b: &str) -> BTreeMap<String, String> {
        let mut terms = BTreeMap::from([("home".to_owned(), self.home.clone())]);
        // Home enforces it, on the other's behalf.
        for name in [a, b].into_iter().filter(|&name| name != self.home && self.moves_to(name)) {
            terms.insert(format!("`exclusive` of domain {name}"), self.domains[name].exclusive.to_string());
        }
        for (name, secret) in &self.secrets {
            if [a, b].iter().all(|&domain| domain == self.home || secret.readers.contains(domain)) {
                terms.insert(format!("owner of secret {name}"), secret.owner.clone());
                terms.insert(format!("readers of secret {name}"), enumerate(&secret.readers));
                let visits = if secret.visits == Visits::Process { "process" } else { "call" };
                terms.insert(format!("`visits` of secret {name}"), visits.to_owned());
                // Each reader applies its own copy's releases, and all agree through home.
                if secret.readers.len() > 1 {
                    terms.extend(self.release_terms(name, secret));
                }
            }
        }
        for rule in self.rules.iter().filter(|rule| self.concerns(a, rule) && self.concerns(b, rule)) {
            terms.insert(format!("owner of {}", rule.resource), rule.owner.clone());
            // Either side may deny on its own, and home's own resources are no reason to move.
            let access = match rule.access {
                Access::Migrate if rule.owner != self.home => "migrate",
                Access::Forward if rule.owner != self.home => "forward",
                _ => ANY,
            };
            terms.insert(format!("the `access` of {}", rule.resource), access.to_owned());
            if let Some(secret) = &rule.secret {
                terms.insert(format!("secret of {}", rule.resource), secret.clone());
            }
        }
        terms
    }

    fn release_terms(&self, name: &str, secret: &Secret) -> impl Iterator<Item = (String, String)> {
        let releases = self.releases(secret).map(move |summary| {
            let output = secret.released_as.get(&summary.name).map_or("public", String::as_str);
            let functions = serde_json::to_string(&summary.functions).expect("a summary has no maps");
            (format!("release {} of secret {name}", summary.name), format!("{output}: {functions}"))
        });
        let choices = [("addresses", secret.public_addresses), ("branches", secret.public_branches)];
        let public = choices.into_iter().filter(|(_, is_public)| *is_public);
        releases.chain(public.map(move |(what, _)| (format!("{what} of secret {name}"), "public".to_owned())))
    }

    /// Home routes by every rule. Another domain cares for those that touch its resources or its secrets.
    fn concerns(&self, domain: &str, rule: &Rule) -> bool {
        domain == self.home
            || rule.owner == CREATOR
            || rule.labels().iter().any(|secret| self.secrets[secret].readers.contains(domain))
            || self.rules.iter().any(|own| own.owner == domain && own.resource.compare(&rule.resource).both)
    }

    pub fn view(&self, domain: &str) -> View {
        let mut secrets = self.secrets.clone();
        if secrets.values().any(Secret::is_by_calls) {
            secrets.insert(TRIPWIRE.to_owned(), Secret::tripwire(&self.home));
        }
        let exclusive = self.domains.iter().filter(|(_, domain)| domain.exclusive);
        let watched = self.secrets.iter().filter(|(_, secret)| self.watches(domain, secret));
        View {
            domain: domain.to_owned(),
            home: self.home.clone(),
            cpu: self.cpu.clone(),
            exclusive: exclusive.map(|(name, _)| name.clone()).collect(),
            watched: watched.map(|(name, _)| name.clone()).collect(),
            secrets,
            rules: self.rules.clone(),
            summaries: self.summaries.clone(),
            allowed: self.allowed.clone(),
        }
    }
}
