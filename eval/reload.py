"""Process visits with many keys and processes: loading keys, a reload of 64 workers, and a burst of forks."""

import signal
import time
from contextlib import ExitStack
from itertools import pairwise
from statistics import median

from eval import calls
from eval.report import Report
from eval.samples import percentile, spread
from eval.servers import ANSWERING, CLIENTS, client, firsts, keyless, parse
from eval.tools import owners_memory
from lab import Deployment, Lab, policy
from lab.nginx import HTTPS

RULES = calls.RULES.replace("release: sign", "release: openssl/sign, visits: process")


def measure(report: Report) -> None:
    with Lab() as lab:
        deployment = Deployment(lab, policy(lab, RULES))
        deployment.serve()
        load_keys(report, deployment, report.size(300, 30))
        burst(report, deployment, report.size(128, 8))
    workers, rows = report.size(64, 4), []
    times = {}
    for name, options in {"Forked": [], "Planted": ["--without", "twin-forking"]}.items():
        times[name], memory = reload(workers, options)
        rows.append([name, spread(times[name]), f"{percentile(times[name], 99):.0f}", f"{memory:.0f}"])
    report.table(["Workers' twins", "First handshake, ms", "p99", "The owner's memory at most, MiB"], rows)
    what = f"A worker's first process visit in a reload of {workers}, against planting its twin"
    report.at_most(what, median(times["Forked"]) / median(times["Planted"]), 0.2)


def load_keys(report: Report, deployment: Deployment, count: int) -> None:
    lab = deployment.lab
    calls.write_sites(lab, count)
    calls.check(lab, (lab.cdn, deployment.spin()))
    opened = [move.time for move in deployment.trace.moves() if move.cause.startswith("openat")]
    times = [(after - before) * 1e3 for before, after in pairwise(opened)]
    first, last = times[: count // 10], times[-count // 10 :]
    report.table(["Loading a key: the first tenth, ms", "The last tenth"], [[spread(first), spread(last)]])
    what = f"Loading {count} keys by process visits: the last tenth, against the first"
    report.at_most(what, median(last) / median(first), 1.5)


def burst(report: Report, deployment: Deployment, count: int) -> None:
    lab = deployment.lab
    calls.start_socat(lab, (lab.cdn, deployment.spin(trace=False)))
    start = time.monotonic()
    done = lab.cdn.run(client(), "-k", "P-256", "-n", count, "-c", count, HTTPS, check=False)
    report.add(f"A burst of {count} connections to socat takes {time.monotonic() - start:.1f} s.")
    what = f"A burst of {count} connections to socat by process visits: those dropped"
    report.at_most(what, count - len(parse(done.stdout)), 0, "")


def reload(workers: int, options: list[str]) -> tuple[list[float], float]:
    """The latency of each new worker's first request, and the most memory that the owner used."""
    with ExitStack() as labs:
        settings = {"master_process": "on", "worker_processes": str(workers)}
        server = keyless(labs, "P-256", settings, ANSWERING, options=options)
        load = server.lab.cdn.spawn(client(), "-c", CLIENTS, "-t", 600, HTTPS)
        load.wait_until(lambda: len(firsts(load)) == workers, "every worker to answer")
        old, sizes = firsts(load), []

        def settled() -> bool:
            time.sleep(0.5)
            sizes.append(owners_memory(server.lab.customer))
            return len(firsts(load)) == 2 * workers

        server.site.process.child.send_signal(signal.SIGHUP)
        load.wait_until(settled, "every new worker to answer")
        return [request.latency for pid, request in firsts(load).items() if pid not in old], max(sizes)
