"""Refuses a fleet that this host cannot hold, before any guest boots."""

import re
import shutil

from penstock.fleets import lifecycle
from penstock.fleets.layout import Setup
from penstock.host import facts
from penstock.load import fio_jobs
from penstock.plans.protocol import RunOptions, why_not
from penstock.plans.vhost import estimates, workloads
from penstock.specs import VhostPlan
from penstock.util import paths, processes, units
from penstock.util.progress import Progress
from penstock.vm import fleet_storage, guest_image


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
    if target.backend not in ("aio", "uring") or target.drives:
        return None
    doing, needed = "reserving", fleet_storage.thick_bytes(setup.fleet)
    if workloads.may_fill(plan):
        doing, needed = "filling", fleet_storage.needed_bytes(setup.fleet)
    if needed <= (free := shutil.disk_usage(folder := paths.state_dir()).free):
        return None
    return (
        f"{doing} the disks takes {units.format_size(needed)}, and {folder} has "
        f"{units.format_size(free)} free; set target.path, or lower fleet.disk_size"
    )


def _memory_shortage(plan: VhostPlan, setup: Setup) -> str | None:
    needed = estimates.memory_bytes(setup, estimates.accel_of(plan))
    available = facts.available_memory_bytes() + facts.free_hugepage_bytes(setup.fleet.page_size)
    if needed <= available:
        return None
    return (
        f"{units.plural(setup.fleet.vms, 'VM')} may take {units.format_size(needed)} with their "
        f"QEMUs, and {units.format_size(available)} are available"
    )
