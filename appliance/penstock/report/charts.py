"""Draws the charts of one case: each VM's IOPS and latency, and how they went over time."""

from collections.abc import Callable, Sequence
from statistics import median

from penstock import points
from penstock.report import plots, timelines
from penstock.report.plots import COLOURS, FAINT, LIMIT, Axis, Chart, Series, Xy
from penstock.results.models import Flow, GuestCase, Sample


def iops_chart(case: GuestCase) -> Chart:
    """Plot each VM's IOPS against its limit, and against its control run."""
    by_stack = points.group_by(case.samples, lambda sample: sample.stack)
    series = [
        Series(stack, _by_vm(case, samples, lambda s: timelines.iops(case, s)), colour, "dots")
        for (stack, samples), colour in zip(by_stack.items(), COLOURS * 2, strict=False)
    ]
    control = _by_vm(case, case.control or [], lambda sample: timelines.iops(case, sample))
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
    every = (value for sample in case.samples for value in timelines.over_time(case, sample))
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


def _by_vm(
    case: GuestCase, samples: Sequence[Sample], figure: Callable[[Sample], float]
) -> list[Xy]:
    places = {sample.vm: index + 0.5 for index, sample in enumerate(case.samples)}
    return [(places[s.vm], figure(s)) for s in samples if s.flows and s.vm in places]


def _limit_line(case: GuestCase, start: float, end: float) -> Series:
    limits = [limit for sample in case.samples if (limit := timelines.limit_iops(case, sample))]
    values = [(start, median(limits)), (end, median(limits))] if limits else []
    return Series("limit", values, LIMIT, "dashes")


def _vm_axis(case: GuestCase) -> Axis:
    numbers = range(0, case.vms, -(-case.vms // 12) or 1)
    return Axis("VM", ticks={0: " ", **{n + 0.5: str(n) for n in numbers}, case.vms: " "})
