"""Attaches disks to libvirt domains, ours or the user's, and detaches them.

Only the disk's own XML changes, and <memoryBacking> if the user agrees. A blk disk is hot-plugged.
A scsi controller cannot be, so a scsi disk joins one that the running domain has already, or else
waits for the domain's next start.

The target records a disk's domain before libvirt gets the disk, and clears the record after libvirt
has released it. So a killed command leaves at worst a stale record, which the next one clears.
"""

import hashlib
import os
import xml.etree.ElementTree as ET
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import libvirt

from penstock.errors import NotFound, PenstockError
from penstock.storage import disks
from penstock.storage.disks import Disk
from penstock.target import Target
from penstock.util import locks, processes
from penstock.util.waiting import wait_until
from penstock.vm import disk_owners, domains, hypervisor, socket_probe

_STORED = libvirt.VIR_DOMAIN_XML_INACTIVE | libvirt.VIR_DOMAIN_XML_SECURE
# These are in order, from the strictest to the laxest.
_PINNING_MODES = ("never", "auto", "always")


def attach(
    target: Target,
    connection: libvirt.virConnect,
    disk_name: str,
    domain_name: str,
    *,
    queues: int | None = None,
    share_memory: bool = False,
) -> bool:
    """Attach a disk. Returns False if the domain only gets it at its next start.

    `share_memory` allows the edit that `needs_memory_edit` asks about.

    If the domain has the disk already, this grants its QEMU access to the socket again, and turns
    on scsi reconnection if that QEMU now supports it.
    """
    with (
        hypervisor.explained(f"cannot attach {disk_name} to {domain_name}"),
        _locked_disk(target, disk_name) as disk,
        _lock_domain(domain := connection.lookupByName(domain_name)),
    ):
        if disk.state != "up":
            raise PenstockError(f"disk {disk_name} is {disk.state}: {disk.reason}")
        _check_memory(domain, share_memory)
        _check_no_other_domain(disk, domain)
        disks.set_domain(target, disk_name, disk_owners.record_of(domain), replace=True)
        try:
            return _add(target, domain, disk, queues)
        except (PenstockError, libvirt.libvirtError):
            with suppress(PenstockError, libvirt.libvirtError):
                _clear_stale_record(target, disks.find(target, disk_name))
            raise


def needs_memory_edit(connection: libvirt.virConnect, domain_name: str) -> bool:
    """Whether the domain can take a disk only after an edit of <memoryBacking> that we can make."""
    with hypervisor.explained(f"cannot read the definition of {domain_name}"):
        stored = _live_and_stored(connection.lookupByName(domain_name))[1]
    if stored is None:
        return False
    return not domains.has_shared_memory(stored) and domains.can_share_memory(stored)


def next_start(connection: libvirt.virConnect, domain_name: str) -> str | None:
    """What the user must do for the domain's stored definition to take effect, beyond a start."""
    domain = connection.lookupByName(domain_name)
    if domain.isActive():
        return f"Shut {domain_name} down and start it again. A reboot of the guest is not enough."
    if domain.hasManagedSaveImage():
        return f"{domain_name} is saved, and resumes as it was. Shut it down then, and start it."
    return None


def _check_memory(domain: libvirt.virDomain, may_edit: bool) -> None:
    live, stored = _live_and_stored(domain)
    definition = live if stored is None else stored
    assert definition is not None
    if domains.has_shared_memory(definition):
        return
    edit = "<memoryBacking><source type='memfd'/><access mode='shared'/></memoryBacking>"
    if not domains.can_share_memory(definition):
        fix = "give its memory backends in <qemu:commandline> a file or memfd, and share=on"
    elif stored is None:
        fix = f"create it anew with {edit}"
    elif may_edit:
        return
    else:
        fix = f"pass --share-memory to add {edit} to its definition"
    raise PenstockError(f"{domain.name()} does not share its memory, which the target needs; {fix}")


def _grant(
    target: Target, domain: libvirt.virDomain, disk: Disk, definition: ET.Element, *, plugs: bool
) -> None:
    """Let the domain's QEMU open the socket, and check that it can. If not, it would hang."""
    connection = domain.connect()
    qemu = hypervisor.credentials(connection, definition)
    disks.grant(target, disk, qemu.uid)
    if connection.getType() != "QEMU":
        return
    if obstacle := socket_probe.obstacle(disk.socket, qemu, must_be_served=plugs):
        raise PenstockError(f"cannot attach {disk.name} to {domain.name()}: {obstacle}")


