"""Freezes the file systems of the guest that uses a disk, through qemu-guest-agent.

A guest that we may have frozen is thawed however the block ends, and signals wait until it is.
"""

import xml.etree.ElementTree as ET
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import libvirt

from penstock import domains, fleet_state, hypervisor, processes
from penstock.disks import Disk
from penstock.errors import PenstockError
from penstock.target import Target

_AGENT = "devices/channel/target[@name='org.qemu.guest_agent.0'][@state='connected']"
_OR_SKIP = "or pass --no-freeze to get the disk as a power cut would leave it"


@contextmanager
def frozen(target: Target, disk: Disk, uri: str | None = None) -> Iterator[str]:
    """Keep the guest of a disk in use frozen for the length of the block. Yields its name."""
    uri = hypervisor.users_uri(uri) or _fleets_uri(target)
    try:
        connection = hypervisor.connect(uri)
    except PenstockError as error:
        raise PenstockError(
            f"a guest uses disk {disk.name} and cannot be frozen: {error}; "
            f"name its libvirt, {_OR_SKIP}"
        ) from error
    with closing(connection):
        domain = _guest_with_agent(connection, disk)
        with processes.uninterrupted():
            _freeze(domain)
            try:
                yield str(domain.name())
            finally:
                _thaw(domain)


def _fleets_uri(target: Target) -> str | None:
    for state in fleet_state.load_all().values():
        if state.rpc_socket == target.rpc_socket.absolute():
            return state.uri
    return None


def _guest_with_agent(connection: libvirt.virConnect, disk: Disk) -> libvirt.virDomain:
    for domain in connection.listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE):
        definition = ET.fromstring(domain.XMLDesc())
        if not domains.uses_socket(definition, disk.socket):
            continue
        if definition.find(_AGENT) is None:
            raise PenstockError(
                f"{domain.name()} uses disk {disk.name} and runs no guest agent, so its file "
                f"systems cannot be frozen; start qemu-guest-agent in it, {_OR_SKIP}"
            )
        return domain
    raise PenstockError(
        f"disk {disk.name} is in use, but by no domain of {connection.getURI()}; "
        f"name its guest's libvirt with --connect, {_OR_SKIP}"
    )


def _freeze(domain: libvirt.virDomain) -> None:
    try:
        domain.fsFreeze()
    except libvirt.libvirtError as error:
        # A freeze that timed out may still take effect. One that another tool holds is not ours.
        if "frozen state" not in str(error):
            with suppress(libvirt.libvirtError):
                domain.fsThaw()
        raise PenstockError(
            f"{domain.name()} did not freeze its file systems ({error}); try again, {_OR_SKIP}"
        ) from error


def _thaw(domain: libvirt.virDomain) -> None:
    try:
        domain.fsThaw()
    except libvirt.libvirtError as error:
        raise PenstockError(
            f"{domain.name()} may still be frozen ({error}); run `virsh domfsthaw {domain.name()}`"
        ) from error
