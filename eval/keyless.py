"""Keyless nginx beside native nginx: latency, bytes a move and memory. Run it with `make eval`."""

import argparse
import os
import platform
import re
import statistics
from pathlib import Path

from lab import Deployment, Key, Lab, Site
from lab.hosts import main, memory
from lab.nginx import POLICY, median_latencies

KIB, MIB = 1 << 10, 1 << 20
LATENCY_TARGETS = {"RSA-2048": 6, "P-256": 3}
MOVE_TARGET_KIB = 128
MEMORY_TARGET_MIB = 64
WARM_UP = 50


def row(kind: str, name: str, value: float, unit: str, target: float | None = None) -> None:
    verdict = "" if target is None else f"{target:>6} {unit:<4} {'met' if value <= target else 'MISSED'}"
    print(f"{kind:<9} {name:<28} {value:>8.2f} {unit:<4} {verdict}".rstrip(), flush=True)


def measure(kind: str, rounds: int, requests: int) -> None:
    with Lab() as lab:
        key = Key(lab.customer, kind)
        deployment = Deployment(lab, POLICY)
        deployment.serve()
        native = Site(lab, lab.customer, key).ready()
        keyless = Site(lab, lab.cdn, key, under=deployment.spin()).ready()
        median_latencies([native, keyless], 1, WARM_UP)
        with deployment.trace.recording() as moves:
            native_time, keyless_time = median_latencies([native, keyless], rounds, requests)
        sizes = [move.bytes / KIB for move in moves]
        (twin,) = lab.customer.twins()

        row(kind, "median latency, native", native_time * 1e3, "ms")
        row(kind, "median latency, keyless", keyless_time * 1e3, "ms")
        row(kind, "keyless / native", keyless_time / native_time, "x", LATENCY_TARGETS[kind])
        row(kind, "moves a request", len(moves) / (rounds * requests), "")
        row(kind, "warm move, median", statistics.median(sizes), "KiB")
        row(kind, "warm move, largest", max(sizes), "KiB", MOVE_TARGET_KIB)
        for name, pid in (("at home", keyless.process.pid), ("in the twin", twin)):
            added = memory(pid) - memory(native.process.pid)
            row(kind, f"memory added {name}", added / MIB, "MiB", MEMORY_TARGET_MIB)


def benchmark() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help="turns that each server takes")
    parser.add_argument("--requests", type=int, default=50, help="requests in a turn")
    options = parser.parse_args()
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    print(f"{cpu}, {os.cpu_count()} cores, Linux {platform.release()}")
    print(f"{options.rounds} alternating rounds of {options.requests} full TLS 1.3 handshakes over X25519\n")
    print(f"{'key':<9} {'measure':<28} {'result':>8} {'at most':>12}")
    for kind in LATENCY_TARGETS:
        measure(kind, options.rounds, options.requests)


if __name__ == "__main__":
    main(benchmark)
