"""Requests on connections that stay open, with the key loaded."""

import re
from contextlib import ExitStack
from functools import partial
from operator import truediv
from statistics import median

from eval import plots
from eval.report import Report
from eval.samples import alternate_afresh, spread
from eval.servers import NATIVE, SPIN, Server, contenders
from eval.tools import cpu_times
from lab import LabError
from lab.nginx import CONFIGURATION

KEEP_ALIVE = CONFIGURATION.replace("access_log off;", "access_log off; keepalive_requests 100000000;")


def turn(scheme: str, server: Server, page: str = "/") -> tuple[float, float]:
    """Requests a second, and the server side's microseconds of CPU a request."""
    before = cpu_times(server.pids())
    output = server.lab.cdn.run("wrk", "-t1", "-c8", "-d1s", f"{scheme}://127.0.0.1{page}").stdout
    result = re.search(r"(\d+) requests in.*Requests/sec: *([\d.]+)", output, re.DOTALL)
    if not result or "Non-2xx" in output or "Socket errors" in output:
        raise LabError(f"requests failed:\n{output}{server.site.process.output()}")
    return float(result[2]), server.cpu_since(before) * 1e3 / int(result[1])


def servers(labs: ExitStack) -> dict[str, Server]:
    started = contenders(labs, "P-256", KEEP_ALIVE)
    for server in started.values():
        server.latencies(20)
    return started


def measure(report: Report) -> None:
    rows: list[list[str | float]] = []
    groups = {}
    for protocol in ("HTTP", "HTTPS"):
        turns = alternate_afresh(servers, report.size(5, 1), 3, partial(turn, protocol.lower()))
        rates = groups[protocol] = {name: [rate for rate, _ in turns[name]] for name in turns}
        cpu = {name: [used for _, used in turns[name]] for name in turns}
        # Round by round, as the machine drifts.
        share = {name: median(map(truediv, rates[name], rates[NATIVE])) for name in turns}
        thrift = {name: median(map(truediv, cpu[NATIVE], cpu[name])) for name in turns}
        rows += [
            [protocol, name, spread(rates[name]), share[name], spread(cpu[name]), 1 / thrift[name]]
            for name in turns
        ]
        report.at_least(
            f"Keep-alive {protocol} throughput, against native", min(share[SPIN], thrift[SPIN]), 0.85
        )
    report.table(
        ["Protocol", "Server", "Requests a second", "× native", "Server side's CPU, µs", "× native"], rows
    )
    plots.bars(report.plot("throughput", "Keep-alive throughput"), groups, "requests a second")
