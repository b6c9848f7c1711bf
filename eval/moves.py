"""The size and time of nginx's warm moves, beside CRIU's dump and restore, and as the process grows."""

import time
from contextlib import ExitStack
from statistics import median

from eval.cases import CASES, NATIVE, ONE_DOMAIN, TWO_DOMAINS, serve
from eval.report import Report
from eval.samples import KIB, MIB, spread
from eval.servers import Server, latencies
from eval.tools import with_ballast
from lab import Lab, Trace, wait_until
from lab.deployment import SPRY
from lab.hosts import memory

CASE = CASES["tls-key"]
AS_IT_IS = "as it is"


def measure(report: Report) -> None:
    with ExitStack() as labs:
        sizes = warm_sizes(serve(labs, CASE, TWO_DOMAINS, trace=True))
        size = memory(serve(labs, CASE, NATIVE).site.process.pid)

        growth = {"with 10 times the memory": (9 * size, 1.5), "with 1 GiB": (1024 * MIB - size, 3)}
        growth = dict(list(growth.items())[: report.size(2, 1)])
        servers = {ONE_DOMAIN: serve(labs, CASE, ONE_DOMAIN), AS_IT_IS: serve(labs, CASE, TWO_DOMAINS)}
        for name, (extra, _) in growth.items():
            servers[name] = serve(labs, CASE, TWO_DOMAINS, before=with_ballast(extra))
        times = latencies(servers, report.size(10, 3), 40)

    checkpoints = dumps_and_restores(report.size(7, 2))

    # A request makes two moves, and does the same work otherwise.
    staying = median(times.pop(ONE_DOMAIN))
    costs = {name: [(time - staying) / 2 for time in times[name]] for name in times}
    rows = [[f"A warm move {way}", f"{spread(sizes[way])} KiB"] for way in sizes]
    rows += [[f"A warm move of nginx {name}", f"{spread(costs[name])} ms"] for name in costs]
    rows += [["CRIU's dump and restore of a bare nginx", f"{spread(checkpoints)} ms"]]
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


def dumps_and_restores(count: int) -> list[float]:
    """CRIU at its best: with its images in memory, nothing shipped, and an nginx that has no socket."""
    with Lab() as lab:
        host, times = lab.cdn, []
        configuration, pid_file = host.private / "nginx.conf", host.file(host.private / "pid")
        host.file(configuration).write_text(f"master_process off; pid {host.private}/pid; events {{}}")
        # CRIU cannot dump a file that was opened outside the host.
        host.run("sh", "-c", f"nginx -c {configuration} -e stderr </dev/null >/dev/null 2>&1")
        wait_until(lambda: pid_file.exists() and pid_file.read_text(), "nginx to start")
        pid = pid_file.read_text().strip()

        def criu(*arguments: str) -> float:
            start = time.perf_counter()
            host.run(SPRY.with_name("criu"), *arguments, "--images-dir", host.private)
            return (time.perf_counter() - start) * 1e3

        for _ in range(1 + count):
            dumping = criu("dump", "--tree", pid)
            wait_until(lambda: not host.file(f"/proc/{pid}").exists(), "the pid to be free")
            times.append(dumping + criu("restore", "--restore-detached"))
    return times[1:]  # The first time, it also examines the kernel.
