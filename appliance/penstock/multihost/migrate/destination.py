"""The destination's operations in a live migration, which the source calls over SSH.

What `prepare` creates is undone when the session ends, unless libvirt has the guest by then. A
paused copy may be stale or may be the only one, so only the source decides to `finish` or `cancel`.
"""

import os
import urllib.parse
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from pathlib import Path

import libvirt
from pydantic import BaseModel

from penstock.errors import AlreadyExists, PenstockError
from penstock.multihost import portable_disks
from penstock.multihost.migrate import copies, sockets
from penstock.multihost.migrate.copies import TIMEOUT_S, Cookie, MigratingGuest, Status
from penstock.ssh.agent import Session, operation
from penstock.storage import disk_settings, disks, qos
from penstock.util import locks, processes
from penstock.util.waiting import wait_until
from penstock.vm import disk_owners, fleet_state, guest_definition, guest_image, hypervisor
from penstock.vm.fleet_state import FleetState, Member


class Prepared(BaseModel):
    libvirt_socket: Path
    libvirt_uri: str
    disk_sockets: dict[str, Path]
    listener: sockets.Listener
    fleet: FleetState | None
    image_id: str | None


@operation
def check(session: Session, guest: MigratingGuest) -> Cookie:
    """Refuse a guest that this host cannot take. This changes nothing."""
    with closing(hypervisor.connect(_uri(session, guest.fleet))) as connection:
        for domain in connection.listAllDomains():
            if domain.name() == guest.name or domain.UUIDString() == guest.uuid:
                raise AlreadyExists(
                    f"it has a domain named {domain.name()} already; undefine that one there"
                )
        guest.qemu_uid(connection)
    if guest.fleet and (folder := fleet_state.load(guest.fleet).folder / guest.name).exists():
        raise AlreadyExists(f"{folder} exists already; delete it")
    target = portable_disks.local_target(guest.fleet)
    old = {}
    for portable in guest.disks:
        if disk := portable_disks.check(target, portable):
            portable_disks.check_no_domain(disk, _uri(session, guest.fleet))
            old[portable.name] = disk_settings.read(target, disk)
    new = [portable for portable in guest.disks if portable.name not in old]
    groups = {str(portable.limits["group"]) for portable in guest.disks if portable.group}
    known = {each["group"] for each in qos.of_groups(target)} if groups else set()
    return Cookie(
        name=guest.name,
        uuid=guest.uuid,
        fleet=guest.fleet,
        new_disks={portable.name: portable.backing.identity for portable in new},
        new_groups=sorted(groups - known),
        old_disks=old,
        socket_folder=sockets.new_folder_path(),
    )


@operation
def prepare(
    session: Session, guest: MigratingGuest, cookie: Cookie, listen_on: str | None
) -> Prepared:
    """Serve the guest's disks and listen for its memory. A fleet's guest also joins the fleet."""
    target, uri = portable_disks.local_target(guest.fleet), _uri(session, guest.fleet)
    assert cookie.socket_folder  # `check` has just chosen it.
    session.undo.enter_context(_lock(guest.name))
    with (
        processes.uninterrupted(),
        closing(hypervisor.connect(uri)) as connection,
        ExitStack() as undo,
    ):
        qemu_uid, address = guest.qemu_uid(connection), connection.getURI()
        qemu_gid = hypervisor.private_gid(connection)
        domain = disks.Domain(guest.name, guest.uuid, disk_owners.recorded_uri(connection))
        made = [portable_disks.build(target, portable, undo, domain) for portable in guest.disks]
        for disk in made:
            disks.grant(target, disk, qemu_uid)
        state = fleet_state.load(guest.fleet) if guest.fleet else None
        if state and guest.member:
            _add_to_fleet(state, guest.member, qemu_uid, undo, has_seed=guest.has_seed)
        session.undo.callback(_undo_unless_received, uri, guest, undo.pop_all())
        # This is undone first, which makes a QEMU that still waits for memory give up.
        listener = session.undo.enter_context(
            sockets.receiving(cookie.socket_folder, listen_on, qemu_uid, qemu_gid)
        )
        return Prepared(
            libvirt_socket=_socket_of(address),
            libvirt_uri=address,
            disk_sockets={disk.name: disk.socket for disk in made},
            listener=listener,
            fleet=state,
            image_id=copies.image_id(state) if state else None,
        )


