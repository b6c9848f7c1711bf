//! Calls on a peer's resource while that peer cannot be reached.

use std::os::fd::RawFd;
use std::time::Duration;

use libc::*;
use policy::Rule;
use rustix::event::PollFlags;
use syscalls::Family;
use wire::local::Open;
use wire::local::call::Op;

use super::{adopt, ask};
use crate::guest::files::{Descriptor, Kind};
use crate::guest::{Process, Task};
use crate::platform::descriptors::{poll, program};
use crate::platform::sys::Errno;
use crate::spry::RequestError;
use crate::syscall::{Call, Detour, Outcome, call_name};
use crate::visit;

pub const OUTAGE: Errno = Errno::HOSTDOWN;

impl Call {
    /// Whether it appends to a file that went with a link or a Spry. Only such a file has no position to lose.
    pub(super) fn reopens(&self, fd: RawFd, file: &Descriptor) -> bool {
        let is_log = file.kind == Kind::File && file.flags & (O_ACCMODE | O_APPEND) == O_WRONLY | O_APPEND;
        let is_cut_off = || poll(program(fd), PollFlags::empty(), Some(Duration::ZERO)) == Ok(true);
        matches!(self.number, SYS_write | SYS_writev) && is_log && is_cut_off()
    }
}

/// Opens a file again by its name, for the same descriptor.
pub(super) fn reopen(
    task: &mut Task,
    call: &Call,
    fd: RawFd,
    file: &Descriptor,
    handle: u64,
) -> Outcome<Descriptor> {
    let open = Open { path: file.path.clone(), flags: file.flags, mode: 0 };
    let reply = ask(task, call, handle, Op::Open(open)).map_err(|detour| match detour {
        Detour::Failed(Errno::NOENT) => Errno::STALE.into(),
        other => other,
    })?;
    Ok(adopt(task, call, fd, reply, file.clone()))
}

/// The error for a call whose request to Spry came to nothing. Any but a `RequestError` ends the process.
pub fn unanswered(task: &mut Task, peer: &str, error: &anyhow::Error) -> Errno {
    match error.downcast_ref::<RequestError>().filter(|_| !task.process.is_abroad()) {
        Some(it) => visit::report_outage(task, call_name(task), peer, it.reason.clone()),
        None => visit::abandon(task, error),
    }
    OUTAGE
}

/// Points a call that only reads a file, named as its rule has it, to the rule's `fallback`.
pub fn fall_back(task: &mut Task, call: &mut Call, name: Option<Vec<u8>>) -> Outcome<()> {
    let opening = call.opening_flags(&task.process.memory)?;
    let only_reads = match opening {
        Some(flags) => flags & (O_ACCMODE | O_CREAT | O_TRUNC) == O_RDONLY,
        None => call.family == Family::Stat,
    };
    let rule = name.as_ref().and_then(|name| task.process.view.rule_for_path(name)).filter(|_| only_reads);
    let (Some(Rule { owner, fallback: Some(fallback), .. }), [argument]) = (rule, &call.effects.paths[..])
    else {
        return Err(OUTAGE.into());
    };
    call.rename(argument.position, fallback.clone().into_bytes());
    if let Some(name) = name.filter(|_| opening.is_some()) {
        let file = String::from_utf8_lossy(&name);
        let reason = format!("the fallback for {file} was read; reload the program once {owner} is up");
        let owner = owner.clone();
        task.process.role.home().degradations.add(&owner, Some(&name), reason);
    }
    Ok(())
}

/// At home, after a call on a name has got through to the name's owner.
pub fn note_reached(task: &mut Task, call: &Call, name: &[u8]) {
    let Process { view, role, .. } = &mut *task.process;
    if let Some(rule) = view.rule_for_path(name).filter(|_| call.family == Family::Open) {
        role.home().degradations.reopened(&rule.owner, name);
    }
}