def _add(target: Target, domain: libvirt.virDomain, disk: Disk, queues: int | None) -> bool:
    """Add the disk to each definition that lacks it. Returns whether the running guest has it."""
    connection = domain.connect()
    live, stored = _live_and_stored(domain)
    definitions = [each for each in (live, stored) if each is not None]
    edits_memory = stored is not None and not domains.has_shared_memory(stored)
    if stored is not None and edits_memory:
        domains.share_memory(stored)
    if live is not None and not domains.has_shared_memory(live):
        live = None  # The running guest cannot take the disk.
    if disk.bus == "scsi" and not any(domains.uses_socket(d, disk.socket) for d in definitions):
        disk = _unshare_controller(target, disk)
        may_join = live is not None and not queues
        if may_join and (controller := _controller_to_join(target, disk, definitions)):
            disks.move(target, disk, controller)
            return True
    in_live = live is not None and domains.uses_socket(live, disk.socket)
    add_live = live is not None and not in_live
    add_stored = stored is not None and not domains.uses_socket(stored, disk.socket)
    changing = [each for each in (live, stored) if each is not None]
    is_element = disk.bus == "blk" and all(map(domains.libvirt_shares_memory, changing))
    _grant(target, domain, disk, definitions[0], plugs=add_live and is_element)
    if stored is not None and edits_memory:
        connection.defineXML(domains.to_text(stored))
    if is_element:
        queues = queues or domains.default_queues(*changing)
        element = domains.blk_disk(
            disk.socket, domains.free_dev(*definitions), queues, packed=disk.packed
        )
        flags = libvirt.VIR_DOMAIN_AFFECT_LIVE if add_live else 0
        if flags := flags | (libvirt.VIR_DOMAIN_AFFECT_CONFIG if add_stored else 0):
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
    """A sentence that says whether an attached disk's data is copied, or will be, and why."""
    disk = disks.find(target, disk_name)
    backend = target.controllers()[disk.controller]["backend_specific"]
    unit = backend.get("block") or next(
        each["luns"][0] for each in backend["scsi"] if each["scsi_dev_num"] == disk.scsi_target
    )
    path, reason = unit["data_path"], unit["data_path_reason"]
    if path is None:
        with hypervisor.explained(f"cannot read the definition of {domain_name}"):
            found = disk_owners.definitions(connection.lookupByName(domain_name))
        users = [d for d in found if domains.uses_socket(d, disk.socket)]
        obstacle = domains.pinning_obstacle(users[0]) if users else "the VM is not known"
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
    """Detach a disk. Returns False if the domain keeps it until it stops.

    This also removes a domain's entry for a deleted disk, and a disk's record of a deleted domain.
    """
    with hypervisor.explained(f"cannot detach {disk_name} from {domain_name}"):
        if not any(each.name == disk_name for each in disks.list_disks(target)):
            return _detach_deleted(connection.lookupByName(domain_name), disk_name, timeout_s)
        with _locked_disk(target, disk_name) as disk, ExitStack() as held:
            is_recorded = disk.domain is not None and disk.domain.name == domain_name
            try:
                domain = connection.lookupByName(domain_name)
            except libvirt.libvirtError:
                if is_recorded and _clear_stale_record(target, disk):
                    return True
                raise
            held.enter_context(_lock_domain(domain))
            if not (owner := disk_owners.as_owner(domain, disk.socket)):
                if is_recorded and _clear_stale_record(target, disk):
                    return True
                raise PenstockError(f"disk {disk_name} is not attached to {domain_name}")
            if disk.controller != disk.name:
                _check_owner_not_saved(disk, owner)
                disks.move(target, disk, disk.name)
            else:
                disks.check_controller_unshared(target, disk)
                if not _remove(domain, disk.socket, timeout_s):
                    return False
            if disk.domain and disk.domain.uuid == domain.UUIDString():
                _release(target, disk)
            return True


def check_unattached(target: Target, disk: Disk, uri: str | None, *, force: bool = False) -> None:
    """Refuse a disk that a domain has, running or not. A stale record of a domain is cleared."""
    if force:
        return
    with _locked_disk(target, disk.name) as disk:
        for owner in disk_owners.anywhere(disk, uri):
            raise PenstockError(
                f"disk {disk.name} is attached to {owner.name}; run `penstock disk detach "
                f"{disk.name} {owner.name}` first, or pass --force"
            )
        if disk.domain:
            _release(target, disk)


def check_not_saved(disk: Disk, uri: str | None) -> None:
    """Refuse a disk that a saved guest will resume with, since it has the disk's data cached."""
    for owner in disk_owners.anywhere(disk, uri):
        _check_owner_not_saved(disk, owner)


def _check_owner_not_saved(disk: Disk, owner: disk_owners.Owner) -> None:
    if owner.is_saved:
        raise PenstockError(
            f"{owner.name} is saved with disk {disk.name} in use, and must find it unchanged; "
            "start it and shut it down, or discard its state with "
            f"`virsh managedsave-remove {owner.name}`"
        )


