"""Busy system calls are patched, and then behave and are judged as before."""

import errno

import pytest
from guest import HOME, LINKINGS, PEER, Trial, build, scenarios


@pytest.fixture
def trial(tmp_path):
    return Trial(tmp_path)


@pytest.mark.parametrize("linking", LINKINGS)
def test_busy_calls_are_patched(trial, linking):
    guest = build("stubs", linking)
    assert trial.native(guest, "first_bytes").stdout == b"b8 31\n"
    assert trial.spin("on-demand", guest, "first_bytes").stdout == b"e9 e9\n"


@pytest.mark.parametrize("scenario", scenarios("stubs", "PARITY"))
def test_patched_calls_behave_as_natively(trial, scenario):
    native = trial.native(build("stubs"), scenario)
    assert native.status == 0 and native.stdout
    assert trial.spin("on-demand", build("stubs"), scenario).behaviour == native.behaviour


@pytest.mark.parametrize("owner", [HOME, PEER])
def test_a_patched_call_lets_no_secret_out(trial, owner):
    secret = b"thirty-two bytes of plain secret"
    command = build("stubs"), "writes_a_secret", trial.secret("s", owner, secret)
    assert secret in trial.native(*command).stdout
    outcome = trial.spin("on-demand", *command)
    assert outcome.stdout.lstrip(b".") == b"e9 %d\n" % -errno.EACCES
    assert outcome.reports("refused write", '"s"')
