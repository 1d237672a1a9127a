"""The [load] table."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    TypeAdapter,
    model_validator,
)

from penstock.specs.values import (
    Conflict,
    Count,
    NonEmptyListOf,
    OneOrMoreOf,
    Pattern,
    Seconds,
    Size,
    Spec,
)
from penstock.util import units

WORKLOAD_KEYS = ("pattern", "queue_depth", "block_size", "read_percent", "direct")
"""The keys that a job file replaces."""

ReadPercent = Annotated[int, Field(le=100), BeforeValidator(units.parse_percent)]


def _preconditioning(value: object) -> object:
    if value in ("auto", "steady"):
        return value
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValueError:
        allowed = 'true, false, "auto" or "steady"'
        raise ValueError(f"{value!r} is not allowed; write {allowed}") from None


_Precondition = Annotated[bool | Literal["auto", "steady"], BeforeValidator(_preconditioning)]


class BaseLoadSpec(Spec):
    """The [load] table of every kind of plan. Each pattern runs at each block size and depth."""

    pattern: NonEmptyListOf[Pattern] = ("randread",)
    queue_depth: NonEmptyListOf[Count] = (1,)
    block_size: OneOrMoreOf[Size] = (4096,)
    read_percent: ReadPercent = 70
    ramp: Seconds = 2
    runtime: Annotated[Seconds, Field(gt=0)] = 20
    precondition: _Precondition = "auto"
    settle: Annotated[Seconds, Field(gt=0)] = 1800
    """The longest that random writes may take to become steady."""

    def fills(self, *, reads: bool) -> int:
        """How often a disk is filled first. `reads` says whether any load reads data from it."""
        if self.precondition == "auto":
            return int(reads)
        return 2 if self.precondition == "steady" else int(self.precondition)


class LoadSpec(BaseLoadSpec):
    """What fio does in each guest."""

    direct: bool = True
    job_file: Path | None = None

    @model_validator(mode="after")
    def _has_job_file_or_pattern(self) -> Self:
        for key in WORKLOAD_KEYS:
            if self.job_file and getattr(self, key) != LoadSpec.model_fields[key].default:
                raise Conflict(key, "the job file settles this; remove it here")
        return self
