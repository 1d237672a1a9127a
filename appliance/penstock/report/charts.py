"""Draws a report's charts: those of each VM in one case, and those that compare cases.

A VM's IOPS are those of the directions that were limited. A comparison has a line for each stack,
against what the plan varied.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from penstock import points
from penstock.points import Point
from penstock.report import plots
from penstock.report.plots import COLOURS, FAINT, LIMIT, Axis, Chart, Series, Xy
from penstock.results.models import Flow, GuestCase, Sample
from penstock.util import histograms, units
from penstock.util.histograms import Histogram

_PERCENTS = (50, 75, 90, 95, 99, 99.5, 99.9, 99.95, 99.99)
_PERCENT_TICKS = (50, 90, 99, 99.9, 99.99)
# A number counts as one word with its unit.
_WORD = re.compile(r"[\d,.]+ (?:IOPS|[KMG]iB(?:/s)?|[mµ]?s)\b|[^\s()]*[^\s(),]")


def _nines(percent: float) -> float:
    return -math.log10(1 - percent / 100)


PERCENTILES = Axis("Percentile", ticks={_nines(each): f"p{each:g}" for each in _PERCENT_TICKS})


def percentile_curve(histogram: Histogram) -> list[Xy]:
    """The latency at each percentile that there are enough requests for."""
    known = [each for each in _PERCENTS if histograms.can_tell(histogram, each)]
    latencies = histograms.percentiles_us(histogram, known)
    return [(_nines(each), us or 0) for each, us in zip(known, latencies, strict=True)]


def iops_chart(case: GuestCase) -> Chart:
    """Plot each VM's IOPS against its limit, and against its control run."""
    by_stack = points.group_by(case.samples, lambda sample: sample.stack)
    series = [
        Series(stack, _by_vm(case, samples, lambda s: _iops(case, s)), colour, "dots")
        for (stack, samples), colour in zip(by_stack.items(), COLOURS * 2, strict=False)
    ]
    control = _by_vm(case, case.control or [], lambda sample: _iops(case, sample))
    lost = [(index + 0.5, 0) for index, sample in enumerate(case.samples) if sample.dropped]
    series += [
        Series("limit lifted", control, FAINT, "dots"),
        Series("dropped out", lost, LIMIT, "dots"),
        _limit_line(case, 0, case.vms),
    ]
    return Chart("Each VM's IOPS", "", series, _vm_axis(case), Axis("IOPS"))


def latency_chart(case: GuestCase) -> Chart:
    """Plot each VM's mean and 99th percentile latency, in its busier direction."""

    def busier(sample: Sample) -> Flow:
        return max(sample.flows, key=lambda flow: flow.iops)

    mean = _by_vm(case, case.samples, lambda sample: busier(sample).mean_us)
    p99 = _by_vm(case, case.samples, lambda sample: busier(sample).p99_us)
    series = [Series("mean", mean, COLOURS[0], "dots"), Series("p99", p99, COLOURS[1], "dots")]
    return Chart("Each VM's latency", "", series, _vm_axis(case), plots.latency_axis("Latency"))


def time_chart(case: GuestCase) -> Chart:
    """Plot the fastest, the median and the slowest VM at each moment, if the run recorded that."""
    every = (value for sample in case.samples for value in _over_time(case, sample))
    moments = points.group_by(sorted(every), lambda value: value[0])
    end_s = max(moments, default=0)

    def line(name: str, pick: Callable[[list[float]], float], colour: str) -> Series:
        values = [(at, pick([iops for _, iops in each])) for at, each in moments.items()]
        return Series(name, values, colour, "line")

    series = [
        line("fastest", max, COLOURS[4]),
        line("slowest", min, COLOURS[1]),
        line("median", median, COLOURS[0]),
        _limit_line(case, 0, end_s),
    ]
    drawn = series if len(moments) > 1 else []
    return Chart("IOPS over time", "", drawn, time_axis(end_s), Axis("IOPS of one VM"))


