"""Compares two runs: the cases that they share, and the conditions that differ."""

from collections.abc import Sequence
from dataclasses import dataclass

from penstock import points
from penstock.points import Parameters, Point
from penstock.report import exports, tables
from penstock.results.models import Results

_FIGURES = ("iops", "mean_us", "p99_us", "host_cpu_cores", "target_cpu_cores", "dropped")


@dataclass(frozen=True)
class Pair:
    """One case in both runs. One of them may lack it."""

    a: Point | None
    b: Point | None

    @property
    def either(self) -> Point:
        return next(point for point in (self.b, self.a) if point)

    @property
    def remark(self) -> str:
        """What a reader should know before trusting the change."""
        if not (self.a and self.b):
            return f"only in {'A' if self.a else 'B'}"
        if lost := [
            name
            for name, point in (("A", self.a), ("B", self.b))
            if not all(case.is_whole for case in point.repeats)
        ]:
            return f"VMs dropped out of {' and '.join(lost)}"
        if not (self.a.iops_range and self.b.iops_range):
            return "spread not known"
        (a_low, a_high), (b_low, b_high) = self.a.iops_range, self.b.iops_range
        if b_low > a_high or b_high < a_low:
            return "B is faster" if b_low > a_high else "B is slower"
        return "within the spread"

    def row(self) -> exports.Row:
        """The pair's row in the CSV file."""
        a, b = (exports.point_row(point) if point else {} for point in (self.a, self.b))
        return {
            **self.either.setup.columns(),
            **{f"{n}_{key}": side.get(key) for key in _FIGURES for n, side in (("a", a), ("b", b))},
            "iops_change_percent": _change(a.get("iops"), b.get("iops")),
            "p99_change_percent": _change(a.get("p99_us"), b.get("p99_us")),
            "remark": self.remark,
        }


def _change(before: str | float | None, after: str | float | None) -> float | None:
    return 100 * (float(after) / float(before) - 1) if before and after is not None else None


def pairs(a: Results, b: Results) -> list[Pair]:
    """Match cases by their tenant and by what varies for it within a run.

    Two runs on different stacks, or under different limits, therefore pair up.
    """
    ours, theirs = points.of(a), points.of(b)
    by_tenant = [
        each for run in (ours, theirs) for each in points.group_by(run, _tenant_of).values()
    ]
    fields = [
        field
        for field in Parameters._fields
        if field == "tenant"
        or any(len({getattr(p.setup, field) for p in it}) > 1 for it in by_tenant)
    ]

    def by_key(run: Sequence[Point]) -> dict[tuple[object, ...], Point]:
        return {
            (bool(p.guest_cases), *(getattr(p.setup, field) for field in fields)): p for p in run
        }

    first, second = by_key(ours), by_key(theirs)
    return [Pair(first.get(key), second.get(key)) for key in first | second]


def _tenant_of(point: Point) -> str:
    return point.setup.tenant


def table(matched: Sequence[Pair]) -> tables.Table:
    every = [point for pair in matched for point in (pair.a, pair.b) if point]
    rows, with_limit = [], tables.limits_differ(every)
    for pair in matched:
        cells = tables.setup_cells(pair.either, with_limit=with_limit)
        if pair.a and pair.b:
            before = tables.setup_cells(pair.a, with_limit=with_limit)
            cells |= {
                key: f"{old} → {cells[key]}" for key, old in before.items() if old != cells[key]
            }
        a, b = pair.a, pair.b
        for name, (old, new) in {
            "IOPS": (a.iops if a else None, b.iops if b else None),
            "p99 µs": (a.percentile_us(99) if a else None, b.percentile_us(99) if b else None),
        }.items():
            cells |= {f"A {name}": tables.figure(old), f"B {name}": tables.figure(new)}
            cells[f"{name.split()[0]} change"] = tables.percent(_change(old, new))
        cells["A host CPU"] = tables.figure(a.host_cpu if a else None)
        cells["B host CPU"] = tables.figure(b.host_cpu if b else None)
        rows.append(cells | {"Remark": pair.remark})
    return tables.tabulate("A against B", rows)


def differences(a: Results, b: Results) -> dict[str, tuple[str, str]]:
    """List the conditions that differed, by heading."""
    first, second = tables.conditions(a), tables.conditions(b)
    both = {key: (first.get(key, "no"), second.get(key, "no")) for key in first | second}
    return {key: (old, new) for key, (old, new) in both.items() if old != new}
