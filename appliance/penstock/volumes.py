"""Disks whose data is a volume of a pool: making, resizing and deleting them.

The volume `POOL/disk-NAME` belongs to disk NAME and goes with it. Any other outlives its disk.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from penstock import disks, pools, processes, units
from penstock.disks import Disk
from penstock.errors import PenstockError
from penstock.pools import Volume
from penstock.specs import Bus
from penstock.target import Target

_ACL = "system.posix_acl_access"


def name_for(disk: str) -> str:
    """The name of the volume that belongs to a disk."""
    return f"disk-{disk}"


def find(target: Target, name: str) -> tuple[Disk, Volume]:
    """A disk that must be in a pool, and its volume."""
    disk = disks.find(target, name)
    for volume in pools.list_volumes(target, disk.pool) if disk.pool else []:
        if volume.uuid == disk.bdev:
            return disk, volume
    if disks.is_shared(disk):
        raise PenstockError(f"disk {name} is shared; run `penstock disk unshare` on its host first")
    raise PenstockError(
        f"disk {name} is not in a pool; `penstock disk import` copies a file into one"
    )


def check_new(target: Target, name: str, pool: str) -> pools.Pool:
    """Refuse a name that a new disk of this pool cannot have."""
    disks.check_new_name(target, name)
    found = pools.find(target, pool)
    if any(volume.name == name_for(name) for volume in pools.list_volumes(target, pool)):
        raise PenstockError(
            f"pool {pool} holds the data of an earlier disk {name}; choose another name, or serve "
            f"it again with `penstock disk create {name} --bdev {pool}/{name_for(name)}`"
        )
    return found


def allocate(target: Target, pool: pools.Pool, name: str, size_bytes: int, *, thin: bool) -> str:
    """Make a volume, rounded up to whole clusters, and return its UUID."""
    if not thin and size_bytes > pool.free_bytes:
        raise PenstockError(
            f"pool {pool.name} has {units.format_size(pool.free_bytes)} free, too little to "
            f"reserve {units.format_size(size_bytes)}; ask for less, or for a thin disk"
        )
    return str(
        target.call(
            "bdev_lvol_create",
            lvs_name=pool.name,
            lvol_name=name,
            size=size_bytes,
            thin_provision=thin,
        )
    )


def discard(target: Target, uuid: str) -> None:
    """Delete a volume or a snapshot, which can take a while if it has a clone."""
    with processes.uninterrupted():
        replace(target, timeout_s=pools.SLOW_CALL_TIMEOUT_S).call("bdev_lvol_delete", name=uuid)


def serve_new(
    target: Target,
    name: str,
    uuid: str,
    *,
    bus: Bus,
    serial: str | None,
    readonly: bool,
    packed: bool = False,
) -> Disk:
    """Make the disk of a volume that was just made for it. On failure the volume goes."""
    with ExitStack() as undo:
        undo.callback(discard, target, uuid)
        disk = disks.export(
            target, name, uuid, bus=bus, serial=serial, readonly=readonly, packed=packed
        )
        undo.pop_all()
    return disk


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
) -> Disk:
    """Make an empty disk in a pool. A thick one reserves all of its space now."""
    _check_size(name, size_bytes)
    found = check_new(target, name, pool)
    with processes.uninterrupted():
        uuid = allocate(target, found, name_for(name), size_bytes, thin=thin)
        return serve_new(
            target, name, uuid, bus=bus, serial=serial, readonly=readonly, packed=packed
        )


def resize(target: Target, name: str, size_bytes: int, *, shrink: bool = False) -> Disk:
    """Grow a disk, even one in use. With `shrink`, cut the end off one that is not."""
    _check_size(name, size_bytes)
    disk, volume = find(target, name)
    cluster_bytes = pools.find(target, volume.pool).cluster_bytes
    with ExitStack() as held:
        if size_bytes <= volume.size_bytes - cluster_bytes:
            if not shrink:
                raise PenstockError(
                    f"disk {name} is {units.format_size(volume.size_bytes)}, and all past "
                    f"{units.format_size(size_bytes)} would be lost; shrink its file systems "
                    "first, then pass --shrink"
                )
            held.enter_context(released(target, disk))
        target.call("bdev_lvol_resize", name=volume.uuid, size=size_bytes)
    return disks.find(target, name)


def delete(target: Target, name: str, *, with_snapshots: bool = False) -> bool:
    """Remove a disk of any kind, and the volume that belongs to it. Returns whether it had one.

    A disk with snapshots is refused unless they are to go too. Their clones keep their data.
    """
    disk = disks.find(target, name)
    in_pool = pools.list_volumes(target, disk.pool) if disk.pool else []
    own = [each for each in in_pool if each.uuid == disk.bdev and each.name == name_for(name)]
    snapshots = [each for each in in_pool if each.is_snapshot and each.name.startswith(f"{name}@")]
    if snapshots and not with_snapshots:
        raise PenstockError(
            f"disk {name} has snapshots ({', '.join(each.name for each in snapshots)}); "
            "delete them first, or pass --snapshots"
        )
    going = own + snapshots[::-1]
    check_unserved(target, going, but=name)
    with processes.uninterrupted():
        disks.delete(target, name)
        for volume in going:
            discard(target, volume.uuid)
    return bool(own)


def check_unserved(target: Target, volumes: list[Volume], *, but: str | None = None) -> None:
    """Refuse volumes that a disk serves."""
    names = {volume.uuid: volume.name for volume in volumes}
    for disk in disks.list_disks(target):
        if disk.bdev in names and disk.name != but:
            raise PenstockError(
                f"disk {disk.name} serves {names[disk.bdev]}; delete that disk first"
            )


def controller_calls(target: Target, disk: Disk) -> list[dict[str, Any]]:
    """The calls that make a disk's controller as it is now."""
    saved = target.call("framework_get_config", name=f"vhost_{disk.bus}")
    return [call for call in saved if call["params"].get("ctrlr") == disk.controller]


@contextmanager
def released(target: Target, disk: Disk) -> Iterator[list[dict[str, Any]]]:
    """Stop serving an unused disk for the length of the block, then serve it just as before.

    The block gets the calls that will do so, and may change them.
    """
    disks.check_unused(disk)
    calls = controller_calls(target, disk)
    acl = None
    with suppress(OSError):  # Only `disks.grant` on an unprivileged target leaves one.
        acl = os.getxattr(disk.socket, _ACL)
    with processes.uninterrupted():
        target.call("vhost_delete_controller", ctrlr=disk.controller)
        try:
            yield calls
        finally:
            for call in calls:
                target.request(call["method"], call["params"])
            if acl:
                os.setxattr(disk.socket, _ACL, acl)


def _check_size(name: str, size_bytes: int) -> None:
    if not 0 < size_bytes < 1 << 63:
        raise PenstockError(f"disk {name}: {size_bytes} bytes is no size for a disk; try 20G")
