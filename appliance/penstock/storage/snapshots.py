"""Snapshots of a pool's disks: taking them, going back to one, and cloning one.

Each change is one call to the target. Only the freezing of a guest is done here.
"""

import errno
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime

from pydantic import TypeAdapter

from penstock.errors import PenstockError
from penstock.specs import Bus
from penstock.storage import disks
from penstock.storage.disks import Disk
from penstock.target import RpcError, Target
from penstock.util.progress import Progress, silent


@dataclass(frozen=True)
class Snapshot:
    """A disk as it once was."""

    id: str
    name: str
    """`DISK@LABEL`."""
    disk: str | None
    pool: str
    uuid: str
    size_bytes: int
    used_bytes: int
    """What it holds and the snapshot before it does not."""


_SNAPSHOT = TypeAdapter(Snapshot)


def list_snapshots(target: Target) -> list[Snapshot]:
    """The snapshots of every disk."""
    return [_SNAPSHOT.validate_python(each) for each in target.query("penstock_snapshot_list")]


@contextmanager
def quiesced(
    target: Target, disk_name: str, *, freeze: bool, uri: str | None, progress: Progress
) -> Iterator[Disk]:
    """Keep a disk's guest frozen, if it has one, while the block has the target snapshot it."""
    disk = disks.find(target, disk_name)
    # The target refuses to snapshot a disk outside a pool, so no guest is frozen for one.
    if not (disk.connected and disk.pool):
        yield disk
    elif freeze:
        from penstock.vm import freezing

        with freezing.frozen(target, disk, uri) as guest:
            yield disk
        progress(f"Froze and thawed the file systems of {guest}")
    else:
        yield disk
        progress(f"The guest was not frozen: this is {disk_name} as a power cut would leave it")


def take(
    target: Target,
    disk_name: str,
    label: str | None = None,
    *,
    freeze: bool = True,
    uri: str | None = None,
    progress: Progress = silent,
) -> Snapshot:
    """Snapshot a disk, with its guest frozen if it has one. `label` defaults to the time."""
    taken = None
    try:
        with quiesced(target, disk_name, freeze=freeze, uri=uri, progress=progress) as disk:
            taken = (
                _take_now(target, disk.name) if label is None else _take(target, disk.name, label)
            )
    except PenstockError:
        # The guest may have thawed too early, and then the snapshot cannot be trusted.
        if taken:
            delete(target, taken.name)
        raise
    if not disk.thin:
        progress(f"Disk {disk_name} is thin from now on, so its writes need free space in its pool")
    return taken


def _take_now(target: Target, disk_name: str) -> Snapshot:
    label = now = datetime.now().astimezone().strftime("%Y%m%d-%H%M%S")
    # Other snapshots of this second may have the time for their label already.
    numbers = itertools.count(2)
    while True:
        try:
            return _take(target, disk_name, label)
        except RpcError as error:
            if error.code != -errno.EEXIST:
                raise
        label = f"{now}-{next(numbers)}"


def _take(target: Target, disk_name: str, label: str) -> Snapshot:
    reply = target.change("penstock_disk_snapshot", name=disk_name, snapshot=label)
    return _SNAPSHOT.validate_python(reply)


def roll_back(target: Target, disk_name: str, label: str) -> Disk:
    """Put an unused disk back as it was at one of its snapshots. All of its snapshots stay."""
    return disks.from_reply(target.change("penstock_disk_rollback", name=disk_name, snapshot=label))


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
    return disks.from_reply(
        target.change(
            "penstock_disk_create",
            name=name,
            snapshot=snapshot_name,
            bus=bus,
            serial=serial,
            readonly=readonly,
        )
    )


def delete(target: Target, name: str) -> None:
    """Delete a snapshot. Its disk, its clones and other snapshots keep their data."""
    target.change("penstock_snapshot_delete", name=name)
