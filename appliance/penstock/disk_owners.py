"""Which VM has each disk. The target knows only sockets, so this asks the fleets and libvirt."""

import xml.etree.ElementTree as ET
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

import libvirt

from penstock import domains, fleet_state, hypervisor
from penstock.disks import Disk

_SYSTEM_SOCKETS = ("/run/libvirt/libvirt-sock-ro", "/run/libvirt/virtqemud-sock-ro")


def find(rpc_socket: Path, disks: Sequence[Disk], uri: str | None) -> dict[str, str]:
    """VMs by disk. Without a URI the system's libvirt is asked if it runs, and none is started."""
    owners = {
        disk: member.name
        for state in fleet_state.load_all().values()
        if state.rpc_socket.resolve() == rpc_socket.resolve()
        for member in state.members
        for disk in (member.disk, member.boot_disk)
        if disk
    }
    unknown = [disk for disk in disks if disk.connected and disk.name not in owners]
    if unknown and (uri := hypervisor.users_uri(uri)):
        with closing(hypervisor.connect(uri)) as connection:
            owners |= _among_domains(connection, unknown)
    elif unknown and any(Path(each).exists() for each in _SYSTEM_SOCKETS):
        with (
            suppress(libvirt.libvirtError),
            closing(libvirt.openReadOnly("qemu:///system")) as system,
        ):
            owners |= _among_domains(system, unknown)
    return owners


def _among_domains(connection: libvirt.virConnect, disks: Sequence[Disk]) -> dict[str, str]:
    owners: dict[str, str] = {}
    for domain in connection.listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE):
        with suppress(libvirt.libvirtError):  # It may have ended since.
            definition = ET.fromstring(domain.XMLDesc())
            used = (disk for disk in disks if domains.uses_socket(definition, disk.socket))
            owners |= {disk.name: domain.name() for disk in used}
    return owners
