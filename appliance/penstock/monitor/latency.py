"""The target's latency histograms. One maps each bucket's upper bound in µs to its requests.

A bound is at most an eighth above the one before it. Buckets without requests are left out.
"""

import math
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate

Histogram = Counter[float]

# The target tells no longer latencies apart.
LONGEST_US = 65_536_000


def from_rpc(buckets: Iterable[tuple[float | None, int]]) -> Histogram:
    """Read the pairs of `bdev_get_iostat`, in which the bucket beyond `LONGEST_US` has no bound."""
    return Counter({bound or math.inf: count for bound, count in buckets})


def percentile_us(histogram: Histogram, percent: float) -> float | None:
    """The bound of the bucket that holds the percentile, or None if there are no requests."""
    bounds, wanted = sorted(histogram), histogram.total() * percent / 100
    for bound, so_far in zip(bounds, accumulate(map(histogram.__getitem__, bounds)), strict=True):
        if so_far >= wanted:
            return min(bound, LONGEST_US)
    return None


def count_within(histogram: Histogram, bound_us: float) -> int:
    """The requests up to a bound, which must be one of the target's."""
    return sum(count for bound, count in histogram.items() if bound <= bound_us)
