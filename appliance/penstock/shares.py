"""A disk that other hosts can serve too, over NVMe-oF.

A bdev has one writer, and a shared one's is its subsystem. So its own host reaches it through the
fabric as well, by the controller `share-NAME`. The targets are the only record of a share.
"""

import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from penstock import blueprints, disks, processes, subsystems, target_limits, volumes
from penstock.blueprints import Blueprint
from penstock.disks import SHARE_PREFIX, Disk, is_shared
from penstock.errors import PenstockError
from penstock.hosts import agent, remote, targets
from penstock.hosts.agent import Session, operation
from penstock.hosts.remote import Host
from penstock.progress import Progress, silent
from penstock.subsystems import Endpoint
from penstock.target import Target

# A group's members are bdevs of one target, so the volume stays in its own.
_OF_A_GROUP = ("group", "min_iops", "weight")
_HANG_UP_S = 30


@dataclass(frozen=True)
class Share:
    """As its own host has it."""

    nqn: str
    endpoint: Endpoint
    bdev: str
    """What holds the data."""
    hosts: list[str]
    """The NQNs that may connect."""


def find(target: Target, disk: Disk) -> Share | None:
    """The share of a disk whose data is on this host."""
    nqn = blueprints.source_of(target, disk).subsystem if is_shared(disk) else None
    if not (nqn and (subsystem := subsystems.find(target, nqn))):
        return None
    hosts = [each["nqn"] for each in subsystem["hosts"]]
    bdev = subsystem["namespaces"][0]["bdev_name"]
    return Share(nqn, subsystems.endpoint_of(subsystem), bdev, hosts)


def share(
    target: Target,
    name: str,
    where: Endpoint,
    hosts: Sequence[str] = (),
    *,
    nqns: Sequence[str] = (),
    progress: Progress = silent,
) -> Share:
    """Export a disk, and make it on each of `hosts`. The hosts with `nqns` may connect too.

    A disk that is shared already gets further hosts. A failure leaves every host as it was.
    """
    disk = disks.find(target, name)
    if existing := find(target, disk):
        if existing.endpoint != replace(where, port=where.port or existing.endpoint.port):
            raise PenstockError(
                f"disk {name} is shared on {existing.endpoint}; give that address, or unshare it"
            )
    else:
        _check_can_share(target, disk)
    fleet = targets.fleet_of(target)
    with remote.connected(hosts, progress) as team, ExitStack() as undo:
        allowed = [*(nqn_of(each, fleet, target) for each in team), *nqns]
        with processes.uninterrupted():
            if not existing:
                progress(f"Exporting disk {name}")
                _export(target, disk, where)
                undo.callback(_withdraw, target, name)
            plan = blueprints.describe(target, disks.find(target, name))
            for nqn in allowed:
                subsystems.allow(target, plan.source.subsystem or "", nqn, undo)
        # They let go of it before it is withdrawn.
        undo.callback(remote.dismiss, team)
        remote.gather([each.start(_import, fleet, plan) for each in team])
        with processes.uninterrupted():
            remote.gather([each.start(agent.keep) for each in team])
            undo.pop_all()
    made = find(target, disks.find(target, name))
    assert made
    return made


def unshare(
    target: Target, name: str, hosts: Sequence[str] = (), *, progress: Progress = silent
) -> None:
    """Remove a disk from `hosts`, and serve it here without the fabric. No guest may have it."""
    disk = disks.find(target, name)
    if not (existing := find(target, disk)):
        raise PenstockError(
            f"disk {name} is shared from another host; unshare it there"
            if is_shared(disk)
            else f"disk {name} is not shared"
        )
    plan, fleet = blueprints.describe(target, disk), targets.fleet_of(target)
    disks.check_unused(disk)
    with remote.connected(hosts, progress) as team:
        leaving = remote.gather([each.start(_check_idle, fleet, plan) for each in team])
        leaving.append(target.call("penstock_nvme_get_host_nqn"))
        # A host that is between two attempts to reconnect may have a guest on it too.
        users = {*existing.hosts, *_visitors(target, existing)}
        if others := sorted(users - set(leaving)):
            raise PenstockError(
                f"disk {name} is still shared with {', '.join(others)}; name each such host "
                "with --from, or shut it out with `penstock rpc nvmf_subsystem_remove_host "
                f"nqn={existing.nqn} host=HOST_NQN`"
            )
        with processes.uninterrupted():
            remote.gather([each.start(_remove, fleet, plan) for each in team])
            _await_solitude(target, name, existing)
            _withdraw(target, name)


