"""`--scale`: shrinks a plan until this host can run it in minutes, and lists each change.

It keeps the plan's shape: the patterns, depths and criteria stay, and ranges keep their steps.
"""

import math
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from penstock import baselines
from penstock.errors import PenstockError
from penstock.host import facts
from penstock.host.facts import Accel, Obstacle
from penstock.plans.vhost import estimates, matrix
from penstock.specs import RATES, Plan, Stack, TargetSpec
from penstock.storage import files
from penstock.util import paths, units

_GUEST_BYTES = {"kvm": 512 * units.MIB, "tcg": 256 * units.MIB}
_LEAST_GUEST_BYTES = 192 * units.MIB
_DISK_BYTES = {"kvm": units.GIB, "tcg": 32 * units.MIB}
# The IOPS that one guest, and all those on one core, keep up. Two cores held 24 emulated guests at
# 480 in all, and were full with 72 at as few as 490.
_GUEST_IOPS = {"kvm": 10_000, "tcg": 100}
_CORE_IOPS = {"kvm": 20_000, "tcg": 240}
# A cgroup deals out whole requests ten times a second, and loses the fractions: 5 IOPS become 3.3.
_CGROUP_STEP_IOPS = 10
_LOW_IOPS = (5, 2, 1)
_RUNTIME_S = 10
# With fewer in a case, the requests at its two ends would count for over half a percent.
_LEAST_IOS = 400
_VM_KEYS = ("fleet.vms", "matrix.vms", "matrix.vms_per_core", "matrix.max_vms", "capacity.max_vms")


@dataclass(frozen=True)
class Means:
    """What a host has to offer."""

    cores: int
    kvm: bool
    memory_bytes: int
    hugepage_bytes: int
    scratch_bytes: int
    obstacle: Callable[[Stack, TargetSpec], Obstacle | None]
    path_bytes: int | None = None
    """The size of `target.path`, if that is on other hosts."""

    @classmethod
    def here(cls) -> "Means":
        return cls(
            cores=len(facts.usable_cores()),
            kvm=facts.kvm_obstacle() is None,
            memory_bytes=facts.available_memory_bytes(),
            hugepage_bytes=facts.free_hugepage_bytes(),
            scratch_bytes=shutil.disk_usage(paths.state_dir()).free,
            obstacle=baselines.obstacle,
        )


class _Draft:
    """A plan on its way down, with the list of what was done to it."""

    def __init__(self, plan: Plan, pinned: Collection[str]) -> None:
        self.plan, self.pinned = plan, pinned
        self.changes: list[str] = []

    def change(self, key: str, new: Any, why: str, show: Callable[[Any], str] = str) -> None:
        name, field = key.split(".")
        table = getattr(self.plan, name)
        if key in self.pinned or (old := getattr(table, field)) == new:
            return
        self.plan = self.plan.model_copy(update={name: table.model_copy(update={field: new})})
        self.changes.append(f"{key}: {show(old)} to {show(new)} ({why})")

    def lower(
        self, key: str, most: int, why: str, show: Callable[[Any], str] = "{:,}".format
    ) -> None:
        name, field = key.split(".")
        if old := getattr(getattr(self.plan, name), field, None):
            self.change(key, min(old, most), why, show)

    @property
    def most_vms(self) -> int:
        """On one host."""
        return math.ceil(max(setup.fleet.vms for setup in matrix.setups(self.plan)) / self.hosts)

    @property
    def hosts(self) -> int:
        return max(1, len(self.plan.hosts))


