use libc::{O_RDONLY, O_WRONLY, SOCK_DGRAM, SOCK_NONBLOCK, SOCK_STREAM};
use rustix::fs::{CWD, Mode, mkfifoat};
use wire::local::{Accept, Listen, Name, Shutdown, Socket, StatusFlags};

use super::*;

/// 127.0.0.1, on a port for the kernel to choose.
fn loopback(r#type: i32) -> Socket {
    let family = (libc::AF_INET as u16).to_ne_bytes();
    Socket { r#type, address: [&family[..], &[0, 0, 127, 0, 0, 1], &[0; 8]].concat() }
}

fn unix(path: Vec<u8>) -> Socket {
    Socket { r#type: SOCK_STREAM, address: [(libc::AF_UNIX as u16).to_ne_bytes().into(), path].concat() }
}

impl Site {
    /// The handle, and how to connect to it.
    async fn bind(&mut self, socket: Socket) -> (u64, Socket) {
        let handle = ok(self.call(Op::Bind(socket.clone())).await);
        (handle, Socket { address: self.call(Op::Name(Name { handle, peer: false })).await.data, ..socket })
    }
}

#[tokio::test]
async fn a_stream_is_labelled_and_guarded_by_its_rule() {
    let mut site = Site::new(&[
        "listen: '127.0.0.1:*', secret: a, write: false",
        "listen: 'unix:~/s', secret: a, write: false",
        "connect: '127.0.0.1:*', accepts: b, write: true",
        "connect: 'unix:~/s', accepts: b, write: true",
    ]);
    for socket in [loopback(SOCK_STREAM), unix(site.name("s"))] {
        let (listener, address) = site.bind(socket).await;
        fails(site.call(Op::Connect(address.clone())).await, libc::ECONNREFUSED);
        ok(site.call(Op::Listen(Listen { handle: listener, backlog: 4 })).await);
        let accept = Op::Accept(Accept { handle: listener, flags: 0 });
        site.interrupt(accept.clone()).await;

        let client = ok(site.call(Op::Connect(address)).await);
        let accepted = site.call(accept).await;
        assert_eq!(accepted.data, site.call(Op::Name(Name { handle: client, peer: false })).await.data);
        let server = ok(accepted);
        site.interrupt(read(server, 9)).await;
        refused(site.call(write(client, "no", &["a"])).await, "accepts: [a]");
        refused(site.call(write(server, "no", &[])).await, "write: true");
        ok(site.call(write(client, "hello", &["b"])).await);
        let peek = Read { handle: server, length: 2, offset: None, flags: libc::MSG_PEEK };
        holds(site.call(Op::Read(peek)).await, "he", &["a"]);
        holds(site.call(read(server, 9)).await, "hello", &["a"]);

        ok(site.call(Op::Shutdown(Shutdown { handle: client, how: libc::SHUT_WR })).await);
        holds(site.call(read(server, 9)).await, "", &[]);
        fails(site.call(write(client, "late", &[])).await, libc::EPIPE);
    }
}

#[tokio::test]
async fn a_nonblocking_socket_does_not_wait() {
    let mut site =
        Site::new(&["listen: 'udp://127.0.0.1:*', secret: a", "connect: 'udp://127.0.0.1:*', write: true"]);
    let (handle, address) = site.bind(loopback(SOCK_DGRAM | SOCK_NONBLOCK)).await;
    fails(site.call(read(handle, 9)).await, libc::EAGAIN);
    ok(site.call(Op::StatusFlags(StatusFlags { handle, set: Some(0) })).await);
    assert_eq!(
        site.call(Op::StatusFlags(StatusFlags { handle, set: None })).await.result,
        i64::from(libc::O_RDWR)
    );
    site.interrupt(read(handle, 9)).await;
    let impatient = Read { handle, length: 9, offset: None, flags: libc::MSG_DONTWAIT };
    fails(site.call(Op::Read(impatient)).await, libc::EAGAIN);

    let sender = ok(site.call(Op::Connect(address)).await);
    ok(site.call(write(sender, "ping", &[])).await);
    holds(site.call(read(handle, 9)).await, "ping", &["a"]);
}

#[tokio::test]
async fn a_socket_needs_a_rule_and_a_whole_address() {
    let mut site = Site::new(&["listen: 'udp://127.0.0.1:*'", "connect: 'unix:~/run/*'"]);
    refused(site.call(Op::Bind(loopback(SOCK_STREAM))).await, "127.0.0.1:0: no rule gives it");
    site.link("run/s", "../elsewhere");
    refused(site.call(Op::Connect(unix(site.name("run/s")))).await, "no rule gives");
    for length in [0, 1, 8, 200] {
        let mut socket = loopback(SOCK_DGRAM);
        socket.address.resize(length, 0);
        fails(site.call(Op::Bind(socket)).await, libc::EINVAL);
    }
}

#[tokio::test]
async fn a_fifo_waits_for_its_other_end_while_other_calls_go_on() {
    let mut site = Site::new(&["path: ~/fifo, secret: a, write: true"]);
    mkfifoat(CWD, site.path("fifo"), Mode::RWXU).unwrap();
    let open_to_write = Op::Open(Open { path: site.name("fifo"), flags: O_WRONLY, mode: 0 });
    fails(site.open("fifo", O_WRONLY | libc::O_NONBLOCK).await, libc::ENXIO);
    site.interrupt(open_to_write.clone()).await;
    let reader = ok(site.open("fifo", O_RDONLY).await);
    site.interrupt(read(reader, 9)).await;
    let writer = ok(site.call(open_to_write).await);

    let resources = Resources::new(site.resources.view.clone());
    let mut child = site.handles.clone();
    let (received, sent) = tokio::join!(
        biased;
        site.call(read(reader, 9)),
        resources.call(&mut child, true, Call { op: Some(write(writer, "hello", &[])) }),
    );
    assert_eq!(ok(sent), 5);
    holds(received, "hello", &["a"]);
    drop(child);
    site.handles.forget(writer);
    holds(site.call(read(reader, 9)).await, "", &[]);
}
