"""The benchmark's cases of CPU time, made short. No speed is judged."""

import os
from dataclasses import replace

import pytest

from penstock.bench import catalog
from penstock.bench.case import Context
from penstock.bench.cases import costs
from penstock.bench.machine import Machine

# They divide by the requests of a short run.
pytestmark = pytest.mark.quiet

CORE = max(os.sched_getaffinity(0))
MACHINE = Machine("any", "any", CORE, CORE)


def test_block_layer_takes_more_instructions_than_the_driver_beneath_it(folder, monkeypatch):
    monkeypatch.setattr(costs, "PAIRS", 1)
    [case] = catalog.select(["block-layer"])
    [result] = case.run([case], Context(MACHINE, folder, 1, 0.2)).records["costs"]
    ours, bare = result.instructions
    assert ours > bare > 0
    assert result.goal_met == (result.our_ns.median <= 1.04 * result.baseline_ns.median)


def test_engine_case_runs_both_engines_and_leaves_no_file(folder):
    [case] = catalog.select(["fio-uring"])
    report = case.run([replace(case, file_bytes=4 << 20)], Context(MACHINE, folder, 1, 0.2))
    [result] = report.records["costs"]
    assert result.ratio.median == pytest.approx(result.our_ns.median / result.baseline_ns.median)
    assert "| fio-uring | fio's io_uring |" in report.paragraphs[0]
    assert list(folder.iterdir()) == []
