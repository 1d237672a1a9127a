"""Attaches disks to libvirt domains, ours or the user's, and detaches them.

Only the disk's own XML is added or removed. A blk disk is hot-plugged. A scsi controller cannot be,
so a scsi disk joins one that the running domain has already, or else waits for its next start.

The target records a disk's domain before libvirt gets the disk, and forgets it after libvirt has
let go. So a command that is killed leaves at worst a record too many, which the next one clears.
"""

import hashlib
import os
import time
import xml.etree.ElementTree as ET
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import libvirt

from penstock.errors import NotFound, PenstockError
from penstock.storage import disks
from penstock.storage.disks import Disk
from penstock.target import Target
from penstock.util import processes
from penstock.vm import disk_owners, domain_locks, domains, hypervisor

_STORED = libvirt.VIR_DOMAIN_XML_INACTIVE | libvirt.VIR_DOMAIN_XML_SECURE
# From the strictest to the laxest.
_PINNING_MODES = ("never", "auto", "always")


def attach(
    target: Target,
    connection: libvirt.virConnect,
    disk_name: str,
    domain_name: str,
    *,
    queues: int | None = None,
) -> bool:
    """Give a domain a disk. Returns whether it has the disk now, and not only from its next start.

    For a disk that the domain has already, this opens the socket to its QEMU again, and lets
    scsi reconnect if the domain's QEMU has learnt to.
    """
    with (
        hypervisor.explained(f"cannot attach {disk_name} to {domain_name}"),
        _locked_disk(target, disk_name) as disk,
        _lock_of(domain := connection.lookupByName(domain_name)),
    ):
        if disk.state != "up":
            raise PenstockError(f"disk {disk_name} is {disk.state}: {disk.reason}")
        if not all(
            each is None or domains.has_shared_memory(each) for each in _definitions(domain)
        ):
            raise PenstockError(
                f"{domain_name} does not share its memory, which the target needs; run "
                f"`virsh edit {domain_name}`, add <memoryBacking><source type='memfd'/>"
                "<access mode='shared'/></memoryBacking>, and start it anew"
            )
        _check_unshared(disk, domain)
        disks.set_domain(target, disk_name, disk_owners.record_of(domain), replace=True)
        try:
            return _add(target, domain, disk, queues)
        except (PenstockError, libvirt.libvirtError):
            with suppress(PenstockError, libvirt.libvirtError):
                _forget_unless_used(target, disks.find(target, disk_name))
            raise


def _add(target: Target, domain: libvirt.virDomain, disk: Disk, queues: int | None) -> bool:
    connection = domain.connect()
    live, stored = _definitions(domain)
    definitions = [each for each in (live, stored) if each is not None]
    if disk.bus == "scsi" and not any(domains.uses_socket(d, disk.socket) for d in definitions):
        disk = _alone(target, disk)
        if live is not None and not queues and (host := _host_in(target, disk, definitions)):
            disks.move(target, disk, host)
            return True
    disks.grant(target, disk, _qemu_uid(connection, definitions[0]))
    in_live = live is not None and domains.uses_socket(live, disk.socket)
    add_live = live is not None and not in_live
    add_stored = stored is not None and not domains.uses_socket(stored, disk.socket)
    if disk.bus == "blk" and all(map(domains.libvirt_shares_memory, definitions)):
        element = domains.blk_disk(
            disk.socket, domains.free_dev(*definitions), queues, packed=disk.packed
        )
        if flags := _flags(live=add_live, stored=add_stored):
            domain.attachDeviceFlags(domains.to_text(element), flags)
        return live is not None
    if stored is None and add_live:
        reason = (
            "a scsi controller cannot be hot-plugged; use a blk disk"
            if disk.bus == "scsi"
            else "libvirt hot-plugs a disk only if <memoryBacking> shares the memory; use that"
        )
        raise PenstockError(f"{domain.name()} is transient, and {reason}")
    if stored is not None:
        qemu = hypervisor.qemu_of(connection, stored.findtext("devices/emulator"))
        if add_stored:
            domains.add_disk(stored, disk.bus, disk.socket, queues, qemu=qemu, packed=disk.packed)
        elif disk.bus == "scsi":
            domains.renew_scsi_reconnect(stored, disk.socket, qemu)
        connection.defineXML(domains.to_text(stored))
    return in_live


def describe_data_path(
    target: Target, connection: libvirt.virConnect, disk_name: str, domain_name: str
) -> str:
    """A sentence on whether an attached disk's data is copied, or will be, and why."""
    disk = disks.find(target, disk_name)
    backend = target.controllers()[disk.controller]["backend_specific"]
    unit = backend.get("block") or next(
        each["luns"][0] for each in backend["scsi"] if each["scsi_dev_num"] == disk.scsi_target
    )
    path, reason = unit["data_path"], unit["data_path_reason"]
    if path is None:
        with hypervisor.explained(f"cannot read the definition of {domain_name}"):
            found = _definitions(connection.lookupByName(domain_name))
        having = [d for d in found if d is not None and domains.uses_socket(d, disk.socket)]
        obstacle = domains.pinning_obstacle(having[0]) if having else "the VM is not known"
        path = "copied" if obstacle else "zero-copy"
        reason = obstacle or "the VM has no balloon and cannot get virtio-mem"
    return f"Its data path is {path}: {reason}."


