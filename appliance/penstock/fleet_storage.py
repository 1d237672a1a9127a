"""Cuts a fleet's disks from one bdev, as splits and as volumes of a pool, and gives it back.

A fleet with both kinds halves the bdev first, so that neither kind is served through the other.
"""

import time
from pathlib import Path
from typing import cast

from penstock import disks, pools, processes, storage, units, volumes
from penstock.fleet_state import FleetState
from penstock.shares import Share, dissolve
from penstock.specs import Bus, FleetSpec, TargetSpec
from penstock.target import Target

# Room for a guest to overwrite the whole of its image.
_BOOT_DISK_BYTES = units.GIB
_BASE_BDEV = "storage"


def needed_bytes(spec: FleetSpec) -> int:
    """The smallest bdev that holds a fleet's disks when all are full."""
    split_bytes, pool_bytes = shares(spec)
    return max(split_bytes, pool_bytes) * (2 if split_bytes and pool_bytes else 1)


def shares(spec: FleetSpec) -> tuple[int, int]:
    """The bytes that the splits need, and those that the pool needs."""
    splits = sum(not spec.stack_of(index).endswith("/lvol") for index in range(spec.vms))
    data_bytes = (spec.vms - splits) * spec.disk_size
    if spec.boot == "clone":
        data_bytes += spec.vms * _BOOT_DISK_BYTES
    # A pool's metadata takes less than a hundredth of it, and a few MiB at the least.
    metadata_bytes = (data_bytes // units.MIB // 64 + 8) * units.MIB if data_bytes else 0
    return splits * spec.disk_size, data_bytes + metadata_bytes


def source(state: FleetState, spec: FleetSpec, target_spec: TargetSpec) -> Path | int:
    """The user's path, a new scratch file, or for a backend without a file its size in bytes."""
    if target_spec.path:
        return target_spec.path.absolute()
    if target_spec.backend not in ("aio", "uring"):
        return needed_bytes(spec)
    storage.create_file(state.folder / "storage.raw", needed_bytes(spec))
    return state.folder / "storage.raw"


def create_base(state: FleetState, spec: FleetSpec, target_spec: TargetSpec) -> str:
    """Make the bdev to cut the disks from, in a penstockd of the fleet's own."""
    storage.create_bdev(
        Target(state.rpc_socket),
        _BASE_BDEV,
        target_spec.backend,
        target_spec.block_size,
        source(state, spec, target_spec),
    )
    return _BASE_BDEV


def served_ios(state: FleetState) -> dict[str, int]:
    """The reads and writes that penstockd or SPDK has served, by disk."""
    target = Target(state.rpc_socket)
    counts = {
        bdev["name"]: bdev["num_read_ops"] + bdev["num_write_ops"]
        for bdev in target.call("bdev_get_iostat")["bdevs"]
    }
    return {disk.name: counts.get(disk.bdev, 0) for disk in disks.list_disks(target)}


def serve(state: FleetState, spec: FleetSpec, base: str, image: Path, *, force: bool) -> None:
    """Make every disk of a fleet on `base`. Boot disks are clones of the raw file `image`."""
    target = Target(state.rpc_socket)
    split_bytes, pool_bytes = shares(spec)
    split_base = pool_base = base
    if split_bytes and pool_bytes:
        half_mib = max(split_bytes, pool_bytes) // units.MIB
        split_base, pool_base = _split(target, state, base, 2, half_mib)
    count = split_bytes // spec.disk_size
    parts = _split(target, state, split_base, count, spec.disk_size // units.MIB) if count else []
    pool = f"fleet-{state.id[:8]}"
    if pool_bytes:
        state.pool = pool
        state.save()
        # What looks like a signature halfway through a device is an earlier guest's data.
        force = force or pool_base != base
        target.call("bdev_lvol_create_lvstore", bdev_name=pool_base, lvs_name=pool, force=force)
    if spec.boot == "clone":
        state.image_bdev = f"image-{state.id[:8]}"
        state.save()
        storage.open_file(target, state.image_bdev, image, readonly=True)
    for member in state.members:
        bus, _, kind = member.stack.partition("/")
        if kind == "split":
            disks.export(target, member.disk, parts.pop(0), bus=cast(Bus, bus), packed=spec.packed)
        else:
            volumes.create(
                target,
                member.disk,
                pool,
                spec.disk_size,
                thin=spec.thin,
                bus=cast(Bus, bus),
                packed=spec.packed,
            )
        if member.boot_disk:
            clone = target.call(
                "bdev_lvol_clone_bdev",
                bdev=state.image_bdev,
                lvs_name=pool,
                clone_name=volumes.name_for(member.boot_disk),
            )
            disks.export(target, member.boot_disk, clone)


def _split(target: Target, state: FleetState, base: str, count: int, size_mib: int) -> list[str]:
    with processes.uninterrupted():
        parts = target.call_unexamined(
            "bdev_split_create", base_bdev=base, split_count=count, split_size_mb=size_mib
        )
        state.split_bdev = state.split_bdev or base
        state.save()
    return list(parts)


def remove(state: FleetState) -> None:
    """Undo as much of `serve` as was done. Disks that were added to the fleet's pool go with it."""
    target = Target(state.rpc_socket)
    names = {member.disk for member in state.members}
    names |= {member.boot_disk for member in state.members if member.boot_disk}
    # A guest that has migrated away may have left one.
    names |= {name for name in target.controllers() if name.endswith(f"-{state.id[:8]}")}

    def is_going(disk: disks.Disk, share: Share | None) -> bool:
        if not share:
            return disk.name in names
        aliases = target.bdevs()[share.bdev].get("aliases", [])
        in_pool = any(alias.startswith(f"{state.pool}/") for alias in aliases)
        return in_pool or share.bdev.startswith(f"{state.split_bdev}p")

    dissolve(target, is_going)
    if state.pool:
        names |= {disk.name for disk in disks.list_disks(target) if disk.pool == state.pool}
    for disk in disks.list_disks(target):
        if disk.name != disk.controller and names & {disk.name, disk.controller}:
            disks.move(target, disk, disk.name)
    ours = names & target.controllers().keys()
    # The target sees a guest's end a moment after libvirt does.
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline and any(
        disk.connected for disk in disks.list_disks(target) if disk.name in ours
    ):
        time.sleep(0.05)
    for name in ours:
        target.call("vhost_delete_controller", ctrlr=name)
    if state.pool and any(pool.name == state.pool for pool in pools.list_pools(target)):
        target.call("bdev_lvol_delete_lvstore", lvs_name=state.pool)
    bdevs = target.bdevs()
    if state.image_bdev and state.image_bdev in bdevs:
        storage.delete_bdev(target, state.image_bdev)
    for base in (f"{state.split_bdev}p0", state.split_bdev) if state.split_bdev else ():
        if f"{base}p0" in bdevs:
            target.call("bdev_split_delete", base_bdev=base)
