//! `..` in a name, which the kernel takes for the parent of wherever the links before it have led.
//!
//! A call is routed by its name, so each `..` is settled first, by whoever has the directory that it starts in.

use policy::{CREATOR, Rule, normalise};
use wire::local::call::Op;
use wire::local::claim::Intent;
use wire::local::{Claim, Reply};

use super::names;
use crate::guest::Task;
use crate::platform::sys::{self, Errno};
use crate::spry::{self, Ask};
use crate::syscall::remote::{self, OUTAGE};
use crate::syscall::{Detour, deny};

/// An absolute name with no `..`.
pub struct Settled {
    pub name: Vec<u8>,
    /// The name given led through a directory that the kernel at home may not have.
    pub is_for_runtime: bool,
}

/// Why a question about a name has no answer.
pub enum Obstacle {
    /// The name fails in one of home's own directories, and the kernel is to say how.
    AtHome,
    Os(Errno),
    Refused(String),
    /// The domain that was asked, and what went wrong.
    Unanswered(String, anyhow::Error),
}

impl From<Obstacle> for Errno {
    fn from(obstacle: Obstacle) -> Errno {
        match obstacle {
            Obstacle::AtHome => Errno::NOENT,
            Obstacle::Os(errno) => errno,
            Obstacle::Refused(_) => Errno::ACCESS,
            Obstacle::Unanswered(..) => OUTAGE,
        }
    }
}

/// Replaces each `..` in an absolute name. A final slash or dot stays.
pub(super) fn settle_parents(task: &Task, name: &[u8]) -> Result<Settled, Obstacle> {
    let mut settled = Settled { name: Vec::new(), is_for_runtime: false };
    if !has_parent(name) || task.process.view.rules.is_empty() {
        return Ok(Settled { name: name.to_vec(), ..settled });
    }
    for component in name.split(|&byte| byte == b'/').skip(1) {
        if component == b".." {
            go_up(task, &mut settled)?;
            settled.name.extend(b"/.");
        } else {
            settled.name.extend([b"/", component].concat());
        }
    }
    Ok(settled)
}

fn go_up(task: &Task, at: &mut Settled) -> Result<(), Obstacle> {
    let (view, given) = (&task.process.view, normalise(&at.name));
    let above = |name: &[u8]| normalise(&[name, b"/.."].concat());
    let real = names::resolve(task, &given, true);
    let names = [&given, &real].map(|name| names::outside_root(task, name));
    let at_home = rustix::fs::stat([&given[..], b"/."].concat());
    let rule_for = |name: &[u8]| match at_home {
        Ok(_) => view.rule_for_path(name),
        Err(_) => view.rule_for_directory(name),
    };
    let leads_to_a_rule =
        |name: &Vec<u8>| view.rules.iter().filter_map(Rule::path).any(|glob| glob.may_match_inside(name));
    at.name = match (names.iter().find_map(|name| Some((name, rule_for(name)?))), at_home) {
        _ if given == b"/" => given,
        (Some((name, rule)), _) => {
            at.is_for_runtime = true;
            let parent = ask_for_parent(task, rule, name)?;
            let inside =
                parent.strip_prefix(&*task.process.files.root).filter(|it| matches!(it, [] | [b'/', ..]));
            normalise(inside.ok_or(Obstacle::Os(Errno::NOENT))?)
        }
        // Home need not have the directories above a peer's files.
        (None, Err(Errno::NOENT)) if names.iter().any(leads_to_a_rule) => {
            at.is_for_runtime = true;
            above(&real)
        }
        (None, Err(errno)) if at.is_for_runtime => return Err(Obstacle::Os(errno)),
        (None, Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP)) => return Err(Obstacle::AtHome),
        // A rule may know the directory by the links that lead to it.
        _ if real == given || names::resolve(task, &above(&given), true) == above(&real) => above(&given),
        _ => above(&real),
    };
    Ok(())
}

/// Names are not secret, so the process stays at home whatever the rule's `access`.
fn ask_for_parent(task: &Task, rule: &Rule, directory: &[u8]) -> Result<Vec<u8>, Obstacle> {
    let home = &task.process.view.domain;
    let mut owner = rule.owner.clone();
    if owner == CREATOR {
        let claim = Claim { path: directory.to_vec(), domain: home.clone(), intent: Intent::Use.into() };
        owner = String::from_utf8_lossy(&answer(home, Ask::Claim(claim))?.data).into_owned();
    }
    let request = remote::request_to(task, &owner, 0, Op::Parent(directory.to_vec()));
    Ok(answer(&owner, request)?.data)
}

/// Reports an obstacle, as the end of a call.
pub(super) fn end_at(task: &mut Task, obstacle: Obstacle) -> Detour {
    match obstacle {
        Obstacle::Refused(reason) => deny(task, reason),
        Obstacle::Unanswered(domain, error) => remote::unanswered(task, &domain, &error).into(),
        other => Errno::from(other).into(),
    }
}

fn answer(domain: &str, request: Ask) -> Result<Reply, Obstacle> {
    read_answer(domain, spry::reply_to(request, None).map(|(reply, _)| reply))
}

/// What has come of a question to `domain`.
pub fn read_answer(domain: &str, answer: anyhow::Result<Reply>) -> Result<Reply, Obstacle> {
    let reply = answer.map_err(|error| Obstacle::Unanswered(domain.to_owned(), error))?;
    match sys::decode(reply.result) {
        Ok(_) => Ok(reply),
        Err(errno) if reply.refusal.is_empty() => Err(Obstacle::Os(errno)),
        Err(_) => Err(Obstacle::Refused(reply.refusal)),
    }
}

pub(super) fn has_parent(name: &[u8]) -> bool {
    name.split(|&byte| byte == b'/').any(|component| component == b"..")
}

/// The `/` or `/.` that ends a name, and so says that it is a directory's.
pub(super) fn ending(name: &[u8]) -> &'static [u8] {
    let bare = &name[..name.iter().rposition(|&byte| byte != b'/').map_or(0, |last| last + 1)];
    if bare.ends_with(b"/.") {
        b"/."
    } else if name.ends_with(b"/") {
        b"/"
    } else {
        b""
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dots_count_only_as_whole_components() {
        assert!(has_parent(b"/a/../b") && has_parent(b"/a/..") && !has_parent(b"/a/..b/c.."));
        let endings = ["/a", "/a.", "/a//", "/a/.", "/a/.//"].map(|name| ending(name.as_bytes()));
        assert_eq!(endings, ["", "", "/", "/.", "/."].map(str::as_bytes));
    }
}
