"""A plan's limit on every disk of a fleet, in the guests or in the target.

`iops` and `bandwidth` hold reads and writes together in the target, and each apart in a guest,
because a cgroup has no limit on their sum. A limit counts as set only once it has been read back.
"""

from collections.abc import Mapping, Sequence

from penstock.errors import PenstockError
from penstock.fleets.lifecycle import Fleet
from penstock.load.fio import Server
from penstock.specs import RATES, LimitSpec
from penstock.storage import disks, qos
from penstock.target import Target
from penstock.vm import guest_limits
from penstock.vm.fleet_state import FleetState
from penstock.vm.guest_limits import Rates
from penstock.vm.guests import in_parallel as in_parallel


def apply(fleet: Fleet, servers: Sequence[Server], limit: LimitSpec | None) -> None:
    """Put this limit on each guest's disk in place of any other. None lifts them all."""
    given = limit.rates() if limit else {}
    in_target = limit is not None and limit.where == "target"
    if in_target:
        check_has_target(fleet.state)
    in_guests = Rates() if in_target else Rates(**by_direction(given))
    in_parallel(
        lambda server: guest_limits.set_limits(server.guest, server.disk, in_guests), servers
    )
    if in_target or has_target(fleet.state):
        _set_in_target(fleet.state, dict.fromkeys(RATES) | (given if in_target else {}))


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


def check_has_target(state: FleetState) -> None:
    """Refuse a fleet whose disks cannot be limited in the target."""
    if not has_target(state):
        raise PenstockError(
            f"fleet {state.name} is served by {state.members[0].stack}, and only penstockd takes "
            "limits in the target; set them in the guests"
        )


def _set_in_target(state: FleetState, wanted: Mapping[str, int | None]) -> None:
    target = Target(state.rpc_socket)
    names = {member.disk for member in state.members}
    served = [disk for disk in disks.list_disks(target) if disk.name in names]
    for disk, before in zip(served, qos.of_disks(target, served), strict=True):
        if not wanted.items() <= before.items():
            qos.set_disk(target, disk, wanted)
    for shown in qos.of_disks(target, served):
        if not wanted.items() <= shown.items():
            raise PenstockError(
                f"the limits on disk {shown['disk']} were set to {wanted}, but read back as {shown}"
            )
