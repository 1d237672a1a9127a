"""The tables of a plan without guests, and the cases that follow from them."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from penstock.specs import (
    BaseLoadSpec,
    Conflict,
    Count,
    Name,
    OneOrMore,
    Pattern,
    Size,
    Spec,
    check_drive,
)
from penstock.util import units

Engine = Literal[
    "bdev",
    "nvme",
    "fio-bdev",
    "libaio",
    "io_uring",
    "io_uring+fixedbufs",
    "io_uring+sqpoll",
    "io_uring+iopoll",
    "io_uring+fixedbufs+iopoll",
    "io_uring+fixedbufs+sqpoll+iopoll",
]
OWN_ENGINES = ("bdev", "nvme", "fio-bdev")


def is_in_memory(drive: str) -> bool:
    """Whether an entry of `storage.nvme` is the stand-in, whose data ends with each process."""
    return drive.startswith("memory")


def writes(pattern: str) -> bool:
    """Whether a pattern changes what a drive holds."""
    return pattern not in ("read", "randread")


class StorageSpec(Spec):
    """The drives. A case with fewer takes the first."""

    nvme: Annotated[tuple[Annotated[str, AfterValidator(check_drive)], ...], OneOrMore] = ()
    paths: Annotated[tuple[Path, ...], OneOrMore] = ()
    scratch: Size | None = None
    """The size of each of the files that stand in for `paths`."""
    tune: bool = True

    @model_validator(mode="after")
    def _names_each_drive_once(self) -> Self:
        if self.scratch and self.paths:
            raise Conflict("scratch", "give `paths` or `scratch`, not both")
        if self.scratch and self.scratch % units.MIB:
            raise Conflict("scratch", 'this is not a whole number of MiB; write it like "256MiB"')
        for key in ("nvme", "paths"):
            named = [str(each) for each in getattr(self, key)]
            for name in named:
                if named.count(name) > 1 and not (key == "nvme" and is_in_memory(name)):
                    raise Conflict(key, f"{name} is listed twice; remove one")
        return self

    def uses_nvme(self, engine: Engine) -> bool:
        """Our own engines take the NVMe drives if there are any, and the kernel's never can."""
        return engine == "nvme" or (engine in OWN_ENGINES and bool(self.nvme))


class MatrixSpec(Spec):
    """What varies besides the load, and how often each case is run."""

    engine: Annotated[tuple[Engine, ...], Field(min_length=1), OneOrMore] = ("bdev",)
    cores: Annotated[tuple[Count, ...], Field(min_length=1), OneOrMore] = (1,)
    drives: Annotated[tuple[Count, ...], OneOrMore] = ()
    drives_per_core: Count | None = None
    repeats: Count = 1

    @model_validator(mode="after")
    def _gives_each_core_a_drive(self) -> Self:
        if self.drives and self.drives_per_core:
            raise Conflict("drives_per_core", "give `drives` or `drives_per_core`, not both")
        if self.drives and min(self.drives) < max(self.cores):
            raise Conflict(
                "drives",
                f"each of {max(self.cores)} cores needs a drive of its own; raise this, "
                "or give `drives_per_core` instead",
            )
        return self

    def layouts(self) -> list[tuple[int, int]]:
        """Each number of cores with its number of drives."""
        return [
            (cores, drives)
            for cores in self.cores
            for drives in self.drives or [cores * (self.drives_per_core or 1)]
        ]

    def most_drives(self) -> int:
        return max(drives for _, drives in self.layouts())


class LoadSpec(BaseLoadSpec):
    """The queue depth is that of each drive."""

    @model_validator(mode="after")
    def _is_of_whole_sectors(self) -> Self:
        if self.block_size % 512:
            raise Conflict("block_size", 'this is not a multiple of 512 bytes; write it like "4k"')
        return self


@dataclass(frozen=True)
class Point:
    """One run of one case. The fields are those of `results.BdevCase`."""

    engine: Engine
    pattern: Pattern
    queue_depth: int
    cores: int
    drives: int
    repeat: int

    def __str__(self) -> str:
        drives = f"{self.drives} drive{'s' if self.drives > 1 else ''}"
        cores = f"{self.cores} core{'s' if self.cores > 1 else ''}"
        return f"{self.engine}, {self.pattern} at depth {self.queue_depth}, {drives} on {cores}"


class BdevPlan(Spec):
    """A whole test."""

    kind: Literal["bdev"] = "bdev"
    name: Name = "plan"
    description: str = ""
    storage: StorageSpec = StorageSpec()
    matrix: MatrixSpec = MatrixSpec()
    load: LoadSpec = LoadSpec()

    @model_validator(mode="after")
    def _load_suits_drives(self) -> Self:
        if self.storage.scratch and self.load.block_size > self.storage.scratch:
            raise Conflict("load.block_size", "this is more than a file; raise storage.scratch")
        return self

    @property
    def writes(self) -> bool:
        return bool(self.load.precondition) or any(map(writes, self.load.pattern))

    def points(self) -> list[Point]:
        """Every run, in order: reads before any write, and engines in turn, so drift hits all."""
        runs = itertools.product(
            sorted(self.load.pattern, key=writes),
            range(1, self.matrix.repeats + 1),
            self.matrix.layouts(),
            self.load.queue_depth,
            self.matrix.engine,
        )
        return list(
            dict.fromkeys(
                Point(engine, pattern, depth, cores, drives, repeat)
                for pattern, repeat, (cores, drives), depth, engine in runs
            )
        )
