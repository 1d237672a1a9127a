"""The [limit], [[group]] and [criteria] tables: what holds a guest back, and what it must reach."""

import itertools
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from penstock.specs.values import (
    RATES,
    Bandwidth,
    Conflict,
    Count,
    ListOf,
    Microseconds,
    Name,
    Percent,
    Spec,
)
from penstock.util import units

DEFAULT_TOLERANCE = 5.0
DEFAULT_WEIGHT = 100
PROMISES_US = range(10, 10_000_001)
_TARGET_ONLY = ("group", "min_iops", "weight", "burst", "p99")


def _burst(us: int) -> int:
    if us % 1000 or us > 3600 * 1000_000:
        raise ValueError('a burst is a whole number of ms, up to an hour; write it like "500ms"')
    return us


def _promise(us: int) -> int:
    if us not in PROMISES_US:
        raise ValueError('the target can promise from 10 µs to 10 s; write it like "1ms"')
    return us


_Where = Literal["guest", "target"]
_Burst = Annotated[Microseconds, AfterValidator(_burst)]
_Promise = Annotated[Microseconds, AfterValidator(_promise)]
_Weight = Annotated[Count, Field(le=10_000)]


class RatesSpec(Spec):
    """The keys that the limit of a disk and that of a group have in common."""

    iops: Count | None = None
    read_iops: Count | None = None
    write_iops: Count | None = None
    bandwidth: Bandwidth | None = None
    read_bandwidth: Bandwidth | None = None
    write_bandwidth: Bandwidth | None = None
    burst: _Burst | None = None
    """For how long an idle disk saves up its rates."""
    tolerance: Percent | None = DEFAULT_TOLERANCE
    """It is None only in results of the release dd5b2cc, which did not judge every limit."""

    def rates(self) -> dict[str, int]:
        """The rates that are given, by key. Bandwidths are in bytes a second."""
        return {key: rate for key in RATES if (rate := getattr(self, key))}

    def _in_words(self) -> list[str]:
        rates = [
            f"{rate:,} {key.replace('_', ' ').replace('iops', 'IOPS')}"
            if key.endswith("iops")
            else f"{units.format_size(rate)}/s {key.rpartition('_')[0]}".strip()
            for key, rate in self.rates().items()
        ]
        return [*rates, f"burst {units.format_latency(self.burst)}"] if self.burst else rates

    def _check_burst(self) -> None:
        if self.burst and not self.rates():
            raise Conflict("burst", "a burst saves up a rate; add one such as `iops`, or remove it")


class GroupSpec(RatesSpec):
    """A limit in the target that several disks share."""

    name: Name
    queue_depth: Annotated[Count, Field(le=65_536)] | None = None

    @model_validator(mode="after")
    def _has_a_rate_for_its_burst(self) -> Self:
        self._check_burst()
        return self

    def __str__(self) -> str:
        depth = [f"depth {self.queue_depth:,}"] if self.queue_depth else []
        return ", ".join(self._in_words() + depth) or "the default depth"


class LimitSpec(RatesSpec):
    """The limit on each guest's disk."""

    where: _Where = "guest"
    group: Name | None = None
    min_iops: Count | None = None
    weight: _Weight | None = None
    p99: _Promise | None = None
    """The latency that the target promises, and holds other disks back for."""
    control: bool = True

    @model_validator(mode="before")
    @classmethod
    def _goes_where_it_can(cls, table: Any) -> Any:
        needs_target = isinstance(table, dict) and any(map(table.get, _TARGET_ONLY))
        return {"where": "target"} | table if needs_target else table

    def check_complete(self) -> None:
        """Raise `Conflict` unless this can be set. A matrix may fill in a plan's [limit] first."""
        for key in _TARGET_ONLY:
            if getattr(self, key) and self.where == "guest":
                raise Conflict("where", f'a cgroup has no `{key}`; write where = "target"')
        for key in ("min_iops", "weight"):
            if getattr(self, key) and not self.group:
                raise Conflict(key, "this is a share of a [[group]]; name one with `group`")
        if not (self.rates() or self.group or self.p99):
            others = ", ".join((*RATES[1:], "group", "p99"))
            raise Conflict("iops", f"this key is required, unless there is one of {others}")
        self._check_burst()
        if self.min_iops and self.iops and self.min_iops > self.iops:
            raise Conflict("min_iops", f"this is more than the limit of {self.iops:,}; lower it")

    def __str__(self) -> str:
        shares = (
            self.min_iops and f"at least {self.min_iops:,} IOPS",
            self.weight and f"weight {self.weight:,}",
            self.p99 and f"p99 of {units.format_latency(self.p99)}",
        )
        own = [*self._in_words(), *(each for each in shares if each)]
        if self.group:
            own.append(f"group {self.group}" if own else f"a share of group {self.group}")
        return ", ".join(own)


class LimitSweepSpec(Spec):
    """The [matrix.limit] table: keys of a limit, each with the values to try."""

    where: ListOf[_Where] = ()
    iops: ListOf[Count] = ()
    read_iops: ListOf[Count] = ()
    write_iops: ListOf[Count] = ()
    bandwidth: ListOf[Bandwidth] = ()
    read_bandwidth: ListOf[Bandwidth] = ()
    write_bandwidth: ListOf[Bandwidth] = ()
    burst: ListOf[_Burst] = ()
    min_iops: ListOf[Count] = ()
    weight: ListOf[_Weight] = ()
    p99: ListOf[_Promise] = ()

    def swept(self) -> dict[str, list[Any]]:
        """The distinct values of each key that has any."""
        return {key: list(dict.fromkeys(values)) for key, values in self if values}

    def describe(self, limit: LimitSpec) -> str:
        """A limit in words, with its place if that is swept."""
        place = f"in the {limit.where}" if len(set(self.where)) > 1 else ""
        return ", ".join(filter(None, (str(limit), place)))

    def describe_swept(self, limit: LimitSpec) -> str:
        """Only the swept keys of a limit, in words."""
        values = {key: getattr(limit, key) for key in self.swept()}
        return self.describe(LimitSpec().model_copy(update=values))

    def over(self, limit: LimitSpec | None) -> list[LimitSpec | None]:
        """The limit with each combination of the values."""
        if not (swept := self.swept()):
            return [limit]
        base = limit or LimitSpec(where="target" if swept.keys() & set(_TARGET_ONLY) else "guest")
        return [
            base.model_copy(update=dict(zip(swept, values, strict=True)))
            for values in itertools.product(*swept.values())
        ]


class CriteriaSpec(Spec):
    """What every case must meet for the run to pass, besides its limit."""

    p99: Microseconds | None = None
    fairness: Percent | None = None
    """The slowest VM's IOPS, as a share of the fastest's."""
    min_iops: Count | None = None
