"""Locks that make the commands on one domain, or on one disk's attachment, take turns.

Unlike those of `util.locks`, they hold among all users of the host. A lock is a name in the
abstract socket namespace, so it needs no file, and ends with its process.
"""

import errno
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from penstock.errors import PenstockError
from penstock.util.waiting import wait_until

TIMEOUT_S = 180
# Linux's `struct ucred`: process, user and group.
_CREDENTIALS = struct.Struct("iII")


@contextmanager
def held(key: str, what: str) -> Iterator[None]:
    """Wait for the lock `key`, and hold it during the block. `what` names it in an error."""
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
