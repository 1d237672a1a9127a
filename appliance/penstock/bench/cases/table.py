"""The rows of the table against SPDK, and others that put one load on one set of disks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Literal

from penstock.bench import verdicts
from penstock.bench.case import Context
from penstock.bench.comparison import Comparison
from penstock.bench.disks import Disks
from penstock.bench.rows import Figure, Reading, Side
from penstock.bench.sides import Sides

# A disk has its rate if it gets this percentage of it.
LEAST_RATE_PERCENT = 99


@dataclass(frozen=True, kw_only=True)
class TableCase(Comparison):
    """A load on some disks. Rows with the same disks, bus and peer share running targets."""

    disks: Disks
    peer: Literal["SPDK", "bare copies", "storage daemon"] | None = "SPDK"

    def sides_key(self) -> object:
        return self.disks, self.load.protocol, self.load.flushes, self.peer

    def set_up(self, stack: ExitStack, context: Context) -> list[Side]:
        make = Sides(stack, context, self.disks, self.load.protocol)
        sides = [*make.penstockd()]
        match self.peer:
            case "SPDK":
                sides += make.spdk(flushes=self.load.flushes)
            case "bare copies":
                sides.append(make.bare_copies())
            case "storage daemon":
                sides.append(make.storage_daemon())
        # Only a target that moves no data, under full load, can be as fast as the generator.
        if not (self.disks.holds_data or self.disks.copied or self.disks.idle or self.load.rate):
            sides.append(make.responder())
        return sides


@dataclass(frozen=True, kw_only=True)
class PacedCase(TableCase):
    """Disks that each ask a steady rate of a drive that has latency.

    The goal bounds their p99 beyond that latency. This includes the generator's own time, which
    the responder's p99 shows.
    """

    # Falling behind is a result here.
    least_pace: float = 0

    def set_up(self, stack: ExitStack, context: Context) -> list[Side]:
        make = Sides(stack, context, self.disks, self.load.protocol, is_watched=False)
        return [*make.penstockd(), make.responder()]

    def judge(self, readings: Sequence[Reading]) -> Iterator[verdicts.Line]:
        asked = (self.load.rate or 0) * self.disks.count

        def slowest_percent(reading: Reading) -> float:
            return 100 * (reading.least_share or 0) * reading.iops / asked

        def added(percentile: str) -> Figure:
            def read(reading: Reading) -> float:
                drive_us = 0 if reading.role == "responder" else self.disks.latency_us
                return float(reading.total["latency_us"][percentile] - drive_us)

            return Figure(f"us added, {percentile}", read)

        def beside_responder(figure: Figure) -> verdicts.Line:
            both = verdicts.compare(self, figure, readings, "responder")
            return verdicts.Line(self.name, both.unit, both.ours, both.against, both.theirs)

        rate = beside_responder(Figure("% of rate, worst disk", slowest_percent))
        tail = beside_responder(added("p99"))
        assert rate.ours and tail.ours and self.goal
        has_rate = rate.ours.median >= LEAST_RATE_PERCENT
        yield replace(rate, goal=f"{LEAST_RATE_PERCENT}", goal_met=has_rate)
        yield beside_responder(added("p50"))
        yield replace(tail, goal=f"under {self.goal:g}", goal_met=tail.ours.median < self.goal)
        if any(it.role == "baseline" for it in readings):
            yield verdicts.compare(self, added("p99"), readings, "baseline")
