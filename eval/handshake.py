"""A request on a new connection, with a full TLS 1.3 handshake over X25519."""

from contextlib import ExitStack
from functools import partial
from statistics import median

from eval import plots
from eval.report import Report
from eval.samples import alternate, alternate_afresh, percentile, spread
from eval.servers import BY_CALLS, NATIVE, PKCS11, SPIN, Server, contenders, keyless, pkcs11
from eval.tools import cpu_times
from lab.nginx import CALLS

KINDS = ["RSA-2048", "P-256"]
REQUESTS = 50
OVER_TCP = f"{PKCS11} over TCP"


def turn(server: Server) -> tuple[list[float], float]:
    """The latencies, and the server side's CPU time a request."""
    before = cpu_times(server.pids())
    return server.latencies(REQUESTS), server.cpu_since(before) / REQUESTS


def servers(kind: str, labs: ExitStack) -> dict[str, Server]:
    started = contenders(labs, kind) | {OVER_TCP: pkcs11(labs, kind, over_tcp=True)}
    started[BY_CALLS] = keyless(labs, kind, policy=CALLS)
    alternate(started, 2, turn)
    return started


def measure(report: Report) -> None:
    rows: list[list[str | float]] = []
    panels = {}
    for kind in KINDS:
        turns = alternate_afresh(partial(servers, kind), report.size(5, 1), 4, turn)
        times = panels[kind] = {name: [time for some, _ in turns[name] for time in some] for name in turns}
        cpu = {name: [used for _, used in turns[name]] for name in turns}
        for name in turns:
            rows.append([kind, name, spread(times[name]), percentile(times[name], 99), spread(cpu[name])])
        report.at_most(
            f"Request with a full handshake, {kind}, by calls, against {OVER_TCP}",
            median(times[BY_CALLS]) / median(times[OVER_TCP]),
            1,
        )
        report.at_most(
            f"Request with a full handshake, {kind}, by calls, against native",
            median(times[BY_CALLS]) / median(times[NATIVE]),
            1.25,
        )
        report.at_most(
            f"Request with a full handshake, {kind}, by process visits, against native",
            median(times[SPIN]) / median(times[NATIVE]),
            2,
        )
    report.table(["Key", "Server", "Latency, ms", "p99", "Server side's CPU, ms"], rows)
    plots.distributions(report.plot("handshake", "Latency of a request with a full handshake"), panels, "ms")
