"""Summarises samples, and prints the summaries."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Spread:
    """One figure over all rounds."""

    median: float
    min: float
    max: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.median(values), min(values), max(values))

    def text(self) -> str:
        return f"{self.median:.2f} ({self.min:.2f}-{self.max:.2f})"


def median_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """The sign test's 95% confidence interval of the median. It takes at least six values."""
    ordered, count = sorted(values), len(values)
    interval, outcomes = None, 0
    for outside in range(count // 2):
        outcomes += math.comb(count, outside)
        if 2 * outcomes / 2**count > 0.05:
            break
        interval = ordered[outside], ordered[-1 - outside]
    return interval


def markdown(cells: Sequence[Sequence[str]]) -> str:
    """Titles and rows as a Markdown table that also reads well in a terminal."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    rows = [cells[0], ["-" * width for width in widths], *cells[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def verdict(goal: float | None, met: bool | None) -> str:
    """A table's cell that gives a goal, and says whether it was met."""
    return "" if goal is None else f"{goal:g}: {'met' if met else 'MISSED'}"
