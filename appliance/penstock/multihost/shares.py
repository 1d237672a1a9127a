"""Shares a disk with other hosts over NVMe-oF, and unshares it.

Each host's target makes its change in one call, and holds the only record of it. The disk's own
host goes first in `share` and last in `unshare`, so either can be run again after any failure.
"""

import errno
import urllib.parse
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack

from penstock.errors import PenstockError
from penstock.host.endpoints import Endpoint
from penstock.multihost import portable_disks
from penstock.multihost.portable_disks import PortableDisk
from penstock.ssh import agent, connection
from penstock.ssh.agent import Session, operation
from penstock.ssh.connection import Host
from penstock.storage import disks, subsystems
from penstock.storage.disks import Disk, Share
from penstock.target import RpcError, Target
from penstock.util import locks, processes
from penstock.util.progress import Progress, silent
from penstock.util.waiting import wait_until

_DISCONNECT_TIMEOUT_S = 30
# An agent whose command was killed holds its lock until it times out and undoes its changes.
_LOCK_TIMEOUT_S = 120


def share(
    target: Target,
    name: str,
    where: Endpoint,
    hosts: Sequence[str] = (),
    *,
    nqns: Sequence[str] = (),
    bdev: str | None = None,
    progress: Progress = silent,
) -> Share:
    """Export a disk, and create a copy on each of `hosts`. Hosts with `nqns` may connect too.

    With `bdev`, the disk is first created on that bdev. A shared disk gets the further hosts. After
    a failure every host is as it was, except that the disk stays exported if a host dropped out.
    """
    fleet = portable_disks.fleet_of(target)
    with _lock("share", name), ExitStack() as undo:
        if bdev and not _is_on_bdev(target, name, bdev):
            with processes.uninterrupted():
                disks.create_on_bdev(target, name, bdev)
                undo.callback(disks.delete, target, name)
        disk = disks.find(target, name)
        if disk.imported:
            raise PenstockError(f"disk {name} is shared from another host; add hosts there")
        # The agents exit before `undo` runs, so the other hosts disconnect first.
        with connection.connected(hosts, progress) as remotes:
            allowed = [*(nqn_of(each, fleet, target) for each in remotes), *nqns]
            progress(f"Exporting disk {name}")
            with processes.uninterrupted():
                shared = _export(target, disk, where, allowed, undo)
            portable = portable_disks.describe(target, shared, fleet)
            try:
                connection.gather([each.start(_import, fleet, portable) for each in remotes])
            except BaseException:
                if any(each.lost for each in remotes):
                    undo.pop_all()  # A killed agent may have left a copy, which needs the export.
                    progress(
                        f"Disk {name} stays shared; run this again, or `penstock disk unshare`"
                    )
                raise
            with processes.uninterrupted():
                # From here on some host may have kept its copy, so the export must stay.
                undo.pop_all()
                connection.gather([each.start(agent.keep) for each in remotes])
    assert shared.share
    return shared.share


def unshare(
    target: Target, name: str, hosts: Sequence[str] = (), *, progress: Progress = silent
) -> bool:
    """Delete a disk's copies on `hosts`, and stop exporting it. No guest may have the disk.

    Returns whether it was shared. After a failure every host is as it was.
    """
    with _lock("share", name):
        disk, fleet = disks.find(target, name), portable_disks.fleet_of(target)
        if disk.imported:
            raise PenstockError(f"disk {name} is shared from another host; unshare it there")
        if not disk.share:
            return False
        disks.check_unused(disk)
        with connection.connected(hosts, progress) as remotes:
            leaving = [nqn_of(each, fleet, target) for each in remotes]
            _check_all_named(target, name, disk.share, leaving)
            copies = connection.gather(
                [each.start(_describe_copy, fleet, disk.share.nqn) for each in remotes]
            )
            with processes.uninterrupted(), ExitStack() as undo:
                for host, copy in zip(remotes, copies, strict=True):
                    if copy:
                        host.call(_remove, fleet, copy)
                        undo.callback(_import_again, host, fleet, copy, progress)
                _await_disconnection(target, name, disk.share)
                target.change("penstock_disk_unshare", name=name)
                undo.pop_all()
    return True


def nqn_of(host: Host, fleet: str | None, target: Target) -> str:
    """The host NQN of another host's target. It is an error if that equals our own."""
    if (nqn := host.call(_host_nqn, fleet)) == target.call("penstock_nvme_get_host_nqn"):
        raise PenstockError(
            f"{host.label} has this host's NQN, {nqn}; if it is another host, write a new one to "
            "its /etc/nvme/hostnqn"
        )
    return nqn


