"""Judges the cases that ran together, by their limits and their plan's criteria.

Each criterion must hold for every VM, so a check reports the worst VMs and never a mean.
"""

from collections.abc import Iterator, Sequence

from penstock.results import limit_checks
from penstock.results.models import Case, Check, GuestCase, Sample
from penstock.specs import CriteriaSpec, VhostPlan
from penstock.util import histograms

_NO_DROP_OUTS = "every VM finished"
_VERIFIED = "data verified"


def check_together(plan: VhostPlan, cases: Sequence[Case], title: str) -> list[Check]:
    """Judge one case, or one for each tenant. Cases without guests have no checks.

    If any VM dropped out, no limit or criterion is judged, as the others then had more room.
    """
    tenants = [case for case in cases if isinstance(case, GuestCase)]
    is_whole, checks = not any(case.dropped for case in tenants), []
    for case in tenants:
        own = list(_check_completion(case))
        if is_whole:
            own += limit_checks.of_disks(plan, case, tenants)
            is_early = case.start_s < max(each.start_s for each in tenants)
            shared_s = plan.together_s if is_early else None
            own += _check_criteria(case.samples, plan.criteria_of(case.tenant), shared_s)
        owner = f"{case.tenant}: " if case.tenant else ""
        checks += [check.model_copy(update={"name": owner + check.name}) for check in own]
    if is_whole and tenants:
        checks += limit_checks.of_groups(plan, tenants)
    return [check.model_copy(update={"case": title}) for check in checks]


def concerns_whole_run(check: Check) -> bool:
    """Whether a capacity search must report this check, and not just count it for one trial."""
    return not check.judged or (not check.passed and check.name in (_NO_DROP_OUTS, _VERIFIED))


def _check_completion(case: GuestCase) -> Iterator[Check]:
    corrupt = [f"{each.vm}: {each.corruption}" for each in case.dropped if each.corruption]
    if corrupt or (case.verified and not case.dropped):
        yield Check.of(_VERIFIED, corrupt, "fio found no difference")
    dropped = [f"{sample.vm} dropped out" for sample in case.dropped]
    yield Check.of(_NO_DROP_OUTS, dropped, f"{case.vms} of {case.vms}")


def _check_criteria(
    samples: list[Sample], criteria: CriteriaSpec, shared_s: int | None
) -> Iterator[Check]:
    """`shared_s` is for how long all tenants ran, if these guests also ran before that."""
    if criteria.p99:
        tails = sorted(((_p99_us(each, shared_s), each.vm) for each in samples), reverse=True)
        lines = [f"{vm}: {'up to ' * bool(shared_s)}{p99:,.0f} µs" for p99, vm in tails]
        misses = sum(p99 > criteria.p99 for p99, _ in tails)
        yield Check.of(f"p99 at most {criteria.p99:,} µs", lines[:misses], f"at worst {lines[0]}")
    ranked = sorted(samples, key=lambda sample: sample.iops)
    lines = [f"{sample.vm}: {sample.iops:,.1f} IOPS" for sample in ranked]
    if criteria.min_iops:
        misses = sum(sample.iops < criteria.min_iops for sample in ranked)
        yield Check.of(
            f"at least {criteria.min_iops:,} IOPS", lines[:misses], f"at worst {lines[0]}"
        )
    if criteria.fairness is not None:
        share = 100 * ranked[0].iops / ranked[-1].iops
        detail = f"{lines[0]} is {share:.1f}% of {lines[-1]}"
        unfair = [detail] if share < criteria.fairness else []
        yield Check.of(f"fairness at least {criteria.fairness:g}%", unfair, detail)


def _p99_us(sample: Sample, shared_s: int | None) -> float:
    """fio has one histogram for a whole job, in which the quiet time would hide the contention.

    So the slowest requests are all taken to be among those of the shared time.
    """
    ios = sum(flow.ios for flow in sample.flows)
    share = min(1, sample.iops * shared_s / ios) if shared_s else 1
    merged = histograms.percentile_us(sample.histogram, 100 - share)
    return merged or max(flow.p99_us for flow in sample.flows)