def hot_plug_caveat(connection: libvirt.virConnect, domain_name: str) -> str | None:
    """What to tell a user who has plugged a blk disk into a running domain, if anything."""
    # libvirt 9.0 loses the reconnect time of a Unix socket that it hot-plugs. 11.3 does not.
    if (version := connection.getLibVersion()) >= 11_003_000:
        return None
    return (
        f"With libvirt {hypervisor.format_version(version)}, a hot-plugged blk disk may hang if "
        "the target crashes or restarts. That ends with the domain's next start, or with "
        f"`virsh managedsave {domain_name} && virsh start {domain_name}`."
    )


def detach(
    target: Target,
    connection: libvirt.virConnect,
    disk_name: str,
    domain_name: str,
    *,
    timeout_s: float = 60,
) -> bool:
    """Take a disk away. Returns whether it is gone now, and not only once the domain stops.

    The domain's entry is also removed if the disk has been deleted, and the disk's record if the
    domain has.
    """
    with hypervisor.explained(f"cannot detach {disk_name} from {domain_name}"):
        if not any(each.name == disk_name for each in disks.list_disks(target)):
            return _detach_deleted(connection.lookupByName(domain_name), disk_name, timeout_s)
        with _locked_disk(target, disk_name) as disk, ExitStack() as held:
            is_recorded = disk.domain is not None and disk.domain.name == domain_name
            try:
                domain = connection.lookupByName(domain_name)
            except libvirt.libvirtError:
                if is_recorded and _forget_unless_used(target, disk):
                    return True
                raise
            held.enter_context(_lock_of(domain))
            if not _has(domain, disk.socket):
                if is_recorded and _forget_unless_used(target, disk):
                    return True
                raise PenstockError(f"disk {disk_name} is not attached to {domain_name}")
            if disk.controller != disk.name:
                _check_owner_not_saved(disk, domain)
                disks.move(target, disk, disk.name)
            else:
                disks.check_controller_unshared(target, disk)
                if not _remove(domain, disk.socket, timeout_s):
                    return False
            if disk.domain and disk.domain.uuid == domain.UUIDString():
                disks.set_domain(target, disk_name, None)
            return True


def check_unattached(target: Target, disk: Disk, uri: str | None, *, force: bool = False) -> None:
    """Refuse a disk that a domain has, running or not. A record that no longer holds is cleared."""
    if force:
        return
    with _locked_disk(target, disk.name) as disk:
        for owner in disk_owners.anywhere(disk, uri):
            raise PenstockError(
                f"disk {disk.name} is attached to {owner.name}; run `penstock disk detach "
                f"{disk.name} {owner.name}` first, or pass --force"
            )
        if disk.domain:
            disks.set_domain(target, disk.name, None)


def check_not_saved(disk: Disk, uri: str | None) -> None:
    """Refuse a disk that a saved guest will resume with, since it has the disk's data cached."""
    for owner in disk_owners.anywhere(disk, uri):
        if owner.is_saved:
            raise _saved_error(disk, owner.name)


def _check_owner_not_saved(disk: Disk, domain: libvirt.virDomain) -> None:
    if disk_owners.has_saved(domain, disk.socket):
        raise _saved_error(disk, domain.name())


def _saved_error(disk: Disk, domain_name: str) -> PenstockError:
    return PenstockError(
        f"{domain_name} is saved with disk {disk.name} in use, and must find it unchanged; start "
        f"it and shut it down, or discard its state with `virsh managedsave-remove {domain_name}`"
    )


@contextmanager
def _locked_disk(target: Target, name: str) -> Iterator[Disk]:
    """The disk as it is once no other command is changing its domain. Lock it before a domain."""
    disk_id = disks.find(target, name).id
    key = hashlib.sha256(f"{target.rpc_socket.resolve()}/{disk_id}".encode()).hexdigest()
    with domain_locks.held(f"disk/{key}", f"disk {name}"):
        disk = disks.find(target, name)
        if disk.id != disk_id:
            raise PenstockError(f"disk {name} has just been deleted and made anew; try again")
        yield disk


def _lock_of(domain: libvirt.virDomain) -> AbstractContextManager[None]:
    return domain_locks.held(f"domain/{domain.UUIDString()}", f"the disks of {domain.name()}")


def _forget_unless_used(target: Target, disk: Disk) -> bool:
    """Clear a disk's record if its libvirt says that no domain has it. Returns whether it did."""
    if disk_owners.in_recorded_libvirt(disk):
        return False
    disks.set_domain(target, disk.name, None)
    return True


def _has(domain: libvirt.virDomain, socket: Path) -> bool:
    return disk_owners.has_saved(domain, socket) or any(
        each is not None and domains.uses_socket(each, socket) for each in _definitions(domain)
    )


