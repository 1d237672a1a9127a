"""What a plan will cost in time, memory and storage. The figures are rough, and say so."""

import math
from dataclasses import dataclass

from penstock.fleets import domains as fleet_domains
from penstock.fleets.setups import Setup, per_host
from penstock.host import facts
from penstock.host.facts import Accel
from penstock.plans import capacity
from penstock.plans.vhost import matrix
from penstock.specs import FleetSpec, Plan
from penstock.util import units
from penstock.vm import domains, fleet_storage

_BOOT_CPU_S = {"kvm": 4, "tcg": 12}
_FILL_BYTES_PER_S = {"kvm": 1000 * units.MIB, "tcg": 100 * units.MIB}
_TARGET_BYTES = 256 * units.MIB
_FLEET_S = 5
_CASE_S = 3


@dataclass(frozen=True)
class FleetCost:
    """One fleet's part of a run."""

    fleet: str
    cases: int
    seconds: float
    memory_bytes: int
    storage_bytes: int


def accel_of(plan: Plan) -> Accel:
    """What the plan demands, or else what it would get here."""
    return facts.choose_accel("auto") if plan.fleet.accel == "auto" else plan.fleet.accel


def overhead_bytes(fleet: FleetSpec, accel: Accel) -> int:
    """What each QEMU needs besides its guest's memory."""
    return domains.overhead_bytes(accel, cloud_init=fleet_domains.uses_cloud_init(fleet, accel))


def memory_bytes(setup: Setup, accel: Accel) -> int:
    """The guests, their QEMUs and the target."""
    held = fleet_storage.needed_bytes(setup.fleet) if setup.target.backend == "malloc" else 0
    each = setup.fleet.memory + overhead_bytes(setup.fleet, accel)
    return setup.fleet.vms * each + _TARGET_BYTES + held


def costs(plan: Plan) -> list[FleetCost]:
    """Each fleet's cost. A search is taken to last as long as it can, and so is settling.

    On several hosts, it is the cost to the one with the largest share.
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
        found.append(
            FleetCost(
                fleet=str(setup),
                cases=len(loads),
                seconds=fixed_s + boot_s + filled / _FILL_BYTES_PER_S[accel],
                memory_bytes=memory_bytes(share, accel),
                storage_bytes=fleet_storage.needed_bytes(fleet),
            )
        )
    return found
