"""Creates a fleet's disks on its drives, as splits and as volumes of a pool on each drive.

A drive with both kinds is halved first, so that neither kind is served through the other.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from penstock.specs import FleetSpec, TargetSpec
from penstock.storage import disks, files, pools
from penstock.target import Target
from penstock.util import processes, units
from penstock.vm.fleet_state import FleetState, Member

# This is enough for a guest to overwrite the whole of its image.
_BOOT_DISK_BYTES = units.GIB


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


def sources(state: FleetState, spec: FleetSpec, target_spec: TargetSpec) -> list[Path | int]:
    """The user's paths that get a guest, a new scratch file, or a size if there is no file."""
    if target_spec.path:
        return [path.absolute() for path in target_spec.path[: spec.vms]]
    if target_spec.backend not in ("aio", "uring"):
        return [needed_bytes(spec)]
    files.create_file(state.scratch_file, needed_bytes(spec))
    return [state.scratch_file]


def numbered(name: str, drive: int) -> str:
    """The name of one drive's bdev or pool. The first drive's has no number."""
    return f"{name}-{drive}" if drive else name


def by_drive(
    state: FleetState, spec: FleetSpec, drives: int
) -> Iterator[tuple[int, FleetSpec, list[Member]]]:
    """The index of each drive that has guests, its share of the fleet, and those guests."""
    for index, share in enumerate(spec.dealt(drives)):
        yield index, share, [member for member in state.members if member.drive == index]


def create_bases(state: FleetState, spec: FleetSpec, target_spec: TargetSpec) -> list[str]:
    """Create a bdev for each drive in the fleet's own penstockd, and return their names."""
    target, names = Target(state.rpc_socket), []
    for index, source in enumerate(sources(state, spec, target_spec)):
        names.append(numbered("storage", index))
        files.create_bdev(target, names[-1], target_spec.backend, target_spec.block_size, source)
    return names


def served_ios(state: FleetState) -> dict[str, int]:
    """The reads and writes that penstockd has served, by disk."""
    target = Target(state.rpc_socket)
    counts = ios_by_bdev(target)
    return {disk.name: counts.get(disk.bdev, 0) for disk in disks.list_disks(target)}


def ios_by_bdev(target: Target) -> dict[str, int]:
    """The reads and writes that penstockd or SPDK has served."""
    stats = target.call("bdev_get_iostat")["bdevs"]
    return {bdev["name"]: bdev["num_read_ops"] + bdev["num_write_ops"] for bdev in stats}


def serve(
    state: FleetState, spec: FleetSpec, bases: Sequence[str], image: Path, *, force: bool
) -> None:
    """Create every disk of a fleet on `bases`. Boot disks are clones of the raw file `image`."""
    target = Target(state.rpc_socket)
    state.tags_objects = True
    state.image_bdev = f"image-{state.id[:8]}" if spec.boot == "clone" else None
    state.save()
    if state.image_bdev:
        files.open_file(target, state.image_bdev, image, readonly=True)
    for index, share, members in by_drive(state, spec, len(bases)):
        pool = numbered(f"fleet-{state.id[:8]}", index)
        parts = _cut(state, share, bases[index], pool, force=force)
        for member in members:
            bus, _, kind = member.stack.partition("/")
            both: dict[str, Any] = {"owner": state.tag, "cpumask": state.cpumask_for(member)}
            options: dict[str, Any] = both | {"bus": bus, "packed": spec.packed}
            if kind == "split":
                disks.create_on_bdev(target, member.disk, parts.pop(0), **options)
            else:
                size_bytes = spec.disk_size
                disks.create_in_pool(
                    target, member.disk, pool, size_bytes, thin=spec.thin, **options
                )
            if member.boot_disk and state.image_bdev:
                disks.clone_external(target, member.boot_disk, pool, state.image_bdev, **both)


def _cut(state: FleetState, share: FleetSpec, base: str, pool: str, *, force: bool) -> list[str]:
    """Create one drive's splits and its pool, as its guests need them. Returns the splits."""
    target = Target(state.rpc_socket)

    def split(bdev: str, count: int, size_bytes: int) -> list[str]:
        sizes = {"split_count": count, "split_size_mb": size_bytes // units.MIB}
        with processes.uninterrupted():
            parts = target.call_unexamined("bdev_split_create", base_bdev=bdev, **sizes)
            if bdev == base:
                state.split_bdevs.append(base)
                state.save()
        return list(parts)

    split_bytes, pool_bytes = shares(share)
    split_base = pool_base = base
    if split_bytes and pool_bytes:
        split_base, pool_base = split(base, 2, max(split_bytes, pool_bytes))
    count = split_bytes // share.disk_size
    parts = split(split_base, count, share.disk_size) if count else []
    if pool_bytes:
        state.pools.append(pool)
        state.save()
        # What looks like a signature halfway through a device is an earlier guest's data.
        force = force or pool_base != base
        pools.create_on_bdev(target, pool, pool_base, force=force, owner=state.tag)
    return parts
