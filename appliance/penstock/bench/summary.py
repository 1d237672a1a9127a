"""From samples to results: each target's IOPS, and penstockd's ratio to each peer.

A ratio is taken within a round and only then summarised, so drift between rounds cancels out.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from penstock.bench.cases import PENSTOCKD, RatioCase
from penstock.bench.rounds import Sample

LEGEND = """\
Figures are median (min-max). Ratio is penstockd's IOPS over this target's in the same round.
Least is the worst share that one device got, where 100% is an even share.
Interval holds the true median of the ratio with 95% confidence, if rounds are independent.
First is the lowest share of a run's writes that took a new cluster."""


@dataclass(frozen=True)
class Spread:
    """One figure over all rounds."""

    median: float
    min: float
    max: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.median(values), min(values), max(values))


@dataclass(frozen=True)
class Result:
    """One target in one case. Only a peer has a ratio, and perhaps a goal for it."""

    case: str
    target: str
    iops: Spread
    # The lowest of all rounds.
    least_share: float | None
    first_share: float | None
    ratio: Spread | None
    ratio_interval: tuple[float, float] | None
    goal: float | None
    goal_met: bool | None


def summarise(cases: Sequence[RatioCase], samples: Sequence[Sample]) -> list[Result]:
    """One result for each case and each target that ran it."""
    results = []
    for case in cases:
        by_target: dict[str, list[Sample]] = {}
        for sample in samples:
            if sample.case == case.name:
                by_target.setdefault(sample.target, []).append(sample)
        ours = {sample.round: sample.iops for sample in by_target[PENSTOCKD]}
        for target, runs in by_target.items():
            iops = Spread.of([run.iops for run in runs])
            ratios = [] if target == PENSTOCKD else [ours[run.round] / run.iops for run in runs]
            ratio = Spread.of(ratios) if ratios else None
            goal = case.goals.get(target)
            results.append(
                Result(
                    case.name,
                    target,
                    iops,
                    least_share=_lowest([run.least_share for run in runs]),
                    first_share=_lowest([run.first_share for run in runs]),
                    ratio=ratio,
                    ratio_interval=median_interval(ratios),
                    goal=goal,
                    goal_met=None if ratio is None or goal is None else ratio.median >= goal,
                )
            )
    return results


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


def table(results: Sequence[Result]) -> str:
    """Results of one kind of case. First writes are counted in thousands, and reads in millions."""
    first_writes = results[0].first_share is not None
    unit, titles = (1e3, ["k IOPS", "First"]) if first_writes else (1e6, ["M IOPS", "Least"])
    rows = [_cells(result, unit) for result in results]
    return markdown([["Case", "Target", *titles, "Ratio", "Interval", "Goal"], *rows])


def markdown(cells: Sequence[Sequence[str]]) -> str:
    """Titles and rows as a Markdown table that also reads well in a terminal."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    rows = [cells[0], ["-" * width for width in widths], *cells[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def verdict(goal: float | None, met: bool | None) -> str:
    """The cell for a goal."""
    return "" if goal is None else f"{goal:g}: {'met' if met else 'MISSED'}"


def _lowest(shares: Sequence[float | None]) -> float | None:
    return min((share for share in shares if share is not None), default=None)


def _cells(result: Result, unit: float) -> list[str]:
    return [
        result.case,
        result.target,
        figure(result.iops, unit),
        f"{result.first_share or result.least_share:.0%}",
        figure(result.ratio, 1) if result.ratio else "",
        "{:.3f}-{:.3f}".format(*result.ratio_interval) if result.ratio_interval else "",
        verdict(result.goal, result.goal_met),
    ]


def figure(spread: Spread, unit: float) -> str:
    """The cell for a median and its range."""
    return f"{spread.median / unit:.2f} ({spread.min / unit:.2f}-{spread.max / unit:.2f})"
