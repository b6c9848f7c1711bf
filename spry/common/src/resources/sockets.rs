//! Calls that make a socket, or that only a socket has.
//!
//! A socket is made for one address, under that address's rule. It can go on to reach another address only
//! if a `connect:` rule gives that too, or if it listens for datagrams and has had one from there.

use std::collections::VecDeque;
use std::io::IoSliceMut;
use std::net::SocketAddr;
use std::os::fd::AsFd;

use policy::Role;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvFlags, SendFlags, Shutdown, SocketAddrAny, SocketFlags,
    SocketType,
};
use wire::local::{self, Reply, SocketOption, Write};

use super::{Caller, Failure, Grant, Kind, OpenFile, Result, awaiting, done, number};

pub const SOCKET_FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);
/// How many of the latest senders a datagram socket may answer.
const MAX_SENDERS: usize = 1024;

pub struct Socket {
    pub role: Role,
    pub kind: SocketType,
    is_unix: bool,
    has_been_connected: bool,
    senders: VecDeque<SocketAddrAny>,
}

impl Socket {
    pub fn new(role: Role, kind: SocketType) -> Self {
        Self { role, kind, is_unix: false, has_been_connected: false, senders: VecDeque::new() }
    }

    pub fn asked_for(asked: &local::Socket) -> Result<Self> {
        let kind = match asked.r#type {
            libc::SOCK_STREAM => SocketType::STREAM,
            libc::SOCK_DGRAM => SocketType::DGRAM,
            libc::SOCK_SEQPACKET => SocketType::SEQPACKET,
            _ => return Err(Errno::SOCKTNOSUPPORT.into()),
        };
        let role = if asked.bind { Role::Listen } else { Role::Connect };
        Ok(Self { is_unix: asked.family == libc::AF_UNIX, ..Self::new(role, kind) })
    }

    /// Whether it may send to a Unix address that no rule gives.
    pub fn answers_paths(&self) -> bool {
        self.is_unix && self.role == Role::Listen && self.kind == SocketType::DGRAM
    }

    fn heard_from(&mut self, sender: &SocketAddrAny) {
        if self.role == Role::Listen && self.kind == SocketType::DGRAM {
            self.senders.retain(|known| known != sender);
            self.senders.truncate(MAX_SENDERS - 1);
            self.senders.push_front(sender.clone());
        }
    }
}

impl Caller<'_> {
    pub fn grant_for(self, role: Role, kind: SocketType, address: &SocketAddrAny) -> Result<Grant> {
        let sockaddr = encode_address(Some(address));
        if let (AddressFamily::UNIX, path @ [b'/', ..]) = (address.address_family(), &sockaddr[2..]) {
            let path = path.split(|&byte| byte == 0).next().unwrap_or(path);
            // The kernel gets this very address, and would take `..` after a link elsewhere.
            if policy::normalise(path) != path {
                return Err(Errno::INVAL.into());
            }
            return Ok(self.locate(Kind::Socket(role), path, role == Role::Connect)?.grant);
        }
        let name =
            SocketAddr::try_from(address.clone()).map_or("a socket".into(), |address| address.to_string());
        let rule = self.own(&name, self.view.rule_for_socket(role, kind.as_raw() as i32, &sockaddr))?;
        Ok(Grant::new(rule.resource.to_string(), rule))
    }

    /// What may be sent to an address. From now on, what the socket receives has that address's labels too.
    fn reach(self, file: &mut OpenFile, address: &SocketAddrAny) -> Result<Grant> {
        let socket = file.socket()?;
        let (kind, sockaddr) = (socket.kind.as_raw() as i32, encode_address(Some(address)));
        if self.view.rule_for_socket(Role::Connect, kind, &sockaddr).is_none()
            && socket.senders.contains(address)
        {
            return Ok(file.grant.clone());
        }
        let grant = self.grant_for(Role::Connect, socket.kind, address)?;
        file.grant.labels.extend(grant.labels.iter().cloned());
        Ok(grant)
    }

    /// As natively, calling again tells how an attempt that was under way has ended.
    pub fn connect(self, file: &mut OpenFile, address: &[u8]) -> Result<Reply> {
        let address = decode_address(address)?;
        if address.address_family() == AddressFamily::UNSPEC {
            return Ok(done(net::connect_unspec(&file.fd)?));
        }
        let grant = self.reach(file, &address)?;
        file.grant.narrow(&grant);
        match self.act_for(&grant.rule, || Ok(net::connect(&file.fd, &address)))? {
            Err(errno @ (Errno::INPROGRESS | Errno::ALREADY)) => Err(Failure::Blocked(errno, PollFlags::OUT)),
            // Nothing announces room in a Unix listener's queue.
            other => awaiting(PollFlags::empty(), other).map(done),
        }
    }

    pub fn send(self, file: &mut OpenFile, write: &Write) -> Result<Reply> {
        let is_datagram = file.socket()?.kind == SocketType::DGRAM;
        // The rest of a corked datagram would go to its first address, whichever rule had judged it.
        let passed_on = if is_datagram { SendFlags::empty() } else { SendFlags::MORE | SendFlags::OOB };
        let flags = SendFlags::from_bits_retain(write.flags.cast_unsigned()) & (passed_on | SendFlags::EOR)
            | SendFlags::NOSIGNAL
            | SendFlags::DONTWAIT;
        let sent = if is_datagram && !write.address.is_empty() {
            let address = decode_address(&write.address)?;
            let grant = self.reach(file, &address)?;
            grant.allow_write(self.visitor, &write.secrets)?;
            self.act_for(&grant.rule, || Ok(net::sendto(&file.fd, &write.data, flags, &address)))?
        } else {
            file.grant.allow_write(self.visitor, &write.secrets)?;
            net::send(&file.fd, &write.data, flags)
        };
        Ok(number(awaiting(PollFlags::OUT, sent)? as i64))
    }
}

