"""Estimates the time, memory and storage that each fleet of a plan takes."""

import math

from penstock.fleets.domains import uses_cloud_init
from penstock.fleets.layout import Setup, per_host
from penstock.host import facts
from penstock.host.facts import Accel
from penstock.plans import capacity
from penstock.plans.protocol import Cost
from penstock.plans.vhost import matrix
from penstock.specs import FleetSpec, VhostPlan
from penstock.util import units
from penstock.vm import fleet_storage, guest_definition

_BOOT_CPU_S = {"kvm": 4, "tcg": 12}
_FILL_BYTES_PER_S = {"kvm": 1000 * units.MIB, "tcg": 100 * units.MIB}
_TARGET_BYTES = 256 * units.MIB
_FLEET_S = 5
_CASE_S = 3


def accel_of(plan: VhostPlan) -> Accel:
    """The acceleration that the plan demands, or else the one that it would get here."""
    return facts.choose_accel("auto") if plan.fleet.accel == "auto" else plan.fleet.accel


def overhead_bytes(fleet: FleetSpec, accel: Accel) -> int:
    """The memory that each QEMU needs besides its guest's."""
    return guest_definition.overhead_bytes(accel, cloud_init=uses_cloud_init(fleet, accel))


def memory_bytes(setup: Setup, accel: Accel) -> int:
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
    loads, accel, load = matrix.loads(plan), accel_of(plan), plan.load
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
            Cost(str(setup), len(loads), seconds, memory_bytes(share, accel), storage_bytes)
        )
    return found
