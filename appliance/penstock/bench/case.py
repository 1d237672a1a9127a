"""What every kind of benchmark case is given, and what it must provide."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from penstock.bench.machine import Machine
from penstock.errors import PenstockError
from penstock.util.progress import Progress, silent

_Side = TypeVar("_Side")


@dataclass(frozen=True)
class Context:
    """Where the cases run, and for how long."""

    machine: Machine
    file_dir: Path
    runs: int
    seconds: float
    spdk_dir: Path | None = None
    progress: Progress = silent


@dataclass(frozen=True)
class Report:
    """What the cases of one kind found."""

    paragraphs: Sequence[str]
    """Markdown tables and their legends."""
    records: Mapping[str, Sequence[Any]]
    """Dataclass instances, by the key under which --json saves them."""


class Case(Protocol):
    """One named measurement."""

    @property
    def name(self) -> str: ...

    @classmethod
    def run(cls, cases: Sequence[Self], context: Context) -> Report:
        """Measure all the chosen cases of this kind, which may share targets and a table."""


def interleaved(sides: Sequence[_Side], rounds: int) -> Iterator[tuple[int, _Side]]:
    """Yield every side once in each round, with the round's number.

    A machine's speed drifts within seconds, so the sides take turns to go first.
    """
    for number in range(rounds):
        for place in range(len(sides)):
            yield number, sides[(number + place) % len(sides)]


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Say which case or side an error within the block belongs to."""
    try:
        yield
    except PenstockError as error:
        raise PenstockError(f"{subject}: {error}") from error
