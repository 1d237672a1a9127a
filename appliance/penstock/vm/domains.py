"""Reads domain XML, ours or the user's, and edits it to add or remove the target's disks.

Nothing here talks to libvirt.
"""

import itertools
import os
import string
import xml.etree.ElementTree as ET
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from penstock.errors import PenstockError
from penstock.specs import Bus
from penstock.util import templates
from penstock.vm import command_line
from penstock.vm.command_line import ARGUMENT, COMMAND_LINE
from penstock.vm.emulators import Qemu
from penstock.vm.fleet_state import Slice

NAMESPACE = "urn:penstock:fleet:1"
QEMU_DISK_ALIAS = "ua-penstock-disk"
# The most request queues that the target gives a controller.
_MAX_QUEUES = 128
# The kinds of QEMU's memory backends that have a descriptor to pass to the target.
_MEMORY_FILES = ("memory-backend-file", "memory-backend-memfd", "memory-backend-shm")

ET.register_namespace("qemu", command_line.QEMU_NAMESPACE)
ET.register_namespace("penstock", NAMESPACE)


def to_text(element: ET.Element) -> str:
    return ET.tostring(element, encoding="unicode")


def has_shared_memory(domain: ET.Element) -> bool:
    """Whether another process can map all of the guest's memory."""
    if not (backends := _memory_arguments(domain)):
        return libvirt_shares_memory(domain)
    shared = {
        each.properties.get("id")
        for each in command_line.options(domain, "object")
        if (kind := each.properties.get("qom-type")) in _MEMORY_FILES
        and each.is_on("share", default=kind != "memory-backend-file")
    }
    return shared.issuperset(backends)


def libvirt_shares_memory(domain: ET.Element) -> bool:
    """Whether libvirt's own elements share the memory, as a vhost-user <disk> requires."""
    shared = domain.find("memoryBacking/access[@mode='shared']") is not None
    default = "shared" if shared else "private"
    modes = [cell.get("memAccess", default) for cell in domain.iterfind("cpu/numa/cell")]
    return set(modes or [default]) == {"shared"}


def can_share_memory(domain: ET.Element) -> bool:
    """Whether `share_memory` has an effect. It has none on memory that QEMU's arguments make."""
    return not _memory_arguments(domain)


def share_memory(domain: ET.Element) -> None:
    """Edit <memoryBacking> so that the memory is shared. Hugepages or a file still hold it."""
    backing = _child(domain, "memoryBacking")
    if backing.find("hugepages") is None and backing.find("source[@type='file']") is None:
        _child(backing, "source").set("type", "memfd")
    _child(backing, "access").set("mode", "shared")
    for cell in domain.iterfind("cpu/numa/cell[@memAccess]"):
        cell.set("memAccess", "shared")
    for module in domain.iterfind("devices/memory[@access]"):
        module.set("access", "shared")


def pinning_obstacle(domain: ET.Element) -> str | None:
    """Why the target will not pin the domain's memory, by the rules that it applies to QEMU."""
    drivers = [each.properties.get("driver", "") for each in command_line.options(domain, "device")]
    balloons = (each.get("model") != "none" for each in domain.iterfind("devices/memballoon"))
    if any(balloons) or any("balloon" in driver for driver in drivers):
        return "the VM has a memory balloon"
    sizes = command_line.options(domain, "m")
    if domain.find("maxMemory") is not None or any("maxmem" in each.properties for each in sizes):
        return "the VM has room to hot-plug virtio-mem"
    for name in ("mon", "monitor", "qmp", "qmp-pretty", "readconfig"):
        if command_line.options(domain, name):
            return f"the VM may get a balloon through QEMU's -{name}"
    return None


def add_disk(
    domain: ET.Element,
    bus: Bus,
    socket: Path,
    queues: int | None = None,
    *,
    qemu: Qemu | None = None,
    packed: bool = False,
) -> None:
    """Connect the domain to a controller's socket. scsi reconnects only if `qemu` supports it."""
    queues = queues or default_queues(domain)
    if bus == "blk" and libvirt_shares_memory(domain):
        _child(domain, "devices").append(blk_disk(socket, free_dev(domain), queues, packed=packed))
        return
    address = _free_address(domain)
    chardev = f"penstock-{bus}{address['slot']}"
    values = {"id": chardev, "socket": socket, "queues": queues, "packed": packed}
    reconnect = qemu.scsi_reconnect_option if qemu else None
    if bus == "blk":
        # Every QEMU can reconnect blk, and spells the option as it does for scsi.
        template, reconnect = "disk-blk-arguments", reconnect or "reconnect=1"
    else:
        template = "disk-scsi"
    _add_arguments(domain, from_template(template, reconnect=reconnect, **values, **address))


def default_queues(*definitions: ET.Element) -> int | None:
    """None leaves it to QEMU, which asks for one for each vCPU, and fails if that is too many."""
    vcpus = max(int(each.findtext("vcpu") or 1) for each in definitions)
    return _MAX_QUEUES if vcpus > _MAX_QUEUES else None


def add_kernel_disk(domain: ET.Element, wwpn: str) -> None:
    """Connect the domain to a vhost-scsi target of the host's kernel."""
    _child(domain, "devices").append(from_template("disk-kernel", wwpn=wwpn))


