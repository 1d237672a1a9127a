"""Finds running fleets and their guests by name for `penstock limit`, and changes their limits.

Every name is looked up before anything is changed.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any

from penstock.errors import NotFound, PenstockError
from penstock.fleets import lifecycle, limits
from penstock.host import cgroups
from penstock.storage.disks import Disk
from penstock.vm import fleet_state, guest_limits
from penstock.vm.fleet_state import FleetState, Member
from penstock.vm.guests import Guest, in_parallel


@dataclass(frozen=True)
class Selection:
    """Some or all guests of one fleet."""

    state: FleetState
    members: list[Member]

    def disks(self) -> list[Disk]:
        return limits.target_disks(self.state, self.members)


def whole_fleets(names: Sequence[str]) -> list[Selection]:
    """The fleets with these names, or all."""
    states = map(fleet_state.load, names) if names else fleet_state.load_all().values()
    return [Selection(state, state.members) for state in states]


def vms(names: Sequence[str]) -> list[Selection]:
    """The guests with these names, or all."""
    everything = whole_fleets([])
    known = {member.name for each in everything for member in each.members}
    if missing := [name for name in names if name not in known]:
        raise NotFound(
            f"no fleet has a VM named {missing[0]}; `penstock fleet list` shows them. For a domain "
            "of your own, limit its disk: `penstock limit set disk NAME`"
        )
    selection = (
        Selection(
            each.state, [member for member in each.members if member.name in (names or known)]
        )
        for each in everything
    )
    return [each for each in selection if each.members]


def change_in_guests(selection: Selection, rates: Mapping[str, int | None]) -> list[dict[str, Any]]:
    """Change some rates, and return each guest's rates as they are read back.

    With no rates this only reads, and reports a guest that is off instead of refusing it.
    """

    def change(pair: tuple[Guest, Member]) -> dict[str, Any]:
        guest, member = pair
        running = bool(guest.domain.isActive())
        found = guest_limits.Rates()
        if running:
            disk = guest.find_disk(member.serial)
            found = guest_limits.change_limits(guest, disk, limits.by_direction(rates))
        return {
            "vm": member.name,
            "fleet": selection.state.name,
            "running": running,
            **asdict(found),
        }

    fleet = lifecycle.attach(selection.state)
    with closing(fleet.connection):
        pairs = [
            (guest, member)
            for guest, member in zip(fleet.guests, selection.state.members, strict=True)
            if member in selection.members
        ]
        off = [guest.name for guest, _ in pairs if not guest.domain.isActive()]
        if off and any(rates.values()):
            raise PenstockError(
                f"{', '.join(off)}: a guest that is off cannot hold a limit; start it, or pass "
                "--where target"
            )
        return in_parallel(change, pairs)


def server(state: FleetState) -> tuple[str, list[int]]:
    """The name of a fleet's CPU limit, and the ids of the processes that serve its disks."""
    if shown := cgroups.show(state.cgroup):
        return shown.name, shown.pids
    if daemon := lifecycle.server_of(state):
        name = cgroups.name_of(daemon.pid)
        return name if cgroups.show(name) else state.cgroup, [daemon.pid]
    return state.cgroup, []
