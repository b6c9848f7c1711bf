"""Many handshakes, with reloads and faults at random, leave nothing growing."""

import os
import random
import signal
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from test_outages import kill, recovers, reload, vault, workers

from lab import Key, Search, Site, wait_until
from lab.deployment import STATE
from lab.hosts import memory
from lab.nginx import HTTPS, POLICY, STOCK

HANDSHAKES = int(os.environ.get("SOAK", 100_000))
BATCH = 250
MIB = 1 << 20


@pytest.mark.long
def test_memory_descriptors_twins_and_files_stay_level(lab, deploy):
    chance, key = random.Random(5), Key(lab.customer, "P-256")
    deployment = deploy(POLICY.replace("customer: { a", "customer: { timeout: 2s, a"))
    site = Site(lab, lab.cdn, key, deployment.spin(trace=False), STOCK).ready()
    sprys = deployment.sprys

    def kill_one(pids):
        with suppress(ProcessLookupError, IndexError):
            os.kill(int(chance.choice(sorted(pids))), signal.SIGKILL)

    def restart(host):
        kill(sprys[host.name])
        deployment.serve(host)

    def stall():
        sprys["customer"].child.send_signal(signal.SIGSTOP)
        threading.Event().wait(chance.uniform(0, 3))
        sprys["customer"].child.send_signal(signal.SIGCONT)

    def cut():
        lab.cdn.run("ss", "-K", "dport", "=", ":7401", check=False)

    def run(count, faults):
        while count > 0:
            client = lab.cdn.spawn(site.client, "-n", BATCH, "-c", 2, HTTPS)
            threading.Event().wait(chance.uniform(0, 0.2))
            chance.choice(faults)()
            client.wait()
            count -= sum(line[:1].isdigit() for line in client.output().splitlines())
            client.log.unlink()
            recovers(site)

    def footprint():
        """Once nothing is left of the processes that have gone: a master and two workers remain."""
        ledger = lab.cdn.file(STATE / "spry.ledger")
        wait_until(lambda: len(list(ledger.glob("*.lease"))) == 3, "the ledger to shrink")
        wait_until(lambda: len(lab.customer.twins()) <= 3, "the old twins to go")
        wait_until(lambda: len(vault(lab.customer)) <= 6, "the old snapshots to go")
        mains = [spry.pid for spry in sprys.values()]
        roots = [int(Path(f"/proc/{pid}/task/{pid}/children").read_text()) for pid in mains]
        pids = [site.process.pid, *mains, *roots]
        return [(memory(pid), len(list(Path(f"/proc/{pid}/fd").iterdir()))) for pid in pids]

    mild = [
        *[lambda: None] * 4,
        lambda: reload(site),
        lambda: kill_one(lab.customer.twins()),
        lambda: kill_one(workers(site)),
        cut,
        stall,
    ]
    # The Sprys restart in the first half, and in the second run for long enough to show any growth.
    run(HANDSHAKES // 2, [*mild, lambda: restart(lab.cdn), lambda: restart(lab.customer)])
    run(HANDSHAKES // 10, mild)
    early = footprint()
    run(HANDSHAKES * 4 // 10, mild)
    late = footprint()
    print(early, late)
    for (memory_before, descriptors_before), (memory_after, descriptors_after) in zip(
        early, late, strict=True
    ):
        assert memory_after < memory_before + 4 * MIB and descriptors_after <= descriptors_before + 16
    assert "exited with code" not in site.process.output()
    search = Search(key.secret_numbers())
    assert search.in_memory(lab.customer.twins()) and not search.in_memory(lab.cdn.pids())
