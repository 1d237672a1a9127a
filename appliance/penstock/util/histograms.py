"""Latency histograms: how many requests took each number of nanoseconds.

Percentiles of several VMs or repeats come from the merged counts. An average of percentiles is
not a percentile of anything, and hides the one VM that is slow. Every load generator's counts are
kept in fio's buckets, so that their percentiles can be compared.
"""

import itertools
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from fractions import Fraction

Histogram = dict[int, int]

# fio has 64 buckets for each doubling, so a latency's first seven bits choose its bucket.
_SIGNIFICANT_BITS = 7


def bucket_ns(latency_ns: int) -> int:
    """The middle of fio's bucket for this latency, which is within 0.8% of it."""
    width_ns = 1 << max(0, latency_ns.bit_length() - _SIGNIFICANT_BITS)
    return latency_ns // width_ns * width_ns + width_ns // 2


def merge(histograms: Iterable[Histogram]) -> Histogram:
    """One histogram with the requests of all of these."""
    merged: Counter[int] = Counter()
    for histogram in histograms:
        merged.update(histogram)
    return dict(merged)


def percentiles_us(histogram: Histogram, percents: Sequence[float]) -> list[float | None]:
    """For each percent, the least latency that so many requests stayed within. None if empty."""
    latencies_ns = sorted(ns for ns, count in histogram.items() if count > 0)
    if not latencies_ns:
        return [None] * len(percents)
    within = list(itertools.accumulate(histogram[ns] for ns in latencies_ns))
    # Fractions are exact. In floating point, 99.9% of 1,000 is more than 999.
    ranks = (math.ceil(Fraction(str(percent)) * within[-1] / 100) for percent in percents)
    return [latencies_ns[bisect_left(within, rank)] / 1000 for rank in ranks]


def percentile_us(histogram: Histogram, percent: float) -> float | None:
    return percentiles_us(histogram, [percent])[0]


def can_tell(histogram: Histogram, percent: float) -> bool:
    """Whether there are enough requests for the percentile to differ from the maximum."""
    return sum(histogram.values()) * (100 - Fraction(str(percent))) >= 100
