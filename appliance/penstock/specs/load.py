"""The [load] table."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    TypeAdapter,
    model_validator,
)

from penstock.specs.values import Conflict, Count, NonEmptyListOf, Pattern, Seconds, Size, Spec
from penstock.util import units


def _preconditioning(value: object) -> object:
    if value == "steady":
        return value
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValueError:
        raise ValueError(f'{value!r} is not allowed; write true, false or "steady"') from None


class BaseLoadSpec(Spec):
    """The [load] table that every kind of plan has. Each pattern runs at each queue depth."""

    pattern: NonEmptyListOf[Pattern] = ("randread",)
    queue_depth: NonEmptyListOf[Count] = (1,)
    block_size: Size = 4096
    read_percent: Annotated[int, Field(le=100), BeforeValidator(units.parse_percent)] = 70
    ramp: Seconds = 2
    runtime: Annotated[Seconds, Field(gt=0)] = 20
    precondition: Annotated[bool | Literal["steady"], BeforeValidator(_preconditioning)] = False
    settle: Annotated[Seconds, Field(gt=0)] = 1800
    """The longest that random writes may take to become steady."""


class LoadSpec(BaseLoadSpec):
    """What fio does in each guest."""

    direct: bool = True
    job_file: Path | None = None

    @model_validator(mode="after")
    def _has_job_file_or_pattern(self) -> Self:
        for key in ("pattern", "queue_depth", "block_size", "read_percent", "direct"):
            if self.job_file and getattr(self, key) != LoadSpec.model_fields[key].default:
                raise Conflict(key, "the job file settles this; remove it here")
        return self
