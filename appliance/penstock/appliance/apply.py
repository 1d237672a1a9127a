"""Applies user data to a running target: first drives, then splits, pools, disks and the fleet.

It adds only what is missing, so it can be interrupted and run again. It never deletes or resizes.
"""

import pwd
from collections.abc import Mapping
from contextlib import suppress

from penstock.appliance import drives
from penstock.appliance.config import Config, DiskSpec, DriveSpec, PoolSpec, SplitSpec, namespace_of
from penstock.appliance.drives import EMPTY, POOL
from penstock.appliance.record import Problems, Record
from penstock.errors import AlreadyExists, PenstockError
from penstock.storage import disks, pools
from penstock.target import RpcError, Target
from penstock.util import units
from penstock.util.progress import Progress

QEMU_USER = "libvirt-qemu"


def apply(
    target: Target, config: Config, record: Record, problems: Problems, progress: Progress
) -> None:
    """Create whatever `config` names that is missing. The fleet may be left shut off."""
    namespaces: dict[str, str] = {}
    for drive in config.drives:
        progress(f"Setting up drive {drive.name}")
        with problems.collect(f"drive {drive.name}"):
            namespaces |= _attach(target, config, drive, record)
    usable = build(target, config, namespaces, pwd.getpwnam(QEMU_USER).pw_uid, problems)
    if config.fleet and config.fleet.bdev in usable:
        from penstock.appliance import fleet

        with problems.collect("fleet"):
            check_empty(config.fleet.bdev, usable)
            fleet.make(target, config.fleet, progress)
            record.fleet = config.fleet.name
            record.iops = config.limits.iops if config.limits else None
            record.save()


def _attach(target: Target, config: Config, spec: DriveSpec, record: Record) -> dict[str, str]:
    """Attach a drive if need be. Returns what each of its bdevs held when it was first checked."""
    used = [namespace_of(bdev) for _, bdev in config.users()]
    wanted = {number for name, number in used if name == spec.name}
    attached = drives.attach_parameters(target.call("framework_get_config", name="bdev"))
    if saved := [params for params in attached if params["name"] == spec.name]:
        serial = saved[0].get("serial", "")
        # A drive that is given by its address alone may have been moved since.
        if spec.serial not in (None, serial) or serial not in record.checked:
            raise PenstockError(f"the target has another drive of this name, {serial}; rename one")
    else:
        drive = drives.find(spec.serial, spec.address)
        with_pool = {pool.bdev for pool in config.pools}
        drives.take(drive, wanted, {n for n in wanted if f"{spec.name}n{n}" in with_pool}, record)
        serial = drive.serial or ""  # `take` has refused a drive without one.
        target.call_unexamined(
            drives.ATTACH, name=spec.name, trtype="PCIe", traddr=drive.address, serial=serial
        )
    checked = record.checked[serial]
    if unchecked := sorted(number for number in wanted if str(number) not in checked):
        raise PenstockError(f"it had no namespace n{unchecked[0]} when it was checked for data")
    return {f"{spec.name}n{number}": contents for number, contents in checked.items()}


def build(
    target: Target, config: Config, namespaces: Mapping[str, str], qemu_uid: int, problems: Problems
) -> dict[str, str]:
    """Build on `namespaces`, each EMPTY or POOL. Returns them together with the new splits.

    Whatever depends on a missing drive or a failed step is skipped, so only the cause is reported.
    """
    usable = dict(namespaces)
    open_pools = set()
    for split in config.splits:
        with problems.collect(f"split of {split.bdev}"):
            if split.bdev in usable:
                check_empty(split.bdev, usable)
                usable |= dict.fromkeys(_split(target, split), EMPTY)
    for pool in config.pools:
        with problems.collect(f"pool {pool.name}"):
            if pool.bdev in usable:
                _open_or_make_pool(target, pool, may_format=usable[pool.bdev] != POOL)
                open_pools.add(pool.name)
    for disk in config.disks:
        with problems.collect(f"disk {disk.name}"):
            if disk.bdev in usable:
                check_empty(disk.bdev, usable)
            elif disk.pool not in open_pools:
                continue
            disks.grant(target, _serve(target, disk), qemu_uid)
    return usable


def check_empty(bdev: str, usable: Mapping[str, str]) -> None:
    """Refuse a namespace that came with a pool on it."""
    if usable[bdev] != EMPTY:
        raise PenstockError(f"{bdev} holds a pool; list it under `pools`, or choose another bdev")


def _split(target: Target, split: SplitSpec) -> list[str]:
    parts = [f"{split.bdev}p{index}" for index in range(split.parts)]
    bdevs = target.bdevs()
    if first := bdevs.get(parts[0]):
        size = first["num_blocks"] * first["block_size"]
        other_count = parts[-1] not in bdevs or f"{split.bdev}p{split.parts}" in bdevs
        if other_count or split.size not in (None, size):
            raise PenstockError("it is split in another way already; restore `parts` and `size`")
    else:
        target.call_unexamined(
            "bdev_split_create",
            base_bdev=split.bdev,
            split_count=split.parts,
            split_size_mb=split.size and split.size // units.MIB,
        )
    return parts


def _open_or_make_pool(target: Target, pool: PoolSpec, *, may_format: bool) -> None:
    def existing_name() -> str | None:
        there = next((each for each in pools.list_pools(target) if each.bdev == pool.bdev), None)
        if there and there.state != "up":
            raise PenstockError(f"the pool {there.name} on {pool.bdev} is not up: {there.reason}")
        return there.name if there else None

    if not existing_name():
        # The power may have failed after the pool was formatted, but before that was saved. If a
        # store exists and does not open, the target refuses to format over it.
        with suppress(*([RpcError] if may_format else [])):
            target.call("bdev_examine", name=pool.bdev)
    if (name := existing_name()) is None and may_format:
        pools.create_on_bdev(target, pool.name, pool.bdev, cluster_bytes=pool.cluster_size)
    elif name != pool.name:
        raise PenstockError(f"{pool.bdev} holds the pool {name}; use that name")


def _serve(target: Target, spec: DiskSpec) -> disks.Disk:
    # This is the target's name for a disk's volume. After a reinstall, only that name is left.
    volume = f"disk-{spec.name}"
    if disk := disks.find_or_none(target, spec.name):
        if disk.state != "up":
            raise PenstockError(f"it is not up: {disk.reason}")
        same_data = disk.data_bdev == spec.bdev or (disk.pool, disk.volume) == (spec.pool, volume)
        if not same_data or disk.bus != spec.bus:
            raise AlreadyExists("another disk has this name; choose a new one")
        return disk
    common = spec.model_dump(include={"bus", "serial", "readonly"})
    if (bdev := spec.bdev) is None:
        assert spec.pool and spec.size
        existing = {each.name: each.uuid for each in pools.list_volumes(target, spec.pool)}
        if (bdev := existing.get(volume)) is None:
            return disks.create_in_pool(
                target, spec.name, spec.pool, spec.size, thin=spec.thin, **common
            )
    return disks.create_on_bdev(target, spec.name, bdev, **common)
