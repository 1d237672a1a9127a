"""The failures that the command line reports with a message instead of a traceback.

Each message says what failed, on which object, and what to do. Scripts rely on each class's
`kind` and `exit_status`, so those never change. Status 2 is a usage error, and 3 is the verdict
of `pool check` on a pool that is damaged but has lost nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager


class PenstockError(Exception):
    """A failure that the user can understand and usually fix."""

    kind = "failed"
    exit_status = 1


class NotFound(PenstockError):
    """The pool, disk, snapshot, job, fleet, group, domain or drive that was named is not there."""

    kind = "not_found"
    exit_status = 4


class AlreadyExists(PenstockError):
    """The name that a new object was to have is taken."""

    kind = "exists"
    exit_status = 5


class NoTarget(PenstockError):
    """Nothing listens on the target's RPC socket."""

    kind = "no_target"
    exit_status = 6


@contextmanager
def kernel_refusal(doing: str) -> Iterator[None]:
    """Explain a failure in configfs, where the kernel returns only a number and logs the cause."""
    try:
        yield
    except OSError as error:
        raise PenstockError(f"{doing}: {error}; `dmesg` may say why") from error
