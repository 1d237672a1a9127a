"""The table against SPDK: its verdicts, and short runs of its rows without SPDK."""

import json
import shutil
import subprocess
from dataclasses import replace

import pytest

from penstock.bench import catalog, comparison, disks, targets, verdicts
from penstock.bench.case import Context, probe_machine
from penstock.bench.rows import Reading, Run, Side
from penstock.errors import PenstockError
from penstock.util import processes
from penstock.util.units import MIB


def reading(row, side, role, iops, *, busy=None, core=None, latency=None):
    return Reading(0, row.name, side, role, iops, 1.0, busy, core, {"latency_us": latency})


def ours(row, iops, **more):
    return reading(row, targets.PENSTOCKD, "ours", iops, **more)


def run_small(name, folder):
    [row] = catalog.select([name])
    small = replace(row, disks=replace(row.disks, count=2, size_bytes=4 * MIB))
    return row.run([small], Context(probe_machine(), folder, 1, 0.5))


def test_peer_s_better_set_up_counts():
    [row] = catalog.select(["table-file-read-blk-split"])
    peers = [reading(row, name, "peer", iops) for name, iops in (("aio", 50), ("uring", 100))]
    [line] = verdicts.judge([row], [ours(row, 140), *peers])
    assert (line.against, line.goal_met) == ("uring", False)


@pytest.mark.parametrize(
    ("iops", "least_share", "p99_us", "met"),
    [
        (720_000, 1, 99, [True, True]),
        (720_000, 1, 101, [True, False]),
        (720_000, 0.9, 99, [False, True]),
        (700_000, 1, 99, [False, True]),
    ],
)
def test_paced_row_needs_each_disk_s_rate_and_little_added_latency(iops, least_share, p99_us, met):
    [row] = catalog.select(["table-paced-blk-lvol"])
    served = replace(ours(row, iops, latency={"p50": 90, "p99": p99_us}), least_share=least_share)
    bare = reading(row, "responder", "responder", 720_000, latency={"p50": 5, "p99": 50})
    assert [line.goal_met for line in row.judge([served, bare]) if line.goal] == met


def test_lower_latency_is_the_better():
    [row] = catalog.select(["latency-qd1"])
    theirs = reading(row, "SPDK", "peer", 1, latency={"mean": 4, "p99": 8})
    lines = verdicts.judge([row], [ours(row, 1, latency={"mean": 2, "p99": 10}), theirs])
    assert [(line.ratio.median, line.goal_met) for line in lines] == [(2, True), (0.8, False)]


@pytest.mark.parametrize(
    ("ceiling", "busy", "bound"), [(4e7, 1, False), (1.1e7, 1, True), (4e7, 0.5, True)]
)
def test_row_near_the_ceiling_or_with_an_idle_target_is_marked(ceiling, busy, bound):
    [row] = catalog.select(["table-null-72x1-blk-split"])
    others = [reading(row, "SPDK", "peer", 2e6, busy=1), reading(row, "bare", "responder", ceiling)]
    [line] = verdicts.judge([row], [ours(row, 1e7, busy=busy), *others])
    assert (line.generator_bound, line.busy_ns, line.their_busy_ns) == (bound, 100 * busy, 500)


@pytest.mark.parametrize(
    ("ios", "message"),
    [([200] * 23 + [0], "starved"), ([50] * 24, "1200 IOPS were served of 2400")],
)
def test_device_that_starves_or_falls_behind_its_rate_fails_the_run(ios, message):
    [row] = catalog.select(["idle-cpu"])
    devices = [{"name": "disk", "ios": count} for count in ios]
    run = Run({"devices": devices, "total": {"ios": sum(ios), "iops": sum(ios)}})
    with pytest.raises(PenstockError, match=f"idle-cpu on SPDK: .*{message}"):
        next(
            comparison.measure(
                row, [Side("SPDK", "peer", lambda *_: run)], Context(None, None, 1, 1)
            )
        )


@pytest.mark.quiet
def test_command_measures_rows_and_says_what_it_could_not_judge(folder):
    command = [processes.find_own_program("penstock"), "bench", "--runs", "1"]
    command += ["--only", "table-null-6x32-scsi-lvol", "--only", "table-null-128k-scsi-lvol"]
    done = subprocess.run([*command, "--json", folder / "out"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    saved = json.loads((folder / "out").read_text())
    _, bare, large, _ = samples = saved["table_samples"]
    assert [it["role"] for it in samples] == ["ours", "responder"] * 2
    assert large["total"]["mib_per_second"] == pytest.approx(large["iops"] / 8, rel=0.01)
    assert saved["table"][0]["ceiling_iops"] == bare["iops"]
    assert "5: not measured" in done.stdout


@pytest.mark.quiet
@pytest.mark.parametrize(
    ("name", "roles"),
    [
        ("table-drive-6x32-blk-lvol", ["ours", "responder"]),
        ("table-copied-scsi-split", ["ours", "peer"]),
        ("table-malloc-128k-scsi-lvol", ["ours"]),
        ("table-file-write-blk-split", ["ours"]),
        ("table-flush-scsi-lvol", ["ours"]),
    ],
)
def test_row_runs_and_leaves_no_file(monkeypatch, folder, name, roles):
    monkeypatch.setattr(disks, "MEMORY_DIR", folder)
    assert [it.role for it in run_small(name, folder).records["table_samples"]] == roles
    assert list(folder.iterdir()) == []


@pytest.mark.quiet
def test_paced_row_disturbs_neither_side_by_reading_its_time(folder):
    samples = run_small("table-paced-blk-lvol", folder).records["table_samples"]
    assert [(it.role, it.busy_share) for it in samples] == [("ours", None), ("responder", None)]


@pytest.mark.quiet
def test_copied_data_does_not_pass_for_pinned(monkeypatch, folder):
    # The target copies the data of a client that it does not know.
    shutil.copy(processes.find_own_program("penstock-perf"), folder / "stranger")
    monkeypatch.setenv("PENSTOCK_PERF", str(folder / "stranger"))
    with pytest.raises(PenstockError, match="were copied, instead of none"):
        run_small("table-drive-6x32-blk-split", folder)


def test_file_row_says_how_much_room_it_needs(monkeypatch, folder):
    monkeypatch.setattr(disks, "MEMORY_DIR", folder / "absent")
    with pytest.raises(PenstockError, match="absent must have 72"):
        run_small("table-file-read-blk-lvol", folder)
