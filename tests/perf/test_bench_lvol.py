"""The benchmark's logical-volume cases, made small and run without SPDK. No speed is judged."""

import json
import subprocess
from dataclasses import replace

import pytest

from penstock.bench import catalog, targets, volumes
from penstock.bench.case import Context, probe_machine
from penstock.bench.cases import first_writes, reads
from penstock.bench.generator import Load
from penstock.errors import PenstockError
from penstock.util import processes
from penstock.util.units import GIB, MIB

LIGHT_WRITES = Load(workload="randwrite", queue_depth=1)


def small(name, **changes):
    [case] = catalog.select([name])
    return replace(case, **changes)


def run(case, folder, seconds=1):
    return case.run([case], Context(probe_machine(), folder, 1, seconds))


@pytest.mark.quiet
def test_lvol_and_split_take_turns_and_are_held_to_the_goal(folder):
    flags = ["--runs", "1", "--only", "lvol-small", "--json", folder / "out"]
    command = [processes.find_own_program("penstock"), "bench", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    saved = json.loads((folder / "out").read_text())
    lvol, split = targets.PENSTOCKD, reads.OUR_SPLIT
    assert [it["side"] for it in saved["table_samples"][:4]] == [lvol, split, split, lvol]
    assert [(line["against"], line["goal"]) for line in saved["table"]] == [(split, "0.95")]


@pytest.mark.quiet
@pytest.mark.parametrize(
    ("name", "rivals"),
    [
        ("lvol-large-qd1", [reads.OUR_SPLIT]),
        ("lvol-deep", [reads.OUR_FLAT]),
        ("lvol-deep-scattered", [reads.OUR_FLAT]),
    ],
)
def test_read_case_runs(folder, name, rivals):
    case = small(name, devices=2, volume_bytes=16 * MIB, generations=5, rounds=1)
    results = run(case, folder, 2).records["table_samples"]
    assert [result.side for result in results] == [targets.PENSTOCKD, *rivals]


@pytest.mark.quiet
@pytest.mark.parametrize(
    ("name", "size"), [("lvol-first-thin", GIB), ("lvol-first-clone", 64 * MIB)]
)
def test_first_writes_take_new_clusters_and_leave_no_file(monkeypatch, folder, name, size):
    monkeypatch.setattr(first_writes, "PUNCH_WAIT_S", 0)
    monkeypatch.setattr(first_writes, "LEAST_FIRST_SHARE", 0.2)
    case = small(name, devices=2, volume_bytes=size, load=LIGHT_WRITES)
    report = run(case, folder, 0.25)
    [sample] = report.records["table_samples"]
    assert 0.2 <= sample.total["first_share"] <= 1
    assert "k IOPS" in report.paragraphs[0]
    assert list(folder.iterdir()) == []


@pytest.mark.quiet
def test_first_writes_on_a_drive_are_compared_with_rewrites(folder):
    report = run(small("lvol-first-24x1", devices=2), folder, 0.1)
    first, rewrites = report.records["table_samples"]
    assert first.total["first_share"] >= first_writes.LEAST_FIRST_SHARE
    assert (rewrites.side, report.records["table"][0].goal) == (first_writes.REWRITES, "0.5")


@pytest.mark.quiet
def test_rewrites_do_not_pass_for_first_writes(monkeypatch, folder):
    monkeypatch.setattr(first_writes, "SHORTEST_BURST_S", 0.25)
    case = small("lvol-first-thin", volume_bytes=MIB)
    with pytest.raises(PenstockError, match="took a new cluster"):
        run(case, folder)


def test_volume_that_was_not_written_is_refused(monkeypatch):
    monkeypatch.setattr(volumes, "fill", lambda *_: None)
    host = probe_machine()
    with targets.penstockd(host.target_core) as server:
        store = volumes.Store.on(server, volumes.add_bdev(server, "null", "Null", GIB))
        with pytest.raises(PenstockError, match="mapped 0 clusters instead of 8"):
            store.create_written(["volume"], 8 * MIB, host.generator_core)


def test_scale_report_has_both_sizes_and_leaves_no_file(folder):
    case = small("lvol-scale", volumes=40, store_bytes=100 * GIB, mapped_bytes=10 * GIB)
    report = run(case, folder)
    figures = {figure.name: figure for figure in report.records["scale"]}
    assert (figures["Volumes"].tenth, figures["Volumes"].full) == (4, 40)
    assert figures["Open, ms"].goal == 2000
    assert "| Clone, p99, ms" in report.paragraphs[0]
    assert list(folder.iterdir()) == []
