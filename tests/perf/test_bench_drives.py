"""The benchmark's cases on a drive with latency, made short. No speed is judged."""

import os
from dataclasses import replace

import pytest

from penstock.bench import catalog
from penstock.bench.case import Context, Machine
from penstock.util.units import MIB

# A device may starve in a short run on a busy host.
pytestmark = pytest.mark.quiet

CORES = sorted(os.sched_getaffinity(0))
MACHINE = Machine("any", "any", CORES[-1], CORES[0])


def test_neighbours_flushes_are_timed_until_the_zeroing_ends(folder):
    [case] = catalog.select(["drive-zeroing-cached"])
    report = case.run([replace(case, zeroed_bytes=64 * MIB)], Context(MACHINE, folder, 1, 1))
    [times] = report.records["zeroing"]
    assert 0.08 <= times.median_ms.median <= times.p99_ms.median <= times.slowest_ms.median
    assert times.goal_met == (times.p99_ms.median < 1)
