"""The same request with the key's host 20 ms away, and what more workers then give."""

import time
from contextlib import ExitStack
from statistics import median

from eval.report import Report
from eval.samples import alternate, spread
from eval.servers import NATIVE, PKCS11, SPIN, Server, contenders, keyless, latencies, requests
from eval.tools import delay
from lab.nginx import CONFIGURATION

ROUND_TRIP = 20
WORKERS = 16
SECONDS = 2
# BBR sizes its window by the shortest round trip of the last 10 s, and the link is older than its delay.
TCP_MEMORY = 11
# Otherwise the first few workers accept most connections, and then make their visits one after another.
SPREAD = CONFIGURATION.replace("443 ssl", "443 ssl reuseport")


def measure(report: Report) -> None:
    one_at_a_time(report)
    many_at_once(report)


def one_at_a_time(report: Report) -> None:
    rows: list[list[str | float]] = []
    for kind in ("RSA-2048", "P-256"):
        with ExitStack() as labs:
            servers = contenders(labs, kind, over_tcp=True)
            near = latencies(servers, 1, 20)
            for name in (SPIN, PKCS11):
                delay(servers[name].lab.cdn, servers[name].lab.customer, ROUND_TRIP)
            time.sleep(TCP_MEMORY)
            far = latencies(servers, report.size(4, 1), 10)
        trips = {
            name: round((median(far[name]) - median(near[name])) / ROUND_TRIP) for name in (SPIN, PKCS11)
        }
        rows.append([kind, NATIVE, spread(far[NATIVE]), ""])
        rows += [[kind, name, spread(far[name]), trips[name]] for name in trips]
        report.at_most(f"The same over a {ROUND_TRIP} ms link, {kind}", trips[SPIN], 1, "round trip")
        report.at_most(f"The same, {kind}, against PKCS#11", median(far[SPIN]) / median(far[PKCS11]), 1)
    report.table(["Key", "Server", "Latency, ms", "Round trips"], rows)


def many_at_once(report: Report) -> None:
    with ExitStack() as labs:
        servers = {}
        for workers in (1, WORKERS):
            server = keyless(labs, "P-256", {"master_process": "on", "worker_processes": workers}, SPREAD)
            server.options = ["-c", 3 * workers]
            server.latencies(30 * workers)  # Each worker plants its twin.
            delay(server.lab.cdn, server.lab.customer, ROUND_TRIP)
            servers[str(workers)] = server
        time.sleep(TCP_MEMORY)
        for count, server in servers.items():
            server.latencies(20 * int(count))
        rates = alternate(servers, report.size(3, 1), handshakes_a_second)
    report.table(
        ["Workers under Spin", "P-256 handshakes a second"], [[name, spread(rates[name])] for name in rates]
    )
    gain = median(rates[str(WORKERS)]) / median(rates["1"])
    report.at_least(f"Handshakes a second over that link, {WORKERS} workers against 1", gain, 10)


def handshakes_a_second(server: Server) -> float:
    made = requests(server.lab.cdn, *server.options, "-t", SECONDS)
    return len(made) / (max(r.start + r.latency / 1e3 for r in made) - min(r.start for r in made))
