"""Where the server side's CPU goes, by `perf`, in the work whose targets are hardest."""

import re
import subprocess
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from eval import throughput, waiting
from eval.report import RESULTS, Report
from eval.servers import Server, keyless, native
from eval.tools import cpu_times
from lab import LabError
from lab.nginx import CALLS, POLICY

PROGRAM, KERNEL, RUNTIME, TRANSLATED = "Program", "Its kernel", "Runtime", "Translated"
HOME, OWNER, EXECUTOR = "Home's Spry", "Owner's Spry", "Executor"
COLUMNS = [PROGRAM, KERNEL, RUNTIME, TRANSLATED, HOME, OWNER, EXECUTOR]
# Does the work, and gives the server side's microseconds of CPU a request.
Work = Callable[[Server], float]


def measure(report: Report) -> None:
    handshake = partial(handshakes, report.size(2000, 200))
    rows: list[list[str | float]] = []

    def add(title: str, start: Callable[[ExitStack], Server], work: Work) -> None:
        with ExitStack() as labs:
            parts = profile(start(labs), work)
        rows.append([title, *(round(parts[it], 1) if parts[it] else "" for it in COLUMNS)])

    for kind in ("P-256", "RSA-2048"):
        add(f"{kind} handshake, native", partial(native, kind=kind), handshake)
        add("by calls", partial(keyless, kind=kind, policy=CALLS), handshake)
        add("by process visits", partial(keyless, kind=kind, policy=POLICY), handshake)
    for name in ("nginx", "apache"):
        for title, by_calls in {
            f"Keep-alive, {waiting.NAMES[name]}, native": False,
            "by calls": True,
        }.items():
            add(title, partial(waiting.start, name=name, by_calls=by_calls), partial(kept_alive, name))
    report.table(["µs of CPU a request", *COLUMNS], rows)


def handshakes(count: int, server: Server) -> float:
    before = cpu_times(server.pids())
    server.latencies(count)
    return server.cpu_since(before) * 1e3 / count


def kept_alive(name: str, server: Server) -> float:
    return throughput.turn("https", server, waiting.page(name))[1]


def profile(server: Server, work: Work) -> dict[str, float]:
    """Shares out the CPU time of an undisturbed run by the samples of another."""
    work(server)
    total, data, lab = work(server), RESULTS / "perf.data", server.lab
    daemons = dict.fromkeys(lab.cdn.pids(), HOME) | dict.fromkeys(lab.customer.pids(), OWNER)
    daemons |= dict.fromkeys(lab.customer.executors(), EXECUTOR)
    pids = ",".join(map(str, daemons))
    command = ["perf", "record", "-q", "-e", "cpu-clock", "-F", "5000", "-o", str(data), "-p", pids, "cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as perf:
        assert perf.stdin and perf.stdout
        # The echo shows that perf has started.
        perf.stdin.write(b"\n")
        perf.stdin.flush()
        perf.stdout.readline()
        work(server)
    script = ["perf", "script", "-i", str(data), "-F", "comm,pid,ip,dso"]
    lines = subprocess.run(script, capture_output=True, text=True, timeout=120).stdout
    samples = Counter(
        daemons[int(pid)] if name.startswith(("spry", "tokio")) else part(code)
        for name, pid, code in re.findall(r"(?m)^ *(.*?) +(\d+) +[0-9a-f]+ \((.*)\)$", lines)
    )
    if not samples:
        raise LabError("perf took no samples; check that this kernel has perf events")
    return {column: total * samples[column] / samples.total() for column in COLUMNS}


def part(code: str) -> str:
    """Of the server or its twin, by the file that perf names."""
    if "kernel" in code:
        return KERNEL
    return RUNTIME if code.endswith("/spin") else TRANSLATED if code.endswith(".map") else PROGRAM
