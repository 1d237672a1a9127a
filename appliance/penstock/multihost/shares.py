"""A disk that other hosts can serve too, over NVMe-oF.

Each host's target makes or removes its part in one call, and is the only record of it. The disk's
own host comes first in `share` and last in `unshare`, so either can be run again from any point.
"""

import errno
import time
import urllib.parse
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress

from penstock.errors import PenstockError
from penstock.host.endpoints import Endpoint
from penstock.multihost import disk_recipes, targets
from penstock.multihost.disk_recipes import Blueprint
from penstock.ssh import agent, connection
from penstock.ssh.agent import Session, operation
from penstock.ssh.connection import Host
from penstock.storage import disks, subsystems
from penstock.storage.disks import Disk, Share
from penstock.target import RpcError, Target
from penstock.util import locks, processes
from penstock.util.progress import Progress, silent

_HANG_UP_S = 30
# An agent whose command was killed or cut off takes a while to notice, and then undoes its part.
_TURN_S = 120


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
    """Export a disk, and make it on each of `hosts`. The hosts with `nqns` may connect too.

    With `bdev`, the disk is first made of that. A disk that is shared already gets further hosts.
    A failure leaves every host as it was, but the disk stays exported if a host drops out.
    """
    fleet = targets.fleet_of(target)
    with _turn("share", name), ExitStack() as undo:
        if bdev and not _is_made_of(target, name, bdev):
            with processes.uninterrupted():
                disks.create_on_bdev(target, name, bdev)
                undo.callback(disks.delete, target, name)
        disk = disks.find(target, name)
        if disk.imported:
            raise PenstockError(f"disk {name} is shared from another host; add hosts there")
        # The agents end before `undo` runs, so the other hosts let go of the disk first.
        with connection.connected(hosts, progress) as team:
            allowed = [*(nqn_of(each, fleet, target) for each in team), *nqns]
            progress(f"Exporting disk {name}")
            with processes.uninterrupted():
                shared = _export(target, disk, where, allowed, undo)
            plan = disk_recipes.describe(target, shared, fleet)
            try:
                connection.gather([each.start(_import, fleet, plan) for each in team])
            except BaseException:
                if any(each.lost for each in team):
                    undo.pop_all()  # A killed agent may have left a copy, which needs the export.
                    progress(
                        f"Disk {name} stays shared; run this again, or `penstock disk unshare`"
                    )
                raise
            with processes.uninterrupted():
                # From here on some host may have kept its copy, so the export must stay.
                undo.pop_all()
                connection.gather([each.start(agent.keep) for each in team])
    assert shared.share
    return shared.share


def unshare(
    target: Target, name: str, hosts: Sequence[str] = (), *, progress: Progress = silent
) -> bool:
    """Remove a disk from `hosts`, and serve it here without the fabric. No guest may have it.

    Returns whether it was shared. A failure leaves every host as it was.
    """
    with _turn("share", name):
        disk, fleet = disks.find(target, name), targets.fleet_of(target)
        if disk.imported:
            raise PenstockError(f"disk {name} is shared from another host; unshare it there")
        if not disk.share:
            return False
        disks.check_unused(disk)
        with connection.connected(hosts, progress) as team:
            leaving = [nqn_of(each, fleet, target) for each in team]
            _check_all_named(target, name, disk.share, leaving)
            copies = connection.gather(
                [each.start(_idle_copy, fleet, disk.share.nqn) for each in team]
            )
            with processes.uninterrupted(), ExitStack() as undo:
                for host, copy in zip(team, copies, strict=True):
                    if copy:
                        host.call(_remove, fleet, copy)
                        undo.callback(_import_again, host, fleet, copy, progress)
                _await_solitude(target, name, disk.share)
                target.change("penstock_disk_unshare", name=name)
                undo.pop_all()
    return True


def nqn_of(host: Host, fleet: str | None, target: Target) -> str:
    """What another host's target calls itself on a fabric, which must not be what ours does."""
    if (nqn := host.call(_host_nqn, fleet)) == target.call("penstock_nvme_get_host_nqn"):
        raise PenstockError(
            f"{host.label} has this host's NQN, {nqn}; if it is another host, write a new one to "
            "its /etc/nvme/hostnqn"
        )
    return nqn


