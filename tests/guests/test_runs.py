"""Whole runs of the command: the demo, and runs that fail or are cut short."""

import json
import os
import signal
import subprocess
import time

import pytest

from penstock import fleet_state, fleets, images
from penstock.guests import GuestError
from penstock.specs import FleetSpec, TargetSpec


@pytest.mark.quiet
def test_demo_holds_four_guests_to_their_limits_and_leaves_nothing(penstock, tmp_path, leftovers):
    done = penstock("demo", "--output", tmp_path)

    (case,) = json.loads((tmp_path / "results.json").read_text())["cases"]
    assert [sample["stack"] for sample in case["samples"]] == [
        "blk/split",
        "scsi/split",
        "blk/lvol",
        "scsi/lvol",
    ]
    for sample, control in zip(case["samples"], case["control"], strict=True):
        assert sample["read"]["iops"] == pytest.approx(case["limit_iops"], rel=0.05)
        assert control["read"]["iops"] > 1.25 * case["limit_iops"]
        assert sample["target_ios"] >= sample["read"]["ios"] > 0
        assert sample["vm"] in done.stdout
    assert str(tmp_path / "report.html") in done.stdout
    assert "Passed" in (tmp_path / "report.html").read_text()
    assert leftovers() == []


@pytest.mark.slow
def test_guest_whose_kernel_panics_is_named_with_its_console(monkeypatch, leftovers):
    for name in ("KERNEL_COMMAND_LINE", "EMULATED_COMMAND_LINE"):
        monkeypatch.setattr(images, name, f"{getattr(images, name)} rdinit=/missing root=/dev/none")

    with pytest.raises(GuestError) as failure:
        fleets.up("broken", FleetSpec(), TargetSpec())

    assert str(failure.value).startswith("broken-0 did not come up")
    assert "Unable to mount root" in str(failure.value).splitlines()[-1]
    assert leftovers() == []


@pytest.mark.slow
def test_guest_that_is_too_slow_is_named(penstock, leftovers):
    failed = penstock("fleet", "up", "slow", "--accel", "tcg", "--boot-timeout", "1s", status=1)

    assert "slow-0 did not come up in 1 s" in failed.stderr
    assert leftovers() == []


@pytest.fixture
def booting(penstock_command, tmp_path):
    """A run whose guest has just been started."""
    plan = tmp_path / "plan.toml"
    plan.write_text('name = "cut"\n[target]\nbackend = "malloc"\n[load]\nruntime = "1m"\n')
    command = [penstock_command, "run", plan, "--output", tmp_path / "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        assert any("Booting" in line for line in run.stderr)
        while fleets.statuses(fleet_state.load("cut")) != {"cut-0": "running"}:
            assert run.poll() is None
            time.sleep(0.1)
        yield run
        run.terminate()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
@pytest.mark.slow
def test_interrupted_run_leaves_nothing_even_if_interrupted_again(booting, leftovers, number):
    for _ in range(3):
        booting.send_signal(number)
        time.sleep(0.1)

    assert booting.wait() == 128 + number
    assert "Traceback" not in booting.stderr.read()
    assert leftovers() == []


@pytest.mark.slow
def test_what_a_killed_run_left_goes_with_the_next_command(booting, leftovers):
    booting.kill()
    booting.wait()
    assert any("qemu-system" in leftover for leftover in leftovers())

    fleets.sweep()

    assert leftovers() == []


@pytest.mark.slow
def test_run_whose_target_dies_ends_with_its_log(booting, leftovers):
    assert any("Running randread" in line for line in booting.stderr)

    os.kill(fleet_state.load("cut").penstockd.pid, signal.SIGKILL)

    assert booting.wait() == 1
    assert "penstockd has ended. Its log ends:" in booting.stderr.read()
    assert leftovers() == []
