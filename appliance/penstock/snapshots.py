"""Snapshots of a pool's disks: taking them, going back to one, and cloning one.

A snapshot is the read-only volume `POOL/DISK@LABEL`, and is known to the user as `DISK@LABEL`.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime

from penstock import disks, freezing, pools, processes, volumes
from penstock.disks import Disk
from penstock.errors import PenstockError
from penstock.pools import Volume
from penstock.progress import Progress, silent
from penstock.specs import Bus, check_name
from penstock.target import Target


@dataclass(frozen=True)
class Snapshot:
    """A disk as it once was."""

    name: str
    pool: str
    uuid: str
    size_bytes: int
    used_bytes: int
    """What it holds and the snapshot before it does not."""


def list_snapshots(target: Target) -> list[Snapshot]:
    """The snapshots of every disk, by pool."""
    cluster_bytes = {pool.name: pool.cluster_bytes for pool in pools.list_pools(target)}
    return [
        Snapshot(
            each.name,
            each.pool,
            each.uuid,
            each.size_bytes,
            each.clusters * cluster_bytes[each.pool],
        )
        for each in pools.list_volumes(target)
        if each.is_snapshot and "@" in each.name
    ]


def find(target: Target, name: str) -> Volume:
    """The volume of the snapshot `DISK@LABEL`."""
    disk, at, _label = name.partition("@")
    if not at:
        raise PenstockError(
            f"{name} is not a snapshot's name; write DISK@SNAPSHOT. "
            f"`penstock disk snapshot {name}` takes one"
        )
    pool = next((each.pool for each in disks.list_disks(target) if each.name == disk), None)
    for volume in pools.list_volumes(target, pool):
        if volume.is_snapshot and volume.name == name:
            return volume
    raise PenstockError(f"there is no snapshot {name}; `penstock disk list --snapshots` shows them")


def take(
    target: Target,
    disk_name: str,
    label: str | None = None,
    *,
    freeze: bool = True,
    uri: str | None = None,
    progress: Progress = silent,
) -> Volume:
    """Snapshot a disk, with its guest frozen if it has one. `label` defaults to the time."""
    disk, volume = volumes.find(target, disk_name)
    if label is None:
        label = datetime.now().astimezone().strftime("%Y%m%d-%H%M%S")
    try:
        name = f"{disk_name}@{check_name(label)}"
    except ValueError as error:
        raise PenstockError(f"snapshot: {error}") from error
    if any(each.name == name for each in pools.list_volumes(target, volume.pool)):
        raise PenstockError(f"snapshot {name} exists already; choose another name")
    guest = None
    with ExitStack() as held:
        if disk.connected and freeze:
            guest = held.enter_context(freezing.frozen(target, disk, uri))
        target.call("bdev_lvol_snapshot", lvol_name=volume.uuid, snapshot_name=name)
    if guest:
        progress(f"Froze and thawed the file systems of {guest}")
    elif disk.connected:
        progress(f"The guest was not frozen: {name} is the disk as a power cut would leave it")
    return find(target, name)


def roll_back(target: Target, disk_name: str, label: str) -> Disk:
    """Put an unused disk back as it was at one of its snapshots. All of its snapshots stay."""
    disk, volume = volumes.find(target, disk_name)
    snapshot = find(target, f"{disk_name}@{label}")
    with volumes.released(target, disk):
        target.call("penstock_lvol_rollback", lvol_name=volume.uuid, snapshot_name=snapshot.uuid)
    return disks.find(target, disk_name)


def clone(
    target: Target,
    snapshot_name: str,
    name: str,
    *,
    bus: Bus = "blk",
    serial: str | None = None,
    readonly: bool = False,
) -> Disk:
    """Make a thin disk that starts as a snapshot's equal, in the same pool."""
    snapshot = find(target, snapshot_name)
    volumes.check_new(target, name, snapshot.pool)
    with processes.uninterrupted():
        uuid = target.call(
            "bdev_lvol_clone", snapshot_name=snapshot.uuid, clone_name=volumes.name_for(name)
        )
        return volumes.serve_new(target, name, uuid, bus=bus, serial=serial, readonly=readonly)


def delete(target: Target, name: str) -> None:
    """Delete a snapshot. Its disk, its clones and other snapshots keep their data."""
    snapshot = find(target, name)
    volumes.check_unserved(target, [snapshot])
    volumes.discard(target, snapshot.uuid)
