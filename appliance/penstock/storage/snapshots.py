"""Snapshots of a pool's disks: taking them, rolling back to one, and cloning one.

Each change is one call to the target. `vm.freezing` freezes a guest around a snapshot.
"""

import itertools
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import datetime
from typing import Unpack

from pydantic.dataclasses import dataclass

from penstock.errors import AlreadyExists, PenstockError
from penstock.storage import disks
from penstock.storage.disks import Disk, DiskOptions
from penstock.target import Target
from penstock.util.progress import Progress, silent

Quiesce = AbstractContextManager[object]
"""Is held while the target takes a snapshot. If it fails on exit, the snapshot is discarded."""
NO_QUIESCE: Quiesce = nullcontext()


@dataclass(frozen=True)
class Snapshot:
    """A read-only copy of a disk at one moment."""

    id: str
    name: str
    """`DISK@LABEL`."""
    disk: str | None
    pool: str
    uuid: str
    size_bytes: int
    used_bytes: int
    """The space of the clusters that it does not share with the snapshot before it."""


def list_snapshots(target: Target) -> list[Snapshot]:
    return [Snapshot(**each) for each in target.query("penstock_snapshot_list")]


def take(
    target: Target,
    disk_name: str,
    label: str | None = None,
    *,
    quiesce: Quiesce = NO_QUIESCE,
    progress: Progress = silent,
) -> Snapshot:
    """Snapshot a disk. `label` defaults to the time."""
    disk, taken = disks.find(target, disk_name), None
    try:
        with quiesce:
            taken = _take_now(target, disk) if label is None else _take(target, disk, label)
    except PenstockError:
        # The guest may have thawed too early, and then the snapshot cannot be trusted.
        if taken:
            delete(target, taken.name)
        raise
    if not disk.thin:
        progress(f"Disk {disk_name} is thin from now on, so its writes need free space in its pool")
    return taken


def _take_now(target: Target, disk: Disk) -> Snapshot:
    label = now = datetime.now().astimezone().strftime("%Y%m%d-%H%M%S")
    numbers = itertools.count(2)
    while True:
        with suppress(AlreadyExists):  # Another snapshot was taken in the same second.
            return _take(target, disk, label)
        label = f"{now}-{next(numbers)}"


def _take(target: Target, disk: Disk, label: str) -> Snapshot:
    return Snapshot(**target.change("penstock_disk_snapshot", name=disk.name, snapshot=label))


def roll_back(target: Target, disk_name: str, label: str) -> Disk:
    """Restore a disk that no guest uses to one of its snapshots. All of its snapshots stay."""
    return Disk(**target.change("penstock_disk_rollback", name=disk_name, snapshot=label))


def clone(target: Target, snapshot_name: str, name: str, **options: Unpack[DiskOptions]) -> Disk:
    """Create a thin disk, in the same pool, that starts with a snapshot's contents."""
    return disks.create_from(target, name, snapshot=snapshot_name, **options)


def delete(target: Target, name: str) -> None:
    """Delete a snapshot. Its disk, its clones and other snapshots keep their data."""
    target.change("penstock_snapshot_delete", name=name)
