//! Rules, and which of two that overlap applies.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr, VariantNames};
use yaml::{Fields, Node, Place, Result};

use crate::glob::path_pattern;
use crate::overlap::Overlap;
use crate::{CREATOR, Endpoint, Glob, Guard, Role, normalise};

/// Every two rules are compared.
const MAX_RULES: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    pub resource: Resource,
    pub owner: String,
    /// What reads are labelled with.
    pub secret: Option<String>,
    pub format: Format,
    /// The names whose values are secret, in a format that has names.
    pub fields: Vec<String>,
    /// The file that holds the password of an encrypted private key.
    pub password: Option<String>,
    /// The PKCS#11 module that has the keys which its files name.
    pub token: Option<String>,
    /// The secrets whose bytes may be written here, in order.
    pub accepts: Vec<String>,
    /// Whether visitors may change the resource.
    pub write: bool,
    /// Who the owner's Spry acts as: a name or a number.
    pub user: Option<String>,
    pub access: Access,
    /// The same files, as the owner's host names them.
    pub at: Option<Glob>,
    /// The file at home that is read instead while the owner cannot be reached.
    pub fallback: Option<String>,
    pub guard: Option<Box<Guard>>,
    /// Whether a private key in one of its files may be read, though it gets no label.
    pub expose_private_keys: bool,
    /// Whether its secret files are too much text for every line to be sought in other files.
    pub sample_for_copies: bool,
}

/// How a process that is elsewhere uses a resource.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    /// It moves to the owner.
    Migrate,
    /// It stays at home, and the call goes to the owner.
    #[default]
    Forward,
    /// It may not, and nor may one that is there.
    Deny,
}

#[derive(Clone, Debug, derive_more::Display, PartialEq, Eq, Serialize, Deserialize)]
pub enum Resource {
    Path(Glob),
    #[display("{_0} {_1}")]
    Socket(Role, Endpoint),
}

/// Which bytes of a secret resource are labelled.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    EnumString,
    IntoStaticStr,
    VariantNames,
)]
#[strum(serialize_all = "kebab-case")]
pub enum Format {
    /// All of them.
    #[default]
    Raw,
    /// All but line feeds, carriage returns and zeroes.
    Lines,
    /// The base64 characters of each private key.
    PrivateKey,
    /// The values of the rule's `fields`.
    Ini,
    Env,
    Json,
    /// The password on each line.
    Pgpass,
}

/// What [`Format::Lines`] leaves public.
pub const LINE_ENDS: [u8; 3] = *b"\n\r\0";

/// The stretches of a text that [`Format::Lines`] labels.
pub fn lines(text: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let mut next = 0;
    let place = move |line: &[u8]| {
        let start = next;
        next += line.len() + 1;
        start..start + line.len()
    };
    text.split(|byte| LINE_ENDS.contains(byte)).map(place).filter(|line| !line.is_empty())
}

impl Rule {
    /// A rule that only gives a resource to its owner.
    pub(crate) fn new(resource: Resource, owner: String) -> Self {
        Self {
            resource,
            owner,
            secret: None,
            format: Format::Raw,
            fields: Vec::new(),
            password: None,
            token: None,
            accepts: Vec::new(),
            write: false,
            user: None,
            access: Access::default(),
            at: None,
            fallback: None,
            guard: None,
            expose_private_keys: false,
            sample_for_copies: false,
        }
    }

    /// The secrets that the resource may hold: its own, and for a file, whatever may have been written to it.
    pub fn labels(&self) -> BTreeSet<String> {
        let stored = self.accepts.iter().filter(|_| self.path().is_some());
        self.secret.iter().chain(stored).cloned().collect()
    }

    /// Whether its files must not be reached by a name that it lacks.
    pub fn protects(&self) -> bool {
        self.guard.is_some() || self.access == Access::Deny || !self.labels().is_empty()
    }

    pub fn path(&self) -> Option<&Glob> {
        match &self.resource {
            Resource::Path(glob) => Some(glob),
            Resource::Socket(..) => None,
        }
    }

    /// What the owner's host calls a path that this rule matches.
    pub fn place(&self, path: &[u8]) -> Vec<u8> {
        match self.path().zip(self.at.as_ref()) {
            Some((named, at)) => {
                let rest = path.strip_prefix(named.fixed_part().as_bytes()).unwrap_or_default();
                normalise(&[at.fixed_part().as_bytes(), b"/", rest].concat())
            }
            None => path.to_vec(),
        }
    }