def time_axis(end_s: float) -> Axis:
    """An axis of seconds with a few round numbers, which ends where the run did."""
    steps = (factor * 10**power for power in itertools.count() for factor in (1, 2, 5))
    step = next(each for each in steps if 6 * each >= end_s)
    ticks = {float(at): str(at) for at in range(0, int(end_s) + 1, step)}
    return Axis("Seconds", ticks={end_s: " "} | ticks)


def _iops(case: GuestCase, sample: Sample) -> float:
    """The VM's IOPS over the whole case."""
    return sum(flow.iops for flow in _limited_flows(case, sample))


def limit_iops(case: GuestCase, sample: Sample) -> float | None:
    """The VM's limit. A limit on bandwidth is converted to IOPS."""
    rate = case.binding_rate(sample)
    return _iops(case, sample) * rate.allowed / rate.measured if rate else None


def _over_time(case: GuestCase, sample: Sample) -> list[tuple[float, float]]:
    """The VM's IOPS at each second of the case."""
    total: dict[float, float] = {}
    for flow in _limited_flows(case, sample):
        for at_s, value in flow.iops_over_time:
            total[at_s] = total.get(at_s, 0) + value
    return sorted(total.items())


def strip(case: GuestCase, sample: Sample, tolerance: float) -> list[tuple[str, int]]:
    """Grade the VM over time. Returns each stretch's grade and its number of steps.

    A VM without a limit is graded against the mean of the case's VMs.
    """
    aim = limit_iops(case, sample) or case.iops / max(case.vms, 1)
    # One request more or less in a second is no deviation.
    tolerance = max(tolerance, 100 / aim) if aim else tolerance
    grades = (
        _grade(100 * (value / aim - 1), tolerance) if at_s > case.start_s else "idle"
        for at_s, value in _over_time(case, sample)
    )
    return [(grade, len(list(steps))) for grade, steps in itertools.groupby(grades)] if aim else []


def _grade(off_percent: float, tolerance: float) -> str:
    if abs(off_percent) <= tolerance:
        return "held"
    if off_percent > 0:
        return "over"
    return "under" if off_percent > -25 else "low" if off_percent > -90 else "stalled"


def _limited_flows(case: GuestCase, sample: Sample) -> list[Flow]:
    if rate := case.binding_rate(sample):
        return [flow for direction in rate.directions if (flow := getattr(sample, direction))]
    return sample.flows


def _by_vm(
    case: GuestCase, samples: Sequence[Sample], figure: Callable[[Sample], float]
) -> list[Xy]:
    places = {sample.vm: index + 0.5 for index, sample in enumerate(case.samples)}
    return [(places[s.vm], figure(s)) for s in samples if s.flows and s.vm in places]


def _limit_line(case: GuestCase, start: float, end: float) -> Series:
    limits = [limit for sample in case.samples if (limit := limit_iops(case, sample))]
    values = [(start, median(limits)), (end, median(limits))] if limits else []
    return Series("limit", values, LIMIT, "dashes")


