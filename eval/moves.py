"""The size and time of nginx's warm moves, beside CRIU's dump and restore, and as the process grows."""

import time
from contextlib import ExitStack
from statistics import median

from eval.cases import CASES, NATIVE, ONE_DOMAIN, TWO_DOMAINS, serve
from eval.report import Report
from eval.samples import KIB, MIB, spread
from eval.servers import Server, latencies
from eval.tools import compiled
from lab import Trace, wait_until
from lab.deployment import SPRY
from lab.hosts import memory

CASE = CASES["tls-key"]
AS_IT_IS = "as it is"


def measure(report: Report) -> None:
    with ExitStack() as labs:
        sizes = warm_sizes(serve(labs, CASE, TWO_DOMAINS, trace=True))
        plain = serve(labs, CASE, NATIVE)
        size = memory(plain.site.process.pid)
        checkpoints = dumps_and_restores(plain, report.size(7, 2))

        growth = {"with 10 times the memory": (9 * size, 1.5), "with 1 GiB": (1024 * MIB, 3)}
        growth = dict(list(growth.items())[: report.size(2, 1)])
        preload = f"LD_PRELOAD={compiled('eval/programs/ballast.c', '-shared', '-fPIC')}"
        servers = {ONE_DOMAIN: serve(labs, CASE, ONE_DOMAIN), AS_IT_IS: serve(labs, CASE, TWO_DOMAINS)}
        for name, (extra, _) in growth.items():
            servers[name] = serve(labs, CASE, TWO_DOMAINS, before=["env", preload, f"BALLAST={extra}"])
        times = latencies(servers, report.size(10, 3), 40)

    # A request makes two moves, and does the same work otherwise.
    staying = median(times.pop(ONE_DOMAIN))
    costs = {name: [(time - staying) / 2 for time in times[name]] for name in times}
    rows = [[f"A warm move {way}", f"{spread(sizes[way])} KiB"] for way in sizes]
    rows += [[f"A warm move of nginx {name}", f"{spread(costs[name])} ms"] for name in costs]
    rows += [[f"CRIU's dump and restore of native nginx, {size / MIB:.0f} MiB", f"{spread(checkpoints)} ms"]]
    report.table(["Measure", "Result"], rows)

    warm = median(costs[AS_IT_IS])
    report.at_most("The largest warm move", max(max(some) for some in sizes.values()), 32, "KiB")
    report.at_least("CRIU's dump and restore, against a warm move", median(checkpoints) / warm, 20)
    for name, (_, limit) in growth.items():
        report.at_most(f"A warm move {name}, against one without", median(costs[name]) / warm, limit)


def warm_sizes(server: Server) -> dict[str, list[float]]:
    server.latencies(20)
    with Trace(server.lab.directory / "trace.jsonl").recording() as moves:
        server.latencies(100)
    return {
        way: [move.bytes / KIB for move in moves if move.source == source]
        for way, source in (("out", "cdn"), ("home", "customer"))
    }


def dumps_and_restores(server: Server, count: int) -> list[float]:
    """CRIU alone, with its images in memory, and nothing shipped."""
    host, times = server.lab.cdn, []
    criu, options = SPRY.with_name("criu"), ["--images-dir", str(host.private), "--log-file", "criu.log"]
    host.run(criu, "check")  # It keeps what it learns of the kernel.
    pid = (server.site.directory / "nginx.pid").read_text().strip()
    for _ in range(count):
        start = time.perf_counter()
        host.run(criu, "dump", "--tree", pid, *options)
        dumping = time.perf_counter() - start
        server.site.process.wait()
        wait_until(lambda: not host.file(f"/proc/{pid}").exists(), "the pid to be free")
        start = time.perf_counter()
        host.run(criu, "restore", "--restore-detached", *options)
        times.append((dumping + time.perf_counter() - start) * 1e3)
        server.latencies(1)
    return times
