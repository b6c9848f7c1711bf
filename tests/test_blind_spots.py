"""Ways to a secret that go around its label. Each control runs without the secret."""

import errno
import fcntl
import os
import socket
import subprocess
import termios
from collections.abc import Callable
from pathlib import Path
from typing import IO

import pytest
from guest import HOME, PEER, SPIN, TIMEOUT, Outcome, Trial, build
from test_travel import CHECKSUM, SECRET


@pytest.fixture
def trial(tmp_path: Path) -> Trial:
    return Trial(tmp_path)


def retitle(trial: Trial, scenario: str, file: Path, place: str) -> bytes:
    trial.wrapper = ["env", "ROOM=" + "e" * 40]
    outcome = trial.spin("always", build("travel/title"), scenario, file, CHECKSUM, "a" * 40, place)
    assert outcome.status == 0
    return outcome.stdout


@pytest.mark.parametrize("place", ["argument", "variable"])
@pytest.mark.parametrize("scenario", ["copies", "reads"])
@pytest.mark.parametrize("owner", [HOME, PEER])
def test_proc_shows_no_secret_that_is_stored_over_the_title(
    trial: Trial, owner: str, scenario: str, place: str
) -> None:
    assert SECRET in retitle(trial, scenario, trial.file("public", SECRET), place)
    shown = retitle(trial, scenario, trial.secret("token", owner, SECRET, readers=[HOME]), place)
    assert SECRET not in shown and scenario.encode() in shown and b"ROOM=" in shown


def test_a_public_title_shows_in_a_process_with_a_secret(trial: Trial) -> None:
    assert b"new title" in retitle(trial, "retitles", trial.secret("token", HOME, SECRET), "argument")


def run_twice(trial: Trial, attempt: Callable[[], Outcome]) -> None:
    """The secret gets out until standard input is a secret."""
    assert SECRET in attempt().stdout
    trial.secrets["input"] = {"owner": HOME, "stdin": True}
    outcome = attempt()
    assert SECRET not in outcome.stdout and os.strerror(errno.EACCES).encode() in outcome.stderr
    assert outcome.reports('"input"', "another way to standard input")


def run(trial: Trial, script: str, stdin: int | IO[bytes], stdout: int = subprocess.PIPE) -> Outcome:
    """What the script writes to descriptor 3 counts as its output."""

    def take_terminal() -> None:
        if os.isatty(0):
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    output = trial.file("output", b"")
    done = subprocess.run(
        [SPIN, "--policy", trial.policy(), "--", "sh", "-c", f"exec 3>{output}; {script}"],
        stdin=stdin,
        stdout=stdout,
        stderr=subprocess.PIPE,
        env={**os.environ, "LC_ALL": "C"},
        start_new_session=True,
        preexec_fn=take_terminal,
        timeout=TIMEOUT,
        check=False,
    )
    return Outcome(done.returncode, output.read_bytes(), done.stderr)


@pytest.mark.parametrize("name", ["input", "link", "ruled/link"])
def test_the_input_file_cannot_be_opened_by_name(trial: Trial, name: str) -> None:
    path = trial.file("input", SECRET)
    (trial.directory / "ruled").mkdir()
    for link in ("link", "ruled/link"):
        (trial.directory / link).hardlink_to(path)
    trial.rule(path=trial.directory / "ruled/**", owner=HOME)
    # Enough calls come first for the fast path to take over.
    script = f"cat {'/etc/passwd ' * 200} {trial.directory / name} >&3"
    with path.open("rb") as file:
        run_twice(trial, lambda: run(trial, script, file))


def test_a_pipe_cannot_be_opened_through_another_process(trial: Trial) -> None:
    def attempt() -> Outcome:
        theirs, ours = os.pipe()
        with os.fdopen(theirs, "rb") as pipe, os.fdopen(ours, "wb", buffering=0) as writer:
            writer.write(SECRET)
            return run(trial, f"head -c 32 /proc/{os.getpid()}/fd/{theirs} >&3", pipe)

    run_twice(trial, attempt)


@pytest.mark.parametrize("way", ["</dev/tty", "<&1"])
def test_a_terminal_can_be_written_and_not_read(trial: Trial, way: str) -> None:
    def attempt() -> Outcome:
        ours, theirs = os.openpty()
        with os.fdopen(ours, "r+b", buffering=0) as terminal, os.fdopen(theirs, "rb"):
            terminal.write(SECRET + b"\n")
            outcome = run(trial, f"echo prompt 1<>/dev/tty && head -n 1 {way} >&3", theirs, theirs)
            assert b"prompt" in terminal.read(4096)
            return outcome

    run_twice(trial, attempt)


def test_a_connection_can_be_written_and_not_read(trial: Trial) -> None:
    def attempt() -> Outcome:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.settimeout(TIMEOUT)
            ours.sendall(SECRET)
            outcome = run(trial, "echo prompt; head -c 32 <&1 >&3", theirs.fileno(), theirs.fileno())
            assert ours.recv(4096) == b"prompt\n"
            return outcome

    run_twice(trial, attempt)


def test_the_environment_of_the_shell_that_ran_spin_cannot_be_read(trial: Trial) -> None:
    trial.wrapper = ["env", f"TOKEN={SECRET.decode()}", "sh", "-c", '"$@" /proc/$$/environ; exit', "sh"]
    assert SECRET in trial.spin("on-demand", "cat", traced=False).stdout
    trial.secrets["token"] = {"owner": HOME, "env": ["TOKEN"]}
    outcome = trial.spin("on-demand", "cat", traced=False)
    assert (outcome.status, outcome.stdout) == (1, b"") and outcome.reports('"token"', "outside Spin")