def _vm_axis(case: GuestCase) -> Axis:
    numbers = range(0, case.vms, -(-case.vms // 12) or 1)
    return Axis("VM", ticks={0: " ", **{n + 0.5: str(n) for n in numbers}, case.vms: " "})


@dataclass(frozen=True)
class _Figure:
    name: str
    axis: Axis
    of: Callable[[Point], float | None]


_IOPS = _Figure("IOPS", Axis("IOPS"), lambda point: point.iops)
_BYTES = _Figure("Bandwidth", Axis("MiB/s"), lambda p: p.bytes_per_s and p.bytes_per_s / units.MIB)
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
        "Against block size": _curves(every, "block_size", "block size", [_BYTES, _MEAN], colours),
        "Against the limit": _curves(every, "limit", "limit", [_IOPS, _P99], colours),
        "Against the neighbours": _curves(every, "beside", "neighbours", [_IOPS, _P99], colours),
        "Latency against IOPS": _latency_against_iops(every, colours),
        "Latency percentiles": _percentiles([p for p in every if not p.setup.tenant], colours),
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
            places = _places(group, field)
            ordered = sorted(group, key=lambda point: places[getattr(point.setup, field)][0])
            yield points.describe(group[0], varying), ordered


def _places(group: Sequence[Point], field: str) -> dict[Any, tuple[float, str]]:
    """The place on an axis and the label of each value. Text keeps the order of the plan."""
    values = list(dict.fromkeys(getattr(point.setup, field) for point in group))
    if isinstance(values[0], int):
        label = units.format_size if field == "block_size" else str
        return {value: (value, label(value)) for value in values}
    # A label has only the words that tell its value from the others.
    words = [_WORD.findall(value) for value in values]
    common = set(words[0]).intersection(*words)
    labels = (" ".join(word for word in each if word not in common) for each in words)
    return {value: (n, label) for n, (value, label) in enumerate(zip(values, labels, strict=True))}


def _without(point: Point, fields: Sequence[str]) -> tuple[object, ...]:
    return tuple(value for field, value in point.setup._asdict().items() if field not in fields)


def _lines(
    placed: Sequence[tuple[float, Point]], up: _Figure, colours: dict[str, str]
) -> Iterator[Series]:
    """Yield a line for each stack. IOPS also get an upright bar over the range of the repeats."""
    for stack, line in points.group_by(placed, lambda each: each[1].setup.stack).items():
        values = [(x, y) for x, point in line if (y := up.of(point)) is not None]
        yield Series(points.short_stack(stack), values, colours[stack])
        for x, point in line:
            if up is _IOPS and (ends := point.iops_range):
                yield Series(None, [(x, end) for end in ends], colours[stack], "line")


def _curves(
    every: Sequence[Point], field: str, noun: str, figures: list[_Figure], colours: dict[str, str]
) -> Iterator[Chart]:
    title = noun[0].upper() + noun[1:]
    for (name, group), figure in itertools.product(_groups(every, field), figures):
        places = _places(group, field)
        across = Axis(title, field in ("depth", "block_size"), ticks=dict(places.values()))
        placed = [(places[getattr(point.setup, field)][0], point) for point in group]
        series = list(_lines(placed, figure, colours))
        yield Chart(f"{figure.name} against {noun}", name, series, across, figure.axis)


def _latency_against_iops(every: Sequence[Point], colours: dict[str, str]) -> Iterator[Chart]:
    for name, group in _groups(every, "depth"):
        series = list(_lines([(p.iops, p) for p in group if p.iops], _MEAN, colours))
        yield Chart("A dot for each depth", name, series, _IOPS.axis, _MEAN.axis)


def _percentiles(every: Sequence[Point], colours: dict[str, str]) -> Iterator[Chart]:
    for group in points.group_by(every, lambda point: _without(point, ["stack"])).values():
        series = [
            Series(points.short_stack(stack), percentile_curve(histogram), colours[stack])
            for stack, histogram in _histograms(group).items()
        ]
        name = points.describe(group[0], ["stack"])
        yield Chart("Latency", name, series, PERCENTILES, plots.latency_axis("Latency"))


def _histograms(group: Sequence[Point]) -> dict[str, Histogram]:
    """Return each stack's histogram. If the only point is a mix, split it into its stacks."""
    if len(group) > 1 or " + " not in group[0].setup.stack or not group[0].guest_cases:
        return {point.setup.stack: point.histogram for point in group}
    samples = (sample for case in group[0].guest_cases if case.is_whole for sample in case.samples)
    return {
        stack: histograms.merge(sample.histogram for sample in each)
        for stack, each in points.group_by(samples, lambda sample: sample.stack).items()
    }