def shrink(
    plan: Plan, pinned: Collection[str] = (), means: Means | None = None
) -> tuple[Plan, list[str]]:
    """The smaller plan, and each change in words. The dotted keys in `pinned` stay as they are."""
    means = means or Means.here()
    draft = _Draft(plan, pinned)
    if plan.fleet.accel == "kvm" and not means.kvm:
        draft.change("fleet.accel", "tcg", "KVM cannot be used")
    accel: Accel = "kvm" if means.kvm and draft.plan.fleet.accel != "tcg" else "tcg"
    if accel == "tcg" and plan.fleet.setup == "auto":
        draft.change("fleet.setup", "agent", "cloud-init is most of an emulated boot")
    _fit_stacks(draft, means)
    _fit_cores(draft, means, accel)
    _fit_memory(draft, means, accel)
    _fit_disks(draft, means, accel)
    _fit_times(draft, accel, _fit_limit(draft, means, accel))
    return Plan.model_validate(draft.plan.model_dump()), draft.changes


def _listed(values: Collection[object]) -> str:
    return "[" + ", ".join(map(str, values)) + "]"


def _fit_stacks(draft: _Draft, means: Means) -> None:
    stacks = draft.plan.matrix.stack
    blocked = {each: found for each in stacks if (found := means.obstacle(each, draft.plan.target))}
    why = "; ".join(f"{stack}: {obstacle.cause}" for stack, obstacle in blocked.items())
    if stacks and set(stacks) == set(blocked):
        raise PenstockError(f"this host can run none of the plan's stacks ({why})")
    draft.change("matrix.stack", tuple(s for s in stacks if s not in blocked), why, _listed)


