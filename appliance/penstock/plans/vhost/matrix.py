"""What a plan amounts to: the fleets to boot, and the loads to run on each.

Every load and repeat that can share a fleet does, because booting is the slow part.
"""

import bisect
import itertools
from dataclasses import dataclass

from penstock.fleets.setups import Setup
from penstock.load import fio, job_files
from penstock.specs import FleetSpec, Plan
from penstock.storage import files
from penstock.util import units
from penstock.vm import fleet_storage


@dataclass(frozen=True)
class Load:
    """One job, to be run once on every guest of a fleet."""

    name: str
    options: fio.Options
    repeat: int

    @property
    def queue_depth(self) -> int:
        return int(self.options["iodepth"])

    @property
    def writes(self) -> bool:
        return self.options["rw"] not in ("read", "randread")

    def __str__(self) -> str:
        again = f", repeat {self.repeat}" if self.repeat > 1 else ""
        return f"{self.name} at depth {self.queue_depth}{again}"


def setups(plan: Plan) -> list[Setup]:
    """Each stack with each number of cores and of VMs. For a search, with the most VMs."""
    found = []
    for stack, cores in itertools.product(
        dict.fromkeys(plan.matrix.stack or [plan.fleet.stack]),
        dict.fromkeys(plan.matrix.cores or [plan.target.cores]),
    ):
        target = plan.target.model_copy(update={"cores": cores})
        for vms in dict.fromkeys(_vm_counts(plan, cores)):
            fleet = plan.fleet.model_copy(update={"stack": stack, "vms": vms})
            setup = Setup(fleet, target)
            found.append(setup if plan.hosts else divided(plan, setup))
    return found


def divided(plan: Plan, setup: Setup) -> Setup:
    """With `matrix.divide`, the setup whose disks share all of this host's path."""
    if not (plan.matrix.divide and setup.target.path):
        return setup
    return Setup(_dividing(setup.fleet, files.size_of(setup.target.path)), setup.target)


def _vm_counts(plan: Plan, cores: int) -> tuple[int, ...]:
    if plan.capacity:
        return (plan.capacity.max_vms,)
    if per_core := plan.matrix.vms_per_core:
        vms = per_core * cores * max(1, len(plan.hosts))
        return (min(vms, plan.matrix.max_vms or vms),)
    return plan.matrix.vms or (plan.fleet.vms,)


def _dividing(fleet: FleetSpec, size_bytes: int) -> FleetSpec:
    """The fleet with the largest disks that fit."""

    def sized(mebibytes: int) -> FleetSpec:
        return fleet.model_copy(update={"disk_size": mebibytes * units.MIB})

    sizes = range(1, size_bytes // units.MIB + 1)
    fits = bisect.bisect(sizes, size_bytes, key=lambda mib: fleet_storage.needed_bytes(sized(mib)))
    return sized(max(1, fits))


def loads(plan: Plan) -> list[Load]:
    """Each pattern at each depth, or each job of the user's file, with its repeats."""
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
