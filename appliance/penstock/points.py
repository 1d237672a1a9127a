"""Groups a run's measurements into points.

A `Case` is one repeat. A `Point` holds all the repeats that have the same parameters, and is what
the manual and the report call a case. A repeat from which a guest dropped out is counted and named,
but is in none of the figures.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple, TypeVar

from penstock.results.models import BdevCase, Case, GuestCase, Results, Totals
from penstock.specs import VhostPlan
from penstock.util import histograms, units
from penstock.util.histograms import Histogram

_Item = TypeVar("_Item")
_Key = TypeVar("_Key")


class Parameters(NamedTuple):
    """What the repeats of a case have in common. The fields are the first columns of the CSV."""

    stack: str
    cores: int
    disks: int
    """The number of VMs, or of drives or connections in a case without guests."""
    pattern: str
    block_size: int
    depth: int
    limit: str
    tenant: str = ""
    beside: str = ""
    """What the other tenants did, as far as the plan varied it."""

    def columns(self) -> dict[str, str | int]:
        """The fields by name. Only a tenant has the last two."""
        return dict(list(self._asdict().items())[: None if self.tenant else -2])


@dataclass(frozen=True)
class Point:
    """The repeats of one case."""

    setup: Parameters
    repeats: Sequence[Case]

    @property
    def guest_cases(self) -> list[GuestCase]:
        """The repeats, if they have guests."""
        return [case for case in self.repeats if isinstance(case, GuestCase)]

    @property
    def noun(self) -> str:
        """What `setup.disks` counts."""
        if isinstance(first := self.repeats[0], GuestCase):
            return "VM"
        return "connection" if first.connections else "drive"

    @property
    def iops_per_core(self) -> float | None:
        """Over a fabric, the IOPS for each busy core of the target's host."""
        iops, cores = self.iops, self.host_cpu
        return iops / cores if self.noun == "connection" and iops and cores else None

    @cached_property
    def completed(self) -> list[Totals]:
        """The totals of each repeat from which no guest dropped out."""
        return [case.totals for case in self.repeats if case.is_whole]

    @cached_property
    def alone(self) -> Totals | None:
        """A tenant's figures while the others were idle, over the same repeats."""
        runs = [case.alone for case in self.guest_cases if case.alone and case.is_whole]
        if not runs:
            return None
        totals = Totals.of([flow for samples in runs for each in samples for flow in each.flows])
        totals.iops, totals.bytes_per_s = totals.iops / len(runs), totals.bytes_per_s / len(runs)
        return totals

    @property
    def dropped(self) -> list[str]:
        return list(dict.fromkeys(sample.vm for case in self.repeats for sample in case.dropped))

    @property
    def iops(self) -> float | None:
        return self.mean(lambda each: each.iops)

    @property
    def iops_range(self) -> tuple[float, float] | None:
        """The slowest and the fastest repeat, if there are several."""
        runs = [each.iops for each in self.completed]
        return (min(runs), max(runs)) if len(runs) > 1 else None

    @property
    def bytes_per_s(self) -> float | None:
        return self.mean(lambda each: each.bytes_per_s)

    @property
    def mean_us(self) -> float | None:
        """The mean latency over all requests, so a fast repeat weighs more."""
        total = sum(each.iops for each in self.completed)
        return sum(each.mean_us * each.iops for each in self.completed) / total if total else None

    @cached_property
    def histogram(self) -> Histogram:
        return histograms.merge(each.histogram for each in self.completed)

    def percentile_us(self, percent: float) -> float | None:
        return histograms.percentile_us(self.histogram, percent)

    @property
    def host_cpu(self) -> float | None:
        return self.mean(lambda each: each.cpu.host_cores if each.cpu else None)

    @property
    def target_cpu(self) -> float | None:
        return self.mean(lambda each: each.cpu.target_cores if each.cpu else None)

    def cost_ns(self, field: str) -> float | None:
        """The mean of `submit_ns`, `complete_ns` or `cpu_ns`."""
        return self.mean(lambda each: getattr(each, field))

    @property
    def worst_deviation_percent(self) -> float | None:
        """The deviation of the guest that was furthest from its limit in any repeat."""
        every = (percent for case in self.guest_cases for percent in deviations(case))
        return max(every, key=abs, default=None)

    def mean(self, figure: Callable[[Totals], float | None]) -> float | None:
        figures = [value for each in self.completed if (value := figure(each)) is not None]
        return fmean(figures) if figures else None


def deviations(case: GuestCase) -> list[float]:
    """How far each limited guest was from its limit, in percent."""
    return [rate.deviation_percent for rate in map(case.binding_rate, case.samples) if rate]


def of(results: Results) -> list[Point]:
    """The points of a run, in the order in which they first ran."""
    by_setup = group_by(results.all_cases, lambda case: setup_of(case, results.plan))
    return [Point(setup, cases) for setup, cases in by_setup.items()]


def setup_of(case: Case, plan: VhostPlan) -> Parameters:
    load = case.pattern, case.block_size, case.queue_depth
    if isinstance(case, BdevCase):
        return Parameters(case.engine, case.cores, case.connections or case.drives, *load, "")
    limit = plan.matrix.limit.describe(case.limit) if case.limit else ""
    fleet = case.stack, case.target_cores, case.vms
    return Parameters(*fleet, *load, limit, case.tenant or "", case.beside)


def group_by(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    """Group items by key. The groups and their items keep the order in which they came."""
    groups: dict[_Key, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def describe(point: Point, leave_out: Iterable[str] = ()) -> str:
    """Describe a point's setup in words, without the fields in `leave_out`."""
    setup = point.setup
    words = {
        "tenant": setup.tenant,
        "stack": short_stack(setup.stack),
        "cores": units.plural(setup.cores, "core"),
        "disks": units.plural(setup.disks, point.noun),
        "pattern": setup.pattern,
        "block_size": units.format_size(setup.block_size),
        "depth": f"depth {setup.depth}",
    }
    clauses = {
        "": ", ".join(text for field, text in words.items() if text and field not in leave_out),
        "limit": setup.limit and f"limit: {setup.limit}",
        "beside": setup.beside and f"beside {setup.beside}",
    }
    return "; ".join(text for field, text in clauses.items() if text and field not in leave_out)


def short_stack(stack: str) -> str:
    """Abbreviate a mix of many stacks, whose name is too long for a table or a legend."""
    count = stack.count(" + ") + 1
    return f"mix of {count}" if count > 2 else stack