def _fit_cores(draft: _Draft, means: Means, accel: Accel) -> None:
    why = f"the host has {units.plural(means.cores, 'core')}"
    most_cores = max(1, means.cores // 2)
    draft.lower("target.cores", most_cores, why)
    if cores := draft.plan.matrix.cores:
        kept = tuple(each for each in cores if each <= most_cores) or (most_cores,)
        draft.change("matrix.cores", kept, why, _listed)
    target_cores = max(draft.plan.matrix.cores or [draft.plan.target.cores])
    guest_cores = max(1, means.cores - target_cores)
    if not set(_VM_KEYS) & set(draft.pinned):
        each = _GUEST_BYTES[accel] + estimates.overhead_bytes(draft.plan.fleet, accel)
        room = _memory_budget(means) // each
        # A search is there to find where the cores give out.
        most = (4 if draft.plan.capacity else 2) * guest_cores
        if room < most:
            most, why = max(1, room), f"{units.format_size(means.memory_bytes)} are available"
        _fit_vms(draft, most, target_cores, why)
    if search := draft.plan.capacity:
        draft.lower("capacity.min_vms", max(1, search.max_vms // 4), "in step with max_vms")
    if accel == "tcg" or draft.most_vms * draft.plan.fleet.vcpus > guest_cores:
        draft.lower("fleet.vcpus", 1, "vCPUs are emulated" if accel == "tcg" else why)


def _fit_vms(draft: _Draft, most: int, target_cores: int, why: str) -> None:
    draft.lower("matrix.vms_per_core", max(1, most // target_cores), why)
    most *= draft.hosts
    draft.lower("fleet.vms", max(most, len(draft.plan.fleet.mix)), why)
    draft.lower("capacity.max_vms", most, why)
    draft.lower("matrix.max_vms", most, why)
    if (counts := draft.plan.matrix.vms) and max(counts) > most:
        steps = dict.fromkeys(math.ceil(each * most / max(counts)) for each in counts)
        draft.change("matrix.vms", tuple(steps), why, _listed)


def _memory_budget(means: Means) -> int:
    return means.memory_bytes * 4 // 5


def _fit_memory(draft: _Draft, means: Means, accel: Accel) -> None:
    vms = draft.most_vms
    wanted = draft.plan.fleet.memory_backing
    if wanted == "memfd" or vms * draft.plan.fleet.memory > means.hugepage_bytes:
        largest = draft.plan.fleet.model_copy(update={"vms": vms})
        room = _memory_budget(means) // vms - estimates.overhead_bytes(largest, accel)
        most = max(_LEAST_GUEST_BYTES, min(_GUEST_BYTES[accel], room - room % (2 * units.MIB)))
        why = f"{units.format_size(means.memory_bytes)} are available for {units.plural(vms, 'VM')}"
        why = why if room < draft.plan.fleet.memory else "fio needs no more"
        draft.lower("fleet.memory", most, why, units.format_size)
    if wanted == "hugepages" and vms * draft.plan.fleet.memory > means.hugepage_bytes:
        why = f"{units.format_size(means.hugepage_bytes)} of hugepages are free"
        draft.change("fleet.memory_backing", "auto", why)


def _fit_disks(draft: _Draft, means: Means, accel: Accel) -> None:
    target, why = draft.plan.target, "to fill the disks quickly"
    room = means.memory_bytes // 8 if target.backend == "malloc" else means.scratch_bytes
    if target.path:
        room = means.path_bytes or files.size_of(target.path)
        draft.change("matrix.divide", False, why)
    # A mix of splits and volumes takes up to twice its disks' size, and a pool a little more.
    share = room // 3 // draft.most_vms // units.MIB * units.MIB
    most = max(units.MIB, min(_DISK_BYTES[accel], share))
    draft.lower("fleet.disk_size", most, why, units.format_size)


def _fit_limit(draft: _Draft, means: Means, accel: Accel) -> int | None:
    """Returns the lowest rate that a guest is held to, in IOPS."""
    if not (limit := draft.plan.limit):
        return None
    most = min(_GUEST_IOPS[accel], _CORE_IOPS[accel] * means.cores // draft.most_vms)
    most = most - most % _CGROUP_STEP_IOPS or next((low for low in _LOW_IOPS if low <= most), 1)
    why = f"what {units.plural(draft.most_vms, 'VM')} can sustain under {accel.upper()}"
    lowers = any(f"limit.{key}" not in draft.pinned for key in limit.rates())
    if most < _CGROUP_STEP_IOPS and limit.where == "guest" and lowers:
        least = f"a cgroup holds no rate under {_CGROUP_STEP_IOPS} IOPS"
        if "limit.where" in draft.pinned or draft.plan.baseline_stacks():
            most, why = _CGROUP_STEP_IOPS, f"{least}, but {why} is {most}"
        else:
            draft.change("limit.where", "target", least)
    block_size = min(int(load.options["bs"]) for load in matrix.loads(draft.plan))
    per_io = {key: 1 if key.endswith("iops") else block_size for key in RATES}
    before = min(rate / per_io[key] for key, rate in limit.rates().items())
    for key in RATES:
        show = "{:,}".format if per_io[key] == 1 else lambda rate: f"{units.format_size(rate)}/s"
        draft.lower(f"limit.{key}", most * per_io[key], why, show)
    after = min(rate / per_io[key] for key, rate in (draft.plan.limit or limit).rates().items())
    # At a fixed depth, the wait for the limit grows as the limit falls.
    criteria, why = draft.plan.criteria, "in step with the limit"
    if criteria.p99:
        draft.change("criteria.p99", round(criteria.p99 * before / after), why, "{:,} µs".format)
    if criteria.min_iops:
        draft.lower("criteria.min_iops", max(1, int(criteria.min_iops * after / before)), why)
    return math.ceil(after)


def _fit_times(draft: _Draft, accel: Accel, limit_iops: int | None) -> None:
    why, show = "for a short run", "{} s".format
    runtime_s = max(_RUNTIME_S, math.ceil(_LEAST_IOS / limit_iops) if limit_iops else 0)
    # Emulated guests start their jobs seconds apart.
    draft.lower("load.ramp", max(2, draft.most_vms // 2 if accel == "tcg" else 0), why, show)
    draft.lower("load.runtime", runtime_s, why, show)
    if draft.plan.load.precondition == "steady":
        draft.lower("load.settle", _RUNTIME_S, why, show)
    draft.lower("matrix.repeats", 1, why)
