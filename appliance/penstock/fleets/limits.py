"""Applies a plan's limit to every disk of a fleet, in the guests or in the target.

In the target, `iops` and `bandwidth` limit reads and writes together. In a guest they limit each
separately, because a cgroup cannot limit their sum. Every limit is read back after it is set.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from penstock.errors import PenstockError
from penstock.fleets.lifecycle import Fleet
from penstock.load.fio import Server
from penstock.specs import RATES, LimitSpec
from penstock.storage import disks, qos
from penstock.storage.disks import Disk
from penstock.target import Target
from penstock.vm import guest_limits
from penstock.vm.fleet_state import FleetState, Member
from penstock.vm.guests import in_parallel


def apply(fleet: Fleet, servers: Sequence[Server], limit: LimitSpec | None) -> None:
    """Replace the limits on each guest's disk with this one. None removes them all."""
    state, given = fleet.state, limit.rates() if limit else {}
    in_target = limit is not None and limit.where == "target"
    served = target_disks(state, state.members) if in_target or has_target(state) else []
    in_guests = asdict(guest_limits.Rates()) | by_direction({} if in_target else given)
    in_parallel(lambda each: guest_limits.change_limits(each.guest, each.disk, in_guests), servers)
    if served:
        _set_in_target(fleet.target, served, dict.fromkeys(RATES) | (given if in_target else {}))


def by_direction(rates: Mapping[str, int | None]) -> dict[str, int | None]:
    """Give `iops` and `bandwidth` to each direction that has no rate of its own, for a cgroup."""
    return {
        f"{direction}_{kind}": rates.get(f"{direction}_{kind}", rates.get(kind))
        for direction in ("read", "write")
        for kind in ("iops", "bandwidth")
        if kind in rates or f"{direction}_{kind}" in rates
    }


def has_target(state: FleetState) -> bool:
    """Whether `penstockd` serves a fleet, and not a baseline."""
    return all(member.stack.startswith(("blk/", "scsi/")) for member in state.members)


def target_disks(state: FleetState, members: Sequence[Member]) -> list[Disk]:
    """The disks of these guests in the target. A baseline, which takes no limits, is refused."""
    if not has_target(state):
        raise PenstockError(
            f"fleet {state.name} is served by {state.members[0].stack}, and only penstockd takes "
            "limits in the target; set them in the guests"
        )
    names = {member.disk for member in members}
    return [disk for disk in disks.list_disks(Target(state.rpc_socket)) if disk.name in names]


def _set_in_target(target: Target, served: list[Disk], wanted: Mapping[str, int | None]) -> None:
    for disk, before in zip(served, qos.of_disks(target, served), strict=True):
        if not wanted.items() <= before.items():
            qos.set_disk(target, disk, wanted)
    for shown in qos.of_disks(target, served):
        if not wanted.items() <= shown.items():
            raise PenstockError(
                f"the limits on disk {shown['disk']} were set to {wanted}, but read back as {shown}"
            )
