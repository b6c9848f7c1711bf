//! The table against the running kernel.

mod arena;
mod names;

use std::fs::File;
use std::io::Write;
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use arena::{Arena, at_most, exactly, perform, registers};
use libc::*;

const CWD: u64 = AT_FDCWD as u64;

fn fd(file: &impl AsRawFd) -> u64 {
    file.as_raw_fd() as u64
}

fn open(number: i64, args: &[u64]) -> OwnedFd {
    let result = perform(number, registers(args));
    assert!(result >= 0);
    // SAFETY: the call has just made this descriptor.
    unsafe { OwnedFd::from_raw_fd(result as i32) }
}

fn file_of_ten_bytes() -> File {
    let file = tempfile::tempfile().unwrap();
    std::os::unix::fs::FileExt::write_all_at(&file, b"0123456789", 0).unwrap();
    file
}

/// A socket with two datagrams waiting, and its peer.
fn mailbox() -> (UdpSocket, UdpSocket) {
    let [receiver, sender] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    for message in ["first message", "second"] {
        sender.send_to(message.as_bytes(), receiver.local_addr().unwrap()).unwrap();
    }
    (receiver, sender)
}

/// A vector of two buffers, of 4 and 60 bytes.
fn two_buffers(arena: &mut Arena) -> u64 {
    let (first, second) = (arena.buffer(4), arena.buffer(60));
    arena.words(&[first, 4, second, 60])
}

#[test]
fn calls_that_fill_one_structure() {
    const BUFFER: u64 = u64::MAX - 1;
    let file = file_of_ten_bytes();
    let terminal = File::options().read(true).write(true).open("/dev/ptmx").unwrap();
    let timer = open(SYS_timerfd_create, &[CLOCK_MONOTONIC as u64, 0]);
    let (file, terminal, timer) = (fd(&file), fd(&terminal), fd(&timer));
    let calls: &[(i64, &[u64])] = &[
        (SYS_fstat, &[file, BUFFER]),
        (SYS_fstatfs, &[file, BUFFER]),
        (SYS_pread64, &[file, BUFFER, 64, 3]),
        (SYS_getcwd, &[BUFFER, 1024]),
        (SYS_uname, &[BUFFER]),
        (SYS_sysinfo, &[BUFFER]),
        (SYS_times, &[BUFFER]),
        (SYS_time, &[BUFFER]),
        (SYS_getrandom, &[BUFFER, 33, 0]),
        (SYS_getrusage, &[0, BUFFER]),
        (SYS_getrlimit, &[RLIMIT_NOFILE as u64, BUFFER]),
        (SYS_prlimit64, &[0, RLIMIT_NOFILE as u64, 0, BUFFER]),
        (SYS_getresuid, &[BUFFER, BUFFER, BUFFER]),
        (SYS_getgroups, &[200, BUFFER]),
        (SYS_getcpu, &[BUFFER, BUFFER]),
        (SYS_gettimeofday, &[BUFFER, BUFFER]),
        (SYS_clock_gettime, &[CLOCK_MONOTONIC as u64, BUFFER]),
        (SYS_getitimer, &[0, BUFFER]),
        (SYS_timerfd_gettime, &[timer, BUFFER]),
        (SYS_rt_sigaction, &[SIGUSR1 as u64, 0, BUFFER, 8]),
        (SYS_rt_sigprocmask, &[0, 0, BUFFER, 8]),
        (SYS_rt_sigpending, &[BUFFER, 4]),
        (SYS_sigaltstack, &[0, BUFFER]),
        (SYS_sched_getaffinity, &[0, 1024, BUFFER]),
        (SYS_sched_getparam, &[0, BUFFER]),
        (SYS_sched_getattr, &[0, BUFFER, 48, 0]),
        (SYS_get_robust_list, &[0, BUFFER, BUFFER]),
        (SYS_prctl, &[PR_GET_NAME as u64, BUFFER]),
        (SYS_prctl, &[PR_GET_PDEATHSIG as u64, BUFFER]),
        (SYS_arch_prctl, &[0x1003, BUFFER]),
        (SYS_fcntl, &[file, 16, BUFFER]),
        (SYS_ioctl, &[file, FIONREAD, BUFFER]),
        (SYS_ioctl, &[terminal, TCGETS, BUFFER]),
        (SYS_ioctl, &[terminal, TCGETS2, BUFFER]),
        (SYS_ioctl, &[terminal, TIOCGWINSZ, BUFFER]),
        (SYS_ioctl, &[terminal, TIOCGPTN, BUFFER]),
        (SYS_shmctl, &[0, IPC_INFO as u64, BUFFER]),
        (SYS_shmctl, &[0, 14, BUFFER]),
        (SYS_msgctl, &[0, IPC_INFO as u64, BUFFER]),
        (SYS_semctl, &[0, 0, IPC_INFO as u64, BUFFER]),
    ];
    for &(number, args) in calls {
        println!("{} {args:x?}", syscalls::name(number as u64));
        exactly(|arena| {
            let args: Vec<_> =
                args.iter().map(|&arg| if arg == BUFFER { arena.buffer(1024) } else { arg }).collect();
            arena.succeed(number, &args);
        });
    }
}

