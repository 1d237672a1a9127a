"""Chooses the disk to test in each of the user's running domains, and whether it may be written.

A disk that is in use is never written. One that holds data, or could fill its pool, is written only
by a load that needs to, and only if that is forced. Choosing changes no guest and no target.
"""

import itertools
import os
import urllib.parse
import xml.etree.ElementTree as ET
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

import libvirt

from penstock.errors import NotFound, PenstockError
from penstock.storage import disks, thin_space
from penstock.storage.disks import Disk
from penstock.target import Target, find_rpc_socket
from penstock.util import units
from penstock.util.progress import Progress, silent
from penstock.util.waiting import wait_until
from penstock.vm import domains, guest_disks
from penstock.vm.guest_disks import FoundDisk
from penstock.vm.guests import in_parallel
from penstock.vm.running_domains import RunningDomain, System

# udev opens a disk for a moment after each program that has written to it.
_UDEV_S = 10
_VIRTIO_SERIAL_LENGTH = 20


class Need(Enum):
    """What a plan would do to a disk."""

    READ = auto()
    FILL = auto()
    """Its loads only read, and would rather read written blocks than holes."""
    WRITE = auto()


@dataclass(frozen=True)
class ExistingMember:
    """A running domain, and the disk of it that is tested."""

    guest: RunningDomain
    system: System
    disk: FoundDisk
    served: Disk | None
    """The disk's record in the target, if that serves it."""
    is_guessed: bool
    """Whether the disk was chosen only because the guest uses all its others."""
    is_shared: bool

    @property
    def stack(self) -> str:
        if not (served := self.served):
            return "other"
        return f"{served.bus}/{'lvol' if served.pool else 'file' if served.path else 'bdev'}"

    @property
    def why_never_written(self) -> str | None:
        if self.disk.use:
            return f"is {self.disk.use}"
        if self.is_shared:
            return "may be shared with other guests or hosts"
        return "is read-only" if self.disk.is_read_only else None

    def check_still_unused(self) -> None:
        """Refuse to go on if the guest has begun to use the disk, or has another in its place."""
        if not wait_until(lambda: self.disk in guest_disks.list_disks(self.guest), _UDEV_S):
            raise PenstockError(
                f"{self} has come into use or changed during the run, so it is not written again"
            )

    def make_blank_again(self) -> None:
        """Discard a test's data from a disk that was blank, unless the guest has taken it up."""
        self.check_still_unused()
        if found := guest_disks.signature(self.guest, self.disk):
            raise PenstockError(f"it now looks like {found}")
        guest_disks.make_blank(self.guest, self.disk)

    def __str__(self) -> str:
        return f"{self.guest.name}/{self.disk.name}"


@dataclass(frozen=True)
class Access:
    may_write: bool = False
    was_blank: bool = False
    why_not_filled: str | None = None


def users_target() -> Target:
    """The target that `penstock disk` would use."""
    return Target(Path(os.environ.get("PENSTOCK_RPC_SOCKET") or find_rpc_socket()).absolute())


def find(
    connection: libvirt.virConnect, target: Target, entries: Sequence[str], run_id: str
) -> list[ExistingMember]:
    """Look up each NAME or NAME/DISK of `fleet.domains`."""
    served: list[Disk] = []
    if is_local(connection):
        with suppress(PenstockError):  # The domains need not have any disk of ours.
            served = disks.list_disks(target)
    return in_parallel(lambda entry: _find_one(connection, served, entry, run_id), entries)


def is_local(connection: libvirt.virConnect) -> bool:
    """Whether the domains of this libvirt run on this host."""
    return not urllib.parse.urlsplit(connection.getURI()).netloc


def _find_one(
    connection: libvirt.virConnect, served: list[Disk], entry: str, run_id: str
) -> ExistingMember:
    name, _, wanted = entry.partition("/")
    guest = RunningDomain.find(connection, name, run_id)
    system, found, definition = guest.describe(), guest_disks.list_disks(guest), guest.definition
    ours = {each.serial: each for each in served if domains.uses_socket(definition, each.socket)}
    disk, is_guessed = choose_disk(name, found, wanted, [it for it in found if it.serial in ours])
    record = ours.get(disk.serial)
    is_shared = disks.is_shared(record) if record else may_be_shareable(definition, disk.serial)
    return ExistingMember(guest, system, disk, record, is_guessed, is_shared)


