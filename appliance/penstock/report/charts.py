"""Draws the charts of one case: each VM's IOPS and latency, and how they went over time.

A VM's IOPS are those of the directions that were limited.
"""

import itertools
from collections.abc import Callable, Sequence
from statistics import median

from penstock import points
from penstock.report import plots
from penstock.report.plots import COLOURS, FAINT, LIMIT, Axis, Chart, Series, Xy
from penstock.results.models import Flow, GuestCase, Sample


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
    ticks = {float(at): f"{at:g}" for at in range(0, int(end_s), -(-int(end_s) // 6) or 1)}
    across = Axis("Seconds", ticks=ticks | {end_s: f"{end_s:g}" if end_s % 6 == 0 else " "})
    return Chart(
        "IOPS over time", "", series if len(moments) > 1 else [], across, Axis("IOPS of one VM")
    )


def _iops(case: GuestCase, sample: Sample) -> float:
    """The VM's IOPS over the whole case."""
    return sum(flow.iops for flow in _limited_flows(case, sample))


def _limit_iops(case: GuestCase, sample: Sample) -> float | None:
    """The VM's limit. A limit on bandwidth is converted to IOPS."""
    rate = case.binding_rate(sample)
    return _iops(case, sample) * rate.allowed / rate.measured if rate else None


def _over_time(case: GuestCase, sample: Sample) -> list[tuple[float, float]]:
    """The VM's IOPS at each second of the case."""
    total: dict[float, float] = {}
    for flow in _limited_flows(case, sample):
        # fio's log rounds down to whole IOPS, which shows at a low limit, so add the loss back.
        values = [value for _, value in flow.iops_over_time]
        lost = min(max(flow.iops - sum(values) / max(len(values), 1), 0), 1)
        for at_s, value in flow.iops_over_time:
            total[at_s] = total.get(at_s, 0) + (value and value + lost)
    return sorted(total.items())


def strip(case: GuestCase, sample: Sample, tolerance: float) -> list[tuple[str, int]]:
    """Grade the VM over time. Returns each stretch's grade and its number of steps.

    A VM without a limit is graded against the mean of the case's VMs.
    """
    aim = _limit_iops(case, sample) or case.iops / max(case.vms, 1)
    # One request more or less in a second is no deviation.
    tolerance = max(tolerance, 100 / aim) if aim else tolerance
    grades = (_grade(100 * (value / aim - 1), tolerance) for _, value in _over_time(case, sample))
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
    limits = [limit for sample in case.samples if (limit := _limit_iops(case, sample))]
    values = [(start, median(limits)), (end, median(limits))] if limits else []
    return Series("limit", values, LIMIT, "dashes")


def _vm_axis(case: GuestCase) -> Axis:
    numbers = range(0, case.vms, -(-case.vms // 12) or 1)
    return Axis("VM", ticks={0: " ", **{n + 0.5: str(n) for n in numbers}, case.vms: " "})
