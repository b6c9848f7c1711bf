"""Whatever makes calls fail shows in the status, the metrics, `spin doctor` and Spry's log."""

import re
import shutil

import pytest
from prometheus_client.parser import text_string_to_metric_families
from test_operating import failures, status
from test_outages import kill, recovers, reload, serves, vault, workers

from lab import Deployment, Host, Key, Lab, Site, policy, wait_until
from lab.deployment import IDENTITY, SPIN, SPRY, STATE
from lab.nginx import PAGE, POLICY, STOCK

ONE_WORKER = STOCK | {"worker_processes": "1"}
METRICS = "127.0.0.1:9401"


def diagnosis(host: Host) -> str:
    """What the doctor finds wrong, apart from CRIU, which is slow to check."""
    found = failures(host, "env", "SPRY_CRIU=/none")
    return "\n".join(f"{check}: {finding}" for check, finding in found.items() if check != "CRIU")


def peer(host: Host) -> dict:
    return status(host)["peers"][0]


def serve_with_metrics(deployment: Deployment) -> None:
    options = ["--policy", deployment.policy, "--key", IDENTITY, "--metrics", METRICS]
    deployment.sprys["cdn"] = deployment.lab.cdn.spawn(SPRY, "serve", *options)
    deployment.sprys["cdn"].wait_for_output("ready")


def metrics(host: Host) -> dict[str, float]:
    text = host.run("curl", "-qfsS", "--noproxy", "*", f"{METRICS}/metrics").stdout
    return {it.name: it.value for family in text_string_to_metric_families(text) for it in family.samples}


@pytest.mark.parametrize(
    ("loss", "cause", "witness"),
    [
        ("state", "vault lacks the snapshot", "customer"),
        ("vault", "vault is damaged", "customer"),
        ("ledger", "cdn's ledger", "cdn"),
    ],
)
def test_lost_snapshots_show_until_a_reload(lab: Lab, loss: str, cause: str, witness: str) -> None:
    key, deployment = Key(lab.customer, "P-256"), Deployment(lab, POLICY)
    deployment.serve(lab.customer)
    serve_with_metrics(deployment)
    site = Site(lab, lab.cdn, key, deployment.spin(), ONE_WORKER).ready()
    assert serves(site) and diagnosis(lab.cdn) == diagnosis(lab.customer) == ""

    kill(deployment.sprys[witness])
    if loss == "state":
        shutil.rmtree(lab.customer.file(STATE))
    for path in vault(lab.customer) if loss == "vault" else []:
        path.write_bytes(path.read_bytes()[:-1])
    for path in lab.cdn.file(STATE).glob("spry.ledger/*.record") if loss == "ledger" else []:
        path.write_bytes(b"\xff\xff\xff")
    serve_with_metrics(deployment) if witness == "cdn" else deployment.serve(lab.customer)
    wait_until(lambda: peer(lab.cdn)["up"], "the link")

    assert not any(serves(site) for _ in range(5))
    wait_until(lambda: peer(lab.cdn)["failures"] >= 5, "each handshake to be counted")
    for host in {lab.cdn, getattr(lab, witness)}:
        assert peer(host)["failing"] and cause in peer(host)["last_failure"]["cause"]
        assert cause in diagnosis(host) and cause in host.run(SPRY, "status").stdout
        assert cause in deployment.sprys[host.name].output()
    assert cause in site.process.output()
    assert ("customer no longer has" in site.process.output()) == (witness == "customer")
    assert ("the ledger is damaged" in deployment.sprys["cdn"].output()) == (loss == "ledger")
    assert {"spry_peer_failing": 1, "spry_degraded_processes": 1}.items() <= metrics(lab.cdn).items()

    # Another program's success does not hide it.
    lab.cdn.run(*deployment.spin(), "test", "-e", key.path)
    assert not peer(lab.cdn)["failing"] and cause in diagnosis(lab.cdn)

    reload(site)
    recovers(site)
    wait_until(lambda: diagnosis(lab.cdn) == diagnosis(lab.customer) == "", "a clean bill of health")


def test_a_process_that_the_ledger_has_lost_goes_on_and_is_named(lab: Lab) -> None:
    key, deployment = Key(lab.customer, "P-256"), Deployment(lab, POLICY)
    deployment.serve()
    site = Site(lab, lab.cdn, key, deployment.spin(), ONE_WORKER).ready()
    first = workers(site)
    kill(deployment.sprys["cdn"])
    shutil.rmtree(lab.cdn.file(STATE / "spry.ledger"))
    deployment.serve(lab.cdn)
    assert not serves(site) and site.curl(scheme="http").stdout == PAGE and workers(site) == first
    for said in (diagnosis(lab.cdn), deployment.sprys["cdn"].output()):
        assert "cdn's ledger has lost this process" in said
    assert "cdn's ledger no longer has" in site.process.output()
    reload(site)
    assert serves(site)