    pub(crate) fn on_host(&self) -> Resource {
        self.at.clone().map_or_else(|| self.resource.clone(), Resource::Path)
    }

    /// Whether `at` would give one rule's files a name under the other, or take one away.
    fn is_displaced(&self, other: &Self) -> bool {
        (self.at.is_some() || other.at.is_some())
            && (self.owner == other.owner || [self, other].iter().any(|rule| rule.owner == CREATOR))
            && self.on_host().compare(&other.on_host()) != self.resource.compare(&other.resource)
    }

    /// Why it would matter which of two rules applies, if neither is more specific.
    fn conflict(&self, other: &Self) -> Option<&'static str> {
        if self.owner != other.owner {
            Some("has a different owner")
        } else if (self.access == Access::Deny) != (other.access == Access::Deny) {
            Some("has other access")
        } else if self.secret.is_some() != other.secret.is_some() {
            None
        } else {
            (Self { resource: other.resource.clone(), at: other.at.clone(), ..self.clone() } != *other)
                .then_some("has other settings")
        }
    }
}

impl Resource {
    pub(crate) fn parse(rule: &Node, fields: &Fields) -> Result<Self> {
        let (node, role) = match (fields.get("path"), fields.get("listen"), fields.get("connect")) {
            (Some(node), None, None) => (node, None),
            (None, Some(node), None) => (node, Some(Role::Listen)),
            (None, None, Some(node)) => (node, Some(Role::Connect)),
            (None, None, None) => {
                return Err(rule.error("this rule names no resource", "add `path:`, `listen:` or `connect:`"));
            }
            _ => return Err(rule.error("this rule names more than one resource", "write a rule for each")),
        };
        let text = node.text()?;
        match role {
            None => (path_pattern(text).map(Self::Path))
                .map_err(|remedy| node.error(format!("bad path {text:?}"), remedy)),
            Some(role) => (Endpoint::parse(role, text).map(|endpoint| Self::Socket(role, endpoint)))
                .map_err(|remedy| node.error(format!("bad socket address {text:?}"), remedy)),
        }
    }

    pub(crate) fn compare(&self, other: &Self) -> Overlap {
        match (self, other) {
            (Self::Path(left), Self::Path(right)) => left.compare(right),
            (Self::Socket(role, left), Self::Socket(theirs, right)) if role == theirs => left.compare(right),
            _ => Overlap::DISJOINT,
        }
    }
}

/// Sorts rules so that the first match applies: secret rules first, then each before any that contains it.
/// Fails if the order in the file would decide anything.
pub(crate) fn by_precedence(rules: Vec<(Place, Rule)>) -> Result<Vec<Rule>> {
    if let Some((place, _)) = rules.get(MAX_RULES) {
        let cause = format!("the policy has more than {MAX_RULES} rules");
        return Err(place.error(cause, "let one pattern cover many files"));
    }
    let mut containers = vec![0; rules.len()];
    for (i, (place, rule)) in rules.iter().enumerate() {
        for (j, (there, earlier)) in rules[..i].iter().enumerate() {
            let (this, that) = (&rule.resource, &earlier.resource);
            match this.compare(that) {
                Overlap { both: false, .. } => {}
                Overlap { only_left: false, only_right: false, .. } => {
                    let cause = format!("{this} already has a rule, on {}", there.seen_from(place));
                    return Err(place.error(cause, "keep one of the two"));
                }
                Overlap { only_left: false, .. } => containers[i] += 1,
                Overlap { only_right: false, .. } => containers[j] += 1,
                _ => {
                    if let Some(difference) = rule.conflict(earlier) {
                        return Err(place.error(
                            format!(
                                "{this} overlaps {that} on {}, which {difference}",
                                there.seen_from(place)
                            ),
                            "narrow one, so that it lies inside the other or apart from it",
                        ));
                    }
                }
            }
            if rule.is_displaced(earlier) {
                return Err(place.error(
                    format!("`at` changes how {this} overlaps {that} on {}", there.seen_from(place)),
                    "give both an `at`, so that they nest on the owner's host as their paths do",
                ));
            }
        }
    }
    let mut ranked: Vec<_> = containers.into_iter().zip(rules).collect();
    ranked.sort_by_key(|(containers, (_, rule))| (rule.secret.is_none(), Reverse(*containers)));
    Ok(ranked.into_iter().map(|(_, (_, rule))| rule).collect())
}
