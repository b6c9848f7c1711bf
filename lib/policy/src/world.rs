//! `default: deny`, and the `allow` list of what a process may still use at home without a rule.

use serde::{Deserialize, Serialize};
use yaml::{Fields, Node, Result};

use crate::fields::ALLOWANCE;
use crate::socket::Address;
use crate::{Resource, Role, Rule, View};

/// Something of home's that the kernel serves directly.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allowance {
    pub resource: Resource,
    pub write: bool,
}

/// What a call does to a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Use {
    /// It learns attributes alone.
    Look,
    Read,
    Write,
}

/// `None` if the world is open.
pub(crate) fn parse(policy: &Fields) -> Result<Option<Vec<Allowance>>> {
    let is_closed =
        policy.optional("default", |node| node.choice("default", &[("allow", false), ("deny", true)]))?;
    match (is_closed, policy.get("allow")) {
        (Some(true), _) => policy.each("allow", allowance).map(Some),
        (None, Some(list)) => Err(list.error("`allow` confines nothing by itself", "add `default: deny`")),
        _ => Ok(None),
    }
}

fn allowance(node: &Node) -> Result<Allowance> {
    let fields = ALLOWANCE.read(node)?;
    match (Resource::parse(node, &fields)?, fields.get("write")) {
        (Resource::Socket(..), Some(write)) => Err(write.error("here `write` is for files", "remove it")),
        (resource, _) => Ok(Allowance { resource, write: fields.flag("write")? }),
    }
}

impl View {
    /// For a path that has no links and no rule. Whatever lies on the way to a listed one may be looked at.
    pub fn allows_path(&self, path: &[u8], what: Use) -> bool {
        let Some(allowed) = &self.allowed else { return true };
        let directory = path.strip_suffix(b"/").unwrap_or(path);
        let allows = |Allowance { resource, write }: &Allowance| {
            matches!(resource, Resource::Path(glob) if glob.matches(path) && (*write || what != Use::Write)
                || what == Use::Look && glob.may_match_inside(directory))
        };
        allowed.iter().any(allows)
            || what == Use::Look
                && self.rules.iter().filter_map(Rule::path).any(|glob| glob.may_match_inside(directory))
    }

    /// For a `struct sockaddr` that has no rule: how a policy would spell it, and whether it is allowed.
    pub fn allows_socket(&self, role: Role, socket_type: i32, sockaddr: &[u8]) -> Option<(String, bool)> {
        let address = Address::decode(role, socket_type, sockaddr)?;
        let allows = |Allowance { resource, .. }: &Allowance| matches!(resource, Resource::Socket(its, endpoint) if *its == role && endpoint.matches(&address));
        let spelling = match &address {
            Address::Inet(point) => point.to_string(),
            Address::Unix(name) => format!("unix:{}", String::from_utf8_lossy(name)),
        };
        Some((spelling, self.allowed.as_ref().is_none_or(|allowed| allowed.iter().any(allows))))
    }
}
