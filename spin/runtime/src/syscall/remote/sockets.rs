//! Sockets under `listen:` and `connect:` rules.
//!
//! Every socket starts as home's own. When it is bound, connected or sent from for an address that has a
//! rule, the owner makes one like it, and a placeholder takes its number.

use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};

use libc::*;
use policy::{CREATOR, Resource, Role, Rule};
use rustix::net::{self, sockopt};
use wire::local::call::Op;
use wire::local::{Socket, SocketOption};
use wire::sockets::{self, LONGEST_VALUE, SETTINGS};

use super::{Served, adopt, ask, on_descriptor, simple};
use crate::guest::Task;
use crate::guest::files::{Descriptor, Kind};
use crate::guest::served_call::Resolution;
use crate::platform::descriptors::program;
use crate::platform::sys::{Errno, Sys, extent};
use crate::syscall::paths::{self, Target};
use crate::syscall::{Call, Detour, Outcome, deny, emulated};

const FAMILY: usize = size_of::<sa_family_t>();
const LONGEST_ADDRESS: u64 = size_of::<sockaddr_storage>() as u64;

pub(super) fn has_socket_rules(task: &Task) -> bool {
    task.process.view.rules.iter().any(|rule| matches!(rule.resource, Resource::Socket(..)))
}

/// Where the addresses that a call gives are: one, or for `sendmmsg` one for each message. Any may be empty.
pub fn address_ranges(task: &Task, call: &Call) -> Vec<Range<u64>> {
    let range =
        |start: u64, length: u64| extent(start, if start == 0 { 0 } else { length.min(LONGEST_ADDRESS) });
    let of_message = |index: u64| {
        let header = call.arguments[1].wrapping_add(index * size_of::<mmsghdr>() as u64);
        let [start, length]: [u64; 2] = task.process.memory.load(header).ok()?;
        Some(range(start, length & u64::from(u32::MAX)))
    };
    match call.number {
        SYS_bind | SYS_connect => vec![range(call.arguments[1], call.arguments[2])],
        SYS_sendto => vec![range(call.arguments[4], call.arguments[5])],
        SYS_sendmsg => Vec::from_iter(of_message(0)),
        SYS_sendmmsg => (0..call.arguments[2].min(UIO_MAXIOV as u64)).map_while(of_message).collect(),
        _ => Vec::new(),
    }
}

pub(super) fn address_range(task: &Task, call: &Call) -> Range<u64> {
    address_ranges(task, call).into_iter().next().unwrap_or_default()
}

pub fn names_address(task: &Task, call: &Call) -> bool {
    address_ranges(task, call).iter().any(|range| !range.is_empty())
}

/// Such an address may be relative, and only home has the working directory.
pub(super) fn names_unix_path(task: &Task, call: &Call) -> bool {
    task.process.memory.bytes(&address_range(task, call)).is_ok_and(|address| unix_path(&address).is_some())
}

/// The call's address, if it has one, as the owner is to be given it.
pub(super) fn address(task: &Task, call: &Call) -> Sys<Vec<u8>> {
    address_at(task, &address_range(task, call))
}

/// Leaves out whatever the kernel ignores, since labels there went unchecked, and makes a path absolute.
pub fn address_at(task: &Task, range: &Range<u64>) -> Sys<Vec<u8>> {
    if range.is_empty() {
        return Ok(Vec::new());
    }
    let mut address = task.process.memory.bytes(range)?;
    if let Some(path) = unix_path(&address) {
        return Ok(unix_address(&paths::outside_root(task, &paths::place(task, AT_FDCWD, path)?)));
    }
    match family(&address) {
        AF_INET => {
            address.iter_mut().skip(offset_of!(sockaddr_in, sin_zero)).for_each(|padding| *padding = 0)
        }
        // The scope came later, and may be left out.
        AF_INET6 if address.len() >= offset_of!(sockaddr_in6, sin6_scope_id) => {
            address.resize(size_of::<sockaddr_in6>(), 0)
        }
        AF_NETLINK => address.truncate(FAMILY),
        _ => {}
    }
    Ok(address)
}

