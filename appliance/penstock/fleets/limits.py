"""Sets limits on a fleet's disks, in the guests or in the target, for plans and `penstock limit`.

In the target, `iops` and `bandwidth` limit reads and writes together. In a guest they limit each
separately, because a cgroup cannot limit their sum. Every name is looked up before anything is
changed, and every limit is read back after it is set.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any

from penstock.errors import NotFound, PenstockError
from penstock.fleets import lifecycle
from penstock.fleets.lifecycle import Fleet
from penstock.host import cgroups
from penstock.load.fio_servers import Server
from penstock.specs import DEFAULT_WEIGHT, GroupSpec, LimitSpec, RatesSpec
from penstock.storage import disks, qos
from penstock.storage.disks import Disk
from penstock.target import Target
from penstock.vm import fleet_state, guest_limits
from penstock.vm.fleet_state import FleetState, Member
from penstock.vm.guests import Guest, in_parallel


def apply(
    fleet: Fleet,
    servers: Sequence[Server],
    limits: Sequence[LimitSpec | None],
    groups: Sequence[GroupSpec] = (),
) -> None:
    """Replace the limit on each guest's disk with the one at its index. None removes it."""
    state = fleet.state
    needs_target = has_target(state) or any(each and each.where == "target" for each in limits)
    served = target_disks(state, state.members) if needs_target else []
    in_parallel(
        lambda pair: guest_limits.change_limits(pair[0].guest, pair[0].disk, in_guest(pair[1])),
        list(zip(servers, limits, strict=True)),
    )
    if served:
        by_disk = {member.disk: each for member, each in zip(state.members, limits, strict=True)}
        pairs = [(disk, by_disk[disk.name]) for disk in served]
        set_in_target(fleet.target, pairs, groups, state.group_prefix)


def in_guest(limit: LimitSpec | None) -> dict[str, int | None]:
    """Every rate of a guest's cgroup under this limit."""
    given = limit.rates() if limit and limit.where == "guest" else {}
    return asdict(guest_limits.Rates()) | by_direction(given)


def set_in_target(
    target: Target,
    limits: Sequence[tuple[Disk, LimitSpec | None]],
    groups: Sequence[GroupSpec],
    prefix: str,
) -> None:
    """Replace these disks' limits in the target. `prefix` keeps the groups apart from others."""
    served = [disk for disk, _ in limits]
    wanted = [_disk_settings(limit, prefix) for _, limit in limits]
    changes = [
        (disk, settings)
        for disk, settings, now in zip(served, wanted, qos.of_disks(target, served), strict=True)
        if not _shows(now, settings)
    ]
    # The old minimums go first, or they could add up with the new ones to more than a group has.
    for disk, _ in changes:
        qos.clear_disk(target, disk)
    for group in groups:
        shared = _rate_settings(group) | {"queue_depth": group.queue_depth}
        qos.set_group(target, prefix + group.name, dict.fromkeys(qos.GROUP_KEYS) | shared)
    for disk, settings in changes:
        qos.set_disk(target, disk, settings)
    for settings, shown in zip(wanted, qos.of_disks(target, served), strict=True):
        if not _shows(shown, settings):
            raise PenstockError(
                f"the limits on disk {shown['disk']} were set to {settings}, "
                f"but read back as {shown}"
            )


def _rate_settings(limit: RatesSpec) -> dict[str, int | str | None]:
    return {**limit.rates(), "burst_ms": limit.burst and limit.burst // 1000}


def _disk_settings(limit: LimitSpec | None, prefix: str) -> qos.Changes:
    if not limit or limit.where != "target":
        return dict.fromkeys(qos.DISK_KEYS)
    shares = {"min_iops": limit.min_iops, "weight": limit.weight, "p99_us": limit.p99}
    settings = _rate_settings(limit) | shares | {"group": limit.group and prefix + limit.group}
    return dict.fromkeys(qos.DISK_KEYS) | {key: it for key, it in settings.items() if it}


def _shows(shown: Mapping[str, Any], settings: qos.Changes) -> bool:
    """The target shows the default weight for a disk that has limits but was given no weight."""
    defaults = {"weight": DEFAULT_WEIGHT}
    return all(
        (shown[key] or defaults.get(key)) == (value or defaults.get(key))
        for key, value in settings.items()
    )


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


@dataclass(frozen=True)
class Selection:
    """Some or all guests of one fleet."""

    state: FleetState
    members: list[Member]

    def disks(self) -> list[Disk]:
        return target_disks(self.state, self.members)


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
            found = guest_limits.change_limits(guest, disk, by_direction(rates))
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
