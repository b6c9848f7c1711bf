"""The three kinds of plot, as SVG files."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from eval.samples import percentile

Series = Mapping[str, Sequence[float]]
Points = Sequence[tuple[float, float]]
COLOURS = {"native": "C0", "Spin": "C1", "PKCS#11": "C2", "Memcheck": "C7"}

matplotlib.rcParams.update(
    {
        "svg.fonttype": "none",
        "svg.hashsalt": "spin",
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
    }
)


@contextmanager
def _panels(path: Path, count: int, columns: int, height: float) -> Iterator[Sequence[Any]]:
    rows = -(-count // columns)
    figure = Figure(figsize=(8, height * rows + 0.4), layout="constrained")
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    yield panels
    handles, names = panels[0].get_legend_handles_labels()
    if names:
        figure.legend(handles, names, loc="outside upper center", ncols=len(names))
    figure.savefig(path, metadata={"Date": None})


def distributions(path: Path, panels: Mapping[str, Series], unit: str) -> None:
    """Cumulative distributions, without their last hundredth."""
    with _panels(path, len(panels), len(panels), 2.4) as drawn:
        for axes, (title, series) in zip(drawn, panels.items(), strict=True):
            for name, samples in series.items():
                axes.plot([percentile(samples, rank) for rank in range(1, 100)], range(1, 100), label=name)
            axes.set(title=title, xlabel=unit, ylabel="percentile", xlim=(0, None))


def bars(path: Path, groups: Mapping[str, Series], unit: str, log: bool = False) -> None:
    """Medians, with whiskers at the quartiles."""
    with _panels(path, 1, 1, 2.8) as (axes,):
        names = list(next(iter(groups.values())))
        width = 0.8 / len(names)
        for index, name in enumerate(names):
            samples = [series[name] for series in groups.values()]
            places = [group - 0.4 + width * (index + 0.5) for group in range(len(groups))]
            axes.bar(
                places,
                [median(some) for some in samples],
                width,
                label=name,
                log=log,
                color=COLOURS.get(name),
            )
            quartiles = ([percentile(some, rank) for some in samples] for rank in (25, 75))
            axes.vlines(places, *quartiles, color="black", linewidth=1)
        axes.set_xticks(range(len(groups)), list(groups))
        axes.set_ylabel(unit)


def timelines(path: Path, panels: Mapping[str, Points], across: str, up: str) -> None:
    """Values that hold until the next point."""
    with _panels(path, len(panels), min(len(panels), 3), 2) as drawn:
        for axes, (title, points) in zip(drawn, panels.items(), strict=True):
            axes.step(*zip(*points, strict=True), where="post")
            axes.set(title=title, xlabel=across, ylabel=up, ylim=(0, None))
