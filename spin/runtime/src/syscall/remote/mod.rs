//! Taking a call to the Spry that serves its resource: home prepares a `Resolution`, the process moves to the
//! owner unless it is there or the call is forwarded, and the call becomes an operation of `local.proto`.

mod blocking;
mod departure;
mod files;
mod outage;
mod placeholders;
mod shared_buffers;
mod sockets;
mod splice;
mod stand_in;
mod stdin;
mod transfer;

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};

use libc::*;
use rustix::fs::Mode;
use syscalls::Family;
use wire::local::call::Op;
use wire::local::{self, Forward, Reply};

use self::blocking::await_input;
pub use self::blocking::{follow_up, resume_call};
use self::departure::Departure;
pub use self::outage::{OUTAGE, fall_back, note_reached, unanswered};
use self::placeholders::copy_timeouts;
pub use self::placeholders::{control_epoll, disarm, notes_interests, receive_messages};
pub use self::sockets::{
    address_at, address_ranges, family, names_address, route_address, unix_address, unix_target,
};
pub use self::stand_in::hand_back_stand_in;
pub use self::stdin::hand_over_stdin;
pub use self::transfer::payload;
use super::paths::Target;
use super::{Call, Detour, Outcome, call_name, checks, deny};
use crate::guest::files::{Descriptor, Kind, LocalStandIn};
use crate::guest::served_call::{Next, Resolution, Stall};
use crate::guest::{Process, Task};
use crate::platform::sys::{self, Errno};
use crate::platform::tricks::Trick;
use crate::spry::{self, Ask};
use crate::visit;

/// The open resource that a call is on, with what home has worked out for the call.
#[derive(Clone, Copy)]
struct Served<'a> {
    fd: RawFd,
    file: &'a Descriptor,
    resolution: &'a Resolution,
}

/// In a twin, which makes a call only on its own domain's resource, and only once home has done its part.
pub(super) fn serve_in_twin(task: &mut Task, call: &Call, target: &Target) -> Outcome {
    let needs_home = call.family == Family::Accept || sockets::names_unix_path(task, call);
    match answer_without_owner(task, call) {
        Some(outcome) => outcome,
        None if call.family == Family::Relay => Err(Detour::home_for(call)),
        None if target.owner != task.process.view.domain || needs_home && call.resolution.is_none() => {
            Err(Detour::Home(cause(call, target)))
        }
        None => perform(task, call, target),
    }
}

/// At home. The error says that the process must first move to the resource's owner.
pub(super) fn serve(task: &mut Task, call: &Call, mut target: Target) -> Result<Outcome, Departure> {
    if let Some(outcome) = answer_without_owner(task, call) {
        return Ok(outcome);
    }
    if call.family == Family::Relay {
        return Ok(splice::relay(task, call));
    }
    let is_here = stays_for(task, call, &target.owner);
    match prepare(task, call, &mut target) {
        Err(detour) => Ok(Err(detour)),
        Ok(()) if !is_here => Err(Departure { cause: cause(call, &target), target: Box::new(target) }),
        Ok(()) => {
            let outcome = perform(task, call, &target);
            placeholders::conclude_reservation(task, target.resolution.reserved);
            let deferred = std::mem::take(&mut task.process.migration.deferred);
            Ok(blocking::follow_up(task, deferred).map_err(Detour::from).and(outcome))
        }
    }
}

fn stays_for(task: &Task, call: &Call, owner: &str) -> bool {
    owner == task.process.view.domain || call.forwarding.is_some()
}

/// Calls that are refused or ignored whatever the resource, and so are not worth a move.
fn answer_without_owner(task: &mut Task, call: &Call) -> Option<Outcome> {
    Some(Err(match call.number {
        SYS_fadvise64 | SYS_readahead => return Some(Ok(0)),
        _ if call.family == Family::Relay => splice::refuse_relay(task, call)?,
        SYS_ioctl if call.arguments[1] != FIONREAD => Errno::NOTTY.into(),
        SYS_setxattr..=SYS_fremovexattr | SYS_fallocate => Errno::OPNOTSUPP.into(),
        _ if call.family == Family::Exec => deny(task, "a file that a rule names cannot be run"),
        _ => return None,
    }))
}

