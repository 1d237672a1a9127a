"""The benchmark's cases of CPU time, made short. No speed is judged."""

import os
from dataclasses import replace

import pytest

from penstock.bench import catalog
from penstock.bench.case import Context, Machine

# They divide by the requests of a short run.
pytestmark = pytest.mark.quiet

CORE = max(os.sched_getaffinity(0))
MACHINE = Machine("any", "any", CORE, CORE)


def test_block_layer_takes_more_instructions_than_the_driver_beneath_it(folder):
    [case] = catalog.select(["block-layer"])
    report = case.run([replace(case, rounds=1)], Context(MACHINE, folder, 1, 0.2))
    time, instructions = report.records["table"]
    assert instructions.ours.median > instructions.theirs.median > 0
    assert time.goal_met == (time.theirs.median >= 0.962 * time.ours.median)


def test_engine_case_runs_both_engines_and_leaves_no_file(folder):
    [case] = catalog.select(["fio-uring"])
    report = case.run([replace(case, file_bytes=4 << 20)], Context(MACHINE, folder, 1, 0.2))
    [result] = report.records["table"]
    assert result.ratio.median == pytest.approx(result.theirs.median / result.ours.median)
    assert (result.unit, result.against) == ("ns of CPU", "fio's io_uring")
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize(("name", "kinds"), [("changes-pool", 5), ("changes-files", 3)])
def test_changes_are_judged_by_their_growth(folder, name, kinds):
    [case] = catalog.select([name])
    report = case.run([replace(case, disks=10, repeats=2)], Context(MACHINE, folder, 1, 1))
    costs = report.records["changes"]
    assert len(costs) == kinds
    for cost in costs:
        assert (cost.disks, cost.growth) == ((1, 10), cost.mean_ms[1] / cost.mean_ms[0])
        assert cost.goal_met == (cost.growth <= 1.25)
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("name", ["upgrade-lvol", "upgrade-1000-files"])
def test_upgrade_is_judged_by_its_slowest_request(folder, name):
    [case] = catalog.select([name])
    report = case.run([replace(case, devices=2, load_s=1.5)], Context(MACHINE, folder, 1, 1))
    [line] = report.records["table"]
    assert (line.against, line.goal_met) == ("no upgrade", line.ours.max < 100)
    assert list(folder.iterdir()) == []
