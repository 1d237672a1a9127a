"""Attaches disks to libvirt domains, ours or the user's, and detaches them.

Only the disk's own XML is added or removed. A blk disk is hot-plugged. A scsi controller cannot be,
so a scsi disk joins one that the running domain has already, or else waits for its next start.
"""

import time
import xml.etree.ElementTree as ET
from pathlib import Path

import libvirt

from penstock import disks, domains, hypervisor
from penstock.errors import PenstockError
from penstock.target import Target

_STORED = libvirt.VIR_DOMAIN_XML_INACTIVE | libvirt.VIR_DOMAIN_XML_SECURE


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
    disk = disks.find(target, disk_name)
    with hypervisor.explained(f"cannot attach {disk_name} to {domain_name}"):
        domain = connection.lookupByName(domain_name)
        live, stored = _definitions(domain)
        definitions = [each for each in (live, stored) if each is not None]
        if not all(map(domains.has_shared_memory, definitions)):
            raise PenstockError(
                f"{domain_name} does not share its memory, which the target needs; run "
                f"`virsh edit {domain_name}`, add <memoryBacking><source type='memfd'/>"
                "<access mode='shared'/></memoryBacking>, and start it anew"
            )
        _check_unshared(connection, disk, domain_name)
        if disk.bus == "scsi" and not any(domains.uses_socket(d, disk.socket) for d in definitions):
            disk = _alone(target, disk)
            if live is not None and not queues and (host := _host_in(target, definitions)):
                _protect_from_balloon(target, host, definitions)
                disks.move(target, disk, host)
                return True
        _protect_from_balloon(target, disk.controller, definitions)
        disks.grant(target, disk, _qemu_uid(connection, definitions[0]))
        in_live = live is not None and domains.uses_socket(live, disk.socket)
        add_live = live is not None and not in_live
        add_stored = stored is not None and not domains.uses_socket(stored, disk.socket)
        if disk.bus == "blk":
            element = domains.blk_disk(
                disk.socket, domains.free_dev(*definitions), queues, packed=disk.packed
            )
            if flags := _flags(live=add_live, stored=add_stored):
                domain.attachDeviceFlags(domains.to_text(element), flags)
            return live is not None
        if stored is None and add_live:
            raise PenstockError(
                f"{domain_name} is transient, and a scsi controller cannot be hot-plugged; "
                "use a blk disk"
            )
        if stored is not None:
            qemu = hypervisor.qemu_of(connection, stored.findtext("devices/emulator"))
            if add_stored:
                domains.add_disk(stored, "scsi", disk.socket, queues, qemu=qemu, packed=disk.packed)
            else:
                domains.renew_scsi_reconnect(stored, disk.socket, qemu)
            connection.defineXML(domains.to_text(stored))
        return in_live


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
    """Take a disk away. Returns whether it is gone now, and not only once the domain stops."""
    disk = disks.find(target, disk_name)
    with hypervisor.explained(f"cannot detach {disk_name} from {domain_name}"):
        domain = connection.lookupByName(domain_name)
        live, stored = _definitions(domain)
        in_live, in_stored = (
            each is not None and domains.uses_socket(each, disk.socket) for each in (live, stored)
        )
        if not in_live and not in_stored:
            raise PenstockError(f"disk {disk_name} is not attached to {domain_name}")
        if disk.controller != disk.name:
            disks.move(target, disk, disk.name)
            return True
        if disk.bus == "scsi":
            disks.check_no_riders(target, disk)
            if stored is not None and in_stored:
                domains.remove_scsi_disk(stored, disk.socket)
                connection.defineXML(domains.to_text(stored))
            return not in_live
        if live is not None and (element := domains.find_blk_disk(live, disk.socket)) is not None:
            domain.detachDeviceFlags(domains.to_text(element), libvirt.VIR_DOMAIN_AFFECT_LIVE)
            _wait_for_release(domain, disk, timeout_s)
        if (
            stored is not None
            and (element := domains.find_blk_disk(stored, disk.socket)) is not None
        ):
            domain.detachDeviceFlags(domains.to_text(element), libvirt.VIR_DOMAIN_AFFECT_CONFIG)
        return True


def _protect_from_balloon(target: Target, controller: str, definitions: list[ET.Element]) -> None:
    """A drive would go on using pinned pages that the domain has given back to the host."""
    for definition in definitions:
        balloon = definition.find("devices/memballoon")
        has_balloon = balloon is not None and balloon.get("model") != "none"
        if has_balloon or definition.find("devices/memory[@model='virtio-mem']") is not None:
            target.call("penstock_vhost_set_copying", ctrlr=controller, enable=True)


def _alone(target: Target, disk: disks.Disk) -> disks.Disk:
    """Part a scsi disk from those that it shared a controller with in a domain that is gone."""
    disks.check_unused(disk)
    for rider in disks.riders(target, disk) if disk.controller == disk.name else [disk]:
        disks.move(target, rider, rider.name)
    return disks.find(target, disk.name)


def _host_in(target: Target, definitions: list[ET.Element]) -> str | None:
    """A scsi controller with room for a target, which the domain has now and will keep."""
    for name, controller in sorted(target.controllers().items()):
        targets = controller["backend_specific"].get("scsi")
        if (
            targets is not None
            and len(targets) < disks.MAX_SCSI_TARGETS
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


def _check_unshared(connection: libvirt.virConnect, disk: disks.Disk, domain_name: str) -> None:
    for other in connection.listAllDomains():
        if other.name() != domain_name and any(
            each is not None and domains.uses_socket(each, disk.socket)
            for each in _definitions(other)
        ):
            raise PenstockError(
                f"disk {disk.name} is attached to {other.name()}; "
                f"run `penstock disk detach {disk.name} {other.name()}` first"
            )


def _wait_for_release(domain: libvirt.virDomain, disk: disks.Disk, timeout_s: float) -> None:
    # Unplugging is a request to the guest, and libvirt returns whether or not it has agreed.
    deadline = time.monotonic() + timeout_s
    while domain.isActive() and domains.uses_socket(ET.fromstring(domain.XMLDesc()), disk.socket):
        if time.monotonic() > deadline:
            raise PenstockError(
                f"{domain.name()} has not released disk {disk.name} after {timeout_s:g} s; "
                "unmount it in the guest and try again"
            )
        time.sleep(0.2)
