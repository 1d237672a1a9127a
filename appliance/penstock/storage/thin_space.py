"""Whether thin volumes and sparse files can be written in full without harm to other disks."""

import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from penstock.storage import pools
from penstock.storage.disks import Disk
from penstock.target import Target
from penstock.util import units

# The rest of the free space is for what the other disks write meanwhile.
_USABLE_SHARE = 0.9


def shortages(target: Target, served: Sequence[Disk]) -> dict[str, str]:
    """By disk's name, the pool or file system that would run short if all these were filled."""
    growth, homes = Counter[str](), dict[str, tuple[str, int]]()
    for disk in served:
        is_thin = disk.used_bytes is not None and disk.used_bytes < disk.size_bytes
        if is_thin and (home := _home_of(target, disk)):
            homes[disk.name] = home
            growth[home[0]] += disk.size_bytes - (disk.used_bytes or 0)
    return {
        name: f"the {units.format_size(free_bytes)} that {place} has free"
        for name, (place, free_bytes) in homes.items()
        if growth[place] > _USABLE_SHARE * free_bytes
    }


def _home_of(target: Target, disk: Disk) -> tuple[str, int] | None:
    """The pool or the file system that a disk grows in, and its free bytes."""
    if disk.pool:
        return f"pool {disk.pool}", pools.find(target, disk.pool).free_bytes
    with suppress(OSError):  # The target's user may see more than we do.
        if disk.path and disk.path.is_file():
            mount = next(each for each in disk.path.resolve().parents if each.is_mount())
            return f"the file system at {mount}", shutil.disk_usage(disk.path).free
    return None
