"""Mishaps at home that must cost no more than the calls made while they last."""

import os
import resource
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from guest import build
from test_health import ONE_WORKER, diagnosis, peer
from test_outages import kill, recovers, reload, serves, vault, workers
from test_reloading import rewrite

from lab import Deployment, Key, Lab, Site, policy, wait_until
from lab.deployment import SPRY
from lab.hosts import PATIENCE, status
from lab.nginx import HTTP, PAGE, POLICY, STOCK, get

# A worker that forks its master's twin needs no descriptor or process for that.
PLANTING = ["--without", "twin-forking"]


def test_nginx_reloads_with_a_fallback_while_its_spry_is_down(lab: Lab) -> None:
    key, spare = Key(lab.customer, "RSA-2048"), Key(lab.cdn, "Ed25519")
    deployment = Deployment(lab, POLICY.replace("format:", f"fallback: {spare.path}\n    format:"))
    deployment.serve()
    site = Site(lab, lab.cdn, key, deployment.spin(), STOCK).ready()
    kill(deployment.sprys["cdn"])
    reload(site)
    assert site.curl(scheme="http").stdout == PAGE and not serves(site)

    deployment.serve(lab.cdn)
    wait_until(lambda: not serves(site) and "the fallback for" in diagnosis(lab.cdn), "Spry to be told")
    reload(site)
    assert serves(site)
    wait_until(lambda: diagnosis(lab.cdn) == "", "a clean bill of health")


@pytest.mark.parametrize("absence", ["killed", pytest.param("stopped", marks=pytest.mark.long)])
def test_a_worker_forked_while_spry_is_away_has_the_key_once_it_is_back(lab: Lab, absence: str) -> None:
    key, deployment = Key(lab.customer, "P-256"), Deployment(lab, POLICY)
    deployment.serve()
    site, spry = Site(lab, lab.cdn, key, deployment.spin(), ONE_WORKER).ready(), deployment.sprys["cdn"]
    kill(spry) if absence == "killed" else spry.child.send_signal(signal.SIGSTOP)
    for _ in range(2):
        (old,) = workers(site)
        os.kill(int(old), signal.SIGKILL)
        wait_until(lambda old=old: workers(site) - {old}, "a new worker")
        assert site.curl(scheme="http").stdout == PAGE
    deployment.serve(lab.cdn) if absence == "killed" else spry.child.send_signal(signal.SIGCONT)
    recovers(site)

    # It now has a lease of its own.
    kill(deployment.sprys["cdn"])
    deployment.serve(lab.cdn)
    recovers(site)
    assert site.process.stop() == 0
    wait_until(lambda: not vault(lab.customer), "the customer to forget nginx")


NOTE = """secrets:
  note: { owner: customer, visits: process }
resources:
- { path: /run/customer/note, owner: customer, secret: note }
- { path: /run/customer/copy, owner: customer, write: true, accepts: [note] }
"""
# Before the child needs its copy, the parent visits often enough to replace each of its snapshots, and ends.
FAMILY = """import os, time
def wait_for(name):
    print("waiting for", name, flush=True)
    while not os.path.exists("/run/cdn/" + name): time.sleep(0.01)
buffer = bytearray(11)
os.readv(os.open("/run/customer/note", 0), [buffer])
wait_for("down")
ended, alive = os.pipe()
if os.fork():
    wait_for("up")
    for _ in range(4): os.readv(os.open("/run/customer/note", 0), [buffer]); os.getppid()
    os._exit(0)
os.close(alive)
os.read(ended, 1)
os.write(os.open("/run/customer/copy", os.O_WRONLY), buffer)
print("copied", flush=True)
"""


def test_a_child_forked_while_spry_is_away_keeps_its_bytes_whatever_its_parent_does(lab: Lab) -> None:
    deployment = Deployment(lab, policy(lab, NOTE))
    deployment.serve()
    note, copy = lab.customer.file("/run/customer/note"), lab.customer.file("/run/customer/copy")
    note.write_text("first words")
    copy.touch()
    family = lab.cdn.spawn(*deployment.spin(), "/usr/bin/python3", "-Sc", FAMILY)
    family.wait_for_output("waiting for down")
    kill(deployment.sprys["cdn"])
    lab.cdn.file("/run/cdn/down").touch()
    family.wait_for_output("waiting for up")
    note.write_text("later words")
    deployment.serve(lab.cdn)
    lab.cdn.file("/run/cdn/up").touch()
    family.wait_for_output("copied")
    assert copy.read_text() == "first words"


