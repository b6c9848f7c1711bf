"""What each of the runtime's speed tricks gains, by turning it off."""

from collections.abc import Callable, Sequence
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
from lab.hosts import Word
from lab.nginx import CALLS, POLICY

ALL = "all"
FOR_KEYS = ["local-stand-ins"]

# Takes the options for `spin`.
Start = Callable[[ExitStack, list[str]], Server]


def without(name: str) -> list[str]:
    return [] if name == ALL else ["--without", name]


def nginx(policy: str, labs: ExitStack, options: list[str], before: Sequence[Word] = ()) -> Server:
    server = keyless(labs, "P-256", {}, throughput.KEEP_ALIVE, policy=policy, options=options, before=before)
    server.latencies(60)
    return server


def large(labs: ExitStack, options: list[str]) -> Server:
    return nginx(POLICY, labs, options, with_ballast(1024 * MIB))


def far_away(labs: ExitStack, options: list[str]) -> Server:
    server = nginx(CALLS, labs, options)
    server.options = ["-c", 16]
    delay(server.lab.cdn, server.lab.customer, distance.ROUND_TRIP)
    return server


def servers(tricks: list[str], start: Start, labs: ExitStack) -> dict[str, Server]:
    return {name: start(labs, without(name)) for name in [ALL, *tricks]}


def measure(report: Report) -> None:
    works: list[tuple[str, list[str], Start, int, Callable[[Server], float]]] = [
        (
            "Keep-alive HTTP, CPU a request",
            ["stubs", "fast-path", "fast-names", "stat-cache"],
            partial(nginx, POLICY),
            2,
            lambda it: throughput.turn("http", it)[1],
        ),
        (
            "A handshake by a process visit, with 1 GiB",
            ["scan-skipping"],
            large,
            3,
            lambda it: median(it.latencies(40)),
        ),
        (
            "A handshake by a call",
            ["idle-wait"],
            partial(nginx, CALLS),
            5,
            lambda it: median(handshake.turn(it)[0]),
        ),
        (
            f"16 handshakes at once, with the key {distance.ROUND_TRIP} ms away",
            ["suspension"],
            far_away,
            1,
            lambda it: 1 / distance.handshakes_a_second(it),
        ),
    ]
    rows = []
    for work, tricks, start, rounds, cost in works:
        costs = alternate_afresh(partial(servers, tricks, start), report.size(4, 1), rounds, cost)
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
