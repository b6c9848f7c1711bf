"""Work on labelled data, beside Valgrind's Memcheck, which also keeps a shadow for each byte."""

from functools import partial
from pathlib import Path
from statistics import median

from eval import plots
from eval.report import Report
from eval.samples import MIB, alternate, spread
from eval.servers import NATIVE, SPIN
from eval.tools import compiled, spin_with
from lab import Key, Lab, LabError
from lab.hosts import Word

MEMCHECK = "Memcheck"
RULES = """
secrets:
  key:  { owner: cdn, release: openssl/sign }
  data: { owner: cdn }
  text: { owner: cdn, addresses: public, branches: public }  # A compressor hashes and compares its input.
resources:
  - { path: /run/cdn/tls.key, owner: cdn, secret: key, format: private-key }
  - { path: /run/cdn/data, owner: cdn, secret: data }
  - { path: /run/cdn/text, owner: cdn, secret: text }
"""
WORK = {
    "RSA-2048 signing": ["sign", "/run/cdn/tls.key"],
    "SHA-256": ["hash", "/run/cdn/data"],
    "AES-256-GCM": ["encrypt", "/run/cdn/data"],
    "gzip": ["compress", "/run/cdn/text"],
}
SECONDS = "0.25"


def work() -> Path:
    return compiled("eval/programs/work.c", "-lcrypto", "-lz")


def text(size: int) -> bytes:
    """Source code that every Debian has."""
    return b"".join(path.read_bytes() for path in sorted(Path("/usr/include/linux").glob("*.h")))[:size]


def turn(lab: Lab, arguments: list[str], contender: tuple[list[Word], bool]) -> tuple[float, float]:
    """The milliseconds that the work takes the first time, and from then on."""
    under, should_be_labelled = contender
    first, later, state = lab.cdn.run(*under, work(), *arguments, SECONDS).stdout.split()
    if (state == "labelled") != should_be_labelled:
        raise LabError(f"after {arguments[0]}, the data should not be {state}")
    return float(first) * 1e3, float(later) * 1e3


def measure(report: Report) -> None:
    rows: list[list[str | float]] = []
    groups = {}
    with Lab() as lab:
        Key(lab.cdn, "RSA-2048")
        for name in ("data", "text"):
            lab.cdn.file(lab.cdn.private / name).write_bytes(text(MIB // 4))
        contenders: dict[str, tuple[list[Word], bool]] = {
            NATIVE: ([], False),
            SPIN: (spin_with(lab, RULES), True),
            MEMCHECK: (["valgrind", "--quiet", "--leak-check=no"], False),
        }
        for name, arguments in WORK.items():
            turns = alternate(contenders, report.size(3, 1), partial(turn, lab, arguments))
            times = {who: [later for _, later in turns[who]] for who in turns}
            ratios = groups[name] = {
                who: [time / median(times[NATIVE]) for time in times[who]] for who in (SPIN, MEMCHECK)
            }
            first = median(first for first, _ in turns[SPIN])
            rows.append(
                [name, spread(times[NATIVE]), spread(times[SPIN]), first, *map(median, ratios.values())]
            )
            report.at_most(f"{name} on labelled data, against native", median(ratios[SPIN]), 5)
    report.table(
        ["Work", "Native, ms", "Spin, ms", "Spin's first, ms", "Spin, × native", "Memcheck, × native"], rows
    )
    plots.bars(report.plot("labelled", "The cost of work on labelled data"), groups, "× native", log=True)
