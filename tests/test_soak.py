"""Many handshakes, with hang-ups, reloads and faults at random, leave nothing growing."""

import os
import random
import signal
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from test_outages import kill, recovers, reload, vault, workers
from test_suspension import say_hello

from lab import Key, Search, Site, wait_until
from lab.deployment import STATE
from lab.hosts import PATIENCE, memory
from lab.nginx import CALLS, HTTPS, POLICY, STOCK

HANDSHAKES = {"calls": 1_000_000, "process": 100_000}
MIB = 1 << 20


@pytest.mark.long
@pytest.mark.parametrize("visits", HANDSHAKES)
def test_memory_descriptors_twins_and_files_stay_level(lab, deploy, visits):
    """`SOAK` sets another count of handshakes."""
    total, by_calls = int(os.environ.get("SOAK", HANDSHAKES[visits])), visits == "calls"
    chance, key = random.Random(5), Key(lab.customer, "P-256")
    deployment = deploy(
        (CALLS if by_calls else POLICY).replace("customer: { a", "customer: { timeout: 2s, a")
    )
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

    def hang_up():
        with suppress(ConnectionError), ExitStack() as connections:
            for _ in range(50):
                connections.enter_context(say_hello(lab, HTTPS))

    def holders():
        return lab.customer.executors() if by_calls else lab.customer.twins()

    def run(count, faults):
        while count > 0:
            client = lab.cdn.spawn(site.client, "-n", total // 400, "-c", 8 if by_calls else 2, HTTPS)
            threading.Event().wait(chance.uniform(0, 0.2))
            chance.choice(faults)()
            client.wait(10 * PATIENCE)
            count -= sum(line[:1].isdigit() for line in client.output().splitlines())
            client.log.unlink()
            recovers(site)

    def footprint(others=()):
        """Once nothing is left of the processes that have gone: a master and two workers remain."""
        ledger = lab.cdn.file(STATE / "spry.ledger")
        wait_until(lambda: len(list(ledger.glob("*.lease"))) == 3, "the ledger to shrink")
        wait_until(lambda: len(lab.customer.twins()) <= 3, "the old twins to go")
        wait_until(lambda: len(vault(lab.customer)) <= 6, "the old snapshots to go")
        mains = [spry.pid for spry in sprys.values()]
        helpers = [it for pid in mains for it in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
        pids = [site.process.pid, *mains, *map(int, [*helpers, *sorted(others)])]
        return [(memory(pid), len(list(Path(f"/proc/{pid}/fd").iterdir()))) for pid in pids]

    mild = [
        *[lambda: None] * 4,
        lambda: reload(site),
        lambda: kill_one(holders()),
        hang_up,
        lambda: kill_one(workers(site)),
        cut,
        stall,
    ]
    # The Sprys restart in the first half, and in the second run for long enough to show any growth.
    run(total // 2, [*mild, lambda: restart(lab.cdn), lambda: restart(lab.customer)])
    run(total // 10, mild)
    early = footprint()
    run(total * 3 // 10, mild)
    late = footprint()
    # The same workers, and so any executor, make the last tenth.
    run(total // 100, [hang_up])
    young = footprint(workers(site))
    run(total // 10, [hang_up, cut, stall])
    early, late = early + young, late + footprint(workers(site))
    print(early, late)
    # Each worker keeps up to 64 idle lines.
    spare = 16 + 2 * 64 * by_calls
    for (memory_before, descriptors_before), (memory_after, descriptors_after) in zip(
        early, late, strict=True
    ):
        assert memory_after < memory_before + 4 * MIB and descriptors_after <= descriptors_before + spare
    assert "exited with code" not in site.process.output()
    search = Search(key.secret_numbers())
    assert search.in_memory(holders()) and not search.in_memory(lab.cdn.pids())
