"""Which VM has each disk.

The target records the domain that a disk was attached to. libvirt is asked whether that still
holds, and about disks that were attached by hand or by a release that kept no record.
"""

import os
import urllib.parse
import xml.etree.ElementTree as ET
from collections.abc import Sequence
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
    """VMs by disk. Without a URI the system's libvirt is asked if it runs, and none is started."""
    owners = {
        disk: member.name
        for state in fleet_state.load_all().values()
        if state.rpc_socket.resolve() == rpc_socket.resolve()
        for member in state.members
        for disk in (member.disk, member.boot_disk)
        if disk
    }
    owners |= {disk.name: disk.domain.name for disk in disks if disk.domain}
    unknown = [disk for disk in disks if disk.connected and disk.name not in owners]
    if unknown and (uri := hypervisor.users_uri(uri)):
        with closing(hypervisor.connect(uri)) as connection:
            owners |= _among_running(connection, unknown)
    elif unknown and _system_runs():
        with suppress(libvirt.libvirtError), closing(libvirt.openReadOnly(_SYSTEM_URI)) as system:
            owners |= _among_running(system, unknown)
    return owners


def record_of(domain: libvirt.virDomain) -> Domain:
    """What the target is to record of a disk's domain."""
    return Domain(domain.name(), domain.UUIDString(), recorded_uri(domain.connect()))


def recorded_uri(connection: libvirt.virConnect) -> str:
    """A connection's URI. Each user has a session of their own, so that of a session says whose."""
    uri: str = connection.getURI()
    parts = urllib.parse.urlsplit(uri)
    if parts.path == "/session" and "socket" not in urllib.parse.parse_qs(parts.query):
        uri += f"#uid={os.geteuid()}"
    return uri


def uri_to_ask(record: Domain) -> str | None:
    """The recorded URI, unless it is another user's session or would run a command to connect."""
    uri, _, whose = record.uri.partition("#uid=")
    parts = urllib.parse.urlsplit(uri)
    is_local = not parts.netloc and parts.scheme.partition("+")[2] in ("", "unix")
    return uri if is_local and whose in ("", str(os.geteuid())) else None


def in_libvirt(connection: libvirt.virConnect, disk: Disk) -> list[Owner]:
    """The domains of one libvirt that have the disk, running or not."""
    owners = []
    for domain in connection.listAllDomains():
        try:
            is_saved = has_saved(domain, disk.socket)
            flags = (0, libvirt.VIR_DOMAIN_XML_INACTIVE)
            definitions = (ET.fromstring(domain.XMLDesc(each)) for each in flags)
            if is_saved or any(domains.uses_socket(each, disk.socket) for each in definitions):
                owners.append(Owner(domain.name(), domain.UUIDString(), is_saved))
        except libvirt.libvirtError as error:
            if error.get_error_code() != libvirt.VIR_ERR_NO_DOMAIN:
                raise
    return owners


def in_recorded_libvirt(disk: Disk) -> list[Owner]:
    """Like `in_libvirt`, for that of the disk's record. It is an error if that cannot be asked."""
    if disk.domain is None:
        return []
    cause = "only its own user or host can"
    if uri := uri_to_ask(disk.domain):
        try:
            with closing(
                libvirt.openReadOnly(uri) if uri == _SYSTEM_URI else libvirt.open(uri)
            ) as c:
                return in_libvirt(c, disk)
        except libvirt.libvirtError as error:
            cause = str(error)
    raise PenstockError(
        f"disk {disk.name} is attached to {disk.domain.name}, and its libvirt at {disk.domain.uri} "
        f"cannot be asked whether that still holds ({cause}); if the domain is gone, run "
        f"`penstock rpc penstock_disk_set_domain name={disk.name}`"
    )


def anywhere(disk: Disk, uri: str | None) -> list[Owner]:
    """The disk's domains in the first libvirt that has any.

    That of its record is asked first, then the one that the user names, then those that `attach`
    uses by default. No libvirt is started unless it has domains.
    """
    if owners := in_recorded_libvirt(disk):
        return owners
    with hypervisor.explained(f"cannot ask libvirt whether a domain has disk {disk.name}"):
        for each in filter(None, (hypervisor.users_uri(uri), _session_with_domains())):
            with closing(hypervisor.connect(each)) as connection:
                if owners := in_libvirt(connection, disk):
                    return owners
        if not _system_runs():
            return _in_stopped_system(disk)
        with closing(libvirt.openReadOnly(_SYSTEM_URI)) as system:
            return in_libvirt(system, disk)


def has_saved(domain: libvirt.virDomain, socket: Path) -> bool:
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


def _session_with_domains() -> str | None:
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return "qemu:///session" if os.geteuid() and any(config.glob("libvirt/qemu/*.xml")) else None


def _in_stopped_system(disk: Disk) -> list[Owner]:
    owners = []
    for file in sorted(_SYSTEM_DEFINITIONS.glob("*.xml")):
        with suppress(OSError, ET.ParseError):
            if domains.uses_socket(definition := ET.parse(file).getroot(), disk.socket):
                is_saved = Path(f"/var/lib/libvirt/qemu/save/{file.stem}.save").exists()
                owners.append(Owner(file.stem, definition.findtext("uuid", ""), is_saved))
    return owners


def _among_running(connection: libvirt.virConnect, disks: Sequence[Disk]) -> dict[str, str]:
    owners: dict[str, str] = {}
    for domain in connection.listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE):
        with suppress(libvirt.libvirtError):  # It may have ended since.
            sockets = domains.sockets(ET.fromstring(domain.XMLDesc()))
            owners |= {d.name: domain.name() for d in disks if d.socket.resolve() in sockets}
    return owners
