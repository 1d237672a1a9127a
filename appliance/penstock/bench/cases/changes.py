"""Measures whether a change to one disk takes longer when the target has ten times as many."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, Self

from penstock.bench import generator, targets
from penstock.bench.case import Context, Report, interleaved, naming
from penstock.bench.generator import Load
from penstock.bench.many_disks import DISK_BYTES, ONE_QUEUE, Disks
from penstock.bench.targets import scratch
from penstock.bench.verdicts import markdown, verdict
from penstock.errors import PenstockError

LEGEND = """\
Times are in ms, as the client sees them, and include making the change durable. Growth is the ratio
of the means, since those include the rare change that writes the whole configuration anew."""
_LONGEST_S = 3600


@dataclass(frozen=True)
class Cost:
    """The milliseconds of one kind of change, with a tenth of the disks and with all."""

    case: str
    change: str
    disks: tuple[int, int]
    median_ms: tuple[float, float]
    mean_ms: tuple[float, float]
    growth: float
    goal: float
    goal_met: bool


@dataclass(frozen=True)
class ChangeCase:
    """Two targets take turns to change a disk. Their other disks are connected, and idle."""

    name: str
    layout: Literal["pool", "files"]
    disks: int = 1000
    # How often each change is made for each of --runs.
    repeats: int = 60
    # The most growth that counts as the same cost.
    goal: float = 1.25

    @classmethod
    def run(cls, cases: Sequence[Self], context: Context) -> Report:
        costs = [cost for case in cases for cost in _measure(case, context)]
        titles = ["Case", "Change", "Disks", "Median", "Mean", "Growth", "At most"]
        return Report([markdown([titles, *map(_cells, costs)]), LEGEND], {"changes": costs})


def _cells(cost: Cost) -> list[str]:
    pairs = [("{:,}", cost.disks), ("{:.2f}", cost.median_ms), ("{:.2f}", cost.mean_ms)]
    figures = [" and ".join(map(form.format, pair)) for form, pair in pairs]
    return [
        cost.case,
        cost.change,
        *figures,
        f"{cost.growth:.2f}",
        verdict(cost.goal, cost.goal_met),
    ]


def _measure(case: ChangeCase, context: Context) -> Iterator[Cost]:
    counts = case.disks // 10, case.disks
    times_ms: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    sides: list[Disks] = []
    sockets: list[Path] = []

    def take_turns() -> None:
        if tuple(targets.count_started(side.client) for side in sides) != counts:
            raise PenstockError("not all of the disks had started")
        for number, side in interleaved([0, 1], context.runs * case.repeats):
            for change, call in _changes(sides[side], f"new{number}"):
                start = time.perf_counter()
                call()
                times_ms[change][side].append((time.perf_counter() - start) * 1000)

    with naming(case.name), ExitStack() as stack:
        for count in counts:
            context.progress(f"{case.name}  {count:,} disks")
            folder = stack.enter_context(scratch(context.file_dir))
            start = targets.penstockd(context.machine.target_core, f"--state-dir={folder}/state")
            sides.append(Disks(stack.enter_context(start).client, folder, case.layout))
            sockets += sides[-1].populate(count)
        load, core = Load(rate=1, queue_depth=1), context.machine.generator_core
        generator.while_idle(load, sockets, core, _LONGEST_S, take_turns, *ONE_QUEUE)

    for change, (few, many) in times_ms.items():
        medians = statistics.median(few), statistics.median(many)
        means = statistics.mean(few), statistics.mean(many)
        growth = means[1] / means[0]
        yield Cost(
            case.name, change, counts, medians, means, growth, case.goal, growth <= case.goal
        )


def _changes(disks: Disks, name: str) -> Iterator[tuple[str, Callable[[], object]]]:
    """The life of one disk. Only a disk in a pool can be resized or have snapshots."""
    call = disks.client.call
    yield "create", partial(disks.create, name)
    yield "limit", partial(call, "penstock_disk_set_limit", name=name, rw_ios_per_sec=1000)
    if disks.layout == "pool":
        yield "resize", partial(call, "penstock_disk_resize", name=name, add_bytes=DISK_BYTES)
        yield "snapshot", partial(call, "penstock_disk_snapshot", name=name, snapshot="one")
    yield "delete", partial(call, "penstock_disk_delete", name=name, snapshots=True)
