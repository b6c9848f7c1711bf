//! Getting, settling and recognising the placeholders that home's Spry makes.
//!
//! A placeholder is as ready as the file that it stands for, so waiting for one is the kernel's job. It
//! also keeps what decides whether a call waits: `O_NONBLOCK` and a socket's timeouts.

use std::os::fd::{AsRawFd, IntoRawFd, RawFd};

use libc::*;
use prost::Message;
use rustix::fs::OFlags;
use rustix::io::FdFlags;
use rustix::net::sockopt::{self, Timeout};
use wire::delta::{Descriptor, Reservation};
use wire::local::Empty;

use super::{Call, Outcome};
use crate::machine::descriptors::{Own, program};
use crate::machine::sys::{Errno, Sys, extent, syscall};
use crate::spry::Ask;
use crate::task::Task;

/// An `epoll_ctl` that is to hold for a placeholder too, should one take the socket's place.
pub type Interest = [u8; size_of::<epoll_event>()];

impl Task {
    /// Takes the lowest free number, for a file that `owner` is about to open with these flags.
    pub(super) fn reserve(&mut self, owner: &str, flags: i32) -> Outcome<Reservation> {
        let (reply, placeholder) = self.consult(Ask::Reserve(owner.to_owned()), None)?;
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
    pub fn conclude_reservation(&mut self, reserved: Option<Reservation>) {
        let Some(Reservation { fd, handle, replaces }) = reserved else { return };
        let descriptor = self.process.descriptors.get(&replaces.unwrap_or(fd));
        let is_used = descriptor.is_some_and(|descriptor| descriptor.handle == handle);
        if let Some(socket) = replaces.filter(|_| is_used) {
            let replaced = self.replace(socket, fd);
            replaced
                .unwrap_or_else(|errno| self.stop(&format!("cannot hand a socket to its owner: {errno}")));
        }
        if !is_used || replaces.is_some() {
            // SAFETY: this number was never given to the program.
            let _ = unsafe { syscall!(SYS_close, fd) };
        }
    }

    /// Makes a socket's number stand for a placeholder, with its flags, its timeouts and its place in epolls.
    fn replace(&mut self, socket: RawFd, placeholder: RawFd) -> Sys<()> {
        let control = |epoll: RawFd, operation: i32, interest: &Interest| {
            // SAFETY: the kernel reads one `epoll_event`.
            unsafe { syscall!(SYS_epoll_ctl, epoll, operation, socket, interest.as_ptr()) }
        };
        rustix::fs::fcntl_setfl(
            program(placeholder),
            rustix::fs::fcntl_getfl(program(socket))? & OFlags::NONBLOCK,
        )?;
        copy_timeouts(socket, placeholder)?;
        let noted = self.process.interests.range((socket, 0)..(socket + 1, 0));
        // A note may be of an earlier descriptor with this number. Only the kernel knows.
        let held: Vec<_> =
            noted.filter(|&(&(_, epoll), it)| control(epoll, EPOLL_CTL_DEL, it).is_ok()).collect();
        let closes = rustix::io::fcntl_getfd(program(socket))?.contains(FdFlags::CLOEXEC);
        // SAFETY: the socket is the program's, and the program has asked for it to be bound or connected.
        unsafe { syscall!(SYS_dup3, placeholder, socket, if closes { O_CLOEXEC } else { 0 }) }?;
        held.into_iter().try_for_each(|(&(_, epoll), it)| control(epoll, EPOLL_CTL_ADD, it).map(drop))
    }

    pub(super) fn control_epoll(&mut self, call: &Call) -> Outcome {
        let (epoll, fd) = (call.int(0), call.int(2));
        if self.process.descriptors.get(&fd).is_some_and(|descriptor| !descriptor.pollable) {
            return Err(Errno::PERM.into());
        }
        self.pass(call)?;
        if call.int(1) == EPOLL_CTL_DEL {
            self.process.interests.remove(&(fd, epoll));
        } else if self.has_socket_rules() {
            let interest = self.process.memory.load(call.arguments[3])?;
            self.process.interests.insert((fd, epoll), interest);
        }
        Ok(0)
    }

    /// Has Spry bring a placeholder up to date with what calls have done to its file.
    pub(super) fn settle(&mut self, fd: RawFd) {
        if let Some(description) = self.process.descriptors.get(&fd).map(Message::encode_to_vec) {
            let _ = self.consult(Ask::Settle(description), Some(program(fd)));
        }
    }

    /// `recvmsg` or `recvmmsg` on one of home's own sockets, which may bring descriptors.
    pub(super) fn receive_messages(&mut self, call: &Call) -> Outcome {
        let result = self.pass(call)?;
        if !self.process.view.is_blank() {
            for index in 0..if call.number == SYS_recvmsg { 1 } else { result } {
                for fd in self.rights(call.arguments[1] + index * size_of::<mmsghdr>() as u64)? {
                    self.recognise(call, fd)?;
                }
            }
        }
        Ok(result)
    }

    /// The descriptors in a message that has been received.
    fn rights(&self, header: u64) -> Sys<Vec<RawFd>> {
        const HEADER: u64 = size_of::<cmsghdr>() as u64;
        let memory = &self.process.memory;
        let [start, length]: [u64; 2] =
            memory.load(header + std::mem::offset_of!(msghdr, msg_control) as u64)?;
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

    fn recognise(&mut self, call: &Call, fd: RawFd) -> Outcome<()> {
        if sockopt::socket_type(program(fd)) == Ok(rustix::net::SocketType::SEQPACKET) {
            let (reply, _) = self.consult(Ask::Identify(Empty {}), Some(program(fd)))?;
            if let Some(descriptor) = Descriptor::decode(&*reply.data).ok().filter(|_| !reply.data.is_empty())
            {
                self.process.descriptors.insert(fd, descriptor);
            }
        } else {
            self.disarm(call.name(), fd);
        }
        Ok(())
    }

    /// Makes a descriptor useless if the kernel would give a secret through it.
    pub(super) fn disarm(&mut self, call: &str, fd: RawFd) {
        if let Some(problem) = self.secret_behind(fd) {
            self.refuse(call, problem);
            let unreadable = Own::Binary.get().map_or(-1, |binary| binary.as_raw_fd());
            // SAFETY: the number is the program's. What takes its place is only a path, so reads fail.
            let replaced = unsafe { syscall!(SYS_dup3, unreadable, fd, O_CLOEXEC) };
            replaced.unwrap_or_else(|errno| self.stop(&format!("cannot take a descriptor away: {errno}")));
        }
    }
}

pub fn copy_timeouts(from: RawFd, to: RawFd) -> Sys<()> {
    for which in [Timeout::Recv, Timeout::Send] {
        if let timeout @ Some(_) = sockopt::socket_timeout(program(from), which)? {
            sockopt::set_socket_timeout(program(to), which, timeout)?;
        }
    }
    Ok(())
}
