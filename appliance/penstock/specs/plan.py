"""A whole plan, and the tables that say what varies in it."""

from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    model_validator,
)

from penstock.specs.fleet import FleetSpec, TargetSpec
from penstock.specs.limits import CriteriaSpec, LimitSpec
from penstock.specs.load import LoadSpec
from penstock.specs.values import Conflict, Count, ListOf, Name, Spec, Stack
from penstock.util import host_names, units


def _hosts(texts: tuple[str, ...]) -> tuple[str, ...]:
    for text in texts:
        if "," in text.partition("?")[0]:
            raise ValueError(f'{text!r} is several hosts; write a list like ["node1", "node2"]')
    host_names.parse_all(texts)
    return texts


class MatrixSpec(Spec):
    """What varies from one fleet to the next, and how often each load is run."""

    stack: ListOf[Stack] = ()
    cores: ListOf[Count] = ()
    vms: ListOf[Count] = ()
    vms_per_core: Count | None = None
    max_vms: Count | None = None
    divide: bool = False
    """Whether the disks share all of `target.path`, where there is one, whatever `disk_size` is."""
    repeats: Count = 1

    @model_validator(mode="after")
    def _counts_vms_one_way(self) -> Self:
        self._refuse_both("vms", "vms_per_core")
        if self.max_vms and not self.vms_per_core:
            raise Conflict("max_vms", "this caps `vms_per_core`; add that, or remove this")
        return self


class CapacitySpec(Spec):
    """The range in which to search for the most VMs that meet the criteria."""

    min_vms: Count = 1
    max_vms: Count

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.min_vms > self.max_vms:
            raise Conflict("min_vms", f"this is more than max_vms, {self.max_vms}; lower it")
        return self


class Plan(Spec):
    """The keys that every kind of plan has."""

    kind: str
    name: Name = "plan"
    description: str = ""


class VhostPlan(Plan):
    """A plan with guests. It is defined here, and not with its kind, because results store it."""

    kind: Literal["vhost"] = "vhost"
    hosts: Annotated[ListOf[str], AfterValidator(_hosts)] = ()
    """Each host runs a target and a share of the guests. By default this host runs them all."""
    target: TargetSpec = TargetSpec()
    fleet: FleetSpec = FleetSpec()
    limit: LimitSpec | None = None
    load: LoadSpec = LoadSpec()
    matrix: MatrixSpec = MatrixSpec()
    criteria: CriteriaSpec = CriteriaSpec()
    capacity: CapacitySpec | None = None

    def baseline_stacks(self) -> list[Stack]:
        """The plan's stacks that `penstockd` does not serve."""
        stacks = (*self.matrix.stack, *self.fleet.mix, self.fleet.stack_of(0))
        return [stack for stack in stacks if not stack.startswith(("blk/", "scsi/"))]

    @model_validator(mode="after")
    def _has_no_conflicting_keys(self) -> Self:
        matrix, fleet = self.matrix, self.fleet
        counted = "vms" if matrix.vms else "vms_per_core" if matrix.vms_per_core else None
        for clash, key, other in (
            (matrix.stack and fleet.stack, "matrix.stack", "fleet.stack"),
            (matrix.stack and fleet.mix, "matrix.stack", "fleet.mix"),
            (matrix.cores and self.target.cores != 1, "matrix.cores", "target.cores"),
            (matrix.cores and self.target.bdev, "matrix.cores", "a running target"),
            (counted and fleet.vms != 1, f"matrix.{counted}", "fleet.vms"),
            (counted and self.capacity, f"matrix.{counted}", "[capacity]"),
            (self.capacity and fleet.vms != 1, "fleet.vms", "[capacity]"),
        ):
            if clash:
                raise Conflict(key, f"{other} settles this too; remove one of the two")
        return self

    @model_validator(mode="after")
    def _can_be_judged(self) -> Self:
        tolerant = self.limit and self.limit.tolerance is not None
        if self.capacity and not tolerant and self.criteria == CriteriaSpec():
            raise Conflict(
                "capacity", "a search needs something to meet; add [criteria] or limit.tolerance"
            )
        others = self.baseline_stacks()
        if others and self.limit and self.limit.where == "target":
            raise Conflict(
                "limit.where", f'{others[0]} takes no limit in the target; use "guest", or drop it'
            )
        return self

    @model_validator(mode="after")
    def _load_suits_disks(self) -> Self:
        if self.limit and not self.load.direct:
            raise Conflict(
                "load.direct",
                "without direct I/O the guest's page cache would hide the limit; "
                "set `direct = true` or remove [limit]",
            )
        size = units.format_size(self.load.block_size)
        if self.load.block_size % self.target.block_size:
            raise Conflict(
                "load.block_size",
                f"{size} is not a multiple of the disks' {self.target.block_size}-byte blocks",
            )
        if self.load.block_size > self.fleet.disk_size:
            raise Conflict("load.block_size", f"{size} is more than a disk; raise fleet.disk_size")
        return self
