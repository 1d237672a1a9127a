"""A migrating guest has a copy on each host. This is what both hosts know and do about theirs."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path

import libvirt
from pydantic import BaseModel, Field

from penstock.errors import PenstockError
from penstock.multihost.portable_disks import PortableDisk
from penstock.storage.disk_settings import Settings
from penstock.util import locks, units
from penstock.util.waiting import wait_until
from penstock.vm import fleet_state, hypervisor
from penstock.vm.fleet_state import FleetState, Member
from penstock.vm.guest_image import Image

TIMEOUT_S = 120
"""How long a host waits for libvirt, or for another command, to finish with the guest."""
# The other host's copy may use the same files on shared storage. Older libvirts lack the TPM flag.
_KEEP_FILES = libvirt.VIR_DOMAIN_UNDEFINE_KEEP_NVRAM | getattr(
    libvirt, "VIR_DOMAIN_UNDEFINE_KEEP_TPM", 0
)


class Status(Enum):
    """The state of one host's copy of the guest. The values appear in messages."""

    ABSENT = "absent"
    OTHER_DOMAIN = "another domain"
    MIGRATED = "shut off by a migration"
    SHUT_OFF = "shut off"
    MIGRATING = "paused by a migration"
    """The destination is still receiving it, or the source has stopped for the switch-over."""
    PAUSED = "paused"
    """It was paused by `virsh suspend`, or the destination has received all of it."""
    RUNNING = "running"
    """It runs, or is in a state that only a running guest can reach."""


class MigratingGuest(BaseModel):
    """What the source tells the destination about the guest."""

    name: str
    uuid: str
    disks: list[PortableDisk]
    qemu_label: str | None = None
    """The DAC label with which its definition chooses QEMU's user."""
    fleet: str | None = None
    member: Member | None = None
    has_seed: bool = False

    def qemu_uid(self, connection: libvirt.virConnect) -> int:
        """The user that this libvirt runs the guest's QEMU as."""
        if not self.qemu_label:
            return hypervisor.qemu_uid(connection)
        try:
            return hypervisor.uid_of_label(self.qemu_label)
        except KeyError:
            raise PenstockError(
                f"{self.name} runs as {self.qemu_label}, and there is no such user here; add it"
            ) from None


class Cookie(BaseModel):
    """What the destination needs in a later session to find the guest, or to undo `prepare`.

    The source stores it in its record, so it holds no secrets.
    """

    name: str
    uuid: str
    fleet: str | None
    new_disks: dict[str, str]
    """The storage identity of each disk that the destination lacked, by the disk's name."""
    new_groups: list[str]
    old_disks: dict[str, Settings] = Field(default_factory=dict)
    """The earlier settings of each disk that the destination had already, by the disk's name."""
    socket_folder: Path | None = None
    """Where both hosts keep the migration's sockets. A record of the release dd5b2cc has none."""


def status_of(connection: libvirt.virConnect, guest: Cookie | MigratingGuest) -> Status:
    """The state of this libvirt's copy of the guest."""
    try:
        domain = connection.lookupByName(guest.name)
        state, reason = domain.state()
    except libvirt.libvirtError as error:
        if error.get_error_code() == libvirt.VIR_ERR_NO_DOMAIN:
            return Status.ABSENT
        raise PenstockError(f"cannot ask libvirt about {guest.name}: {error}") from error
    if domain.UUIDString() != guest.uuid:
        return Status.OTHER_DOMAIN
    if state == libvirt.VIR_DOMAIN_SHUTOFF:
        return Status.MIGRATED if reason == libvirt.VIR_DOMAIN_SHUTOFF_MIGRATED else Status.SHUT_OFF
    return {
        (libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_STARTING_UP): Status.MIGRATING,
        (libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_MIGRATION): Status.MIGRATING,
        (libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_USER): Status.PAUSED,
    }.get((state, reason), Status.RUNNING)


def remove(connection: libvirt.virConnect, cookie: Cookie) -> None:
    """Destroy and undefine this libvirt's stale copy of the guest. A running copy is refused."""
    failures = []

    def try_remove() -> bool:
        while (status := status_of(connection, cookie)) not in (Status.ABSENT, Status.OTHER_DOMAIN):
            if status is Status.RUNNING:
                raise PenstockError(f"{cookie.name} has been resumed; let only one host run it")
            try:
                domain = connection.lookupByUUIDString(cookie.uuid)
                if domain.isActive():
                    domain.destroy()
                else:
                    domain.undefineFlags(_KEEP_FILES)
            except libvirt.libvirtError as error:  # libvirt may be removing it too.
                failures.append(error)
                return False
        return True

    if not wait_until(try_remove, TIMEOUT_S, interval_s=0.2):
        raise failures[-1]


@contextmanager
def editing_fleet(fleet: str) -> Iterator[FleetState]:
    """Change a fleet's record under a lock, since several of its guests may migrate at once."""
    with locks.held(f"members@{fleet}", f"fleet {fleet} is busy; try again", TIMEOUT_S):
        state = fleet_state.load(fleet)
        yield state
        state.save()


def remove_from_fleet(fleet: str, name: str) -> None:
    """Remove a guest that is not on this host from its fleet's record, and delete its files."""
    with editing_fleet(fleet) as state:
        state.members = [member for member in state.members if member.name != name]
    shutil.rmtree(state.folder / name, ignore_errors=True)


def image_id(state: FleetState) -> str:
    """An id of the build of a fleet's image. It covers the file system's random hash seed."""
    with Image(state.folder / "image").root.open("rb") as root:
        return hashlib.sha256(root.read(units.MIB)).hexdigest()
