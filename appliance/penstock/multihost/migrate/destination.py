"""The destination's part in a live migration: disks, a fleet guest's files, and sockets.

All of it is taken back when the session ends, unless libvirt has the guest by then. A copy
that is paused may be stale or the only one, so only its source may have it resumed or evicted.
"""

import hashlib
import os
import shutil
import time
import urllib.parse
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from enum import Enum
from pathlib import Path

import libvirt
from pydantic import BaseModel

from penstock.errors import PenstockError
from penstock.multihost import disk_recipes, targets
from penstock.multihost.disk_recipes import Blueprint
from penstock.multihost.migrate import sockets as migration_sockets
from penstock.ssh.agent import Session, operation
from penstock.storage import disk_settings, disks, qos
from penstock.storage.disk_settings import Settings
from penstock.util import locks, processes, units
from penstock.vm import disk_owners, domains, fleet_state, guest_image, hypervisor
from penstock.vm.fleet_state import FleetState, Member

_SETTLE_S = 120
# They may be on storage that the other host's copy uses too. Older libvirts lack the second flag.
_KEEP_FILES = libvirt.VIR_DOMAIN_UNDEFINE_KEEP_NVRAM | getattr(
    libvirt, "VIR_DOMAIN_UNDEFINE_KEEP_TPM", 0
)


class Standing(Enum):
    """What one host's libvirt has of a guest."""

    ABSENT = "absent"
    STRANGER = "another domain"
    LEFT = "shut off by a migration"
    OFF = "shut off"
    MIGRATING = "paused by a migration"
    """It is still coming in, or has stopped for the switch-over."""
    PAUSED = "paused"
    """As by `virsh suspend`. A copy that has come in whole is so too."""
    RUNNING = "running"
    """Or in a state that only running leads to."""


class Traveller(BaseModel):
    """The guest that is to come."""

    name: str
    uuid: str
    disks: list[Blueprint]
    qemu_label: str | None = None
    """The user that its definition runs QEMU as."""
    fleet: str | None = None
    member: Member | None = None
    has_seed: bool = False


class Ticket(BaseModel):
    """What a later session needs to find the guest, or take back what was made. It has no keys."""

    name: str
    uuid: str
    fleet: str | None
    new_disks: dict[str, str]
    """The identity of each that this host lacked, by name."""
    new_groups: list[str]
    old_disks: dict[str, Settings] = {}
    """The settings of each that this host had already, by name."""
    socket_folder: Path | None = None
    """Where both hosts keep the migration's sockets."""


class Berth(BaseModel):
    """What was made ready for it."""

    libvirt_socket: Path
    libvirt_uri: str
    sockets: dict[str, Path]
    """By disk."""
    listener: migration_sockets.Listener
    fleet: FleetState | None
    image: str | None


def image_id(state: FleetState) -> str:
    """The same for two copies of one build: it covers the file system's random hash seed."""
    with _image(state).root.open("rb") as root:
        return hashlib.sha256(root.read(units.MIB)).hexdigest()


@operation
def check(session: Session, guest: Traveller) -> Ticket:
    """Refuse a guest that this host cannot take. This changes nothing."""
    with closing(hypervisor.connect(_uri(session, guest.fleet))) as connection:
        for domain in connection.listAllDomains():
            if domain.name() == guest.name or domain.UUIDString() == guest.uuid:
                raise PenstockError(
                    f"it has a domain named {domain.name()} already; undefine that one there"
                )
        qemu_uid_of(connection, guest)
    if guest.fleet and (folder := fleet_state.load(guest.fleet).folder / guest.name).exists():
        raise PenstockError(f"{folder} exists already; delete it")
    target = targets.here(guest.fleet)
    old = {}
    for plan in guest.disks:
        if disk := disk_recipes.check(target, plan):
            disk_recipes.check_no_domain(disk, _uri(session, guest.fleet))
            old[plan.name] = disk_settings.read(target, disk)
    new = [plan for plan in guest.disks if plan.name not in old]
    groups = {str(plan.limits["group"]) for plan in guest.disks if plan.group}
    known = {each["group"] for each in qos.of_groups(target)} if groups else set()
    return Ticket(
        name=guest.name,
        uuid=guest.uuid,
        fleet=guest.fleet,
        new_disks={plan.name: plan.source.identity for plan in new},
        new_groups=sorted(groups - known),
        old_disks=old,
        socket_folder=migration_sockets.new_folder_path(),
    )


