"""Estimates the time, memory and storage that each fleet of a plan takes."""

import math
from dataclasses import dataclass

from penstock.fleets.domains import uses_cloud_init
from penstock.fleets.layout import Setup, per_host
from penstock.host import facts, topology
from penstock.host.facts import Accel
from penstock.load import fio_servers
from penstock.plans import capacity
from penstock.plans.protocol import Cost
from penstock.plans.vhost import matrix, workloads
from penstock.plans.vhost.workloads import Load, Part, Round
from penstock.specs import FleetSpec, VhostPlan
from penstock.specs.host import HostSpec
from penstock.util import units
from penstock.vm import fleet_state, fleet_storage, guest_definition


@dataclass(frozen=True)
class _Speeds:
    """What a guest takes. The times are CPU seconds, which guests on different cores overlap."""

    boot_s: float
    """This includes starting fio's server, and stopping the guest."""
    cloud_init_s: float
    cloud_image_s: float
    job_s: float
    """The time to set a limit, start a job and report on it."""
    iops: float
    bytes_per_s: float


# TCG's figures were measured on a 2.4 GHz AMD EPYC. KVM's are guesses.
_SPEEDS = {
    "kvm": _Speeds(2, 2, 15, 0.1, 50_000, 1000 * units.MIB),
    "tcg": _Speeds(12, 10, 70, 0.8, 1000, 100 * units.MIB),
}
_TARGET_BYTES = 256 * units.MIB
_FLEET_S = 5
_JOB_S = 3
_OVERSLEPT_JOB_S = 16


def accel_of(plan: VhostPlan, host: HostSpec | None = None) -> Accel:
    """The acceleration that the plan demands, or else the one that it would get on the host."""
    if plan.fleet.accel != "auto":
        return plan.fleet.accel
    if host:
        return "kvm" if host.kvm else "tcg"
    return facts.choose_accel("auto")


def overhead_bytes(fleet: FleetSpec, accel: Accel) -> int:
    """The memory that each QEMU needs besides its guest's."""
    return guest_definition.overhead_bytes(accel, cloud_init=uses_cloud_init(fleet, accel))


def memory_bytes(setup: Setup, accel: Accel) -> int:
    """The memory of the guests, their QEMUs and the target."""
    fleet, in_memory = setup.fleet, setup.target.backend == "malloc"
    guests_bytes = fleet.vms * (fleet.memory + overhead_bytes(fleet, accel))
    return guests_bytes + _TARGET_BYTES + (fleet_storage.needed_bytes(fleet) if in_memory else 0)


def costs(plan: VhostPlan, host: HostSpec | None = None) -> list[Cost]:
    """Estimate each fleet's cost, assuming the longest search and the longest settling.

    The host is this one, unless one is described. With several hosts, this is the cost to the one
    that has the most guests.
    """
    setups = matrix.setups(plan, host)
    if plan.capacity:
        counts = capacity.longest_search(plan.capacity.min_vms, plan.capacity.max_vms)
        setups = [setup.with_vms(vms) for setup in setups for vms in counts]
    loads, accel = workloads.expand(plan), accel_of(plan, host)
    cpus = len((host.topology if host else topology.here()).cpus)
    found = []
    for setup in setups:
        share = per_host(setup, len(plan.hosts))[0][0] if plan.hosts else setup
        seconds = _Timetable(plan, share, accel, cpus).total_s(loads)
        storage_bytes = fleet_storage.needed_bytes(share.fleet)
        found.append(
            Cost(str(setup), len(loads), seconds, memory_bytes(share, accel), storage_bytes)
        )
    return found


class _Timetable:
    """The time that one fleet takes, from its boot to its removal."""

    def __init__(self, plan: VhostPlan, setup: Setup, accel: Accel, cpus: int) -> None:
        self._plan, self._fleet, self._accel = plan, setup.fleet, accel
        self._speeds = _SPEEDS[accel]
        vms = setup.fleet.vms
        self._guests_per_cpu = math.ceil(vms / cpus)
        # Emulated guests are bound by the CPUs, and others by the drives.
        self._fills_at_once = min(vms, cpus if accel == "tcg" else len(setup.target.drives) or 1)
        oversleeps = fio_servers.may_oversleep(plan) and fleet_state.is_crowded(accel, vms, cpus)
        waits_s = _OVERSLEPT_JOB_S if oversleeps else _JOB_S
        self._job_s = waits_s + self._guests_per_cpu * self._speeds.job_s

    def total_s(self, loads: list[Load]) -> float:
        spec = self._plan.load
        settles = spec.precondition == "steady" and any(load.writes for load in loads)
        settle_s = self._job_s + spec.settle if settles else 0
        loads_s = sum(self._round_s(turn) for load in loads for turn in load.rounds())
        return self._boot_s() + self._fill_s() + settle_s + loads_s

    def _boot_s(self) -> float:
        each_s = self._speeds.boot_s
        if self._fleet.image:
            each_s += self._speeds.cloud_image_s
        elif uses_cloud_init(self._fleet, self._accel):
            each_s += self._speeds.cloud_init_s
        return _FLEET_S + self._guests_per_cpu * each_s

    def _fill_s(self) -> float:
        fills, numbers = workloads.fills(self._plan), range(self._fleet.vms)
        size_bytes = self._fleet.disk_size * sum(len(numbers[who]) * times for who, times in fills)
        writing_s = size_bytes / self._speeds.bytes_per_s / self._fills_at_once
        # The user's drives may be read first, to make sure that they are blank.
        passes = 2 if workloads.spares_data(self._plan) else 1
        return passes * (max(times for _, times in fills) * self._job_s + writing_s)

    def _round_s(self, turn: Round) -> float:
        if turn.runtime_s:
            return self._job_s + turn.ramp_s + turn.runtime_s
        return self._job_s + max(turn.start_s(part) + self._work_s(part) for part in turn.parts)

    def _work_s(self, part: Part) -> float:
        """The time of jobs that end when their work is done."""
        rates = part.limit.rates() if part.limit else {}

        def lowest(unit: str, unlimited: float) -> float:
            limits = (rate for key, rate in rates.items() if key.endswith(unit))
            return min([unlimited / self._guests_per_cpu, *limits])

        iops = lowest("iops", self._speeds.iops)
        bytes_per_s = lowest("bandwidth", self._speeds.bytes_per_s)
        return part.fio.expected_s(self._fleet.disk_size, iops, bytes_per_s)