/// For a call that gives one of home's own sockets an address.
pub fn route_address(task: &mut Task, call: &mut Call) -> Outcome<Option<Target>> {
    let (socket, bind) = (program(call.int(0)), call.number == SYS_bind);
    let sends = !bind && call.number != SYS_connect;
    // Whatever is wrong with the socket or the address, the kernel will say.
    let Some(Ok(kind)) = has_socket_rules(task).then(|| sockopt::socket_type(socket)) else {
        return Ok(None);
    };
    let (kind, domain) = (kind.as_raw() as i32, i32::from(sockopt::socket_domain(socket)?.as_raw()));
    let ruled = address_ranges(task, call).iter().enumerate().find_map(|(index, range)| {
        let mut address = address_at(task, range).ok()?;
        if call.number != SYS_connect && domain == AF_INET && family(&address) == AF_UNSPEC {
            // Here IPv4 takes the address as its own.
            address.get_mut(..FAMILY)?.copy_from_slice(&(AF_INET as sa_family_t).to_ne_bytes());
        }
        Some((index, rule_for_address(task, if bind { Role::Listen } else { Role::Connect }, kind, address)?))
    });
    let Some((index, (rule, address))) = ruled else { return Ok(None) };
    if index > 0 {
        // The kernel sends the messages before this one, and the program calls again for the rest.
        call.arguments[2] = index as u64;
        return Ok(None);
    }
    if sends && kind != SOCK_DGRAM {
        // A stream ignores the address, unless it is to connect there on the way.
        let flags = call.int(if call.number == SYS_sendmsg { 2 } else { 3 });
        return if flags & MSG_FASTOPEN == 0 { Ok(None) } else { Err(Errno::OPNOTSUPP.into()) };
    }
    paths::choose_access(task, call, [&rule].into_iter())?;
    check_unused(task, call, socket, kind, sends)?;
    let owner = if rule.owner == CREATOR { paths::origin(task, call) } else { rule.owner };
    let options = changed_options(socket)?;
    let socket = Socket { family: domain, r#type: kind, address: address.clone(), bind, options, umask: 0 };
    let resolution = Resolution { paths: vec![address], socket: Some(socket), ..Resolution::default() };
    Ok(Some(Target { owner, open: None, resolution }))
}

/// The rule for an address, and the address as that has it.
fn rule_for_address(task: &Task, role: Role, kind: i32, address: Vec<u8>) -> Option<(Rule, Vec<u8>)> {
    let ruled =
        |address: Vec<u8>| Some((task.process.view.rule_for_socket(role, kind, &address)?.clone(), address));
    let linked = || ruled(unix_address(&paths::outside_root(task, &unix_target(task, role, &address)?)));
    ruled(address.clone()).or_else(linked)
}

/// Where the links lead in an address from [`address_at`], if it is a Unix socket's path.
pub fn unix_target(task: &Task, role: Role, address: &[u8]) -> Option<Vec<u8>> {
    let path = unix_path(address)?;
    let inside_root = path.strip_prefix(&*task.process.files.root).unwrap_or(path);
    Some(paths::resolve(task, inside_root, role == Role::Connect))
}

/// A socket can go to its owner only if the program would lose nothing that it has at home.
fn check_unused(task: &mut Task, call: &Call, socket: BorrowedFd, kind: i32, sends: bool) -> Outcome<()> {
    let name = net::getsockname(socket)?;
    let is_bound = match std::net::SocketAddr::try_from(name.clone()) {
        Ok(address) => address.port() != 0,
        Err(_) => name.addr_len() as usize > FAMILY,
    };
    let is_busy =
        kind != SOCK_DGRAM && (net::getpeername(socket).is_ok() || sockopt::socket_acceptconn(socket)?);
    match call.number {
        SYS_bind if is_bound => Err(Errno::INVAL.into()),
        SYS_connect if is_busy => Err(Errno::ISCONN.into()),
        _ if sends && is_bound => Err(deny(
            task,
            "a rule names the address, but the socket is already bound at home; use a socket of its own",
        )),
        _ => Ok(()),
    }
}

/// Makes the owner's socket, and then the call on it. If that fails, the program keeps its own.
pub(super) fn on_new_socket(
    task: &mut Task,
    call: &Call,
    socket: &Socket,
    resolution: &Resolution,
) -> Outcome {
    let (fd, handle) = (call.int(0), resolution.reserved.ok_or(Errno::INVAL)?.handle);
    let reply = ask(task, call, handle, Op::Socket(Socket { umask: resolution.umask, ..socket.clone() }))?;
    let known = Descriptor { kind: Kind::Socket(socket.r#type), flags: O_RDWR, ..Descriptor::default() };
    let file = &adopt(task, call, fd, reply, known);
    let outcome =
        if socket.bind { Ok(0) } else { on_descriptor(task, call, Served { fd, file, resolution }) };
    if let Err(Detour::Failed(_)) = outcome {
        task.process.files.descriptors.remove(&fd);
    }
    outcome
}

/// The address that home worked out, or else the one that the call gives.
pub(super) fn destination(task: &Task, call: &Call, resolution: &Resolution) -> Sys<Vec<u8>> {
    resolution.paths.first().cloned().map_or_else(|| address(task, call), Ok)
}

/// `None` for a call that files have too.
pub(super) fn on_socket(task: &mut Task, call: &Call, served: Served) -> Option<Outcome> {
    let Served { fd, file: socket @ &Descriptor { handle, .. }, resolution } = served;
    Some(match call.number {
        SYS_bind if socket.kind.socket_type().is_none() => Err(Errno::NOTSOCK.into()),
        SYS_bind => Err(Errno::INVAL.into()),
        SYS_connect => connect(task, call, handle, resolution),
        SYS_listen => (simple(task, call, handle, Op::Listen(call.int(1))))
            .inspect(|_| emulated::update(task, fd, |socket| socket.kind = socket.kind.listening())),
        SYS_accept | SYS_accept4 => accept(task, call, socket, resolution),
        SYS_shutdown => simple(task, call, handle, Op::Shutdown(call.int(1))),
        SYS_getsockname | SYS_getpeername => socket_address(task, call, handle),
        SYS_setsockopt => set_option(task, call, handle),
        SYS_getsockopt => get_option(task, call, handle),
        _ => return None,
    })
}

fn connect(task: &mut Task, call: &Call, handle: u64, resolution: &Resolution) -> Outcome {
    simple(task, call, handle, Op::Connect(destination(task, call, resolution)?))
}

fn accept(task: &mut Task, call: &Call, listener: &Descriptor, resolution: &Resolution) -> Outcome {
    let reserved = resolution.reserved.ok_or(Errno::INVAL)?;
    let reply = ask(task, call, listener.handle, Op::Accept(reserved.handle))?;
    if call.arguments[1] != 0 {
        store_cut(task, call.arguments[1], call.arguments[2], &reply.address)?;
    }
    adopt(task, call, reserved.fd, reply, listener.clone());
    Ok(reserved.fd as u64)
}

fn socket_address(task: &mut Task, call: &Call, handle: u64) -> Outcome {
    let address = ask(task, call, handle, Op::Address(call.number == SYS_getpeername))?.address;
    Ok(store_cut(task, call.arguments[1], call.arguments[2], &address).map(|()| 0)?)
}

fn set_option(task: &mut Task, call: &Call, handle: u64) -> Outcome {
    let (level, name) = (call.int(1), call.int(2));
    if !SETTINGS.contains(&(level, name)) {
        return Err(Errno::NOPROTOOPT.into());
    }
    let value =
        task.process.memory.bytes(&extent(call.arguments[3], call.arguments[4].min(LONGEST_VALUE as u64)))?;
    simple(task, call, handle, Op::SetOption(SocketOption { level, name, value, room: 0 }))
}

fn get_option(task: &mut Task, call: &Call, handle: u64) -> Outcome {
    let [.., buffer, length, _] = call.arguments;
    let room = task.process.memory.load(length)?;
    let option = SocketOption { level: call.int(1), name: call.int(2), value: Vec::new(), room };
    let value = ask(task, call, handle, Op::GetOption(option))?.data;
    Ok(store_cut(task, buffer, length, &value).map(|()| 0)?)
}

/// Stores as much of a value as fits in a buffer, and its whole length where the buffer's was.
pub(super) fn store_cut(task: &mut Task, buffer: u64, length: u64, value: &[u8]) -> Sys<()> {
    let room: u32 = task.process.memory.load(length)?;
    task.process.memory.write(buffer, &value[..value.len().min(room as usize)])?;
    task.process.memory.store(length, value.len() as u32)
}

pub fn family(address: &[u8]) -> i32 {
    address.first_chunk().map_or(AF_UNSPEC, |&family| sa_family_t::from_ne_bytes(family).into())
}

/// Of a Unix socket that is in the file system.
fn unix_path(address: &[u8]) -> Option<&[u8]> {
    let path = address.get(FAMILY..).filter(|_| family(address) == AF_UNIX)?;
    path.split(|&byte| byte == 0).next().filter(|path| !path.is_empty())
}

pub fn unix_address(path: &[u8]) -> Vec<u8> {
    [&(AF_UNIX as sa_family_t).to_ne_bytes(), path, &[0]].concat()
}

/// The options in which a socket differs from a new one of its kind.
fn changed_options(socket: BorrowedFd) -> Sys<Vec<SocketOption>> {
    let (domain, kind) = (sockopt::socket_domain(socket)?, sockopt::socket_type(socket)?);
    let new = net::socket_with(domain, kind, net::SocketFlags::CLOEXEC, None)?;
    let changed = SETTINGS.iter().filter_map(|&(level, name)| {
        let get = |socket| sockets::get(socket, level, name, size_of::<timeval>()).ok();
        let mut value = get(socket).filter(|value| Some(value) != get(new.as_fd()).as_ref())?;
        if let ((SOL_SOCKET, SO_RCVBUF | SO_SNDBUF), Some(&doubled)) = ((level, name), value.first_chunk()) {
            // The kernel doubles what it is given.
            value = (i32::from_ne_bytes(doubled) / 2).to_ne_bytes().into();
        }
        Some(SocketOption { level, name, value, room: 0 })
    });
    Ok(changed.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_unix_address_in_the_file_system_has_a_path() {
        assert_eq!(unix_path(&unix_address(b"/run/a\0left over")), Some(&b"/run/a"[..]));
        assert_eq!(unix_path(&unix_address(b"\0abstract")), None);
        assert_eq!(unix_path(&[AF_INET as u8, 0, b'/', b'a']), None);
        assert_eq!(unix_path(&[AF_UNIX as u8]), None);
    }
}