def test_a_worker_that_is_out_of_descriptors_loses_only_its_handshakes(lab: Lab) -> None:
    limit, key, deployment = 64, Key(lab.customer, "P-256"), Deployment(lab, POLICY)
    deployment.serve()
    under = ["prlimit", f"--nofile={limit}", *deployment.spin(*PLANTING)]
    site = Site(lab, lab.cdn, key, under, ONE_WORKER).ready()
    (worker,) = workers(site)

    def free() -> int:
        return limit - len(list(Path(f"/proc/{worker}/fd").iterdir()))

    kept = []
    with lab.cdn.connect(HTTP) as first:
        assert get(first) == PAGE
        wait_until(lambda: status(worker, "State")[0] == "S", "nginx to close what it is done with")
        while (before := free()) > 1:
            kept.append(lab.cdn.connect(HTTP))
            wait_until(lambda before=before: free() < before, "nginx to accept a connection")
        # The handshake's own connection takes the last. Then there is room for one more at each try.
        assert not serves(site)
        assert "raise `ulimit -n`" in site.process.output() and "raise `ulimit -n`" in diagnosis(lab.cdn)
        for _ in range(8):
            kept.pop().close()
            serves(site)
        recovers(site)
        assert workers(site) == {worker} and get(first) == PAGE
    for connection in kept:
        connection.close()


def test_a_worker_that_may_not_fork_loses_only_its_handshakes(lab: Lab) -> None:
    key, deployment = Key(lab.customer, "P-256"), Deployment(lab, POLICY)
    deployment.serve()
    site = Site(lab, lab.cdn, key, deployment.spin(*PLANTING), ONE_WORKER).ready()
    (worker,) = workers(site)
    user, group = (int(status(int(worker), field)[0]) for field in ("Uid", "Gid"))

    def allow(processes: int) -> None:
        command = ["prlimit", f"--pid={worker}", f"--nproc={processes}:"]
        subprocess.run(command, user=user, group=group, check=True, timeout=PATIENCE)

    allow(0)
    assert not serves(site) and "raise `ulimit -u`" in site.process.output()
    allow(resource.getrlimit(resource.RLIMIT_NPROC)[0])
    assert serves(site) and workers(site) == {worker}


def test_a_clone_that_is_killed_fails_the_visit_with_the_cause(lab: Lab) -> None:
    rules = "resources: [{ path: /run/customer/file, owner: customer, access: migrate }]\n"
    lab.customer.file("/run/customer/file").write_text("text")
    deployment = Deployment(lab, policy(lab, rules))
    deployment.serve()
    command = [*deployment.spin(), "head", "/run/customer/file"]
    assert lab.cdn.run(*command).stdout == "text"
    outcome = lab.cdn.run(build("forbid"), "setresuid", "KILL", *command, check=False)
    assert outcome.returncode == 1 and "SystemCallFilter" in outcome.stderr, outcome.stderr

    # As the kernel does when it is out of memory.
    process = lab.cdn.spawn(build("forbid"), "setresuid", "HANG", *command)

    def clones() -> list[int]:
        parents = {}
        for pid in lab.cdn.pids():
            with suppress(OSError):  # It has just exited.
                if status(pid, "Name") == ["head"]:
                    parents[pid] = int(status(pid, "PPid")[0])
        return [pid for pid, parent in parents.items() if parent in parents]

    process.wait_until(clones, "its clone")
    os.kill(clones()[0], signal.SIGKILL)
    assert process.wait() == 1 and "signal 9 killed the process's clone" in process.output()


@pytest.mark.parametrize("how", ["reload", "restart"])
@pytest.mark.parametrize(("name", "other"), [("cdn", "customer"), ("customer", "cdn")])
@pytest.mark.sampled
def test_a_key_that_is_mistyped_and_put_back_loses_nothing(lab: Lab, name: str, other: str, how: str) -> None:
    host, key, deployment = getattr(lab, name), Key(lab.customer, "P-256"), Deployment(lab, POLICY)
    deployment.serve()
    site = Site(lab, lab.cdn, key, deployment.spin(), ONE_WORKER).ready()
    stranger = host.run(SPRY, "pubkey", stdin=host.run(SPRY, "keygen").stdout).stdout.strip()

    def put_in_force(template: str) -> None:
        rewrite(deployment, template, *[host] if how == "reload" else [])
        if how == "restart":
            kill(deployment.sprys[name])
            deployment.serve(host)

    assert serves(site)
    put_in_force(POLICY.replace(f"${other}", stranger))
    assert not any(serves(site) for _ in range(3))
    # A reload of nginx fails meanwhile, and leaves the old key in use.
    site.process.child.send_signal(signal.SIGHUP)
    site.process.wait_for_output("cannot load certificate key")
    put_in_force(POLICY)
    wait_until(lambda: peer(lab.cdn)["up"], "the link")
    assert serves(site)

    (old,) = workers(site)
    os.kill(int(old), signal.SIGKILL)
    wait_until(lambda: workers(site) - {old}, "a new worker")
    assert serves(site)
