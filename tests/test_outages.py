"""nginx while a customer, or its own Spry, is down or restarts."""

import os
import shutil
import signal
import ssl
from pathlib import Path

import pytest

from lab import Deployment, Key, Lab, Search, Site, wait_until
from lab.deployment import STATE
from lab.hosts import status
from lab.nginx import PAGE, POLICY, STOCK, get
from lab.tenants import NAMES, RULES, Tenants

# Stops a process in a way that only its death ends.
HOLD = """import ctypes, os, sys
assert ctypes.CDLL(None).ptrace(16, int(sys.argv[1]), 0, 0) == 0
print("held", flush=True)
while os.WIFSTOPPED(os.wait()[1]): pass
"""


def kill(spry):
    spry.child.kill()
    spry.wait()


def serves(site):
    try:
        with site.connect() as connection:
            return get(connection) == PAGE
    except (ssl.SSLError, ConnectionError):
        return False


def recovers(site):
    site.process.wait_until(lambda: serves(site), "a handshake to succeed")


def workers(site):
    pid = site.process.pid
    return set(Path(f"/proc/{pid}/task/{pid}/children").read_text().split())


def reload(site):
    old = workers(site)
    site.process.child.send_signal(signal.SIGHUP)
    site.process.wait_until(lambda: (now := workers(site)) and not now & old, "new workers")


def faults(deployment):
    return [event for event in deployment.trace.events() if event["event"] == "fault"]


def vault(host):
    return [path for path in host.file(STATE / "spry.vault").rglob("*") if path.is_file()]


@pytest.mark.parametrize("kind", ["RSA-2048", "P-256", "P-384", "Ed25519"])
@pytest.mark.sampled
def test_handshakes_fail_while_the_customer_is_down_and_succeed_once_it_is_back(lab, deploy, kind):
    key, deployment = (
        Key(lab.customer, kind),
        deploy(POLICY.replace("customer: { a", "customer: { timeout: 2s, a")),
    )
    site = Site(lab, lab.cdn, key, deployment.spin()).ready()
    with site.connect() as kept_open:
        kill(deployment.sprys["customer"])
        # If each of them waited for the customer, the clients' patience would run out.
        assert not any(serves(site) for _ in range(40))
        assert get(kept_open) == site.curl(scheme="http").stdout == PAGE
    assert {event["peer"] for event in faults(deployment)} == {"customer"}
    assert 1 <= site.process.output().count("fails without customer") <= 3

    search = Search(key.secret_numbers())
    assert vault(lab.customer) and not search.in_files(vault(lab.customer))
    deployment.serve(lab.customer)
    recovers(site)
    assert search.in_memory(lab.customer.twins()) and not search.in_memory([site.process.pid])


def test_each_spry_picks_up_the_workers_of_a_stock_nginx(lab, deploy):
    key, deployment = Key(lab.customer, "RSA-2048"), deploy(POLICY)
    site = Site(lab, lab.cdn, key, deployment.spin(), STOCK).ready()
    wait_until(lambda: len(workers(site)) == 2, "both workers")
    first = workers(site)
    for hosts in ([lab.cdn], [lab.customer], [lab.customer, lab.cdn]):
        recovers(site)
        for host in hosts:
            kill(deployment.sprys[host.name])
        assert not serves(site) and site.curl(scheme="http").stdout == PAGE
        deployment.serve(*hosts)
    recovers(site)
    assert workers(site) == first

    # The master has not spoken since it started, and its children still get the key.
    for pid in first:
        os.kill(int(pid), signal.SIGKILL)
    wait_until(lambda: len(workers(site) - first) == 2, "new workers")
    recovers(site)
    assert site.process.stop() == 0
    wait_until(lambda: not vault(lab.customer) and not lab.customer.twins(), "the customer to forget nginx")


