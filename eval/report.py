"""Results as Markdown: a report for each part, the table of targets, and the page that shows them."""

import json
import os
import platform
import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from eval.samples import number
from lab import LabError
from lab.deployment import REPOSITORY

RESULTS = REPOSITORY / "build/eval"
PAGE = REPOSITORY / "docs/performance.md"


@dataclass
class Report:
    name: str
    quick: bool = False
    text: str = ""
    targets: list[list[str]] = field(default_factory=list)
    load: float = field(default_factory=lambda: os.getloadavg()[0])  # Just before it was measured.

    @property
    def file(self) -> Path:
        return RESULTS / f"{self.name}.json"

    def save(self) -> None:
        self.file.write_text(json.dumps(asdict(self)))

    @staticmethod
    def saved(name: str) -> "Report":
        """A part's latest report, which must be a full one."""
        file = Report(name).file
        if not file.exists() or (report := Report(**json.loads(file.read_text()))).quick:
            raise LabError(f"there are no full results of {name}; run it without --quick")
        return report

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def add(self, paragraph: str) -> None:
        print(paragraph, end="\n\n", flush=True)
        self.text += f"{paragraph}\n\n"

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
        lines = [[cell if isinstance(cell, str) else number(cell) for cell in row] for row in rows]
        self.add("\n".join(f"| {' | '.join(line)} |" for line in [headings, ["---"] * len(headings), *lines]))

    def plot(self, name: str, description: str) -> Path:
        """Shows a plot, and says where to draw it."""
        self.add(f"![{description}](plots/{name}.svg)")
        return RESULTS / f"plots/{name}.svg"

    def at_most(self, measure: str, value: float, limit: float, unit: str = "×") -> None:
        self._target(measure, value, f"at most {limit:g}", unit, value <= limit)

    def at_least(self, measure: str, value: float, limit: float, unit: str = "×") -> None:
        self._target(measure, value, f"at least {limit:g}", unit, value >= limit)

    def _target(self, measure: str, value: float, goal: str, unit: str, met: bool) -> None:
        self.targets.append(
            [measure, f"{number(value)} {unit}", f"{goal} {unit}", "met" if met else "**missed**"]
        )


def summary(reports: Sequence[Report]) -> Report:
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    system = platform.freedesktop_os_release()["PRETTY_NAME"]
    targets = Report("targets")
    machine = f"{os.cpu_count()} cores of an {cpu}, with Linux {platform.release()} and {system}"
    load = f" The load average was {reports[0].load:.1f} at the start." if reports else ""
    targets.add(f"Measured on {machine}.{load}")
    targets.table(["Measure", "Result", "Target", ""], [row for report in reports for row in report.targets])
    return targets


def publish(reports: Sequence[Report]) -> None:
    """Replaces what the page has between each `<!-- eval NAME -->` and the next `<!-- end -->`."""
    page = PAGE.read_text()
    for report in [summary(reports), *reports]:
        before, start, rest = page.partition(f"<!-- eval {report.name} -->\n")
        _, end, after = rest.partition("<!-- end -->")
        if end:
            page = before + start + report.text + end + after
    PAGE.write_text(page)
    for plot in re.findall(r"\((plots/.*)\)", page):
        shutil.copy(RESULTS / plot, PAGE.parent / plot)
