//! Descriptors that block when they are read or closed hold up only their own user.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use rustix::net::sockopt;
use rustix::process::Signal;
use wire::local::{Empty, Request};

use crate::fake::*;
use crate::fixture::*;
use crate::users::as_user;

const BOB: u32 = 61002;

fn start() -> (World, Daemon) {
    let mut world = World::new();
    std::fs::set_permissions(world.path(""), std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    world.policy = world.policy.replace("secrets:\n", "secrets:\n  input: { owner: cdn, stdin: true }\n");
    let cdn = world.serve("cdn");
    (world, cdn)
}

fn pass(socket: impl AsFd, ask: Ask, fd: BorrowedFd) {
    wire::frame::send(socket.as_fd(), &Request { kind: Some(ask) }, Some(fd)).unwrap();
}

/// Goes round Spry's event loop often enough for it to have met whatever was sent before.
#[track_caller]
fn assert_serves(world: &World, cdn: &Daemon) {
    for _ in 0..20 {
        let process = cdn.process();
        let (page, _placeholder) = process.reserve("cdn");
        process.ask(open(page, &world.path("page")));
        assert_eq!(reply(&process.ask(read(page, 3))).data, b"abc");
    }
}

/// A socket whose last close waits for as long as the other end is open and does not read.
fn lingering() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    socket.set_nonblocking(true).unwrap();
    while socket.write(&[0; 1 << 16]).is_ok() {}
    sockopt::set_socket_linger(&socket, Some(10 * PATIENCE)).unwrap();
    (socket, listener.accept().unwrap().0)
}

#[test]
fn a_standard_input_that_blocks_holds_up_only_its_reader() {
    let (world, cdn) = start();
    let (reader, mut writer) = std::io::pipe().unwrap();
    let (bob, _placeholder) = as_user(BOB, || {
        let bob = cdn.process();
        let (handle, placeholder) = bob.reserve("cdn");
        pass(&bob.0, Ask::Stdin(handle), reader.as_fd());
        assert_eq!(reply(&bob.answer()).result as u64, handle);
        bob.tell(read(handle, 9));
        (bob, placeholder)
    });
    assert_serves(&world, &cdn);
    writer.write_all(b"at last").unwrap();
    assert_eq!(reply(&bob.answer()).data, b"at last");
}

#[test]
fn a_socket_that_lingers_holds_up_nobody_however_it_reaches_spry() {
    type Way = fn(&Daemon, BorrowedFd) -> Option<UnixStream>;
    fn with(cdn: &Daemon, ask: Ask, fd: BorrowedFd) -> Option<UnixStream> {
        Some(cdn.process().0).inspect(|bob| paused(cdn, || pass(bob, ask, fd)))
    }
    /// Leaves Spry stopped, so that its copy is the last by the time that it looks.
    fn paused(cdn: &Daemon, work: impl FnOnce() + Send) {
        let status = format!("/proc/{}/status", sockopt::socket_peercred(&cdn.process().0).unwrap().pid);
        cdn.signal(Signal::STOP);
        eventually("Spry stops", || std::fs::read_to_string(&status).unwrap().contains("State:\tT"));
        as_user(BOB, work);
    }
    let ways: [Way; 8] = [
        |cdn, fd| Some(cdn.dial().0).inspect(|bob| paused(cdn, || pass(bob, HELLO, fd))),
        |cdn, fd| with(cdn, Ask::Identify(Empty {}), fd),
        |cdn, fd| with(cdn, Ask::Settle(Vec::new()), fd),
        |cdn, fd| with(cdn, Ask::Pagemap(Empty {}), fd),
        |cdn, fd| with(cdn, Ask::Stdin(7), fd),
        // With a request that takes none.
        |cdn, fd| with(cdn, FETCH, fd).and(None),
        // Behind a request that ends the connection.
        |cdn, fd| {
            let bob = cdn.process().0;
            paused(cdn, || {
                wire::frame::send(bob.as_fd(), &Request { kind: None }, Some(bob.as_fd())).unwrap();
                pass(&bob, FETCH, fd);
            });
            Some(bob)
        },
        // Through a placeholder.
        |cdn, fd| {
            let bob = cdn.process();
            let (_, placeholder) = bob.reserve("cdn");
            paused(cdn, || pass(&placeholder, FETCH, fd));
            None
        },
    ];
    for way in ways {
        let ((world, cdn), (socket, mut other_end)) = (start(), lingering());
        let _bob = way(&cdn, socket.as_fd());
        drop(socket);
        cdn.signal(Signal::CONT);
        assert_serves(&world, &cdn);
        // Spry does close it.
        other_end.set_read_timeout(Some(PATIENCE)).unwrap();
        other_end.read_to_end(&mut Vec::new()).unwrap();
    }
}
