"""Servers that go on serving while their calls wait, and what calls cost them when none does."""

import re
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from operator import truediv
from statistics import median

from eval import calls, distance, tenants, throughput
from eval.report import Report
from eval.samples import alternate, alternate_afresh, percentile, spread
from eval.servers import BY_CALLS, NATIVE, PKCS11, Server, client, keyless, native, pkcs11
from eval.tools import compiled, cpu_times, delay, spin_with
from lab import Deployment, Example, Key, Lab
from lab.nginx import CALLS, HTTP, get

NAMES = {
    "nginx": "nginx, one worker",
    "haproxy": "HAProxy, four threads",
    "apache": "Apache",
    "redis": "Redis",
}
CLIENTS = 64


def start(labs: ExitStack, name: str, by_calls: bool) -> Server:
    if name == "nginx":
        serve = partial(keyless, policy=CALLS) if by_calls else native
        return serve(labs, "P-256", configuration=throughput.KEEP_ALIVE)
    lab = labs.enter_context(Lab())
    key = Key(lab.customer, "P-256")
    if not by_calls:
        # The examples name the key where the customer has it.
        lab.cdn.file(key.path).parent.mkdir()
        lab.cdn.file(key.path).write_text(key.pem() + key.certificate)
        return Server(lab, Example(lab, lab.cdn, name, key).ready())
    deployment = Deployment(lab, CALLS)
    deployment.serve()
    return Server(lab, Example(lab, lab.cdn, name, key, deployment.spin(trace=False)).ready())


def pair(name: str, labs: ExitStack) -> dict[str, Server]:
    return {NATIVE: start(labs, name, False), BY_CALLS: start(labs, name, True)}


def page(name: str) -> str:
    return "/index.html" if name == "apache" else "/"


def measure(report: Report) -> None:
    far_away(report)
    beside_a_slow_tenant(report)
    kept_alive(report)
    owners_rate(report)


def far_away(report: Report) -> None:
    rows: list[list[str | float]] = []
    for name in ("nginx", "haproxy", "apache"):
        with ExitStack() as labs:
            servers = pair(name, labs)
            if name == "nginx":
                servers[PKCS11] = pkcs11(labs, "P-256", over_tcp=True)
            for contender, server in servers.items():
                server.options = ["-g", page(name), "-c", 4 if contender == PKCS11 else CLIENTS]
                if contender != NATIVE:
                    delay(server.lab.cdn, server.lab.customer, distance.ROUND_TRIP)
            alternate(servers, 1, distance.handshakes_a_second)
            rates = alternate(servers, report.size(3, 1), distance.handshakes_a_second)
        share = {it: median(rates[it]) / median(rates[NATIVE]) for it in rates}
        rows += [[NAMES[name], it, spread(rates[it]), share[it]] for it in rates]
        what = f"Handshakes a second with the key {distance.ROUND_TRIP} ms away, {NAMES[name]}, against"
        report.at_least(f"{what} native", share[BY_CALLS], 0.6)
        if PKCS11 in share:
            report.at_least(f"{what} {PKCS11}", share[BY_CALLS] / share[PKCS11], 10)
    report.table(["Server", "Key", f"Handshakes a second, {distance.ROUND_TRIP} ms away", "× native"], rows)


