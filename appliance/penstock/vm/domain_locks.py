"""Makes commands on one domain, or on one disk's attachment, take turns.

A lock is a name in the abstract socket namespace. So it holds among all users of the host, needs
no file, and ends with its process however that ends.
"""

import errno
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from penstock.errors import PenstockError

TIMEOUT_S = 180
# Linux's `struct ucred`: process, user and group.
_CREDENTIALS = struct.Struct("iII")


@contextmanager
def held(key: str, what: str) -> Iterator[None]:
    """Wait for the lock `key`, and keep it for the block. `what` names it in an error."""
    address = f"\0penstock/{key}"
    deadline = time.monotonic() + TIMEOUT_S
    with socket.socket(socket.AF_UNIX) as lock:
        while not _bind(lock, address):
            if time.monotonic() > deadline:
                raise PenstockError(
                    f"{_holder(address)} has been working on {what} for over {TIMEOUT_S} s; "
                    "let it finish or end it, and try again"
                )
            time.sleep(0.02)
        lock.listen()  # This only lets those who wait find out who has the lock.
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
