"""A run's figures as tables of text, which the terminal and the HTML page both show."""

from collections.abc import Sequence
from dataclasses import dataclass

from penstock import points
from penstock.points import Point
from penstock.results import Case, Sample
from penstock.util import histograms, units

DROPPED = "dropped out"


@dataclass(frozen=True)
class Summary:
    """The first two columns are names, and the rest are figures."""

    title: str
    columns: list[str]
    rows: list[list[str]]


def figure(value: float | None) -> str:
    """With three significant digits at least. Nothing, for what was not measured."""
    if value is None:
        return ""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def percent(value: float | None) -> str:
    """A change or a deviation, with its sign."""
    return "" if value is None else f"{value:+z.1f}%"


def tabulate(title: str, rows: Sequence[dict[str, str]]) -> Summary:
    """A column that is empty in every row is left out."""
    columns = [column for column in (rows[0] if rows else ()) if any(row[column] for row in rows)]
    return Summary(title, columns, [[row[column] for column in columns] for row in rows])


def setup_cells(point: Point) -> dict[str, str]:
    """The columns that say which case a row is."""
    setup = point.setup
    return {
        "Stack" if point.cases else "Engine": points.short_stack(setup.stack),
        "Load": f"{setup.pattern}, {units.format_size(setup.block_size)}",
        "Depth": str(setup.depth),
        "Cores": str(setup.cores),
        f"{point.noun[0].upper()}{point.noun[1:]}s": str(setup.disks),
    }


def overview(every: Sequence[Point]) -> Summary:
    """One row for each point."""
    return tabulate("All cases", [setup_cells(point) | _figure_cells(point) for point in every])


def _figure_cells(point: Point) -> dict[str, str]:
    spread = ""
    if (ends := point.iops_range) and (mean := point.iops):
        spread = f"{100 * (ends[1] - ends[0]) / mean:.1f}% of {len(point.whole)}"
    return {
        "IOPS": figure(point.iops),
        "Spread": spread,
        "Dropped out": units.plural(len(point.dropped), "VM") if point.dropped else "",
        "Worst VM": percent(point.worst_deviation_percent),
        "Mean µs": figure(point.mean_us),
        **{
            f"p{each:g} µs": figure(point.percentile_us(each))
            if histograms.can_tell(point.histogram, each)
            else ""
            for each in (50, 90, 99, 99.99)
        },
        "Host CPU": figure(point.host_cpu),
        "Target CPU": figure(point.target_cpu),
        "IOPS a core": figure(point.iops_per_core),
        "MiB/s": figure((point.bytes_per_s or 0) / units.MIB) if point.noun == "connection" else "",
    }


def costs(every: Sequence[Point]) -> Summary:
    """One row for each point whose CPU time was measured request by request."""
    fields = {"Submit ns": "submit_ns", "Complete ns": "complete_ns", "In all ns": "cpu_ns"}
    rows = []
    for point in every:
        cells = {column: figure(point.cost_ns(field)) for column, field in fields.items()}
        if any(cells.values()):
            rows.append(setup_cells(point) | cells)
    return tabulate("CPU time of one request", rows)


def summarise(case: Case) -> Summary:
    """One row for each VM. With reads and writes mixed, one for each direction of it."""
    title = f"{case.pattern}, {units.format_size(case.block_size)}, depth {case.queue_depth}"
    return tabulate(title, [row for pair in case.with_control() for row in vm_rows(case, *pair)])


def vm_rows(case: Case, sample: Sample, control: Sample | None) -> list[dict[str, str]]:
    """A guest's rows of `summarise`. A limit on both directions together is in the first."""
    held = case.allowance(sample)
    limit = ""
    if held:
        in_iops = held.unit == "IOPS"
        limit = f"{held.allowed:,}" if in_iops else f"{units.format_size(held.allowed)}/s"
    directions = [each for each in ("read", "write") if getattr(sample, each)]
    judged = next((each for each in directions if held and each in held.directions), None)
    plain = case.limit is None or (
        case.limit.where == "guest" and case.limit.rates().keys() == {"iops"}
    )
    rows = []
    for direction in directions or ["read"]:
        flow, free = getattr(sample, direction), getattr(control, direction, None)
        unlimited = f"{free.iops:,.0f}" if free else ""
        rows.append(
            {
                "VM": f"{sample.vm} {direction}" if len(directions) > 1 else sample.vm,
                "Stack": sample.stack,
                "Host": sample.host or "",
                "IOPS": f"{flow.iops:,.0f}" if flow else DROPPED,
                "Limit": limit if plain or direction == judged else "",
                "Off by": percent(held.deviation_percent) if held and direction == judged else "",
                "Unlimited": DROPPED if control and control.dropped else unlimited,
                "Mean µs": f"{flow.mean_us:,.0f}" if flow else "",
                "p99 µs": f"{flow.p99_us:,.0f}" if flow else "",
            }
        )
    return rows


def telling_repeats(point: Point) -> list[Case]:
    """The repeats to show VM by VM: those with a drop-out, or else the worst."""

    def badness(case: Case) -> tuple[float, float]:
        return max(map(abs, points.deviations(case)), default=0), -case.iops

    lost = [case for case in point.cases if case.dropped]
    return lost or sorted(point.cases, key=badness)[-1:]


def repeat_title(point: Point, case: Case) -> str:
    """The case in words, and which of its repeats this is."""
    repeat = f"; repeat {case.repeat} of {len(point.repeats)}" if len(point.repeats) > 1 else ""
    return points.describe(point) + repeat
