"""Expands a plan's [load], its tenants and its limits into the loads to run on each fleet."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from penstock.load import fio_loads, job_files
from penstock.load.fio_loads import FioLoad
from penstock.specs import MAX_LOADS, Conflict, LimitSpec, LoadSpec, TenantSpec, VhostPlan
from penstock.util import units

_LISTS = ("pattern", "block_size", "queue_depth")


@dataclass(frozen=True)
class Part:
    """What the guests of one tenant do in a load. A plan without tenants has one part."""

    tenant: TenantSpec
    guests: slice
    """Its guests among those of the fleet."""
    fio: FioLoad
    limit: LimitSpec | None
    title: str
    """The pattern and the depth, and the block size if the tenant has several."""
    swept: str
    """What the matrix has put into the limit."""

    def __str__(self) -> str:
        return " ".join(filter(None, (self.tenant.name, self.title, self.swept)))


@dataclass(frozen=True)
class Round:
    """One run of fio. The guests of the parts that it leaves out are idle."""

    purpose: Literal["measured", "alone", "control"]
    parts: Sequence[Part]

    def start_s(self, part: Part) -> int:
        """A tenant starts late only beside the others."""
        return part.tenant.start if self.purpose == "measured" else 0

    @property
    def ramp_s(self) -> int:
        return max(part.fio.ramp_s for part in self.parts)

    @property
    def runtime_s(self) -> int | None:
        """How long it goes on after the ramp, or None if it runs until its work is done."""
        times = [part.fio.runtime_s or 0 for part in self.parts]
        return max(times) if all(times) else None

    def __str__(self) -> str:
        what, first = " + ".join(map(str, self.parts)), self.parts[0]
        if self.runtime_s:
            what += f" for {self.ramp_s + self.runtime_s} s"
        if self.purpose == "measured" and first.tenant.name:
            return what
        is_limited = first.limit and self.purpose != "control"
        how = f"limited to {first.limit}" if is_limited else "without a limit"
        return f"{what}, {'alone' if self.purpose == 'alone' else how}"


@dataclass(frozen=True)
class Load:
    """What all tenants do at the same time, once."""

    parts: Sequence[Part]
    repeat: int
    also_alone: bool

    @property
    def writes(self) -> bool:
        return any(part.fio.writes for part in self.parts)

    def rounds(self) -> list[Round]:
        """All tenants together, then each alone, and then each alone without its rates."""
        limited = [it for it in self.parts if it.limit and it.limit.control and it.limit.rates()]
        return [
            Round("measured", self.parts),
            *(Round("alone", [part]) for part in self.parts if self.also_alone),
            *(Round("control", [part]) for part in limited),
        ]

    def beside(self, part: Part) -> str:
        """What the other tenants do, as far as the plan varies it."""
        others = (it for it in self.parts if it is not part and (it.title or it.swept))
        return " + ".join(map(str, others))

    def __str__(self) -> str:
        again = f", repeat {self.repeat}" if self.repeat > 1 else ""
        return " + ".join(map(str, self.parts)) + again


def expand(plan: VhostPlan) -> list[Load]:
    """List the loads with their repeats.

    The tenants go through the lists of the plan's [load] in step, and through every combination of
    their own lists.
    """
    tenants, found = plan.tenants(), dict[tuple[str, ...], tuple[Part, ...]]()
    ends = list(itertools.accumulate(tenant.vms for tenant in plan.tenant))
    guests = [slice(*pair) for pair in itertools.pairwise([0, *ends])] or [slice(None)]
    for shared in _single_loads(plan.load):
        choices = [_parts(plan, *each, shared) for each in zip(tenants, guests, strict=True)]
        _check_count(len(found) + math.prod(map(len, choices)))
        for parts in itertools.product(*choices):
            found.setdefault(tuple(map(str, parts)), parts)
    # A tenant that always runs the same load is known by its name.
    by_tenant = zip(*found.values(), strict=True)
    is_constant = [bool(plan.tenant) and len({it.title for it in own}) == 1 for own in by_tenant]
    also_alone, loads = plan.matrix.alone and len(tenants) > 1, []
    for parts in found.values():
        named = [replace(p, title="") if c else p for p, c in zip(parts, is_constant, strict=True)]
        loads += [Load(named, repeat, also_alone) for repeat in range(1, plan.matrix.repeats + 1)]
    return loads


def fills(plan: VhostPlan) -> list[tuple[slice, int]]:
    """Each tenant's guests, and how often their disks are filled after the boot."""
    loads, keeps_data = expand(plan), plan.target.backend != "null"
    readers = {part.tenant.name for load in loads for part in load.parts if part.fio.reads}
    return [
        (part.guests, plan.load.fills(reads=keeps_data and part.tenant.name in readers))
        for part in loads[0].parts
    ]


