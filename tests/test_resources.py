"""Files and sockets that a policy gives to a Spry behave as they do natively."""

import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from guest import LINKINGS, MODES, PEER, TIMEOUT, Trial, build

pytestmark = pytest.mark.parametrize("mode", MODES)

POEM = b"Tyger Tyger, burning bright,\nIn the forests of the night;\n"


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
