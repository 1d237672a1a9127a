"""Measures rows: in each round, a row's sides run briefly, one after another."""

import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import Self

from penstock.bench import generator, verdicts
from penstock.bench.case import Context, Report, interleaved, naming
from penstock.bench.generator import Load
from penstock.bench.rows import Reading, Row, Run, Runner, Side
from penstock.bench.targets import resumed
from penstock.errors import PenstockError

# The share of its rate that a paced load must reach.
LEAST_PACE = 0.9


class Comparison(Row, ABC):
    """A row that is also a benchmark case. A subclass says how to set up its sides."""

    @abstractmethod
    def set_up(self, stack: ExitStack, context: Context) -> list[Side]:
        """Start the sides, ours first. They stop when `stack` is closed."""

    def sides_key(self) -> object:
        """Neighbouring rows with equal keys are measured on the same running sides."""
        return self.name

    @classmethod
    def run(cls, cases: Sequence[Self], context: Context) -> Report:
        readings = []
        for _, group in groupby(cases, cls.sides_key):
            alike = list(group)
            with ExitStack() as stack:
                with naming(alike[0].name):
                    sides = alike[0].set_up(stack, context)
                readings += [it for row in alike for it in measure(row, sides, context)]
        return report(verdicts.judge(cases, readings), readings)


def load_on_sockets(process: subprocess.Popen[bytes], sockets: Sequence[Path], core: int) -> Runner:
    """Runs of a generator on `core`, for which the paused server of these sockets is resumed."""

    def run(load: Load, seconds: float, ramp_s: float) -> Run:
        with resumed(process):
            return Run(generator.run(load, sockets, core, seconds, ramp_s))

    return run


def report(lines: Sequence[verdicts.Line], readings: Sequence[Reading]) -> Report:
    paragraphs = [verdicts.table(lines), verdicts.LEGEND]
    return Report(paragraphs, {"table": lines, "table_samples": readings})


def measure(row: Row, sides: Sequence[Side], context: Context) -> Iterator[Reading]:
    """An I/O error, a starved device or a missed rate ends the benchmark."""
    able = [side for side in sides if side.takes(row.load)]
    for number, side in interleaved(able, rounds := context.runs * row.rounds):
        with naming(f"{row.name} on {side.name}"):
            run = side.run(row.load, context.seconds * row.share, row.ramp_s)
            total, devices = run.report["total"], run.report.get("devices", [])
            least = generator.check_fairness(run.report, side.name) if devices else None
            if total["iops"] < LEAST_PACE * (asked := (row.load.rate or 0) * len(devices)):
                raise PenstockError(f"{total['iops']:.0f} IOPS were served of {asked}")
        if (number + 1) % row.rounds == 0:
            place = f"round {number + 1}/{rounds}  {row.name}  {side.name}"
            context.progress(f"{place}  {total['iops']:,.0f}")
        shares = least, run.busy_share, run.core_share
        yield Reading(number, row.name, side.name, side.role, total["iops"], *shares, total)
