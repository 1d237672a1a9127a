"""The locks with which QEMU, its tools and our targets mark an image as open.

QEMU takes a shared OFD lock on byte 100 + N for each permission N that it uses, and on byte 200 + N
for each that it denies to others. So does a target. Other programs' `flock` counts too.
"""

import errno
import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from penstock.errors import PenstockError

_USED, _DENIED = 100, 200
# The permissions are to read, to write, to write unchanged data and to resize.
_PERMISSIONS, _WRITE = 4, 1
# Linux's `struct flock`: type, whence, start, length and process.
_FLOCK = struct.Struct("hhqqi4x")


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
