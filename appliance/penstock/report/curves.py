"""Draws the charts that compare cases: a line for each stack, against what the plan varied."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from penstock import points
from penstock.points import Point
from penstock.report import plots
from penstock.report.plots import Axis, Chart, Series
from penstock.util import histograms
from penstock.util.histograms import Histogram

_PERCENTS = (50, 75, 90, 95, 99, 99.5, 99.9, 99.95, 99.99)
_PERCENT_TICKS = (50, 90, 99, 99.9, 99.99)


@dataclass(frozen=True)
class _Figure:
    name: str
    axis: Axis
    of: Callable[[Point], float | None]


_IOPS = _Figure("IOPS", Axis("IOPS"), lambda point: point.iops)
_MEAN = _Figure("Mean latency", plots.latency_axis("Mean"), lambda point: point.mean_us)
_P99 = _Figure("p99 latency", plots.latency_axis("p99"), lambda p: p.percentile_us(99))
_CPU = _Figure("Host CPU", Axis("Cores busy"), lambda point: point.host_cpu)
_PER_CORE = _Figure("IOPS a busy core", Axis("IOPS"), lambda point: point.iops_per_core)


def sections(every: Sequence[Point]) -> dict[str, list[Chart]]:
    """Make the charts, by heading. A heading without charts is left out."""
    disks = f"{every[0].noun}s" if every else "VMs"
    stacks = [each for p in every for each in (p.setup.stack, *p.setup.stack.split(" + "))]
    # Single stacks come before mixes, so that they get the most distinct colours.
    names = dict.fromkeys(sorted(stacks, key=lambda stack: " + " in stack))
    colours = dict(zip(names, itertools.cycle(plots.COLOURS), strict=False))
    found = {
        "Against cores": _curves(every, "cores", "cores", [_IOPS], colours),
        f"Against {disks}": _curves(every, "disks", disks, [_IOPS, _P99, _CPU, _PER_CORE], colours),
        "Against depth": _curves(every, "depth", "queue depth", [_IOPS, _MEAN, _P99], colours),
        "Latency against IOPS": _latency_against_iops(every, colours),
        "Latency percentiles": _percentiles(every, colours),
    }
    drawn = {name: [each for each in found[name] if not each.empty] for name in found}
    return {heading: charts for heading, charts in drawn.items() if charts}


def _groups(every: Sequence[Point], field: str) -> Iterator[tuple[str, list[Point]]]:
    """Yield each group of points that differ only in their stack and `field`, with its name."""
    varying = ["stack", field]
    by_cores = points.group_by(every, lambda point: point.setup.cores).values()
    if field == "cores" and all(len({p.setup.disks for p in each}) == 1 for each in by_cores):
        varying.append("disks")  # The number of disks follows from the cores.
    for group in points.group_by(every, lambda point: _without(point, varying)).values():
        if len({getattr(point.setup, field) for point in group}) > 1:
            ordered = sorted(group, key=lambda point: int(getattr(point.setup, field)))
            yield points.describe(group[0], varying), ordered


def _without(point: Point, fields: Sequence[str]) -> tuple[object, ...]:
    return tuple(value for field, value in point.setup._asdict().items() if field not in fields)


def _lines(
    group: Sequence[Point], across: Callable[[Point], Any], up: _Figure, colours: dict[str, str]
) -> Iterator[Series]:
    """Yield a line for each stack. IOPS also get an upright bar over the range of the repeats."""
    for stack, line in points.group_by(group, lambda point: point.setup.stack).items():
        values = [(across(point), y) for point in line if (y := up.of(point)) is not None]
        yield Series(points.short_stack(stack), values, colours[stack])
        for point in line:
            if up is _IOPS and (ends := point.iops_range):
                yield Series(None, [(across(point), end) for end in ends], colours[stack], "line")


def _curves(
    every: Sequence[Point], field: str, noun: str, figures: list[_Figure], colours: dict[str, str]
) -> Iterator[Chart]:
    place = attrgetter(f"setup.{field}")
    for (name, group), figure in itertools.product(_groups(every, field), figures):
        ticks = {x: str(x) for x in map(place, group)}
        across = Axis(noun[0].upper() + noun[1:], logarithmic=field == "depth", ticks=ticks)
        series = list(_lines(group, place, figure, colours))
        yield Chart(f"{figure.name} against {noun}", name, series, across, figure.axis)


def _latency_against_iops(every: Sequence[Point], colours: dict[str, str]) -> Iterator[Chart]:
    for name, group in _groups(every, "depth"):
        series = list(_lines(group, _IOPS.of, _MEAN, colours))
        yield Chart("A dot for each depth", name, series, _IOPS.axis, _MEAN.axis)


def _percentiles(every: Sequence[Point], colours: dict[str, str]) -> Iterator[Chart]:
    def nines(percent: float) -> float:
        return -math.log10(1 - percent / 100)

    across = Axis("Percentile", ticks={nines(each): f"p{each:g}" for each in _PERCENT_TICKS})
    for group in points.group_by(every, lambda point: _without(point, ["stack"])).values():
        series = []
        for stack, histogram in _histograms(group).items():
            known = [each for each in _PERCENTS if histograms.can_tell(histogram, each)]
            latencies = histograms.percentiles_us(histogram, known)
            values = [(nines(each), us or 0) for each, us in zip(known, latencies, strict=True)]
            series.append(Series(points.short_stack(stack), values, colours[stack]))
        name = points.describe(group[0], ["stack"])
        yield Chart("Latency", name, series, across, plots.latency_axis("Latency"))


def _histograms(group: Sequence[Point]) -> dict[str, Histogram]:
    """Return each stack's histogram. If the only point is a mix, split it into its stacks."""
    if len(group) > 1 or " + " not in group[0].setup.stack or not group[0].guest_cases:
        return {point.setup.stack: point.histogram for point in group}
    samples = (
        sample for case in group[0].guest_cases if not case.dropped for sample in case.samples
    )
    return {
        stack: histograms.merge(sample.histogram for sample in each)
        for stack, each in points.group_by(samples, lambda sample: sample.stack).items()
    }
