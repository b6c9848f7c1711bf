//! Which domain a call's resource belongs to.
//!
//! A rule applies to a path if it matches the name as given, made absolute, or what that name leads
//! to on this host. Only home can resolve names, so it sends its findings along as a `Resolution`.

use std::os::fd::RawFd;

use libc::*;
use policy::{Access, CREATOR, Rule, Use, normalise};
use rustix::fs::CWD;
use syscalls::Family;
use wire::local::Claim;
use wire::local::claim::Intent;

use super::names::{self, LINK_LIMIT};
use super::parents::{self, Obstacle, Settled, ending, has_parent};
use crate::guest::files::{Descriptor, Forwarding};
use crate::guest::served_call::Resolution;
use crate::guest::{Process, Task};
use crate::platform::sys::Errno;
use crate::spry::Ask;
use crate::syscall::{Call, Outcome, checks, deny, reload, remote};

/// A resource that a Spry serves.
pub struct Target {
    pub owner: String,
    /// If the call names it by descriptor.
    pub open: Option<(RawFd, Descriptor)>,
    pub resolution: Resolution,
}

impl Target {
    pub fn of_descriptor(call: &Call, fd: RawFd, descriptor: Descriptor) -> Target {
        let resolution = call.resolution.clone().unwrap_or_default();
        Target { owner: descriptor.owner.clone(), open: Some((fd, descriptor)), resolution }
    }

    /// The open resource that a call is on, if any.
    pub fn by_descriptor(process: &Process, call: &Call) -> Option<Target> {
        let (&fd, descriptor) =
            call.effects.fds.iter().find_map(|fd| process.files.descriptors.get_key_value(fd))?;
        Some(Target::of_descriptor(call, fd, descriptor.clone()))
    }

    /// Whether a call is about what a placeholder keeps, and not about its file.
    pub fn is_for_placeholder(&self, call: &Call) -> bool {
        let Some((_, descriptor)) = &self.open else { return false };
        match call.number {
            SYS_close | SYS_dup | SYS_dup2 | SYS_dup3 | SYS_epoll_ctl => true,
            SYS_fcntl => {
                matches!(call.int(1), F_DUPFD | F_DUPFD_CLOEXEC | F_GETFD | F_SETFD | F_GETFL | F_SETFL)
            }
            SYS_ioctl => matches!(call.arguments[1], FIOCLEX | FIONCLEX | FIONBIO),
            SYS_setsockopt | SYS_getsockopt if descriptor.kind.socket_type().is_some() => {
                matches!((call.int(1), call.int(2)), (SOL_SOCKET, SO_RCVTIMEO | SO_SNDTIMEO))
            }
            _ => false,
        }
    }
}

/// At home. `None` for a call that is the kernel's or the runtime's, whose arguments may then have been rewritten.
pub fn route(task: &mut Task, call: &mut Call) -> Outcome<Option<Target>> {
    if task.process.view.is_blank() {
        Ok(None)
    } else if let Some(target) = Target::by_descriptor(&task.process, call) {
        call.forwarding = target.open.as_ref().and_then(|(_, descriptor)| descriptor.forwarding.clone());
        // A twin keeps the data for its own domain's descriptor, and makes the call itself.
        call.forwarding
            .take_if(|to| task.process.migration.errand.as_ref().is_some_and(|it| it.peer == to.owner));
        Ok(Some(target).filter(|target| !target.is_for_placeholder(call)))
    } else if remote::names_address(task, call) {
        remote::route_address(task, call)
    } else if call.effects.paths.is_empty() {
        Ok(None)
    } else {
        route_paths(task, call)
    }
}

fn route_paths(task: &mut Task, call: &mut Call) -> Outcome<Option<Target>> {
    let (mut paths, mut rules, mut names) = (Vec::new(), Vec::new(), Vec::new());
    for argument in call.effects.paths.clone() {
        // A name that cannot be read or placed gets its error from the kernel.
        let Ok(given) = task.process.memory.string(argument.address) else { return Ok(None) };
        let Ok(joined) = names::join(task, argument.dirfd, &given) else { return Ok(None) };
        let starts_there =
            names::served_directory(task, argument.dirfd).is_some() && !given.starts_with(b"/");
        let (path, mut name) = match judged_name(task, call, joined, argument.follow) {
            Err(Obstacle::AtHome) if !starts_there => return Ok(None),
            judged => judged.map_err(|obstacle| parents::end_at(task, obstacle))?,
        };
        name.is_for_runtime |= starts_there;
        rules.push(task.process.view.rule_for_path(&path).cloned());
        paths.push(path);
        names.push((argument.position, name));
    }
    choose_access(task, call, rules.iter().flatten())?;
    let mut owners: Vec<_> = rules.into_iter().map(|rule| Some(rule?.owner)).collect();
    if owners.iter().any(|owner| *owner != owners[0]) {
        return Err(Errno::XDEV.into());
    }
    let Some(mut owner) = owners.swap_remove(0) else {
        checks::keep_secrets_in_place(task, call, &paths)?;
        for (position, Settled { name, .. }) in names.into_iter().filter(|(_, name)| name.is_for_runtime) {
            call.rename(position, [&normalise(&name), ending(&name)].concat());
        }
        return Ok(None);
    };
    if owner == CREATOR {
        owner = creator_of(task, call, &paths)?;
    }
    paths.iter_mut().zip(&names).for_each(|(path, (_, settled))| path.extend(ending(&settled.name)));
    Ok(Some(Target { owner, open: None, resolution: Resolution { paths, ..Resolution::default() } }))
}

