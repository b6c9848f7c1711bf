//! The options that a visitor may set on an owner's socket.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use libc::{SO_ATTACH_FILTER, SO_LINGER, SOL_SOCKET};
use rustix::io::Errno;
use rustix::net::sockopt::socket_linger;
use wire::sockets::set;

#[test]
fn a_close_may_reset_its_connection_and_may_not_wait() {
    let (socket, _) = UnixStream::pair().unwrap();
    let linger = |seconds: i32| {
        set(socket.as_fd(), SOL_SOCKET, SO_LINGER, [1, seconds].map(i32::to_ne_bytes).as_flattened())
            .unwrap();
        socket_linger(&socket).unwrap()
    };
    assert_eq!([0, 5, 0, -1].map(linger), [Some(Duration::ZERO), None, Some(Duration::ZERO), None]);
}

#[test]
fn an_option_whose_value_holds_a_pointer_is_refused() {
    let (socket, _) = UnixStream::pair().unwrap();
    assert_eq!(set(socket.as_fd(), SOL_SOCKET, SO_ATTACH_FILTER, &[0; 16]), Err(Errno::NOPROTOOPT));
}
