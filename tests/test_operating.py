"""`spin doctor`, `spry status`, the metrics, the log and the schema."""

import json
import re
import signal
import subprocess
from pathlib import Path

import pytest
import yaml
from guest import build
from jsonschema import Draft7Validator
from prometheus_client.parser import text_string_to_metric_families

from lab import Deployment, Key, Site, wait_until
from lab.deployment import IDENTITY, REPOSITORY, SPIN, SPRY
from lab.nginx import PAGE, POLICY

NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
EXAMPLES = sorted(REPOSITORY.glob("examples/*/policy.yaml"))


def status(host):
    return json.loads(host.run(SPRY, "status", "--json").stdout)


def failures(host, *under):
    """What `spin doctor` finds wrong, by check."""
    outcome = host.run(*under, SPIN, "doctor", check=False)
    found = dict(re.findall(r"(?m)^FAIL  (.*?): (.*)", outcome.stdout))
    assert outcome.returncode == bool(found), outcome.stderr
    return found


def test_the_doctor_finds_each_fault_of_a_host(lab, deploy):
    deploy(POLICY)
    wait_until(lambda: status(lab.cdn)["peers"][0]["up"], "the link")
    assert failures(lab.cdn) == {}
    forbid = build("forbid")
    for under, check, remedy in [
        (["setarch", "--uname-2.6"], "kernel", "install 6.7 or later"),
        ([forbid, "prctl", "EINVAL"], "trapping system calls", "CONFIG_GENERIC_ENTRY"),
        (
            [forbid, "userfaultfd", "EPERM"],
            "finding written pages",
            "allow userfaultfd in the seccomp profile",
        ),
        ([forbid, "userfaultfd", "ENOSYS"], "finding written pages", "CONFIG_USERFAULTFD"),
        (["setpriv", "--bounding-set=-sys_ptrace"], "privileges", "lacks CAP_SYS_PTRACE; grant"),
        (NOBODY, "privileges", "use sudo"),
        (NOBODY, "Spry", "answers only its operator"),
        (["env", "SPRY_CRIU=/bin/true"], "CRIU", "is not version 4.1 or later; run `make criu`"),
    ]:
        no_criu = [] if check == "CRIU" else ["env", "SPRY_CRIU=/none"]  # Checking it is the slow part.
        assert remedy in failures(lab.cdn, *no_criu, *under)[check]
    older = lab.directory / "cpuinfo"
    older.write_text(Path("/proc/cpuinfo").read_text().replace(" fsgsbase ", " "))
    lab.cdn.run("mount", "--bind", older, "/proc/cpuinfo")
    assert "lacks fsgsbase; use a newer host" in failures(lab.cdn, "env", "SPRY_CRIU=/none")["CPU"]


def test_the_doctor_finds_each_fault_of_a_deployment(lab):
    def finds(check, remedy):
        wait_until(lambda: remedy in failures(lab.cdn, "env", "SPRY_CRIU=/none").get(check, ""), remedy)

    deployment, peer = Deployment(lab, POLICY), "peer customer at 192.0.2.2:7401"
    finds("Spry", "no Spry is running at /run/spry")
    deployment.serve(lab.cdn)
    finds(peer, "start its Spry, or correct the policy's address")
    deployment.policy.write_text(deployment.policy.read_text().replace("tls.key", "site.key"))
    deployment.serve(lab.customer)
    finds(peer, "make them agree")
    deployment.policy.write_text("version: 1")
    lab.cdn.run(SPRY, "reload", check=False)
    finds("Spry", "the old policy is still in force")


