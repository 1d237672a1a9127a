"""The rules by which `--scale` shrinks a plan with guests until it runs in minutes."""

import math
import shutil
from typing import Self

from pydantic import BaseModel

from penstock import baselines
from penstock.errors import PenstockError
from penstock.fleets import drives
from penstock.host import facts, topology
from penstock.host.facts import Accel, Obstacle
from penstock.plans.scaler import Scaler
from penstock.plans.vhost import estimates, limit_scaling, matrix
from penstock.specs import Stack, VhostPlan
from penstock.util import paths, units

_GUEST_BYTES = {"kvm": 512 * units.MIB, "tcg": 256 * units.MIB}
_MIN_GUEST_BYTES = 192 * units.MIB
_CLOUD_IMAGE_BYTES = units.GIB
_DISK_BYTES = {"kvm": units.GIB, "tcg": 32 * units.MIB}
# These are the IOPS that one guest can sustain, and that all the guests on one core can. Two cores
# sustain 24 emulated guests at 30 IOPS, and 72 at 10 IOPS with a tenth of their time to spare.
_GUEST_IOPS = {"kvm": 10_000, "tcg": 100}
_CORE_IOPS = {"kvm": 20_000, "tcg": 360}
_RUNTIME_S = 10
# With fewer requests in a case, its first and last would count for over half a percent.
_MIN_IOS = 400
_VM_KEYS = (".vms", ".vms_per_core", ".max_vms")


class Resources(BaseModel):
    cores: int
    kvm: bool
    memory_bytes: int
    hugepage_bytes: int
    storage_bytes: int
    """The size of the named drives, or else the free space for a scratch file."""
    obstacles: dict[Stack, Obstacle] = {}

    @classmethod
    def here(cls, plan: VhostPlan) -> Self:
        sizes = [drive.size_bytes for drive in drives.describe(plan.target) if drive.size_bytes]
        free_bytes = shutil.disk_usage(paths.state_dir()).free
        found = {stack: baselines.obstacle(stack, plan.target) for stack in plan.matrix.stack}
        return cls(
            cores=len(topology.here().cpus),
            kvm=facts.kvm_obstacle() is None,
            memory_bytes=facts.available_memory_bytes(),
            hugepage_bytes=facts.free_hugepage_bytes(plan.fleet.page_size),
            storage_bytes=min(sizes) * len(sizes) if sizes else free_bytes,
            obstacles={stack: why for stack, why in found.items() if why},
        )

    @property
    def memory_budget_bytes(self) -> int:
        return self.memory_bytes * 4 // 5


def fit(scaler: Scaler[VhostPlan], host: Resources) -> None:
    """Shrink a plan to a host. With several hosts, `host` is the least that any of them has.

    The plan keeps its shape: patterns, depths and criteria stay, and ranges keep their steps.
    """
    if scaler.plan.fleet.accel == "kvm" and not host.kvm:
        scaler.set("fleet.accel", "tcg", "KVM cannot be used")
    accel: Accel = "kvm" if host.kvm and scaler.plan.fleet.accel != "tcg" else "tcg"
    if accel == "tcg" and scaler.plan.fleet.setup == "auto" and not scaler.plan.fleet.image:
        scaler.set("fleet.setup", "agent", "cloud-init is most of an emulated boot")
    _fit_stacks(scaler, host)
    _fit_cores(scaler, host, accel)
    _fit_memory(scaler, host, accel)
    _fit_disks(scaler, host, accel)
    _fit_times(scaler, accel, _fit_limits(scaler, host, accel))


def _vms_per_host(plan: VhostPlan) -> int:
    return math.ceil(max(each.fleet.vms for each in matrix.setups(plan)) / max(1, len(plan.hosts)))


def _fit_stacks(scaler: Scaler[VhostPlan], host: Resources) -> None:
    stacks, blocked = scaler.plan.matrix.stack, host.obstacles
    why = "; ".join(f"{stack}: {blocked[stack].cause}" for stack in stacks if stack in blocked)
    if not (kept := tuple(stack for stack in stacks if stack not in blocked)) and stacks:
        raise PenstockError(f"this host can run none of the plan's stacks ({why})")
    scaler.set("matrix.stack", kept, why)


