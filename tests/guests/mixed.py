"""Scenarios that mix home's descriptors with a Spry's, run as `mixed.py SCENARIO DIRECTORY`.

Each prints what it sees, for comparison with a native run. A Spry has the directory and these addresses.
"""

import errno
import fcntl
import mmap
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import termios
import threading
from contextlib import suppress
from pathlib import Path
from select import EPOLLET, EPOLLIN, EPOLLONESHOT, EPOLLOUT, EPOLLRDHUP, POLLIN, POLLOUT
from socket import AF_INET, AF_INET6, AF_UNIX, SO_ERROR, SOCK_DGRAM, SOL_SOCKET

LISTENED, CONNECTED = "127.0.0.2", "127.0.0.3"
PATIENCE = 30
DIRECTORY = Path(sys.argv[2])
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function


def attempt(function, *arguments):
    """The result, or the name of the error."""
    try:
        return function(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]


def connection():
    """Home's end, and the Spry's."""
    with socket.create_server((LISTENED, 0)) as listener:
        near = socket.create_connection(listener.getsockname())
        return near, listener.accept()[0]


def events(fd, wanted=POLLIN | POLLOUT, seconds=0):
    poller = select.poll()
    poller.register(fd, wanted)
    return sum(found for _, found in poller.poll(1000 * seconds))


def wait(fd, wanted=POLLIN):
    assert events(fd, wanted, PATIENCE)


def fill(fd):
    """Writes until a descriptor that does not block would, and says how much that took."""
    total = 0
    with suppress(BlockingIOError):
        while True:
            total += os.write(fd, bytes(1 << 16))
    return total


def drain(fd, total):
    while total:
        wait(fd)
        total -= len(os.read(fd, 1 << 20))


def unix_connection():
    """Like `connection`. Unlike TCP's, its buffers do not change of their own accord."""
    listener, near = socket.socket(AF_UNIX), socket.socket(AF_UNIX)
    listener.bind(str(DIRECTORY / "listened"))
    listener.listen()
    near.connect(listener.getsockname())
    return near, listener.accept()[0]


# Waiting.


@scenario
def poll_levels():
    near, far = connection()
    print("idle", events(far), events(far, POLLIN, 0.05))
    near.send(b"abc")
    wait(far)
    print(far.recv(1), events(far), fcntl.ioctl(far, termios.FIONREAD, bytes(4)))
    print(far.recv(9), events(far))
    near.shutdown(socket.SHUT_WR)
    wait(far, select.POLLRDHUP)
    print(far.recv(9), events(far, POLLIN | select.POLLRDHUP))
    far.shutdown(socket.SHUT_WR)
    print(events(far), near.recv(9))


@scenario
def select_among_owners():
    (near, far), (pipe, into_pipe) = connection(), os.pipe()
    os.mkfifo(DIRECTORY / "fifo")
    fifo = os.open(DIRECTORY / "fifo", os.O_RDWR)
    names = {far.fileno(): "socket", pipe: "pipe", fifo: "fifo"}
    for into in [near.fileno(), into_pipe, fifo]:
        os.write(into, b"x")
        (ready,) = select.select(names, [], [], PATIENCE)[0]
        print(names[ready], os.read(ready, 9), select.select(names, [], [], 0)[0])
    file = os.open(DIRECTORY / "poem", os.O_RDONLY)
    print(events(file), attempt(select.epoll().register, file))


@scenario
def room_to_write():
    near, far = unix_connection()
    far.setblocking(False)
    edges = select.epoll()
    edges.register(far, EPOLLOUT | EPOLLET)
    for _ in range(3):
        print([found for _, found in edges.poll(PATIENCE)])
        total = fill(far.fileno())
        print(events(far), edges.poll(0))
        drain(near.fileno(), total)


