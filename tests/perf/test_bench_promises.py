"""The benchmark's cases for promises and histograms, made small. No speed is judged."""

import os
from dataclasses import replace

import pytest

from penstock.bench import catalog
from penstock.bench.case import Context, Machine
from penstock.bench.generator import Load

pytestmark = pytest.mark.quiet

CORES = sorted(os.sched_getaffinity(0))
MACHINE = Machine("any", "any", CORES[-1], CORES[0])


@pytest.mark.parametrize("name", ["promise-split", "promise-lvol"])
def test_promise_is_judged_on_a_drive_that_cannot_beat_its_halved_speed(folder, name):
    [case] = catalog.select([name])
    assert case.neighbours == 71
    small = replace(case, neighbours=2, drive_iops=4000, p99_us=5000, load=Load(rate=200))
    figures = case.run([small], Context(MACHINE, folder, 1, 0.2)).records["limits"]
    goals = [(it.at_least, it.at_most) for it in figures]
    assert goals == [(None, 100), (85, None), (50, None), (500, None)]
    assert 0 < figures[1].percent.median < 115


def test_cost_of_histograms_has_a_goal_of_two_percent(folder):
    [case] = catalog.select(["histogram-cost"])
    report = case.run([replace(case, devices=1)], Context(MACHINE, folder, 1, 0.2))
    [figure] = report.records["limits"]
    assert figure.at_most == 2 and figure.percent.min <= figure.percent.median < 100
