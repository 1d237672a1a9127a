"""The table against SPDK: its verdicts, and short runs of its rows without SPDK."""

import json
import subprocess

import pytest

from penstock.bench import catalog, comparison, targets, verdicts
from penstock.bench.case import Context
from penstock.bench.rows import Reading, Run, Side
from penstock.errors import PenstockError
from penstock.util import processes


def reading(row, side, role, iops, *, busy=None, core=None, latency=None):
    return Reading(0, row.name, side, role, iops, 1.0, busy, core, {"latency_us": latency})


def ours(row, iops, **more):
    return reading(row, targets.PENSTOCKD, "ours", iops, **more)


def null_lines(pattern, ratios):
    rows = catalog.select([pattern])
    readings = []
    for row, ratio in zip(rows, ratios, strict=True):
        readings += [ours(row, ratio), reading(row, targets.SPDK, "peer", 1)]
    return verdicts.judge(rows, readings)


@pytest.mark.parametrize(
    ("ratios", "figures", "met"),
    [
        ([3, 12] * 6, [6, 3], [True, True]),
        ([2.5, 10] * 6, [5, 2.5], [True, False]),
        ([3, 16 / 3 - 0.1] * 6, [3.96, 3], [False, True]),
    ],
)
def test_null_rows_are_judged_by_geometric_mean_and_by_the_least(ratios, figures, met):
    lines = null_lines("table-*-*-*-poll", ratios)[-2:]
    assert [line.ratio.median for line in lines] == pytest.approx(figures, abs=0.01)
    assert [line.goal_met for line in lines] == met


def test_mean_of_some_rows_gets_no_verdict():
    mean = null_lines("table-blk-lvol-*-calls", [9, 9, 9])[-2]
    assert (mean.case, mean.goal_met) == ("null, with calls: geometric mean of 3 of 12", None)


def test_peer_s_better_set_up_counts():
    [row] = catalog.select(["table-file"])
    peers = [reading(row, name, "peer", iops) for name, iops in (("aio", 50), ("uring", 100))]
    [line] = verdicts.judge([row], [ours(row, 105), *peers])
    assert (line.against, line.goal_met) == ("uring", False)


@pytest.mark.parametrize(
    ("spdk", "memcpy", "met"), [(80, 200, True), (99, 110, True), (99, 120, False)]
)
def test_malloc_meets_either_goal(spdk, memcpy, met):
    [row] = catalog.select(["table-malloc-read"])
    others = [reading(row, "SPDK", "peer", spdk), reading(row, "memcpy", "memcpy", memcpy)]
    assert verdicts.judge([row], [ours(row, 100), *others])[0].goal_met is met


def test_lower_latency_is_the_better():
    [row] = catalog.select(["table-qd1-calls"])
    theirs = reading(row, "SPDK", "peer", 1, latency={"mean": 4, "p99": 8})
    lines = verdicts.judge([row], [ours(row, 1, latency={"mean": 2, "p99": 10}), theirs])
    assert [(line.ratio.median, line.goal_met) for line in lines] == [(2, True), (0.8, False)]


@pytest.mark.parametrize(
    ("ceiling", "busy", "bound"), [(4e7, 1, False), (1.1e7, 1, True), (4e7, 0.5, True)]
)
def test_row_near_the_ceiling_or_with_an_idle_target_is_marked(ceiling, busy, bound):
    [row] = catalog.select(["table-72-qd1"])
    others = [reading(row, "SPDK", "peer", 2e6, busy=1), reading(row, "bare", "responder", ceiling)]
    [line] = verdicts.judge([row], [ours(row, 1e7, busy=busy), *others])
    assert (line.generator_bound, line.busy_ns) == (bound, (100 * busy, 500))


@pytest.mark.parametrize(
    ("ios", "message"),
    [([200] * 23 + [0], "starved"), ([50] * 24, "1200 IOPS were served of 2400")],
)
def test_device_that_starves_or_falls_behind_its_rate_fails_the_run(ios, message):
    [row] = catalog.select(["table-light"])
    devices = [{"name": "disk", "ios": count} for count in ios]
    run = Run({"devices": devices, "total": {"ios": sum(ios), "iops": sum(ios)}})
    with pytest.raises(PenstockError, match=f"table-light on SPDK: .*{message}"):
        next(
            comparison.measure(
                row, [Side("SPDK", "peer", lambda *_: run)], Context(None, None, 1, 1)
            )
        )


@pytest.mark.quiet
def test_command_measures_rows_and_says_what_it_could_not_judge(folder):
    command = [processes.find_own_program("penstock"), "bench", "--runs", "1"]
    command += ["--only", "table-scsi-lvol-mixed-calls", "--only", "table-bdev-split"]
    done = subprocess.run([*command, "--json", folder / "out"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    saved = json.loads((folder / "out").read_text())
    served, bare, local = saved["table_samples"]
    assert [it["role"] for it in (served, bare, local)] == ["ours", "responder", "ours"]
    assert served["total"]["reads"] / served["total"]["ios"] == pytest.approx(0.7, abs=0.1)
    assert saved["table"][0]["ceiling_iops"] == bare["iops"]
    assert "1.5: not measured" in done.stdout
