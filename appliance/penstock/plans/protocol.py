"""What a kind of plan provides to the loader, the scaler and the runner.

A kind turns its plan into steps, each of which yields one case. The order of the steps must follow
from the plan alone, because a resumed run pairs them with its saved cases by position.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from penstock.errors import PenstockError
from penstock.plans.scaler import PlanT, Scaler
from penstock.results.models import Case, Environment, GuestCase, Results
from penstock.results.placement import Placement
from penstock.specs.host import HostSpec
from penstock.util.progress import Progress

StepT = TypeVar("StepT")
"""The parameters of one case. `str(step)` is the case's title."""


@dataclass(frozen=True)
class RunOptions:
    """The flags `--connect` and `--force`."""

    uri: str | None = None
    force: bool = False


@dataclass(frozen=True)
class Run:
    """A run in progress. A kind may add to `results.method`, and registers its clean-up here."""

    options: RunOptions
    results: Results
    is_resumed: bool
    progress: Progress
    cleanup: ExitStack


@dataclass(frozen=True)
class Cost:
    """One row of `--dry-run`: a rough estimate for one fleet, or for a run without guests."""

    fleet: str
    cases: int
    seconds: float
    memory_bytes: int
    storage_bytes: int


@dataclass(frozen=True)
class Preview:
    """All that `--dry-run` says of a plan."""

    costs: list[Cost]
    placements: dict[str, Placement]
    """Where each fleet would run, by its title."""
    obstacles: list[str]
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Search(Generic[StepT]):
    """A search for the most VMs with which all the steps pass their checks."""

    label: str
    min_vms: int
    max_vms: int
    why_max: str
    steps: Callable[[int], Sequence[StepT]]


class Testbed(ABC, Generic[StepT]):
    """The targets, drives and guests on which a run measures its cases."""

    @abstractmethod
    def prepare(self, step: StepT) -> Environment:
        """Start and precondition whatever the step still needs, and describe it."""

    @abstractmethod
    def measure(self, step: StepT) -> Case | list[GuestCase]:
        """Run the load of the step that was just prepared. Tenants get a case each."""


class Kind(ABC, Generic[PlanT, StepT]):
    """One value of a plan's `kind`. Only its testbed changes anything on a host."""

    model: type[PlanT]

    def complete(self, plan: PlanT) -> PlanT:
        """Check the files that the plan names, and take defaults from them. Raises `Conflict`."""
        return plan

    def check_paths(self, plan: PlanT) -> None:
        """Check that this host has the storage that the plan names. Raises `Conflict`."""
        return

    def inputs(self, plan: PlanT) -> dict[str, object]:
        """What must stay the same for `--resume`, besides the plan itself."""
        return {}

    @abstractmethod
    def fit(self, scaler: Scaler[PlanT]) -> None:
        """Shrink the scaler's plan until its hosts can run it in minutes."""

    @abstractmethod
    def estimate(self, plan: PlanT) -> list[Cost]:
        """Estimate the time, memory and storage that the plan takes."""

    @abstractmethod
    def obstacles(self, plan: PlanT, options: RunOptions) -> list[str]:
        """List the reasons why the hosts cannot run the plan."""

    def preview(self, plan: PlanT, options: RunOptions, host: HostSpec | None) -> Preview:
        """Say what the plan would take, on a described host or else on its own hosts."""
        if host:
            raise PenstockError("--on is for plans with guests; leave it out")
        return Preview(self.estimate(plan), {}, self.obstacles(plan, options))

    @abstractmethod
    def steps(self, plan: PlanT) -> Sequence[StepT]:
        """List the plan's cases, in the order in which they run."""

    def searches(self, plan: PlanT, run: Run) -> Sequence[Search[StepT]]:
        """List the capacity searches, which run after the steps."""
        return []

    @abstractmethod
    def testbed(self, plan: PlanT, run: Run) -> Testbed[StepT]:
        """Set up for measuring. The runner calls this when it first needs a new case."""


def why_not(attempt: Callable[[], object]) -> str | None:
    """Run a check that raises, and return its message instead."""
    try:
        attempt()
    except PenstockError as error:
        return str(error)
    return None
