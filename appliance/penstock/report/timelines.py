"""Follows one VM against its limit over time, in IOPS of the directions that were limited."""

import itertools

from penstock.results.models import Flow, GuestCase, Sample


def iops(case: GuestCase, sample: Sample) -> float:
    """The VM's IOPS over the whole case."""
    return sum(flow.iops for flow in _limited_flows(case, sample))


def limit_iops(case: GuestCase, sample: Sample) -> float | None:
    """The VM's limit. A limit on bandwidth is converted to IOPS."""
    rate = case.binding_rate(sample)
    return iops(case, sample) * rate.allowed / rate.measured if rate else None


def over_time(case: GuestCase, sample: Sample) -> list[tuple[float, float]]:
    """The VM's IOPS at each second of the case."""
    total: dict[float, float] = {}
    for flow in _limited_flows(case, sample):
        # fio's log rounds down to whole IOPS, which shows at a low limit, so add the loss back.
        values = [value for _, value in flow.iops_over_time]
        lost = min(max(flow.iops - sum(values) / max(len(values), 1), 0), 1)
        for at_s, value in flow.iops_over_time:
            total[at_s] = total.get(at_s, 0) + (value and value + lost)
    return sorted(total.items())


def strip(case: GuestCase, sample: Sample, tolerance: float) -> list[tuple[str, int]]:
    """Grade the VM over time. Returns each stretch's grade and its number of steps.

    A VM without a limit is graded against the mean of the case's VMs.
    """
    aim = limit_iops(case, sample) or case.iops / max(case.vms, 1)
    # One request more or less in a second is no deviation.
    tolerance = max(tolerance, 100 / aim) if aim else tolerance
    grades = (_grade(100 * (value / aim - 1), tolerance) for _, value in over_time(case, sample))
    return [(grade, len(list(steps))) for grade, steps in itertools.groupby(grades)] if aim else []


def _grade(off_percent: float, tolerance: float) -> str:
    if abs(off_percent) <= tolerance:
        return "held"
    if off_percent > 0:
        return "over"
    return "under" if off_percent > -25 else "low" if off_percent > -90 else "stalled"


def _limited_flows(case: GuestCase, sample: Sample) -> list[Flow]:
    if rate := case.binding_rate(sample):
        return [flow for direction in rate.directions if (flow := getattr(sample, direction))]
    return sample.flows
