"""Measures the table against SPDK. In each round, a row's sides run briefly, one after another."""

from collections.abc import Sequence
from itertools import groupby
from typing import Self

from penstock.bench import generator
from penstock.bench.case import Context, Report, interleaved, naming
from penstock.bench.cases.table import sides, verdicts
from penstock.bench.cases.table.rows import Reading, Row
from penstock.bench.cases.table.sides import Side
from penstock.errors import PenstockError

# A run's share of --seconds. A paced load has few requests, and so takes all of it.
SLICE = 0.2
RAMP_S = 0.03
# The target needs this long to disconnect the last run's idle devices, before it is measured alone.
IDLE_RAMP_S = 0.3
# The share of its rate that a paced load must reach.
LEAST_PACE = 0.9


class TableCase(Row):
    """A row, as a case that can be chosen by its name."""

    @classmethod
    def run(cls, cases: Sequence[Self], context: Context) -> Report:
        readings = [
            it
            for _, alike in groupby(cases, lambda row: row.disks)
            for it in _measure(list(alike), context)
        ]
        lines = verdicts.judge(cases, readings)
        paragraphs = [verdicts.table(lines), verdicts.LEGEND]
        if (
            context.spdk_dir
            and not sides.find_bdevperf(context.spdk_dir)
            and any(row.disks.protocol is None for row in cases)
        ):
            paragraphs.append("bdevperf was not measured: the tree has no build/examples/bdevperf.")
        return Report(paragraphs, {"table": lines, "table_samples": readings})


def _measure(rows: Sequence[Row], context: Context) -> list[Reading]:
    """Measure rows that have the same disks. An I/O error or a starved device ends the run."""
    readings = []
    with sides.set_up(rows, context) as everyone:
        for row in rows:
            able = [side for side in everyone if not (side.needs_interrupts and row.load.poll)]
            for number, side in interleaved(able, context.runs):
                readings.append(reading := _read(row, side, number, context.seconds))
                place = f"round {number + 1}/{context.runs}  {row.name}"
                context.progress(f"{place}  {side.name}  {reading.iops:,.0f}")
    return readings


def _read(row: Row, side: Side, number: int, seconds: float) -> Reading:
    load, ramp_s = row.load, IDLE_RAMP_S if row.disks.idle else RAMP_S
    with naming(f"{row.name} on {side.name}"):
        run = side.run(load, seconds if load.rate else seconds * SLICE, ramp_s)
        share, total = generator.check_fairness(run.report, side.name), run.report["total"]
        if load.rate and total["iops"] < LEAST_PACE * (asked := load.rate * row.disks.count):
            raise PenstockError(f"{total['iops']:.0f} IOPS were served of {asked}")
    shares = run.busy_share, run.core_share
    return Reading(number, row.name, side.name, side.role, total["iops"], share, *shares, total)