def test_a_fallback_shows_until_a_reload_even_if_spry_restarts(lab: Lab) -> None:
    key, spare = Key(lab.customer, "RSA-2048"), Key(lab.cdn, "Ed25519")
    deployment = Deployment(lab, POLICY.replace("format:", f"fallback: {spare.path}\n    format:"))
    deployment.serve(lab.cdn)
    site = Site(lab, lab.cdn, key, deployment.spin(), ONE_WORKER).ready()
    deployment.serve(lab.customer)
    for _ in range(2):
        wait_until(lambda: peer(lab.cdn)["up"], "the link")
        assert not serves(site) and peer(lab.cdn)["degraded"] == 2
        assert f"the fallback for {key.path} was read" in diagnosis(lab.cdn)
        kill(deployment.sprys["cdn"])
        deployment.serve(lab.cdn)
    reload(site)
    assert serves(site)
    wait_until(lambda: diagnosis(lab.cdn) == "", "a clean bill of health")


def test_a_refusal_by_the_owner_shows_on_both_sides(lab: Lab) -> None:
    deployment = Deployment(lab, POLICY.replace("release:", "max_output: 8\n    release:"))
    deployment.serve()
    site = Site(lab, lab.cdn, Key(lab.customer, "P-256"), deployment.spin()).ready()
    assert not serves(site)
    assert "max_output" in peer(lab.customer)["last_failure"]["cause"]
    assert "max_output" in deployment.sprys["cdn"].output()
    assert peer(lab.cdn)["failures"] > 0 and status(lab.cdn)["refusals"] > 0


@pytest.mark.parametrize("name", ["cdn", "customer"])
def test_a_full_state_directory_is_named(lab: Lab, name: str) -> None:
    host, deployment = getattr(lab, name), Deployment(lab, POLICY)
    host.run("sh", "-c", f"mkdir {STATE} && mount -t tmpfs -o size=128m,mode=755 state {STATE}")
    deployment.serve()
    site = Site(lab, lab.cdn, Key(lab.customer, "P-256"), deployment.spin(), ONE_WORKER).ready()
    assert status(host)["state_error"] is None
    host.run("sh", "-c", f"cat /dev/zero > {STATE}/filler", check=False)
    serves(site)
    deployment.sprys[name].wait_for_output(rf"{STATE}.*No space left|No space left.*{STATE}")
    assert re.search(rf"state directory: {STATE}/.* make room", diagnosis(host))
    host.file(STATE / "filler").unlink()
    recovers(site)
    # The list of secret files is written again at the next listing.
    wait_until(lambda: diagnosis(host) == "", "a clean diagnosis")


SECRET = "secrets:\n  pin: { owner: cdn }\nresources:\n- { path: /run/cdn/pin, owner: cdn, secret: pin }\n"
# With no standard error, it tries to print the secret, and then stores at an address made from it.
QUIET = "import os; os.close(2); pin = os.open('/run/cdn/pin', 0)\n"
REFUSED = """data = os.read(pin, 9)
for _ in range(1000):
    try: os.write(1, data)
    except OSError: pass
"""
STOPPED = "bytearray(256)[data[0]] = 1"


def test_stops_and_refusals_reach_the_log_without_standard_error(lab: Lab) -> None:
    deployment = Deployment(lab, policy(lab, SECRET))
    deployment.serve(lab.cdn)
    lab.cdn.file("/run/cdn/pin").write_text("8675309x")
    python = [*deployment.spin(trace=False), "/usr/bin/python3", "-Sc"]
    outcome = lab.cdn.run(*python, QUIET + REFUSED + STOPPED, check=False)
    assert (outcome.returncode, outcome.stdout, outcome.stderr) == (125, "", "")

    spry = deployment.sprys["cdn"]
    spry.wait_for_output(r"process \d+ of user 0 \(python3\): stopped in .*pin")
    assert 1 <= spry.output().count("refused write") < 1000 and "8675309x" not in spry.output()
    now = status(lab.cdn)
    assert (now["refusals"], now["stops"]) == (1000, 1) and "stopped in" in now["last_stop"]["cause"]
    assert "note  stops: 1" in lab.cdn.run("env", "SPRY_CRIU=/none", SPIN, "doctor", check=False).stdout

    # This one is ended before its first instruction.
    lab.cdn.run("sh", "-c", '"$@" 3</run/cdn/pin 2>&-', "sh", *python, "", check=False)
    spry.wait_for_output("descriptor 3")
