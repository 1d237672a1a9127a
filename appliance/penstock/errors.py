"""The one exception that the command line turns into a message instead of a traceback.

Its text says what failed, on which object, and what to do.
"""

from collections.abc import Iterator
from contextlib import contextmanager


class PenstockError(Exception):
    """A failure that the user can understand and usually fix."""


@contextmanager
def kernel_refusal(doing: str) -> Iterator[None]:
    """Explain a failure in configfs, where the kernel gives only a number and logs the cause."""
    try:
        yield
    except OSError as error:
        raise PenstockError(f"{doing}: {error}; `dmesg` may say why") from error