def nqn_of(host: Host, fleet: str | None, target: Target) -> str:
    """What another host's target calls itself on a fabric, which must not be what ours does."""
    if (nqn := host.call(_host_nqn, fleet)) == target.call("penstock_nvme_get_host_nqn"):
        raise PenstockError(
            f"{host.label} has this host's NQN, {nqn}; if it is another host, write a new one to "
            "its /etc/nvme/hostnqn"
        )
    return nqn


def delete_import(target: Target, disk: Disk) -> None:
    """`disks.delete` for a shared disk. On its own host it must be unshared first."""
    if find(target, disk):
        raise PenstockError(f"disk {disk.name} is shared; run `penstock disk unshare` first")
    disks.check_unused(disk)
    disks.check_no_riders(target, disk)
    with processes.uninterrupted():
        disks.delete(target, disk.name)
        target.call("bdev_nvme_detach_controller", name=SHARE_PREFIX + disk.name)


def dissolve(target: Target, is_going: Callable[[Disk, Share | None], bool]) -> None:
    """End shares whatever other hosts do, because their storage is about to go."""
    for disk in filter(is_shared, disks.list_disks(target)):
        if is_going(disk, existing := find(target, disk)):
            blueprints.dismantle(target, disk.name)
            if existing:
                target.call("nvmf_delete_subsystem", nqn=existing.nqn)


def _check_can_share(target: Target, disk: Disk) -> None:
    if is_shared(disk):
        raise PenstockError(f"disk {disk.name} is shared from another host; add hosts there")
    disks.check_unused(disk)
    disks.check_no_riders(target, disk)
    if disk.controller != disk.name:
        raise PenstockError(f"disk {disk.name} is on the controller of another; detach it first")


def _visitors(target: Target, share: Share) -> set[str]:
    """The hosts that are connected, but for this target's own one connection."""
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


def _export(target: Target, disk: Disk, where: Endpoint) -> None:
    nqn, controller = f"{subsystems.UUID_NQN}{uuid.uuid4()}", SHARE_PREFIX + disk.name
    own, limits = target.call("penstock_nvme_get_host_nqn"), _own_limits(target, disk)
    with volumes.released(target, disk) as calls, ExitStack() as undo:
        where = subsystems.create(target, nqn, disk.bdev, where, [own])
        undo.callback(target.call, "nvmf_delete_subsystem", nqn=nqn)
        [bdev] = target.call_unexamined(
            "bdev_nvme_attach_controller",
            name=controller,
            subnqn=nqn,
            shared=True,
            **where.parameters,
        )
        undo.callback(target.call, "bdev_nvme_detach_controller", name=controller)
        if limits:
            target_limits.set_bdev(target, bdev, limits)
            target_limits.set_bdev(target, disk.bdev, dict.fromkeys(limits))
        undo.pop_all()
        _point_at(calls, bdev)


def _withdraw(target: Target, name: str) -> None:
    disk = disks.find(target, name)
    existing, limits = find(target, disk), _own_limits(target, disk)
    assert existing
    with processes.uninterrupted(), volumes.released(target, disk) as calls:
        target.call("bdev_nvme_detach_controller", name=SHARE_PREFIX + name)
        _point_at(calls, existing.bdev)
        target.call("nvmf_delete_subsystem", nqn=existing.nqn)
        if limits:
            target_limits.set_bdev(target, existing.bdev, limits)


def _own_limits(target: Target, disk: Disk) -> dict[str, Any]:
    limits = blueprints.limits_of(target, disk)
    return {key: value for key, value in limits.items() if value and key not in _OF_A_GROUP}


def _point_at(calls: Sequence[dict[str, Any]], bdev: str) -> None:
    for call in calls:
        call["params"] |= {key: bdev for key in ("dev_name", "bdev_name") if key in call["params"]}


@operation
def _host_nqn(_session: Session, fleet: str | None) -> str:
    return str(targets.here(fleet).call("penstock_nvme_get_host_nqn"))


@operation
def _import(session: Session, fleet: str | None, plan: Blueprint) -> Path:
    with processes.uninterrupted():
        return blueprints.build(targets.here(fleet), plan, session.undo).socket


@operation
def _check_idle(session: Session, fleet: str | None, plan: Blueprint) -> str:
    if disk := _copy_of(targets.here(fleet), plan):
        disks.check_unused(disk)
        disks.check_no_riders(targets.here(fleet), disk)
    return _host_nqn(session, fleet)


@operation
def _remove(_session: Session, fleet: str | None, plan: Blueprint) -> None:
    if disk := _copy_of(target := targets.here(fleet), plan):
        delete_import(target, disk)


def _copy_of(target: Target, plan: Blueprint) -> Disk | None:
    for disk in filter(is_shared, disks.list_disks(target)):
        if blueprints.source_of(target, disk).identity == plan.source.identity:
            return disk
    return None