def add_qemu_disk(domain: ET.Element, part: Slice, serial: str, cores: Sequence[int]) -> None:
    """Give the domain a disk that its own QEMU serves, from an I/O thread on these cores."""
    ET.SubElement(domain, "iothreads").text = "1"
    pin = {"iothread": "1", "cpuset": ",".join(map(str, cores))}
    ET.SubElement(_child(domain, "cputune"), "iothreadpin", pin)
    values = {"part": part, "serial": serial, "alias": QEMU_DISK_ALIAS}
    if part.source:
        _child(domain, "devices").append(from_template("disk-qemu", dev=free_dev(domain), **values))
    else:
        _add_arguments(domain, from_template("disk-qemu-null", **values, **_free_address(domain)))


def renew_scsi_reconnect(domain: ET.Element, socket: Path, qemu: Qemu) -> None:
    """Replace a scsi controller's reconnect option with the one that this QEMU understands."""
    for chardev in command_line.chardevs(domain, socket):
        parts = command_line.split(chardev.value.attrib["value"])
        others = [part for part in parts if not part.startswith("reconnect")]
        chardev.value.set("value", ",".join(filter(None, (*others, qemu.scsi_reconnect_option))))


def blk_disk(
    socket: Path, dev: str, queues: int | None = None, *, packed: bool = False
) -> ET.Element:
    # By this alias libvirt's hook knows our disks from those of other vhost-user servers.
    values = {"socket": socket, "alias": f"ua-penstock-{zlib.crc32(bytes(socket)):08x}"}
    return from_template("disk-blk", dev=dev, queues=queues, packed=packed, **values)


def free_dev(*definitions: ET.Element) -> str:
    """The first of vda, vdb, ... that none of a domain's definitions uses."""
    used = {t.get("dev") for each in definitions for t in each.iterfind("devices/disk/target")}
    names = (
        "vd" + "".join(letters)
        for length in itertools.count(1)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
    )
    return next(name for name in names if name not in used)


def find_blk_disk(domain: ET.Element, socket: Path) -> ET.Element | None:
    for disk in domain.iterfind("devices/disk[@type='vhostuser']"):
        if any(
            command_line.is_same(source.get("path"), socket) for source in disk.iterfind("source")
        ):
            return disk
    return None


def sockets(domain: ET.Element) -> set[Path]:
    """The sockets of its vhost-user disks and of its command line, with links resolved."""
    paths = [each.get("path") for each in domain.iterfind("devices/disk[@type='vhostuser']/source")]
    paths += [each.properties.get("path") for each in command_line.chardevs(domain)]
    return {Path(os.path.realpath(path)) for path in paths if path}


def uses_socket(domain: ET.Element, socket: Path) -> bool:
    """Whether the domain connects to this socket, by a <disk> or by QEMU's command line."""
    return Path(os.path.realpath(socket)) in sockets(domain)


def remove_scsi_disk(domain: ET.Element, socket: Path) -> bool:
    """Remove a socket and its devices from QEMU's command line. Returns whether it was there.

    Every scsi controller is on the command line, and a blk disk may be too.
    """
    chardevs = command_line.chardevs(domain, socket)
    ids = {each.properties.get("id", "") for each in chardevs}
    devices = command_line.options(domain, "device")
    for option in chardevs + [each for each in devices if each.properties.get("chardev") in ids]:
        _child(domain, COMMAND_LINE).remove(option.flag)
        _child(domain, COMMAND_LINE).remove(option.value)
    return bool(chardevs)


def _memory_arguments(domain: ET.Element) -> list[str]:
    """The ids of the memory backends that QEMU's command line uses as the guest's RAM."""
    return [
        option.properties[key]
        for name, key in (("numa", "memdev"), ("machine", "memory-backend"))
        for option in command_line.options(domain, name)
        if option.properties.get(key)
    ]


def from_template(template: str, **values: object) -> ET.Element:
    return ET.fromstring(templates.render(f"libvirt-xml/{template}.xml.j2", **values))


def _child(parent: ET.Element, tag: str) -> ET.Element:
    child = parent.find(tag)
    return ET.SubElement(parent, tag) if child is None else child


def _add_arguments(domain: ET.Element, arguments: ET.Element) -> None:
    parent = _child(domain, COMMAND_LINE)
    # libvirt's schema wants every <arg> ahead of the first <env>.
    end = len(parent.findall(ARGUMENT))
    parent[end:end] = list(arguments)


def _free_address(domain: ET.Element) -> dict[str, object]:
    # libvirt cannot see devices on the command line. It fills the root bus from the bottom,
    # so we fill it from the top, below the two slots that q35 reserves.
    used = {
        int(address.get("slot", "0"), 0)
        for address in domain.iterfind("devices/*/address[@type='pci']")
        if int(address.get("bus", "0"), 0) == 0
    }
    for device in command_line.options(domain, "device"):
        with suppress(ValueError):
            used.add(int(device.properties.get("addr", "").partition(".")[0], 16))
    free = [slot for slot in range(0x1C, 0x0F, -1) if slot not in used]
    if not free:
        raise PenstockError(f"{domain.findtext('name')} has no free PCI slot; use a blk disk")
    q35 = any("q35" in kind.get("machine", "") for kind in domain.iterfind("os/type"))
    return {"bus": "pcie.0" if q35 else "pci.0", "slot": free[0]}
