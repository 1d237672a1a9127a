"""Finds what would stop a run before its first guest boots, not at the fleet that it concerns."""

import bisect
import re
import shutil
from collections.abc import Callable

from penstock.errors import PenstockError
from penstock.fleets import lifecycle
from penstock.fleets.setups import Setup
from penstock.host import facts
from penstock.plans.vhost import estimates, matrix
from penstock.specs import Plan
from penstock.util import paths, processes, units
from penstock.vm import fleet_storage, guest_image


def obstacles(plan: Plan, *, uri: str | None = None, force: bool = False) -> list[str]:
    """Why this host would refuse one of the plan's fleets. A search needs only its fewest VMs."""
    setups = matrix.setups(plan)
    if plan.capacity:
        setups = [setup.with_vms(plan.capacity.min_vms) for setup in setups]
    found = (obstacle(plan, setup, uri, force) for setup in setups)
    return list(dict.fromkeys(filter(None, found)))


def obstacle(plan: Plan, setup: Setup, uri: str | None, force: bool) -> str | None:
    """Why this host would refuse one fleet."""
    try:
        lifecycle.check(plan.name, setup.fleet, setup.target, uri=uri, force=force)
    except PenstockError as error:
        return str(error)
    target = setup.target
    if target.backend in ("aio", "uring") and not (target.path or target.nvme or target.bdev):
        doing, needed = "reserving", fleet_storage.thick_bytes(setup.fleet)
        if plan.load.precondition:
            doing, needed = "filling", fleet_storage.needed_bytes(setup.fleet)
        if needed > (free := shutil.disk_usage(folder := paths.state_dir()).free):
            return (
                f"{doing} the disks takes {units.format_size(needed)}, and {folder} has "
                f"{units.format_size(free)} free; set target.path, or lower fleet.disk_size"
            )
    return None


def memory_shortage(plan: Plan, setup: Setup) -> str | None:
    """A warning if the fleet could use more than there is. Guests seldom touch all of theirs."""
    needed = estimates.memory_bytes(setup, estimates.accel_of(plan))
    if needed <= (available := facts.available_memory_bytes() + facts.free_hugepage_bytes()):
        return None
    return (
        f"{units.plural(setup.fleet.vms, 'VM')} may take {units.format_size(needed)} with their "
        f"QEMUs, and {units.format_size(available)} are available"
    )


def most_vms(plan: Plan, *, uri: str | None, force: bool) -> tuple[int, str | None]:
    """How far a search can go on this host, and why, if that is short of the plan's range."""
    return most_that_fit(
        plan, lambda setup: obstacle(plan, setup, uri, force) or memory_shortage(plan, setup)
    )


def most_that_fit(plan: Plan, refuses: Callable[[Setup], str | None]) -> tuple[int, str | None]:
    """The most VMs of a search that are not refused, and why one more is."""
    assert plan.capacity
    setups = matrix.setups(plan)

    def refusal(vms: int) -> str | None:
        return next(filter(None, (refuses(setup.with_vms(vms)) for setup in setups)), None)

    counts = range(plan.capacity.min_vms + 1, plan.capacity.max_vms + 1)
    fit = bisect.bisect(counts, False, key=lambda vms: refusal(vms) is not None)
    return plan.capacity.min_vms + fit, refusal(counts[fit]) if fit < len(counts) else None


def check_fio(image: guest_image.Image) -> None:
    """Refuse an image whose fio is not the host's. If it cannot be read, a guest is asked later."""
    if not processes.find_program("debugfs"):
        return
    program = processes.run("debugfs", "-R", "cat /usr/bin/fio", image.root)
    theirs = re.search(r"\0(fio-\d[\w.-]*)\0", program)
    if theirs and theirs[1] != (ours := processes.run("fio", "--version").strip()):
        raise PenstockError(
            f"the host has {ours} and the guest image has {theirs[1]}, but fio talks only to its "
            f"own version; put {theirs[1]} first in PATH, or run `penstock image --rebuild`"
        )
