//! What one domain needs of a policy while programs run.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use serde::{Deserialize, Serialize};
use summary::{Offer, Operation, Summary};

use crate::socket::Address;
use crate::{Baseline, CREATOR, Format, Glob, Inputs, Resource, Role, Rule, Visits};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct View {
    /// Whose view this is.
    pub domain: String,
    pub home: String,
    /// What programs keep to, if not all that home's CPU has.
    pub cpu: Option<Baseline>,
    /// A process that visits one of these domains visits no other.
    pub exclusive: BTreeSet<String>,
    /// Spry is asked before each release of one of these secrets, so that it can log or refuse it.
    pub watched: BTreeSet<String>,
    /// With [`TRIPWIRE`](crate::TRIPWIRE), if any is used by calls.
    pub secrets: BTreeMap<String, Secret>,
    /// In order of precedence: the first that matches applies.
    pub rules: Vec<Rule>,
    /// Every shipped summary, and those of the user's that a secret lists.
    pub summaries: Vec<Summary>,
    /// Under `default: deny`, all that a process may use besides what the rules name.
    pub allowed: Option<Vec<crate::Allowance>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secret {
    pub owner: String,
    /// Includes the owner.
    pub readers: BTreeSet<String>,
    pub visits: Visits,
    /// What its owner performs, if it is used by calls.
    pub operations: BTreeSet<Operation>,
    /// The owner's own functions that it runs, likewise.
    pub offers: Vec<Offer>,
    /// Names of summaries, if it is not.
    pub release: Vec<String>,
    /// By summary, the secret that its output becomes, for those whose output is not for everyone.
    pub released_as: BTreeMap<String, String>,
    /// Loads and stores may go wherever its bytes say, which shows in the memory that they touch.
    pub public_addresses: bool,
    /// Control flow may depend on it anywhere, and whatever the program copies in that way has no label.
    pub public_branches: bool,
    pub inputs: Inputs,
    /// Only Spry needs them.
    #[serde(skip)]
    pub limits: crate::Limits,
    /// The code that a twin may have, if it is to be given this. Only Spry needs it.
    #[serde(skip)]
    pub code: Option<crate::code::Digests>,
}

/// Takes only the bytes that it has left.
struct Expected<'a>(&'a [u8]);

impl io::Write for Expected<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 = self.0.strip_prefix(bytes).ok_or(io::ErrorKind::InvalidData)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl View {
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("every map in a view has string keys")
    }

    pub fn from_json(json: &str) -> Result<Self, serde_json::Error> {
        serde_json::from_str(json)
    }

    /// Whether `to_json` would give just this text. That is much quicker to tell than the text is to parse.
    pub fn has_json(&self, json: &str) -> bool {
        let mut rest = Expected(json.as_bytes());
        serde_json::to_writer(&mut rest, self).is_ok() && rest.0.is_empty()
    }

    /// The rule for an absolute, normalised path: a secret rule if one matches, otherwise the most specific.
    pub fn rule_for_path(&self, path: &[u8]) -> Option<&Rule> {
        self.rules.iter().find(|rule| rule.path().is_some_and(|glob| glob.matches(path)))
    }

    /// The same for a directory, or else a rule whose wildcards may match something inside it.
    pub fn rule_for_directory(&self, path: &[u8]) -> Option<&Rule> {
        let is_inside =
            |glob: &Glob| path.starts_with(glob.fixed_part().as_bytes()) && glob.may_match_inside(path);
        self.rule_for_path(path).or_else(|| self.rules.iter().find(|rule| rule.path().is_some_and(is_inside)))
    }

    /// The rule for binding or connecting a socket to a `struct sockaddr`. Make a Unix path absolute first.
    pub fn rule_for_socket(&self, role: Role, socket_type: i32, sockaddr: &[u8]) -> Option<&Rule> {
        let address = Address::decode(role, socket_type, sockaddr)?;
        self.rules.iter().find(|rule| {
            matches!(&rule.resource, Resource::Socket(its, endpoint) if *its == role && endpoint.matches(&address))
        })
    }

    /// Whether this domain's Spry may be the one to open a rule's resources.
    pub fn serves(&self, rule: &Rule) -> bool {
        rule.owner == self.domain || rule.owner == CREATOR
    }

    /// The same, with this domain's own files named as its host names them.
    pub fn on_host(&self) -> Self {
        let placed = |rule: &Rule| match self.serves(rule) {
            true => Rule { resource: rule.on_host(), at: None, ..rule.clone() },
            false => rule.clone(),
        };
        let mut rules: Vec<_> = self.rules.iter().map(placed).collect();
        // What programs call another domain's files says nothing of a place that `at` names.
        let places: Vec<_> =
            self.rules.iter().filter(|rule| self.serves(rule) && rule.at.is_some()).collect();
        let covers = |rule: &Rule, place: &Rule| !place.on_host().compare(&rule.resource).only_left;
        rules.retain(|rule| self.serves(rule) || !places.iter().any(|place| covers(rule, place)));
        Self { rules, ..self.clone() }
    }

    /// A rule that may label something inside a directory.
    pub fn secret_rule_inside(&self, directory: &[u8]) -> Option<&Rule> {
        let inside = |rule: &&Rule| rule.path().is_some_and(|glob| glob.may_match_inside(directory));
        self.rules.iter().filter(inside).find(|rule| !rule.labels().is_empty())
    }

    /// Whether this domain may read a secret whose line ends are public.
    pub fn has_text(&self) -> bool {
        let is_read = |name: &String| self.secrets[name].readers.contains(&self.domain);
        let mut in_files =
            self.rules.iter().filter(|rule| rule.format == Format::Lines).flat_map(|rule| &rule.secret);
        in_files.any(is_read)
            || self.secrets.iter().any(|(name, it)| is_read(name) && !it.inputs.variables.is_empty())
    }

    pub fn has_creator_rules(&self) -> bool {
        self.rules.iter().any(|rule| rule.owner == CREATOR)
    }

    pub fn is_by_calls(&self, secret: &str) -> bool {
        self.secrets.get(secret).is_some_and(Secret::is_by_calls)
    }

    /// Whether a secret's files that are no keys are passwords for its keys, and not credentials.
    pub fn has_key_passwords(&self, secret: &str) -> bool {
        self.rules.iter().any(|rule| rule.password.is_some() && rule.secret.as_deref() == Some(secret))
    }

    /// The summaries that a secret's owner chose to release it through.
    pub fn releases(&self, secret: &str) -> impl Iterator<Item = &Summary> {
        let names = self.secrets.get(secret).map_or(&[][..], |secret| &secret.release);
        self.summaries.iter().filter(|summary| names.contains(&summary.name))
    }
}
