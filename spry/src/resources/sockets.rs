//! Calls that make a socket, or that only a socket has.

use std::os::fd::OwnedFd;

use policy::{Role, Rule};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, Shutdown, SocketAddrAny, SocketFlags, SocketType, sockopt};
use tokio::io::Interest;
use wire::local::{Reply, Socket};

use super::file::OpenFile;
use super::grant::Grant;
use super::locate::Kind;
use super::paths::RETRY;
use super::{Caller, Failure, Result, done, user};

const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

impl<'a> Caller<'a> {
    /// A non-blocking socket is returned while it still connects, and a failure shows in its next call.
    pub async fn connect(self, socket: &Socket) -> Result<OpenFile> {
        let (file, rule, address) = self.socket(Role::Connect, socket)?;
        loop {
            match user::act_for(rule, || Ok(net::connect(&file.fd, &address)?)) {
                Err(Failure::Os(Errno::INPROGRESS)) => break,
                // A Unix listener's queue is full.
                Err(Failure::Os(Errno::AGAIN)) if file.blocks(0) => {}
                other => return other.map(|()| file),
            }
            tokio::time::sleep(RETRY).await;
        }
        if file.blocks(0) {
            file.ready(Interest::WRITABLE).await?;
            sockopt::socket_error(&file.fd)??;
        }
        Ok(file)
    }

    pub fn bind(self, socket: &Socket) -> Result<OpenFile> {
        let (file, rule, address) = self.socket(Role::Listen, socket)?;
        if sockopt::socket_type(&file.fd)? == SocketType::STREAM {
            // Servers ask for this before they bind, when the socket is not yet Spry's.
            sockopt::set_socket_reuseaddr(&file.fd, true)?;
        }
        if std::net::SocketAddrV6::try_from(address.clone()).is_ok_and(|v6| v6.ip().is_unspecified()) {
            // IPv4 traffic comes under other rules.
            sockopt::set_ipv6_v6only(&file.fd, true)?;
        }
        user::act_for(rule, || Ok(net::bind(&file.fd, &address)?))?;
        Ok(file)
    }

    fn socket(self, role: Role, socket: &Socket) -> Result<(OpenFile, &'a Rule, SocketAddrAny)> {
        let address = decode(&socket.address)?;
        let family = address.address_family();
        let (rule, grant) = match &socket.address[2..] {
            path @ [b'/', ..] if family == AddressFamily::UNIX => {
                let path = path.split(|&byte| byte == 0).next().unwrap_or(path);
                // The kernel gets this very address, and would take `..` after a link elsewhere.
                if policy::normalise(path) != path {
                    return Err(Errno::INVAL.into());
                }
                let located = self.locate(Kind::Socket(role), path, role == Role::Connect)?;
                (located.rule, located.grant)
            }
            _ => {
                let rule = self.view.rule_for_socket(role, socket.r#type, &socket.address);
                let name = std::net::SocketAddr::try_from(address.clone())
                    .map_or_else(|_| "a socket".into(), |address| address.to_string());
                let rule = self.own(&name, rule)?;
                (rule, Grant::new(rule.resource.to_string(), rule))
            }
        };
        let kind = match socket.r#type & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) {
            libc::SOCK_STREAM => SocketType::STREAM,
            libc::SOCK_DGRAM => SocketType::DGRAM,
            libc::SOCK_SEQPACKET => SocketType::SEQPACKET,
            _ => return Err(Errno::SOCKTNOSUPPORT.into()),
        };
        let fd = user::act_for(rule, || Ok(net::socket_with(family, kind, FLAGS, None)?))?;
        Ok((adopt(fd, grant, socket.r#type)?, rule, address))
    }
}

impl OpenFile {
    pub fn listen(&self, backlog: i32) -> Result<Reply> {
        Ok(done(net::listen(&self.fd, backlog)?))
    }

    /// The connection, which comes under the listener's rule, and the client's address.
    pub async fn accept(&self, flags: i32) -> Result<(Self, Vec<u8>)> {
        let (fd, client) =
            self.retry(Interest::READABLE, 0, || net::acceptfrom_with(&self.fd, FLAGS)).await?;
        Ok((adopt(fd, self.grant.clone(), flags)?, encode(client)))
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

    pub fn name(&self, peer: bool) -> Result<Reply> {
        let address = if peer { net::getpeername(&self.fd)? } else { Some(net::getsockname(&self.fd)?) };
        Ok(Reply { data: encode(address), ..done(()) })
    }
}

fn adopt(fd: OwnedFd, grant: Grant, flags: i32) -> Result<OpenFile> {
    OpenFile::new(fd, grant, flags & libc::SOCK_NONBLOCK != 0)
}

fn decode(sockaddr: &[u8]) -> Result<SocketAddrAny> {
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

fn encode(address: Option<SocketAddrAny>) -> Vec<u8> {
    address.map_or_else(Vec::new, |address| {
        // SAFETY: a `SocketAddrAny` holds `addr_len` initialised bytes, and outlives the copy.
        unsafe { std::slice::from_raw_parts(address.as_ptr().cast(), address.addr_len() as usize) }.to_vec()
    })
}
