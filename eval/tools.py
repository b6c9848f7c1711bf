"""The benchmarks' own programs, and what they do to a lab's links and processes."""

import re
import shutil
import subprocess
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from eval.report import RESULTS
from eval.samples import MIB
from lab import Deployment, Host, Lab, policy
from lab.deployment import REPOSITORY
from lab.hosts import Word


@cache
def compiled(source: str, *options: str) -> Path:
    """Builds a C file of the repository."""
    program = RESULTS / Path(source).stem
    subprocess.run(["cc", "-O2", "-Wall", "-o", program, REPOSITORY / source, *options], check=True)
    return program


def delay(near: Host, far: Host, milliseconds: int) -> None:
    """From now on, a packet from one host and its answer from the other take this much longer."""
    devices = [f"slow-to-{far.init}", f"slow-to-{near.init}"]
    near.spawn(compiled("eval/programs/delay.c"), *devices, milliseconds * 500).wait_for_output("ready")
    near.ip(f"link set {devices[1]} netns {far.init}")
    for device, (host, other) in zip(devices, [(near, far), (far, near)], strict=True):
        host.ip(f"address add {host.address} dev {device}")
        host.ip(f"link set {device} up")
        host.ip(f"route replace {other.address} dev {device}")


def cpu_times(pids: Iterable[int]) -> dict[int, int]:
    """The nanoseconds for which each process has run, in the kernel too."""
    times = {}
    for pid in pids:
        with suppress(OSError):  # It has just exited.
            times[pid] = time.clock_gettime_ns(~pid << 3 | 2)  # As clock_getcpuclockid names the clock.
    return times


def host_memory(pids: Iterable[int]) -> float:
    """In MiB: these processes' share of the pages that they map."""
    total = 0
    for pid in pids:
        with suppress(OSError):  # It has just exited.
            sizes = re.findall(r"Pss_(?:Anon|File): *(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())
            total += 1024 * sum(map(int, sizes))
    return total / MIB


def owners_memory(host: Host) -> float:
    """In MiB: its processes, and its files in memory."""
    return host_memory(host.pids()) + shutil.disk_usage(host.file("/run")).used / MIB


def spin_with(lab: Lab, rules: str) -> list[Word]:
    """Starts Spry everywhere, and returns what to put before a command to run it under these rules."""
    deployment = Deployment(lab, policy(lab, rules))
    deployment.serve()
    return deployment.spin(trace=False)


def with_ballast(size: int) -> list[Word]:
    """What to put before a command, so that its process has so many more bytes of written memory."""
    return ["env", f"LD_PRELOAD={compiled('eval/programs/ballast.c', '-shared', '-fPIC')}", f"BALLAST={size}"]
