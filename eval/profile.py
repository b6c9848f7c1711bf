"""Where the server side's CPU goes, by `perf`, in the work whose targets are hardest."""

import re
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from eval import throughput, waiting
from eval.report import RESULTS, Report
from eval.servers import Server, keyless, native
from eval.tools import cpu_times
from lab import Host, Lab, LabError
from lab.nginx import CALLS, POLICY

PROGRAM, KERNEL, RUNTIME, TRANSLATED = "Program", "Its kernel", "Runtime", "Translated"
HOME, OWNER, EXECUTOR = "Home's Spry", "Owner's Spry", "Executor"
COLUMNS = [PROGRAM, KERNEL, RUNTIME, TRANSLATED, HOME, OWNER, EXECUTOR]
SAMPLES_A_SECOND = 5000
# Does the work, and gives the server side's microseconds of CPU a request.
Work = Callable[[Server], float]
# Microseconds of CPU, by column.
Parts = dict[str, float]


def measure(report: Report) -> None:
    handshake = partial(handshakes, report.size(2000, 200))
    rows: list[list[str | float]] = []

    def add(title: str, parts: Parts) -> None:
        rows.append([title, *(round(parts[it], 1) if parts[it] else "" for it in COLUMNS)])

    for kind in ("P-256", "RSA-2048"):
        add(f"{kind} handshake, native", serving(partial(native, kind=kind), handshake))
        add("by calls", serving(partial(keyless, kind=kind, policy=CALLS), handshake))
        add("by process visits", serving(partial(keyless, kind=kind, policy=POLICY), handshake))
    add("A forked worker's first P-256 handshake, by a process visit", first_visits(report.size(20, 2)))
    for name in ("nginx", "haproxy", "apache"):
        for title, by_calls in {
            f"Keep-alive, {waiting.NAMES[name]}, native": False,
            "by calls": True,
        }.items():
            add(
                title,
                serving(partial(waiting.start, name=name, by_calls=by_calls), partial(kept_alive, name)),
            )
    with Lab() as lab:
        sign = waiting.signing(lab, "P-256")
        add(
            "A P-256 signature under load, at the owner",
            share_out([lab.customer], partial(sign, report.size(300, 10))),
        )
    report.table(["µs of CPU a request", *COLUMNS], rows)


def handshakes(count: int, server: Server) -> float:
    before = cpu_times(server.pids())
    server.latencies(count)
    return server.cpu_since(before) * 1e3 / count


def kept_alive(name: str, server: Server) -> float:
    return throughput.turn("https", server, waiting.page(name))[1]


def serving(start: Callable[[ExitStack], Server], work: Work) -> Parts:
    with ExitStack() as labs:
        server = start(labs)
        return share_out([server.lab.cdn, server.lab.customer], partial(work, server))


def share_out(hosts: list[Host], work: Callable[[], float]) -> Parts:
    """Shares out the CPU time of an undisturbed run by the samples of another."""
    work()
    total, samples = work(), Counter(column for _, column in sample(hosts, work))
    return {column: total * samples[column] / samples.total() for column in COLUMNS}


def first_visits(count: int) -> Parts:
    """Reloads an nginx of one worker, and counts only the samples of each new worker's first request."""
    spans: list[tuple[float, float]] = []
    with ExitStack() as labs:
        server = keyless(labs, "P-256", {"master_process": "on", "worker_processes": "1"})
        master, cdn = server.site.process, server.lab.cdn

        def reload() -> tuple[float, float]:
            old = set(cdn.pids())
            master.child.send_signal(signal.SIGHUP)
            master.wait_until(
                lambda: len((now := set(cdn.pids())) - old) == len(old - now) == 1, "a new worker"
            )
            time.sleep(0.2)  # For the old worker's twin to go.
            start = time.monotonic()
            server.latencies(1)
            return start, time.monotonic()

        taken = sample([cdn, server.lab.customer], lambda: spans.extend(reload() for _ in range(count)))
    samples = Counter(column for when, column in taken if any(start <= when <= end for start, end in spans))
    return {column: samples[column] * 1e6 / SAMPLES_A_SECOND / count for column in COLUMNS}


def sample(hosts: list[Host], work: Callable[[], object]) -> list[tuple[float, str]]:
    """The time and column of each sample of these hosts' processes. The last host is the owner."""
    data, owner = RESULTS / "perf.data", hosts[-1]
    daemons = {pid: OWNER if host is owner else HOME for host in hosts for pid in host.pids()}
    daemons |= dict.fromkeys(owner.executors(), EXECUTOR)
    options = ["-q", "-e", "cpu-clock", "-F", str(SAMPLES_A_SECOND), "-k", "monotonic", "-o", str(data)]
    with subprocess.Popen(
        ["perf", "record", "-p", ",".join(map(str, daemons)), *options, "cat"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as perf:
        assert perf.stdin and perf.stdout
        # The echo shows that perf has started.
        perf.stdin.write(b"\n")
        perf.stdin.flush()
        if not perf.stdout.readline():
            raise LabError(
                "perf did not start; check that this kernel has perf events, and run this part again"
            )
        work()
    script = ["perf", "script", "-i", str(data), "--show-task-events", "-F", "comm,pid,time,ip,dso"]
    lines = subprocess.run(script, stdout=subprocess.PIPE, text=True, timeout=120, check=True).stdout
    for child, parent in re.findall(r"PERF_RECORD_FORK\((\d+):\d+\):\((\d+):", lines):
        if int(parent) in daemons:
            daemons.setdefault(int(child), daemons[int(parent)])
    return [
        (float(when), daemons[int(pid)] if name.startswith(("spry", "tokio")) else part(code))
        for name, pid, when, code in re.findall(r"(?m)^ *(.*?) +(\d+) +([\d.]+): +[0-9a-f]+ \((.*)\)$", lines)
        if int(pid) in daemons
    ]


def part(code: str) -> str:
    """Of the server or its twin, by the file that perf names."""
    if "kernel" in code:
        return KERNEL
    return RUNTIME if code.endswith("/spin") else TRANSLATED if code.endswith(".map") else PROGRAM
