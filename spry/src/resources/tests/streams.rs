use libc::{EAGAIN, O_RDONLY, O_WRONLY, POLLIN, POLLOUT, SOCK_DGRAM, SOCK_STREAM};
use rustix::fs::{CWD, Mode, mkfifoat};
use wire::local::{Socket, SocketOption};

use super::*;

/// 127.0.0.1, on a port for the kernel to choose.
fn loopback(r#type: i32) -> Socket {
    let family = (libc::AF_INET as u16).to_ne_bytes();
    let address = [&family[..], &[0, 0, 127, 0, 0, 1], &[0; 8]].concat();
    Socket { family: libc::AF_INET, r#type, address, bind: true, ..Socket::default() }
}

fn unix(path: Vec<u8>) -> Socket {
    let address = [(libc::AF_UNIX as u16).to_ne_bytes().into(), path].concat();
    Socket { family: libc::AF_UNIX, address, ..loopback(SOCK_STREAM) }
}

impl Site {
    async fn socket(&mut self, socket: Socket) -> Reply {
        let handle = self.reserve();
        self.call((handle, Op::Socket(socket))).await
    }

    /// The handle, and how to connect to it.
    async fn bind(&mut self, socket: Socket) -> (u64, Socket) {
        let handle = ok(self.socket(socket.clone()).await);
        let address = self.call((handle, Op::Address(false))).await.address;
        (handle, Socket { address, bind: false, ..socket })
    }

    /// Makes a call, and again for as long as it would block.
    async fn insist(&mut self, request: (u64, Op)) -> Reply {
        for _ in 0..2000 {
            match self.call(request.clone()).await {
                Reply { wait: Some(_), .. } => tokio::time::sleep(Duration::from_millis(10)).await,
                reply => return reply,
            }
        }
        panic!("it still blocks");
    }

    /// What home was last told of a handle.
    fn announced(&self, handle: u64) -> i16 {
        self.news.lock().unwrap().iter().rfind(|ready| ready.handle == handle).unwrap().events as i16
    }
}

#[track_caller]
fn blocks(reply: Reply, errno: i32, events: i16) {
    assert_eq!((reply.result, reply.wait), ((-errno).into(), Some(events as u32)));
}

#[tokio::test]
async fn a_stream_is_labelled_and_guarded_by_its_rule() {
    let mut site = Site::new(&[
        "listen: '127.0.0.1:*', secret: a, write: false",
        "listen: 'unix:~/s', secret: a, write: false",
        "connect: '127.0.0.1:*', accepts: b",
        "connect: 'unix:~/s', accepts: b",
    ]);
    for socket in [loopback(SOCK_STREAM), unix(site.name("s"))] {
        let (listener, socket) = site.bind(socket).await;
        let client = ok(site.socket(socket.clone()).await);
        let connect = (client, Op::Connect(socket.address));
        fails(site.insist(connect.clone()).await, libc::ECONNREFUSED);
        fails(site.call((client, Op::Listen(4))).await, libc::EINVAL);
        ok(site.call((listener, Op::Listen(4))).await);
        let accept = (listener, Op::Accept(site.reserve()));
        blocks(site.call(accept.clone()).await, EAGAIN, POLLIN);

        ok(site.insist(connect).await);
        let accepted = site.insist(accept).await;
        assert_eq!(accepted.address, site.call((client, Op::Address(false))).await.address);
        let server = ok(accepted);
        blocks(site.call(read(server, 9)).await, EAGAIN, POLLIN);
        refused(site.call(write(client, "no", &["a"])).await, "accepts: [a]");
        refused(site.call(write(server, "no", &[])).await, "write: true");
        ok(site.call(write(client, "hello", &["b"])).await);
        let peek = Read { length: 2, offset: None, flags: libc::MSG_PEEK };
        holds(site.insist((server, Op::Read(peek))).await, "he", &["a"]);
        assert_eq!(site.announced(server), POLLIN | POLLOUT);
        holds(site.call(read(server, 9)).await, "hello", &["a"]);
        assert_eq!(site.announced(server), POLLOUT);

        ok(site.call((client, Op::Shutdown(libc::SHUT_WR))).await);
        holds(site.insist(read(server, 9)).await, "", &[]);
        fails(site.call(write(client, "late", &[])).await, libc::EPIPE);
    }
}

#[tokio::test]
async fn a_datagram_is_judged_by_the_rule_for_where_it_goes() {
    let mut site = Site::new(&[
        "listen: 'udp://127.0.0.1:*', accepts: a",
        "connect: 'udp://127.0.0.2:*', accepts: b, secret: b",
    ]);
    let (server, _) = site.bind(loopback(SOCK_DGRAM)).await;
    let port = site.call((server, Op::Address(false))).await.address[2..4].try_into().unwrap();
    let send_to = |other: &std::net::UdpSocket, secret: &str| {
        let std::net::SocketAddr::V4(other) = other.local_addr().unwrap() else { unreachable!() };
        let mut address = loopback(SOCK_DGRAM).address;
        address.splice(2..8, other.port().to_be_bytes().into_iter().chain(other.ip().octets()));
        (server, Op::Write(Write { address, secrets: vec![secret.into()], ..Write::default() }))
    };
    let [client, ruled] = ["127.0.0.1:0", "127.0.0.2:0"].map(|at| std::net::UdpSocket::bind(at).unwrap());
    refused(site.call(send_to(&client, "a")).await, "no rule gives it");
    client.send_to(b"ping", ("127.0.0.1", u16::from_be_bytes(port))).unwrap();
    holds(site.insist(read(server, 9)).await, "ping", &[]);
    ok(site.call(send_to(&client, "a")).await);
    refused(site.call(send_to(&client, "b")).await, "does not accept");

    refused(site.call(send_to(&ruled, "a")).await, "does not accept");
    ok(site.call(send_to(&ruled, "b")).await);
    ruled.send_to(b"pong", ("127.0.0.1", u16::from_be_bytes(port))).unwrap();
    holds(site.insist(read(server, 9)).await, "pong", &["b"]);
}

#[tokio::test]
async fn a_socket_needs_a_rule_a_whole_address_and_harmless_options() {
    let mut site = Site::new(&["listen: 'udp://127.0.0.1:*'", "connect: 'unix:~/run/*'"]);
    refused(site.socket(loopback(SOCK_STREAM)).await, "127.0.0.1:0: no rule gives it");
    site.link("run/s", "../elsewhere");
    refused(site.socket(Socket { bind: false, ..unix(site.name("run/s")) }).await, "no rule gives");
    for length in [0, 1, 8, 200] {
        let mut socket = loopback(SOCK_DGRAM);
        socket.address.resize(length, 0);
        fails(site.socket(socket).await, libc::EINVAL);
    }
    let mark = SocketOption { level: libc::SOL_SOCKET, name: libc::SO_MARK, value: vec![0; 4], room: 0 };
    fails(site.socket(Socket { options: vec![mark], ..loopback(SOCK_DGRAM) }).await, libc::ENOPROTOOPT);
}

#[tokio::test]
async fn a_fifo_waits_for_its_other_end() {
    let mut site = Site::new(&["path: ~/fifo, secret: a, write: true"]);
    mkfifoat(CWD, site.path("fifo"), Mode::RWXU).unwrap();
    fails(site.open("fifo", O_WRONLY | libc::O_NONBLOCK).await, libc::ENXIO);
    blocks(site.open("fifo", O_WRONLY).await, libc::ENXIO, 0);
    let reader = ok(site.open("fifo", O_RDONLY).await);
    blocks(site.call(read(reader, 9)).await, EAGAIN, POLLIN);
    let writer = ok(site.open("fifo", O_WRONLY).await);
    assert_eq!(site.announced(reader), 0);
    assert_eq!(ok(site.call(write(writer, "hello", &[])).await), 5);
    assert_eq!(site.announced(reader), POLLIN);
    holds(site.call(read(reader, 9)).await, "hello", &["a"]);
    site.handles.forget(writer);
    holds(site.call(read(reader, 9)).await, "", &[]);
}
