//! Getting, settling and recognising the placeholders that home's Spry makes.
//!
//! A placeholder is as ready as the file that it stands for, so waiting for one is the kernel's job. It
//! also keeps what decides whether a call waits: `O_NONBLOCK` and a socket's timeouts.

use std::os::fd::{AsRawFd, IntoRawFd, RawFd};

use anyhow::anyhow;
use libc::*;
use prost::Message;
use rustix::fs::OFlags;
use rustix::io::FdFlags;
use rustix::net::sockopt::{self, Timeout};
use wire::delta;
use wire::local::Empty;

use super::{consult, sockets};
use crate::codec::{Wire, given};
use crate::guest::Task;
use crate::guest::files::{Kind, control};
use crate::guest::served_call::Reservation;
use crate::platform::descriptors::{Own, program};
use crate::platform::sys::{Errno, Sys, extent, syscall};
use crate::spry::Ask;
use crate::syscall::{Call, Outcome, call_name, checks, kernel};
use crate::visit;

/// Takes the lowest free number, for a file that `owner` is about to open with these flags.
pub(super) fn reserve(task: &mut Task, owner: &str, flags: i32) -> Outcome<Reservation> {
    let (reply, placeholder) = consult(task, Ask::Reserve(owner.to_owned()), None)?;
    let placeholder = placeholder.ok_or(Errno::MFILE)?;
    if flags & O_CLOEXEC == 0 {
        rustix::io::fcntl_setfd(&placeholder, FdFlags::empty())?;
    }
    if flags & O_NONBLOCK != 0 {
        rustix::fs::fcntl_setfl(&placeholder, OFlags::NONBLOCK)?;
    }
    Ok(Reservation { fd: placeholder.into_raw_fd(), handle: reply.result as u64, replaces: None })
}

/// Puts a reserved placeholder where it belongs if its file was opened, and closes it if not.
pub(super) fn conclude_reservation(task: &mut Task, reserved: Option<Reservation>) {
    let Some(Reservation { fd, handle, replaces }) = reserved else { return };
    let descriptor = task.process.files.descriptors.get(&replaces.unwrap_or(fd));
    let is_used = descriptor.is_some_and(|descriptor| descriptor.handle == handle);
    if let Some(socket) = replaces.filter(|_| is_used) {
        let replaced = replace(task, socket, fd);
        replaced.unwrap_or_else(|errno| {
            visit::abandon(task, &anyhow!("cannot hand a socket to its owner: {errno}"))
        });
    }
    if !is_used || replaces.is_some() {
        // SAFETY: this number was never given to the program.
        let _ = unsafe { syscall!(SYS_close, fd) };
    }
}

/// Makes a socket's number stand for a placeholder, with its flags, its timeouts and its place in epolls.
fn replace(task: &mut Task, socket: RawFd, placeholder: RawFd) -> Sys<()> {
    let flags = rustix::fs::fcntl_getfl(program(socket))?;
    rustix::fs::fcntl_setfl(program(placeholder), flags & OFlags::NONBLOCK)?;
    copy_timeouts(socket, placeholder)?;
    let noted = task.process.files.interests.range((socket, 0)..(socket + 1, 0));
    // A note may be of an earlier descriptor with this number. Only the kernel knows.
    let held: Vec<_> =
        noted.filter(|&(&(_, epoll), it)| control(epoll, EPOLL_CTL_DEL, socket, *it).is_ok()).collect();
    let closes = rustix::io::fcntl_getfd(program(socket))?.contains(FdFlags::CLOEXEC);
    // SAFETY: the socket is the program's, and the program has asked for it to be bound or connected.
    unsafe { syscall!(SYS_dup3, placeholder, socket, if closes { O_CLOEXEC } else { 0 }) }?;
    held.into_iter().try_for_each(|(&(_, epoll), it)| control(epoll, EPOLL_CTL_ADD, socket, *it).map(drop))
}

/// Whether a placeholder or a line may have to take a socket's place in an epoll.
pub fn notes_interests(task: &Task) -> bool {
    sockets::has_socket_rules(task) || task.process.suspensions.summary.is_some()
}

