"""Call visits and forwarded files need no root and no CRIU, on either side."""

import os
import shutil
from contextlib import suppress

import pytest
from guest import build
from test_operating import failures
from test_privilege import ALICE, BOB, as_user, public

from lab import Deployment, Key, Search, Site, wait_until
from lab.deployment import IDENTITY, SPIN, SPRY
from lab.hosts import status
from lab.nginx import CALLS, PAGE, POLICY

SERVICE = 61009


def as_owner_of_a_home(lab, host, uid):
    """What to put before a command to run it as a user with a home directory, and with no CRIU in reach."""
    home = host.private / "home"
    host.file(home).mkdir(exist_ok=True)
    os.chown(host.file(home), uid, uid)
    for program in (SPIN, SPRY):
        public(lab, program)
    return [*as_user(uid), "env", "-i", f"HOME={home}", f"PATH={lab.directory}:/usr/bin"]


def signs(lab, host, under, key):
    """Whether a command can sign with the key, by a signature that its certificate verifies."""
    public_key, message = lab.directory / "public.pem", lab.directory / "message"
    public_key.write_text(key.pem("-pubout"))
    message.write_text("hello")
    sign = f"openssl dgst -sha256 -sign {key.path} {message}"
    verify = f"openssl dgst -sha256 -verify {public_key} -signature /dev/stdin {message}"
    return host.run(*under, "sh", "-c", f"{sign} | {verify}", check=False).stdout == "Verified OK\n"


def test_an_ordinary_user_tries_a_policy(lab):
    key, alice = Key(lab.customer, "P-256"), as_owner_of_a_home(lab, lab.customer, ALICE)
    os.chown(key.file, ALICE, ALICE)
    trial = [*alice, "spin", "--policy", Deployment(lab, CALLS).policy, "--"]
    assert signs(lab, lab.customer, trial, key)
    assert key.pem().splitlines()[2] not in lab.customer.run(*trial, "cat", key.path, check=False).stdout


def test_a_laptop_with_no_address_serves_its_key_and_files_to_an_ordinary_user(lab):
    key = Key(lab.customer, "P-256")
    os.chown(key.file, BOB, BOB)
    key.file.with_name("note").write_text("hello")
    note = key.path.with_name("note")
    text = CALLS.replace('address: "192.0.2.2:7401", ', "") + f"  - {{ path: {note}, owner: customer }}\n"
    deployment, users = Deployment(lab, text), {}
    assert lab.customer.address not in deployment.policy.read_text()
    for host, uid in [(lab.cdn, ALICE), (lab.customer, BOB)]:
        users[host] = as_owner_of_a_home(lab, host, uid)
        config = host.private / "home/.config/spry"
        host.run(*users[host], "mkdir", "-p", config)
        shutil.copy(deployment.policy, host.file(config))
        os.chown(shutil.copy(host.file(IDENTITY), host.file(config / "key")), uid, uid)
        host.spawn(*users[host], "spry", "serve").wait_for_output("ready")
    for host, user in users.items():
        wait_until(lambda h=host, u=user: not h.run(*u, "spin", "doctor", check=False).returncode, "health")
        assert [pid for pid in host.pids() if status(pid, "Uid")[0] == "0"] == [host.init]
    assert lab.cdn.run(*users[lab.cdn], "spin", "--", "cat", note).stdout == "hello"
    assert signs(lab, lab.cdn, [*users[lab.cdn], "spin", "--"], key)
    search = Search(key.secret_numbers())
    assert search.in_memory(lab.customer.executors()) and not search.in_memory(lab.cdn.pids())


def serve(host, deployment):
    if host.name == "customer":  # By default an owner's list of secret files goes there.
        host.run("mount", "-t", "tmpfs", "disk", "/var/lib")
    os.chown(host.file(IDENTITY), SERVICE, SERVICE)
    spry = host.spawn(SPRY, "serve", "--policy", deployment.policy, "--key", IDENTITY, "--user", SERVICE)
    spry.wait_for_output("ready")
    return spry


def roots(host):
    def is_root(pid):
        with suppress(FileNotFoundError, ProcessLookupError):  # It has ended since it was listed.
            return "0" in status(pid, "Uid")

    return [pid for pid in host.pids() if is_root(pid) and pid != host.init]


def test_a_spry_that_root_starts_keeps_no_root_process_for_calls(lab):
    key, deployment = Key(lab.customer, "P-256"), Deployment(lab, CALLS)
    os.chown(key.file, SERVICE, SERVICE)
    for host in lab.hosts:
        serve(host, deployment)
        assert roots(host) == []
    assert Site(lab, lab.cdn, key, deployment.spin()).ready().curl().stdout == PAGE
    assert roots(lab.customer) == []

    lab.customer.run(SPRY, "reload")
    os.chown(key.file, 0, 0)
    refused = lab.customer.run(SPRY, "reload", check=False).stderr
    assert f"cannot read {key.path}; change that, or restart Spry" in refused


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (POLICY, "has process visits"),
        (CALLS + "  - { path: /etc/shadow, owner: customer }\n", "cannot read /etc/shadow"),
        (CALLS + "  - { path: /srv/**, owner: customer }\n", "more than one file"),
        (CALLS + "  - { path: /etc/passwd, owner: customer, user: daemon }\n", "has `user`"),
        (CALLS.replace(".2:7401", ".2:443"), "privileged port"),
    ],
    ids=["moving", "private", "wildcard", "user", "port"],
)
def test_the_log_says_why_there_is_a_root_process(lab, text, reason):
    os.chown(Key(lab.customer, "P-256").file, SERVICE, SERVICE)
    assert reason in serve(lab.customer, Deployment(lab, text)).output()
    assert roots(lab.customer)


def test_the_doctor_asks_nothing_that_only_moving_needs(lab):
    deployment, moving = Deployment(lab, CALLS), lab.directory / "moving.yaml"
    moving.write_text(POLICY)
    lacking = [build("forbid"), "userfaultfd", "ENOSYS", "env", "SPRY_CRIU=/none"]

    def failed(policy):
        output = lab.cdn.run(*lacking, SPIN, "doctor", "--policy", policy, check=False).stdout
        return {line[6:].split(":")[0] for line in output.splitlines() if line.startswith("FAIL")}

    assert failed(moving) == {"finding written pages", "CRIU", "Spry"}
    assert failed(deployment.policy) == {"Spry"}
    deployment.serve()
    wait_until(lambda: failures(lab.cdn, *lacking) == {}, "a clean bill of health")
    assert "trapping" not in lab.customer.run(SPIN, "doctor").stdout
