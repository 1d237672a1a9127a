"""Files and block devices as bdevs, and the checks before a test may overwrite one.

Storage with a known signature is overwritten only if forced, and storage in use never is.
"""

import errno
import os
import stat
from pathlib import Path

from penstock.errors import PenstockError
from penstock.host import device_users
from penstock.specs import Backend
from penstock.target import Target
from penstock.util import atomic, units


def size_of(path: Path) -> int:
    """The size in bytes of a file or block device."""
    mode = path.stat().st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISBLK(mode)):
        raise PenstockError(f"{path} is neither a file nor a block device")
    with path.open("rb") as file:
        return file.seek(0, os.SEEK_END)


def create_file(path: Path, size_bytes: int) -> None:
    """Make a new sparse file that only we can read."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        os.ftruncate(descriptor, size_bytes)
    except OSError as error:
        path.unlink()
        raise PenstockError(
            f"cannot make {path} {units.format_size(size_bytes)} long: {error.strerror}"
        ) from error
    finally:
        os.close(descriptor)


def write_random_file(path: Path, size_bytes: int) -> None:
    """Create a file of random data, without holes, so that every read reaches the drive."""
    create_file(path, size_bytes)
    with path.open("r+b") as file:
        for _ in range(size_bytes // units.MIB):
            file.write(os.urandom(units.MIB))
    atomic.sync(path)


def check_not_in_use(path: Path) -> None:
    """Refuse a block device that is mounted or held by the kernel."""
    try:
        os.close(os.open(path, os.O_RDONLY | (os.O_EXCL if path.is_block_device() else 0)))
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        raise PenstockError(f"{path} is in use by the host; unmount or release it") from error


def check_holds_no_data(path: Path, writer: str = "the guests") -> None:
    """Refuse a file or device with a known signature."""
    if found := device_users.signatures_of(path):
        raise PenstockError(
            f"{path} holds data ({', '.join(found)}) that {writer} would "
            "overwrite; choose another path, or pass --force"
        )


def create_bdev(
    target: Target,
    name: str,
    backend: Backend,
    block_size: int,
    source: Path | int,
    *,
    shared: bool = False,
) -> None:
    """Make a bdev on a path (aio, uring) or of a size in bytes (null, malloc)."""
    where = (
        {"filename": source} if isinstance(source, Path) else {"num_blocks": source // block_size}
    )
    target.call_unexamined(
        f"bdev_{backend}_create", name=name, block_size=block_size, shared=shared or None, **where
    )


def open_file(target: Target, name: str, path: Path, *, readonly: bool) -> None:
    """Make a bdev that shows a file or device as plain bytes, in the smallest blocks it can."""
    target.call_unexamined(
        "bdev_aio_create",
        name=name,
        filename=path.absolute(),
        block_size=None if path.is_block_device() else 512,
        readonly=readonly,
    )


def delete_bdev(target: Target, name: str) -> None:
    """Undo `create_bdev`. A file behind the bdev stays."""
    product = target.bdevs()[name]["product_name"]
    # SPDK's names: "AIO disk", "URING bdev", "Null disk", "Malloc disk" and "Ceph Rbd Disk".
    target.call(f"bdev_{product.split()[-2].lower()}_delete", name=name)


def accept_file(target: Target, bdev: str, path: Path | None = None) -> None:
    """Bring up a bdev that is down, on whatever file is now at its old path or at `path`."""
    target.change("penstock_state_accept_file", name=bdev, filename=path and path.absolute())