def may_be_shareable(definition: ET.Element, serial: str) -> bool:
    """Whether the guest's disk with this serial number may be a <shareable/> one of its domain.

    A disk that is defined without a serial number may show any, as a LUN shows its own.
    """
    devices, length = definition.findall("devices/disk"), _VIRTIO_SERIAL_LENGTH
    named = [
        it for it in devices if serial and it.findtext("serial", "")[:length] == serial[:length]
    ]
    candidates = named or [it for it in devices if not it.findtext("serial")]
    return any(each.find("shareable") is not None for each in candidates)


def choose_disk(
    name: str, found: list[FoundDisk], wanted: str, ours: list[FoundDisk]
) -> tuple[FoundDisk, bool]:
    """The named disk, or else our only one, or else the only unused one. That last is a guess."""
    listing = f"it has {', '.join(map(str, found)) or 'none'}"
    if wanted:
        named = [each for each in found if wanted in (each.name, each.serial)]
        named = named or [each for each in found if each.path == f"/{wanted.lstrip('/')}"]
        if len(named) != 1:
            raise NotFound(
                f"{name} has {'several disks' if named else 'no disk'} {wanted}; {listing}"
            )
        return named[0], False
    candidates = ours or found
    if len(candidates) == 1:
        return candidates[0], False
    unused = [each for each in candidates if not each.use and not each.is_read_only]
    if len(unused) == 1:
        return unused[0], True
    raise PenstockError(f'name the disk of {name} to test, like "{name}/vdb"; {listing}')


def decide_access(
    target: Target,
    members: Sequence[ExistingMember],
    needs: Sequence[Need],
    *,
    force: bool,
    quick: bool = False,
    progress: Progress = silent,
) -> list[Access]:
    """Say what may be done to each disk, or refuse the plan. `quick` reads only a disk's start."""
    decided: dict[int, Access] = {}
    for index, (member, need) in enumerate(zip(members, needs, strict=True)):
        if need is Need.READ:
            decided[index] = Access()
        elif why := member.why_never_written:
            decided[index] = _unwritten(member, need, why, "test another disk, or only read")
        elif need is Need.WRITE and force and not member.is_guessed:
            decided[index] = Access(may_write=True)
        elif found := guest_disks.signature(member.guest, member.disk):
            decided[index] = _unless_forced(member, need, f"holds data ({found})")
    # A database on a raw disk may have no signature, so only reading it all shows a disk is blank.
    unknown = {index: each for index, each in enumerate(members) if index not in decided}
    if unknown and not quick:
        progress(f"Reading {units.plural(len(unknown), 'disk')} in full to look for data")
    pairs = [(each.guest, each.disk) for each in unknown.values()]
    are_blank = guest_disks.are_blank(pairs, units.MIB if quick else 0)
    blank = list(itertools.compress(unknown.values(), are_blank))
    shortages = thin_space.shortages(target, [each.served for each in blank if each.served])
    for index, member in unknown.items():
        if member not in blank:
            decided[index] = _unless_forced(member, needs[index], "holds data")
        elif space := member.served and shortages.get(member.served.name):
            decided[index] = _unless_forced(member, needs[index], f"could use up {space}")
        else:
            decided[index] = Access(may_write=True, was_blank=True)
    return [decided[index] for index in range(len(members))]


def _unless_forced(member: ExistingMember, need: Need, why: str) -> Access:
    naming = f'name it as "{member}" and ' if member.is_guessed else ""
    return _unwritten(member, need, why, f"only read, or {naming}pass --force to overwrite it")


def _unwritten(member: ExistingMember, need: Need, why: str, fix: str) -> Access:
    if need is Need.WRITE:
        raise PenstockError(f"the plan writes, and {member} {why}; {fix}")
    return Access(why_not_filled=why)
