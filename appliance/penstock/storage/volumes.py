"""Disks whose data is a volume of a pool. Each change is one call to the target."""

from penstock.specs import Bus
from penstock.storage import disks
from penstock.storage.disks import Disk
from penstock.target import Target


def create(
    target: Target,
    name: str,
    pool: str,
    size_bytes: int,
    *,
    thin: bool = True,
    bus: Bus = "blk",
    serial: str | None = None,
    readonly: bool = False,
    packed: bool = False,
    owner: str | None = None,
) -> Disk:
    """Make an empty disk in a pool. A thick one reserves all of its space now."""
    return disks.from_reply(
        target.change(
            "penstock_disk_create",
            name=name,
            pool=pool,
            size_bytes=size_bytes,
            thin=thin,
            bus=bus,
            serial=serial,
            readonly=readonly,
            packed=packed,
            owner=owner,
        )
    )


def clone_external(
    target: Target, name: str, pool: str, bdev: str, *, owner: str | None = None
) -> Disk:
    """Make a thin disk in a pool that starts as the equal of a read-only bdev outside it."""
    return disks.from_reply(
        target.change("penstock_disk_create", name=name, pool=pool, external_bdev=bdev, owner=owner)
    )


def resize(target: Target, name: str, size_bytes: int, *, shrink: bool = False) -> Disk:
    """Grow a disk, even one in use. With `shrink`, cut the end off one that is not."""
    return disks.from_reply(
        target.change("penstock_disk_resize", name=name, size_bytes=size_bytes, shrink=shrink)
    )


def grow(target: Target, name: str, add_bytes: int) -> Disk:
    """Add to whatever size a disk has when the target comes to this change."""
    return disks.from_reply(target.change("penstock_disk_resize", name=name, add_bytes=add_bytes))