def _turn(role: str, name: str) -> AbstractContextManager[None]:
    refusal = f"another command still shares or unshares disk {name}; try again once it has ended"
    return locks.held(f"{role}@{urllib.parse.quote(name, safe='')[:100]}", refusal, _TURN_S)


def _is_made_of(target: Target, name: str, bdev: str) -> bool:
    """Whether an earlier run has made the disk already."""
    if not (disk := disks.find_or_none(target, name)):
        return False
    own = target.bdevs().get(disk.share.bdev if disk.share else disk.bdev, {})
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
    return disks.from_reply(reply)


def _check_all_named(target: Target, name: str, share: Share, leaving: Sequence[str]) -> None:
    # A host that is between two attempts to reconnect may have a guest on it too.
    users = {*share.hosts, *_visitors(target, share)}
    if others := sorted(users - {*leaving, target.call("penstock_nvme_get_host_nqn")}):
        raise PenstockError(
            f"disk {name} is still shared with {', '.join(others)}; name each such host "
            "with --from, or shut it out with `penstock rpc nvmf_subsystem_remove_host "
            f"nqn={share.nqn} host=HOST_NQN`"
        )


def _visitors(target: Target, share: Share) -> set[str]:
    """The hosts that are connected, but for this target's own one connection."""
    if not subsystems.find(target, share.nqn):
        return set()  # The disk is down.
    controllers = target.call("nvmf_subsystem_get_controllers", nqn=share.nqn)
    found = [each["hostnqn"] for each in controllers]
    if (own := target.call("penstock_nvme_get_host_nqn")) in found:
        found.remove(own)
    return set(found)


def _await_solitude(target: Target, name: str, share: Share) -> None:
    """A host's kernel and its other targets have the same NQN as the target that has let go."""
    deadline = time.monotonic() + _HANG_UP_S
    while others := _visitors(target, share):
        if time.monotonic() > deadline:
            raise PenstockError(
                f"disk {name} stays shared, because {', '.join(sorted(others))} is still "
                "connected to it; run `nvme disconnect` or `bdev_nvme_detach_controller` there"
            )
        time.sleep(0.05)


def _import_again(host: Host, fleet: str | None, copy: Blueprint, progress: Progress) -> None:
    try:
        host.call(_import, fleet, copy)
        host.call(agent.keep)
    except PenstockError as error:
        progress(f"Warning: {error}; `penstock disk share` gives {host.label} its disk back")


@operation
def _host_nqn(_session: Session, fleet: str | None) -> str:
    return str(targets.here(fleet).call("penstock_nvme_get_host_nqn"))


@operation
def _import(session: Session, fleet: str | None, plan: Blueprint) -> None:
    session.locks.enter_context(_turn("copy", plan.name))
    target = targets.here(fleet)
    with processes.uninterrupted():
        try:
            with ExitStack() as undo:
                disk_recipes.build(target, plan, undo)
                session.undo.enter_context(undo.pop_all())
        except RpcError as error:
            # The target may still have been making the disk for an agent that was killed.
            if error.code not in (-errno.EEXIST, -errno.EBUSY):
                raise
            disk_recipes.build(target, plan, session.undo)


@operation
def _idle_copy(session: Session, fleet: str | None, nqn: str) -> Blueprint | None:
    """What it takes to make this host's copy again. One that a domain has is refused."""
    target = targets.here(fleet)
    for disk in disks.list_disks(target):
        if disk.imported and _subsystem_of(target, disk) == nqn:
            disk_recipes.check_no_domain(disk, session.uri)
            return disk_recipes.describe(target, disk, fleet)
    return None


@operation
def _remove(session: Session, fleet: str | None, copy: Blueprint) -> None:
    target = targets.here(fleet)
    with _turn("copy", copy.name):
        disk = disks.find_or_none(target, copy.name)
        if disk and disk_recipes.is_on(target, disk, copy.source.identity):
            disk_recipes.check_no_domain(disk, session.uri)
            disks.delete(target, copy.name, force=disk.domain is not None)


def _subsystem_of(target: Target, disk: Disk) -> str | None:
    with suppress(PenstockError):
        return disk_recipes.source_of(target, disk).subsystem
    return None
