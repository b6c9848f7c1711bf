"""A program behaves the same natively, tracked on demand and always tracked."""

import errno

import pytest
from guest import LINKINGS, MODES, Trial, build, scenarios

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
@pytest.mark.sampled
def test_guest(trial, mode, guest, scenario, linking):
    agree(trial, mode, build(guest, linking), scenario)


@pytest.mark.parametrize(
    ("scenario", "natively", "under_spin"),
    [
        ("vfork_child_sets_a_global", 5, 0),
        ("has_vdso", 1, 0),
        ("fork_with_no_descriptor_free", 0, errno.EAGAIN),
    ],
)
def test_a_documented_difference(trial, mode, scenario, natively, under_spin):
    assert int(trial.native(build("differences"), scenario).stdout) == natively
    assert int(trial.spin(mode, build("differences"), scenario).stdout) == under_spin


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
