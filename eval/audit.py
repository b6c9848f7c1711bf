"""What the customer's audit log adds to a request with a full handshake."""

from contextlib import ExitStack
from statistics import median

from eval.handshake import KINDS, REQUESTS
from eval.report import Report
from eval.samples import spread
from eval.servers import keyless, latencies
from lab.audit import audited, entries
from lab.nginx import POLICY

LIMIT = 1.1


def measure(report: Report) -> None:
    rows: list[list[str | float]] = []
    for kind in KINDS:
        with ExitStack() as labs:
            servers = {mode: keyless(labs, kind, policy=audited(POLICY, mode)) for mode in ("off", "on")}
            times = latencies(servers, report.size(30, 6), REQUESTS)
            logged = len(entries(servers["on"].lab.customer, "release"))
        ratio = median(times["on"]) / median(times["off"])
        rows.append([kind, spread(times["off"]), spread(times["on"]), ratio, logged])
        report.at_most(f"Request with a full handshake, {kind}, with `audit: on` against off", ratio, LIMIT)
    report.table(["Key", "Off, ms", "On, ms", "× off", "Releases logged"], rows)