@operation
def prepare(
    session: Session, guest: Traveller, socket_folder: Path, listen_on: str | None
) -> Berth:
    """Serve the guest's disks, and for a fleet's guest make its files and its record."""
    target, uri = targets.here(guest.fleet), _uri(session, guest.fleet)
    session.undo.enter_context(_turn(guest.name))
    with (
        processes.uninterrupted(),
        closing(hypervisor.connect(uri)) as connection,
        ExitStack() as undo,
    ):
        qemu_uid, address = qemu_uid_of(connection, guest), connection.getURI()
        qemu_gid = hypervisor.private_gid(connection)
        domain = disks.Domain(
            name=guest.name, uuid=guest.uuid, uri=disk_owners.recorded_uri(connection)
        )
        made = [disk_recipes.build(target, plan, undo, domain) for plan in guest.disks]
        for disk in made:
            disks.grant(target, disk, qemu_uid)
        state = fleet_state.load(guest.fleet) if guest.fleet else None
        if state and guest.member:
            _enrol(state, guest.member, qemu_uid, undo, has_seed=guest.has_seed)
        session.undo.callback(_undo_unless_arrived, uri, guest, undo.pop_all())
        # This is undone first, which makes a QEMU that still waits for memory give up.
        listener = session.undo.enter_context(
            migration_sockets.receiving(socket_folder, listen_on, qemu_uid, qemu_gid)
        )
        return Berth(
            libvirt_socket=_socket_of(address),
            libvirt_uri=address,
            sockets={disk.name: disk.socket for disk in made},
            listener=listener,
            fleet=state,
            image=image_id(state) if state else None,
        )


@operation
def look(session: Session, ticket: Ticket) -> Standing:
    """Call this once the source's libvirt has ended the migration, one way or the other."""
    migration_sockets.remove(ticket.socket_folder)
    with closing(hypervisor.connect(_uri(session, ticket.fleet))) as connection:
        return standing(connection, ticket)


@operation
def resume(session: Session, ticket: Ticket) -> None:
    """The source says that it no longer has the guest."""
    with closing(hypervisor.connect(_uri(session, ticket.fleet))) as connection:
        connection.lookupByUUIDString(ticket.uuid).resume()


@operation
def evict(session: Session, ticket: Ticket, is_at_source: bool) -> list[str]:
    """The guest will not come. Returns the disks that this host serves afterwards."""
    target = targets.here(ticket.fleet)
    with closing(hypervisor.connect(_uri(session, ticket.fleet))) as connection:
        if is_at_source:
            remove(connection, ticket)
        with _turn(ticket.name), processes.uninterrupted():
            if standing(connection, ticket) is Standing.ABSENT:
                if ticket.fleet:
                    strike_off(ticket.fleet, ticket.name)
                for name, identity in ticket.new_disks.items():
                    disk_recipes.retire(target, name, identity, ticket.uuid)
                for name, before in ticket.old_disks.items():
                    disk_recipes.put_back(target, name, before, ticket.uuid)
                for group in ticket.new_groups:
                    disk_recipes.delete_group_if_empty(target, group)
    return [disk.name for disk in disks.list_disks(target)]


def standing(connection: libvirt.virConnect, guest: Ticket | Traveller) -> Standing:
    """On either host."""
    try:
        domain = connection.lookupByName(guest.name)
        state, reason = domain.state()
    except libvirt.libvirtError as error:
        if error.get_error_code() == libvirt.VIR_ERR_NO_DOMAIN:
            return Standing.ABSENT
        raise PenstockError(f"cannot ask libvirt about {guest.name}: {error}") from error
    if domain.UUIDString() != guest.uuid:
        return Standing.STRANGER
    if state == libvirt.VIR_DOMAIN_SHUTOFF:
        return Standing.LEFT if reason == libvirt.VIR_DOMAIN_SHUTOFF_MIGRATED else Standing.OFF
    return {
        (libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_STARTING_UP): Standing.MIGRATING,
        (libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_MIGRATION): Standing.MIGRATING,
        (libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_USER): Standing.PAUSED,
    }.get((state, reason), Standing.RUNNING)


