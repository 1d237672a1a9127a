"""A run's cases, with the repeats of each gathered into one point.

A repeat in which a guest dropped out is counted and named, and is in none of a point's figures.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple, TypeVar

from penstock.results import BdevCase, Case, Results
from penstock.util import histograms, units
from penstock.util.histograms import Histogram

_Item = TypeVar("_Item")
_Key = TypeVar("_Key")


class Setup(NamedTuple):
    """All that repeats have in common."""

    stack: str
    cores: int
    disks: int
    """VMs, or the drives or connections of a case without them."""
    pattern: str
    block_size: int
    depth: int
    limit: str


@dataclass(frozen=True)
class Point:
    """The repeats of one case."""

    setup: Setup
    repeats: Sequence[Case | BdevCase]

    @property
    def cases(self) -> list[Case]:
        """The repeats, if they have guests."""
        return [each for each in self.repeats if isinstance(each, Case)]

    @property
    def noun(self) -> str:
        """What `setup.disks` counts."""
        first = self.repeats[0]
        return "VM" if isinstance(first, Case) else "connection" if first.connections else "drive"

    @property
    def iops_per_core(self) -> float | None:
        """Over a fabric: for each busy core of the target's host."""
        iops, cores = self.iops, self.host_cpu
        return iops / cores if self.noun == "connection" and iops and cores else None

    @property
    def whole(self) -> list[Case | BdevCase]:
        """The repeats that every guest saw through."""
        return [each for each in self.repeats if not (isinstance(each, Case) and each.dropped)]

    @property
    def dropped(self) -> list[str]:
        return list(dict.fromkeys(sample.vm for case in self.cases for sample in case.dropped))

    @property
    def iops(self) -> float | None:
        return self.mean(lambda each: each.iops)

    @property
    def iops_range(self) -> tuple[float, float] | None:
        """The slowest and the fastest repeat, if there are several."""
        runs = [each.iops for each in self.whole]
        return (min(runs), max(runs)) if len(runs) > 1 else None

    @property
    def bytes_per_s(self) -> float | None:
        return self.mean(lambda each: each.bytes_per_s)

    @property
    def mean_us(self) -> float | None:
        """Over all requests, so a fast repeat weighs more."""
        total = sum(each.iops for each in self.whole)
        return sum(each.mean_us * each.iops for each in self.whole) / total if total else None

    @cached_property
    def histogram(self) -> Histogram:
        return histograms.merge(each.histogram for each in self.whole)

    def percentile_us(self, percent: float) -> float | None:
        return histograms.percentile_us(self.histogram, percent)

    @property
    def host_cpu(self) -> float | None:
        return self.mean(lambda each: each.cpu.host_cores if each.cpu else None)

    @property
    def target_cpu(self) -> float | None:
        return self.mean(lambda each: each.cpu.target_cores if each.cpu else None)

    def cost_ns(self, field: str) -> float | None:
        """One of the CPU times of a `BdevCase`."""
        return self.mean(lambda each: getattr(each, field, None))

    @property
    def worst_deviation_percent(self) -> float | None:
        """Of the guest that was furthest from its limit in any repeat."""
        return max((off for case in self.cases for off in deviations(case)), key=abs, default=None)

    def mean(self, figure: Callable[[Case | BdevCase], float | None]) -> float | None:
        figures = [value for each in self.whole if (value := figure(each)) is not None]
        return fmean(figures) if figures else None


def deviations(case: Case) -> list[float]:
    """How far each limited guest was from its limit, in percent."""
    return [held.deviation_percent for held in map(case.allowance, case.samples) if held]


def of(results: Results) -> list[Point]:
    """In the order in which they first ran."""
    every: list[Case | BdevCase] = [*results.cases, *results.bdev_cases]
    gathered = gather(every, lambda case: setup_of(case, results))
    return [Point(setup, repeats) for setup, repeats in gathered.items()]


def setup_of(case: Case | BdevCase, results: Results) -> Setup:
    """What the case was run with."""
    load = case.pattern, case.block_size, case.queue_depth
    if isinstance(case, BdevCase):
        return Setup(case.engine, case.cores, case.connections or case.drives, *load, "")
    cores = case.target_cores or len(results.environment.target_cores)
    return Setup(case.stack, cores, case.vms, *load, _limit_in_words(case))


def gather(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    """Items by key, both in their first order."""
    gathered: dict[_Key, list[_Item]] = {}
    for item in items:
        gathered.setdefault(key(item), []).append(item)
    return gathered


def describe(point: Point, leave_out: Iterable[str] = ()) -> str:
    """A point's setup in words, without the fields named."""
    setup = point.setup
    words = {
        "stack": short_stack(setup.stack),
        "cores": units.plural(setup.cores, "core"),
        "disks": units.plural(setup.disks, point.noun),
        "pattern": setup.pattern,
        "block_size": units.format_size(setup.block_size),
        "depth": f"depth {setup.depth}",
    }
    return ", ".join(text for field, text in words.items() if field not in leave_out)


def short_stack(stack: str) -> str:
    """A mix of many stacks is too long for a table or a legend."""
    count = stack.count(" + ") + 1
    return f"mix of {count}" if count > 2 else stack


def _limit_in_words(case: Case) -> str:
    if not case.limit:
        return f"{case.limit_iops:,} IOPS" if case.limit_iops else ""
    return ", ".join(
        f"{rate:,} {key.replace('_', ' ').replace('iops', 'IOPS')}"
        if key.endswith("iops")
        else f"{units.format_size(rate)}/s {key.rpartition('_')[0]}".strip()
        for key, rate in case.limit.rates().items()
    )
