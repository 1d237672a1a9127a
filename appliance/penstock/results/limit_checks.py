"""Judges limits: a disk's rates, minimum and latency promise, and a group's rates and weights.

A rate must be reached and not exceeded. Where another limit may rightly hold a disk below its own,
only the second half is judged. Whatever a case cannot test gets a check that says so.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from penstock.results.models import Check, GuestCase, LimitedRate, Sample
from penstock.specs import DEFAULT_WEIGHT, GroupSpec, LimitSpec, RatesSpec, VhostPlan
from penstock.util import units

_REQUEST_BYTES = 64 * units.KIB
_NO_RATE_APPLIES = "none of its rates applies to this load"
_PROMISE_CAUSES = {
    "unkeepable": ", which says that the drive cannot keep it",
    "limited": ", because they waited for a limit",
}


def of_disks(plan: VhostPlan, case: GuestCase, together: Sequence[GuestCase]) -> Iterator[Check]:
    """Judge the limit of one case. `together` are all the cases that ran at that time."""
    if not (limit := case.limit) or limit.tolerance is None:
        return
    if limit.rates():
        yield from _check_rates(plan, case, limit, _held_by(plan, case, together))
    if limit.min_iops:
        yield _check_minimum(case.samples, limit.min_iops, limit.tolerance)
    if limit.p99:
        yield _check_promise(case.samples, limit.p99)


def of_groups(plan: VhostPlan, together: Sequence[GuestCase]) -> Iterator[Check]:
    """Judge each group by the sum of its members."""
    for group in plan.group:
        members, name = _members(group, together), f"group {group.name}"
        if any(case.limit and case.limit.weight for case in members):
            yield _check_weights(group, together)
        if not (rates := _group_rates(group, together)):
            why = _NO_RATE_APPLIES if group.rates() else "guests cannot observe its depth"
            yield Check.not_judged(name, why)
            continue
        held_by = None
        if _has_promise(together):
            held_by = "a latency promise"
        elif group.queue_depth:
            held_by = "its depth"
        elif all(_is_at_own_limit(case, sample) for case in members for sample in case.samples):
            held_by = "each disk's own limit"
        check = _check_deviations(plan, group, rates, held_by)
        yield check.model_copy(update={"name": f"{name}: {check.name}"})


def _members(group: GroupSpec, together: Sequence[GuestCase]) -> list[GuestCase]:
    return [case for case in together if case.limit and case.limit.group == group.name]


def _has_promise(cases: Sequence[GuestCase]) -> bool:
    return any(case.limit and case.limit.p99 for case in cases)


def _group_rates(group: GroupSpec, together: Sequence[GuestCase]) -> list[tuple[str, LimitedRate]]:
    """The binding rate on each host, since each target has its own copy of a group."""
    samples = [sample for case in _members(group, together) for sample in case.samples]
    return [
        (f"its disks on {host}" if host else "its disks", rate)
        for host in dict.fromkeys(sample.host for sample in samples)
        if (rate := LimitedRate.binding(group, [it for it in samples if it.host == host]))
    ]


def _is_reached(limit: RatesSpec, rate: LimitedRate | None) -> bool:
    return rate is not None and rate.deviation_percent >= -(limit.tolerance or 0)


def _is_at_own_limit(case: GuestCase, sample: Sample) -> bool:
    return case.limit is not None and _is_reached(case.limit, case.binding_rate(sample))


def _held_by(plan: VhostPlan, case: GuestCase, together: Sequence[GuestCase]) -> str | None:
    """What else may rightly keep a case's disks below their own rates."""
    if _has_promise([other for other in together if other is not case]):
        return "another tenant's latency promise"
    for group in plan.group:
        if case.limit and case.limit.group == group.name:
            is_full = any(_is_reached(group, rate) for _, rate in _group_rates(group, together))
            if is_full or group.queue_depth or not group.rates():
                return f"group {group.name}"
    return None


def _check_deviations(
    plan: VhostPlan, limit: RatesSpec, rates: list[tuple[str, LimitedRate]], held_by: str | None
) -> Check:
    tolerance = limit.tolerance or 0
    # What is left of a burst after the ramp comes on top of the rate.
    burst = 100 * (limit.burst or 0) / 1e6 / plan.together_s
    most, aim = tolerance + burst, "the limit and its burst" if burst else "the limit"
    least = -math.inf if held_by else -tolerance

    def excess(rate: LimitedRate) -> float:
        return max(rate.deviation_percent - most, least - rate.deviation_percent)

    rates = sorted(rates, key=lambda each: -excess(each[1]))
    lines = [
        f"{who}: {rate.measured:,.1f} {rate.unit} is {rate.deviation_percent:+z.1f}% from its "
        f"limit of {rate.allowed:,}"
        for who, rate in rates
    ]
    misses = lines[: sum(excess(rate) > 0 for _, rate in rates)]
    if held_by:
        passed = f"at most {lines[0]}; {held_by} may keep it lower"
        return Check.of(f"at most {tolerance:g}% over {aim}", misses, passed)
    return Check.of(f"within {tolerance:g}% of {aim}", misses, f"at worst {lines[0]}")


