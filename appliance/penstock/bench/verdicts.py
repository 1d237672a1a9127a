"""From the readings of rows to one line for each goal, and from lines to a table.

A ratio is taken within a round and only then summarised. Above 1, penstockd is the better.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from penstock.bench.rows import IOPS, KILO_IOPS, Figure, Reading, Role, Row

LEGEND = """\
Figures are median (min-max). Ratio is taken within each round, and above 1 penstockd is the better.
Interval holds the ratio's true median with 95% confidence, if rounds are independent.
Against is the peer's best set-up. Busy is our reactor's busy time for each request, and then the
peer's if it counts that truly. Ceiling is the bare responder's M IOPS under the same load. A *
marks a row in which the generator may be the limit."""

# The generator is taken to limit a target that gets this near the responder, or is this idle.
NEAR_CEILING, LEAST_BUSY = 0.8, 0.8


@dataclass(frozen=True)
class Spread:
    """One figure over all rounds."""

    median: float
    min: float
    max: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.median(values), min(values), max(values))

    def text(self) -> str:
        return f"{self.median:.2f} ({self.min:.2f}-{self.max:.2f})"


@dataclass(frozen=True)
class Line:
    """One figure of one row. Without its peer it has no ratio or verdict."""

    case: str
    unit: str = ""
    ours: Spread | None = None
    against: str = ""
    theirs: Spread | None = None
    ratio: Spread | None = None
    ratio_interval: tuple[float, float] | None = None
    goal: str = ""
    goal_met: bool | None = None
    busy_ns: float | None = None
    their_busy_ns: float | None = None
    ceiling_iops: float | None = None
    generator_bound: bool = False


def judge(rows: Sequence[Row], readings: Sequence[Reading]) -> list[Line]:
    """The lines of each row."""
    return [it for row in rows for it in lines(row, [r for r in readings if r.case == row.name])]


def lines(row: Row, readings: Sequence[Reading]) -> Iterator[Line]:
    """A line for each figure of a row, and another if a baseline was measured."""
    for figure in row.figures:
        line = with_goal(compare(row, figure, readings), row.goal if figure.has_goal else None)
        if figure.bounded:
            goal, is_met = f"under {row.goal:g}", getattr(line.ours, figure.bounded) < row.goal
            line = replace(line, ratio=None, ratio_interval=None, goal=goal, goal_met=is_met)
        yield line
        if any(it.role == "baseline" for it in readings):
            yield compare(row, figure, readings, "baseline")


def table(lines: Sequence[Line]) -> str:
    """The lines as Markdown."""
    titles = ["Case", "Unit", "penstockd", "Against", "Its figure", "Ratio", "Interval"]
    return markdown([[*titles, "Goal", "Busy, ns", "Ceiling"], *map(_cells, lines)])


def median_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """The sign test's 95% confidence interval of the median. It takes at least six values."""
    ordered, count = sorted(values), len(values)
    interval, outcomes = None, 0
    for outside in range(count // 2):
        outcomes += math.comb(count, outside)
        if 2 * outcomes / 2**count > 0.05:
            break
        interval = ordered[outside], ordered[-1 - outside]
    return interval


def markdown(cells: Sequence[Sequence[str]]) -> str:
    """Titles and rows as a Markdown table that also reads well in a terminal."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    rows = [cells[0], ["-" * width for width in widths], *cells[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def verdict(goal: float | None, met: bool | None) -> str:
    """A table's cell that gives a goal, and says whether it was met."""
    return "" if goal is None else f"{goal:g}: {'met' if met else 'MISSED'}"


def compare(row: Row, figure: Figure, readings: Sequence[Reading], role: Role = "peer") -> Line:
    """Ours against the side in that role over which we have the lowest ratio."""
    ours = [it for it in readings if it.role == "ours"]
    bare = [it.iops for it in readings if it.role == "responder"]
    line = Line(row.name, figure.unit, Spread.of([*map(figure.read, ours)]), busy_ns=_busy_ns(ours))
    if bare:
        ceiling = statistics.median(bare)
        near = statistics.median(it.iops for it in ours) >= NEAR_CEILING * ceiling
        idle = statistics.median(it.busy_share or 0 for it in ours) < LEAST_BUSY
        line = replace(line, ceiling_iops=ceiling, generator_bound=near or idle)

    def against(side: str) -> Line:
        theirs = [it for it in readings if it.side == side]
        power = 1 if figure in (IOPS, KILO_IOPS) else -1
        pairs = zip(map(figure.read, ours), map(figure.read, theirs), strict=True)
        ratios = [(we / they) ** power for we, they in pairs]
        return replace(
            line,
            against=side,
            theirs=Spread.of([*map(figure.read, theirs)]),
            ratio=Spread.of(ratios),
            ratio_interval=median_interval(ratios),
            their_busy_ns=_busy_ns(theirs),
        )

    candidates = map(against, dict.fromkeys(it.side for it in readings if it.role == role))
    return min(candidates, key=lambda it: it.ratio.median if it.ratio else 0, default=line)


def with_goal(line: Line, goal: float | None) -> Line:
    if goal is None:
        return line
    met = line.ratio.median >= goal if line.ratio else None
    return replace(line, goal=f"{goal:g}", goal_met=met)


def _busy_ns(readings: Sequence[Reading]) -> float | None:
    times = [1e9 * it.busy_share / it.iops for it in readings if it.busy_share]
    return statistics.median(times) if times else None


def _cells(line: Line) -> list[str]:
    def figure(spread: Spread | None) -> str:
        # A line without a unit is one number, such as a ratio of two rows, and so has no range.
        return "" if not spread else spread.text() if line.unit else f"{spread.median:.2f}"

    outcome = {True: "met", False: "MISSED", None: "not measured"}[line.goal_met]
    ceiling = f"{line.ceiling_iops / 1e6:.2f}" if line.ceiling_iops else ""
    return [
        line.case,
        line.unit,
        figure(line.ours),
        line.against,
        figure(line.theirs),
        figure(line.ratio),
        "{:.3f}-{:.3f}".format(*line.ratio_interval) if line.ratio_interval else "",
        f"{line.goal}: {outcome}" if line.goal else "",
        ", ".join(f"{ns:.0f}" for ns in (line.busy_ns, line.their_busy_ns) if ns),
        f"{ceiling} *" if line.generator_bound else ceiling,
    ]
