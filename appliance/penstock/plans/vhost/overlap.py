"""Restricts the rates of tenants to the time in which all of them ran.

Otherwise the time before a noisy neighbour starts would hide what it does to the others.
"""

from collections.abc import Sequence

from penstock.results.models import Flow, Sample


def keep_rates_of_overlap(samples: Sequence[Sample], last_start_s: int) -> None:
    """Change each flow's IOPS and bandwidth to their means since the last tenant started.

    Guests do not start in the same instant, so the first and the last step are left out. A guest
    that completed nothing in between has dropped out, as if it had never completed anything.
    """
    logs = [[it.iops_over_time for it in each.flows if it.iops_over_time] for each in samples]
    if not (axis := min((max(own, key=len) for own in logs if own), key=len, default=None)):
        return
    first_s = last_start_s + axis[0][0]
    steps = [index for index, (at_s, _) in enumerate(axis[:-1]) if at_s > first_s]
    for sample in samples if steps else ():
        for flow in sample.flows:
            _keep_rates(flow, steps)
        if sample.flows and not sample.iops:
            sample.dropped = "it completed no I/O while all tenants ran"
            sample.read = sample.write = sample.trim = None


def _keep_rates(flow: Flow, steps: Sequence[int]) -> None:
    if not (flow.iops_over_time and flow.iops):
        return
    iops = sum(rate for _, rate in flow.iops_over_time[steps[0] : steps[-1] + 1]) / len(steps)
    flow.iops, flow.bytes_per_s = iops, flow.bytes_per_s * iops / flow.iops