def beside_a_slow_tenant(report: Report) -> None:
    """The healthy tenant is timed in turns: alone, and while two clients keep a slow one's calls waiting."""
    rows: list[list[str | float]] = []
    with Lab("cdn", "near", "far", "frozen") as lab:
        site = tenants.populate(lab, exclusive=False, visits="call")
        site.start(trace=False, more="server { listen 80; return 200 plain; }")
        delay(lab.cdn, lab.hosts[2], tenants.ROUND_TRIP)

        def turn(slow: str) -> tuple[list[float], list[float]]:
            with ExitStack() as stack:
                if slow == "frozen":
                    site.deployment.sprys[slow].child.send_signal(signal.SIGSTOP)
                    stack.callback(site.deployment.sprys[slow].child.send_signal, signal.SIGCONT)
                if slow:
                    stack.callback(
                        lab.cdn.spawn(client(), "-s", f"{slow}.example", "-c", 2, "-t", 60, 443).stop
                    )
                return tenants.latencies(site, ["near"], "-n", 300), [plain(lab) for _ in range(600)]

        others = {"None": "", f"{tenants.ROUND_TRIP} ms away": "far", "Frozen": "frozen"}
        turns = alternate(others, report.size(6, 1), turn)
    for index, who in enumerate(["A healthy tenant", "Plain HTTP"]):
        times = {name: [it for some in turns[name] for it in some[index]] for name in turns}
        for name, samples in times.items():
            rows.append([who, name, spread(samples), percentile(samples, 99)])
            if others[name]:
                ratio = percentile(samples, 99) / percentile(times["None"], 99)
                report.at_most(f"{who}'s p99 with another tenant {name.lower()}, against alone", ratio, 1.5)
    report.table(["Requests", "The other busy tenant", "Latency, ms", "p99"], rows)


def plain(lab: Lab) -> float:
    """The milliseconds that a request takes on a new connection."""
    start = time.perf_counter()
    with lab.cdn.connect(HTTP) as connection:
        get(connection)
    return (time.perf_counter() - start) * 1e3


def redis_turn(server: Server) -> tuple[float, float]:
    count, before = 40_000, cpu_times(server.pids())
    options = ["--tls", "--insecure", "--csv", "-t", "ping_mbulk", "-c", "8", "-n", str(count)]
    output = server.lab.cdn.run("redis-benchmark", *options).stdout
    return float(re.findall(r'"PING_MBULK","([\d.]+)"', output)[0]), server.cpu_since(before) * 1e3 / count


def kept_alive(report: Report) -> None:
    rows: list[list[str | float]] = []
    for name, title in NAMES.items():
        turn: Callable[[Server], tuple[float, float]] = partial(throughput.turn, "https", page=page(name))
        turns = alternate_afresh(
            partial(pair, name), report.size(3, 1), 3, redis_turn if name == "redis" else turn
        )
        rates = {contender: [rate for rate, _ in turns[contender]] for contender in turns}
        share = median(map(truediv, rates[BY_CALLS], rates[NATIVE]))
        rows.append([title, spread(rates[NATIVE]), spread(rates[BY_CALLS]), share])
        report.at_least(f"Keep-alive TLS throughput by calls, {title}, against native", share, 0.95)
    report.table(["Server", "Keep-alive requests a second, native", "By calls", "× native"], rows)


def signing(lab: Lab, kind: str) -> Callable[[int], float]:
    """Handshakes would leave the owner idle between calls, so the load is threads that only sign.

    The result has each thread sign so many times, and gives the owner's microseconds of CPU a signature.
    """
    key, under = Key(lab.customer, kind), spin_with(lab, calls.RULES)
    signers = [*under, compiled("eval/programs/signers.c", "-lcrypto"), key.path, str(CLIENTS)]

    def sign(each: int) -> float:
        before = cpu_times(lab.customer.pids())
        lab.cdn.run(*signers, each)
        return (sum(cpu_times(before).values()) - sum(before.values())) / 1e3 / (CLIENTS * each)

    sign(1)
    return sign


def owners_rate(report: Report) -> None:
    rows: list[list[str | float]] = []
    for kind, test, target in (("RSA-2048", "rsa2048", 0.7), ("P-256", "ecdsap256", 0.3)):
        with Lab() as lab:
            rate = 1e6 / signing(lab, kind)(report.size(300, 10))
            speed = lab.customer.run("openssl", "speed", "-mr", "-seconds", 1, test).stdout
        best = float(re.findall(r"(?m)^\+F\d+:\d+:\d+:([\d.]+)", speed)[0])
        rows.append([kind, rate, best])
        report.at_least(
            f"Signatures for each second of the owner's CPU, {kind}, against `openssl speed`",
            rate / best,
            target,
        )
    report.table(["Key", "Signatures for each second of the owner's CPU", "`openssl speed`"], rows)
