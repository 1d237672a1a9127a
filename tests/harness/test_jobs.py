"""Imports and exports as jobs of the target: following, cancelling, and killing their command."""

import json
import os
import random
import signal
import subprocess
from pathlib import Path

import pytest

from penstock.storage import disks, files, jobs, pools, snapshots, transfers
from penstock.target import running_target
from penstock.util.units import MIB

from ..framework.commands import finish, paused, started
from ..framework.waiting import wait_until

DATA = random.Random(0).randbytes(MIB) * 96


@pytest.fixture
def target(state_dir):
    """Has the pool `tank` on a bdev that `delay` slows down."""
    with running_target(state_dir) as running:
        files.create_file(state_dir / "tank.raw", 128 * MIB)
        files.open_file(running.client, "file", state_dir / "tank.raw", readonly=False)
        none = {f"{k}_{op}_latency": 0 for k in ("avg", "p99") for op in ("read", "write")}
        running.client.call("bdev_delay_create", name="slow", base_bdev_name="file", **none)
        pools.create_on_bdev(running.client, "tank", "slow")
        yield running.client


def delay(target, direction, seconds):
    for kind in ("p99", "avg") if seconds else ("avg", "p99"):
        target.call(
            "bdev_delay_update_latency",
            delay_bdev_name="slow",
            latency_type=f"{kind}_{direction}",
            latency_us=round(seconds * 1e6),
        )


def image(folder, kind):
    (folder / "in.raw").write_bytes(DATA)
    if kind == "qcow2":
        convert = ["qemu-img", "convert", "-f", "raw", "-O", "qcow2", "in.raw", "in.qcow2"]
        subprocess.run(convert, cwd=folder, check=True)
        (folder / "in.raw").unlink()
    return folder / f"in.{kind}"


def running_jobs(target):
    """Without cleanups, since every change has one for a moment."""
    return [job for job in jobs.list_jobs(target) if job.state == "running" and job.total_bytes]


def scratch_folders(*parents):
    return [folder for parent in parents for folder in parent.glob(".penstock-*")]


@pytest.mark.parametrize(
    ("kind", "repeats_next_call"),
    [
        ("qcow2", "penstock_job_list"),
        pytest.param("raw", "penstock_job_list", marks=pytest.mark.slow),
        pytest.param("raw", "penstock_disk_import", marks=pytest.mark.slow),
    ],
)
def test_killed_import_goes_on_and_is_followed_by_its_repeat(
    target, state_dir, tmp_path, kind, repeats_next_call
):
    command = ["disk", "import", "data", image(tmp_path, kind), "--pool", "tank"]
    delay(target, "write", 0.25)
    waiting = paused(target, *command, cwd=tmp_path, before=lambda it: it == repeats_next_call)
    with waiting as (repeat, resume):
        with started(*command, cwd=tmp_path) as first:
            [job] = wait_until(lambda: running_jobs(target))
            os.killpg(first.pid, signal.SIGKILL)
        wait_until(lambda: not scratch_folders(state_dir))
        assert disks.list_disks(target) == []

        resume()
        assert f"job {job.id}" in repeat.stdout.readline()
        delay(target, "write", 0)
        assert finish(repeat)[0] == 0

    assert [(each.id, each.state) for each in jobs.list_jobs(target)] == [(job.id, "done")]
    transfers.export_image(target, "data", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == DATA


@pytest.mark.parametrize("how", ["Ctrl-C", pytest.param("job cancel", marks=pytest.mark.slow)])
def test_cancelled_import_leaves_nothing(penstock, target, tmp_path, how):
    command = ["disk", "import", "data", image(tmp_path, "raw"), "--pool", "tank"]
    before = target.bdevs().keys(), pools.find(target, "tank").free_bytes
    delay(target, "write", 0.25)

    with started(*command, cwd=tmp_path) as process:
        [job] = wait_until(lambda: running_jobs(target))
        if how == "Ctrl-C":
            process.send_signal(signal.SIGINT)
        else:
            penstock("job", "cancel", job.id)
        status, output = finish(process)

    assert status == (130 if how == "Ctrl-C" else 1), output
    assert (target.bdevs().keys(), pools.find(target, "tank").free_bytes) == before
    [shown] = json.loads(penstock("job", "list", "--json").stdout)
    assert (shown["kind"], shown["disk"], shown["state"]) == ("import", "data", "failed")
    assert "cancelled" in shown["error"]


def test_killed_export_to_qcow2_leaves_no_file_no_job_and_no_snapshot(penstock, target, tmp_path):
    transfers.import_image(target, "data", source := image(tmp_path, "raw"), "tank")
    delay(target, "read", 0.5)

    with started("disk", "export", "data", "out.qcow2", cwd=tmp_path) as process:
        [job] = wait_until(lambda: running_jobs(target))
        assert scratch_folders(tmp_path)
        os.killpg(process.pid, signal.SIGKILL)

    wait_until(lambda: not running_jobs(target) and list(tmp_path.iterdir()) == [source])
    assert "cancelled" in jobs.find(target, job.id).error
    assert snapshots.list_snapshots(target) == []
    assert [each.name for each in pools.list_volumes(target)] == ["disk-data"]
    assert job.id in penstock("job", "list").stdout


def test_command_that_is_killed_while_unpacking_takes_qemu_img_and_its_file_along(
    target, state_dir, tmp_path, monkeypatch
):
    source, real = image(tmp_path, "qcow2"), subprocess.getoutput("command -v qemu-img")
    # At this rate the real qemu-img would unpack for a quarter of an hour.
    (tmp_path / "qemu-img").write_text(
        f'#!/bin/sh\n[ "$1" = convert ] || exec {real} "$@"\n'
        f'shift; echo $$ >{tmp_path}/pid; exec {real} convert -r 100k "$@"\n'
    )
    (tmp_path / "qemu-img").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    with started("disk", "import", "data", source, "--pool", "tank", cwd=tmp_path) as process:
        wait_until(lambda: list(state_dir.glob(".penstock-*/*")))
        process.kill()

    def has_ended():
        try:
            stat = Path(f"/proc/{int((tmp_path / 'pid').read_text())}/stat").read_text()
        except (FileNotFoundError, ProcessLookupError):
            return True
        return stat.split()[2] == "Z"

    wait_until(lambda: has_ended() and not scratch_folders(state_dir), timeout_s=30)
    assert pools.list_volumes(target) == []
