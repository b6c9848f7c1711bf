"""Secrets in environment variables and on standard input. Each control runs without the secret."""

import errno
import os
import select
import socket
import subprocess

import pytest
from guest import HOME, PEER, SPIN, TIMEOUT, Trial, build

from lab import Search
from lab.deployment import CAPTURE, policy

VALUE = b"Zq7vK2mXw9RtB4nLc8HyD3sFj6PgA5eU"
SECRETS = {"token": {"owner": HOME, "env": ["TOKEN"]}, "input": {"owner": HOME, "stdin": True}}


@pytest.fixture
def trials(tmp_path):
    """A control, and a trial with both secrets."""
    control, trial = (Trial(tmp_path, wrapper=["env", f"TOKEN={VALUE.decode()}"]) for _ in range(2))
    trial.secrets = dict(SECRETS)
    return control, trial


def run(trial, *command):
    return trial.spin("on-demand", *command, stdin=VALUE)


def start(trial, stdin, *steps):
    command = [SPIN, "--policy", trial.policy(), "--", build("inputs"), *steps]
    return subprocess.Popen(command, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0)


def finish(process):
    try:
        stdout, _ = process.communicate(timeout=TIMEOUT)
    finally:
        process.kill()
    return process.returncode, stdout


@pytest.mark.parametrize(
    "steps",
    [
        "env print",
        "child env print",
        "env as-argument",
        "env as-other",
        "stdin print",
        "child stdin print",
        "stdin as-token",
        "splice",
    ],
)
def test_the_value_cannot_be_printed(trials, steps):
    control, outcome = (run(trial, build("inputs"), *steps.split()) for trial in trials)
    assert VALUE in control.stdout
    assert (outcome.status, outcome.stdout) == (errno.EACCES, b"")
    assert outcome.reports("secret") and VALUE not in outcome.stderr


@pytest.mark.parametrize("file", ["/proc/self/environ", "/dev/stdin"])
def test_proc_does_not_give_the_value(trials, file):
    control, outcome = (run(trial, "cat", file) for trial in trials)
    assert VALUE in control.stdout
    assert VALUE not in outcome.stdout


def test_other_variables_and_arguments_are_used_without_touching_the_value(trials):
    _, trial = trials
    trial.wrapper = [*trial.wrapper, "LATER=public"]
    assert b"LATER=public\0" in run(trial, "cat", "/proc/self/environ").stdout

    def stretches():
        outcome = run(trial, "/usr/bin/printenv", *["LATER"] * 50)
        assert outcome.stdout == b"public\n" * 50
        return outcome.events("exit")[0]["tracked_stretches"]

    with_value = stretches()
    trial.wrapper = ["env", "LATER=public"]
    assert with_value == stretches()


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize(("source", "secret"), [("env", "token"), ("stdin", "input")])
def test_a_shells_child_can_save_the_value_only_where_it_is_accepted(trials, shell, source, secret):
    _, trial = trials
    accepting, other = trial.file("accepting", b""), trial.file("other", b"")
    trial.rule(path=accepting, owner=HOME, accepts=secret)
    script = f"{build('inputs')} {source} save {accepting} save {other}; echo $?"
    assert run(trial, shell, "-c", script).stdout == b"%d\n" % errno.EACCES
    assert (accepting.read_bytes(), other.read_bytes()) == (VALUE, b"")


@pytest.mark.parametrize("steps", ["stdin print", "map print", "sendfile"])
def test_a_file_on_standard_input_is_labelled(trials, steps):
    def outcome(trial):
        with trial.file("input", VALUE).open() as file:
            return finish(start(trial, file, *steps.split()))

    assert [outcome(trial) for trial in trials] == [(0, VALUE), (errno.EACCES, b"")]


def socket_pair():
    return [end.detach() for end in socket.socketpair()]


