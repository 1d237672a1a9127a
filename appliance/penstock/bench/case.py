"""What every kind of benchmark case is given, such as its cores, and what it must provide."""

import os
import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from penstock.errors import PenstockError
from penstock.host import facts
from penstock.util.progress import Progress, silent

_Side = TypeVar("_Side")
_CPUS = Path("/sys/devices/system/cpu")


@dataclass(frozen=True)
class Machine:
    """Where a benchmark runs."""

    processor: str
    kernel: str
    target_core: int
    generator_core: int


def probe_machine() -> Machine:
    """Give the target the last usable core, and the generator the nearest that is not its twin.

    Two hardware threads of one core are taken only if there is nothing else.
    """
    *others, target_core = sorted(os.sched_getaffinity(0))
    if not others:
        raise PenstockError("the benchmark needs two cores: one for the target, one for the load")

    def preference(core: int) -> tuple[bool, bool, int]:
        def shares(attribute: str) -> bool:
            return _attribute(core, attribute) == _attribute(target_core, attribute)

        twins = shares("topology/thread_siblings_list")
        return not twins, shares("cache/index3/shared_cpu_list"), core

    processor = facts.cpu_model() or platform.machine()
    return Machine(processor, platform.release(), target_core, max(others, key=preference))


def _attribute(core: int, name: str) -> str | None:
    try:
        return (_CPUS / f"cpu{core}" / name).read_text()
    except OSError:
        return None


@dataclass(frozen=True)
class Context:
    """Where the cases run, and for how long."""

    machine: Machine
    file_dir: Path
    runs: int
    seconds: float
    spdk_dir: Path | None = None
    progress: Progress = silent
    # Another build of penstockd, which takes the same loads.
    baseline: Path | None = None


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
