"""Many tenants behind one nginx, and a healthy tenant beside one whose host is 300 ms away."""

import time
from statistics import median

from eval.report import Report
from eval.samples import KIB, MIB, percentile, spread
from eval.servers import client, requests
from eval.tools import delay
from lab import Lab, LabError
from lab.hosts import Word, memory
from lab.tenants import RULES, Tenants

ROUND_TRIP = 300


def measure(report: Report) -> None:
    many(report, report.size(32, 4))
    rows = [beside_a_distant_one(exclusive, report.size(3, 1)) for exclusive in (False, True)]
    report.table(
        [
            "Layout",
            "Healthy tenant's latency alone, ms",
            "p99",
            f"With another {ROUND_TRIP} ms away, ms",
            "p99",
        ],
        rows,
    )


def populate(lab: Lab, exclusive: bool, visits: str = "process") -> Tenants:
    rules = {
        host.name: RULES["bakery"].replace("bakery", host.name).replace("192.0.2.2", host.address)
        for host in lab.hosts[1:]
    }
    return Tenants(lab, exclusive, rules, capture=False, visits=visits)


def latencies(tenants: Tenants, names: list[str], *options: Word) -> list[float]:
    """Requests to each in turn."""
    sites = [word for name in names for word in ("-s", f"{name}.example")]
    return [
        request.latency
        for request in requests(tenants.lab.cdn, *sites, *options, port=tenants.ports[names[0]])
    ]


def many(report: Report, count: int) -> None:
    names = [f"tenant{number}" for number in range(count)]
    rows: list[list[str | float]] = []
    with Lab("cdn", *names, star=True) as lab:
        tenants, start = populate(lab, exclusive=False), time.perf_counter()
        (nginx,) = tenants.start()
        starting = time.perf_counter() - start
        latencies(tenants, names, "-n", 3 * count)
        for title, order in (("Each tenant in turn", names), ("One tenant", names[:1])):
            with tenants.deployment.trace.recording() as moves:
                times = latencies(tenants, order, "-n", 5 * count)
            outward = [move for move in moves if move.source == "cdn"]
            if [move.destination for move in outward] != order * (len(times) // len(order)):
                raise LabError("a handshake should visit its own tenant once, and no other")
            rows.append([title, spread(times), spread([move.bytes / KIB for move in outward])])
        twins = [memory(twin) for host in lab.hosts[1:] for twin in host.twins()]
        report.add(
            f"With {count} tenants, nginx starts in {starting:.1f} s. "
            f"It takes {memory(nginx.pid) / MIB:.0f} MiB at home, "
            f"and {median(twins) / MIB:.0f} MiB in each twin."
        )
    report.table(["Requests to", "Latency with a trace, ms", "Move out, KiB"], rows)


def beside_a_distant_one(exclusive: bool, seconds: int) -> list[str | float]:
    with Lab("cdn", "near", "far") as lab:
        tenants = populate(lab, exclusive)
        tenants.start(trace=False)
        for name in ("far", "near"):
            latencies(tenants, [name], "-n", 20)
        alone = latencies(tenants, ["near"], "-n", 200)
        delay(lab.cdn, lab.hosts[2], ROUND_TRIP)
        load = lab.cdn.spawn(client(), "-s", "far.example", "-t", 60, tenants.ports["far"])
        load.wait_for_output("Welcome")
        beside = latencies(tenants, ["near"], "-t", seconds)
        if not load.running():
            raise LabError(f"the distant tenant's requests failed:\n{load.output()}")
    layout = "An nginx each" if exclusive else "One nginx process"
    return [layout, spread(alone), percentile(alone, 99), spread(beside), percentile(beside, 99)]
