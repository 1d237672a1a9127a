"""The destination's part in a live migration: disks, a fleet guest's files, and ports.

All of it is taken back when the session ends, unless the guest has arrived by then.
"""

import hashlib
import os
import shutil
import time
import urllib.parse
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import libvirt
from pydantic import BaseModel

from penstock import (
    blueprints,
    disks,
    domains,
    fleet_layout,
    fleet_state,
    hypervisor,
    images,
    processes,
    units,
    volumes,
)
from penstock.blueprints import Blueprint
from penstock.errors import PenstockError
from penstock.fleet_state import FleetState, Member
from penstock.hosts import targets
from penstock.hosts.agent import Session, operation
from penstock.target import Target

_SETTLE_S = 120


class Traveller(BaseModel):
    """The guest that is to come."""

    name: str
    disks: list[Blueprint]
    fleet: str | None = None
    member: Member | None = None
    has_seed: bool = False


class Berth(BaseModel):
    """What was made ready for it."""

    libvirt_socket: Path
    libvirt_path: str
    """/system or /session"""
    sockets: dict[str, Path]
    """By disk."""
    memory_port: int
    disk_port: int
    fio_port: int
    fleet: FleetState | None
    image: str | None


def image_id(state: FleetState) -> str:
    """The same for two copies of one build: it covers the file system's random hash seed."""
    with _image(state).root.open("rb") as root:
        return hashlib.sha256(root.read(units.MIB)).hexdigest()


@operation
def check(session: Session, guest: Traveller) -> None:
    """Refuse a guest that this host cannot take. This changes nothing."""
    with closing(hypervisor.connect(_uri(session, guest))) as connection:
        if _state_of(connection, guest.name):
            raise PenstockError(
                f"it has a domain named {guest.name} already; undefine that one there"
            )
    for plan in guest.disks:
        blueprints.check(targets.here(guest.fleet), plan)


@operation
def prepare(session: Session, guest: Traveller) -> Berth:
    """Serve the guest's disks, and for a fleet's guest make its files and its record."""
    target, uri = targets.here(guest.fleet), _uri(session, guest)
    with (
        processes.uninterrupted(),
        closing(hypervisor.connect(uri)) as connection,
        ExitStack() as undo,
    ):
        qemu_uid, address = hypervisor.qemu_uid(connection), connection.getURI()
        memory_port, disk_port, fio_port = undo.enter_context(fleet_layout.reserved_ports(3))
        made = [blueprints.build(target, plan, undo) for plan in guest.disks]
        for disk in made:
            undo.callback(_revoke, target, disk.name, volumes.controller_calls(target, disk))
            disks.grant(target, disk, qemu_uid)
        state = fleet_state.load(guest.fleet) if guest.fleet else None
        if state and guest.member:
            member = guest.member.model_copy(update={"fio_port": fio_port})
            _enrol(state, member, qemu_uid, undo, has_seed=guest.has_seed)
        berth = Berth(
            libvirt_socket=_socket_of(address),
            libvirt_path=urllib.parse.urlsplit(address).path,
            sockets={disk.name: disk.socket for disk in made},
            memory_port=memory_port,
            disk_port=disk_port,
            fio_port=fio_port,
            fleet=state,
            image=image_id(state) if state else None,
        )
        session.undo.callback(_undo_unless_arrived, uri, guest.name, undo.pop_all())
    return berth


def strike_off(fleet: str, name: str) -> None:
    """Take a guest that is not here out of a fleet's record, and delete its files."""
    state = fleet_state.load(fleet)
    state.members = [member for member in state.members if member.name != name]
    state.save()
    shutil.rmtree(state.folder / name, ignore_errors=True)


def _revoke(target: Target, name: str, before: list[dict[str, Any]]) -> None:
    """Only a new socket forgets a user that it was opened to."""
    blueprints.await_release(target, name)
    if volumes.controller_calls(target, disk := disks.find(target, name)) != before:
        with volumes.released(target, disk) as calls:
            calls[:] = before


def _enrol(
    state: FleetState, member: Member, qemu_uid: int, undo: ExitStack, *, has_seed: bool
) -> None:
    if (folder := state.folder / member.name).exists():
        raise PenstockError(f"{folder} exists already; delete it")
    state.members.append(member)
    state.save()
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


def _undo_unless_arrived(uri: str | None, name: str, undo: ExitStack) -> None:
    """Only libvirt knows how it ended: the command that asked may have been killed."""
    deadline = time.monotonic() + _SETTLE_S
    incoming = [libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_MIGRATION]
    starting = [libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_STARTING_UP]
    with closing(hypervisor.connect(uri)) as connection:
        while (state := _state_of(connection, name)) and time.monotonic() < deadline:
            if state[0] != libvirt.VIR_DOMAIN_SHUTOFF and state not in (incoming, starting):
                return
            time.sleep(0.2)
    if not state:
        undo.close()


def _state_of(connection: libvirt.virConnect, name: str) -> list[int] | None:
    try:
        return list(connection.lookupByName(name).state())
    except libvirt.libvirtError as error:
        if error.get_error_code() == libvirt.VIR_ERR_NO_DOMAIN:
            return None
        raise PenstockError(f"cannot ask libvirt about {name}: {error}") from error


def _image(state: FleetState) -> images.Image:
    return images.Image(state.folder / "image")


def _uri(session: Session, guest: Traveller) -> str | None:
    return fleet_state.load(guest.fleet).uri if guest.fleet else session.uri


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
