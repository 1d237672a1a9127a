"""Named locks among one user's commands. A lock ends with its process, and leaves no file."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from penstock.errors import PenstockError
from penstock.util import paths
from penstock.util.waiting import wait_until


@contextmanager
def held(name: str, refusal: str, wait_s: float = 0) -> Iterator[None]:
    """Hold the lock `name` for the length of the block, or fail with the message `refusal`."""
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
