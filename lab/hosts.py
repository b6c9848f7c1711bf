"""Hosts made of network, mount, PID and time namespaces, every two joined by a veth pair.

A host's first process is a `cat` that reads from us. When we go, however we go, it exits, and the kernel
removes the host's processes, mounts and interfaces. Each host has its own /run and shares all other files.
Pids are always as we see them, not as the host does.
"""

import ctypes
import fcntl
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Self

PATIENCE = 60
NS_GET_PARENT = 0xB702
LIBC = ctypes.CDLL(None, use_errno=True)

Word = str | int | Path


class LabError(Exception):
    """Something in the lab failed. The message says what, with its output."""


def wait_until(condition: Callable[[], object], what: str, timeout: float = PATIENCE) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise LabError(f"waited {timeout} s for {what}")
        time.sleep(0.01)


def status(pid: int, field: str) -> list[str]:
    """The words of one line of /proc/PID/status."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(line.split()[1:] for line in lines if line.startswith(f"{field}:"))


def memory(pid: int) -> int:
    """The bytes that a process has resident, page tables included."""
    return 1024 * sum(int(status(pid, field)[0]) for field in ("VmRSS", "VmPTE"))


def _files(root: Path) -> list[Path]:
    """The regular files in a tree. A directory that is removed during the walk is passed over."""

    def unless_gone(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError) or Path(error.filename) == root:
            raise error

    paths = (Path(folder, name) for folder, _, names in os.walk(root, onerror=unless_gone) for name in names)
    return [path for path in paths if path.is_file()]


def may_vanish(path: Path) -> AbstractContextManager[None]:
    """A block for reading a listed file, which ends early if the file was Spry's to remove and is gone."""
    is_transient = {"spry.work", "spry.vault", "spry.ledger"} & set(path.parts)
    return suppress(FileNotFoundError) if is_transient else nullcontext()


class Process:
    """A program running on a host, with its output and errors going to one log."""

    def __init__(self, child: subprocess.Popen[str], log: Path) -> None:
        self.child, self.log, self.pid = child, log, child.pid

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def running(self) -> bool:
        return self.child.poll() is None

    def wait(self, timeout: float = PATIENCE) -> int:
        return self.child.wait(timeout)

    def wait_until(self, condition: Callable[[], object], what: str, timeout: float = PATIENCE) -> None:
        """Waits for something that this process should bring about, and gives up if the process fails."""

        def met() -> object:
            if self.child.poll():
                raise LabError(f"{self.log.stem} exited with status {self.wait()}:\n{self.output()}")
            return condition()

        wait_until(met, f"{what} ({self.log.stem})", timeout)

    def wait_for_output(self, pattern: str) -> None:
        self.wait_until(lambda: re.search(pattern, self.output()), f"output that matches {pattern}")

    def stop(self) -> int:
        self.child.terminate()
        return self.wait()


