"""Each fault at each step of a first visit, a move and a return.

No fault may leak the secret, repeat a write, leave a second copy to make one, hang, or leave anything behind.
"""

import os
import signal
from contextlib import closing, suppress

import pytest
from guest import build

from lab import Deployment, Search, policy, wait_until
from lab.deployment import STATE
from lab.tripwire import Tripwire

RULES = """
secrets:
  token: { owner: customer, visits: process, branches: public }
resources:
  - { path: /run/customer/token, owner: customer, secret: token }
  - { path: /run/customer/log, owner: customer, access: migrate, write: true }
"""
FAULTS = ["twin", "owner's Spry", "home's Spry", "process", "cut", "stall"]
FINISHED = "written\n"


class Rig:
    def __init__(self, lab, wire, timeout):
        self.lab, self.wire, self.process = lab, wire, None
        head = os.urandom(31)
        secret = head + bytes([sum(byte * 3 ** (30 - i) for i, byte in enumerate(head)) % 256])
        lab.customer.file("/run/customer/token").write_bytes(secret)
        self.search, self.log = Search({"token": secret}), lab.customer.file("/run/customer/log")
        text = policy(lab, RULES).replace("customer: { a", f"customer: {{ timeout: {timeout}, a")
        self.deployment = Deployment(lab, text)
        self.policies = {"customer": self.deployment.policy, "cdn": lab.directory / "cdn.yaml"}
        relayed = self.deployment.policy.read_text().replace(f"{lab.customer.address}:7401", wire.address)
        self.policies["cdn"].write_text(relayed)

    def revive(self):
        for host in (self.lab.customer, self.lab.cdn):
            spry = self.deployment.sprys.get(host.name)
            if not spry or not spry.running():
                self.deployment.policy = self.policies[host.name]
                self.deployment.serve(host, capture=True)

    def settle(self):
        """Waits for a working link, and for all that an earlier process had to go."""
        self.wire.resume()
        self.revive()
        stat = [*self.deployment.spin(), "test", "-e", "/run/customer/log"]
        wait_until(lambda: self.lab.cdn.run(*stat, check=False).returncode == 0, "a visit to succeed")
        kept = [self.lab.customer.file(STATE / "spry.vault"), self.lab.cdn.file(STATE / "spry.ledger")]
        wait_until(lambda: all(path.is_dir() for top in kept for path in top.rglob("*")), "the state to go")
        wait_until(lambda: not self.lab.customer.twins(), "the twins to go")

    def bring_about(self, fault):
        if fault == "twin":
            for pid in self.lab.customer.twins():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        elif fault == "process":
            wait_until(lambda: self.process, "the process to start")
            self.process.child.kill()
        elif fault.endswith("Spry"):
            spry = self.deployment.sprys["cdn" if fault == "home's Spry" else "customer"]
            spry.child.kill()
            spry.wait()
        else:
            getattr(self.wire, fault)()

    def count_steps(self):
        assert self.run(0, "none") == (0, FINISHED)
        return self.steps

    def run(self, step, fault):
        """Gives the status and the output."""
        self.log.write_text("")
        self.process = None
        self.wire.arm(step, lambda: self.bring_about(fault))
        command = [build("faults"), "read_and_log", "/run/customer/token", "/run/customer/log"]
        self.process = process = self.lab.cdn.spawn(*self.deployment.spin(), *command)
        wait_until(lambda: self.wire.tripped.is_set() or not process.running(), "the fault")
        self.revive()
        status = process.wait()
        self.steps = self.wire.steps
        self.wire.arm(0, lambda: None)
        self.settle()
        return status, process.output()


@pytest.mark.parametrize("stride", [pytest.param(1, marks=pytest.mark.long), 3])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.sampled
def test_a_fault_at_every_step(lab, fault, stride):
    with closing(Tripwire(lab.cdn, lab.customer)) as wire:
        rig = Rig(lab, wire, "500ms" if fault == "stall" else "10s")
        rig.log.touch()
        rig.settle()
        outcomes = []
        for step in range(1, rig.count_steps() + 1, stride):
            status, output = rig.run(step, fault)
            written = rig.log.read_text()
            print(step, status, repr(written), repr(output))
            assert written in ("", "entry\n") and "damaged" not in output
            if status == 0:
                assert (output, written) == (FINISHED, "entry\n")
            elif status == 1:
                assert written == "", "the program was told that its call had failed"
                assert "fails without" in output or "Stale file handle" in output
            elif status == 125:
                assert output.count("spin: ") == 1 and "customer" in output
            else:
                assert (fault, status) == ("process", -signal.SIGKILL)
            unsure = "may have changed something" in output
            outcomes.append("unsure" if unsure else "finished" if status == 0 else "failed")

        assert len(outcomes) >= 12 // stride
        if fault == "twin":
            assert set(outcomes) <= {"finished", "unsure"}, "a lost twin is replanted"
        elif fault not in ("process", "stall"):
            assert "finished" in outcomes[:4], "a planting that is cut short is tried again"
        assert rig.search.in_files(lab.customer.own_files())
        assert not rig.search.in_files(lab.cdn.own_files() + lab.shared_files())
        assert not rig.search.in_memory(lab.cdn.pids())
