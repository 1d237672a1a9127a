"""Reports each target's IOPS, and penstockd's ratio to each peer, for several kinds of case.

A ratio is taken within a round and only then summarised, so drift between rounds cancels out.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from penstock.bench.case import Report
from penstock.bench.figures import Spread, markdown, median_interval, verdict
from penstock.bench.targets import PENSTOCKD

LEGEND = """\
Figures are median (min-max). Ratio is penstockd's IOPS over this target's in the same round.
Least is the worst share that one device got, where 100% is an even share.
Interval holds the true median of the ratio with 95% confidence, if rounds are independent.
First is the lowest share of a run's writes that took a new cluster."""


@dataclass(frozen=True)
class Sample:
    """One run of the generator against one target."""

    round: int
    case: str
    target: str
    iops: float
    # The I/Os of the least served device, as a share of the mean.
    least_share: float | None
    # Everything that `penstock-perf` reported.
    report: Mapping[str, Any]
    # In a first-write case, the share of the writes that took a new cluster.
    first_share: float | None = None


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


def report(goals: Mapping[str, Mapping[str, float | None]], samples: Sequence[Sample]) -> Report:
    """`goals` has, for each case and peer, the least ratio that penstockd must reach."""
    results = _summarise(goals, samples)
    return Report([_table(results), LEGEND], {"results": results, "samples": samples})


def _summarise(
    goals: Mapping[str, Mapping[str, float | None]], samples: Sequence[Sample]
) -> list[Result]:
    results = []
    for case, goal_by_peer in goals.items():
        by_target: dict[str, list[Sample]] = {}
        for sample in samples:
            if sample.case == case:
                by_target.setdefault(sample.target, []).append(sample)
        ours = {sample.round: sample.iops for sample in by_target[PENSTOCKD]}
        for target, runs in by_target.items():
            iops = Spread.of([run.iops for run in runs])
            ratios = [] if target == PENSTOCKD else [ours[run.round] / run.iops for run in runs]
            ratio = Spread.of(ratios) if ratios else None
            goal = goal_by_peer.get(target)
            results.append(
                Result(
                    case,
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


def _table(results: Sequence[Result]) -> str:
    """Results of one kind of case. First writes are counted in thousands, and reads in millions."""
    first_writes = results[0].first_share is not None
    unit, titles = (1e3, ["k IOPS", "First"]) if first_writes else (1e6, ["M IOPS", "Least"])
    rows = [_cells(result, unit) for result in results]
    return markdown([["Case", "Target", *titles, "Ratio", "Interval", "Goal"], *rows])


def _lowest(shares: Sequence[float | None]) -> float | None:
    return min((share for share in shares if share is not None), default=None)


def _cells(result: Result, unit: float) -> list[str]:
    return [
        result.case,
        result.target,
        result.iops.text(unit),
        f"{result.first_share or result.least_share:.0%}",
        result.ratio.text() if result.ratio else "",
        "{:.3f}-{:.3f}".format(*result.ratio_interval) if result.ratio_interval else "",
        verdict(result.goal, result.goal_met),
    ]
