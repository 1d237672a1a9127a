"""Freezes the file systems of the guest that uses a disk, through qemu-guest-agent.

`vm.freezer` does so from a session of its own. So the guest is thawed at once if this process
dies, and after `LIMIT_S` if it is stopped or the target hangs.
"""

import json
import subprocess
import xml.etree.ElementTree as ET
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import libvirt

from penstock.errors import PenstockError
from penstock.storage.disks import Disk
from penstock.target import Target
from penstock.util import processes
from penstock.vm import disk_owners, domains, fleet_state, freezer, hypervisor
from penstock.vm.freezer import OR_SKIP

LIMIT_S: float = 30

_AGENT = "devices/channel/target[@name='org.qemu.guest_agent.0']"


@contextmanager
def frozen(target: Target, disk: Disk, uri: str | None = None) -> Iterator[str]:
    """Keep the guest of a disk in use frozen for the length of the block. Yields its name.

    It is an error at the end of the block if the guest did not stay frozen throughout.
    """
    recorded = disk.domain and disk_owners.uri_to_ask(disk.domain)
    try:
        connection = hypervisor.connect(
            uri or recorded or hypervisor.users_uri() or _fleets(target)
        )
    except PenstockError as error:
        raise PenstockError(
            f"a guest uses disk {disk.name} and cannot be frozen: {error}; "
            f"name its libvirt, {OR_SKIP}"
        ) from error
    with closing(connection):
        domain = _guest_with_agent(connection, disk)
        process = _start_freezer(connection.getURI(), domain.UUIDString())
        try:
            if problem := _next_report(process, domain):
                raise PenstockError(problem)
        except BaseException:
            _release(process)
            raise
        try:
            yield str(domain.name())
        finally:
            with processes.uninterrupted():
                assert process.stdin
                process.stdin.close()
                problem = _next_report(process, domain)
                _release(process)
        if problem:
            raise PenstockError(problem)


def _fleets(target: Target) -> str | None:
    for state in fleet_state.load_all().values():
        if state.rpc_socket == target.rpc_socket.absolute():
            return state.uri
    return None


def _guest_with_agent(connection: libvirt.virConnect, disk: Disk) -> libvirt.virDomain:
    for domain in connection.listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE):
        try:
            definition = ET.fromstring(domain.XMLDesc())
        except libvirt.libvirtError:
            continue  # It has ended since.
        if not domains.uses_socket(definition, disk.socket):
            continue
        agent = definition.find(_AGENT)
        if agent is None or agent.get("state") == "disconnected":
            raise PenstockError(
                f"{domain.name()} uses disk {disk.name} and runs no guest agent, so its file "
                f"systems cannot be frozen; start qemu-guest-agent in it, {OR_SKIP}"
            )
        return domain
    raise PenstockError(
        f"disk {disk.name} is in use, but by no domain of {connection.getURI()}; "
        f"name its guest's libvirt with --connect, {OR_SKIP}"
    )


def _start_freezer(uri: str, uuid: str) -> subprocess.Popen[bytes]:
    return processes.start_module(freezer.__name__, uri, uuid, str(LIMIT_S), stdout=subprocess.PIPE)


def _next_report(process: subprocess.Popen[bytes], domain: libvirt.virDomain) -> str | None:
    """What went wrong in the freezer's next step, if anything. If it has died, we thaw."""
    assert process.stdout
    if line := process.stdout.readline():
        problem: str | None = json.loads(line)
        return problem
    ended = f"the process that keeps {domain.name()} frozen ended with status {process.wait()}"
    try:
        domain.fsThaw()
    except libvirt.libvirtError as error:
        return f"{ended}, and the thaw failed ({error}); run `virsh domfsthaw {domain.name()}`"
    return f"{ended}; take the snapshot again"


def _release(process: subprocess.Popen[bytes]) -> None:
    """Let the freezer end. One that is still waiting for the guest goes on without us."""
    assert process.stdin and process.stdout
    process.stdin.close()
    process.stdout.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(5)