impl OpenFile {
    fn socket(&mut self) -> Result<&mut Socket> {
        Ok(self.socket.as_mut().ok_or(Errno::NOTSOCK)?)
    }

    /// Whether this is a stream that has had another end. One that has not may yet try again.
    pub fn has_been_connected(&mut self) -> bool {
        let Some(socket) = self.socket.as_mut().filter(|socket| socket.kind != SocketType::DGRAM) else {
            return false;
        };
        socket.has_been_connected = socket.has_been_connected || net::getpeername(&self.fd).is_ok();
        socket.has_been_connected
    }

    /// The reply has all but the data. No descriptor that comes with a message is taken.
    pub fn receive(&mut self, buffer: &mut [u8], flags: i32) -> Result<Reply> {
        let passed_on = RecvFlags::PEEK | RecvFlags::TRUNC | RecvFlags::OOB;
        let flags = RecvFlags::from_bits_retain(flags.cast_unsigned()) & passed_on | RecvFlags::DONTWAIT;
        let mut control = RecvAncillaryBuffer::default();
        let received = net::recvmsg(&self.fd, &mut [IoSliceMut::new(buffer)], &mut control, flags);
        let message = awaiting(PollFlags::IN, received)?;
        if let Some(sender) = &message.address {
            self.socket()?.heard_from(sender);
        }
        let (address, flags) = (encode_address(message.address.as_ref()), message.flags.bits().cast_signed());
        Ok(Reply { address, flags, ..number(message.bytes as i64) })
    }

    pub fn listen(&mut self, backlog: i32) -> Result<Reply> {
        if self.socket()?.role != Role::Listen {
            // The kernel would choose a port, which no rule gives.
            return Err(Errno::INVAL.into());
        }
        Ok(done(net::listen(&self.fd, backlog)?))
    }

    /// The connection comes under the listener's rule.
    pub fn accept(&mut self) -> Result<(Self, Reply)> {
        let socket = Socket { has_been_connected: true, ..Socket::new(Role::Connect, self.socket()?.kind) };
        let (fd, client) = awaiting(PollFlags::IN, net::acceptfrom_with(&self.fd, SOCKET_FLAGS))?;
        let connection = Self { socket: Some(socket), ..Self::new(fd, self.grant.clone())? };
        Ok((connection, Reply { address: encode_address(client.as_ref()), ..done(()) }))
    }

    pub fn shutdown(&self, how: i32) -> Result<Reply> {
        let how = match how {
            libc::SHUT_RD => Shutdown::Read,
            libc::SHUT_WR => Shutdown::Write,
            libc::SHUT_RDWR => Shutdown::Both,
            _ => return Err(Errno::INVAL.into()),
        };
        Ok(done(net::shutdown(&self.fd, how)?))
    }

    pub fn address(&self, of_peer: bool) -> Result<Reply> {
        let address = if of_peer { net::getpeername(&self.fd)? } else { Some(net::getsockname(&self.fd)?) };
        Ok(Reply { address: encode_address(address.as_ref()), ..done(()) })
    }

    pub fn set_option(&self, option: &SocketOption) -> Result<Reply> {
        Ok(done(wire::sockets::set(self.fd.as_fd(), option.level, option.name, &option.value)?))
    }

    pub fn option(&self, &SocketOption { level, name, room, .. }: &SocketOption) -> Result<Reply> {
        if !wire::sockets::SETTINGS.iter().chain(wire::sockets::FACTS).any(|&known| known == (level, name)) {
            return Err(Errno::NOPROTOOPT.into());
        }
        Ok(Reply { data: wire::sockets::get(self.fd.as_fd(), level, name, room as usize)?, ..done(()) })
    }
}

pub fn is_unix(sockaddr: &[u8]) -> bool {
    sockaddr.starts_with(&(libc::AF_UNIX as u16).to_ne_bytes())
}

pub fn decode_address(sockaddr: &[u8]) -> Result<SocketAddrAny> {
    let least = match sockaddr.first_chunk().map(|family| i32::from(u16::from_ne_bytes(*family))) {
        Some(libc::AF_INET) => size_of::<libc::sockaddr_in>(),
        Some(libc::AF_INET6) => size_of::<libc::sockaddr_in6>(),
        _ => size_of::<libc::sa_family_t>(),
    };
    if !(least..=size_of::<libc::sockaddr_storage>()).contains(&sockaddr.len()) {
        return Err(Errno::INVAL.into());
    }
    // SAFETY: `read` copies that many bytes from the slice, and they were just checked to be a whole
    // address of their family that fits its storage.
    Ok(unsafe { SocketAddrAny::read(sockaddr.as_ptr().cast(), sockaddr.len() as u32) })
}

fn encode_address(address: Option<&SocketAddrAny>) -> Vec<u8> {
    address.map_or_else(Vec::new, |address| {
        // SAFETY: a `SocketAddrAny` holds `addr_len` initialised bytes, and outlives the copy.
        unsafe { std::slice::from_raw_parts(address.as_ptr().cast(), address.addr_len() as usize) }.to_vec()
    })
}
