//! Spry's end of one process's connection: `wire::frame` without blocking.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, UnixCredentials, getsockopt, recvmsg};
use prost::Message;
use rustix::io::Errno;
use rustix::net::{SendFlags, Shutdown, sockopt};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::UnixListener;
use wire::frame;
use wire::local::{Request, Response, request, response};

use crate::untrusted::{self, Untrusted};

const PREFIX: usize = 4;
/// The buffer's usual size: a warm move takes one read.
const BUFFER: usize = 128 << 10;
/// How many descriptors may arrive before their requests are taken.
const MAX_DESCRIPTORS: usize = 8;
/// The most that the kernel lets one message carry. With room for all, none is received unnoticed.
const SCM_MAX_FD: usize = 253;
const NOBODY: libc::ucred = libc::ucred { pid: 0, uid: 65534, gid: 65534 };

pub struct Connection {
    /// Watched for reading alone. Otherwise Spry would wake each time the process read an answer.
    socket: AsyncFd<Untrusted>,
    buffer: Vec<u8>,
    filled: usize,
    descriptors: VecDeque<Untrusted>,
    /// Who sent the latest bytes, as the kernel says.
    pub sender: UnixCredentials,
    /// The largest request to accept.
    pub limit: usize,
}

impl Connection {
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        // Fails for anything but a socket.
        sockopt::socket_type(&socket)?;
        // Room for a whole move, where the system's limit allows.
        sockopt::set_socket_send_buffer_size(&socket, 1 << 20)?;
        sockopt::set_socket_passcred(&socket, true)?;
        let user = getsockopt(&socket, PeerCredentials)?.uid();
        Ok(Self {
            socket: watch(Untrusted::new(user, socket), Interest::READABLE)?,
            buffer: vec![0; BUFFER],
            filled: 0,
            descriptors: VecDeque::new(),
            sender: NOBODY.into(),
            limit: frame::MAX_LENGTH,
        })
    }

    pub async fn accept(listener: &UnixListener) -> io::Result<Self> {
        Self::new(listener.accept().await?.0.into_std()?.into())
    }

    /// Who dialled, or once a request has come, who sent it.
    pub fn user(&self) -> u32 {
        self.socket.get_ref().user
    }

    /// Cancel-safe. Fails with `UnexpectedEof` once the process has closed its end.
    pub async fn receive(&mut self) -> io::Result<request::Kind> {
        loop {
            let end = match self.buffer[..self.filled].first_chunk() {
                Some(&prefix) => PREFIX + frame::length(prefix)?,
                None => PREFIX,
            };
            if self.filled >= end {
                return self.take(end);
            }
            if end > PREFIX + self.limit {
                return Err(io::Error::other("a request is too long"));
            }
            if self.buffer.len() < end {
                self.buffer.resize(end, 0);
            }
            self.fill().await?;
        }
    }

    /// The descriptor that came with the request in hand.
    pub fn descriptor(&mut self) -> Option<Untrusted> {
        self.descriptors.pop_front()
    }

    /// Decodes the frame that ends at `end`, and wipes it: it may hold a secret.
    fn take(&mut self, end: usize) -> io::Result<request::Kind> {
        let request = Request::decode(&self.buffer[PREFIX..end]);
        let rest = self.filled - end;
        self.buffer.copy_within(end..self.filled, 0);
        self.buffer[rest..self.filled].fill(0);
        self.filled = rest;
        if rest == 0 && self.buffer.len() > BUFFER {
            self.buffer = vec![0; BUFFER];
        }
        request?.kind.ok_or_else(|| io::Error::other("a request of an unknown kind"))
    }

    async fn fill(&mut self) -> io::Result<()> {
        let author = (self.filled > 0).then(|| self.sender.uid());
        let (count, sender) = loop {
            let mut ready = self.socket.readable().await?;
            untrusted::await_room(ready.get_inner().user).await;
            let free = &mut self.buffer[self.filled..];
            if let Ok(read) =
                ready.try_io(|it| receive_with_descriptors(it.get_ref(), free, &mut self.descriptors))
            {
                break read?;
            }
        };
        if let Some(sender) = sender.filter(|_| count > 0) {
            (self.sender, self.socket.get_mut().user) = (sender, sender.uid());
        }
        match count {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            // A user could otherwise have a set-user-ID program write the end of a request.
            _ if author.is_some_and(|uid| uid != self.sender.uid()) => {
                Err(io::Error::other("a request has two senders"))
            }
            _ if self.descriptors.len() > MAX_DESCRIPTORS => Err(io::Error::other("stray descriptors")),
            count => {
                self.filled += count;
                Ok(())
            }
        }
    }

    pub async fn send(&self, kind: response::Kind, mut descriptor: Option<OwnedFd>) -> io::Result<()> {
        let bytes = frame::encode(&Response { kind: Some(kind) })?;
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let carried = descriptor.as_ref().map(AsFd::as_fd);
            match frame::send_some(self.socket.as_fd(), rest, carried, SendFlags::DONTWAIT) {
                Ok(count) => (rest, descriptor) = (&rest[count..], None),
                Err(Errno::AGAIN) => {
                    let watched = self.socket.get_ref().try_clone()?;
                    drop(watch(watched, Interest::WRITABLE)?.writable().await?);
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

impl Drop for Connection {
    /// The socket itself is closed a little later, so the process is told now.
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(self.socket.get_ref(), Shutdown::Both);
    }
}

/// Reads without waiting: how many bytes, who sent them, and the descriptors that came too. Those count as the
/// sender's, or as the socket's user's if the kernel does not say who that is.
pub fn receive_with_descriptors(
    socket: &Untrusted,
    buffer: &mut [u8],
    descriptors: &mut impl Extend<Untrusted>,
) -> io::Result<(usize, Option<UnixCredentials>)> {
    // This is nix's call because rustix cannot represent the pid of a sender in an outer namespace.
    let mut space = nix::cmsg_space!(libc::ucred, [i32; SCM_MAX_FD]);
    let (flags, mut buffers) =
        (MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC, [IoSliceMut::new(buffer)]);
    let received = recvmsg::<()>(socket.as_raw_fd(), &mut buffers, Some(&mut space), flags)?;
    let (mut numbers, mut sender) = (Vec::new(), None);
    for message in received.cmsgs()? {
        match message {
            ControlMessageOwned::ScmRights(new) => numbers.extend(new),
            ControlMessageOwned::ScmCredentials(credentials) => sender = Some(credentials),
            _ => {}
        }
    }
    let user = sender.map_or(socket.user, |sender| sender.uid());
    // SAFETY: the kernel has just given this process these descriptors.
    descriptors
        .extend(numbers.into_iter().map(|fd| Untrusted::new(user, unsafe { OwnedFd::from_raw_fd(fd) })));
    Ok((received.bytes, sender))
}

/// `socket` must own its descriptor.
pub fn watch<T: AsRawFd>(socket: T, interest: Interest) -> io::Result<AsyncFd<T>> {
    // SAFETY: the `AsyncFd` owns the descriptor, and this module never replaces or closes it meanwhile.
    Ok(unsafe { AsyncFd::register_with_interest(socket, interest) }?)
}
