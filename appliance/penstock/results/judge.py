"""Judges a case by its plan's criteria.

Each criterion must hold for every VM, so a check reports the worst VMs and never a mean.
"""

from collections.abc import Iterator

from penstock.results.models import Case, Check, GuestCase, Sample
from penstock.specs import CriteriaSpec, VhostPlan
from penstock.util import histograms

NO_DROP_OUTS = "every VM finished"
_MAX_LISTED_MISSES = 5


def check_case(plan: VhostPlan, case: Case, title: str) -> list[Check]:
    """Check that no VM dropped out, and then each criterion. Cases without guests have none."""
    if not isinstance(case, GuestCase):
        return []
    dropped = [f"{sample.vm} dropped out" for sample in case.dropped]
    checks = [_check(NO_DROP_OUTS, dropped, f"{case.vms} of {case.vms}")]
    if not dropped:
        if plan.limit and plan.limit.tolerance is not None:
            checks += _check_limit(case, plan.limit.tolerance)
        checks += _check_criteria(case.samples, plan.criteria)
    return [check.model_copy(update={"case": title}) for check in checks]


def _check(name: str, misses: list[str], if_passed: str) -> Check:
    """`misses` describes each VM that failed the check, with the worst first."""
    listed, unlisted = misses[:_MAX_LISTED_MISSES], misses[_MAX_LISTED_MISSES:]
    detail = "; ".join(listed) + (f"; and {len(unlisted)} more" if unlisted else "")
    return Check(name=name, passed=not misses, detail=detail or if_passed)


def _check_limit(case: GuestCase, tolerance: float) -> Iterator[Check]:
    limited = [(each.vm, rate) for each in case.samples if (rate := case.binding_rate(each))]
    if not limited:
        return  # The limit does not apply to this load, as with reads under a limit on writes.
    limited.sort(key=lambda each: -abs(each[1].deviation_percent))
    lines = [
        f"{vm}: {rate.measured:,.1f} {rate.unit} is {rate.deviation_percent:+z.1f}% from its "
        f"limit of {rate.allowed:,}"
        for vm, rate in limited
    ]
    misses = sum(abs(rate.deviation_percent) > tolerance for _, rate in limited)
    yield _check(f"within {tolerance:g}% of the limit", lines[:misses], f"at worst {lines[0]}")

    control = [(each.vm, rate) for each in case.control or [] if (rate := case.binding_rate(each))]
    if control:
        control.sort(key=lambda each: each[1].deviation_percent)
        too_slow = [
            f"{vm}: only {rate.measured:,.0f} {rate.unit} without the limit, so the limit is not "
            "what held it; lower the limit"
            for vm, rate in control
            if rate.deviation_percent <= tolerance
        ]
        vm, slowest = control[0]
        margin = f"at worst {vm}: {slowest.measured:,.0f} {slowest.unit}"
        yield _check("faster without the limit", too_slow, margin)


def _check_criteria(samples: list[Sample], criteria: CriteriaSpec) -> Iterator[Check]:
    if criteria.p99:
        tails = sorted(((_p99_us(sample), sample.vm) for sample in samples), reverse=True)
        lines = [f"{vm}: {p99:,.0f} µs" for p99, vm in tails]
        misses = sum(p99 > criteria.p99 for p99, _ in tails)
        yield _check(f"p99 at most {criteria.p99:,} µs", lines[:misses], f"at worst {lines[0]}")
    ranked = sorted(samples, key=lambda sample: sample.iops)
    lines = [f"{sample.vm}: {sample.iops:,.1f} IOPS" for sample in ranked]
    if criteria.min_iops:
        misses = sum(sample.iops < criteria.min_iops for sample in ranked)
        yield _check(f"at least {criteria.min_iops:,} IOPS", lines[:misses], f"at worst {lines[0]}")
    if criteria.fairness is not None:
        share = 100 * ranked[0].iops / ranked[-1].iops
        detail = f"{lines[0]} is {share:.1f}% of {lines[-1]}"
        unfair = [detail] if share < criteria.fairness else []
        yield _check(f"fairness at least {criteria.fairness:g}%", unfair, detail)


def _p99_us(sample: Sample) -> float:
    merged = histograms.percentile_us(sample.histogram, 99)
    return merged or max(flow.p99_us for flow in sample.flows)
