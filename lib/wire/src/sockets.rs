//! The socket options that a Spry sets and gets for a program.
//!
//! They tune the one socket. Left out are those that need privilege, or that could send bytes anywhere
//! but to the address that a rule allowed: routing, marks, multicast, corked datagrams, fast open.

use std::os::fd::{AsRawFd, BorrowedFd};

use libc::*;
use rustix::io::{Errno, Result};

/// Level and name.
pub const SETTINGS: &[(i32, i32)] = &[
    (SOL_SOCKET, SO_REUSEADDR),
    (SOL_SOCKET, SO_REUSEPORT),
    (SOL_SOCKET, SO_KEEPALIVE),
    (SOL_SOCKET, SO_BROADCAST),
    (SOL_SOCKET, SO_LINGER),
    (SOL_SOCKET, SO_OOBINLINE),
    (SOL_SOCKET, SO_RCVBUF),
    (SOL_SOCKET, SO_SNDBUF),
    (SOL_SOCKET, SO_RCVLOWAT),
    (SOL_SOCKET, SO_RCVTIMEO),
    (SOL_SOCKET, SO_SNDTIMEO),
    (SOL_IP, IP_TOS),
    (SOL_IP, IP_TTL),
    (SOL_IP, IP_MTU_DISCOVER),
    (SOL_IPV6, IPV6_V6ONLY),
    (SOL_IPV6, IPV6_TCLASS),
    (SOL_IPV6, IPV6_UNICAST_HOPS),
    (SOL_TCP, TCP_NODELAY),
    (SOL_TCP, TCP_CORK),
    (SOL_TCP, TCP_MAXSEG),
    (SOL_TCP, TCP_KEEPIDLE),
    (SOL_TCP, TCP_KEEPINTVL),
    (SOL_TCP, TCP_KEEPCNT),
    (SOL_TCP, TCP_SYNCNT),
    (SOL_TCP, TCP_DEFER_ACCEPT),
    (SOL_TCP, TCP_QUICKACK),
    (SOL_TCP, TCP_USER_TIMEOUT),
    (SOL_TCP, TCP_NOTSENT_LOWAT),
];

/// Those that can only be read.
pub const FACTS: &[(i32, i32)] = &[
    (SOL_SOCKET, SO_TYPE),
    (SOL_SOCKET, SO_DOMAIN),
    (SOL_SOCKET, SO_PROTOCOL),
    (SOL_SOCKET, SO_ERROR),
    (SOL_SOCKET, SO_ACCEPTCONN),
    (SOL_SOCKET, SO_SNDLOWAT),
    (SOL_SOCKET, SO_PEERCRED),
    (SOL_TCP, TCP_INFO),
];

/// More than any of their values needs.
pub const LONGEST_VALUE: usize = 512;

/// `getsockopt`, into at most `room` bytes.
pub fn get(socket: BorrowedFd, level: i32, name: i32, room: usize) -> Result<Vec<u8>> {
    let mut value = vec![0_u8; room.min(LONGEST_VALUE)];
    let mut length = value.len() as socklen_t;
    let fd = socket.as_raw_fd();
    // SAFETY: the kernel writes at most `length` bytes, which `value` has.
    checked(unsafe { getsockopt(fd, level, name, value.as_mut_ptr().cast(), &mut length) })?;
    value.truncate(length as usize);
    Ok(value)
}

/// `setsockopt`, for one of `SETTINGS`.
pub fn set(socket: BorrowedFd, level: i32, name: i32, value: &[u8]) -> Result<()> {
    if !SETTINGS.contains(&(level, name)) {
        return Err(Errno::NOPROTOOPT);
    }
    // A lingering `close` would stop all of Spry. One that resets the connection does not wait.
    let lingers =
        (level, name) == (SOL_SOCKET, SO_LINGER) && value.get(4..8).is_some_and(|seconds| seconds != [0; 4]);
    let (fd, value) = (socket.as_raw_fd(), if lingers { &[0; 8] } else { value });
    // SAFETY: the kernel reads the slice, and no value of these options holds a pointer.
    checked(unsafe { setsockopt(fd, level, name, value.as_ptr().cast(), value.len() as socklen_t) })
}

fn checked(result: i32) -> Result<()> {
    let error = || Errno::from_io_error(&std::io::Error::last_os_error());
    if result == 0 { Ok(()) } else { Err(error().unwrap_or(Errno::IO)) }
}