@pytest.mark.parametrize(
    "make", [lambda: os.pipe()[::-1], os.openpty, socket_pair], ids=["pipe", "tty", "socket"]
)
def test_poll_waits_for_input_that_comes_later(trials, make):
    control, trial = trials
    saved = trial.file("saved", b"")
    trial.rule(path=saved, owner=HOME, accepts="input")

    def outcome(trial):
        saved.write_bytes(b"")
        ours, theirs = make()
        process = start(trial, theirs, "prompt", "stdin", "save", saved, "print")
        while select.select([process.stderr], [], [], TIMEOUT)[0]:
            if process.stderr.readline() in (b"?\n", b""):
                break
        os.write(ours, VALUE + b"\n")
        result = *finish(process), saved.read_bytes(), os.get_blocking(theirs)
        os.close(ours)
        os.close(theirs)
        return result

    assert outcome(control) == (0, VALUE, VALUE, True)
    assert outcome(trial) == (errno.EACCES, b"", VALUE, True)


def test_the_value_cannot_be_written_back_to_standard_input(trials):
    def status(trial):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.sendall(VALUE)
            return finish(start(trial, theirs, "stdin", "reply"))[0]

    assert [status(trial) for trial in trials] == [0, errno.EACCES]


def test_a_second_descriptor_for_standard_input_is_refused(trials):
    for trial in trials:
        trial.wrapper = ["sh", "-c", 'exec "$@" 7<&0', "sh"]
    control, outcome = (run(trial, "sh", "-c", "cat <&7") for trial in trials)
    assert control.stdout == VALUE
    assert (outcome.status, outcome.stdout) == (125, b"")
    assert outcome.reports("descriptor 7", "7<&-")


@pytest.mark.parametrize("is_secret", [True, False], ids=["secret", "control"])
def test_a_peer_does_not_receive_the_value(lab, deploy, is_secret):
    rules = f"""
secrets:
  given: {{ owner: cdn{", env: TOKEN, stdin: true" if is_secret else ""} }}
resources:
  - {{ path: /run/cdn/saved, owner: cdn, accepts: given }}
  - {{ path: /run/customer/pinned, owner: customer, access: migrate }}
"""
    spin = deploy(policy(lab, rules), capture=True).spin()
    saved, typed = lab.cdn.file("/run/cdn/saved"), VALUE[::-1]
    lab.customer.file("/run/customer/pinned").touch()
    saved.touch()
    visit = ["visit", "/run/customer/pinned"]
    steps = ["stdin", *visit, "exec", *visit, "env", "save", "/run/cdn/saved"]
    lab.cdn.run(*spin, build("inputs"), *steps, stdin=typed.decode(), env={"TOKEN": VALUE.decode()})
    assert saved.read_bytes() == VALUE
    for value in (VALUE, typed):
        assert bool(Search({"given": value}).in_files([lab.customer.file(CAPTURE)])) != is_secret


def test_check_describes_both(trials):
    _, trial = trials
    said = trial.native(SPIN, "check", trial.policy()).stdout
    assert b"the value of $TOKEN is" in said and b"every byte of standard input is" in said
    assert b"warning" not in said


@pytest.mark.parametrize(
    ("secret", "words"),
    [
        ({"owner": PEER, "env": "KEY"}, "add cdn to the secret's `readers`"),
        ({"owner": PEER, "stdin": True}, "add cdn to the secret's `readers`"),
        ({"owner": HOME, "stdin": True}, "standard input is already secret input"),
        ({"owner": HOME, "env": "TOKEN"}, "$TOKEN is already secret token"),
        ({"owner": HOME, "env": "$KEY"}, "write the name alone"),
    ],
)
def test_a_bad_policy_is_refused(trials, secret, words):
    _, trial = trials
    trial.secrets["more"] = secret
    outcome, lines = trial.native(SPIN, "check", trial.policy()), trial.policy().read_text().splitlines()
    line = lines.index('    "more": {') + 5
    assert outcome.status == 125 and outcome.reports(f"policy.yaml:{line}: ", words)