/// Does home's part. Reserving comes last, so that nothing can fail and leave a number taken.
fn prepare(task: &mut Task, call: &Call, Target { owner, open, resolution }: &mut Target) -> Outcome<()> {
    let moves = !stays_for(task, call, owner);
    match open {
        Some((fd, descriptor)) if moves && is_sure_to_read(task, call, descriptor) => {
            await_input(*fd, resolution.done)?
        }
        Some(_) => {}
        None => resolution.umask = umask(),
    }
    if open.is_some() && sockets::names_address(task, call) {
        resolution.paths = vec![sockets::address(task, call)?];
    }
    shared_buffers::stage(task, call, open.as_ref().map(|(_, descriptor)| descriptor), moves, resolution)?;
    if resolution.socket.is_some() || open.as_ref().is_some_and(|(fd, file)| call.reopens(*fd, file)) {
        let reserved = resolution.reserved.insert(placeholders::reserve(task, owner, O_CLOEXEC)?);
        reserved.replaces = Some(call.int(0));
    } else if let Some(flags) = call.opening_flags(&task.process.memory)? {
        let reserved = resolution.reserved.insert(placeholders::reserve(task, owner, flags)?);
        if let Some((listener, _)) = open {
            // Both are sockets, so this cannot fail.
            let _ = copy_timeouts(*listener, reserved.fd);
        }
    }
    Ok(())
}

/// Whether only input can end the call, as opposed to an error that the owner would give at once.
fn is_sure_to_read(task: &Task, call: &Call, descriptor: &Descriptor) -> bool {
    match descriptor.kind {
        Kind::Listener(_) => call.family == Family::Accept,
        Kind::Socket(_) => {
            matches!(transfer::transfer(task, call), Some(Ok(transfer)) if transfer.awaits_input())
        }
        Kind::File | Kind::Stream => false,
    }
}

/// This domain owns the resource, or the call is forwarded.
fn perform(task: &mut Task, call: &Call, Target { open, resolution, .. }: &Target) -> Outcome {
    match (open, &resolution.socket) {
        (Some((fd, file)), _)
            if let Some(reserved) = resolution.reserved.filter(|it| it.replaces == Some(*fd)) =>
        {
            let file = outage::reopen(task, call, *fd, file, reserved.handle)?;
            on_descriptor(task, call, Served { fd: *fd, file: &file, resolution })
        }
        (Some((fd, file)), _) => on_descriptor(task, call, Served { fd: *fd, file, resolution }),
        (None, Some(socket)) => sockets::on_new_socket(task, call, socket, resolution),
        (None, None) => files::on_name(task, call, resolution),
    }
}

fn on_descriptor(task: &mut Task, call: &Call, served @ Served { fd, file, .. }: Served) -> Outcome {
    if file.kind != Kind::File {
        touch(task, fd);
    }
    let is_directory = file.flags & (O_DIRECTORY | O_PATH | O_ACCMODE) == O_DIRECTORY;
    let outcome = match transfer::transfer(task, call) {
        // Its owner is not asked, since it may have called a key's file a directory.
        Some(Ok(transfer)) if is_directory && !transfer.writes => Err(Errno::ISDIR.into()),
        Some(transfer) => transfer::carry_out(task, call, served, transfer?),
        None => {
            sockets::on_socket(task, call, served).unwrap_or_else(|| files::on_file(task, call, fd, file))
        }
    };
    // A lock is waited for even through a descriptor that does not block.
    if matches!(call.number, SYS_flock | SYS_fcntl) { outcome } else { waiting_on(fd, outcome) }
}

/// If a call is to wait, it does so on this placeholder, whose `O_NONBLOCK` and timeouts then apply.
fn waiting_on<T>(placeholder: RawFd, mut outcome: Outcome<T>) -> Outcome<T> {
    if let Err(Detour::Stall(Stall { next: Next::Wait { fd, .. }, .. })) = &mut outcome {
        *fd = Some(placeholder);
    }
    outcome
}

/// Makes `fd` stand for the file that a reply says is open. A socket is not yet listening, even if `known` is.
fn adopt(task: &mut Task, call: &Call, fd: RawFd, reply: Reply, known: Descriptor) -> Descriptor {
    let keys = &mut task.process.secrets.keys;
    let new: Vec<_> = reply.keys.into_iter().filter(|key| !keys.contains(key)).collect();
    keys.extend(new);
    // A stand-in has come whole, and home's Spry serves it.
    let forwarding = call.forwarding.clone().filter(|_| reply.stand_in.is_none());
    let descriptor = Descriptor {
        owner: forwarding.as_ref().map_or(&task.process.view.domain, |to| &to.owner).clone(),
        forwarding,
        handle: reply.result as u64,
        kind: Kind::new(reply.pollable, known.kind.socket_type()),
        secrets: reply.secrets,
        ..known
    };
    task.process.files.descriptors.insert(fd, descriptor.clone());
    touch(task, fd);
    descriptor
}

/// Notes that a placeholder is to be settled.
pub(super) fn touch(task: &mut Task, fd: RawFd) {
    let touched = &mut task.process.migration.deferred.touched;
    if !touched.contains(&fd) {
        touched.push(fd);
    }
}

