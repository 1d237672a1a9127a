"""From samples to results: each target's IOPS, and penstockd's ratio to each peer.

A ratio is taken within a round and only then summarised, so drift between rounds cancels out.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from penstock.bench.cases import PENSTOCKD, Case
from penstock.bench.rounds import Sample

LEGEND = """\
Figures are median (min-max). Ratio is penstockd's IOPS over this target's in the same round.
Least is the worst share that one device got, where 100% is an even share."""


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
    least_share: float
    ratio: Spread | None
    goal: float | None
    goal_met: bool | None


def summarise(cases: Sequence[Case], samples: Sequence[Sample]) -> list[Result]:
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
            least_share = min(run.least_share for run in runs)
            ratio = None
            if target != PENSTOCKD:
                ratio = Spread.of([ours[run.round] / run.iops for run in runs])
            goal = case.goals.get(target)
            met = None if ratio is None or goal is None else ratio.median >= goal
            results.append(Result(case.name, target, iops, least_share, ratio, goal, met))
    return results


def table(results: Sequence[Result]) -> str:
    """The results as a Markdown table that also reads well in a terminal."""
    titles = ["Case", "Target", "M IOPS", "Least", "Ratio", "Goal"]
    rows = [titles, *map(_cells, results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _cells(result: Result) -> list[str]:
    ratio = _figure(result.ratio, 1) if result.ratio else ""
    verdict = "met" if result.goal_met else "MISSED"
    goal = "" if result.goal is None else f"{result.goal:g}: {verdict}"
    least = f"{result.least_share:.0%}"
    return [result.case, result.target, _figure(result.iops, 1e6), least, ratio, goal]


def _figure(spread: Spread, unit: float) -> str:
    return f"{spread.median / unit:.2f} ({spread.min / unit:.2f}-{spread.max / unit:.2f})"
