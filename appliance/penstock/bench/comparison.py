"""Measures rows: in each round, a row's sides run briefly, one after another."""

import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Self

from penstock.bench import generator, verdicts
from penstock.bench.case import Context, Report, interleaved, naming
from penstock.bench.generator import Load
from penstock.bench.rows import Reading, Row, Run, Runner, Side
from penstock.bench.targets import BASELINE, other_build, resumed
from penstock.errors import PenstockError


class Comparison(Row, ABC):
    """A row that is also a benchmark case. A subclass says how to set up its sides."""

    # Whether our side is penstockd, so that another build of that can be measured beside it.
    runs_penstockd: ClassVar[bool] = True

    @abstractmethod
    def set_up(self, stack: ExitStack, context: Context) -> list[Side]:
        """Start the sides, ours first. They stop when `stack` is closed."""

    def sides_key(self) -> object:
        """Rows with equal keys are measured on the same running sides."""
        return self.name

    def judge(self, readings: Sequence[Reading]) -> Iterator[verdicts.Line]:
        """The row's lines of the table, given its own readings."""
        return verdicts.lines(self, readings)

    @classmethod
    def run(cls, cases: Sequence[Self], context: Context) -> Report:
        readings: dict[str, list[Reading]] = {case.name: [] for case in cases}
        for key in dict.fromkeys(case.sides_key() for case in cases):
            alike = [case for case in cases if case.sides_key() == key]
            with ExitStack() as stack:
                with naming(alike[0].name):
                    sides = alike[0]._set_up_with_baseline(stack, context)
                for case in alike:
                    readings[case.name] += measure(case, sides, context)
        lines = [line for case in cases for line in case.judge(readings[case.name])]
        return report(lines, [it for own in readings.values() for it in own])

    def _set_up_with_baseline(self, stack: ExitStack, context: Context) -> list[Side]:
        sides = self.set_up(stack, context)
        if context.baseline:
            with other_build(context.baseline):
                theirs, *_ = self.set_up(stack, replace(context, spdk_dir=None))
            sides.append(replace(theirs, name=BASELINE, role="baseline"))
        return sides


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
            if total["iops"] < row.least_pace * (asked := (row.load.rate or 0) * len(devices)):
                raise PenstockError(f"{total['iops']:.0f} IOPS were served of {asked}")
        if (number + 1) % row.rounds == 0:
            place = f"round {number + 1}/{rounds}  {row.name}  {side.name}"
            context.progress(f"{place}  {total['iops']:,.0f}")
        shares = least, run.busy_share, run.core_share
        yield Reading(number, row.name, side.name, side.role, total["iops"], *shares, total)
