"""The limits of fleets that are up, found by name: in their guests, and on their host's CPU.

Names are all looked up before anything is changed.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any

from penstock.errors import PenstockError
from penstock.fleets import lifecycle, limits
from penstock.host import cgroups as host_cgroups
from penstock.storage import disks
from penstock.storage.disks import Disk
from penstock.target import Target
from penstock.vm import fleet_state, guest_limits
from penstock.vm.fleet_state import FleetState, Member
from penstock.vm.guests import Guest


@dataclass(frozen=True)
class Chosen:
    """Some or all guests of one fleet."""

    state: FleetState
    members: list[Member]

    def disks(self) -> list[Disk]:
        """Their disks in the target."""
        limits.check_has_target(self.state)
        names = {member.disk for member in self.members}
        served = disks.list_disks(Target(self.state.rpc_socket))
        return [disk for disk in served if disk.name in names]


def whole_fleets(names: Sequence[str]) -> list[Chosen]:
    """The fleets with these names, or all."""
    states = map(fleet_state.load, names) if names else fleet_state.load_all().values()
    return [Chosen(state, state.members) for state in states]


def vms(names: Sequence[str]) -> list[Chosen]:
    """The guests with these names, or all."""
    everything = whole_fleets([])
    known = {member.name for each in everything for member in each.members}
    if missing := [name for name in names if name not in known]:
        raise PenstockError(
            f"no fleet has a VM named {missing[0]}; `penstock fleet list` shows them. For a domain "
            "of your own, limit its disk: `penstock limit set disk NAME`"
        )
    chosen = (
        Chosen(each.state, [member for member in each.members if member.name in (names or known)])
        for each in everything
    )
    return [each for each in chosen if each.members]


def change_in_guests(chosen: Chosen, rates: Mapping[str, int | None]) -> list[dict[str, Any]]:
    """Change some rates, and return each guest's as read back.

    With no rates this only reads, and a guest that is off is shown to be.
    """

    def change(pair: tuple[Guest, Member]) -> dict[str, Any]:
        guest, member = pair
        running = bool(guest.domain.isActive())
        found = guest_limits.Rates()
        if running:
            disk = guest.find_disk(member.serial)
            found = guest_limits.change_limits(guest, disk, limits.by_direction(rates))
        return {"vm": member.name, "fleet": chosen.state.name, "running": running, **asdict(found)}

    fleet = lifecycle.attach(chosen.state)
    with closing(fleet.connection):
        pairs = [
            (guest, member)
            for guest, member in zip(fleet.guests, chosen.state.members, strict=True)
            if member in chosen.members
        ]
        off = [guest.name for guest, _ in pairs if not guest.domain.isActive()]
        if off and any(rates.values()):
            raise PenstockError(
                f"{', '.join(off)}: a guest that is off cannot hold a limit; start it, or pass "
                "--where target"
            )
        return limits.in_parallel(change, pairs)


def server(state: FleetState) -> tuple[str, list[int]]:
    """The name of the host's limit for a fleet, and the processes that serve its disks."""
    if shown := host_cgroups.show(state.cgroup):
        return shown.name, shown.pids
    if daemon := lifecycle.server_of(state):
        name = host_cgroups.name_of(daemon.pid)
        return name if host_cgroups.show(name) else state.cgroup, [daemon.pid]
    return state.cgroup, []
