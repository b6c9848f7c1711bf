"""Taking samples in turns, and summing them up."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from statistics import median, quantiles
from typing import TypeVar

Contender = TypeVar("Contender")
Sample = TypeVar("Sample")
KIB, MIB = 1 << 10, 1 << 20


def alternate(
    contenders: Mapping[str, Contender], rounds: int, turn: Callable[[Contender], Sample]
) -> dict[str, list[Sample]]:
    """The contenders take turns, in an order that rotates, so that a noisy moment falls on all alike."""
    names = list(contenders)
    samples: dict[str, list[Sample]] = {name: [] for name in names}
    for first in range(rounds):
        for offset in range(len(names)):
            name = names[(first + offset) % len(names)]
            samples[name].append(turn(contenders[name]))
    return samples


def alternate_afresh(
    start: Callable[[ExitStack], Mapping[str, Contender]],
    starts: int,
    rounds: int,
    turn: Callable[[Contender], Sample],
) -> dict[str, list[Sample]]:
    """The same over several starts, since servers that are started alike differ by up to a tenth for life."""
    samples: dict[str, list[Sample]] = {}
    for _ in range(starts):
        with ExitStack() as stack:
            for name, taken in alternate(start(stack), rounds, turn).items():
                samples.setdefault(name, []).extend(taken)
    return samples


def percentile(samples: Sequence[float], rank: int) -> float:
    return quantiles(samples, n=100, method="inclusive")[rank - 1] if len(samples) > 1 else samples[0]


def number(value: float) -> str:
    """A count in full, or else at least three significant digits."""
    if isinstance(value, int) or not value:
        return f"{value:,.0f}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def spread(samples: Sequence[float]) -> str:
    """The median, then the quartiles."""
    low, high = (number(float(percentile(samples, rank))) for rank in (25, 75))
    return f"{number(float(median(samples)))} ({low}–{high})"