@contextmanager
def _locked_disk(target: Target, name: str) -> Iterator[Disk]:
    """Lock a disk's attachment, and yield its current state. Take this before a domain's lock."""
    disk_id = disks.find(target, name).id
    key = hashlib.sha256(f"{target.rpc_socket.resolve()}/{disk_id}".encode()).hexdigest()
    with locks.held_among_users(f"disk/{key}", f"disk {name}"):
        disk = disks.find(target, name)
        if disk.id != disk_id:
            raise PenstockError(f"disk {name} has just been deleted and made anew; try again")
        yield disk


def _lock_domain(domain: libvirt.virDomain) -> AbstractContextManager[None]:
    return locks.held_among_users(f"domain/{domain.UUIDString()}", f"the disks of {domain.name()}")


def _clear_stale_record(target: Target, disk: Disk) -> bool:
    """Clear a disk's record if its libvirt says that no domain has it. Returns whether it did."""
    if disk_owners.in_recorded_libvirt(disk):
        return False
    _release(target, disk)
    return True


def _release(target: Target, disk: Disk) -> None:
    """Clear a disk's record. All QEMUs may run as one user, who first loses the socket."""
    disks.revoke(target, disk)
    disks.set_domain(target, disk.name, None)


def _remove(domain: libvirt.virDomain, socket: Path, timeout_s: float) -> bool:
    """Remove a socket's devices as far as libvirt can. Returns whether all of them are gone."""
    live, stored = _live_and_stored(domain)
    if live is not None and (element := domains.find_blk_disk(live, socket)) is not None:
        _unplug(domain, element, socket, timeout_s)
    if stored is not None and domains.remove_scsi_disk(stored, socket):
        domain.connect().defineXML(domains.to_text(stored))
    if stored is not None and (element := domains.find_blk_disk(stored, socket)) is not None:
        domain.detachDeviceFlags(domains.to_text(element), libvirt.VIR_DOMAIN_AFFECT_CONFIG)
    return disk_owners.as_owner(domain, socket) is None


def _detach_deleted(domain: libvirt.virDomain, disk_name: str, timeout_s: float) -> bool:
    """Remove the entries for a socket of the disk's name, unless some other target serves it."""
    with _lock_domain(domain):
        found = map(domains.sockets, disk_owners.definitions(domain))
        named = [socket for socket in set[Path]().union(*found) if socket.name == disk_name]
        dead = [socket for socket in named if not _is_served(socket)]
        if not dead:
            raise NotFound(f"there is no disk named {disk_name}; `penstock disk list` shows them")
        outcomes = [_remove(domain, socket, timeout_s) for socket in dead]
        return all(outcomes)


def _is_served(socket: Path) -> bool:
    # If we have no permission to connect, we must assume that it is served.
    return socket.exists() and (
        not os.access(socket, os.W_OK) or processes.accepts_connections(socket)
    )


def _unshare_controller(target: Target, disk: Disk) -> Disk:
    """Separate a scsi disk from those that shared its controller in a domain that is gone."""
    disks.check_unused(disk)
    moving = disks.others_on_controller(target, disk) if disk.controller == disk.name else [disk]
    for each in moving:
        disks.move(target, each, each.name)
    return disks.find(target, disk.name)


def _controller_to_join(target: Target, disk: Disk, definitions: list[ET.Element]) -> str | None:
    """A scsi controller with a free SCSI target, which is in all of the domain's definitions.

    Disks on one controller share its pinning mode, which must not be laxer than this disk's own.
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


def _live_and_stored(domain: libvirt.virDomain) -> tuple[ET.Element | None, ET.Element | None]:
    """The definition that the domain runs with now, and the one that it will next start with."""
    live = ET.fromstring(domain.XMLDesc()) if domain.isActive() else None
    stored = ET.fromstring(domain.XMLDesc(_STORED)) if domain.isPersistent() else None
    return live, stored


def _check_no_other_domain(disk: Disk, domain: libvirt.virDomain) -> None:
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
    def is_unplugged() -> bool:
        live = _live_and_stored(domain)[0]
        return live is None or domains.find_blk_disk(live, socket) is None

    try:
        domain.detachDeviceFlags(domains.to_text(element), libvirt.VIR_DOMAIN_AFFECT_LIVE)
    except libvirt.libvirtError as error:
        # An earlier command that was killed may have started the unplug already.
        if "in the process of unplug" not in str(error) and not is_unplugged():
            raise
    # Unplugging is a request to the guest, and libvirt returns whether or not it has agreed.
    if not wait_until(is_unplugged, timeout_s, interval_s=0.2):
        raise PenstockError(
            f"{domain.name()} has not released disk {socket.name} after {timeout_s:g} s; "
            "unmount it in the guest and try again"
        )
