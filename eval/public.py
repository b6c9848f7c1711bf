"""CPU-bound work on public data, in a process that holds a secret."""

import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

from eval.report import Report
from eval.samples import spread
from eval.tools import spin_with
from lab import Lab, LabError
from lab.hosts import Word

RULES = "secrets:\n  token: { owner: cdn, env: [API_TOKEN] }\n"
TOKEN = {"API_TOKEN": secrets.token_hex(16)}
QUERIES = """
    create table numbers as with recursive up(n) as (select 1 union all select n + 1 from up limit 800000)
        select n, printf('%x', n * 2654435761 % 4294967296) as name from up;
    create index by_name on numbers(name);
    select count(*), sum(a.n) from numbers a join numbers b on a.name = b.name;
"""
PROGRAMS = {
    "xz": ["xz", "--threads=1", "--stdout", "/run/cdn/input"],
    "sqlite3": ["sqlite3", ":memory:", QUERIES],
}


def cpu_seconds(lab: Lab, command: list[Word]) -> float:
    script = 'TIMEFORMAT="%U %S"; time "$@" >/dev/null'
    core = min(os.sched_getaffinity(0))
    times = lab.cdn.run(
        "taskset", "-c", core, "bash", "-c", script, "bash", *command, env={**TOKEN, "LC_ALL": "C"}
    ).stderr
    return sum(map(float, times.split()[-2:]))


def side_by_side(lab: Lab, commands: list[list[Word]]) -> list[float]:
    """They take turns on one core every few milliseconds, so the machine drifts for both alike."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(partial(cpu_seconds, lab), commands))


def measure(report: Report) -> None:
    rows: list[list[str | float]] = []
    with Lab() as lab:
        spin = spin_with(lab, RULES)
        if "refused" not in lab.cdn.run(*spin, "printenv", *TOKEN, env=TOKEN, check=False).stderr:
            raise LabError("the secret should be labelled, but printenv could print it")
        lab.cdn.run("cp", "/usr/lib/x86_64-linux-gnu/libcrypto.so.3", "/run/cdn/input")
        for name, command in PROGRAMS.items():
            pairs = [side_by_side(lab, [[*command], [*spin, *command]]) for _ in range(report.size(11, 1))]
            ratios = [spun / native for native, spun in pairs]
            ratio = median(ratios)
            rows.append([name, *map(spread, zip(*pairs, strict=True)), spread(ratios)])
            report.at_most(f"{name} on public data, against native", ratio, 1.03)
    report.table(["Program", "Native, s of CPU", "Spin, s of CPU", "× native"], rows)
