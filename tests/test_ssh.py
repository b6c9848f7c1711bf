"""Debian's sshd completes logins with a host key that exists only on the customer's host."""

from functools import partial

import pytest
from libraries import DEBIAN_13, debian_13

from lab import Search, wait_until
from lab.deployment import CAPTURE, REPOSITORY
from lab.sshd import POLICY as BY_CALLS
from lab.sshd import SYSTEMS, HostKey, Sshd, keygen

TRIP = ["customer", "cdn"]
POLICY = BY_CALLS.replace("release: [sign]", "visits: process\n    release: [openssh/host-key]")
# Process visits need Debian 12's build, which the Makefile fetches on any other system.
FETCHED = REPOSITORY / "build/debian-12/usr/sbin/sshd"
OldSshd = partial(Sshd, program=[FETCHED] if FETCHED.exists() else SYSTEMS)


def assert_only_the_customer_has(lab, key):
    """sshd keeps its key enciphered between uses, but the CDN's files include every message received."""
    search = Search(key.secret_numbers())
    assert search.in_files([key.file])
    assert Search({"public key": key.public_bytes()}).in_files([lab.cdn.file(CAPTURE)])
    assert not search.in_memory(lab.cdn.pids())
    assert not search.in_files(lab.cdn.own_files() + lab.shared_files())


# Unless told not to, sshd executes itself afresh for each connection, and loads the key again.
@pytest.mark.parametrize(("options", "trips"), [(["-r"], 1), ([], 7)], ids=["forking", "re-executing"])
def test_a_client_verifies_the_host_and_logs_in(lab, deploy, options, trips):
    key, deployment = HostKey(lab.customer), deploy(POLICY, capture=True)
    assert not lab.cdn.file(key.path).exists()
    sshd = OldSshd(lab.cdn, key, deployment.spin(), *options).ready()
    for _ in range(2):
        with deployment.trace.recording() as moves:
            login = sshd.ssh("id -un")
        assert (login.stdout, login.stderr) == ("guest\n", "")
        assert [move.destination for move in moves] == TRIP * trips
    assert "spin: " not in sshd.process.output()
    wait_until(lambda: len(lab.customer.twins()) == 1, "all twins but the listener's to go")
    assert_only_the_customer_has(lab, key)


def test_the_search_finds_a_key_that_is_pinned_but_not_secret(lab, deploy):
    key, policy = HostKey(lab.customer), POLICY[: POLICY.index("    secret: host-key")]
    policy += "    expose_private_keys: true\n"
    OldSshd(lab.cdn, key, deploy(policy, capture=True).spin()).ready()
    assert Search(key.secret_numbers()).in_files([lab.cdn.file(CAPTURE)])


def test_a_stranger_is_turned_away_as_usual(lab, deploy):
    """sshd delays a failure by a time that it computes from the host key."""
    key, deployment = HostKey(lab.customer), deploy(POLICY, capture=True)
    sshd = OldSshd(lab.cdn, key, deployment.spin(), "-r").ready()
    keygen(lab.cdn, stranger := lab.cdn.private / "stranger")
    with deployment.trace.recording() as moves:
        assert "Permission denied (publickey)" in sshd.ssh("true", stranger).stderr
    assert [move.destination for move in moves] == TRIP
    assert "spin: " not in sshd.process.output()


def test_without_the_release_no_signature_is_sent(lab, deploy):
    key = HostKey(lab.customer)
    deployment = deploy(POLICY.replace("release: [openssh/host-key]", "branches: public"), capture=True)
    sshd = OldSshd(lab.cdn, key, deployment.spin(), "-r").ready()
    assert sshd.ssh("true").returncode != 0
    sshd.process.wait_for_output(r'spin: refused write .*"host-key"')
    assert "release" not in [event["event"] for event in deployment.trace.events()]


def test_a_kind_of_key_that_the_release_does_not_cover_is_refused_by_name(lab, deploy):
    sshd = OldSshd(lab.cdn, HostKey(lab.customer, "ecdsa"), deploy(POLICY).spin())
    assert sshd.process.wait() != 0
    assert "is not safe to release for EC keys" in sshd.process.output()


def test_the_example_serves_the_systems_own_sshd_by_calls(lab, deploy):
    key, deployment = HostKey(lab.customer), deploy(BY_CALLS, capture=True)
    sshd = Sshd(lab.cdn, key, deployment.spin()).ready()
    assert sshd.ssh("id -un").stdout == "guest\n" and not lab.customer.twins()
    assert_only_the_customer_has(lab, key)


@pytest.mark.long
def test_a_later_sshd_is_refused_process_visits_as_it_starts(lab, deploy):
    program = debian_13(DEBIAN_13 / "usr/sbin/sshd")
    sshd = Sshd(lab.cdn, HostKey(lab.customer), deploy(POLICY).spin(), program=program)
    assert sshd.process.wait() != 0
    assert "use the secret by calls" in sshd.process.output()
