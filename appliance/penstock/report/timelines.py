"""One VM against its limit, over time. All is in IOPS of the directions that the limit held."""

import itertools

from penstock.results import Case, Flow, Sample


def iops(case: Case, sample: Sample) -> float:
    """Over the whole case."""
    return sum(flow.iops for flow in _held_flows(case, sample))


def limit_iops(case: Case, sample: Sample) -> float | None:
    """A bandwidth is given as the IOPS that reach it."""
    held = case.allowance(sample)
    return iops(case, sample) * held.allowed / held.got if held else None


def over_time(case: Case, sample: Sample) -> list[tuple[float, float]]:
    """Seconds and IOPS."""
    total: dict[float, float] = {}
    for flow in _held_flows(case, sample):
        # fio's log rounds down to whole IOPS, which shows at a low limit. Its total does not.
        values = [value for _, value in flow.iops_over_time]
        lost = min(max(flow.iops - sum(values) / max(len(values), 1), 0), 1)
        for at_s, value in flow.iops_over_time:
            total[at_s] = total.get(at_s, 0) + (value and value + lost)
    return sorted(total.items())


def strip(case: Case, sample: Sample, tolerance: float) -> list[tuple[str, int]]:
    """Stretches of time, each with its grade and its number of steps.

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


def _held_flows(case: Case, sample: Sample) -> list[Flow]:
    if held := case.allowance(sample):
        return [flow for direction in held.directions if (flow := getattr(sample, direction))]
    return sample.flows
