"""A program behaves the same natively, tracked on demand and always tracked."""

import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from guest import LINKINGS, MODES, PEER, TIMEOUT, Trial, build, scenarios

pytestmark = pytest.mark.parametrize("mode", MODES)

POEM = b"Tyger Tyger, burning bright,\nIn the forests of the night;\n"
TEXT = b"".join(b"%d bottles\n" % (number * 7919 % 1000) for number in range(2000))
PYTHON = """
import hashlib, json, os, signal, subprocess, threading
signal.signal(signal.SIGUSR1, lambda *_: print("signal"))
os.kill(os.getpid(), signal.SIGUSR1)
thread = threading.Thread(target=lambda: print(hashlib.sha256(b"x" * 9999).hexdigest()))
thread.start()
thread.join()
print(json.dumps([3**200, 2**0.5]), subprocess.check_output(["echo", "child"]))
"""
COMMANDS = {
    "sort": ["sort", "-n"],
    "sha256sum": ["sha256sum"],
    "ls": ["ls", "-l", "/usr/share/common-licenses"],
    "date": ["date", "-u", "-d", "@86400"],
    "gzip": ["gzip", "-9n"],
    "busybox-awk": ["busybox", "awk", "{ sum += $1 } END { print sum / NR }"],
    "busybox-sh": ["busybox", "sh", "-c", "busybox sort | busybox uniq -c | busybox tail -3"],
    "openssl": ["openssl", "dgst", "-sha512"],
    "python": ["/usr/bin/python3", "-c", PYTHON],
    "bash": ["bash", "-c", "set -o pipefail; gzip | gzip -d | wc -l; yes | head -1; echo $? $(echo inner)"],
}


@pytest.fixture
def trial(tmp_path):
    return Trial(tmp_path)


def pin_library(trial, **fields):
    """Makes a directory that the peer owns."""
    library = trial.file("library/poem", POEM).parent
    (library / "link").symlink_to("poem")
    trial.rule(path=library, owner=PEER, **fields)
    trial.rule(path=library / "**", owner=PEER, **fields)
    return library


def agree(trial, mode, *command, stdin=b"", status=0):
    """Runs a command that prints something, natively and under Spin, and returns the second outcome."""
    native = trial.native(*command, stdin=stdin)
    assert native.status == status and native.stdout, native
    outcome = trial.spin(mode, *command, stdin=stdin)
    assert outcome.behaviour == native.behaviour
    return outcome


@pytest.mark.parametrize("linking", LINKINGS)
@pytest.mark.parametrize(
    ("guest", "scenario"),
    [(guest, name) for guest in ["memory", "signals", "processes", "threads"] for name in scenarios(guest)],
)
def test_guest(trial, mode, guest, scenario, linking):
    agree(trial, mode, build(guest, linking), scenario)


def test_dlopen(trial, mode):
    agree(trial, mode, build("plugins"), "load_and_unload")


@pytest.mark.parametrize("name", COMMANDS)
def test_debian_program(trial, mode, name):
    agree(trial, mode, *COMMANDS[name], stdin=TEXT)


def test_script(trial, mode):
    script = trial.file("script", b'#!/bin/sh -e\necho "$0" "$#" "$2"\necho complaint >&2\nexit 3\n')
    script.chmod(0o755)
    agree(trial, mode, script, "one", "two words", status=3)
    agree(trial, mode, "env", script, "one", "two words", status=3)


@pytest.mark.parametrize("scenario", scenarios("deaths"))
def test_death(trial, mode, scenario):
    native = trial.native(build("deaths"), scenario)
    assert native.status not in (0, 1)
    assert trial.spin(mode, build("deaths"), scenario).behaviour == native.behaviour


def test_a_program_that_cannot_run_gets_the_shells_status(trial, mode):
    for program, status in [(trial.directory / "missing", 127), (trial.file("data", POEM), 126)]:
        assert trial.native("sh", "-c", program).status == status
        outcome = trial.spin(mode, program)
        assert outcome.status == status
        assert outcome.reports(str(program))


def test_without_secrets_only_always_tracks(trial, mode):
    last = agree(trial, mode, "echo", "hello").trace[-1]
    assert last["event"] == "exit"
    assert (last["tracked_stretches"] > 0) == (mode == "always")


@pytest.mark.parametrize("linking", LINKINGS)
@pytest.mark.parametrize("scenario", ["read_file", "stat_files", "list_directory"])
def test_reading_a_peers_files(trial, mode, scenario, linking):
    outcome = agree(trial, mode, build("resources", linking), scenario, pin_library(trial))
    assert outcome.visits(PEER) > 0


@pytest.mark.parametrize("script", ["cat $0/poem", "sha256sum $0/link", "ls $0", "sort $0/poem | tr a-z A-Z"])
def test_coreutils_on_a_peers_files(trial, mode, script):
    assert agree(trial, mode, "bash", "-c", script, pin_library(trial)).visits(PEER) > 0


def test_writing_a_peers_files(trial, mode):
    def contents(directory):
        return {path.name: path.read_bytes() for path in directory.iterdir()}

    library = pin_library(trial, write=True)
    duplicate = shutil.copytree(library, trial.directory / "duplicate", symlinks=True)
    native = trial.native(build("resources"), "write_files", duplicate)
    outcome = trial.spin(mode, build("resources"), "write_files", library)
    assert outcome.behaviour == native.behaviour == (0, b"", [])
    assert contents(library) == contents(duplicate) == {"poem": POEM, "book": b"First edition\n"}
    assert outcome.visits(PEER) > 0


def test_a_peers_files_are_read_only_by_default(trial, mode):
    library = pin_library(trial)
    outcome = trial.spin(mode, "tee", library / "poem", stdin=b"graffiti")
    assert outcome.status == 1 and b"Permission denied" in outcome.stderr
    assert (library / "poem").read_bytes() == POEM


def shout_back(connection):
    with connection, connection.makefile("rb") as incoming:
        connection.settimeout(TIMEOUT)
        connection.sendall(incoming.read().upper())


def dial(port, guest):
    """Connects to the port that `guest`, a future, is about to listen on."""
    while True:
        try:
            return socket.create_connection(("127.0.0.1", port), TIMEOUT)
        except ConnectionRefusedError:
            assert not guest.done(), guest.result()
            time.sleep(0.02)


@pytest.mark.parametrize("role", ["connect", "listen"])
def test_a_peers_socket(trial, mode, role):
    def converse(run):
        with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
            port = server.getsockname()[1]
            server.settimeout(TIMEOUT)
            if role == "listen":
                server.close()
            trial.rules = [{role: f"127.0.0.1:{port}", "owner": PEER}]
            guest = pool.submit(run, build("resources"), role, port)
            shout_back(dial(port, guest) if role == "listen" else server.accept()[0])
            return guest.result()

    outcome = converse(lambda *command: trial.spin(mode, *command))
    assert outcome.behaviour == converse(trial.native).behaviour == (0, b"FROM THE GUEST", [])
    assert outcome.visits(PEER) > 0
