"""The [[tenant]] tables: sets of guests that run together, each with its own limit and load."""

from pathlib import Path
from typing import Self

from pydantic import model_validator

from penstock.specs.limits import CriteriaSpec, LimitSpec
from penstock.specs.load import WORKLOAD_KEYS, LoadSpec, ReadPercent
from penstock.specs.values import (
    Conflict,
    Count,
    Name,
    NonEmptyListOf,
    Pattern,
    Seconds,
    Size,
    Spec,
)


class TenantLoadSpec(Spec):
    """The keys in which a tenant's load differs from the plan's. All tenants share its times."""

    pattern: NonEmptyListOf[Pattern] | None = None
    queue_depth: NonEmptyListOf[Count] | None = None
    block_size: NonEmptyListOf[Size] | None = None
    read_percent: ReadPercent | None = None
    direct: bool | None = None
    job_file: Path | None = None

    @model_validator(mode="after")
    def _has_job_file_or_pattern(self) -> Self:
        for key in WORKLOAD_KEYS:
            if self.job_file and getattr(self, key) is not None:
                raise Conflict(key, "the job file settles this; remove it here")
        return self

    def over(self, shared: LoadSpec) -> LoadSpec:
        """The plan's load with these keys."""
        unset = {key: LoadSpec.model_fields[key].default for key in WORKLOAD_KEYS if self.job_file}
        return shared.model_copy(update=unset | self.given())


class TenantSpec(Spec):
    """Guests that have the same limit, load and criteria."""

    name: Name
    vms: Count = 1
    start: Seconds = 0
    """How long after the end of the ramp its load begins."""
    limit: LimitSpec | None = None
    load: TenantLoadSpec = TenantLoadSpec()
    criteria: CriteriaSpec = CriteriaSpec()
