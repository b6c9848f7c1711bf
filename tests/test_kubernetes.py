"""Kubernetes in docs/deploying.md, with the image and the manifests' pods run by a real OCI runtime."""

import re
import shutil
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from lab import Key, Lab, Search, wait_until
from lab.deployment import REPOSITORY, SPRY
from lab.hosts import status
from lab.nginx import get
from lab.pods import Image, Pod

pytestmark = pytest.mark.long


@pytest.fixture
def lab():
    with Lab(star=True) as lab:
        yield lab


def manifests(lab, key):
    """Follows the guide, and gives what `kubectl apply` would send for each half."""
    directory = shutil.copytree(REPOSITORY / "packaging/kubernetes", lab.customer.file("/run/kubernetes"))
    (directory / "owner/site").mkdir()
    (directory / "owner/site/tls.key").write_text(key.pem())
    (directory / "owner/site/tls.crt").write_text(key.certificate)
    guide = (REPOSITORY / "docs/deploying.md").read_text().split("\n## Kubernetes\n")[1]
    script = re.findall(r"(?s)```sh\n(.*?)```", guide)[1]
    lab.customer.run("bash", "-ec", f"cd /run/kubernetes; PATH={SPRY.parent}:$PATH\n{script}")
    return {
        half: lab.customer.run("kubectl", "kustomize", f"/run/kubernetes/{half}").stdout
        for half in ("edge", "owner")
    }


def test_the_manifests_fit_the_schemas(lab):
    def is_valid(text):
        (lab.directory / "all.yaml").write_text(text)
        command = [
            Path(sys.executable).with_name("kubernetes-validate"),
            "--strict",
            lab.directory / "all.yaml",
        ]
        return subprocess.run(command, timeout=300).returncode == 0

    text = "---\n".join(manifests(lab, Key(lab.customer, "P-256")).values())
    assert is_valid(text) and not is_valid(text.replace("restartPolicy:", "restartPolicies:"))


def test_twenty_edges_lose_one_of_three_owners_and_no_handshake(lab):
    key = Key(lab.customer, "P-256")
    halves = {half: list(yaml.safe_load_all(text)) for half, text in manifests(lab, key).items()}
    images = {
        "registry.example.com/spin-spry": Image.build(lab.directory / "ours"),
        "nginx:stable": Image.build(lab.directory / "nginx", "/usr/sbin/nginx"),
    }
    counts = {
        half: next(it["spec"]["replicas"] for it in parts if it["kind"] == "Deployment")
        for half, parts in halves.items()
    }
    assert counts == {"edge": 20, "owner": 3}
    hosts = {
        half: [lab.add_host(f"{half}{number}") for number in range(count)] for half, count in counts.items()
    }
    for edge in hosts["edge"]:
        for owner in hosts["owner"]:
            edge.link(owner)
    files = {"/etc/hosts": lab.directory / "hosts", "/etc/host.conf": lab.directory / "host.conf"}
    files["/etc/hosts"].write_text("".join(f"{host.address} owner\n" for host in hosts["owner"]))
    files["/etc/host.conf"].write_text("multi on\n")
    owners, edges = (
        [Pod(host, halves[half], images, files) for host in hosts[half]] for half in ("owner", "edge")
    )
    for pod in owners + edges:
        wait_until(pod.is_ready, f"{pod.host.name} to be ready")

    def metric(pod, name):
        text = pod.host.run("curl", "-qfsS", "--noproxy", "*", "127.0.0.1:9401/metrics").stdout
        return sum(map(int, re.findall(rf"(?m)^spry_{name}{{.*}} (\d+)", text)))

    wait_until(lambda: [metric(pod, "peer_connected") for pod in owners] == [20] * 3, "every link")
    done, context = threading.Event(), ssl.create_default_context(cadata=key.certificate)
    served = dict.fromkeys(edges, 0)

    def load(pod):
        while not done.is_set():
            with context.wrap_socket(pod.host.connect(8443), server_hostname="localhost") as connection:
                assert get(connection) == "keyless\n"
            served[pod] += 1

    def await_more(clients):
        before = dict(served)
        wait_until(
            lambda: any(it.done() for it in clients) or all(served[it] > before[it] + 20 for it in edges),
            "handshakes",
        )

    with ThreadPoolExecutor(len(edges)) as pool:
        clients = [pool.submit(load, pod) for pod in edges]
        try:
            await_more(clients)
            busiest = max(owners, key=lambda pod: metric(pod, "calls_total"))
            # Frozen first, so that it dies with calls in flight.
            busiest.signal("spry", "STOP")
            unread = ["ss", "-Htn", "sport", "=", ":7401"]
            wait_until(lambda: re.search(r"(?m)^ESTAB +\d{3}", busiest.host.run(*unread).stdout), "a call")
            busiest.signal("spry", "KILL")
            busiest.containers["spry"].wait()
            await_more(clients)
        finally:
            done.set()
    for client in clients:
        client.result()
    retried = sum(metric(pod, "failures_total") for pod in edges)
    print(f"{sum(served.values())} handshakes; {retried} calls failed over")
    assert retried and all(metric(pod, "peer_up") == 2 for pod in edges)

    inside = [
        pid
        for pod in owners + edges
        for pid in pod.host.pids()
        if len(status(pid, "NSpid")) > len(status(pod.host.init, "NSpid"))
    ]
    assert {status(pid, "Uid")[0] for pid in inside} == {"65521"}
    search = Search(key.secret_numbers())
    assert search.in_memory([pid for pod in owners for pid in pod.host.executors()])
    assert not search.in_memory(edges[0].host.pids())
