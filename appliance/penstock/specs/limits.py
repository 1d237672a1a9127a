"""The [limit] and [criteria] tables: what holds a guest back, and what it must reach."""

from typing import Literal, Self

from pydantic import (
    model_validator,
)

from penstock.specs.values import RATES, Bandwidth, Conflict, Count, Microseconds, Percent, Spec
from penstock.util import units


class LimitSpec(Spec):
    """The limit on each guest's disk."""

    where: Literal["guest", "target"] = "guest"
    iops: Count | None = None
    read_iops: Count | None = None
    write_iops: Count | None = None
    bandwidth: Bandwidth | None = None
    read_bandwidth: Bandwidth | None = None
    write_bandwidth: Bandwidth | None = None
    tolerance: Percent | None = None
    control: bool = True

    @model_validator(mode="after")
    def _has_a_rate(self) -> Self:
        if not self.rates():
            others = ", ".join(RATES[1:])
            raise Conflict("iops", f"this key is required, unless there is one of {others}")
        return self

    def rates(self) -> dict[str, int]:
        """The rates that are given, by key. Bandwidths are in bytes a second."""
        return {key: rate for key in RATES if (rate := getattr(self, key))}

    def __str__(self) -> str:
        return ", ".join(
            f"{rate:,} {key.replace('_', ' ').replace('iops', 'IOPS')}"
            if key.endswith("iops")
            else f"{units.format_size(rate)}/s {key.rpartition('_')[0]}".strip()
            for key, rate in self.rates().items()
        )


class CriteriaSpec(Spec):
    """What every case must meet for the run to pass, besides the limit's tolerance."""

    p99: Microseconds | None = None
    fairness: Percent | None = None
    """The slowest VM's IOPS, as a share of the fastest's."""
    min_iops: Count | None = None