def _check_rates(
    plan: VhostPlan, case: GuestCase, limit: LimitSpec, held_by: str | None
) -> Iterator[Check]:
    def rates_of(samples: Sequence[Sample]) -> list[tuple[str, LimitedRate]]:
        return [(each.vm, rate) for each in samples if (rate := case.binding_rate(each))]

    if not (limited := rates_of(case.samples)):
        yield Check.not_judged(f"the limit of {limit}", _NO_RATE_APPLIES)
        return
    yield _check_deviations(plan, limit, limited, held_by)
    if control := sorted(rates_of(case.control or []), key=lambda it: it[1].deviation_percent):
        too_slow = [
            f"{vm}: only {rate.measured:,.0f} {rate.unit} without the limit, so the limit is not "
            "what held it; lower the limit"
            for vm, rate in control
            if rate.deviation_percent <= (limit.tolerance or 0)
        ]
        vm, slowest = control[0]
        margin = f"at worst {vm}: {slowest.measured:,.0f} {slowest.unit}"
        yield Check.of("faster without the limit", too_slow, margin)


def _counted_iops(sample: Sample) -> float:
    """Towards a minimum, the target counts a request once for each 64 KiB."""
    flows = [flow for flow in (sample.read, sample.write) if flow]
    trims = sample.trim.iops if sample.trim else 0
    return trims + sum(max(flow.iops, flow.bytes_per_s / _REQUEST_BYTES) for flow in flows)


def _check_minimum(samples: Sequence[Sample], min_iops: int, tolerance: float) -> Check:
    ranked = sorted(samples, key=_counted_iops)
    lines = [f"{sample.vm}: {_counted_iops(sample):,.1f} IOPS" for sample in ranked]
    misses = sum(_counted_iops(sample) < min_iops * (1 - tolerance / 100) for sample in ranked)
    name = f"at most {tolerance:g}% under the minimum of {min_iops:,} IOPS"
    return Check.of(name, lines[:misses], f"at worst {lines[0]}")


def _check_weights(group: GroupSpec, together: Sequence[GuestCase]) -> Check:
    """Compare each rival's part of what the rivals used with its part of their weights."""
    name, tolerance = f"group {group.name}: shares by weight", group.tolerance or 0
    if len(group.rates()) != 1 or group.queue_depth or _has_promise(together):
        return Check.not_judged(name, "that needs a group with one rate, and no depth or promise")
    members, gaps = _members(group, together), []
    for host in dict.fromkeys(sample.host for case in members for sample in case.samples):
        rivals = [rival for case in members if (rival := _Rival.of(group, case, host))]
        used, weight = sum(it.used for it in rivals), sum(it.weight for it in rivals)
        for rival in rivals if rivals[1:] else ():
            got, due = 100 * rival.used / used, 100 * rival.weight / weight
            who = f"{rival.tenant} on {host}" if host else rival.tenant
            gaps.append((due - got, f"{who}: {got:.1f}%, where its weight gives it {due:.1f}%"))
    if not gaps:
        why = "that needs two tenants that fill the group alone, and get more than their minimums"
        return Check.not_judged(name, why)
    gaps.sort(reverse=True)
    misses = [line for gap, line in gaps if gap > tolerance]
    return Check.of(f"{name}, to {tolerance:g}% of the whole", misses, f"at worst {gaps[0][1]}")


class _Rival(NamedTuple):
    """A tenant whose part of a group on one host depends on its weight alone."""

    tenant: str | None
    weight: int
    used: float

    @classmethod
    def of(cls, group: GroupSpec, case: GuestCase, host: str | None) -> Self | None:
        """Only a tenant that filled the group by itself is known to ask for its whole share."""
        samples, alone = (
            [it for it in run if it.host == host] for run in (case.samples, case.alone or [])
        )
        rate = LimitedRate.binding(group, samples)
        if not (case.limit and rate and _is_reached(group, LimitedRate.binding(group, alone))):
            return None
        minimum = (case.limit.min_iops or 0) * (1 + (case.limit.tolerance or 0) / 100)
        if min(map(_counted_iops, samples)) <= minimum:
            return None
        return cls(case.tenant, (case.limit.weight or DEFAULT_WEIGHT) * len(samples), rate.measured)


def _check_promise(samples: Sequence[Sample], p99_us: int) -> Check:
    """The promise is about the time in the target, so the target's own counts decide."""
    name = f"the promised p99 of {units.format_latency(p99_us)}"
    counts = [(it.vm, it.promise) for it in samples if it.promise and it.promise.requests]
    if len(counts) < len(samples):
        return Check.not_judged(name, "the target counted no request of a disk after the ramp")
    counts.sort(key=lambda each: -each[1].late_requests / each[1].requests)
    lines = [
        f"{vm}: {count.late_requests:,} of {count.requests:,} requests took longer in the target"
        + _PROMISE_CAUSES.get(count.state, "")
        for vm, count in counts
    ]
    misses = sum(100 * count.late_requests > count.requests for _, count in counts)
    return Check.of(name, lines[:misses], f"at worst {lines[0]}")