/// Refuses a call if any of its rules denies it, and has it forwarded if they all say so.
pub fn choose_access<'a>(
    task: &mut Task,
    call: &mut Call,
    mut rules: impl Iterator<Item = &'a Rule> + Clone,
) -> Outcome<()> {
    if let Some(Rule { resource, owner, .. }) = rules.clone().find(|rule| rule.access == Access::Deny) {
        let reason = format!("the rule for {resource} has `access: deny`; only {owner} can change that");
        return Err(deny(task, reason));
    }
    reload::refuse_barred(task, rules.clone())?;
    if rules.clone().all(|rule| rule.access == Access::Forward && rule.owner != task.process.view.domain) {
        call.forwarding =
            rules.next().map(|rule| Forwarding { owner: rule.owner.clone(), accepts: rule.accepts.clone() });
    }
    Ok(())
}

/// Of a file's names, one that has a rule if any has, and the name for the kernel if none has.
fn judged_name(
    task: &Task,
    call: &Call,
    mut name: Vec<u8>,
    follow: bool,
) -> Result<(Vec<u8>, Settled), Obstacle> {
    let is_on_entry = matches!(call.family, Family::Make | Family::Remove | Family::Rename);
    let mut is_for_runtime = false;
    for _ in 0..LINK_LIMIT {
        let mut settled = parents::settle_parents(task, &name)?;
        is_for_runtime |= settled.is_for_runtime;
        settled.is_for_runtime = is_for_runtime;
        let (given, end) = (names::outside_root(task, &settled.name), ending(&settled.name));
        if task.process.view.rule_for_path(&given).is_some() {
            return Ok((given, settled));
        }
        let follow = follow || end == b"/." || end == b"/" && !is_on_entry;
        let bare = if has_parent(&settled.name) { settled.name.clone() } else { normalise(&settled.name) };
        let resolved = names::resolve_until(task, &bare, follow, !task.process.view.rules.is_empty());
        if !has_parent(&resolved) {
            return Ok((protected_name(task, call, &resolved, follow)?, settled));
        }
        name = [&resolved, end].concat();
    }
    Err(Obstacle::Os(Errno::LOOP))
}

/// The name that a rule of home's has for the file at `path`, which has no links, or else that path.
fn protected_name(task: &Task, call: &Call, path: &[u8], follow: bool) -> Result<Vec<u8>, Obstacle> {
    let (view, own) = (&task.process.view, names::outside_root(task, path));
    let flags = call.opening_flags(&task.process.memory).ok().flatten();
    let reaches = flags.is_some() || call.effects.paths.len() > 1;
    let concerns = |rule: &Rule| (reaches || follow && rule.guard.is_some()) && view.serves(rule);
    if let Some(alias) = checks::secret_name_of(task, path, concerns) {
        return Ok(alias);
    }
    let uses_content = match call.use_of(flags) {
        Use::Look => false,
        Use::Read => flags.is_some(),
        Use::Write => flags.is_some() || follow && call.effects.paths.len() == 1,
    };
    if !uses_content || view.rule_for_path(&own).is_some() {
        return Ok(own);
    }
    Ok(checks::name_by_inode(task, CWD, path, path)?.unwrap_or(own))
}

/// The domain where the program made the call, though it has had to come home for the name.
pub fn origin(task: &Task, call: &Call) -> String {
    let abroad = call.resolution.as_ref().and_then(|resolution| resolution.origin.as_ref());
    abroad.unwrap_or(&task.process.view.domain).clone()
}

/// The domain that made a file, or else the one that is about to open it.
fn creator_of(task: &mut Task, call: &Call, paths: &[Vec<u8>]) -> Outcome<String> {
    let creates = call.opening_flags(&task.process.memory)?.is_some_and(|flags| flags & O_CREAT != 0);
    let intent = match call.family {
        Family::Make => Intent::Create,
        Family::Remove => Intent::Remove,
        _ if creates => Intent::Create,
        _ => Intent::Use,
    };
    let owner = claim(task, &paths[0], origin(task, call), intent)?;
    match paths.get(1) {
        Some(new) if claim(task, new, owner.clone(), Intent::Create)? != owner => Err(Errno::XDEV.into()),
        _ => Ok(owner),
    }
}

fn claim(task: &mut Task, path: &[u8], domain: String, intent: Intent) -> Outcome<String> {
    let claim = Claim { path: path.to_vec(), domain, intent: intent.into() };
    let (reply, _) = remote::consult(task, Ask::Claim(claim), None)?;
    Ok(String::from_utf8_lossy(&reply.data).into_owned())
}
