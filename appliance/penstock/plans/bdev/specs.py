"""The tables of a plan without guests, and the steps that follow from them."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, model_validator

from penstock.specs import (
    BaseLoadSpec,
    Conflict,
    Count,
    ListOf,
    NonEmptyListOf,
    OneOrMoreOf,
    Pattern,
    Plan,
    Size,
    Spec,
    WholeMebibytes,
    check_drive,
    writes,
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


def _whole_sectors(size_bytes: int) -> int:
    if size_bytes % 512:
        raise ValueError('this is not a multiple of 512 bytes; write it like "4k"')
    return size_bytes


WholeSectors = Annotated[Size, AfterValidator(_whole_sectors)]


def describe_load(pattern: Pattern, block_size: int, queue_depth: int) -> str:
    """Such as "read of 128 KiB at depth 8". The usual size of 4 KiB goes without saying."""
    size = "" if block_size == 4 * units.KIB else f" of {units.format_size(block_size)}"
    return f"{pattern}{size} at depth {queue_depth}"


def is_in_memory(drive: str) -> bool:
    """Whether an entry of `storage.nvme` is a simulated controller, whose data does not last."""
    return drive.startswith("memory")


class StorageSpec(Spec):
    """The drives. A case that needs fewer takes the first ones."""

    nvme: ListOf[Annotated[str, AfterValidator(check_drive)]] = ()
    paths: ListOf[Path] = ()
    scratch: WholeMebibytes | None = None
    """The size of each scratch file, for a plan that lists no `paths`."""
    tune: bool = True

    @model_validator(mode="after")
    def _names_each_drive_once(self) -> Self:
        self._refuse_both("paths", "scratch")
        for key in ("nvme", "paths"):
            named = [str(each) for each in getattr(self, key)]
            for name in named:
                if named.count(name) > 1 and not (key == "nvme" and is_in_memory(name)):
                    raise Conflict(key, f"{name} is listed twice; remove one")
        return self

    def uses_nvme(self, engine: Engine) -> bool:
        """Our own engines use the VFIO drives if there are any. The kernel's engines cannot."""
        return engine == "nvme" or (engine in OWN_ENGINES and bool(self.nvme))


class MatrixSpec(Spec):
    """What varies besides the load, and how often each case is run."""

    engine: NonEmptyListOf[Engine] = ("bdev",)
    cores: NonEmptyListOf[Count] = (1,)
    drives: ListOf[Count] = ()
    drives_per_core: Count | None = None
    repeats: Count = 1

    @model_validator(mode="after")
    def _gives_each_core_a_drive(self) -> Self:
        self._refuse_both("drives", "drives_per_core")
        if self.drives and min(self.drives) < max(self.cores):
            raise Conflict(
                "drives",
                f"each of {max(self.cores)} cores needs a drive of its own; raise this, "
                "or give `drives_per_core` instead",
            )
        return self

    def layouts(self) -> list[tuple[int, int]]:
        """Pair each number of cores with its number of drives."""
        return [
            (cores, drives)
            for cores in self.cores
            for drives in self.drives or [cores * (self.drives_per_core or 1)]
        ]

    def most_drives(self) -> int:
        return max(drives for _, drives in self.layouts())


class LoadSpec(BaseLoadSpec):
    """The queue depth is that of each drive."""

    block_size: OneOrMoreOf[WholeSectors] = (4096,)


@dataclass(frozen=True)
class Step:
    """One run of one case. `BdevCase` has the same fields."""

    engine: Engine
    pattern: Pattern
    block_size: int
    queue_depth: int
    cores: int
    drives: int
    repeat: int

    def __str__(self) -> str:
        drives, cores = units.plural(self.drives, "drive"), units.plural(self.cores, "core")
        load = describe_load(self.pattern, self.block_size, self.queue_depth)
        return f"{self.engine}, {load}, {drives} on {cores}"


class BdevPlan(Plan):
    kind: Literal["bdev"] = "bdev"
    storage: StorageSpec = StorageSpec()
    matrix: MatrixSpec = MatrixSpec()
    load: LoadSpec = LoadSpec()

    @model_validator(mode="after")
    def _load_suits_drives(self) -> Self:
        if self.storage.scratch and max(self.load.block_size) > self.storage.scratch:
            raise Conflict("load.block_size", "this is more than a file; raise storage.scratch")
        return self

    @property
    def writes(self) -> bool:
        """Whether the plan overwrites what its drives hold."""
        return self.load.precondition in (True, "steady") or any(map(writes, self.load.pattern))

    @property
    def fills(self) -> int:
        """How often the drives are filled first."""
        if self.load.precondition != "auto":
            return 2 if self.load.precondition else 0
        return int(any(pattern not in ("write", "randwrite") for pattern in self.load.pattern))

    @property
    def settle_s(self) -> int:
        """The longest time for which the drives are written until steady. 0 if they are not."""
        storage, load = self.storage, self.load
        keeps_data = storage.paths or storage.scratch or not all(map(is_in_memory, storage.nvme))
        settles = load.precondition == "steady" and keeps_data and any(map(writes, load.pattern))
        return load.settle if settles else 0

    def steps(self) -> list[Step]:
        """Reads come before any write. The engines take turns, so that drift affects them alike."""
        runs = itertools.product(
            sorted(self.load.pattern, key=writes),
            self.load.block_size,
            range(1, self.matrix.repeats + 1),
            self.matrix.layouts(),
            self.load.queue_depth,
            self.matrix.engine,
        )
        steps = (
            Step(engine, rw, size, depth, *layout, repeat)
            for rw, size, repeat, layout, depth, engine in runs
        )
        return list(dict.fromkeys(steps))
