"""A whole plan, and the tables that say what varies in it."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, model_validator

from penstock.specs.fleet import FleetSpec, TargetSpec
from penstock.specs.limits import CriteriaSpec, GroupSpec, LimitSpec, LimitSweepSpec
from penstock.specs.load import LoadSpec
from penstock.specs.tenants import TenantSpec
from penstock.specs.values import Conflict, Count, ListOf, Name, Spec, Stack
from penstock.util import host_names, units

MAX_LOADS = 10_000
"""The most combinations of loads and limits that a plan can run on each fleet."""
_MIN_TOGETHER_S = 5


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
    """Whether the disks fill the named drives, whatever `disk_size` is."""
    repeats: Count = 1
    limit: LimitSweepSpec = LimitSweepSpec()
    tenant: Name | None = None
    """The tenant whose limit is swept."""
    alone: bool = True
    """Whether each tenant also runs its load without the others."""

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
    tenant: ListOf[TenantSpec] = ()
    group: ListOf[GroupSpec] = ()

    def tenants(self) -> tuple[TenantSpec, ...]:
        """The tenants. In a plan without any, all guests are one tenant that has no name."""
        return self.tenant or (TenantSpec.model_construct(name="", limit=self.limit),)

    @property
    def together_s(self) -> int:
        """For how long all tenants are measured together."""
        return self.load.runtime - max(tenant.start for tenant in self.tenants())

    def vm_counts(self, cores: int) -> tuple[int, ...]:
        """The sizes of the fleets with this many target cores. A search has its most VMs."""
        if self.tenant:
            return (sum(tenant.vms for tenant in self.tenant),)
        if self.capacity:
            return (self.capacity.max_vms,)
        if per_core := self.matrix.vms_per_core:
            vms = per_core * cores * max(1, len(self.hosts))
            return (min(vms, self.matrix.max_vms or vms),)
        return self.matrix.vms or (self.fleet.vms,)

    def limits_of(self, tenant: TenantSpec) -> list[LimitSpec | None]:
        """The limits that a tenant runs under, one after the other."""
        is_swept = tenant.name == (self.matrix.tenant or "")
        return self.matrix.limit.over(tenant.limit) if is_swept else [tenant.limit]

    def limits(self) -> list[LimitSpec]:
        """Every limit that the plan sets on a disk."""
        return [limit for tenant in self.tenants() for limit in self.limits_of(tenant) if limit]

    def criteria_of(self, tenant: str | None) -> CriteriaSpec:
        """The plan's criteria, with the keys that the tenant of this name adds or changes."""
        own = next((each.criteria.given() for each in self.tenant if each.name == tenant), {})
        return self.criteria.model_copy(update=own)

    def baseline_stacks(self) -> list[Stack]:
        """The plan's stacks that `penstockd` does not serve."""
        stacks = (*self.matrix.stack, *self.fleet.mix, self.fleet.stack_of(0))
        return [stack for stack in stacks if not stack.startswith(("blk/", "scsi/"))]

    @model_validator(mode="after")
    def _has_no_conflicting_keys(self) -> Self:
        matrix, fleet = self.matrix, self.fleet
        counted = "vms" if matrix.vms else "vms_per_core" if matrix.vms_per_core else None
        has_cores = self.target.cores not in (1, len(self.target.cpuset))
        tenants_vms = fleet.vms if fleet.domains else sum(tenant.vms for tenant in self.tenant)
        for clash, key, other in (
            (matrix.stack and fleet.stack, "matrix.stack", "fleet.stack"),
            (matrix.stack and fleet.mix, "matrix.stack", "fleet.mix"),
            (matrix.cores and has_cores, "matrix.cores", "target.cores"),
            (matrix.cores and self.target.bdev, "matrix.cores", "a running target"),
            (counted and fleet.vms != 1, f"matrix.{counted}", "fleet.vms"),
            (counted and self.capacity, f"matrix.{counted}", "[capacity]"),
            (self.capacity and fleet.vms != 1, "fleet.vms", "[capacity]"),
            (self.tenant and counted, f"matrix.{counted}", "each tenant's `vms`"),
            (self.tenant and self.capacity, "capacity", "each tenant's `vms`"),
            (self.tenant and fleet.vms not in (1, tenants_vms), "fleet.vms", "each tenant's `vms`"),
        ):
            if clash:
                raise Conflict(key, f"{other} settles this too; remove one of the two")
        return self

    @model_validator(mode="after")
    def _leaves_running_domains_alone(self) -> Self:
        if not (domains := self.fleet.domains):
            return self
        varied = ("stack", "cores", "vms", "vms_per_core", "divide")
        for clash, key in (
            (self.hosts, "hosts"),
            (self.target != TargetSpec(), "target"),
            (self.capacity, "capacity"),
            *((getattr(self.matrix, name), f"matrix.{name}") for name in varied),
        ):
            if clash:
                raise Conflict(key, "`fleet.domains` are tested as they run; remove one of the two")
        if self.tenant and (vms := sum(each.vms for each in self.tenant)) != len(domains):
            raise Conflict("fleet.domains", f"the tenants have {vms} VMs in all; name as many")
        return self

    @model_validator(mode="after")
    def _tenants_run_together(self) -> Self:
        for table in ("tenant", "group"):
            seen = set()
            for index, each in enumerate(getattr(self, table)):
                if each.name in seen:
                    raise Conflict(f"{table}.{index}.name", "this name is taken; choose another")
                seen.add(each.name)
        if not self.tenant:
            return self
        for key, given in (("limit", self.limit), ("load.job_file", self.load.job_file)):
            if given:
                raise Conflict(key, "each tenant has its own; move this into each [[tenant]]")
        # A long load is logged in long steps, and several of them must fit.
        together_s = max(_MIN_TOGETHER_S, self.load.runtime // 30)
        for index, tenant in enumerate(self.tenant):
            if tenant.start and tenant.start + together_s > self.load.runtime:
                raise Conflict(
                    f"tenant.{index}.start",
                    f"the tenants need {together_s} s together before the load ends at "
                    f"{self.load.runtime} s; start earlier, or raise load.runtime",
                )
        if all(tenant.start for tenant in self.tenant):
            raise Conflict("tenant.0.start", "every tenant starts late; remove this from one")
        return self

    @model_validator(mode="after")
    def _sweeps_one_limit(self) -> Self:
        swept, name = self.matrix.limit.swept(), self.matrix.tenant
        if name and not swept:
            raise Conflict("matrix.tenant", "this says whose limit [matrix.limit] sweeps; add that")
        if not swept:
            return self
        if (tenant := next((it for it in self.tenants() if it.name == (name or "")), None)) is None:
            names = ", ".join(each.name for each in self.tenant)
            fix = f"name one of {names}" if names else "the plan has none, so remove this"
            raise Conflict("matrix.tenant", f"this is the tenant whose limit is swept; {fix}")
        if self.capacity:
            raise Conflict("matrix.limit", "a search is for one limit; use --set for each other")
        if math.prod(map(len, swept.values())) > MAX_LOADS:
            raise Conflict("matrix.limit", f"this is over {MAX_LOADS:,} limits; list fewer values")
        for key in swept:
            if key != "where" and getattr(tenant.limit, key, None):
                raise Conflict(f"matrix.limit.{key}", "the limit has this too; remove one of them")
        return self

    @model_validator(mode="after")
    def _limits_can_be_set(self) -> Self:
        groups, others = {group.name for group in self.group}, self.baseline_stacks()
        for index, tenant in enumerate(self.tenants()):
            with self._within(index, "limit"):
                for limit in filter(None, self.limits_of(tenant)):
                    limit.check_complete()
                    if others and limit.where == "target":
                        cause = f"{others[0]} takes no limit in the target"
                        raise Conflict("where", f'{cause}; use "guest", or drop it')
                    if limit.group and limit.group not in groups:
                        fix = f'add a [[group]] with name = "{limit.group}"'
                        raise Conflict("group", f"the plan has no such group; {fix}")
        return self

    @model_validator(mode="after")
    def _groups_are_used(self) -> Self:
        joined = {limit.group for limit in self.limits()}
        for index, group in enumerate(self.group):
            if group.name not in joined:
                fix = f'add group = "{group.name}" to a limit, or remove this'
                raise Conflict(f"group.{index}.name", f"no disk is in this group; {fix}")
        return self

    @model_validator(mode="after")
    def _groups_can_give_their_minimums(self) -> Self:
        """Each host has its own groups, and gets every n-th guest."""
        hosts, rates = max(1, len(self.hosts)), {group.name: group.iops for group in self.group}
        promised, first = Counter[tuple[str | None, int]](), 0
        most_vms = max(self.vm_counts(max(self.matrix.cores or [self.target.cores])))
        for index, tenant in enumerate(self.tenants()):
            vms = tenant.vms if self.tenant else most_vms
            limits = [limit for limit in self.limits_of(tenant) if limit and limit.min_iops]
            for host in range(hosts if limits else 0):
                group, guests = limits[0].group, (vms + (first - host - 1) % hosts) // hosts
                promised[group, host] += guests * max(limit.min_iops or 0 for limit in limits)
                if (rate := rates[group or ""]) and (total := promised[group, host]) > rate:
                    with self._within(index, "limit"):
                        raise Conflict(
                            "min_iops",
                            f"this is for each disk, so the minimums add up to {total:,} IOPS, "
                            f"and group {group} has {rate:,}; lower them",
                        )
            first += vms
        return self

    @model_validator(mode="after")
    def _search_has_an_aim(self) -> Self:
        if self.capacity and not self.limit and self.criteria == CriteriaSpec():
            fix = "add [criteria] or [limit]"
            raise Conflict("capacity", f"a search needs something to meet; {fix}")
        return self

    @model_validator(mode="after")
    def _loads_suit_disks(self) -> Self:
        for index, tenant in enumerate(self.tenants()):
            load = tenant.load.over(self.load)
            if not load.direct and any(self.limits_of(tenant)):
                raise Conflict(
                    self._load_key(index, "direct"),
                    "without direct I/O the guest's page cache would hide the limit; "
                    "set `direct = true` or remove [limit]",
                )
            for size_bytes in load.block_size:
                key, size = self._load_key(index, "block_size"), units.format_size(size_bytes)
                if size_bytes % self.target.block_size:
                    blocks = f"the disks' {self.target.block_size}-byte blocks"
                    raise Conflict(key, f"{size} is not a multiple of {blocks}")
                if size_bytes > self.fleet.disk_size:
                    raise Conflict(key, f"{size} is more than a disk; raise fleet.disk_size")
        return self

    def _load_key(self, index: int, key: str) -> str:
        """Where a tenant's load has this key from."""
        is_own = key in self.tenants()[index].load.given()
        return f"tenant.{index}.load.{key}" if is_own else f"load.{key}"

    @contextmanager
    def _within(self, index: int, table: str) -> Iterator[None]:
        """Place a conflict in a tenant's table, or in the plan's own if it has no tenants."""
        try:
            yield
        except Conflict as error:
            owner = f"tenant.{index}." if self.tenant else ""
            raise Conflict(f"{owner}{table}.{error.key}", str(error)) from None
