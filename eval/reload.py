"""A reload of 64 workers under load. Each new worker plants a twin in its first handshake."""

import re
import shutil
import signal
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from eval import plots
from eval.report import Report
from eval.samples import MIB, percentile, spread
from eval.servers import Request, client, keyless, parse
from lab import Host, Process
from lab.nginx import CONFIGURATION, HTTPS

# Connections are spread evenly over the workers, and each says its pid.
ANSWERING = CONFIGURATION.replace("443 ssl;", '443 ssl reuseport; if ($https) { return 200 "$pid"; }')
CLIENTS = 8


def measure(report: Report) -> None:
    workers = report.size(64, 4)
    with ExitStack() as labs:
        server = keyless(labs, "P-256", {"master_process": "on", "worker_processes": workers}, ANSWERING)
        load = server.lab.cdn.spawn(client(), "-c", CLIENTS, "-t", 600, HTTPS)
        load.wait_until(lambda: len(firsts(load)) == workers, "every worker to answer")
        old, start = firsts(load), time.monotonic()
        usage = [(0.0, owners_memory(server.lab.customer))]

        def settled() -> bool:
            time.sleep(0.3)
            usage.append((time.monotonic() - start, owners_memory(server.lab.customer)))
            return len(firsts(load)) == 2 * workers

        server.site.process.child.send_signal(signal.SIGHUP)
        load.wait_until(settled, "every new worker to answer")
        times = [request.latency for pid, request in firsts(load).items() if pid not in old]

    sizes = [size for _, size in usage]
    report.table(
        [
            "Workers",
            "First handshake, ms",
            "p99",
            "All have answered, s",
            "Owner's memory before, MiB",
            "Peak",
            "After",
        ],
        [[workers, spread(times), percentile(times, 99), usage[-1][0], sizes[0], max(sizes), sizes[-1]]],
    )
    panels = {"The owner's memory": usage}
    plots.timelines(
        report.plot("reload", "The owner's memory through a reload"),
        panels,
        "seconds after the reload",
        "MiB",
    )


def firsts(load: Process) -> dict[str, Request]:
    """The first request that each worker answered."""
    return {request.reply: request for request in reversed(parse(load.output()))}


def owners_memory(host: Host) -> float:
    """In MiB: its files in memory, and its processes' share of all other pages."""
    total = shutil.disk_usage(host.file("/run")).used
    for pid in host.pids():
        with suppress(OSError):  # It has just exited.
            sizes = re.findall(r"Pss_(?:Anon|File): *(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())
            total += 1024 * sum(map(int, sizes))
    return total / MIB
