"""Named locks that make commands take turns. A lock ends with its process, and leaves no file."""

import errno
import fcntl
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from penstock.errors import PenstockError
from penstock.util import paths
from penstock.util.waiting import wait_until

TIMEOUT_S = 180
# Linux's `struct ucred`: process, user and group.
_CREDENTIALS = struct.Struct("iII")


@contextmanager
def held(name: str, refusal: str, wait_s: float = 0) -> Iterator[None]:
    """Hold the lock `name` among this user's commands, or fail with the message `refusal`."""
    path = paths.state_dir() / f"{name}.lock"
    if not (file := wait_until(lambda: _try_lock(path), wait_s, interval_s=0.1)):
        raise PenstockError(refusal)
    with file:
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _try_lock(path: Path) -> BinaryIO | None:
    while True:
        file = os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return None
        if os.fstat(file.fileno()).st_nlink:
            return file
        file.close()  # The last holder deleted the file after we opened it.


@contextmanager
def held_among_users(key: str, what: str) -> Iterator[None]:
    """Wait for the lock `key`, and hold it during the block. `what` names it in an error.

    It holds among all users of the host, as it is a name in the abstract socket namespace.
    """
    address = f"\0penstock/{key}"
    with socket.socket(socket.AF_UNIX) as lock:
        if not wait_until(lambda: _bind(lock, address), TIMEOUT_S, interval_s=0.02):
            raise PenstockError(
                f"{_holder(address)} has been working on {what} for over {TIMEOUT_S} s; "
                "let it finish or end it, and try again"
            )
        lock.listen()  # This only lets waiting commands find out which process has the lock.
        yield


def _bind(lock: socket.socket, address: str) -> bool:
    try:
        lock.bind(address)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True


def _holder(address: str) -> str:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        probe.connect(address)
        found = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return f"process {_CREDENTIALS.unpack(found)[0]}"
    return "another process"
