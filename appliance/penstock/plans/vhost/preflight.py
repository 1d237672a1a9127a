"""Estimates what a fleet takes, and checks that this host can hold it before any guest boots."""

import math
import re
import shutil

from penstock.fleets import lifecycle
from penstock.fleets.domains import uses_cloud_init
from penstock.fleets.setups import Setup, per_host
from penstock.host import facts
from penstock.host.facts import Accel
from penstock.load import fio_jobs
from penstock.plans import capacity
from penstock.plans.protocol import Cost, RunOptions, why_not
from penstock.plans.vhost import matrix
from penstock.specs import FleetSpec, VhostPlan
from penstock.util import paths, processes, units
from penstock.util.progress import Progress
from penstock.vm import fleet_storage, guest_definition, guest_image

_BOOT_CPU_S = {"kvm": 4, "tcg": 12}
_FILL_BYTES_PER_S = {"kvm": 1000 * units.MIB, "tcg": 100 * units.MIB}
_TARGET_BYTES = 256 * units.MIB
_FLEET_S = 5
_CASE_S = 3


def _accel_of(plan: VhostPlan) -> Accel:
    """The acceleration that the plan demands, or else the one that it would get here."""
    return facts.choose_accel("auto") if plan.fleet.accel == "auto" else plan.fleet.accel


def overhead_bytes(fleet: FleetSpec, accel: Accel) -> int:
    """The memory that each QEMU needs besides its guest's."""
    return guest_definition.overhead_bytes(accel, cloud_init=uses_cloud_init(fleet, accel))


def _memory_bytes(setup: Setup, accel: Accel) -> int:
    """The memory of the guests, their QEMUs and the target."""
    fleet, in_memory = setup.fleet, setup.target.backend == "malloc"
    guests_bytes = fleet.vms * (fleet.memory + overhead_bytes(fleet, accel))
    return guests_bytes + _TARGET_BYTES + (fleet_storage.needed_bytes(fleet) if in_memory else 0)


def costs(plan: VhostPlan) -> list[Cost]:
    """Estimate each fleet's cost, assuming the longest search and the longest settling.

    With several hosts, this is the cost to the host that has the most guests.
    """
    setups = matrix.setups(plan)
    if plan.capacity:
        counts = capacity.longest_search(plan.capacity.min_vms, plan.capacity.max_vms)
        setups = [setup.with_vms(vms) for setup in setups for vms in counts]
    loads, accel, load = matrix.loads(plan), _accel_of(plan), plan.load
    runs = len(loads) * (2 if plan.limit and plan.limit.control else 1)
    steady = load.precondition == "steady"
    fixed_s = _FLEET_S + runs * (load.ramp + load.runtime + _CASE_S)
    fixed_s += load.settle if steady and any(each.writes for each in loads) else 0
    found = []
    for setup in setups:
        share = per_host(setup, len(plan.hosts))[0][0] if plan.hosts else setup
        fleet = share.fleet
        boot_s = math.ceil(fleet.vms / len(facts.usable_cores())) * _BOOT_CPU_S[accel]
        filled = (2 if steady else bool(load.precondition)) * fleet.vms * fleet.disk_size
        seconds = fixed_s + boot_s + filled / _FILL_BYTES_PER_S[accel]
        storage_bytes = fleet_storage.needed_bytes(fleet)
        found.append(
            Cost(str(setup), len(loads), seconds, _memory_bytes(share, accel), storage_bytes)
        )
    return found


def refusals(plan: VhostPlan, options: RunOptions, count_memory: bool, setup: Setup) -> list[str]:
    """List the first reason, if there is any, why this host would refuse a fleet."""
    why = (
        why_not(lambda: lifecycle.check(plan.name, setup.fleet, setup.target, **vars(options)))
        or _scratch_shortage(plan, setup)
        or (_memory_shortage(plan, setup) if count_memory else None)
    )
    return [why] if why else []


def before_boot(plan: VhostPlan, setup: Setup, progress: Progress) -> None:
    """Build the guest image if need be, check its fio, and warn if memory may run out."""
    image = guest_image.ensure(progress=progress)
    if processes.find_program("debugfs"):  # Without it, `LocalFleet` asks a guest after the boot.
        program = processes.run("debugfs", "-R", "cat /usr/bin/fio", image.root)
        if version := re.search(r"\0(fio-\d[\w.-]*)\0", program):
            fio_jobs.check_version(version[1], "the guest image")
    if shortage := _memory_shortage(plan, setup):
        progress(f"Warning: {shortage}")  # Guests seldom touch all their memory.


def _scratch_shortage(plan: VhostPlan, setup: Setup) -> str | None:
    target = setup.target
    if target.backend not in ("aio", "uring") or target.path or target.nvme or target.bdev:
        return None
    doing, needed = "reserving", fleet_storage.thick_bytes(setup.fleet)
    if plan.load.precondition:
        doing, needed = "filling", fleet_storage.needed_bytes(setup.fleet)
    if needed <= (free := shutil.disk_usage(folder := paths.state_dir()).free):
        return None
    return (
        f"{doing} the disks takes {units.format_size(needed)}, and {folder} has "
        f"{units.format_size(free)} free; set target.path, or lower fleet.disk_size"
    )


def _memory_shortage(plan: VhostPlan, setup: Setup) -> str | None:
    needed = _memory_bytes(setup, _accel_of(plan))
    if needed <= (available := facts.available_memory_bytes() + facts.free_hugepage_bytes()):
        return None
    return (
        f"{units.plural(setup.fleet.vms, 'VM')} may take {units.format_size(needed)} with their "
        f"QEMUs, and {units.format_size(available)} are available"
    )
