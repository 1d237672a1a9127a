"""The benchmark: its arithmetic, its refusals, and a short run without SPDK."""

import json
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from penstock.bench import generator, targets, verdicts
from penstock.bench.rows import Reading, Row
from penstock.errors import PenstockError
from penstock.util import processes

from ..framework import commands
from ..framework.waiting import wait_until

BENCH = [processes.find_own_program("penstock"), "bench"]


def report_with(*ios):
    devices = [{"name": f"disk{index}", "ios": count} for index, count in enumerate(ios)]
    return {"devices": devices, "total": {"ios": sum(ios)}}


def processes_using(folder):
    found = []
    for command_line in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if os.fsencode(folder) in command_line.read_bytes():
                found.append(command_line.parent.name)
    return found


def test_ratio_is_taken_within_each_round():
    iops = {"ours": [10e6, 40e6, 90e6], "peer": [10e6, 10e6, 75e6]}
    readings = [
        Reading(number, "case", role, role, value, 1.0, None, None, {})
        for role, values in iops.items()
        for number, value in enumerate(values)
    ]
    [line] = verdicts.judge([Row("case", generator.Load(), 1.5)], readings)
    assert line.ours == verdicts.Spread(40, 10, 90)
    assert line.ratio == verdicts.Spread(1.2, 1, 4)
    assert "1.5: MISSED" in verdicts.table([line])


@pytest.mark.parametrize(("count", "interval"), [(5, None), (6, (1, 6)), (100, (40, 61))])
def test_interval_of_the_median_is_the_sign_test_s(count, interval):
    assert verdicts.median_interval(range(count, 0, -1)) == interval


def test_device_that_a_peer_never_serves_fails_the_run():
    with pytest.raises(PenstockError, match="disk1 starved"):
        generator.check_fairness(report_with(100, 0, 100), targets.SPDK)


def test_uneven_service_is_reported_for_a_peer_and_fails_penstockd():
    uneven = report_with(140, 140, 20)
    assert generator.check_fairness(uneven, targets.STORAGE_DAEMON) == 0.2
    with pytest.raises(PenstockError, match="disk2 starved"):
        generator.check_fairness(uneven, targets.PENSTOCKD)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--only", "nvme"], "no case matches nvme"),
        (["--spdk-dir", "absent"], "name a built SPDK tree"),
        (["--baseline", "absent"], "not an executable file"),
        (["--baseline", "/bin/true", "--only", "fio-uring"], "cannot be run with --baseline"),
        (["--runs", "0"], "more than zero"),
        (["--json", "absent/out.json"], "cannot write"),
        (["--file-dir", "absent"], "cannot write in"),
    ],
)
def test_bad_arguments_are_refused_before_measuring(folder, flags, message):
    done = commands.run("bench", *flags, cwd=folder)
    assert done.returncode != 0
    assert message in done.stderr
    assert "round 1/" not in done.stderr


@pytest.mark.quiet
def test_sides_take_turns_to_go_first(folder):
    flags = [
        "--runs",
        "2",
        "--seconds",
        "0.2",
        "--only",
        "storage-daemon",
        "--json",
        folder / "out",
    ]
    done = subprocess.run([*BENCH, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    saved = json.loads((folder / "out").read_text())
    ours, theirs = targets.PENSTOCKD, targets.STORAGE_DAEMON
    order = [sample["side"] for sample in saved["table_samples"]]
    assert order == [ours, theirs, "responder", theirs, "responder", ours]
    assert [(line["against"], line["goal"]) for line in saved["table"]] == [(theirs, "3")]
    assert "| storage-daemon | M IOPS" in done.stdout


@pytest.mark.quiet
def test_baseline_is_the_program_named_and_takes_the_same_load(folder):
    other = folder / "other"
    ours = processes.find_own_program(targets.PENSTOCKD)
    other.write_text(f'#!/bin/sh\necho "$1" >> {folder}/starts\nexec {ours} "$@"\n')
    other.chmod(0o755)
    flags = ["--runs", "1", "--only", "table-null-6x32-*-split", "--json", folder / "out"]
    done = subprocess.run([*BENCH, *flags, "--baseline", other], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (folder / "starts").read_text().split() == ["--version", "-m", "-m"]
    lines = json.loads((folder / "out").read_text())["table"]
    assert [(it["against"], it["goal"]) for it in lines] == [("", "5"), (targets.BASELINE, "")] * 2


def test_interrupt_leaves_no_process_or_file(folder):
    environment = {**os.environ, "TMPDIR": str(folder)}
    with subprocess.Popen(
        [*BENCH, "--only", "table-null-6x32-blk-split", "--seconds", "60"], env=environment
    ) as bench:
        try:
            wait_until(lambda: len(processes_using(folder)) >= 2)
        finally:
            bench.send_signal(signal.SIGINT)
    assert bench.returncode == 130
    wait_until(lambda: not processes_using(folder))
    assert list(folder.iterdir()) == []
