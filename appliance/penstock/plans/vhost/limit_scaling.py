"""The rules by which `--scale` lowers a plan's limits to what its guests can reach.

All rates fall by one factor, so that tenants, groups and the steps of a sweep keep their
proportions. The criteria follow.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from penstock.plans import keys
from penstock.plans.scaler import Scaler
from penstock.plans.vhost import workloads
from penstock.specs import RATES, GroupSpec, RatesSpec, TenantSpec, VhostPlan

# A cgroup admits whole requests ten times a second and loses the fractions, so 5 IOPS become 3.3.
_CGROUP_STEP_IOPS = 10
_LOW_IOPS = (5, 2, 1)

_Owner = TenantSpec | GroupSpec


def fit(scaler: Scaler[VhostPlan], guest_iops: int, vms: int, why: str) -> int | None:
    """Lower the limits, for `vms` guests on a host that each sustain `guest_iops`.

    Returns the fewest IOPS that the limits then leave a guest, or None if there is no rate.
    """
    before = scaler.plan
    if not before.limits():
        return None
    most = guest_iops - guest_iops % _CGROUP_STEP_IOPS
    most = most or next((low for low in _LOW_IOPS if low <= guest_iops), 1)
    rates = _Rates(before, vms, min)
    factor = min([1, *(most / iops for iops in rates.of_guests(before))])
    for index in range(len(before.tenants())):
        ceiling, reason = _leave_cgroup(scaler, scaler.plan.tenants()[index], most, why)
        tenant = scaler.plan.tenants()[index]
        in_cgroup = any(it and it.where == "guest" for it in scaler.plan.limits_of(tenant))
        for table in _limit_tables(before, tenant):
            step = _CGROUP_STEP_IOPS if in_cgroup else 1
            rates.lower(scaler, table, tenant, _Cut(factor, ceiling, step, reason))
    for group in before.group:
        ceiling = most * rates.members(before, group)
        rates.lower(scaler, f"group.{group.name}", group, _Cut(factor, ceiling, 1, why))
    _follow_with_criteria(scaler, before, rates)
    return math.ceil(min(_Rates(before, vms, max).of_guests(scaler.plan), default=0)) or None


class _Cut(NamedTuple):
    """Rates are multiplied by `factor`, to whole steps of IOPS and at most `most`."""

    factor: float
    most: int
    step: int
    why: str


class _Rates:
    """Compares rates as IOPS. `pick` chooses among a tenant's or a group's sizes of request."""

    def __init__(self, plan: VhostPlan, vms: int, pick: Callable[[set[int]], int]) -> None:
        self._vms, self._pick = vms, pick
        self._sizes = defaultdict[tuple[type, str], set[int]](set)
        for part in (part for load in workloads.expand(plan) for part in load.parts):
            self._sizes[TenantSpec, part.tenant.name].add(part.fio.block_size)
            if part.limit and part.limit.group:
                self._sizes[GroupSpec, part.limit.group].add(part.fio.block_size)

    def members(self, plan: VhostPlan, group: GroupSpec) -> int:
        """The guests in a group on one host."""
        joined = (it.vms for it in plan.tenant if it.limit and it.limit.group == group.name)
        return math.ceil(sum(joined) / max(1, len(plan.hosts))) or self._vms

    def of_tenant(self, plan: VhostPlan, tenant: TenantSpec) -> Iterator[float]:
        """For each of a tenant's limits, the lowest of its rates and its share of its group's."""
        for limit in filter(None, plan.limits_of(tenant)):
            shares = [
                iops / self.members(plan, group)
                for group in plan.group
                if group.name == limit.group
                for iops in self._as_iops(group, group)
            ]
            if lowest := min([*self._as_iops(limit, tenant), *shares], default=limit.min_iops):
                yield lowest

    def of_guests(self, plan: VhostPlan) -> list[float]:
        return [iops for tenant in plan.tenants() for iops in self.of_tenant(plan, tenant)]

    def lower(self, scaler: Scaler[VhostPlan], table: str, owner: _Owner, cut: _Cut) -> None:
        """Lower the rates and the minimum in one table of a tenant or a group."""
        factor, most, step, why = cut

        def lowered(rate: int, key: str) -> int:
            per_io = self._per_io(owner, key)
            if factor == 1 and rate <= most * per_io:
                return rate
            iops = min(int(rate / per_io * factor + 1e-6), most if key in RATES else rate)
            return min(rate, max(step, iops - iops % step) * per_io)

        for key in (*RATES, "min_iops"):
            if isinstance(old := keys.get(scaler.plan, dotted := f"{table}.{key}"), tuple):
                scaler.set(dotted, tuple(dict.fromkeys(lowered(it, key) for it in old)), why)
            elif old:
                scaler.set(dotted, lowered(old, key), why)

    def _per_io(self, owner: _Owner, key: str) -> int:
        return 1 if key.endswith("iops") else self._pick(self._sizes[type(owner), owner.name])

    def _as_iops(self, limit: RatesSpec, owner: _Owner) -> list[float]:
        return [rate / self._per_io(owner, key) for key, rate in limit.rates().items()]


def _table_of(tenant: TenantSpec, name: str) -> str:
    return f"tenant.{tenant.name}.{name}" if tenant.name else name


def _limit_tables(plan: VhostPlan, tenant: TenantSpec) -> list[str]:
    is_swept = tenant.name == (plan.matrix.tenant or "")
    return [_table_of(tenant, "limit"), *["matrix.limit"] * is_swept]


def _leave_cgroup(
    scaler: Scaler[VhostPlan], tenant: TenantSpec, most: int, why: str
) -> tuple[int, str]:
    """Move a limit that is too low for a cgroup. Returns the tenant's highest rate, and why."""
    plan, where = scaler.plan, _table_of(tenant, "limit.where")
    lowers = any(
        keys.get(plan, f"{table}.{key}") and f"{table}.{key}" not in scaler.pinned
        for table in _limit_tables(plan, tenant)
        for key in RATES
    )
    in_cgroup = any(limit and limit.where == "guest" for limit in plan.limits_of(tenant))
    if most >= _CGROUP_STEP_IOPS or not (in_cgroup and lowers):
        return most, why
    least = f"a cgroup holds no rate under {_CGROUP_STEP_IOPS} IOPS"
    is_fixed = where in scaler.pinned or plan.matrix.limit.where or not tenant.limit
    if is_fixed or plan.baseline_stacks():
        return _CGROUP_STEP_IOPS, f"{least}, but {why} is {most}"
    scaler.set(where, "target", least)
    return most, why


def _follow_with_criteria(scaler: Scaler[VhostPlan], before: VhostPlan, rates: _Rates) -> None:
    after, why = scaler.plan, "in step with the limit"
    ratios = {
        _table_of(old, "criteria"): min(rates.of_tenant(after, new)) / lowest
        for old, new in zip(before.tenants(), after.tenants(), strict=True)
        if (lowest := min(rates.of_tenant(before, old), default=0))
    }
    ratios["criteria"] = min(ratios.values(), default=1)
    for table, ratio in ratios.items():
        # At a fixed depth, the wait for the limit grows as the limit falls.
        if p99 := keys.get(before, f"{table}.p99"):
            scaler.set(f"{table}.p99", round(p99 / ratio), why)
        if min_iops := keys.get(before, f"{table}.min_iops"):
            scaler.cap(f"{table}.min_iops", max(1, int(min_iops * ratio + 1e-6)), why)
