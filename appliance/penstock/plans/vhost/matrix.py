"""Expands a plan's [matrix] and [load] into the fleets to boot, and the loads to run on each."""

import bisect
import itertools
from dataclasses import dataclass

from penstock.fleets.layout import Setup
from penstock.load import fio, fio_jobs, job_files
from penstock.specs import FleetSpec, VhostPlan, writes
from penstock.storage import files
from penstock.util import units
from penstock.vm import fleet_storage


@dataclass(frozen=True)
class Load:
    """One job, to be run once on every guest of a fleet."""

    name: str
    options: fio_jobs.Options
    repeat: int

    @property
    def queue_depth(self) -> int:
        return int(self.options["iodepth"])

    @property
    def block_size(self) -> int:
        return int(self.options["bs"])

    @property
    def writes(self) -> bool:
        return writes(self.options["rw"])

    def __str__(self) -> str:
        again = f", repeat {self.repeat}" if self.repeat > 1 else ""
        return f"{self.name} at depth {self.queue_depth}{again}"


@dataclass(frozen=True)
class Step:
    setup: Setup
    load: Load

    def __str__(self) -> str:
        return f"{self.setup}, {self.load}"


def setups(plan: VhostPlan) -> list[Setup]:
    """Combine each stack with each number of cores and of VMs. A search gets its most VMs."""
    found = []
    for stack, cores in itertools.product(
        dict.fromkeys(plan.matrix.stack or [plan.fleet.stack]),
        dict.fromkeys(plan.matrix.cores or [plan.target.cores]),
    ):
        target = plan.target.model_copy(update={"cores": cores})
        for vms in dict.fromkeys(_vm_counts(plan, cores)):
            fleet = plan.fleet.model_copy(update={"stack": stack, "vms": vms})
            setup = Setup(fleet, target)
            found.append(setup if plan.hosts else divide_path(plan, setup))
    return found


def divide_path(plan: VhostPlan, setup: Setup) -> Setup:
    """With `matrix.divide`, give the fleet the largest disks that fit on this host's path."""
    if not (plan.matrix.divide and setup.target.path):
        return setup

    def with_disks(mebibytes: int) -> FleetSpec:
        return setup.fleet.model_copy(update={"disk_size": mebibytes * units.MIB})

    path_bytes = files.size_of(setup.target.path)
    sizes = range(1, path_bytes // units.MIB + 1)
    most = bisect.bisect(sizes, path_bytes, key=lambda n: fleet_storage.needed_bytes(with_disks(n)))
    return Setup(with_disks(max(1, most)), setup.target)


def _vm_counts(plan: VhostPlan, cores: int) -> tuple[int, ...]:
    if plan.capacity:
        return (plan.capacity.max_vms,)
    if per_core := plan.matrix.vms_per_core:
        vms = per_core * cores * max(1, len(plan.hosts))
        return (min(vms, plan.matrix.max_vms or vms),)
    return plan.matrix.vms or (plan.fleet.vms,)


def loads(plan: VhostPlan) -> list[Load]:
    """List each pattern at each depth, or each job of the user's file, with its repeats."""
    spec = plan.load
    if spec.job_file:
        timed = fio.load_options(spec, "read", 1)
        jobs = [
            (job.name, {**timed, **job.options})
            for job in job_files.read(spec.job_file, limited=plan.limit is not None)
        ]
    else:
        jobs = [
            (pattern, dict(fio.load_options(spec, pattern, depth)))
            for pattern, depth in dict.fromkeys(itertools.product(spec.pattern, spec.queue_depth))
        ]
    repeats = range(1, plan.matrix.repeats + 1)
    return [Load(name, options, repeat) for name, options in jobs for repeat in repeats]
