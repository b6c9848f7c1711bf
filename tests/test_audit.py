"""The owner's log of reads and releases. `lib/audit/tests` has every way of damaging one."""

import re
import threading
from datetime import UTC, datetime

import pytest
from guest import build
from test_outages import kill, recovers, serves

from lab import Deployment, Key, Search, Site, policy, wait_until
from lab.audit import DIRECTORY, audited, entries, verify
from lab.deployment import SPRY, STATE
from lab.nginx import PAGE, POLICY, STOCK

# More than a twin reports to home's trace.
MANY = 1500


def test_each_read_and_signature_is_logged_and_a_change_is_found(lab, deploy):
    key, deployment = Key(lab.customer, "RSA-2048"), deploy(audited(POLICY))
    site, start = Site(lab, lab.cdn, key, deployment.spin()).ready(), datetime.now(UTC)
    assert all(serves(site) for _ in range(3))

    (read,), releases = entries(lab.customer, "read"), entries(lab.customer, "release")
    assert read.resource == str(key.path) and 1500 < int(read.bytes) < key.file.stat().st_size
    assert [(entry.function, entry.bytes) for entry in releases] == [("EVP_DigestSignFinal", "256")] * 3
    assert all(start < datetime.fromisoformat(entry.time) < datetime.now(UTC) for entry in releases)
    for entry in (read, *releases):
        assert (entry.secrets, entry.peer, entry.host) == ("tls-key", "cdn", deployment.public_keys["cdn"])
        assert re.fullmatch("[0-9a-f]{64}", entry.program)
    log, search = lab.customer.file(DIRECTORY / "log"), Search(key.secret_numbers())
    assert search.in_files([key.file]) and not search.in_files([log])
    assert "no audit log" in lab.cdn.run(SPRY, "audit", "--state", STATE, check=False).stderr

    signer = ["--signer", deployment.public_keys["customer"]]
    wait_until(lambda: "note" not in verify(lab.customer, *signer).stdout, "the head to catch up")
    assert verify(lab.customer, *signer).stdout.startswith("4 entries are intact")
    assert "is signed by" in verify(lab.customer, "--signer", deployment.public_keys["cdn"]).stderr
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:-1]))
    found = verify(lab.customer)
    assert found.returncode == 1 and "it has 3 entries, and once had 4" in found.stderr
    assert not serves(site)


def test_no_handshake_succeeds_without_room_for_its_entry(lab, deploy):
    key, deployment = Key(lab.customer, "P-256"), deploy(audited(POLICY))
    lab.customer.run("mount", "-t", "tmpfs", "-o", "size=64k", "log", DIRECTORY)
    site = Site(lab, lab.cdn, key, deployment.spin()).ready()
    twins = lab.customer.twins()
    lab.customer.run("sh", "-c", f"cat /dev/zero > {DIRECTORY}/filler", check=False)
    # The log's last page still has some room.
    served = [serves(site) for _ in range(20)]
    assert not served[-1] and len(entries(lab.customer, "release")) == sum(served)
    assert "customer cannot write to its audit log" in site.process.output()
    assert deployment.sprys["customer"].output().count("No space left") == 1
    assert site.curl(scheme="http").stdout == PAGE

    lab.customer.file(DIRECTORY / "filler").unlink()
    assert serves(site) and lab.customer.twins() == twins
    checked = verify(lab.customer)
    assert checked.returncode == 0 and "unfinished" not in checked.stdout


@pytest.mark.parametrize("mode", ["on", "sync"])
def test_killing_spry_under_load_loses_no_entry_whose_result_left(lab, deploy, mode):
    key, deployment = Key(lab.customer, "P-256"), deploy(audited(POLICY, mode))
    site = Site(lab, lab.cdn, key, deployment.spin(), STOCK).ready()
    served, over = [], threading.Event()

    def load():
        while not over.is_set():
            served.extend(filter(None, [serves(site)]))

    clients = [threading.Thread(target=load) for _ in range(3)]
    try:
        for client in clients:
            client.start()
        for _ in range(2):
            goal = len(served) + 20
            wait_until(lambda goal=goal: len(served) >= goal, "handshakes")
            kill(deployment.sprys["customer"])
            assert len(served) <= len(entries(lab.customer, "release"))
            assert verify(lab.customer).returncode == 0
            deployment.serve(lab.customer)
    finally:
        over.set()
        for client in clients:
            client.join()
    recovers(site)
    assert len(served) < len(entries(lab.customer, "release")) and verify(lab.customer).returncode == 0


class Releases:
    """guests/releases.c, with a secret and a writable file that one host owns and audits."""

    def __init__(self, lab, owner):
        self.lab, self.secret, self.outbox = lab, owner.private / "secret", owner.private / "outbox"
        owner.file(self.secret).write_bytes(bytes(32))
        owner.file(self.outbox).touch()
        (lab.directory / "parity.yaml").write_text(
            "version: 1\nwhy: One bit.\nfunctions: { symbol: parity, release: u8(return) }"
        )
        rules = f"""secrets: {{ s: {{ owner: {owner.name}, visits: process, release: ./parity.yaml }} }}
resources:
  - {{ path: {self.secret}, owner: {owner.name}, secret: s }}
  - {{ path: {self.outbox}, owner: {owner.name}, access: migrate, write: true }}
"""
        key = f'key: "${owner.name}"'
        self.deployment = Deployment(lab, policy(lab, rules).replace(key, f"{key}, audit: on"))
        self.deployment.serve()

    def command(self, scenario, count):
        return [*self.deployment.spin(), build("releases"), scenario, self.secret, count, self.outbox]

    def run(self, scenario, count):
        return self.lab.cdn.run(*self.command(scenario, count), check=False)


@pytest.mark.parametrize("name", ["cdn", "customer"])
def test_every_release_is_logged_or_does_not_happen_at_home_or_abroad(lab, name):
    owner = getattr(lab, name)
    guest = Releases(lab, owner)
    assert guest.run("prints", MANY).stdout == "1"
    assert [(entry.function, entry.bytes) for entry in entries(owner, "release")] == [("parity", "1")] * MANY
    assert [entry.bytes for entry in entries(owner, "read")] == ["32"]

    assert guest.run("stops", 7).returncode == 125
    assert len(entries(owner, "release")) == MANY + 7

    owner.run("mount", "-t", "tmpfs", "-o", "size=64k", "log", DIRECTORY)
    refused = guest.run("prints", 300)
    assert refused.stdout == "" and f"{name} cannot write to its audit log" in refused.stderr
    assert 0 < len(entries(owner, "release")) < 300
    assert "refused read" in guest.run("prints", 0).stderr + guest.run("prints", 0).stderr


def test_a_release_is_logged_before_a_system_call_carries_it_out_of_the_twin(lab):
    guest = Releases(lab, lab.customer)
    process = lab.cdn.spawn(*guest.command("writes", 5))
    process.wait_until(lab.customer.file(guest.outbox).read_text, "the write")
    kill(guest.deployment.sprys["customer"])
    assert len(entries(lab.customer, "release")) == 5
