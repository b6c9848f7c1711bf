"""A domain's replicas share one key, and come and go without a change to any policy."""

import json
import shutil
import signal
import subprocess

import pytest
from test_operating import status

from lab import Deployment, Key, Lab, Site, wait_until
from lab.deployment import IDENTITY, SPRY
from lab.nginx import CALLS, PAGE, POLICY

CDN, CUSTOMER = 'address: "192.0.2.1:7401"', 'address: "192.0.2.2:7401"'


def replicated(text, edges=2):
    return text.replace(CDN, f"replicas: {edges}").replace(CUSTOMER, 'replicas: 2, address: "owner:7401"')


@pytest.fixture
def lab():
    with Lab("cdn", "customer", "edge", "standby") as lab:
        yield lab


def start(lab, text):
    """Gives the third and fourth hosts the keys of the first and second, and both owners one name."""
    deployment, (cdn, customer, edge, standby) = Deployment(lab, text), lab.hosts
    names = {"hosts": f"{customer.address} owner\n{standby.address} owner\n", "host.conf": "multi on\n"}
    for original, replica in [(cdn, edge), (customer, standby)]:
        shutil.copy(original.file(IDENTITY), replica.file(IDENTITY))
        deployment.domains[replica.name] = original.name
    for name, content in names.items():
        (lab.directory / name).write_text("127.0.0.1 localhost\n" * (name == "hosts") + content)
        for host in (cdn, edge):
            host.run("mount", "--bind", lab.directory / name, f"/etc/{name}")
    deployment.serve(customer, standby, cdn, edge)
    return deployment


def test_every_edge_links_to_every_owner_and_outlives_either(lab):
    deployment, (cdn, customer, edge, standby) = start(lab, replicated(CALLS)), lab.hosts
    key = Key(customer, "P-256")
    standby.file(key.path.parent).mkdir()
    shutil.copy(key.file, standby.file(key.path))

    def all_are_linked():
        return all(status(owner)["peers"][0]["connected"] == 2 for owner in (customer, standby))

    wait_until(all_are_linked, "four links")
    assert [peer["replica"] for peer in status(edge)["peers"]] == [0, 1]
    sites = [Site(lab, host, key, deployment.spin(trace=False)).ready() for host in (cdn, edge)]
    for owner in (customer, standby):
        deployment.sprys[owner.name].child.send_signal(signal.SIGKILL)
        assert [site.curl().stdout for site in sites] == [PAGE] * 2
        deployment.sprys[owner.name].wait()
        deployment.serve(owner)
        wait_until(all_are_linked, "the links to come back")

    # Revoking the one key ends every link that uses it.
    stranger = cdn.run("sh", "-c", f"{SPRY} keygen | {SPRY} pubkey").stdout.strip()
    deployment.policy.write_text(
        deployment.policy.read_text().replace(deployment.public_keys["cdn"], stranger)
    )
    for owner in (customer, standby):
        owner.run(SPRY, "reload")
    assert [site.curl().stdout for site in sites] == [""] * 2


def test_an_owner_takes_no_more_links_than_home_has_replicas(lab):
    start(lab, replicated(CALLS, edges=1))
    wait_until(lambda: status(lab.customer)["peers"][0]["links"] > 2, "the edges to displace each other")
    assert status(lab.customer)["peers"][0]["connected"] <= 1


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (replicated(POLICY), "must find the same host again"),
        (CALLS.replace(CUSTOMER, "replicas: 2"), "customer has no address"),
        (replicated(CALLS, edges=0), "`replicas` is out of range"),
    ],
    ids=["moving", "no address", "none"],
)
def test_what_replicas_cannot_do_is_refused(tmp_path, text, complaint):
    keys = {name: json.dumps(f"{letter * 42}A=") for name, letter in [("cdn", "a"), ("customer", "b")]}
    for name, key in keys.items():
        text = text.replace(f'"${name}"', key)
    (tmp_path / "policy.yaml").write_text(text)
    serve = subprocess.run(
        [SPRY, "serve", "--policy", tmp_path / "policy.yaml"], capture_output=True, timeout=60
    )
    assert serve.returncode and complaint in serve.stderr.decode()
