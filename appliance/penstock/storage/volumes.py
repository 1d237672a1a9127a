"""Disks whose data is a volume of a pool. Each change is one call to the target."""

from typing import Unpack

from penstock.storage import disks
from penstock.storage.disks import Disk, DiskOptions
from penstock.target import Target


def create(
    target: Target,
    name: str,
    pool: str,
    size_bytes: int,
    *,
    thin: bool = True,
    **options: Unpack[DiskOptions],
) -> Disk:
    """Create an empty disk in a pool. A thick disk reserves all of its space now."""
    return disks.create_from(target, name, pool=pool, size_bytes=size_bytes, thin=thin, **options)


def clone_external(target: Target, name: str, pool: str, bdev: str, *, owner: str | None) -> Disk:
    """Create a thin disk in a pool, as a clone of a read-only bdev outside the pool."""
    return disks.create_from(target, name, pool=pool, external_bdev=bdev, owner=owner)


def resize(target: Target, name: str, size_bytes: int, *, shrink: bool = False) -> Disk:
    """Grow a disk, even one in use. Making it smaller needs `shrink`, and no guest."""
    reply = target.change("penstock_disk_resize", name=name, size_bytes=size_bytes, shrink=shrink)
    return Disk(**reply)


def grow(target: Target, name: str, add_bytes: int) -> Disk:
    """Add to a disk's size. The target does the sum, so two concurrent calls both count."""
    return Disk(**target.change("penstock_disk_resize", name=name, add_bytes=add_bytes))
