"""Finds the domain that has each disk.

The target records the domain that a disk was attached to. libvirt is asked whether that record is
still true, and about disks that were attached by hand.
"""

import os
import urllib.parse
import xml.etree.ElementTree as ET
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import libvirt

from penstock.errors import PenstockError
from penstock.storage.disks import Disk, Domain
from penstock.util import processes
from penstock.vm import domains, fleet_state, hypervisor

_SYSTEM_URI = "qemu:///system"
_SYSTEM_SOCKETS = ("/run/libvirt/libvirt-sock-ro", "/run/libvirt/virtqemud-sock-ro")
_SYSTEM_DEFINITIONS = Path("/etc/libvirt/qemu")


@dataclass(frozen=True)
class Owner:
    """A domain that has a disk now, or will have it when it starts."""

    name: str
    uuid: str
    is_saved: bool
    """Whether it will resume from `virsh managedsave` with the disk."""


def find(rpc_socket: Path, disks: Sequence[Disk], uri: str | None) -> dict[str, str]:
    """Each disk's VM. Without a URI, the system's libvirt is asked only if it runs already."""
    owners = {
        disk: member.name
        for state in fleet_state.on_target(rpc_socket)
        for member in state.members
        for disk in (member.disk, member.boot_disk)
        if disk
    }
    owners |= {disk.name: disk.domain.name for disk in disks if disk.domain}
    unknown = [disk for disk in disks if disk.connected and disk.name not in owners]
    if unknown and (uri := hypervisor.users_uri(uri)):
        with closing(hypervisor.connect(uri)) as connection:
            owners |= {it.name: vm.name() for it, vm, _ in running_on(connection, unknown)}
    elif unknown and _system_runs():
        with suppress(libvirt.libvirtError), closing(libvirt.openReadOnly(_SYSTEM_URI)) as system:
            owners |= {it.name: vm.name() for it, vm, _ in running_on(system, unknown)}
    return owners


def record_of(domain: libvirt.virDomain) -> Domain:
    """The record that the target stores for a disk of this domain."""
    return Domain(domain.name(), domain.UUIDString(), recorded_uri(domain.connect()))


def recorded_uri(connection: libvirt.virConnect) -> str:
    """A connection's URI. A session's URI also gets the user's id, since each user has one."""
    uri: str = connection.getURI()
    parts = urllib.parse.urlsplit(uri)
    if parts.path == "/session" and "socket" not in urllib.parse.parse_qs(parts.query):
        uri += f"#uid={os.geteuid()}"
    return uri


def uri_to_ask(record: Domain) -> str | None:
    """The recorded URI, unless it is another user's session or would run a command to connect."""
    uri, _, uid = record.uri.partition("#uid=")
    parts = urllib.parse.urlsplit(uri)
    is_local = not parts.netloc and parts.scheme.partition("+")[2] in ("", "unix")
    return uri if is_local and uid in ("", str(os.geteuid())) else None


def definitions(domain: libvirt.virDomain, flags: int = 0) -> list[ET.Element]:
    """The current definition, followed by the stored one if the domain is persistent."""
    kinds = (0, libvirt.VIR_DOMAIN_XML_INACTIVE) if domain.isPersistent() else (0,)
    return [ET.fromstring(domain.XMLDesc(flags | kind)) for kind in kinds]


def as_owner(domain: libvirt.virDomain, socket: Path) -> Owner | None:
    """The domain, if its live, stored or saved definition uses this socket."""
    is_saved = _is_saved_with(domain, socket)
    if is_saved or any(domains.uses_socket(each, socket) for each in definitions(domain)):
        return Owner(domain.name(), domain.UUIDString(), is_saved)
    return None


def in_libvirt(connection: libvirt.virConnect, disk: Disk) -> list[Owner]:
    """The domains of one libvirt that have the disk, running or not."""
    owners = []
    for domain in connection.listAllDomains():
        try:
            if owner := as_owner(domain, disk.socket):
                owners.append(owner)
        except libvirt.libvirtError as error:
            if error.get_error_code() != libvirt.VIR_ERR_NO_DOMAIN:
                raise
    return owners


def in_recorded_libvirt(disk: Disk) -> list[Owner]:
    """`in_libvirt` for the libvirt in the disk's record. It fails if that cannot be asked."""
    if disk.domain is None:
        return []
    cause = "only its own user or host can"
    if uri := uri_to_ask(disk.domain):
        connect = libvirt.openReadOnly if uri == _SYSTEM_URI else libvirt.open
        try:
            with closing(connect(uri)) as connection:
                return in_libvirt(connection, disk)
        except libvirt.libvirtError as error:
            cause = str(error)
    raise PenstockError(
        f"disk {disk.name} is attached to {disk.domain.name}, and its libvirt at {disk.domain.uri} "
        f"cannot be asked whether that still holds ({cause}); if the domain is gone, run "
        f"`penstock rpc penstock_disk_set_domain name={disk.name}`"
    )


def anywhere(disk: Disk, uri: str | None) -> list[Owner]:
    """The disk's domains in the first libvirt that has any.

    The order is the libvirt in the disk's record, the one that the user names, and then the
    defaults of `attach`. A libvirt daemon is started only if it has domains.
    """
    if owners := in_recorded_libvirt(disk):
        return owners
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    session = "qemu:///session" if os.geteuid() and any(config.glob("libvirt/qemu/*.xml")) else None
    with hypervisor.explained(f"cannot ask libvirt whether a domain has disk {disk.name}"):
        for each in filter(None, (hypervisor.users_uri(uri), session)):
            with closing(hypervisor.connect(each)) as connection:
                if owners := in_libvirt(connection, disk):
                    return owners
        if not _system_runs():
            return _in_stopped_system(disk)
        with closing(libvirt.openReadOnly(_SYSTEM_URI)) as system:
            return in_libvirt(system, disk)


def _is_saved_with(domain: libvirt.virDomain, socket: Path) -> bool:
    """Whether a domain will resume from `virsh managedsave` with a device on this socket."""
    if not domain.hasManagedSaveImage():
        return False
    try:
        text = domain.managedSaveGetXMLDesc()
    except libvirt.libvirtError:
        text = domain.XMLDesc()
    return domains.uses_socket(ET.fromstring(text), socket)


def _system_runs() -> bool:
    return any(processes.accepts_connections(Path(each)) for each in _SYSTEM_SOCKETS)


def _in_stopped_system(disk: Disk) -> list[Owner]:
    owners = []
    for file in sorted(_SYSTEM_DEFINITIONS.glob("*.xml")):
        with suppress(OSError, ET.ParseError):
            if domains.uses_socket(definition := ET.parse(file).getroot(), disk.socket):
                is_saved = Path(f"/var/lib/libvirt/qemu/save/{file.stem}.save").exists()
                owners.append(Owner(file.stem, definition.findtext("uuid", ""), is_saved))
    return owners


def running_on(
    connection: libvirt.virConnect, disks: Sequence[Disk]
) -> Iterator[tuple[Disk, libvirt.virDomain, ET.Element]]:
    """Each of these disks that a running domain uses, with the domain and its definition."""
    for domain in connection.listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE):
        try:
            definition = ET.fromstring(domain.XMLDesc())
        except libvirt.libvirtError:
            continue  # The domain has stopped since it was listed.
        sockets = domains.sockets(definition)
        yield from ((it, domain, definition) for it in disks if it.socket.resolve() in sockets)
