"""Collects the failures of independent steps, so that one bad drive does not stop the others."""

from collections.abc import Iterator
from contextlib import contextmanager

from penstock.errors import PenstockError


class Problems(list[str]):
    """One message for each step that failed."""

    @contextmanager
    def noting(self, subject: str = "") -> Iterator[None]:
        """Run a step. If it fails, note why and go on after it."""
        try:
            yield
        except (PenstockError, OSError) as error:
            self.append(f"{subject}: {error}" if subject else str(error))
