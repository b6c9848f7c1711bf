"""Calls that take the fast path behave and are judged as on the usual road."""

import errno
import subprocess
import tempfile

import pytest
from guest import HOME, PEER, Trial, build, scenarios

SECRET = b"thirty-two bytes of plain secret"


@pytest.fixture
def trial(tmp_path):
    return Trial(tmp_path)


def both(trial, scenario, *arguments):
    """Natively and under Spin, with no trace, since that would keep names out of the fast path."""

    def command():
        return build("fast_path"), scenario, tempfile.mkdtemp(dir=trial.directory), *arguments

    return trial.native(*command()), trial.spin("on-demand", *command(), traced=False)


def test_the_fast_path_is_taken(trial):
    trial.secret("s", PEER, SECRET)
    assert [outcome.stdout for outcome in both(trial, "waits_in")] == [b"openat\n", b"openat2\n"]


@pytest.mark.parametrize("scenario", scenarios("fast_path", "PARITY"))
def test_calls_behave_as_natively(trial, scenario):
    native, spun = both(trial, scenario, trial.secret("s", PEER, SECRET))
    assert native.status == 0 and native.stdout
    assert spun.behaviour == native.behaviour


@pytest.mark.parametrize("owner", [HOME, PEER])
@pytest.mark.parametrize("scenario", scenarios("fast_path", "LEAK"))
def test_no_secret_gets_out(trial, scenario, owner):
    native, spun = both(trial, scenario, trial.secret("s", owner, SECRET))
    assert SECRET in native.stdout
    assert (spun.status, spun.stdout) == (errno.EACCES, b"") and spun.reports("refused")


def test_a_connection_is_accepted_over_a_secret_and_takes_no_option_from_one(trial):
    native, spun = both(trial, "accepts", trial.secret("s", HOME, SECRET))
    assert (native.stdout, spun.stdout) == (b"7f000001 0\n", b"7f000001 %d\n" % -errno.EACCES)


def test_a_link_that_replaces_a_file_is_judged_by_where_it_leads(trial):
    path = trial.file("theirs/file", b"12345")
    trial.rule(path=path, owner=PEER, access="deny")
    native, spun = both(trial, "sizes", path)
    assert (native.stdout, spun.stdout) == (b"0 5\n", b"0 %d\n" % -errno.EACCES)


@pytest.mark.parametrize("form", ["PEM", "DER"])
@pytest.mark.parametrize("scenario", ["reads_a_file", "reads_in_pieces", "maps_a_file", "maps_a_copy"])
def test_a_key_without_a_label_is_noticed(trial, scenario, form):
    command = "openssl", "genpkey", "-algorithm", "ed25519", "-outform", form
    key = trial.file("key", subprocess.run(command, check=True, capture_output=True, timeout=60).stdout)
    trial.secret("s", PEER, SECRET)
    _, spun = both(trial, scenario, key)
    assert spun.status == 0 and spun.reports("looks like a private key")