class Host:
    def __init__(self, name: str, number: int, logs: Path) -> None:
        self.name, self.address, self._logs = name, f"192.0.2.{number}", logs
        self.private = Path("/run", name)  # A directory that no other host has.
        self._children: list[subprocess.Popen[str]] = []
        namespaces = ["--net", "--mount-proc", "--pid", "--fork", "--time", f"--monotonic={number * 86400}"]
        self._holder = subprocess.Popen(
            self._boot(namespaces), stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        assert self._holder.stdin and self._holder.stdout
        self._lifeline = self._holder.stdin
        with self._holder.stdout as announcement:
            if not announcement.readline():
                raise LabError(f"cannot make the host {name}; it needs root, and time namespaces")
        self.init = self._holder.pid
        while status(self.init, "NSpid")[-1] != "1":
            self.init = int(Path(f"/proc/{self.init}/task/{self.init}/children").read_text())

    def _boot(self, namespaces: list[str]) -> list[str]:
        """A command that prints a line once the host is up, and keeps it until standard input closes."""
        boot = f"""mount -n -t tmpfs -o mode=755 run /run && mkdir {self.private} && ip link set lo up &&
                   echo up && exec env --ignore-signal=CHLD cat >/dev/null"""
        return ["unshare", *namespaces, "sh", "-c", boot]

    def close(self) -> None:
        self._lifeline.close()
        for child in self._children:  # The namespace lasts until they are reaped.
            child.wait(PATIENCE)
        self._holder.wait(PATIENCE)

    def link(self, other: "Host") -> None:
        self.ip(f"link add to-{other.init} type veth peer name to-{self.init} netns {other.init}")
        for near, far in ((self, other), (other, self)):
            near.ip(f"address add {near.address} peer {far.address} dev to-{far.init}")
            near.ip(f"link set to-{far.init} up")

    def file(self, path: Path | str) -> Path:
        """How we reach what this host calls `path`."""
        return Path(f"/proc/{self.init}/root{path}")

    def own_files(self) -> list[Path]:
        """The regular files that exist on this host only. Some may go meanwhile; see `may_vanish`."""
        return _files(self.file("/run"))

    def run(
        self,
        *argv: Word,
        check: bool = True,
        stdin: str = "",
        env: Mapping[str, str] = {},
        timeout: float = PATIENCE,
    ) -> subprocess.CompletedProcess[str]:
        """Runs a program to its end. `env` adds to our environment."""
        child = self._start(argv, env, subprocess.PIPE, subprocess.PIPE)
        try:
            output, errors = child.communicate(stdin, timeout)
        except subprocess.TimeoutExpired:
            child.kill()
            raise LabError(f"{argv[0]} on {self.name} did not end in {timeout} s") from None
        if check and child.returncode:
            raise LabError(f"{argv[0]} on {self.name} exited with status {child.returncode}:\n{errors}")
        return subprocess.CompletedProcess(child.args, child.returncode, output, errors)

    def spawn(self, *argv: Word, name: str = "", env: Mapping[str, str] = {}) -> Process:
        """Starts a program, which ends with the host at the latest."""
        log = self._logs / f"{self.name}-{len(self._children)}-{name or Path(str(argv[0])).name}.log"
        with log.open("ab") as output:
            return Process(self._start(argv, env, subprocess.DEVNULL, output.fileno()), log)

    def connect(self, port: int) -> socket.socket:
        """A TCP connection from this host to itself."""
        with self.joined("net"):
            return socket.create_connection(("127.0.0.1", port), PATIENCE)

    def pids(self) -> list[int]:
        """Every live process on this host, those in nested PID namespaces too."""
        ours = Path(f"/proc/{self.init}/ns/pid").stat().st_ino
        found = []
        for pid in sorted(int(entry.name) for entry in Path("/proc").glob("[0-9]*")):
            with suppress(OSError):  # It has just exited, or is not ours to see.
                if ours in _pid_namespaces(pid) and status(pid, "State")[0] not in "ZX":
                    found.append(pid)
        return found

    def twins(self) -> list[int]:
        """The visitors: processes in a nested PID namespace, other than its first."""
        depth = len(status(self.init, "NSpid"))
        found = []
        for pid in self.pids():
            with suppress(OSError):
                if status(pid, "NSpid")[depth:] not in ([], ["1"]):
                    found.append(pid)
        return found

    def executors(self) -> list[int]:
        """The processes that hold keys for call visits."""
        found = []
        for pid in self.pids():
            with suppress(OSError):
                if status(pid, "Name") == ["spry-executor"]:
                    found.append(pid)
        return found

    def converse(self, *argv: Word) -> subprocess.Popen[str]:
        """Starts a program with a pipe for each of its standard streams."""
        return self._start(("timeout", PATIENCE, *argv), {}, subprocess.PIPE, subprocess.PIPE)

    def _start(
        self, argv: tuple[Word, ...], env: Mapping[str, str], stdin: int, output: int
    ) -> subprocess.Popen[str]:
        """With the PID namespace joined beforehand, nsenter does not fork, and our child is the program."""
        # With --target, a newer nsenter would look the pid up in the host's namespace, where it is another's.
        kinds = {"mount": "mnt"} | {kind: kind for kind in ("net", "time", "ipc", "uts", "cgroup")}
        files = [f"--{option}=/proc/{self.init}/ns/{file}" for option, file in kinds.items()]
        command = ["nsenter", *files, "--", *map(str, argv)]
        with self.joined("pid"):
            child = subprocess.Popen(
                command,
                stdin=stdin,
                stdout=output,
                stderr=output,
                errors="replace",
                env={**os.environ, **env},
                start_new_session=True,
            )
            self._children.append(child)
        return child

    def ip(self, arguments: str) -> None:
        """Runs `ip` on this host's network, with pids as we see them."""
        with self.joined("net"):
            subprocess.run(["ip", *arguments.split()], check=True, timeout=PATIENCE)

    @contextmanager
    def joined(self, kind: str) -> Iterator[None]:
        """Puts this thread's new sockets or children in one of the host's namespaces."""
        with (
            Path(f"/proc/thread-self/ns/{kind}").open("rb") as ours,
            Path(f"/proc/{self.init}/ns/{kind}").open("rb") as theirs,
        ):
            try:
                _setns(theirs.fileno())
                yield
            finally:
                _setns(ours.fileno())


def _setns(namespace: int) -> None:
    if LIBC.setns(namespace, 0):
        raise LabError(f"cannot join a namespace: {os.strerror(ctypes.get_errno())}")


def _pid_namespaces(pid: int) -> list[int]:
    """The inodes of a process's PID namespace and of its ancestors."""
    chain = [os.open(f"/proc/{pid}/ns/pid", os.O_RDONLY)]
    try:
        with suppress(PermissionError):
            while True:
                chain.append(fcntl.ioctl(chain[-1], NS_GET_PARENT))
        return [os.fstat(namespace).st_ino for namespace in chain]
    finally:
        for namespace in chain:
            os.close(namespace)


class Lab:
    """Hosts, of which `cdn` and `customer` are the first two, and a directory that all can read."""

    kind = Host

    def __init__(self, *names: str, star: bool = False) -> None:
        """With `star`, hosts are joined to the first alone, which is quicker if there are many."""
        self._names, self._star = names or ("cdn", "customer"), star

    def __enter__(self) -> Self:
        if os.geteuid():
            raise LabError("the lab makes namespaces, which needs root; run it with make or sudo")
        with ExitStack() as self._cleanup:
            self.directory = Path(
                self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="spin-lab-"))
            )
            self.directory.chmod(0o755)
            self.hosts: list[Host] = []
            self.cdn, self.customer, *_ = [self.add_host(name) for name in self._names]
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
        try:
            self._cleanup.close()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def add_host(self, name: str) -> Host:
        host = self.kind(name, len(self.hosts) + 1, self.directory)
        self._cleanup.callback(host.close)
        for other in self.hosts[:1] if self._star else self.hosts:
            host.link(other)
        self.hosts.append(host)
        return host

    def shared_files(self) -> list[Path]:
        return _files(self.directory)


def main(script: Callable[[], None]) -> None:
    """Runs a script so that a signal or a failure unwinds its labs, and ends with no traceback."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        script()
    except LabError as error:
        sys.exit(f"error: {error}")