#[test]
fn files_and_directories() {
    let directory = tempfile::tempdir().unwrap();
    for length in 1..=9 {
        std::os::unix::fs::symlink("target", directory.path().join("x".repeat(length))).unwrap();
    }
    let link = directory.path().join("x");
    exactly(|a| {
        let args = [CWD, a.text(&link), AT_SYMLINK_NOFOLLOW as u64, 0x7ff, a.buffer(512)];
        a.succeed(SYS_statx, &args);
    });
    exactly(|a| {
        let args = [a.text(&link), a.buffer(64), 64];
        a.succeed(SYS_readlink, &args);
    });
    exactly(|a| {
        let args = [a.text(&link), a.buffer(144)];
        assert_eq!(a.call(SYS_stat, &args), -i64::from(ENOENT));
    });
    for number in [SYS_getdents, SYS_getdents64] {
        exactly(|a| {
            let listed = File::open(&directory).unwrap();
            let args = [fd(&listed), a.buffer(1024), 1024];
            a.succeed(number, &args);
        });
    }
    exactly(|a| {
        let file = file_of_ten_bytes();
        let args = [fd(&file), two_buffers(a), 2];
        assert_eq!(a.call(SYS_readv, &args), 10);
    });
    exactly(|a| {
        let file = file_of_ten_bytes();
        let vector = [a.bytes(b"ab"), 2, a.bytes(b"cde"), 3];
        let args = [fd(&file), a.words(&vector), 2, 1];
        assert_eq!(a.call(SYS_pwritev, &args), 5);
    });
}

#[test]
fn a_lock_query_gets_a_pid_only_from_a_conflict() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let other = file.reopen().unwrap();
    let lock = [(0, 4, F_WRLCK as u64), (8, 8, 0), (16, 8, 0)];
    let query = |a: &mut Arena| {
        let args = [fd(&file), F_GETLK as u64, a.record(32, &lock)];
        a.succeed(SYS_fcntl, &args);
    };
    exactly(query);
    exactly(|a| {
        let args = [fd(&other), F_OFD_SETLK as u64, a.record(32, &lock)];
        a.set(args[2] + 24, &[0; 4]);
        a.succeed(SYS_fcntl, &args);
    });
    exactly(query);
}

#[test]
fn datagrams_and_their_senders() {
    for capacity in [6, 128] {
        exactly(|a| {
            let (socket, _sender) = mailbox();
            let args = [fd(&socket), a.buffer(64), 64, 0, a.buffer(128), a.int(capacity)];
            assert_eq!(a.call(SYS_recvfrom, &args), 13);
        });
    }
    exactly(|a| {
        let (socket, sender) = mailbox();
        let port = socket.local_addr().unwrap().port().to_be();
        let to = a.record(16, &[(0, 2, AF_INET as u64), (2, 2, port.into()), (4, 4, 0x0100_007f)]);
        let args = [fd(&sender), a.bytes(b"hello"), 5, 0, to, 16];
        assert_eq!(a.call(SYS_sendto, &args), 5);
    });
    exactly(|a| {
        let (socket, _sender) = mailbox();
        let headers = a.buffer(3 * 64);
        for header in [headers, headers + 64, headers + 128] {
            let vector = two_buffers(a);
            for (offset, value) in [(0, 0), (16, vector), (24, 2), (40, 0)] {
                a.set(header + offset, &u64::to_le_bytes(value));
            }
        }
        assert_eq!(a.call(SYS_recvmmsg, &[fd(&socket), headers, 3, MSG_DONTWAIT as u64, 0]), 2);
    });
}

#[test]
fn control_messages_without_their_padding() {
    let (sender, receiver) = UnixDatagram::pair().unwrap();
    receiver.set_nonblocking(true).unwrap();
    exactly(|a| {
        let vector = [a.bytes(b"hello"), 5];
        let vector = a.words(&vector);
        let rights =
            a.record(24, &[(0, 8, 20), (8, 4, SOL_SOCKET as u64), (12, 4, SCM_RIGHTS as u64), (16, 4, 2)]);
        let header = a.record(56, &[(0, 8, 0), (16, 8, vector), (24, 8, 1), (32, 8, rights), (40, 8, 24)]);
        assert_eq!(a.call(SYS_sendmsg, &[fd(&sender), header, 0]), 5);
    });
    exactly(|a| {
        let (name, vector, control) = (a.buffer(128), two_buffers(a), a.buffer(64));
        let fields = [(0, 8, name), (8, 4, 128), (16, 8, vector), (24, 8, 2), (32, 8, control), (40, 8, 64)];
        let header = a.record(56, &fields);
        assert_eq!(a.call(SYS_recvmsg, &[fd(&receiver), header, 0]), 5);
    });
}

#[test]
fn bytes_that_tcp_discards_are_not_written() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    exactly(|a| {
        TcpStream::connect(listener.local_addr().unwrap()).unwrap().write_all(b"dropped").unwrap();
        let (stream, _) = listener.accept().unwrap();
        let args = [fd(&stream), a.buffer(64), 64, MSG_TRUNC as u64];
        assert_eq!(a.call(SYS_recvfrom, &args), 7);
    });
}