def spares_data(plan: VhostPlan) -> bool:
    """Whether only blank disks may be filled, because the plan only reads the user's drives."""
    is_users = any(not drive.startswith("memory:") for drive in plan.target.drives)
    only_reads = plan.load.precondition == "auto" and not any(it.writes for it in expand(plan))
    return is_users and only_reads


def may_fill(plan: VhostPlan) -> bool:
    """Whether any disk may be filled. It reads no job file, as other hosts do not have those."""
    specs = [tenant.load.over(plan.load) for tenant in plan.tenants()]
    reads = any(spec.job_file or set(spec.pattern) - {"write", "randwrite"} for spec in specs)
    return plan.load.fills(reads=reads) > 0


def complete(plan: VhostPlan) -> VhostPlan:
    """Check the plan's job files and its number of loads. Raises `Conflict`.

    A plan without tenants takes the times of its job file, unless it sets its own.
    """
    files = {f"tenant.{index}.load": each.load.job_file for index, each in enumerate(plan.tenant)}
    for table, file in {"load": plan.load.job_file, **files}.items():
        if file and not file.is_file():
            raise Conflict(f"{table}.job_file", f"{file} is not a file")
    if plan.load.job_file:
        plan = plan.model_copy(update={"load": job_files.with_times(plan.load)})
    for load in expand(plan):
        for index, part in enumerate(load.parts if plan.tenant[1:] else ()):
            if not part.fio.runtime_s:
                raise Conflict(
                    f"tenant.{index}.load.job_file",
                    f"job {part.fio.name} ends when its work is done, but tenants must run for "
                    "the same time to be compared; add time_based to it",
                )
    return plan


def jobs(plan: VhostPlan) -> dict[str, str]:
    """The options that are sent for each job of the user's files, by the job's name."""
    return {
        f"{part.fio.name} of {part.tenant.name}".removesuffix(" of "): part.fio.describe()
        for load in expand(plan)
        for part in load.parts
        if part.tenant.load.job_file or plan.load.job_file
    }


def _check_count(count: int) -> None:
    if count > MAX_LOADS:
        raise Conflict("load", f"the lists make over {MAX_LOADS:,} loads; list fewer values")


def _single_loads(spec: LoadSpec) -> Iterator[LoadSpec]:
    """Yield the spec with each combination of one pattern, one block size and one depth."""
    lists = [dict.fromkeys(getattr(spec, key)) for key in _LISTS]
    _check_count(math.prod(map(len, lists)))
    for values in itertools.product(*lists):
        yield spec.model_copy(update={key: (it,) for key, it in zip(_LISTS, values, strict=True)})


def _parts(plan: VhostPlan, tenant: TenantSpec, guests: slice, shared: LoadSpec) -> list[Part]:
    spec, limits = tenant.load.over(shared), plan.limits_of(tenant)
    if spec.job_file:
        loads = job_files.loads(spec, limited=any(limits))
    else:
        loads = [
            fio_loads.of_pattern(spec, each.pattern[0], each.queue_depth[0], each.block_size[0])
            for each in _single_loads(spec)
        ]
    _check_count(len(loads) * len(limits))
    has_sizes = len(set(tenant.load.over(plan.load).block_size)) > 1

    def part(load: FioLoad, limit: LimitSpec | None) -> Part:
        size = f" of {units.format_size(load.block_size)}" if has_sizes else ""
        title = f"{load.name}{size} at depth {load.queue_depth}"
        swept = f"({plan.matrix.limit.describe_swept(limit)})" if limit and limits[1:] else ""
        return Part(tenant, guests, load, limit, title, swept)

    return list(itertools.starmap(part, itertools.product(loads, limits)))