def _remove(domain: libvirt.virDomain, socket: Path, timeout_s: float) -> bool:
    """Remove what libvirt can of a socket's devices. Returns whether that was all of them."""
    live, stored = _definitions(domain)
    if live is not None and (element := domains.find_blk_disk(live, socket)) is not None:
        _unplug(domain, element, socket, timeout_s)
    if stored is not None and domains.remove_scsi_disk(stored, socket):
        domain.connect().defineXML(domains.to_text(stored))
    if stored is not None and (element := domains.find_blk_disk(stored, socket)) is not None:
        domain.detachDeviceFlags(domains.to_text(element), libvirt.VIR_DOMAIN_AFFECT_CONFIG)
    return not _has(domain, socket)


def _detach_deleted(domain: libvirt.virDomain, disk_name: str, timeout_s: float) -> bool:
    """Remove the entries for a socket of the disk's name, unless some other target serves it."""
    with _lock_of(domain):
        found = (domains.sockets(each) for each in _definitions(domain) if each is not None)
        named = [socket for socket in set[Path]().union(*found) if socket.name == disk_name]
        dead = [socket for socket in named if not _is_served(socket)]
        if not dead:
            raise NotFound(f"there is no disk named {disk_name}; `penstock disk list` shows them")
        outcomes = [_remove(domain, socket, timeout_s) for socket in dead]
        return all(outcomes)


def _is_served(socket: Path) -> bool:
    # A socket that we may not open is not known to be dead.
    return socket.exists() and (
        not os.access(socket, os.W_OK) or processes.accepts_connections(socket)
    )


def _alone(target: Target, disk: Disk) -> Disk:
    """Part a scsi disk from those that it shared a controller with in a domain that is gone."""
    disks.check_unused(disk)
    for rider in (
        disks.others_on_controller(target, disk) if disk.controller == disk.name else [disk]
    ):
        disks.move(target, rider, rider.name)
    return disks.find(target, disk.name)


def _host_in(target: Target, disk: Disk, definitions: list[ET.Element]) -> str | None:
    """A scsi controller with room for a target, which the domain has now and will keep.

    Its targets share its pinning, so it must not pin where the disk's own controller would not.
    """
    controllers = target.controllers()
    laxest = _PINNING_MODES.index(controllers[disk.controller]["pinning"])
    for name, controller in sorted(controllers.items()):
        targets = controller["backend_specific"].get("scsi")
        if (
            targets is not None
            and len(targets) < disks.MAX_SCSI_TARGETS
            and _PINNING_MODES.index(controller["pinning"]) <= laxest
            and all(domains.uses_socket(each, Path(controller["socket"])) for each in definitions)
        ):
            return name
    return None


def _definitions(domain: libvirt.virDomain) -> tuple[ET.Element | None, ET.Element | None]:
    """What the domain runs with now, and what it will start with next time."""
    live = ET.fromstring(domain.XMLDesc()) if domain.isActive() else None
    stored = ET.fromstring(domain.XMLDesc(_STORED)) if domain.isPersistent() else None
    return live, stored


def _flags(*, live: bool, stored: bool) -> int:
    return int(libvirt.VIR_DOMAIN_AFFECT_LIVE * live | libvirt.VIR_DOMAIN_AFFECT_CONFIG * stored)


def _qemu_uid(connection: libvirt.virConnect, definition: ET.Element) -> int:
    label = definition.findtext("seclabel[@model='dac']/label")
    return hypervisor.uid_of_label(label) if label else hypervisor.qemu_uid(connection)


def _check_unshared(disk: Disk, domain: libvirt.virDomain) -> None:
    owners = disk_owners.in_libvirt(domain.connect(), disk)
    if disk.domain and disk.domain.uuid != domain.UUIDString():
        owners += disk_owners.in_recorded_libvirt(disk)
    for other in owners:
        if other.uuid != domain.UUIDString():
            raise PenstockError(
                f"disk {disk.name} is attached to {other.name}; "
                f"run `penstock disk detach {disk.name} {other.name}` first"
            )


def _unplug(domain: libvirt.virDomain, element: ET.Element, socket: Path, timeout_s: float) -> None:
    def is_plugged() -> bool:
        live = _definitions(domain)[0]
        return live is not None and domains.find_blk_disk(live, socket) is not None

    try:
        domain.detachDeviceFlags(domains.to_text(element), libvirt.VIR_DOMAIN_AFFECT_LIVE)
    except libvirt.libvirtError as error:
        # An earlier command that was killed may have asked already.
        if "in the process of unplug" not in str(error) and is_plugged():
            raise
    # Unplugging is a request to the guest, and libvirt returns whether or not it has agreed.
    deadline = time.monotonic() + timeout_s
    while is_plugged():
        if time.monotonic() > deadline:
            raise PenstockError(
                f"{domain.name()} has not released disk {socket.name} after {timeout_s:g} s; "
                "unmount it in the guest and try again"
            )
        time.sleep(0.2)
