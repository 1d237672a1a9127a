"""Freezes the file systems of the guest that uses a disk, through qemu-guest-agent.

The helper process `vm.freezer` does the work. It thaws the guest at once if this process dies, and
after `LIMIT_S` if this process is stopped or the target hangs.
"""

import json
import logging
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import libvirt

from penstock.errors import PenstockError
from penstock.storage import disks
from penstock.storage.disks import Disk
from penstock.target import Target
from penstock.util import processes
from penstock.util.progress import Progress, silent
from penstock.vm import disk_owners, fleet_state, freezer, hypervisor
from penstock.vm.freezer import OR_SKIP

LIMIT_S: float = 30

_AGENT = "devices/channel/target[@name='org.qemu.guest_agent.0']"

_log = logging.getLogger(__name__)


@contextmanager
def guest_of(
    target: Target,
    name: str,
    *,
    freeze: bool = True,
    uri: str | None = None,
    progress: Progress = silent,
) -> Iterator[None]:
    """The `quiesce` of `snapshots.take` and `transfers.export_image`."""
    disk = None if "@" in name else disks.find(target, name)
    # A snapshot has no guest, and the target refuses to snapshot a disk outside a pool.
    if not (disk and disk.connected and disk.pool):
        yield
    elif freeze:
        with frozen(target, disk, uri) as guest:
            # A helper process makes these two calls, so `hypervisor` cannot log them.
            _log.debug("libvirt: fsFreeze %s", guest)
            yield
        _log.debug("libvirt: fsThaw %s", guest)
        progress(f"Froze and thawed the file systems of {guest}")
    else:
        yield
        progress(f"The guest was not frozen: this is {name} as a power cut would leave it")


@contextmanager
def frozen(target: Target, disk: Disk, uri: str | None = None) -> Iterator[str]:
    """Keep the guest of a disk in use frozen for the length of the block. Yields its name.

    It is an error at the end of the block if the guest did not stay frozen throughout.
    """
    recorded = disk.domain and disk_owners.uri_to_ask(disk.domain)
    fleet_uri = next((state.uri for state in fleet_state.on_target(target.rpc_socket)), None)
    try:
        connection = hypervisor.connect(uri or recorded or hypervisor.users_uri() or fleet_uri)
    except PenstockError as error:
        raise PenstockError(
            f"a guest uses disk {disk.name} and cannot be frozen: {error}; "
            f"name its libvirt, {OR_SKIP}"
        ) from error
    with closing(connection):
        domain = _guest_with_agent(connection, disk)
        arguments = (connection.getURI(), domain.UUIDString(), str(LIMIT_S))
        process = processes.start_module(freezer.__name__, *arguments, stdout=subprocess.PIPE)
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


def _guest_with_agent(connection: libvirt.virConnect, disk: Disk) -> libvirt.virDomain:
    for _, domain, definition in disk_owners.running_on(connection, [disk]):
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


def _next_report(process: subprocess.Popen[bytes], domain: libvirt.virDomain) -> str | None:
    """Read the helper's next report: a problem, or None. If the helper has died, thaw here."""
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
    """Let the helper exit. If it is still waiting for the guest, it carries on alone."""
    assert process.stdin and process.stdout
    process.stdin.close()
    process.stdout.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(5)