def _fit_cores(scaler: Scaler[VhostPlan], host: Resources, accel: Accel) -> None:
    why = f"the host has {units.plural(host.cores, 'core')}"
    most_cores = max(1, host.cores // 2)
    scaler.cap("target.cores", most_cores, why)
    if cores := scaler.plan.matrix.cores:
        kept = tuple(each for each in cores if each <= most_cores) or (most_cores,)
        scaler.set("matrix.cores", kept, why)
    target_cores = max(scaler.plan.matrix.cores or [scaler.plan.target.cores])
    guest_cores = max(1, host.cores - target_cores)
    if not any(key.endswith(_VM_KEYS) for key in scaler.pinned):
        each = _GUEST_BYTES[accel] + estimates.overhead_bytes(scaler.plan.fleet, accel)
        room = host.memory_budget_bytes // each
        # A search is meant to find where the cores run out, and tenants are meant to contend.
        most = (4 if scaler.plan.capacity or scaler.plan.tenant else 2) * guest_cores
        if room < most:
            most, why = max(1, room), f"{units.format_size(host.memory_bytes)} are available"
        _fit_vms(scaler, most, target_cores, why)
    if search := scaler.plan.capacity:
        scaler.cap("capacity.min_vms", max(1, search.max_vms // 4), "in step with max_vms")
    if accel == "tcg" or _vms_per_host(scaler.plan) * scaler.plan.fleet.vcpus > guest_cores:
        scaler.cap("fleet.vcpus", 1, "vCPUs are emulated" if accel == "tcg" else why)


def _fit_vms(scaler: Scaler[VhostPlan], most: int, target_cores: int, why: str) -> None:
    scaler.cap("matrix.vms_per_core", max(1, most // target_cores), why)
    most *= max(1, len(scaler.plan.hosts))
    total = sum(tenant.vms for tenant in scaler.plan.tenant)
    for tenant in scaler.plan.tenant if total > most else ():
        scaler.set("fleet.vms", 1, "the tenants have their own numbers")
        scaler.cap(f"tenant.{tenant.name}.vms", max(1, tenant.vms * most // total), why)
    scaler.cap("fleet.vms", max(most, len(scaler.plan.fleet.mix)), why)
    scaler.cap("capacity.max_vms", most, why)
    scaler.cap("matrix.max_vms", most, why)
    if (counts := scaler.plan.matrix.vms) and max(counts) > most:
        steps = dict.fromkeys(math.ceil(each * most / max(counts)) for each in counts)
        scaler.set("matrix.vms", tuple(steps), why)


def _fit_memory(scaler: Scaler[VhostPlan], host: Resources, accel: Accel) -> None:
    vms = _vms_per_host(scaler.plan)
    wanted = scaler.plan.fleet.memory_backing
    if wanted == "memfd" or vms * scaler.plan.fleet.memory > host.hugepage_bytes:
        largest = scaler.plan.fleet.model_copy(update={"vms": vms})
        room = host.memory_budget_bytes // vms - estimates.overhead_bytes(largest, accel)
        most = max(_MIN_GUEST_BYTES, min(_GUEST_BYTES[accel], room - room % (2 * units.MIB)))
        why = f"{units.format_size(host.memory_bytes)} are available for {units.plural(vms, 'VM')}"
        why = why if room < scaler.plan.fleet.memory else "fio needs no more"
        scaler.cap("fleet.memory", _CLOUD_IMAGE_BYTES if scaler.plan.fleet.image else most, why)
    if wanted == "hugepages" and vms * scaler.plan.fleet.memory > host.hugepage_bytes:
        why = f"{units.format_size(host.hugepage_bytes)} of hugepages are free"
        scaler.set("fleet.memory_backing", "auto", why)
    if scaler.plan.fleet.memory % scaler.plan.fleet.page_size:
        scaler.set("fleet.page_size", 2 * units.MIB, "the guests are smaller than a page")


def _fit_disks(scaler: Scaler[VhostPlan], host: Resources, accel: Accel) -> None:
    target, why = scaler.plan.target, "to fill the disks quickly"
    room = host.memory_bytes // 8 if target.backend == "malloc" else host.storage_bytes
    if target.drives:
        scaler.set("matrix.divide", False, why)
    # A mix of splits and volumes takes up to twice its disks' size, and a pool a little more.
    parts = max(_vms_per_host(scaler.plan), len(target.drives))
    share = room // 3 // parts // units.MIB * units.MIB
    most = max(units.MIB, min(_DISK_BYTES[accel], share))
    scaler.cap("fleet.disk_size", most, why)


def _fit_limits(scaler: Scaler[VhostPlan], host: Resources, accel: Accel) -> int | None:
    """Lower the limits to what the guests can reach. Returns the lowest rate, in IOPS."""
    vms = _vms_per_host(scaler.plan)
    most = min(_GUEST_IOPS[accel], _CORE_IOPS[accel] * host.cores // vms)
    why = f"what {units.plural(vms, 'VM')} can sustain under {accel.upper()}"
    return limit_scaling.fit(scaler, most, vms, why)


def _fit_times(scaler: Scaler[VhostPlan], accel: Accel, limit_iops: int | None) -> None:
    why = "for a short run"
    runtime_s = max(_RUNTIME_S, math.ceil(_MIN_IOS / limit_iops) if limit_iops else 0)
    # Emulated guests start their jobs seconds apart.
    scaler.cap("load.ramp", max(2, _vms_per_host(scaler.plan) // 4 if accel == "tcg" else 0), why)
    last_s = max(tenant.start for tenant in scaler.plan.tenants())
    for tenant in scaler.plan.tenant if last_s else ():
        scaler.cap(f"tenant.{tenant.name}.start", -(-tenant.start * _RUNTIME_S // last_s), why)
    last_s = max(tenant.start for tenant in scaler.plan.tenants())
    scaler.cap("load.runtime", last_s + runtime_s, why)
    if scaler.plan.load.precondition == "steady":
        scaler.cap("load.settle", _RUNTIME_S, why)
    scaler.cap("matrix.repeats", 1, why)
