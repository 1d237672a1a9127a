"""The tables of a plan over a fabric, and the steps that follow from them."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from penstock.host import endpoints
from penstock.plans.bdev import specs
from penstock.plans.bdev.specs import BdevPlan, StorageSpec, WholeSectors
from penstock.specs import (
    MAX_NAME_LENGTH,
    Conflict,
    Count,
    LongName,
    NonEmptyListOf,
    OneOrMoreOf,
    Pattern,
    Plan,
    Spec,
    writes,
)
from penstock.util import host_names, units

End = Literal["penstock", "kernel", "spdk"]
"""An implementation of the initiator or of the target."""


def _host(text: str) -> str:
    host_names.parse(text)
    return text


class FabricSpec(Spec):
    """Where the target is, and how it is reached."""

    transport: endpoints.Transport = "tcp"
    address: Annotated[str, AfterValidator(endpoints.check_address)] | None = None
    """The target listens here and nowhere else."""
    port: Annotated[int, Field(ge=0, le=65535), BeforeValidator(units.parse_count)] = 0
    target_host: Annotated[str, AfterValidator(_host)] = host_names.LOCAL
    spdk_dir: Path | None = None

    @property
    def is_on_one_host(self) -> bool:
        return self.target_host == host_names.LOCAL


class MatrixSpec(Spec):
    """What varies besides the load, and how often each case is run."""

    target: NonEmptyListOf[End] = ("penstock",)
    initiator: NonEmptyListOf[End] = ("penstock",)
    target_cores: NonEmptyListOf[Count] = (1,)
    initiator_cores: NonEmptyListOf[Count] = (1,)
    subsystems: Count = 1
    connections: NonEmptyListOf[Count] = (1,)
    """The connections to each subsystem."""
    repeats: Count = 1

    @model_validator(mode="after")
    def _gives_each_core_its_connections(self) -> Self:
        for cores, each in itertools.product(self.initiator_cores, self.connections):
            if (total := each * self.subsystems) < cores:
                raise Conflict(
                    "connections", f"each of {cores} initiator cores needs a connection; raise this"
                )
            if "kernel" in self.initiator and each > cores:
                raise Conflict(
                    "connections",
                    f"the kernel has one to a subsystem for each core, so {each} need as many "
                    "initiator_cores; lower this, or choose another initiator",
                )
            if "spdk" in self.initiator and total % max(cores, self.subsystems):
                raise Conflict(
                    "connections",
                    f"SPDK cannot deal {total} out evenly to {cores} cores; change this",
                )
        return self


class LoadSpec(specs.LoadSpec):
    """The queue depth is that of each connection."""

    sequential_block_size: OneOrMoreOf[WholeSectors] | None = None

    def block_sizes_of(self, pattern: Pattern) -> tuple[int, ...]:
        is_random = pattern.startswith("rand")
        return self.block_size if is_random else self.sequential_block_size or self.block_size

    @property
    def largest_block_size(self) -> int:
        return max(size for pattern in self.pattern for size in self.block_sizes_of(pattern))


@dataclass(frozen=True)
class Step:
    """One run of one case. From step to step, the last field varies fastest."""

    pattern: Pattern
    block_size: int
    repeat: int
    target_cores: int
    initiator_cores: int
    connections: int
    queue_depth: int
    initiator: End
    target: End

    def __str__(self) -> str:
        cores = "any core" if self.target == "kernel" else units.plural(self.target_cores, "core")
        return (
            f"{self.initiator} on {units.plural(self.initiator_cores, 'core')} to {self.target} on "
            f"{cores}, {specs.describe_load(self.pattern, self.block_size, self.queue_depth)}, "
            f"{units.plural(self.connections, 'connection')} a subsystem"
        )


class NvmfPlan(Plan):
    kind: Literal["nvmf"] = "nvmf"
    name: LongName = "plan"
    fabric: FabricSpec = FabricSpec()
    storage: StorageSpec = StorageSpec()
    """The drives of the target's host. Without any, each subsystem has a null device."""
    matrix: MatrixSpec = MatrixSpec()
    load: LoadSpec = LoadSpec()

    @model_validator(mode="after")
    def _every_target_has_storage(self) -> Self:
        spec, targets = self.storage, self.matrix.target
        if "kernel" in targets and spec.nvme and not (spec.paths or spec.scratch):
            raise Conflict(
                "storage.nvme", "the kernel's target cannot use these; list its own under `paths`"
            )
        if "spdk" in targets and any(map(specs.is_in_memory, spec.nvme)):
            raise Conflict("storage.nvme", "SPDK has no controller in memory; remove these")
        self.drive_plan()
        return self

    def drive_plan(self) -> BdevPlan | None:
        """A plan without guests on the same drives, with which they are checked and prepared."""
        if not (self.storage.nvme or self.storage.paths or self.storage.scratch):
            return None
        engines = tuple(dict.fromkeys(map(engine_of, self.matrix.target)))
        largest = self.load.largest_block_size
        load = self.load.model_dump(exclude={"sequential_block_size"}) | {"block_size": largest}
        matrix = specs.MatrixSpec(engine=engines, drives=(self.matrix.subsystems,))
        name = self.name[:MAX_NAME_LENGTH]
        return BdevPlan(name=name, storage=self.storage, matrix=matrix, load=specs.LoadSpec(**load))

    def steps(self) -> list[Step]:
        """Reads come before any write. The ends take turns, so that drift affects them alike.

        The kernel's target cannot be confined to cores, so it runs only under the highest count.
        """
        matrix = self.matrix
        patterns = sorted(self.load.pattern, key=writes)
        loads = [(rw, size) for rw in patterns for size in self.load.block_sizes_of(rw)]
        runs = itertools.product(
            range(1, matrix.repeats + 1),
            matrix.target_cores,
            matrix.initiator_cores,
            matrix.connections,
            self.load.queue_depth,
            matrix.initiator,
            matrix.target,
        )
        steps = dict.fromkeys(
            Step(rw, size, *run) for (rw, size), run in itertools.product(loads, runs)
        )
        most = max(matrix.target_cores)
        return [step for step in steps if step.target != "kernel" or step.target_cores == most]


def engine_of(target: End) -> specs.Engine:
    """The engine of `plans.bdev` that reaches drives as this target does."""
    return "libaio" if target == "kernel" else "bdev"