#[test]
fn socket_names_options_and_interfaces() {
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    for (level, option) in [(SOL_SOCKET, SO_TYPE), (SOL_SOCKET, SO_RCVTIMEO), (SOL_TCP, TCP_CONGESTION)] {
        exactly(|a| {
            let args = [fd(&socket), level as u64, option as u64, a.buffer(512), a.int(512)];
            a.succeed(SYS_getsockopt, &args);
        });
    }
    exactly(|a| {
        let directory = tempfile::tempdir().unwrap();
        let socket = UnixDatagram::unbound().unwrap();
        let address = a.record(110, &[(0, 2, AF_UNIX as u64)]);
        a.set(address + 2, format!("{}/socket\0", directory.path().display()).as_bytes());
        a.succeed(SYS_bind, &[fd(&socket), address, 110]);
    });
    for request in [SIOCGIFFLAGS, SIOCGIFMTU, SIOCGIFINDEX, SIOCGIFADDR, SIOCGIFHWADDR] {
        at_most(|a| {
            let args =
                [fd(&socket), request, a.record(40, &[(0, 3, u64::from_le_bytes(*b"lo\0\0\0\0\0\0"))])];
            a.succeed(SYS_ioctl, &args);
        });
    }
    at_most(|a| {
        let args = [fd(&socket), SIOCGIFNAME, a.record(40, &[(16, 4, 1)])];
        a.succeed(SYS_ioctl, &args);
    });
    exactly(|a| {
        let buffer = a.buffer(40);
        let args = [fd(&socket), SIOCGIFCONF, a.record(16, &[(0, 4, 40), (8, 8, buffer)])];
        a.succeed(SYS_ioctl, &args);
    });
}

#[test]
fn polling_and_futexes() {
    let (socket, _sender) = mailbox();
    exactly(|a| {
        let set = a.record(16, &[(0, 4, fd(&socket)), (4, 2, POLLIN as u64), (8, 4, u64::MAX)]);
        assert_eq!(a.call(SYS_poll, &[set, 2, 1000]), 1);
    });
    let epoll = open(SYS_epoll_create1, &[0]);
    let event = epoll_event { events: EPOLLIN as u32, u64: 7 };
    assert_eq!(perform(SYS_epoll_ctl, [fd(&epoll), 1, fd(&socket), &raw const event as u64, 0, 0]), 0);
    exactly(|a| {
        let args = [fd(&epoll), a.buffer(48), 4, 1000];
        assert_eq!(a.call(SYS_epoll_pwait, &args), 1);
    });
    exactly(|a| {
        let args = [a.int(1), FUTEX_WAIT as u64, 1, a.words(&[0, 1])];
        assert_eq!(a.call(SYS_futex, &args), -i64::from(ETIMEDOUT));
    });
    exactly(|a| {
        let args = [a.buffer(4), FUTEX_WAKE as u64, 1];
        assert_eq!(a.call(SYS_futex, &args), 0);
    });
    exactly(|a| {
        let args = [a.words(&[0, 1]), a.buffer(16)];
        a.succeed(SYS_nanosleep, &args);
    });
}

#[test]
#[expect(clippy::zombie_processes, reason = "the calls under test reap the children")]
fn reports_on_children() {
    exactly(|a| {
        let child = Command::new("true").spawn().unwrap();
        let args = [child.id().into(), a.buffer(4), 0, a.buffer(144)];
        a.succeed(SYS_wait4, &args);
    });
    exactly(|a| {
        let child = Command::new("true").spawn().unwrap();
        let args = [P_PID.into(), child.id().into(), a.buffer(128), WEXITED as u64, 0];
        a.succeed(SYS_waitid, &args);
    });
}

#[test]
fn system_v_objects() {
    let queue = perform(SYS_msgget, registers(&[0, 0o600])) as u64;
    let set = perform(SYS_semget, registers(&[0, 3, 0o600])) as u64;
    exactly(|a| {
        let args = [queue, a.bytes(b"\x01\0\0\0\0\0\0\0hello"), 5, IPC_NOWAIT as u64];
        a.succeed(SYS_msgsnd, &args);
    });
    exactly(|a| {
        let args = [queue, a.buffer(72), 64, 0, IPC_NOWAIT as u64];
        a.succeed(SYS_msgrcv, &args);
    });
    exactly(|a| {
        let args = [queue, IPC_STAT as u64, a.buffer(256)];
        a.succeed(SYS_msgctl, &args);
    });
    for command in [IPC_STAT, GETALL] {
        exactly(|a| {
            let args = [set, 0, command as u64, a.buffer(256)];
            a.succeed(SYS_semctl, &args);
        });
    }
    assert_eq!(perform(SYS_msgctl, registers(&[queue, IPC_RMID as u64])), 0);
    assert_eq!(perform(SYS_semctl, registers(&[set, 0, IPC_RMID as u64])), 0);
}
