"""Collects the failures of independent steps, so that one bad drive does not stop the others."""

from collections.abc import Iterator
from contextlib import contextmanager

from penstock.errors import PenstockError


class Problems(list[str]):
    """One message for each step that failed."""

    @contextmanager
    def collect(self, subject: str = "") -> Iterator[None]:
        """Run a step. If it fails, record why and continue after the block."""
        try:
            yield
        except (PenstockError, OSError) as error:
            self.append(f"{subject}: {error}" if subject else str(error))