def test_a_reload_makes_up_for_a_vault_that_was_lost(lab, deploy):
    key, deployment = Key(lab.customer, "P-256"), deploy(POLICY)
    site = Site(lab, lab.cdn, key, deployment.spin(), STOCK).ready()
    recovers(site)
    kill(deployment.sprys["customer"])
    shutil.rmtree(lab.customer.file(STATE))
    deployment.serve(lab.customer)
    wait_until(lambda: not serves(site) and "no longer has" in site.process.output(), "nginx to find out")
    reload(site)
    recovers(site)


def test_nginx_starts_and_reloads_with_a_fallback(lab):
    # nginx does not compare a key with a certificate of another algorithm.
    key, spare = Key(lab.customer, "RSA-2048"), Key(lab.cdn, "Ed25519")
    deployment = Deployment(lab, f"{POLICY}    fallback: {spare.path}\n")
    deployment.serve(lab.cdn)
    site = Site(lab, lab.cdn, key, deployment.spin(), STOCK).ready()
    reload(site)
    assert not serves(site) and "fails without customer: cannot reach" in site.process.output()
    assert "warning" not in site.process.output()

    deployment.serve(lab.customer)
    deployment.sprys["cdn"].wait_for_output("connected to customer")
    reload(site)
    assert serves(site)
    kill(deployment.sprys["customer"])
    reload(site)
    assert site.curl(scheme="http").stdout == PAGE
    refused = lab.cdn.run(*deployment.spin(), "tee", key.path, check=False)
    assert "Host is down" in refused.stderr and spare.file.stat().st_size


@pytest.mark.parametrize("stuck", ["twin", "Spry"])
@pytest.mark.sampled
def test_one_nginx_serves_its_other_tenants_while_one_is_stuck(stuck):
    with Lab("cdn", *NAMES) as lab:
        name, other, *_ = NAMES
        rules = {**RULES, name: RULES[name].replace("exclusive:", "timeout: 2s\n    exclusive:")}
        tenants = Tenants(lab, exclusive=False, rules=rules, capture=False)
        (nginx,) = tenants.start()
        spry = tenants.deployment.sprys[name].child
        if stuck == "twin":
            (twin,) = lab.customer.twins()
            lab.customer.spawn("/usr/bin/python3", "-c", HOLD, status(twin, "NSpid")[-2]).wait_for_output(
                "held"
            )
        else:
            spry.send_signal(signal.SIGSTOP)

        def is_served():
            assert tenants.fetch(other)
            try:
                return tenants.fetch(name)
            except ssl.SSLError:
                return False

        assert not is_served()
        if stuck == "Spry":
            assert not any(is_served() for _ in range(40))
            spry.send_signal(signal.SIGCONT)
        nginx.wait_until(is_served, "the tenant to be served again")
        assert {event["peer"] for event in faults(tenants.deployment)} == {name}


def test_a_full_vault_fails_handshakes_until_there_is_room(lab, deploy):
    key, deployment = Key(lab.customer, "P-256"), deploy(POLICY)
    wait_until(lambda: list(lab.customer.file(STATE).glob("spry.vault/*")), "the vault")
    (folder,) = (STATE / "spry.vault" / path.name for path in lab.customer.file(STATE).glob("spry.vault/*"))
    lab.customer.run("mount", "-t", "tmpfs", "-o", "size=64k", "vault", folder)
    site = Site(lab, lab.cdn, key, deployment.spin()).ready()
    filler = lab.customer.file(folder / "filler")
    lab.customer.run("sh", "-c", f"cat /dev/zero > {folder}/filler", check=False)
    wait_until(lambda: not serves(site), "a handshake to fail")
    assert "cannot write to its vault: No space left" in site.process.output()
    filler.unlink()
    recovers(site)


SEVERAL = """version: 1
home: cdn
domains:
  cdn: {{ hosts: {cdn} }}
  customer: {{ hosts: {customer} }}
""" + POLICY[POLICY.index("secrets:") :].replace("{", "{{").replace("}", "}}")