/// Has the owner perform an operation. Its refusal is reported, and one that would block stalls.
fn ask(task: &mut Task, call: &Call, handle: u64, op: Op) -> Outcome<Reply> {
    // The owner judges too, but by then it would have seen the bytes.
    if let (Some(to), Op::Write(write)) = (&call.forwarding, &op)
        && let Some(secret) = write.secrets.iter().find(|secret| !to.accepts.contains(secret))
    {
        let reason =
            format!("it would send secret \"{secret}\" to {}; only `accepts:` can allow that", to.owner);
        return Err(deny(task, reason));
    }
    let domain = call.forwarding.as_ref().map_or(&task.process.view.domain, |to| &to.owner).clone();
    ask_of(task, &domain, handle, op)
}

/// The request that has the Spry of `domain` perform an operation.
pub(super) fn request_to(task: &Task, domain: &str, handle: u64, op: Op) -> Ask {
    let call = local::Call { handle, op: Some(op) };
    match domain == task.process.view.domain {
        true => Ask::Call(call),
        false => Ask::Forward(Forward { domain: domain.to_owned(), call: Some(call) }),
    }
}

fn ask_of(task: &mut Task, domain: &str, handle: u64, op: Op) -> Outcome<Reply> {
    // A forked twin that lacks a mapped file must give the visit up now, before a call has a lasting effect.
    task.process.memory.require_files(&(0..u64::MAX));
    task.process.role.if_twin().into_iter().for_each(|twin| twin.has_acted = true);
    if let Some(reply) = stand_in::answer(task, handle, &op) {
        return Ok(reply);
    }
    let opens = matches!(op, Op::Open(_)) && Trick::LocalStandIns.is_on();
    hand_back_stand_in(task);
    let answer = spry::reply_to(request_to(task, domain, handle, op), None);
    let (mut reply, _) = answer.map_err(|error| outage::unanswered(task, domain, &error))?;
    if let Some(file) = reply.stand_in.as_ref().filter(|_| opens)
        && let Some(home) = task.process.role.if_home_mut()
    {
        home.stand_in = Some(LocalStandIn { handle, file: file.clone(), position: 0 });
    }
    if !reply.refusal.is_empty() {
        visit::refuse(task, call_name(task), std::mem::take(&mut reply.refusal));
    }
    let mut secrets = reply.secrets.iter().chain(reply.labelled.iter().flat_map(|run| &run.secrets));
    let Process { sites, view, .. } = &*task.process;
    let objection = |it: &String| sites.objection(it, view).or_else(|| checks::heap_objection(task, it));
    if let Some(reason) = secrets.find_map(objection) {
        return Err(deny(task, reason));
    }
    match (sys::decode(reply.result), reply.wait) {
        (Ok(_), _) => Ok(reply),
        (Err(errno), None) => Err(errno.into()),
        (Err(errno), Some(events)) => Err(Next::Wait { fd: None, events, errno }.into()),
    }
}

/// For an operation whose result is the call's.
fn simple(task: &mut Task, call: &Call, handle: u64, op: Op) -> Outcome {
    Ok(ask(task, call, handle, op)?.result as u64)
}

/// Asks home's Spry something that is not an operation on a resource.
pub(super) fn consult(
    task: &mut Task,
    ask: Ask,
    fd: Option<BorrowedFd>,
) -> Outcome<(Reply, Option<OwnedFd>)> {
    let peer = if let Ask::Reserve(owner) = &ask { owner } else { &task.process.view.domain }.clone();
    let (reply, fd) = spry::reply_to(ask, fd).map_err(|error| outage::unanswered(task, &peer, &error))?;
    sys::decode(reply.result)?;
    Ok((reply, fd))
}

/// For a call that has asked not to wait: a stall is its error.
fn impatient(detour: Detour) -> Detour {
    match detour {
        Detour::Stall(Stall { next: Next::Wait { errno, .. }, .. }) => errno.into(),
        Detour::Stall(_) => Errno::AGAIN.into(),
        other => other,
    }
}

/// For the trace.
fn cause(call: &Call, target: &Target) -> String {
    let name =
        target.open.as_ref().map(|(_, descriptor)| &descriptor.path).or(target.resolution.paths.first());
    let name = name.filter(|name| name.starts_with(b"/"));
    format!("{} {}", call.name(), name.map_or("a socket".into(), |name| String::from_utf8_lossy(name)))
}

fn umask() -> u32 {
    // Reading the mask changes it for a moment, while other threads' calls wait for the process lock.
    let mask = rustix::process::umask(Mode::from_raw_mode(0o077));
    rustix::process::umask(mask);
    mask.bits()
}
