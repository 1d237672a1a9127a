"""The Tenants section of a report: what each tenant got alone, and beside the others."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from penstock import points
from penstock.points import Point
from penstock.report import charts, plots, tables
from penstock.report.plots import COLOURS, FAINT, LIMIT, Axis, Chart, Series, Xy
from penstock.results.models import GuestCase, LimitedRate, Results, Sample
from penstock.specs import VhostPlan
from penstock.util import histograms, units

_INK = "#1c2630"


@dataclass(frozen=True)
class Meeting:
    """The tenants in one combination of their loads. Each has a point."""

    plan: VhostPlan
    tenants: Sequence[Point]
    shown: Sequence[GuestCase]
    """The repeat that the charts over time show: the first one that every VM finished."""

    @property
    def title(self) -> str:
        varied = dict.fromkeys(part for it in self.shown for part in it.beside.split(" + ") if part)
        names = " + ".join(point.setup.tenant for point in self.tenants)
        first = self.tenants[0].setup
        where = f"{points.short_stack(first.stack)}, {units.plural(first.cores, 'core')}"
        mixed = len({point.setup.stack for point in self.tenants}) > 1
        return f"{' + '.join(varied) or names}" + ("" if mixed else f" on {where}")

    def table(self) -> tables.Table:
        return tables.tabulate(self.title, [_row(point) for point in self.tenants])

    def charts(self) -> list[Chart]:
        """Chart all tenants in one, and then each against its run alone."""
        colours = dict(zip((case.tenant for case in self.shown), itertools.cycle(COLOURS)))
        drawn = [self._all_chart(colours)]
        drawn += (
            _own_chart(case, colours[case.tenant], self._axis, self._starts_s)
            for case in self.shown
        )
        drawn.append(self._latency_chart(colours))
        return [chart for chart in drawn if not chart.empty]

    @property
    def _starts_s(self) -> set[int]:
        return {case.start_s for case in self.shown}

    @property
    def _axis(self) -> Axis:
        flows = (flow for case in self.shown for each in case.samples for flow in each.flows)
        ends = (at_s for flow in flows for at_s, _ in flow.iops_over_time[-1:])
        return charts.time_axis(max(ends, default=1))

    def _all_chart(self, colours: dict[str | None, str]) -> Chart:
        total = _over_time(
            [sample for case in self.shown for sample in case.samples], self._starts_s
        )
        series = [Series("all", total, _INK, "line")] if len(self.shown) > 1 else []
        series += (
            Series(
                case.tenant, _over_time(case.samples, self._starts_s), colours[case.tenant], "line"
            )
            for case in self.shown
        )
        series += self._group_lines(total)
        starts = (f"{it.tenant} starts at {it.start_s} s" for it in self.shown if it.start_s)
        remark = "; ".join(starts) or "They all start at once"
        return Chart("Together", remark, series, self._axis, Axis("IOPS of a tenant"))

    def _group_lines(self, total: Sequence[Xy]) -> Iterator[Series]:
        for group in self.plan.group:
            members = (it for it in self.shown if it.limit and it.limit.group == group.name)
            samples = [sample for case in members for sample in case.samples]
            hosts = len({sample.host for sample in samples})
            if rate := LimitedRate.binding(group, samples):
                iops = sum(each.iops for each in samples) * hosts * rate.allowed / rate.measured
                yield _level(f"limit of group {group.name}", iops, total, LIMIT)

    def _latency_chart(self, colours: dict[str | None, str]) -> Chart:
        series = []
        for point in self.tenants:
            name, colour = point.setup.tenant, colours[point.setup.tenant]
            series.append(Series(name, charts.percentile_curve(point.histogram), colour))
            if alone := point.alone:
                curve = charts.percentile_curve(alone.histogram)
                series.append(Series(f"{name} alone", curve, colour, "dashes"))
        remark = "Over all of a tenant's requests"
        return Chart("Latency", remark, series, charts.PERCENTILES, plots.latency_axis("Latency"))


def meetings(results: Results, every: Sequence[Point]) -> list[Meeting]:
    """The combinations that a run's tenants ran in. A plan without tenants has none."""
    if not results.plan.tenant:
        return []
    point_of = {id(case): point for point in every for case in point.repeats}
    count = results.cases_per_step
    steps = [results.cases[first : first + count] for first in range(0, len(results.cases), count)]
    by_setup = points.group_by(steps, lambda cases: tuple(point_of[id(it)].setup for it in cases))
    return [
        Meeting(
            results.plan,
            [point_of[id(case)] for case in repeats[0]],
            next((cases for cases in repeats if cases[0].is_whole), repeats[0]),
        )
        for repeats in by_setup.values()
    ]


def _row(point: Point) -> dict[str, str]:
    setup, alone, start_s = point.setup, point.alone, point.guest_cases[0].start_s
    kept = f"{100 * point.iops / alone.iops:.0f}%" if point.iops and alone and alone.iops else ""
    p99_alone_us = histograms.percentile_us(alone.histogram, 99) if alone else None
    return {
        "Tenant": setup.tenant,
        "Limit": setup.limit or "none",
        "Load": f"{setup.pattern}, {units.format_size(setup.block_size)}",
        "Depth": str(setup.depth),
        "VMs": str(setup.disks),
        "Starts": f"{start_s} s" if start_s else "",
        "IOPS alone": tables.figure(alone.iops if alone else None),
        "IOPS together": tables.DROPPED if point.dropped else tables.figure(point.iops),
        "Kept": kept,
        "p99 µs alone": tables.figure(p99_alone_us),
        "p99 µs together": tables.figure(point.percentile_us(99)),
    }


def _own_chart(case: GuestCase, colour: str, across: Axis, starts_s: Collection[int]) -> Chart:
    together, limit = _over_time(case.samples, starts_s), case.limit
    series = [
        Series("alone", _over_time(case.alone or []), FAINT, "line"),
        Series("beside the others", together, colour, "line"),
    ]
    if limit and limit.min_iops:
        series.append(_level("minimum", limit.min_iops * case.vms, together, _INK))
    if allowed := sum(charts.limit_iops(case, sample) or 0 for sample in case.samples):
        series.append(_level("limit", allowed, together, LIMIT))
    remark = f"{units.plural(case.vms, 'VM')}, {case.pattern} at depth {case.queue_depth}"
    return Chart(case.tenant or "", remark, series, across, Axis("IOPS of the tenant"))


def _over_time(samples: Sequence[Sample], starts_s: Collection[int] = ()) -> list[Xy]:
    """The sum of the guests' IOPS in each step.

    Guests do not start or stop in the same instant, so their logs do not add up in the step after
    a late start, or in the last one. Those are left out, as they are of the figures.
    """
    total = Counter[float]()
    for flow in (flow for sample in samples for flow in sample.flows):
        total.update(dict(flow.iops_over_time))
    step_s = min(total, default=0)
    return [
        (at_s, iops)
        for at_s, iops in sorted(total.items())[:-1]
        if not any(0 < start_s < at_s <= start_s + step_s for start_s in starts_s)
    ]


def _level(name: str, iops: float, along: Sequence[Xy], colour: str) -> Series:
    return Series(name, [(0, iops), (along[-1][0], iops)] if along else [], colour, "dashes")
