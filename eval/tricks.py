"""What each of the runtime's speed tricks gains, by turning it off."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from operator import truediv
from statistics import median

from eval import calls, distance, handshake, throughput
from eval.report import Report
from eval.samples import MIB, alternate, alternate_afresh, spread
from eval.servers import Server, keyless
from eval.tools import delay, spin_with, with_ballast
from lab import Lab
from lab.nginx import CALLS, POLICY

ALL = "all"
FOR_REQUESTS = ["stubs", "fast-path", "fast-names", "stat-cache"]
FOR_KEYS = ["local-stand-ins"]
FOR_MOVES = ["scan-skipping"]


def without(name: str) -> list[str]:
    return [] if name == ALL else ["--without", name]


def servers(tricks: list[str], policy: str, labs: ExitStack) -> dict[str, Server]:
    started, before = {}, with_ballast(1024 * MIB) if tricks == FOR_MOVES else []
    for name in [ALL, *tricks]:
        started[name] = keyless(
            labs, "P-256", {}, throughput.KEEP_ALIVE, policy=policy, options=without(name), before=before
        )
        started[name].latencies(60)
    return started


def far_away(server: Server) -> float:
    """The time for each handshake, among many at once."""
    if not server.options:
        server.options = ["-c", 16]
        delay(server.lab.cdn, server.lab.customer, distance.ROUND_TRIP)
    return 1 / distance.handshakes_a_second(server)


def measure(report: Report) -> None:
    works: list[tuple[str, list[str], str, int, Callable[[Server], float]]] = [
        (
            "Keep-alive HTTP, CPU a request",
            FOR_REQUESTS,
            POLICY,
            2,
            lambda it: throughput.turn("http", it)[1],
        ),
        (
            "A handshake by a process visit, with 1 GiB",
            FOR_MOVES,
            POLICY,
            3,
            lambda it: median(it.latencies(40)),
        ),
        ("A handshake by a call", ["idle-wait"], CALLS, 5, lambda it: median(handshake.turn(it)[0])),
        (
            f"16 handshakes at once, with the key {distance.ROUND_TRIP} ms away",
            ["suspension"],
            CALLS,
            1,
            far_away,
        ),
    ]
    rows = []
    for work, tricks, policy, rounds, cost in works:
        costs = alternate_afresh(partial(servers, tricks, policy), report.size(4, 1), rounds, cost)
        rows += [[f"`{name}`", work, spread([*map(truediv, costs[name], costs[ALL])])] for name in tricks]
    with Lab() as lab:
        *spin, _ = spin_with(lab, calls.RULES)
        calls.write_sites(lab, report.size(50, 5))
        options = {name: without(name) for name in [ALL, *FOR_KEYS]}
        costs = alternate(
            options, report.size(30, 2), lambda it: calls.check(lab, (lab.cdn, [*spin, *it, "--"]))
        )
    rows += [
        [f"`{it}`", "`nginx -t` with many keys", spread([*map(truediv, costs[it], costs[ALL])])]
        for it in FOR_KEYS
    ]
    report.table(["Without", "Work", "× the cost with it"], rows)
