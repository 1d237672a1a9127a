"""Judges a case by its plan's criteria.

Each criterion must hold for every VM, so a check reports the worst ones and never a mean.
"""

from collections.abc import Iterator

from penstock.results import Case, Check, Sample
from penstock.specs import Plan
from penstock.util import histograms

PRESENCE = "every VM finished"
_NAMED = 5


def judge(plan: Plan, case: Case, title: str) -> list[Check]:
    """One check for each criterion, after one that no VM dropped out."""
    dropped = [f"{sample.vm} dropped out" for sample in case.dropped]
    findings = [(PRESENCE, dropped, f"{case.vms} of {case.vms}")]
    if not dropped:
        findings += [*_limit(plan, case), *_service(plan, case.samples)]
    return [
        Check(case=title, name=name, passed=not misses, detail=_listed(misses) or margin)
        for name, misses, margin in findings
    ]


def _listed(misses: list[str]) -> str:
    more = f"; and {len(misses) - _NAMED} more" if len(misses) > _NAMED else ""
    return "; ".join(misses[:_NAMED]) + more


# A finding is a criterion's name, each miss with the worst first, and what to say if there is none.
Finding = tuple[str, list[str], str]


def _limit(plan: Plan, case: Case) -> Iterator[Finding]:
    if not plan.limit or (tolerance := plan.limit.tolerance) is None:
        return
    held = [(sample.vm, got) for sample in case.samples if (got := case.allowance(sample))]
    if not held:
        return  # Such as reads under a limit on writes.
    held.sort(key=lambda each: -abs(each[1].deviation_percent))
    words = [
        f"{vm}: {got.got:,.1f} {got.unit} is {got.deviation_percent:+z.1f}% from its limit of "
        f"{got.allowed:,}"
        for vm, got in held
    ]
    misses = sum(abs(got.deviation_percent) > tolerance for _, got in held)
    yield f"within {tolerance:g}% of the limit", words[:misses], f"at worst {words[0]}"
    if free := [(each.vm, got) for each in case.control or [] if (got := case.allowance(each))]:
        free.sort(key=lambda each: each[1].deviation_percent)
        slow = [
            f"{vm}: only {got.got:,.0f} {got.unit} without the limit, so the limit is not what "
            "held it; lower the limit"
            for vm, got in free
            if got.deviation_percent <= tolerance
        ]
        vm, least = free[0]
        yield "faster without the limit", slow, f"at worst {vm}: {least.got:,.0f} {least.unit}"


def _service(plan: Plan, samples: list[Sample]) -> Iterator[Finding]:
    wanted = plan.criteria
    if wanted.p99:
        tails = sorted(((_p99_us(sample), sample.vm) for sample in samples), reverse=True)
        words = [f"{vm}: {p99:,.0f} µs" for p99, vm in tails]
        misses = sum(p99 > wanted.p99 for p99, _ in tails)
        yield f"p99 at most {wanted.p99:,} µs", words[:misses], f"at worst {words[0]}"
    ranked = sorted(samples, key=lambda sample: sample.iops)
    words = [f"{sample.vm}: {sample.iops:,.1f} IOPS" for sample in ranked]
    if wanted.min_iops:
        misses = sum(sample.iops < wanted.min_iops for sample in ranked)
        yield f"at least {wanted.min_iops:,} IOPS", words[:misses], f"at worst {words[0]}"
    if wanted.fairness is not None:
        share = 100 * ranked[0].iops / ranked[-1].iops
        spread = f"{words[0]} is {share:.1f}% of {words[-1]}"
        unfair = [spread] if share < wanted.fairness else []
        yield f"fairness at least {wanted.fairness:g}%", unfair, spread


def _p99_us(sample: Sample) -> float:
    merged = histograms.percentile_us(sample.histogram, 99)
    return merged or max(flow.p99_us for flow in sample.flows)
