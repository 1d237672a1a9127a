"""The shipped plans with guests, scaled down and run; a user's job file; a guest that drops out."""

import json
import subprocess
import xml.etree.ElementTree as ET

import pytest

from penstock import results
from penstock.fleets import lifecycle
from penstock.vm import fleet_state

pytestmark = pytest.mark.slow

QUICK = ["load.ramp=0", "load.runtime=1", "load.settle=2", "fleet.disk_size=8M"]


@pytest.fixture
def scaled(penstock, tmp_path, leftovers):
    """Runs a plan with --scale and further changes. Returns its results and its progress."""

    def run(name, *settings):
        flags = [word for setting in settings for word in ("--set", setting)]
        done = penstock("run", name, "--scale", "--output", tmp_path, *flags)
        measured = results.load(tmp_path / "results.json")
        assert measured.overrides == list(settings)
        assert measured.scale and all(change in done.stderr for change in measured.scale)
        assert all(sample.iops > 0 for case in measured.cases for sample in case.samples)
        assert leftovers() == []
        return measured, done.stderr

    return run


def test_core_scaling_boots_and_preconditions_one_fleet_for_all_its_loads(scaled):
    measured, steps = scaled(
        "core-scaling", *QUICK, "matrix.stack=scsi/lvol", "matrix.cores=1", "matrix.max_vms=1"
    )

    assert [(case.pattern, case.queue_depth) for case in measured.cases] == [
        (pattern, depth)
        for pattern in ("randread", "randwrite", "randrw")
        for depth in (1, 8, 32, 64)
    ]
    assert [steps.count(step) for step in ("Booting", "Filling", "until IOPS are steady")] == [
        1,
        2,
        1,
    ]
    assert (
        steps.rindex("Running randread") < steps.index("until IOPS") < steps.index("randwrite at")
    )


def test_per_drive_repeats_its_load_on_two_vms(scaled):
    narrowed = ["matrix.stack=scsi/split", "load.pattern=randread", "load.queue_depth=64"]

    measured, _ = scaled("per-drive", *QUICK, *narrowed, "matrix.repeats=2")

    assert [(case.vms, case.repeat) for case in measured.cases] == [(2, 1), (2, 2)]


@pytest.mark.quiet
def test_rate_limit_holds_on_a_fleet_for_each_stack(scaled):
    measured, _ = scaled("rate-limit", "matrix.stack=scsi/split,blk/lvol", "fleet.vms=1")

    assert [case.stack for case in measured.cases] == ["scsi/split"] * 2 + ["blk/lvol"] * 2
    assert sum(check.name == "within 5% of the limit" for check in measured.checks) == 4


@pytest.mark.quiet
def test_capacity_search_goes_to_the_end_of_its_range(scaled):
    measured, _ = scaled("capacity", "capacity.min_vms=1", "capacity.max_vms=2")

    (found,) = measured.capacity
    assert (found.vms, [trial.vms for trial in found.trials]) == (2, [1, 2])


def test_users_jobs_reach_the_test_disk_and_a_missed_criterion_fails_the_run(penstock, tmp_path):
    (tmp_path / "my.fio").write_text(
        "[global]\nioengine=libaio\ndirect=1\nfilename=/dev/vda\nruntime=2\nramp_time=0\n"
        "[mix]\nrw=randrw\nbssplit=4k/80:16k/20\nnumjobs=2\nsize=50%\n"
        "[log]\nstonewall\nrw=write\nbs=64K\n"
    )
    (tmp_path / "plan.toml").write_text('[load]\njob_file = "my.fio"\n[criteria]\np99 = "1us"\n')

    penstock("run", tmp_path / "plan.toml", "--output", tmp_path, status=1)

    mix, log = results.load(tmp_path / "results.json").cases
    assert (mix.pattern, len(mix.samples[0].flows), log.block_size) == ("mix", 2, 64 << 10)
    for (sample,) in (mix.samples, log.samples):
        assert sample.target_ios >= sum(flow.ios for flow in sample.flows) > 0
    failed = ET.parse(tmp_path / "junit.xml").findall(".//testcase[failure]")
    assert [test.get("name").rpartition(": ")[2] for test in failed] == ["p99 at most 1 µs"] * 2


def test_vm_that_drops_out_fails_the_run_and_the_next_case_gets_a_new_fleet(
    penstock_command, tmp_path, leftovers
):
    plan = tmp_path / "plan.toml"
    plan.write_text(
        'name = "drop"\n[fleet]\nvms = 2\nsetup = "agent"\n'
        "[load]\nruntime = 6\nqueue_depth = [1, 2]\n"
    )
    command = [penstock_command, "run", plan, "--output", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as run:
        assert any(b"Running randread" in line for line in run.stderr)
        lifecycle.attach(fleet_state.load("drop")).guests[1].domain.destroy()
        rest = run.stderr.read().decode()

    assert run.returncode == 1
    assert (tmp_path / "results.json").exists(), rest
    cases = json.loads((tmp_path / "results.json").read_text())["cases"]
    dropped = [[bool(sample["dropped"]) for sample in case["samples"]] for case in cases]
    assert dropped == [[False, True], [False, False]]
    assert ET.parse(tmp_path / "junit.xml").find(".//failure").text == "drop-1 dropped out"
    assert leftovers() == []
