"""What `penstock run` does with a plan, whichever `kind` it is."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from pydantic import ValidationError

from penstock.errors import PenstockError
from penstock.plans import loader
from penstock.plans.bdev import runner as bdev_runner
from penstock.plans.bdev import scale as bdev_scale
from penstock.plans.bdev.specs import BdevPlan
from penstock.plans.nvmf import runner as nvmf_runner
from penstock.plans.nvmf import scale as nvmf_scale
from penstock.plans.nvmf.specs import NvmfPlan
from penstock.plans.nvmf.targets import why_not
from penstock.plans.vhost import estimates, matrix, runner, scaling, spread
from penstock.plans.vhost.estimates import FleetCost
from penstock.results import Results
from penstock.specs import Plan, Spec
from penstock.util.progress import Progress


@dataclass(frozen=True)
class Setting:
    """Where and how to run."""

    uri: str | None
    force: bool


class Runnable(Protocol):
    """A plan that has been read."""

    @property
    def name(self) -> str: ...

    @property
    def plan(self) -> Spec: ...

    @property
    def scale(self) -> list[str]:
        """The changes that `shrink` has made."""

    def identity(self) -> dict[str, Any]:
        """All that must be the same for a run to be resumed."""

    def shrink(self, pinned: Collection[str]) -> None:
        """Fit the plan to this host, but for the dotted keys in `pinned`."""

    def costs(self) -> list[FleetCost]: ...

    def obstacles(self, setting: Setting) -> list[str]: ...

    def run(
        self,
        setting: Setting,
        progress: Progress,
        earlier: Results | None,
        save: Callable[[Results], None],
    ) -> Results: ...


def load(file: Path, changes: Mapping[str, Any]) -> Runnable:
    """Read a plan of any kind."""
    source = loader.Source(file, changes)
    if (kind := source.document.get("kind", "vhost")) == "bdev":
        return _Guestless(source.validate(BdevPlan), bdev_runner, bdev_scale.shrink, _bdev_cost)
    if kind == "nvmf":
        return _Guestless(source.validate(NvmfPlan), nvmf_runner, nvmf_scale.shrink, _nvmf_cost)
    if kind != "vhost":
        cause = f'{kind!r} is not allowed; write "vhost" for a plan with guests, "bdev" or "nvmf"'
        raise PenstockError(source.mistake(["kind"], cause))
    return _WithGuests(loader.load(file, changes))


@contextmanager
def _explained(model: type[Spec]) -> Iterator[None]:
    """A key that `--set` pinned may not go with what scaling made of the others."""
    try:
        yield
    except ValidationError as error:
        key, cause = loader.explain(error.errors()[0], model)
        raise PenstockError(f"once the plan is scaled, {'.'.join(key)}: {cause}") from error


@dataclass
class _WithGuests:
    plan: Plan
    scale: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.plan.name

    def identity(self) -> dict[str, Any]:
        loads = matrix.loads(self.plan) if self.plan.load.job_file else []
        jobs = [[load.name, dict(load.options)] for load in loads]
        return self.plan.model_dump(mode="json", exclude={"description"}) | {"the job file": jobs}

    def shrink(self, pinned: Collection[str]) -> None:
        with _explained(Plan):
            means = spread.means(self.plan) if self.plan.hosts else None
            self.plan, self.scale = scaling.shrink(self.plan, pinned, means)

    def costs(self) -> list[FleetCost]:
        return estimates.costs(self.plan)

    def obstacles(self, setting: Setting) -> list[str]:
        return runner.obstacles(self.plan, uri=setting.uri, force=setting.force)

    def run(
        self,
        setting: Setting,
        progress: Progress,
        earlier: Results | None,
        save: Callable[[Results], None],
    ) -> Results:
        return runner.run(
            self.plan,
            uri=setting.uri,
            force=setting.force,
            progress=progress,
            scale=self.scale,
            earlier=earlier,
            save=save,
        )


_PlanT = TypeVar("_PlanT", BdevPlan, NvmfPlan)
_RunT = TypeVar("_RunT", contravariant=True)


class _Runner(Protocol[_RunT]):
    """The `runner` module of a kind without guests."""

    def check(self, plan: _RunT, *, force: bool) -> None: ...

    def run(
        self,
        plan: _RunT,
        *,
        force: bool,
        progress: Progress,
        scale: Sequence[str],
        earlier: Results | None,
        save: Callable[[Results], None],
    ) -> Results: ...


@dataclass
class _Guestless(Generic[_PlanT]):
    plan: _PlanT
    runner: _Runner[_PlanT]
    shrunk: Callable[[_PlanT, Collection[str]], tuple[_PlanT, list[str]]]
    cost: Callable[[_PlanT], FleetCost]
    scale: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.plan.name

    def identity(self) -> dict[str, Any]:
        return self.plan.model_dump(mode="json", exclude={"description"})

    def shrink(self, pinned: Collection[str]) -> None:
        with _explained(type(self.plan)):
            self.plan, self.scale = self.shrunk(self.plan, pinned)

    def costs(self) -> list[FleetCost]:
        return [self.cost(self.plan)]

    def obstacles(self, setting: Setting) -> list[str]:
        found = why_not(lambda: self.runner.check(self.plan, force=setting.force))
        return [found] if found else []

    def run(
        self,
        setting: Setting,
        progress: Progress,
        earlier: Results | None,
        save: Callable[[Results], None],
    ) -> Results:
        as_begun = self.plan.model_validate(earlier.bdev_plan) if earlier else self.plan
        return self.runner.run(
            as_begun,
            force=setting.force,
            progress=progress,
            scale=self.scale,
            earlier=earlier,
            save=save,
        )


def _bdev_cost(plan: BdevPlan) -> FleetCost:
    scratch_bytes = (plan.storage.scratch or 0) * plan.matrix.most_drives()
    return FleetCost("no guests; fills not counted", *bdev_runner.estimate(plan), scratch_bytes)


def _nvmf_cost(plan: NvmfPlan) -> FleetCost:
    scratch_bytes = (plan.storage.scratch or 0) * plan.matrix.subsystems
    return FleetCost("over a fabric; fills not counted", *nvmf_runner.estimate(plan), scratch_bytes)
