"""Restricts the rates of tenants to the time in which all of them ran.

Otherwise the time before a noisy neighbour starts would hide what it does to the others.
"""

from collections.abc import Sequence
from statistics import fmean

from penstock.results.models import Sample


def keep_rates_of_overlap(samples: Sequence[Sample], last_start_s: int) -> None:
    """Change each flow's IOPS and bandwidth to their means since the last tenant started.

    Guests do not start in the same instant, so the first and the last step are left out.
    """
    flows = [flow for sample in samples for flow in sample.flows if flow.iops_over_time]
    end_s = min((flow.iops_over_time[-1][0] for flow in flows), default=0)
    for flow in flows:
        step_s = flow.iops_over_time[0][0]
        steps = [iops for at_s, iops in flow.iops_over_time if last_start_s + step_s < at_s < end_s]
        if steps and flow.iops:
            # fio's log rounds down to whole IOPS, which shows at a low rate, so add the loss back.
            logged = [iops for _, iops in flow.iops_over_time if iops]
            lost = min(max(flow.ios / step_s - sum(logged), 0) / max(len(logged), 1), 1)
            iops = fmean(each and each + lost for each in steps)
            flow.iops, flow.bytes_per_s = iops, flow.bytes_per_s * iops / flow.iops