pub fn control_epoll(task: &mut Task, call: &Call) -> Outcome {
    let (epoll, fd) = (call.int(0), call.int(2));
    if task.process.files.descriptors.get(&fd).is_some_and(|descriptor| descriptor.kind == Kind::File) {
        return Err(Errno::PERM.into());
    }
    let is_removal = call.int(1) == EPOLL_CTL_DEL;
    let interest =
        if is_removal { Ok(Default::default()) } else { task.process.memory.load(call.arguments[3]) };
    match interest.ok().and_then(|interest| visit::line_for(task, fd, interest)) {
        Some((line, interest)) => control(epoll, call.int(1), line, interest)?,
        None => kernel::pass(task, call)?,
    };
    if is_removal {
        task.process.files.interests.remove(&(fd, epoll));
    } else if notes_interests(task) {
        task.process.files.interests.insert((fd, epoll), interest?);
    }
    Ok(0)
}

/// Has Spry bring a placeholder up to date with what calls have done to its file.
pub(super) fn settle(task: &mut Task, fd: RawFd) {
    if let Some(description) = task.process.files.descriptors.get(&fd).map(|it| it.to_wire().encode_to_vec())
    {
        let _ = consult(task, Ask::Settle(description), Some(program(fd)));
    }
}

/// `recvmsg` or `recvmmsg` on one of home's own sockets, which may bring descriptors.
pub fn receive_messages(task: &mut Task, call: &Call) -> Outcome {
    let result = kernel::pass(task, call)?;
    if !task.process.view.is_blank() {
        for index in 0..if call.number == SYS_recvmsg { 1 } else { result } {
            for fd in rights(task, call.arguments[1] + index * size_of::<mmsghdr>() as u64)? {
                recognise(task, fd)?;
            }
        }
    }
    Ok(result)
}

/// The descriptors in a message that has been received.
fn rights(task: &Task, header: u64) -> Sys<Vec<RawFd>> {
    const HEADER: u64 = size_of::<cmsghdr>() as u64;
    let memory = &task.process.memory;
    let [start, length]: [u64; 2] = memory.load(header + std::mem::offset_of!(msghdr, msg_control) as u64)?;
    let (mut rest, mut fds) = (extent(start, length), Vec::new());
    while rest.start + HEADER <= rest.end {
        let size = memory.load::<u64>(rest.start)?.clamp(HEADER, rest.end - rest.start);
        if memory.load::<[i32; 2]>(rest.start + 8)? == [SOL_SOCKET, SCM_RIGHTS] {
            let numbers = memory.bytes(&(rest.start + HEADER..rest.start + size))?;
            fds.extend(numbers.as_chunks().0.iter().map(|&number| RawFd::from_ne_bytes(number)));
        }
        rest.start += size.next_multiple_of(8);
    }
    Ok(fds)
}

fn recognise(task: &mut Task, fd: RawFd) -> Outcome<()> {
    if sockopt::socket_type(program(fd)) == Ok(rustix::net::SocketType::SEQPACKET) {
        let (reply, _) = consult(task, Ask::Identify(Empty {}), Some(program(fd)))?;
        if let Some(Ok(message)) = given(&*reply.data).map(delta::Descriptor::decode)
            && let Ok(descriptor) = Wire::from_wire(message)
        {
            task.process.files.descriptors.insert(fd, descriptor);
        }
    } else {
        disarm(task, call_name(task), fd);
    }
    Ok(())
}

/// Makes a descriptor useless if the kernel would give a secret through it.
pub fn disarm(task: &mut Task, call: &str, fd: RawFd) {
    if let Some(problem) = checks::secret_behind(task, fd) {
        visit::refuse(task, call, problem);
        // SAFETY: the number is the program's. What takes its place is only a path, so reads fail.
        let replaced = unsafe { syscall!(SYS_dup3, Own::Binary.as_raw_fd(), fd, O_CLOEXEC) };
        replaced
            .unwrap_or_else(|errno| visit::abandon(task, &anyhow!("cannot take a descriptor away: {errno}")));
    }
}

pub(super) fn copy_timeouts(from: RawFd, to: RawFd) -> Sys<()> {
    for which in [Timeout::Recv, Timeout::Send] {
        if let timeout @ Some(_) = sockopt::socket_timeout(program(from), which)? {
            sockopt::set_socket_timeout(program(to), which, timeout)?;
        }
    }
    Ok(())
}
