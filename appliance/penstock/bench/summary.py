"""From samples to results: each target's IOPS, and penstockd's ratio to each peer.

A ratio is taken within a round and only then summarised, so drift between rounds cancels out.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from penstock.bench.cases import PENSTOCKD, Case
from penstock.bench.rounds import Sample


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
    ratio: Spread | None
    goal: float | None
    goal_met: bool | None


def summarise(cases: Sequence[Case], samples: Sequence[Sample]) -> list[Result]:
    """One result for each case and each target that ran it."""
    results = []
    for case in cases:
        iops: dict[str, dict[int, float]] = {}
        for sample in samples:
            if sample.case == case.name:
                iops.setdefault(sample.target, {})[sample.round] = sample.iops
        for target, rounds in iops.items():
            ratio = None
            if target != PENSTOCKD:
                ratio = Spread.of([iops[PENSTOCKD][n] / theirs for n, theirs in rounds.items()])
            goal = case.goals.get(target)
            met = None if ratio is None or goal is None else ratio.median >= goal
            spread = Spread.of(list(rounds.values()))
            results.append(Result(case.name, target, spread, ratio, goal, met))
    return results


def table(results: Sequence[Result]) -> str:
    """The results as a Markdown table that also reads well in a terminal."""
    titles = ["Case", "Target", "M IOPS (min-max)", "penstockd / target (min-max)", "Goal"]
    rows = [titles, *map(_cells, results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _cells(result: Result) -> list[str]:
    ratio = _figure(result.ratio, 1) if result.ratio else ""
    verdict = "met" if result.goal_met else "MISSED"
    goal = "" if result.goal is None else f"{result.goal:g}: {verdict}"
    return [result.case, result.target, _figure(result.iops, 1e6), ratio, goal]


def _figure(spread: Spread, unit: float) -> str:
    return f"{spread.median / unit:.2f} ({spread.min / unit:.2f}-{spread.max / unit:.2f})"