def test_status_and_metrics_count_what_the_trace_has(lab):
    deployment = Deployment(lab, POLICY.replace('"$customer" }', '"$customer", timeout: 5s }'))
    deployment.serve(lab.customer)
    assert lab.customer.run("ss", "-Hltn").stdout.count("\n") == 1  # Its peers', and none for metrics.
    options = ["--policy", deployment.policy, "--key", IDENTITY, "--metrics", "127.0.0.1:9401"]
    lab.cdn.spawn(SPRY, "serve", *options).wait_for_output("ready")
    site = Site(lab, lab.cdn, Key(lab.customer, "P-256"), under=deployment.spin()).ready()
    assert [site.curl().stdout for _ in range(3)] == [PAGE] * 3

    moves = len(deployment.trace.moves())
    counts = {"up": True, "given_up": False, "twins": 1, "plantings": 1, "moves": moves, "failures": 0}
    for host, processes in [(lab.cdn, 1), (lab.customer, 0)]:
        assert status(host)["processes"] == processes and counts.items() <= status(host)["peers"][0].items()
    assert f"moves:   {moves}, and 0 failed" in lab.cdn.run(SPRY, "status").stdout

    curl = ["curl", "-qfsS", "--noproxy", "*"]
    families = text_string_to_metric_families(lab.cdn.run(*curl, "127.0.0.1:9401/metrics").stdout)
    samples = {sample.name: sample for family in families for sample in family.samples}
    assert samples["spry_moves_total"].value == moves and samples["spry_processes"].value == 1
    assert samples["spry_peer_up"].labels == {"peer": "customer", "key": deployment.public_keys["customer"]}
    assert "404" in lab.cdn.run(*curl, "127.0.0.1:9401/", check=False).stderr

    deployment.sprys["customer"].child.send_signal(signal.SIGTERM)
    wait_until(lambda: not status(lab.cdn)["peers"][0]["up"], "the link to go")
    while not (peer := status(lab.cdn)["peers"][0])["given_up"]:
        assert site.curl().returncode != 0 and peer["failures"] < 10
    assert peer["twins"] == 0 and "cannot reach customer" in peer["reason"]
    site.process.stop()
    wait_until(lambda: status(lab.cdn)["processes"] == 0, "the process to be forgotten")


def test_the_journal_gets_priorities_in_place_of_a_prefix(lab):
    script = 'JOURNAL_STREAM=$(stat -Lc %d:%i /dev/fd/$1) "$0" status'
    assert lab.cdn.run("sh", "-c", script, SPRY, 2, check=False).stderr.startswith("<3>no Spry")
    assert lab.cdn.run("sh", "-c", script, SPRY, 0, check=False).stderr.startswith("spry: no Spry")


def validator(lab, *options):
    schema = json.loads(lab.cdn.run(SPRY, "schema", *options).stdout)
    Draft7Validator.check_schema(schema)
    return Draft7Validator(schema)


def misspellings(value):
    """Copies of a document, each with one of its field names misspelt."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else []
    for name, inner in items:
        if isinstance(name, str):
            yield name, {(f"{key}x" if key == name else key): it for key, it in value.items()}
        for field, altered in misspellings(inner):
            copy = value.copy()
            copy[name] = altered
            yield field, copy


def test_the_schema_takes_every_example_and_no_misspelt_field(lab):
    whole, part = validator(lab), validator(lab, "--included")
    parts = sorted(REPOSITORY.glob("examples/tenants/tenants/*.yaml"))
    assert EXAMPLES and parts
    for schema, path in [(whole, path) for path in EXAMPLES] + [(part, path) for path in parts]:
        document = yaml.safe_load(path.read_text())
        schema.validate(document)
        names = {*document.get("domains", []), *document.get("secrets", [])}
        assert {field for field, altered in misspellings(document) if schema.is_valid(altered)} == names
    for right, wrong in [("private-key", "privatekey"), ("openssl/sign", "openssl/sing"), (":7401", "")]:
        assert not whole.is_valid(yaml.safe_load(POLICY.replace(right, wrong)))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.parent.name)
def test_an_owner_can_check_an_example_and_is_told_of_each_release(path):
    said = subprocess.run([SPIN, "check", path], capture_output=True, text=True, check=True).stdout
    for secret in yaml.safe_load(path.read_text()).get("secrets", {}).values():
        releases = secret.get("release", [])
        for release in releases if isinstance(releases, list) else [releases]:
            name = release if isinstance(release, str) else release["summary"]
            assert ("can have anything signed" if name == "sign" else f"  {name} ") in said