def test_a_customer_behind_nat_dials_two_edges_by_name():
    with Lab("cdn", "customer", "edge") as lab:
        names = lab.directory / "hosts"
        names.write_text(
            f"127.0.0.1 localhost\n{lab.cdn.address} one.test\n{lab.hosts[2].address} two.test\n"
        )
        for host in lab.hosts:
            host.run("mount", "--bind", names, "/etc/hosts")
        edges = "[{ address: 'one.test:7401', key: '$cdn' }, { address: 'two.test:7401', key: '$edge' }]"
        key, deployment = (
            Key(lab.customer, "P-256"),
            Deployment(lab, SEVERAL.format(cdn=edges, customer="{ key: '$customer' }")),
        )
        deployment.domains["edge"] = "cdn"
        deployment.serve(lab.customer, lab.cdn, lab.hosts[2])
        sites = [Site(lab, edge, key, deployment.spin()).ready() for edge in (lab.cdn, lab.hosts[2])]
        assert all(map(serves, sites)) and len(lab.customer.twins()) == 2
        assert lab.customer.run("ss", "-Hltn").stdout == ""

        # An edge that starts afresh has the customer empty its own part of the vault alone.
        kill(deployment.sprys["cdn"])
        sites[0].process.stop()
        deployment.serve(lab.cdn)
        kill(deployment.sprys["customer"])
        deployment.serve(lab.customer)
        recovers(sites[1])
        wait_until(lambda: len({path.parent for path in vault(lab.customer)}) == 1, "one edge's files to go")


def test_a_reload_takes_nginx_to_the_customers_other_host():
    with Lab("cdn", "customer", "spare") as lab:
        spare = lab.hosts[2]
        hosts = ", ".join(
            f"{{ address: '{host.address}:7401', key: '${host.name}' }}" for host in lab.hosts[1:]
        )
        key, deployment = (
            Key(lab.customer, "P-256"),
            Deployment(lab, SEVERAL.format(cdn="{ key: '$cdn' }", customer=f"[{hosts}]")),
        )
        spare.file(key.path).parent.mkdir()
        shutil.copy(key.file, spare.file(key.path))
        deployment.domains["spare"] = "customer"
        deployment.serve(lab.customer, lab.cdn)
        site = Site(lab, lab.cdn, key, deployment.spin(), STOCK).ready()
        deployment.serve(spare)
        deployment.sprys["spare"].wait_for_output("connected to cdn")
        assert serves(site) and not spare.twins()
        kill(deployment.sprys["customer"])
        assert not serves(site)
        reload(site)
        assert serves(site) and spare.twins()


@pytest.mark.long
def test_a_call_fails_while_the_local_spry_is_stuck(lab, deploy):
    key, deployment = Key(lab.customer, "P-256"), deploy(POLICY)
    site = Site(lab, lab.cdn, key, deployment.spin()).ready()
    deployment.sprys["cdn"].child.send_signal(signal.SIGSTOP)
    assert not serves(site) and "lost the connection to Spry" in site.process.output()
    deployment.sprys["cdn"].child.send_signal(signal.SIGCONT)
    recovers(site)


@pytest.mark.parametrize("access", ["migrate", "forward"])
def test_a_log_is_opened_again_after_either_spry_restarts(lab, deploy, access):
    log = lab.customer.private / "access.log"
    deployment = deploy(f"{POLICY}  - {{ path: {log}, owner: customer, write: true, access: {access} }}\n")
    site = Site(lab, lab.cdn, Key(lab.customer, "P-256"), deployment.spin(), {"access_log": log}).ready()
    for host in lab.hosts:
        # A visit that is lost after it has written ends the process. A handshake shows that nginx is back.
        site.connect().close()
        kill(deployment.sprys[host.name])
        deployment.serve(host)
        deployment.sprys[host.name].wait_for_output("connected")
        site.curl("--user-agent", f"after-{host.name}", scheme="http")
        wait_until(lambda: f"after-{host.name}" in lab.customer.file(log).read_text(), "the entry")  # noqa: B023
    assert lab.customer.file(log).read_text().count("after-") == 2
