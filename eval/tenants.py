"""One nginx for 32 tenants, each with its key on a host of its own. Run it with `make eval-tenants`."""

import argparse
import os
import platform
import re
import statistics
import time
from pathlib import Path

from lab import Lab, LabError
from lab.hosts import main, memory
from lab.tenants import RULES, Tenants

KIB, MIB = 1 << 10, 1 << 20


def row(name: str, value: float, unit: str = "") -> None:
    print(f"{name:<44} {value:>9.2f} {unit}".rstrip(), flush=True)


def requests(tenants: Tenants, names: list[str], title: str) -> None:
    """Makes a full handshake with each in turn, and checks that it visits that tenant alone."""
    times = []
    with tenants.deployment.trace.recording() as moves:
        for name in names:
            start = time.perf_counter()
            tenants.fetch(name)
            times.append(time.perf_counter() - start)
    if [move.destination for move in moves if move.source == "cdn"] != names:
        raise LabError("a handshake should visit its own tenant once, and no other")
    outward = [move.bytes for move in moves if move.source == "cdn"]
    row(f"{title}: median latency", statistics.median(times) * 1e3, "ms")
    row(f"{title}: median move out", statistics.median(outward) / KIB, "KiB")
    row(f"{title}: moves a request", len(moves) / len(names))


def benchmark() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tenants", type=int, default=32, choices=range(1, 254), metavar="COUNT")
    parser.add_argument("--rounds", type=int, default=10, help="requests to each tenant")
    options = parser.parse_args()
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    print(f"{cpu}, {os.cpu_count()} cores, Linux {platform.release()}")
    print(f"{options.tenants} tenants with P-256 keys; latency includes the Python client\n", flush=True)

    names = [f"tenant{number}" for number in range(options.tenants)]
    with Lab("cdn", *names, star=True) as lab:
        rules = {
            host.name: RULES["bakery"].replace("bakery", host.name).replace("192.0.2.2", host.address)
            for host in lab.hosts[1:]
        }
        tenants = Tenants(lab, exclusive=False, rules=rules, capture=False)
        start = time.perf_counter()
        (nginx,) = tenants.start()
        row("start, with a first visit to each", time.perf_counter() - start, "s")
        for name in names:
            tenants.fetch(name)
        requests(tenants, names * options.rounds, "tenants in turn")
        requests(tenants, names[:1] * len(names) * options.rounds, "one tenant")
        twins = [memory(twin) for host in lab.hosts[1:] for twin in host.twins()]
        row("memory at home", memory(nginx.pid) / MIB, "MiB")
        row("memory of a twin, median", statistics.median(twins) / MIB, "MiB")


if __name__ == "__main__":
    main(benchmark)
