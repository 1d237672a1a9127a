"""Locks that end with their process, and leave no file when they are released."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from penstock.errors import PenstockError
from penstock.util import paths


@contextmanager
def held(name: str, refusal: str, wait_s: float = 0) -> Iterator[None]:
    """Be the only one of this user's commands to hold `name`, or fail with `refusal`."""
    path, deadline = paths.state_dir() / f"{name}.lock", time.monotonic() + wait_s
    while True:
        with open(path, "a", opener=lambda file, flags: os.open(file, flags, 0o600)) as file:
            is_ours = False
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Whoever held it last may have deleted it since we opened it.
                if not (is_ours := os.fstat(file.fileno()).st_nlink > 0):
                    continue
            if is_ours:
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return
        if time.monotonic() >= deadline:
            raise PenstockError(refusal)
        time.sleep(0.1)
