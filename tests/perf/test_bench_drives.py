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


def test_copied_guests_are_judged_against_the_lower_of_pinned_guests_and_memcpy(folder):
    [case] = catalog.select(["drive-copied-read"])
    assert case.devices * case.load.queue_depth == 256
    report = case.run([replace(case, devices=1, rounds=1)], Context(MACHINE, folder, 1, 1))
    pinned, memcpy = report.records["table"]
    assert (pinned.against, memcpy.against) == ("penstockd, pinned", "memcpy")
    lower = min(pinned.theirs.median, memcpy.theirs.median)
    assert pinned.goal_met == (pinned.ours.median >= 0.9 * lower)


def test_neighbours_flushes_are_timed_until_the_zeroing_ends(folder):
    [case] = catalog.select(["drive-zeroing-cached"])
    report = case.run([replace(case, zeroed_bytes=64 * MIB)], Context(MACHINE, folder, 1, 1))
    [times] = report.records["zeroing"]
    assert 0.08 <= times.median_ms.median <= times.p99_ms.median <= times.slowest_ms.median
    assert times.goal_met == (times.p99_ms.median < 1)
