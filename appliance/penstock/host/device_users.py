"""Finds out whether a disk, a device file or an image is free to take: who uses it, and its data.

Each use is a phrase for a message, such as "nvme0n1p2 is mounted on /srv".
"""

import errno
import fcntl
import os
import re
import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from penstock.errors import PenstockError
from penstock.host.pci import read_attribute
from penstock.util import processes

# udev opens every disk for a moment whenever it appears or changes.
_TRANSIENT_READERS = ("systemd-udevd", "(udev-worker)")

# QEMU takes a shared OFD lock on byte 100 + N for each permission N that it uses, and on byte
# 200 + N for each that it denies to others. So does a target. Other programs' `flock` counts too.
_USED, _DENIED = 100, 200
# The permissions are to read, to write, to write unchanged data and to resize.
_PERMISSIONS, _WRITE = 4, 1
# Linux's `struct flock`: type, whence, start, length and process.
_FLOCK = struct.Struct("hhqqi4x")

POOL_SIGNATURE = "Penstock pool"


def of_disk(name: str, root: Path) -> list[str]:
    """How the kernel uses a disk or its partitions, through any stack of dm and md devices."""
    found = [use for part in with_partitions(name, root) for use in _kernel_uses(part, root)]
    # An exclusive open also detects mounts in other namespaces, and btrfs or ZFS members.
    if not found and _is_open_exclusively(root / "dev" / name):
        found.append(f"{name} is open exclusively")
    return found


def with_partitions(name: str, root: Path) -> list[str]:
    markers = (root / "sys/class/block" / name).glob("*/partition")
    return [name, *sorted(marker.parent.name for marker in markers)]


def of_path(path: Path, root: Path) -> list[str]:
    """What uses a block device or a file, given by its real path."""
    if path.is_block_device():
        number = path.stat().st_rdev
        name = (root / f"sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve().name
        return of_disk(name, root) + processes_with(with_partitions(name, root), root)
    return [*_loops_on({str(path)}, path.name, root), *processes_with([str(path)], root)]


def processes_with(names: Collection[str], root: Path) -> list[str]:
    """The processes that have these files (absolute, or in /dev) open. Only root sees them all."""
    wanted = {str(Path("/dev", name)) for name in names}
    found = []
    for process in root.glob("proc/[0-9]*") if wanted else ():
        open_files = set()
        with suppress(OSError):  # A process may exit or close a file during the scan.
            for descriptor in (process / "fd").iterdir():
                with suppress(OSError):
                    open_files.add(str(descriptor.readlink()))
        for path in sorted(wanted & open_files):
            if (command := read_attribute(process / "comm")) not in _TRANSIENT_READERS:
                found.append(f"{command} (pid {process.name}) has {path} open")
    return found


def signatures_of(path: Path) -> list[str]:
    """The short name of each kind of data that is found, such as "ext4".

    It uses the target's own table, so a path is refused whenever a bdev with the same bytes would
    be. It also asks the host's libblkid, which knows some rarer kinds.
    """
    found = processes.run("wipefs", "--no-act", "--noheadings", "--output=TYPE", "--", path).split()
    program = str(processes.find_own_program("penstock-perf"))
    known = re.sub("^an? ", "", processes.run(program, "signature", "--", path).strip())
    if known == "Penstock lvol store":
        found.append(POOL_SIGNATURE)
    elif known and not found:
        found.append(known)
    return list(dict.fromkeys(found))


def _kernel_uses(name: str, root: Path) -> Iterator[str]:
    folder = root / "sys/class/block" / name
    number = read_attribute(folder / "dev")
    mapped_name = read_attribute(folder / "dm/name")
    paths = {f"/dev/{name}", f"/dev/mapper/{mapped_name}"}
    for line in (root / "proc/self/mountinfo").read_text(errors="replace").splitlines():
        mount, _, file_system = (part.split(" ") for part in line.partition(" - "))
        # btrfs reports a device number of its own, and the root may be called /dev/root.
        if mount[2] == number or file_system[1] in paths:
            is_root = mount[4] == "/"
            yield f"{name} " + (
                "holds the root file system" if is_root else f"is mounted on {mount[4]}"
            )
    if paths.intersection(read_attribute(root / "proc/swaps").split()):
        yield f"{name} is swap space"
    yield from _loops_on(paths, name, root)
    for holder in sorted(folder.glob("holders/*")):
        yield f"{name} is part of {holder.name}"
        for part in with_partitions(holder.name, root):
            yield from _kernel_uses(part, root)


def _loops_on(paths: set[str], name: str, root: Path) -> Iterator[str]:
    for file in root.glob("sys/class/block/loop*/loop/backing_file"):
        if read_attribute(file) in paths:
            yield f"{name} is behind {file.parents[1].name}"


def _is_open_exclusively(path: Path) -> bool:
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_EXCL))
    except OSError as error:
        return error.errno == errno.EBUSY
    return False


def is_locked(path: Path, *, by_writer: bool = False) -> bool:
    """Whether QEMU or a target has a file or device open (with `by_writer`, for writing)."""
    with path.open("rb") as file:
        return _has_flock(file, by_writer=by_writer) or _has_byte_lock(file, by_writer=by_writer)


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Refuse a file that QEMU or a target has open, and keep them out during the block."""
    with path.open("rb") as file:
        has_flock = _has_flock(file, by_writer=False)
        # Like QEMU, we lock before we check, so at least one of two racing openers is refused.
        _byte_lock(file, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, _DENIED, _PERMISSIONS)
        if has_flock or _has_byte_lock(file, by_writer=False):
            raise PenstockError(f"{path} is open in a target or in QEMU; choose another path")
        yield


def _has_flock(file: BinaryIO, *, by_writer: bool) -> bool:
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if by_writer else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError as error:
        # NFS emulates flock with byte locks, so an exclusive one fails on a read-only file.
        if error.errno != errno.EBADF:
            raise
    fcntl.flock(file, fcntl.LOCK_UN)
    return False


def _has_byte_lock(file: BinaryIO, *, by_writer: bool) -> bool:
    start, length = (_USED + _WRITE, 1) if by_writer else (_USED, _DENIED + _PERMISSIONS - _USED)
    return _byte_lock(file, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, start, length) != fcntl.F_UNLCK


def _byte_lock(file: BinaryIO, command: int, kind: int, start: int, length: int) -> int:
    """Set or probe a lock. A probe returns the type of a conflicting lock, or F_UNLCK."""
    answer = fcntl.fcntl(file, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
    return int(_FLOCK.unpack(answer)[0])