@operation
def status(session: Session, cookie: Cookie) -> Status:
    """The state of our copy. Call this only after the source's libvirt has ended its job."""
    sockets.remove(cookie.socket_folder)
    with closing(hypervisor.connect(_uri(session, cookie.fleet))) as connection:
        return copies.status_of(connection, cookie)


@operation
def finish(session: Session, cookie: Cookie) -> None:
    """Resume our copy. Call this only once the source no longer has the guest."""
    with closing(hypervisor.connect(_uri(session, cookie.fleet))) as connection:
        connection.lookupByUUIDString(cookie.uuid).resume()


@operation
def cancel(session: Session, cookie: Cookie, is_at_source: bool) -> list[str]:
    """Undo `prepare`, and return the names of the disks that this host still serves.

    Our copy of the guest is destroyed only if the source has one that can continue.
    """
    target = portable_disks.local_target(cookie.fleet)
    with closing(hypervisor.connect(_uri(session, cookie.fleet))) as connection:
        if is_at_source:
            copies.remove(connection, cookie)
        with _lock(cookie.name), processes.uninterrupted():
            if copies.status_of(connection, cookie) is Status.ABSENT:
                if cookie.fleet:
                    copies.remove_from_fleet(cookie.fleet, cookie.name)
                for name, identity in cookie.new_disks.items():
                    portable_disks.delete_copy(target, name, identity, cookie.uuid)
                for name, before in cookie.old_disks.items():
                    portable_disks.restore(target, name, before, cookie.uuid)
                for group in cookie.new_groups:
                    portable_disks.delete_group_if_empty(target, group)
    return [disk.name for disk in disks.list_disks(target)]


def _lock(name: str) -> AbstractContextManager[None]:
    """Wait for any agent that has lost its connection, and has yet to undo its changes."""
    refusal = f"another command still prepares for {name}; try again once it has ended"
    return locks.held(f"arrival@{urllib.parse.quote(name)}", refusal, TIMEOUT_S)


def _add_to_fleet(
    state: FleetState, member: Member, qemu_uid: int, undo: ExitStack, *, has_seed: bool
) -> None:
    if (folder := state.folder / member.name).exists():
        raise AlreadyExists(f"{folder} exists already; delete it")
    with copies.editing_fleet(state.name) as now:
        now.members = [*(each for each in now.members if each.name != member.name), member]
    undo.callback(copies.remove_from_fleet, state.name, member.name)
    spec = guest_definition.DomainSpec(
        name=member.name,
        fleet_id=state.id,
        folder=folder,
        image=guest_image.Image(state.folder / "image"),
        accel=state.accel,
        hugepages=state.hugepages,
        memory_bytes=0,
        cpus=member.cpus,
        boot_socket=Path(member.boot_disk) if member.boot_disk else None,
        cloud_init=has_seed,
    )
    guest_definition.write_files(spec, qemu_uid)


def _undo_unless_received(uri: str | None, guest: MigratingGuest, undo: ExitStack) -> None:
    """If the source was killed, libvirt soon drops an incomplete copy, so wait to see that."""

    def final_status() -> Status | None:
        now = copies.status_of(connection, guest)
        if now is not Status.SHUT_OFF:
            return None if now is Status.MIGRATING else now
        with suppress(libvirt.libvirtError):  # A transient domain is about to disappear.
            return now if connection.lookupByName(guest.name).isPersistent() else None
        return None

    with closing(hypervisor.connect(uri)) as connection:
        if wait_until(final_status, TIMEOUT_S, interval_s=0.2) is Status.ABSENT:
            undo.close()


def _uri(session: Session, fleet: str | None) -> str | None:
    return fleet_state.load(fleet).uri if fleet else session.uri


def _socket_of(uri: str) -> Path:
    """The Unix socket of the libvirt daemon with this local URI."""
    parts = urllib.parse.urlsplit(uri)
    if named := urllib.parse.parse_qs(parts.query).get("socket"):
        return Path(named[0])
    home = os.environ.get("XDG_RUNTIME_DIR") or Path.home() / ".cache"
    folder = Path("/run" if parts.path == "/system" else home) / "libvirt"
    for socket in (folder / "virtqemud-sock", folder / "libvirt-sock"):
        if processes.accepts_connections(socket):
            return socket
    raise PenstockError(f"libvirt has no socket in {folder}; add ?socket=PATH to the host's URI")
