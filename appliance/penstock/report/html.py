"""Writes the HTML report as one file, which holds its charts and needs no network or script."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from penstock import points
from penstock.points import Point
from penstock.report import charts, comparisons, placement, tables, tenants
from penstock.report.plots import Chart
from penstock.results.models import GuestCase, Results
from penstock.specs import DEFAULT_TOLERANCE
from penstock.util import templates, units

FILE_NAME = "report.html"
COMPARISON_NAME = "comparison.html"

# A big matrix has hundreds of cases, and the page must stay small enough to send.
_MAX_CHARTED_CASES = 48


@dataclass(frozen=True)
class _Detail:
    """The Each VM section of one repeat. Every row of its table has a timeline, or an empty one."""

    table: tables.Table
    strips: list[list[tuple[str, int]]]
    charts: list[Chart]
    limited: bool
    tolerance: float
    dropped: bool


def write(results: Results, file: Path) -> None:
    every = points.of(results)
    meetings = tenants.meetings(results, every)
    shown = tables.worst_repeats(every)
    fastest = max((point.iops or 0 for point in every), default=0) or 1
    page = templates.render(
        "report.html.j2",
        results=results,
        headlines=_tenant_headlines(meetings) if meetings else _headlines(results, every),
        meetings=meetings,
        charted_meetings=_MAX_CHARTED_CASES // results.cases_per_step or 1,
        overview=tables.overview(every),
        costs=tables.costs(every),
        bars=[100 * (point.iops or 0) / fastest for point in every],
        sections=charts.sections(every),
        details=[
            _detail(point, case, charted=len(shown) <= _MAX_CHARTED_CASES) for point, case in shown
        ],
        placements=placement.drawings(results.placements),
        conditions=tables.conditions(results),
    )
    file.write_text(page, encoding="utf-8")


def write_comparison(a: Results, b: Results, file: Path) -> None:
    both = [
        replace(point, setup=point.setup._replace(stack=f"{name}: {_one_name(point)}"))
        for name, run in (("A", a), ("B", b))
        for point in points.of(run)
    ]
    page = templates.render(
        "comparison.html.j2",
        runs={"A": a, "B": b},
        table=comparisons.table(comparisons.pairs(a, b)),
        differences=(differences := comparisons.differences(a, b)),
        conditions={
            key: line for key, line in tables.conditions(a).items() if key not in differences
        },
        sections=charts.sections(both),
    )
    file.write_text(page, encoding="utf-8")


def _one_name(point: Point) -> str:
    return points.short_stack(point.setup.stack).replace(" + ", ", ")


def _headlines(results: Results, every: Sequence[Point]) -> list[tuple[str, str, str]]:
    """The tiles at the top of the page, each with a name, a figure and a remark."""
    lines = [
        ("Capacity", units.plural(each.vms, "VM"), each.label or "met the criteria")
        for each in results.capacity
    ]
    if best := max((p for p in every if p.iops), key=lambda point: point.iops or 0, default=None):
        name = "Most IOPS" if len(every) > 1 else "IOPS in all"
        lines.append((name, tables.figure(best.iops), points.describe(best)))
        if (p99 := best.percentile_us(99)) is not None:
            lines.append(
                ("p99 latency", units.format_latency(p99), "over every request of that case")
            )
        if best.host_cpu is not None:
            target = "" if best.target_cpu is None else f"; the target took {best.target_cpu:.2f}"
            remark = f"of {results.environment.cores}{target}"
            lines.append(("Host CPU", f"{best.host_cpu:.2f} cores", remark))
    # A capacity search goes on until the limit fails to hold, so its worst VM says nothing.
    limited = [p for p in every if p.worst_deviation_percent is not None and not results.capacity]
    if limited:
        worst = max(limited, key=lambda point: abs(point.worst_deviation_percent or 0))
        off = tables.percent(worst.worst_deviation_percent)
        which = "Worst VM that stayed" if any(point.dropped for point in every) else "Worst VM"
        lines.append((which, off, f"from its limit of {worst.setup.limit}"))
    return lines


def _tenant_headlines(meetings: Sequence[tenants.Meeting]) -> list[tuple[str, str, str]]:
    """A tile for each tenant, with the case in which it kept the least of its IOPS alone."""

    def kept(point: Point) -> float:
        return (point.iops or 0) / (point.alone.iops if point.alone else 1)

    lines = []
    for own in zip(*(meeting.tenants for meeting in meetings), strict=True):
        if point := min((each for each in own if each.iops), key=kept, default=None):
            alone = f", and {tables.figure(point.alone.iops)} alone" if point.alone else ""
            remark = f"beside the others{' at worst' * (len(own) > 1)}{alone}"
            lines.append((point.setup.tenant, f"{tables.figure(point.iops)} IOPS", remark))
    return lines


def _detail(point: Point, case: GuestCase, *, charted: bool) -> _Detail:
    tolerance = (case.limit and case.limit.tolerance) or DEFAULT_TOLERANCE
    limited, strips = bool(points.deviations(case)), []
    for sample in case.samples:
        strip = charts.strip(case, sample, tolerance) if charted or limited else []
        strips += [strip, *([] for _ in sample.directions[1:])]
    drawn = []
    if charted or case.dropped:
        drawn = [charts.iops_chart(case), charts.time_chart(case), charts.latency_chart(case)]
    return _Detail(
        tables.by_vm(point, case),
        strips,
        [chart for chart in drawn if not chart.empty],
        limited=limited,
        tolerance=tolerance,
        dropped=bool(case.dropped),
    )
