"""CPU-bound work on public data, in a process that holds a secret."""

import secrets
import time
from functools import partial
from operator import truediv
from statistics import median

from eval.report import Report
from eval.samples import alternate, spread
from eval.servers import NATIVE, SPIN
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
    "xz": ["xz", "--threads=1", "--keep", "--force", "/run/cdn/input"],
    "sqlite3": ["sqlite3", ":memory:", QUERIES],
}


def turn(lab: Lab, command: list[str], under: list[Word]) -> float:
    start = time.perf_counter()
    lab.cdn.run(*under, *command, env=TOKEN)
    return time.perf_counter() - start


def measure(report: Report) -> None:
    rows: list[list[str | float]] = []
    with Lab() as lab:
        spin = spin_with(lab, RULES)
        if "refused" not in lab.cdn.run(*spin, "printenv", *TOKEN, env=TOKEN, check=False).stderr:
            raise LabError("the secret should be labelled, but printenv could print it")
        lab.cdn.run("cp", "/usr/lib/x86_64-linux-gnu/libcrypto.so.3", "/run/cdn/input")
        for name, command in PROGRAMS.items():
            times = alternate({NATIVE: [], SPIN: spin}, report.size(5, 1), partial(turn, lab, command))
            ratio = median(map(truediv, times[SPIN], times[NATIVE]))  # In pairs, as the machine drifts.
            rows.append([name, spread(times[NATIVE]), spread(times[SPIN]), ratio])
            report.at_most(f"{name} on public data, against native", ratio, 1.03)
    report.table(["Program", "Native, s", "Spin, s", "× native"], rows)