def remove(connection: libvirt.virConnect, ticket: Ticket) -> None:
    """Destroy and undefine the copy that is not the guest. One that runs is refused."""
    deadline = time.monotonic() + _SETTLE_S
    while (now := standing(connection, ticket)) not in (Standing.ABSENT, Standing.STRANGER):
        if now is Standing.RUNNING:
            raise PenstockError(f"{ticket.name} has been resumed; see that only one host runs it")
        try:
            domain = connection.lookupByUUIDString(ticket.uuid)
            if domain.isActive():
                domain.destroy()
            else:
                domain.undefineFlags(_KEEP_FILES)
        except libvirt.libvirtError:  # libvirt may be removing it too.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def strike_off(fleet: str, name: str) -> None:
    """Take a guest that is not here out of a fleet's record, and delete its files."""
    with _editing(fleet) as state:
        state.members = [member for member in state.members if member.name != name]
    shutil.rmtree(state.folder / name, ignore_errors=True)


@contextmanager
def _editing(fleet: str) -> Iterator[FleetState]:
    """Several guests may come and go at once."""
    with locks.held(f"members@{fleet}", f"fleet {fleet} is busy; try again", _SETTLE_S):
        state = fleet_state.load(fleet)
        yield state
        state.save()


def _turn(name: str) -> AbstractContextManager[None]:
    """An agent whose link broke takes a while to notice, and then undoes its part."""
    refusal = f"another command still prepares for {name}; try again once it has ended"
    return locks.held(f"arrival@{urllib.parse.quote(name)}", refusal, _SETTLE_S)


def qemu_uid_of(connection: libvirt.virConnect, guest: Traveller) -> int:
    """The user that this host runs the guest's QEMU as."""
    if not guest.qemu_label:
        return hypervisor.qemu_uid(connection)
    try:
        return hypervisor.uid_of_label(guest.qemu_label)
    except KeyError:
        raise PenstockError(
            f"{guest.name} runs as {guest.qemu_label}, and there is no such user here; add it"
        ) from None


def _enrol(
    state: FleetState, member: Member, qemu_uid: int, undo: ExitStack, *, has_seed: bool
) -> None:
    if (folder := state.folder / member.name).exists():
        raise PenstockError(f"{folder} exists already; delete it")
    with _editing(state.name) as now:
        now.members = [*(each for each in now.members if each.name != member.name), member]
    undo.callback(strike_off, state.name, member.name)
    spec = domains.DomainSpec(
        name=member.name,
        fleet_id=state.id,
        folder=folder,
        image=_image(state),
        accel=state.accel,
        hugepages=state.hugepages,
        memory_bytes=0,
        cpus=member.cpus,
        boot_socket=Path(member.boot_disk) if member.boot_disk else None,
        cloud_init=has_seed,
    )
    domains.write_files(spec, qemu_uid)


def _undo_unless_arrived(uri: str | None, guest: Traveller, undo: ExitStack) -> None:
    """The command may have been killed. libvirt then drops a copy that has not come in whole."""
    deadline = time.monotonic() + _SETTLE_S
    with closing(hypervisor.connect(uri)) as connection:
        while (now := standing(connection, guest)) is Standing.MIGRATING or (
            now is Standing.OFF and not _is_defined(connection, guest.name)
        ):
            if time.monotonic() > deadline:
                return
            time.sleep(0.2)
    if now is Standing.ABSENT:
        undo.close()


def _is_defined(connection: libvirt.virConnect, name: str) -> bool:
    try:
        return bool(connection.lookupByName(name).isPersistent())
    except libvirt.libvirtError:
        return False


def _image(state: FleetState) -> guest_image.Image:
    return guest_image.Image(state.folder / "image")


def _uri(session: Session, fleet: str | None) -> str | None:
    return fleet_state.load(fleet).uri if fleet else session.uri


def _socket_of(uri: str) -> Path:
    parts = urllib.parse.urlsplit(uri)
    if named := urllib.parse.parse_qs(parts.query).get("socket"):
        return Path(named[0])
    home = os.environ.get("XDG_RUNTIME_DIR") or Path.home() / ".cache"
    folder = Path("/run" if parts.path == "/system" else home) / "libvirt"
    for socket in (folder / "virtqemud-sock", folder / "libvirt-sock"):
        if processes.accepts_connections(socket):
            return socket
    raise PenstockError(f"libvirt has no socket in {folder}; add ?socket=PATH to the host's URI")