@scenario
def epoll_edges():
    near, far = connection()
    for mode in [0, EPOLLET, EPOLLONESHOT]:
        with select.epoll() as poller:
            poller.register(far, EPOLLIN | EPOLLRDHUP | mode)
            near.send(b"ab")
            print(mode, len(poller.poll(PATIENCE)), len(poller.poll(0)), far.recv(1), len(poller.poll(0)))
            near.send(b"c")
            print(len(poller.poll(0.1 if mode == EPOLLONESHOT else PATIENCE)))
            poller.modify(far, EPOLLIN | mode)
            print(len(poller.poll(PATIENCE)), far.recv(2, socket.MSG_WAITALL), poller.poll(0))
    poller = select.epoll()
    poller.register(far, EPOLLOUT)
    far.close()
    print(poller.poll(0), near.recv(1))


@scenario
def no_lost_edge():
    near, far = connection()
    rounds = 200
    if os.fork() == 0:
        for _ in range(rounds):
            near.send(b"a")
            near.send(b"b")
            near.recv(1)
        os._exit(0)
    near.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
    far.setblocking(False)
    poller = select.epoll()
    poller.register(far, EPOLLIN | EPOLLET)
    for _ in range(rounds):
        received = b""
        while received != b"ab":
            assert poller.poll(PATIENCE)
            with suppress(BlockingIOError):
                while True:
                    received += far.recv(1)
        far.send(b"!")
    print(os.wait()[1])


@scenario
def waiting_in_vain():
    _near, far = connection()
    poller = select.epoll()
    poller.register(far, EPOLLIN)
    for _ in range(50):
        assert not events(far, POLLIN, 0.002) and not poller.poll(0.002)
    print(select.select([far], [], [], 0.1))


@scenario
def timeouts():
    listener = socket.create_server((LISTENED, 0))
    listener.setsockopt(SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("qq", 0, 40_000))
    print(attempt(listener._accept))
    _near = socket.create_connection(listener.getsockname())
    wait(listener)
    far = listener.accept()[0]
    print(attempt(far.recv, 1), attempt(far.recv, 1, socket.MSG_DONTWAIT))


@scenario
def large_blocking_transfers():
    near, far = connection()
    data = bytes(range(251)) * 40_000

    def echo():
        near.sendall(near.recv(len(data), socket.MSG_WAITALL))

    threading.Thread(target=echo).start()
    print(far.send(data), far.recv(len(data), socket.MSG_WAITALL) == data)


@scenario
def threads_go_on():
    near, far = connection()
    reader = threading.Thread(target=lambda: print(far.recv(9)))
    reader.start()
    for _ in range(10):
        far.send(b"?")
        near.recv(1)
    near.send(b"at last")
    reader.join()


@scenario
def fifo_between_processes():
    os.mkfifo(DIRECTORY / "fifo")
    for opens_first, opens_second in [("rb", "wb"), ("wb", "rb")]:
        child = os.fork()
        with (DIRECTORY / "fifo").open(opens_first if child else opens_second) as end:
            if end.readable():
                print(len(end.read()), flush=True)
            else:
                end.write(bytes(200_000))
        if not child:
            os._exit(0)
        os.wait()


# Sockets.


@scenario
def nonblocking_connect():
    server = socket.socket()
    server.bind((CONNECTED, 0))
    client = socket.socket()
    client.setblocking(False)
    poller = select.epoll()
    poller.register(client, EPOLLOUT | EPOLLET)
    poller.poll(0)
    print(attempt(client.connect, server.getsockname()), len(poller.poll(PATIENCE)))
    print(errno.errorcode[client.getsockopt(SOL_SOCKET, SO_ERROR)], os.get_blocking(client.fileno()))
    client = socket.socket()
    print(attempt(client.connect, server.getsockname()))
    server.listen()
    client.connect(server.getsockname())
    print(events(client), server.accept()[1] == client.getsockname(), client.get_inheritable())
    print(attempt(client.connect, server.getsockname()))