def _lock(role: str, name: str) -> AbstractContextManager[None]:
    refusal = f"another command still shares or unshares disk {name}; try again once it has ended"
    return locks.held(f"{role}@{urllib.parse.quote(name, safe='')[:100]}", refusal, _LOCK_TIMEOUT_S)


def _is_on_bdev(target: Target, name: str, bdev: str) -> bool:
    """Whether an earlier run of `share` has created the disk already."""
    if not (disk := disks.find_or_none(target, name)):
        return False
    own = target.bdevs().get(disk.data_bdev, {})
    return bdev in (own.get("name"), own.get("uuid"), *own.get("aliases", []))


def _export(
    target: Target, disk: Disk, where: Endpoint, hosts: Sequence[str], undo: ExitStack
) -> Disk:
    reply = target.change(
        "penstock_disk_share", name=disk.name, listen_address=where.parameters, hosts=list(hosts)
    )
    if disk.share:
        for host in set(hosts).difference(disk.share.hosts):
            undo.callback(subsystems.disallow, target, disk.share.nqn, host)
    else:
        undo.callback(target.change, "penstock_disk_unshare", name=disk.name)
    return Disk(**reply)


def _check_all_named(target: Target, name: str, share: Share, leaving: Sequence[str]) -> None:
    # Allowed hosts count too: one that is reconnecting may still have a guest on the disk.
    users = {*share.hosts, *_connected_hosts(target, share)}
    if others := sorted(users - {*leaving, target.call("penstock_nvme_get_host_nqn")}):
        raise PenstockError(
            f"disk {name} is still shared with {', '.join(others)}; name each such host "
            "with --from, or shut it out with `penstock rpc nvmf_subsystem_remove_host "
            f"nqn={share.nqn} host=HOST_NQN`"
        )


def _connected_hosts(target: Target, share: Share) -> set[str]:
    """The NQNs of the connected hosts, leaving out this target's own connection."""
    if not subsystems.find(target, share.nqn):
        return set()  # The disk is down.
    controllers = target.call("nvmf_subsystem_get_controllers", nqn=share.nqn)
    found = [each["hostnqn"] for each in controllers]
    if (own := target.call("penstock_nvme_get_host_nqn")) in found:
        found.remove(own)
    return set(found)


def _await_disconnection(target: Target, name: str, share: Share) -> None:
    """A host's kernel or another of its targets may still be connected under the same NQN."""
    wait_until(lambda: not _connected_hosts(target, share), _DISCONNECT_TIMEOUT_S)
    if others := _connected_hosts(target, share):
        raise PenstockError(
            f"disk {name} stays shared, because {', '.join(sorted(others))} is still "
            "connected to it; run `nvme disconnect` or `bdev_nvme_detach_controller` there"
        )


def _import_again(host: Host, fleet: str | None, copy: PortableDisk, progress: Progress) -> None:
    try:
        host.call(_import, fleet, copy)
        host.call(agent.keep)
    except PenstockError as error:
        progress(f"Warning: {error}; `penstock disk share` gives {host.label} its disk back")


@operation
def _host_nqn(_session: Session, fleet: str | None) -> str:
    return str(portable_disks.local_target(fleet).call("penstock_nvme_get_host_nqn"))


@operation
def _import(session: Session, fleet: str | None, portable: PortableDisk) -> None:
    session.locks.enter_context(_lock("copy", portable.name))
    target = portable_disks.local_target(fleet)
    with processes.uninterrupted():
        try:
            with ExitStack() as undo:
                portable_disks.build(target, portable, undo)
                session.undo.enter_context(undo.pop_all())
        except RpcError as error:
            # The target may still have been creating the disk for an agent that was killed.
            if error.code not in (-errno.EEXIST, -errno.EBUSY):
                raise
            portable_disks.build(target, portable, session.undo)


@operation
def _describe_copy(session: Session, fleet: str | None, nqn: str) -> PortableDisk | None:
    """Describe this host's copy, so that it can be created again. One in a domain is refused."""
    target = portable_disks.local_target(fleet)
    for disk in disks.list_disks(target):
        backing = portable_disks.find_backing(target, disk) if disk.imported else None
        if backing and backing.subsystem == nqn:
            portable_disks.check_no_domain(disk, session.uri)
            return portable_disks.describe(target, disk, fleet)
    return None


@operation
def _remove(session: Session, fleet: str | None, copy: PortableDisk) -> None:
    target = portable_disks.local_target(fleet)
    with _lock("copy", copy.name):
        disk = disks.find_or_none(target, copy.name)
        if disk and portable_disks.is_on(target, disk, copy.backing.identity):
            portable_disks.check_no_domain(disk, session.uri)
            disks.delete(target, copy.name, force=disk.domain is not None)
