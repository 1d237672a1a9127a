"""Tells whether a path leads to the same file or block device on two hosts.

Names and device numbers are each host's own. A file's inode number and a device's id are not.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path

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
    """What every host that shares the data sees alike, or None if there is no such thing."""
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
    if _read(folder / "partition"):
        whole = of_device(folder.parent)
        return whole and f"{whole} from sector {_read(folder / 'start')}"
    if backing := _read(folder / "loop/backing_file"):
        whole = fingerprint(Path(backing))
        return whole and f"{whole} from byte {_read(folder / 'loop/offset')}"
    for names in _IDS:
        if all(values := [_read(folder / name) for name in names]):
            return f"id {'/'.join(values)}"
    return None


def _read(attribute: Path) -> str:
    try:
        return attribute.read_text(errors="replace").strip()
    except OSError:
        return ""
