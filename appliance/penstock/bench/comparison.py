"""Samples the rows of the table. In a round, a row's sides run back to back, and briefly.

A machine's speed drifts within seconds, so the sides take turns to go first.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from penstock.bench import sides
from penstock.bench.cases import Row
from penstock.bench.machine import Machine
from penstock.bench.rounds import check_fairness
from penstock.bench.sides import Role, Side
from penstock.bench.targets import Spdk
from penstock.errors import PenstockError
from penstock.util.progress import Progress, silent

# A run's share of --seconds. A paced load has few requests, and so takes all of it.
SLICE = 0.2
RAMP_S = 0.03
# Time for the target to see the last run's idle devices off, before it is measured alone.
IDLE_RAMP_S = 0.3
# The share of its rate that a paced load must reach.
LEAST_PACE = 0.9


@dataclass(frozen=True)
class Reading:
    """One run of one side."""

    round: int
    case: str
    side: str
    role: Role
    iops: float
    least_share: float
    busy_share: float | None
    core_share: float | None
    # The `total` of the generator's report.
    total: Any


def measure(
    rows: Sequence[Row],
    spdk: Spdk | None,
    machine: Machine,
    file_dir: Path,
    *,
    runs: int,
    seconds: float,
    progress: Progress = silent,
) -> list[Reading]:
    """Take `runs` rounds of each row. The first I/O error or starved device ends the benchmark."""
    readings: list[Reading] = []
    for _, group in groupby(rows, lambda row: row.disks):
        alike = list(group)
        with sides.set_up(alike, spdk, machine, file_dir) as everyone:
            for row in alike:
                able = [side for side in everyone if not (side.needs_calls and row.load.poll)]
                for number in range(runs):
                    first = number % len(able)
                    taken = [_read(row, s, number, seconds) for s in able[first:] + able[:first]]
                    readings += taken
                    figures = "  ".join(f"{it.side} {it.iops:,.0f}" for it in taken)
                    progress(f"round {number + 1}/{runs}  {row.name}  {figures}")
    return readings


def _read(row: Row, side: Side, number: int, seconds: float) -> Reading:
    load, ramp_s = row.load, IDLE_RAMP_S if row.disks.idle else RAMP_S
    try:
        run = side.run(load, seconds if load.rate else seconds * SLICE, ramp_s)
        share, total = check_fairness(run.report, side.name), run.report["total"]
        if load.rate and total["iops"] < LEAST_PACE * (asked := load.rate * row.disks.count):
            raise PenstockError(f"{total['iops']:.0f} IOPS were served of {asked}")
    except PenstockError as error:
        raise PenstockError(f"{row.name} on {side.name}: {error}") from error
    shares = run.busy_share, run.core_share
    return Reading(number, row.name, side.name, side.role, total["iops"], share, *shares, total)
