"""Creates a fleet's disks on one base bdev, as splits and as volumes of a pool.

A fleet with both kinds halves the bdev first, so that neither kind is served through the other.
"""

from pathlib import Path
from typing import Any

from penstock.specs import FleetSpec, TargetSpec
from penstock.storage import disks, files, pools
from penstock.target import Target
from penstock.util import processes, units
from penstock.vm.fleet_state import FleetState

# This is enough for a guest to overwrite the whole of its image.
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


def thick_bytes(spec: FleetSpec) -> int:
    """The space that penstockd allocates at once for thick volumes, even in a sparse file."""
    count = sum(spec.stack_of(index) in ("blk/lvol", "scsi/lvol") for index in range(spec.vms))
    return 0 if spec.thin else count * spec.disk_size


def source(state: FleetState, spec: FleetSpec, target_spec: TargetSpec) -> Path | int:
    """The user's path, a new scratch file, or the size in bytes for a backend without a file."""
    if target_spec.path:
        return target_spec.path.absolute()
    if target_spec.backend not in ("aio", "uring"):
        return needed_bytes(spec)
    files.create_file(state.scratch_file, needed_bytes(spec))
    return state.scratch_file


def create_base(state: FleetState, spec: FleetSpec, target_spec: TargetSpec) -> str:
    """Create the base bdev in the fleet's own penstockd, and return its name."""
    target, backing = Target(state.rpc_socket), source(state, spec, target_spec)
    files.create_bdev(target, _BASE_BDEV, target_spec.backend, target_spec.block_size, backing)
    return _BASE_BDEV


def served_ios(state: FleetState) -> dict[str, int]:
    """The reads and writes that penstockd has served, by disk."""
    target = Target(state.rpc_socket)
    counts = ios_by_bdev(target)
    return {disk.name: counts.get(disk.bdev, 0) for disk in disks.list_disks(target)}


def ios_by_bdev(target: Target) -> dict[str, int]:
    """The reads and writes that penstockd or SPDK has served."""
    stats = target.call("bdev_get_iostat")["bdevs"]
    return {bdev["name"]: bdev["num_read_ops"] + bdev["num_write_ops"] for bdev in stats}


def serve(state: FleetState, spec: FleetSpec, base: str, image: Path, *, force: bool) -> None:
    """Create every disk of a fleet on `base`. Boot disks are clones of the raw file `image`."""
    target = Target(state.rpc_socket)
    state.tags_objects = True
    state.save()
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
        pools.create_on_bdev(target, pool, pool_base, force=force, owner=state.tag)
    if spec.boot == "clone":
        state.image_bdev = f"image-{state.id[:8]}"
        state.save()
        files.open_file(target, state.image_bdev, image, readonly=True)
    for member in state.members:
        bus, _, kind = member.stack.partition("/")
        common: dict[str, Any] = {"bus": bus, "packed": spec.packed, "owner": state.tag}
        if kind == "split":
            disks.create_on_bdev(target, member.disk, parts.pop(0), **common)
        else:
            disks.create_in_pool(
                target, member.disk, pool, spec.disk_size, thin=spec.thin, **common
            )
        if member.boot_disk and state.image_bdev:
            disks.clone_external(target, member.boot_disk, pool, state.image_bdev, owner=state.tag)


def _split(target: Target, state: FleetState, base: str, count: int, size_mib: int) -> list[str]:
    with processes.uninterrupted():
        parts = target.call_unexamined(
            "bdev_split_create", base_bdev=base, split_count=count, split_size_mb=size_mib
        )
        state.split_bdev = state.split_bdev or base
        state.save()
    return list(parts)
