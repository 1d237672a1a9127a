"""Tells whether a path leads to the same file or block device on two hosts.

Device names and numbers differ between hosts. A file's inode number and a device's id do not.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path

from penstock.host.pci import read_attribute

_DEVICES = Path("/sys/dev/block")
# The attributes that together name a device, for device mapper, RAID, NVMe, SCSI, RBD and virtio.
_IDS = (
    ("dm/uuid",),
    ("md/uuid",),
    ("wwid",),
    ("device/wwid",),
    ("device/cluster_fsid", "device/pool_id", "device/image_id"),
    ("serial",),
)


def fingerprint(path: Path) -> str | None:
    """An id that is equal on every host that shares the data, or None if there is none."""
    with suppress(OSError):
        status = path.stat()
        if stat.S_ISREG(status.st_mode):
            return f"inode {status.st_ino}"
        if stat.S_ISBLK(status.st_mode):
            number = f"{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}"
            return of_device((_DEVICES / number).resolve())
    return None


def of_device(folder: Path) -> str | None:
    """The fingerprint of the block device that has this folder in sysfs."""
    if read_attribute(folder / "partition"):
        whole = of_device(folder.parent)
        return whole and f"{whole} from sector {read_attribute(folder / 'start')}"
    if backing := read_attribute(folder / "loop/backing_file"):
        whole = fingerprint(Path(backing))
        return whole and f"{whole} from byte {read_attribute(folder / 'loop/offset')}"
    for names in _IDS:
        if all(values := [read_attribute(folder / name) for name in names]):
            return f"id {'/'.join(values)}"
    return None