@scenario
def options_and_flags():
    def options(of):
        names = [socket.SO_REUSEADDR, socket.SO_KEEPALIVE, socket.SO_RCVBUF, socket.SO_TYPE]
        general = [of.getsockopt(SOL_SOCKET, name) for name in [*names, socket.SO_ACCEPTCONN]]
        return general, of.getsockopt(socket.SOL_TCP, socket.TCP_NODELAY)

    listener = socket.socket(AF_INET6)
    listener.setsockopt(SOL_SOCKET, socket.SO_RCVBUF, 20_000)
    listener.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
    listener.bind(("::1", 0))
    listener.setsockopt(SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.listen()
    print(options(listener), attempt(socket.socket(AF_INET6).bind, listener.getsockname()))
    near = socket.create_connection(listener.getsockname()[:2])
    far, address = listener.accept()
    print(options(far), address == near.getsockname() == far.getpeername(), far.get_inheritable())
    print(fcntl.fcntl(far, fcntl.F_GETFL), far.setblocking(False), fcntl.fcntl(far.dup(), fcntl.F_GETFL))
    unused = socket.create_server((LISTENED, 0))
    address = unused.getsockname()
    unused.close()
    print(socket.create_server(address).getsockname() == address)


@scenario
def datagrams():
    server, client = socket.socket(AF_INET, SOCK_DGRAM), socket.socket(AF_INET, SOCK_DGRAM)
    server.bind((LISTENED, 0))
    for message in [b"one", b"", b"three"]:
        client.sendto(message, server.getsockname())
    data, sender = server.recvfrom(9)
    print(data, sender[1] == client.getsockname()[1], server.recv(9), server.recvmsg(2)[:3], events(server))
    print(server.sendmsg([b"an ", b"answer"], [], 0, sender), client.recv(99))


@scenario
def unconnected_datagrams():
    server, client = socket.socket(AF_INET, SOCK_DGRAM), socket.socket(AF_INET, SOCK_DGRAM)
    server.bind((CONNECTED, 0))
    client.sendto(b"question", server.getsockname())
    data, sender = server.recvfrom(99)
    server.sendto(b"answer", sender)
    answer, source = client.recvfrom(99)
    print(data, answer, source == server.getsockname())


@scenario
def unix_sockets():
    os.umask(0o027)
    near, far = unix_connection()
    print(oct((DIRECTORY / "listened").stat().st_mode), near.send(b"in"), far.recv(9))
    near.close()
    wait(far, select.POLLHUP)
    print(events(far), attempt(far.send, b"late"))
    server, client = socket.socket(AF_UNIX), socket.socket(AF_UNIX)
    server.bind(str(DIRECTORY / "connected"))
    server.listen()
    os.chdir(DIRECTORY)
    client.connect("connected")
    print(client.send(b"out"), server.accept()[0].recv(9))


@scenario
def send_file():
    near, far = connection()
    Path("page").write_bytes(b"0123456789")
    print(os.sendfile(far.fileno(), os.open("page", os.O_RDONLY), 2, 5), near.recv(9))


# Descriptors.


@scenario
def passing_descriptors():
    ours, theirs = socket.socketpair()
    if os.fork() == 0:
        file, connected = socket.recv_fds(theirs, 1, 2)[1]
        wait(connected)
        print(os.read(file, 5), os.read(connected, 9), events(connected), flush=True)
        os._exit(0)
    near, far = connection()
    with far, (DIRECTORY / "poem").open("rb", buffering=0) as file:
        file.read(6)
        socket.send_fds(ours, [b"x"], [file.fileno(), far.fileno()])
    near.send(b"hello")
    print(os.wait()[1], near.recv(1))


@scenario
def close_on_exec():
    (closed_near, _closed), (kept_near, kept) = connection(), connection()
    if os.fork() == 0:
        os.dup2(kept.fileno(), 0)
        os.dup2(kept.fileno(), 1)
        os.execvp("head", ["head", "-c4"])
    _closed.close()
    kept.close()
    print(closed_near.recv(1), kept_near.send(b"echo"), kept_near.recv(9), os.wait()[1], kept_near.recv(1))


@scenario
def working_directory():
    home = Path.cwd()
    os.umask(0o027)
    os.chdir(DIRECTORY)
    Path("inner").mkdir()
    print(attempt(os.chdir, "poem"), attempt(os.chdir, "missing"), Path.cwd() == DIRECTORY)
    os.fchdir(os.open("inner", os.O_RDONLY))
    subprocess.run(["sh", "-c", 'basename "$(pwd -P)"; head -c5 ../poem >made; cat made'], check=True)
    os.umask(0)
    Path("open").touch()
    print([(name, oct(Path(name).stat().st_mode)) for name in [".", "made", "open"]])
    Path("../..", home.name, "note").write_text("at home")
    os.chdir(f"../../{home.name}")
    print(Path.cwd() == home, Path("note").read_text())


@scenario
def locks():
    first, second = [os.open(DIRECTORY / "poem", os.O_RDWR) for _ in range(2)]
    fcntl.flock(first, fcntl.LOCK_EX)
    print(attempt(fcntl.flock, second, fcntl.LOCK_SH | fcntl.LOCK_NB))
    (closer := threading.Timer(0.05, os.close, [first])).start()
    fcntl.flock(second, fcntl.LOCK_SH)
    closer.join()
    fcntl.lockf(second, fcntl.LOCK_EX, 4)
    if os.fork() == 0:
        own, mode = os.open(DIRECTORY / "poem", os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB
        print(attempt(fcntl.lockf, own, mode, 4, 2), attempt(fcntl.lockf, own, mode, 4, 4), flush=True)
        os._exit(0)
    os.wait()


@scenario
def shared_mappings():
    data = bytes(range(251)) * 10_000
    source, copy = mmap.mmap(-1, len(data)), mmap.mmap(-1, len(data) + 9)
    source[:] = data
    with (DIRECTORY / "copy").open("w+b", buffering=0) as file:
        print(file.write(source), file.seek(0), file.readinto(copy), copy[: len(data)] == data)


# For tests with a policy of their own.


def working_directory_among_threads():
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    SCENARIOS["working_directory"]()


def read_passed_secret():
    ours, theirs = socket.socketpair()
    if os.fork() == 0:
        print(attempt(os.write, 1, os.read(socket.recv_fds(theirs, 1, 1)[1][0], 9)), flush=True)
        os._exit(0)
    socket.send_fds(ours, [b"x"], [os.open(DIRECTORY / "poem", os.O_RDONLY)])
    os.wait()


def pass_to_a_stranger():
    stranger = socket.socket(AF_UNIX)
    stranger.connect(sys.argv[3])
    socket.send_fds(stranger, [b"x"], [os.open(DIRECTORY / "poem", os.O_RDONLY)])
    print(stranger.recv(99))


def read_from_a_stranger():
    stranger = socket.socket(AF_UNIX)
    stranger.connect(sys.argv[3])
    print(attempt(os.read, socket.recv_fds(stranger, 1, 1)[1][0], 5))


def stray_datagrams():
    server, bystander = socket.socket(AF_INET, SOCK_DGRAM), socket.socket(AF_INET, SOCK_DGRAM)
    server.bind((LISTENED, 0))
    bystander.bind((CONNECTED, 0))
    other = socket.socket(AF_INET, SOCK_DGRAM)
    other.bind(("127.0.0.1", 0))
    print(
        attempt(server.sendto, b"x", other.getsockname()),
        attempt(other.sendto, b"x", bystander.getsockname()),
    )


if __name__ == "__main__":
    signal.alarm(PATIENCE + 10)
    sys.stdout.reconfigure(line_buffering=True)
    (SCENARIOS.get(sys.argv[1]) or globals()[sys.argv[1]])()
