//! Calls at home on what no rule names. `default: deny` confines them, and a trace lists them.
//!
//! A file is judged by where its name leads, or a link in a listed directory would open up any other.

use std::net::SocketAddr;

use libc::*;
use policy::{Role, Use};
use rustix::net::{getsockname, sockopt};
use syscalls::PathArgument;

use crate::events::{Event, announce};
use crate::guest::Task;
use crate::platform::descriptors::program;
use crate::platform::sys::Errno;
use crate::syscall::remote::{self, family, unix_address};
use crate::syscall::{Call, Detour, Outcome, deny, paths};

/// How many uses a process remembers having traced. Beyond that it may trace one again.
const MOST_REMEMBERED: usize = 4096;

pub fn confine(task: &mut Task, call: &Call) -> Outcome<()> {
    let is_closed = task.process.view.allowed.is_some();
    if !is_closed && !task.process.tracer.is_on {
        return Ok(());
    }
    for argument in &call.effects.paths {
        confine_path(task, call, argument, is_closed)?;
    }
    let role = if call.number == SYS_bind { Role::Listen } else { Role::Connect };
    for range in remote::address_ranges(task, call).iter().filter(|range| !range.is_empty()) {
        match remote::address_at(task, range) {
            Err(errno) if is_closed => return Err(errno.into()),
            address => confine_address(task, call, role, address.unwrap_or_default())?,
        }
    }
    match call.number {
        // The kernel would choose the port.
        SYS_listen
            if let Ok(name) = getsockname(program(call.int(0)))
                && SocketAddr::try_from(name.clone()).is_ok_and(|name| name.port() == 0) =>
        {
            let unbound =
                [&name.address_family().as_raw().to_ne_bytes()[..], &[0; size_of::<sockaddr_in6>()]];
            confine_address(task, call, Role::Listen, unbound.concat())
        }
        SYS_socket if is_closed && !has_listable_addresses(call) => Err(unlistable(task)),
        // Absolute names and links would start somewhere else.
        SYS_openat2
            if is_closed
                && task.process.memory.load::<[u64; 3]>(call.arguments[2])?[2] & RESOLVE_IN_ROOT != 0 =>
        {
            Err(Errno::NOSYS.into())
        }
        SYS_open_by_handle_at if is_closed => Err(unlistable(task)),
        _ => Ok(()),
    }
}

fn confine_path(task: &mut Task, call: &Call, argument: &PathArgument, is_closed: bool) -> Outcome<()> {
    let flags = call.opening_flags(&task.process.memory).ok().flatten();
    let what = call.use_of(flags);
    let name = match paths::absolute(task, argument) {
        Ok(name) => name,
        Err(errno) => return if is_closed { Err(errno.into()) } else { Ok(()) },
    };
    let is_news = !task.process.tracer.uses.contains(&(name.clone(), what));
    if !is_closed && !is_news {
        return Ok(());
    }
    let target = paths::resolve(task, &name, argument.follow);
    let path = as_listed(task, &target);
    // It has that pipe or socket already.
    if path.starts_with(b"/proc/self/fd/") && path.ends_with(b"]") {
        return Ok(());
    }
    let is_allowed = task.process.view.allows_path(&path, what);
    // Programs search for much that is not there, and that needs no listing.
    if what != Use::Write && (is_news || !is_allowed) && is_absent(&target) {
        return if is_allowed { Ok(()) } else { Err(Errno::NOENT.into()) };
    }
    let path = String::from_utf8_lossy(&path);
    if remember_use(task, name, what) {
        let is_new = flags.is_some_and(|flags| flags & O_EXCL != 0);
        announce(task, Event::FileUse { path: &path, what, is_new });
    }
    let write = if what == Use::Write { ", write: true" } else { "" };
    if is_allowed { Ok(()) } else { Err(unlisted(task, &format!("path: {path:?}{write}"))) }
}

fn confine_address(task: &mut Task, call: &Call, role: Role, mut address: Vec<u8>) -> Outcome<()> {
    // Whatever is wrong with the socket, the kernel will say.
    let Ok(kind) = sockopt::socket_type(program(call.int(0))) else { return Ok(()) };
    let is_closed = task.process.view.allowed.is_some();
    if family(&address) == AF_NETLINK || family(&address) == AF_UNSPEC && call.number == SYS_connect {
        return Ok(());
    }
    if let Some(target) = remote::unix_target(task, role, &address) {
        if role == Role::Connect && is_absent(&target) {
            return if is_closed { Err(Errno::NOENT.into()) } else { Ok(()) };
        }
        address = unix_address(&paths::outside_root(task, &target));
    }
    let Some((spelling, is_allowed)) = task.process.view.allows_socket(role, kind.as_raw() as i32, &address)
    else {
        return if is_closed { Err(unlistable(task)) } else { Ok(()) };
    };
    let (field, what) = if role == Role::Listen { ("listen", Use::Read) } else { ("connect", Use::Write) };
    if remember_use(task, spelling.clone().into_bytes(), what) {
        announce(task, Event::AddressUse { field, address: &spelling });
    }
    if is_allowed { Ok(()) } else { Err(unlisted(task, &format!("{field}: {spelling:?}"))) }
}

/// With the process's own directory in `/proc` under the name that does not change.
fn as_listed(task: &Task, target: &[u8]) -> Vec<u8> {
    match target.strip_prefix(format!("/proc/{}", task.process.pid).as_bytes()) {
        Some(rest @ ([] | [b'/', ..])) => paths::outside_root(task, &[b"/proc/self", rest].concat()),
        _ => paths::outside_root(task, target),
    }
}

/// Whether it is new.
fn remember_use(task: &mut Task, name: Vec<u8>, what: Use) -> bool {
    let traced = &mut task.process.tracer.uses;
    if traced.len() == MOST_REMEMBERED {
        traced.clear();
    }
    traced.insert((name, what))
}

fn unlisted(task: &mut Task, entry: &str) -> Detour {
    deny(task, format!("the policy has `default: deny`; add `{{ {entry} }}` under `allow:`"))
}

fn unlistable(task: &mut Task) -> Detour {
    deny(task, "`default: deny` allows only files by name, and TCP, UDP, Unix and netlink sockets")
}

fn is_absent(path: &[u8]) -> bool {
    rustix::fs::lstat(path).err() == Some(Errno::NOENT)
}

fn has_listable_addresses(socket: &Call) -> bool {
    let kind = socket.int(1) & !(SOCK_NONBLOCK | SOCK_CLOEXEC);
    match socket.int(0) {
        AF_UNIX | AF_NETLINK => true,
        AF_INET | AF_INET6 => {
            matches!((kind, socket.int(2)), (SOCK_STREAM, 0 | IPPROTO_TCP) | (SOCK_DGRAM, 0 | IPPROTO_UDP))
        }
        _ => false,
    }
}
