"""Plans without guests, on controllers in memory, files and loop devices. No speed is judged."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from penstock import results
from penstock.errors import PenstockError
from penstock.host import workspace
from penstock.load import perf
from penstock.plans import loader, runner, scaler
from penstock.plans.bdev import devices, engines
from penstock.plans.bdev.drives import Drives
from penstock.plans.bdev.kind import BdevKind
from penstock.plans.bdev.specs import BdevPlan
from penstock.plans.protocol import RunOptions
from penstock.results.models import Totals
from penstock.storage import files
from penstock.util import histograms
from penstock.util.units import MIB

from ..framework.waiting import wait_until

SHIPPED = ["bdev-iops-per-core", "bdev-core-scaling", "bdev-latency", "bdev-iops-vs-latency"]
SHIPPED += ["kernel-io"]
BRIEF = {"ramp": 0, "runtime": 1}


def shipped(name):
    return loader.load(loader.find(name))


def shrink(plan, pinned=()):
    return scaler.shrink(plan, BdevKind().fit, pinned)


def run(plan, force=False, **more):
    return runner.run(plan, RunOptions(force=force), **more)


def plan_on(path, engine="libaio", **load):
    return BdevPlan(storage={"paths": path}, matrix={"engine": engine}, load=BRIEF | load)


@pytest.fixture
def file(tmp_path):
    """Its name is one that fio would split, expand or cut short."""
    path = tmp_path / "my: ${HOME} #1;.raw"
    files.create_file(path, 4 * MIB)
    return path


@contextmanager
def loop_on(file):
    loop = subprocess.check_output(["/sbin/losetup", "-f", "--show", file], text=True).strip()
    try:
        yield Path(loop)
    finally:
        subprocess.run(["/sbin/losetup", "-d", loop], check=True)


def tuning_of(loop):
    queue = Path("/sys/block", loop.name, "queue")
    return {name: (queue / name).read_text().strip() for name in devices.TUNING}


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_plan_needs_drives_and_fits_this_host_once_scaled(name):
    plan = shipped(name)
    with pytest.raises(PenstockError, match="pass --scale"):
        devices.check(plan, force=False)
    small, changes = shrink(plan)
    devices.check(small, force=False)
    assert any(change.startswith("storage.") for change in changes)
    assert shrink(small) == (small, [])


def test_scaling_keeps_to_the_drives_that_are_listed(file):
    plan = BdevPlan(**shipped("kernel-io").model_dump() | {"storage": {"paths": file}})
    small, changes = shrink(plan)
    assert (small.storage, small.matrix.drives) == (plan.storage, (1,))
    assert "io_uring+iopoll" not in small.matrix.engine
    assert any("poll queues" in change for change in changes)


def test_scaling_refuses_more_chosen_cores_than_drives():
    plan = BdevPlan(matrix={"cores": 8, "drives_per_core": 2})
    with pytest.raises(PenstockError, match="each core needs a drive"):
        shrink(plan, pinned=["matrix.cores"])


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_plan_runs_scaled_down(penstock, tmp_path, state_dir, name):
    penstock("run", name, "--scale", "--set=load.runtime=1", "--set=load.ramp=0", "-o", "out")
    measured = results.load(tmp_path / "out" / results.FILE_NAME)
    assert len(measured.bdev_cases) == len(BdevPlan(**measured.bdev_plan).steps()) > 5
    assert all(case.iops > 0 and case.histogram for case in measured.bdev_cases)
    assert measured.scale
    assert list(state_dir.iterdir()) == []


def test_each_kind_of_engine_is_measured_and_reported(penstock, tmp_path, state_dir):
    (tmp_path / "plan.toml").write_text(
        'kind = "bdev"\n[storage]\nscratch = "4M"\n'
        '[matrix]\nengine = ["bdev", "nvme", "fio-bdev", "io_uring+fixedbufs"]\ndrives = 2\n'
        '[load]\npattern = "randrw"\nqueue_depth = 4\nramp = 0\nruntime = "1s"\n'
    )
    penstock("run", "plan.toml", "--scale", "-o", "out")
    measured = results.load(tmp_path / "out" / results.FILE_NAME)
    assert [case.engine for case in measured.bdev_cases] == measured.bdev_plan["matrix"]["engine"]
    for case in measured.bdev_cases:
        assert sum(case.histogram.values()) > 0 and case.cpu_ns > 0
        assert all(histograms.bucket_ns(ns) == ns for ns in case.histogram)
        # Buckets that are wide, or are named by their upper end, would give another mean.
        total_ns = sum(ns * count for ns, count in case.histogram.items())
        assert total_ns / sum(case.histogram.values()) == pytest.approx(1000 * case.mean_us, 0.02)
        assert case.bytes_per_s == pytest.approx(case.iops * 4096, rel=0.01)
        # Little's law: no more can have been in flight than two drives at depth 4.
        assert 0 < case.iops * case.mean_us / 1e6 <= 8 * 1.5
    page = (tmp_path / "out" / "report.html").read_text()
    assert "Simulated NVMe controllers" in page and "no drive is listed" in page
    assert list(state_dir.iterdir()) == []


def test_mistakes_are_named_with_line_and_fix(penstock, tmp_path):
    (tmp_path / "plan.toml").write_bytes(
        b'\xef\xbb\xbfkind = "bdev"\r\n[matrix]\r\nengines = "bdev"\r\n[load]\r\niodepth = 4\r\n'
    )
    errors = penstock("run", "plan.toml", status=1).stderr
    assert "plan.toml:3: matrix.engines: unknown key; did you mean `engine`?" in errors
    assert "plan.toml:5: load.iodepth: unknown key; did you mean `queue_depth`?" in errors


def test_dry_run_finds_the_plans_files_and_writes_nothing(penstock, tmp_path):
    (tmp_path / "plans").mkdir()
    files.create_file(tmp_path / "plans" / "disk.raw", MIB)
    (tmp_path / "plans" / "p.toml").write_text(
        'kind = "bdev"\n[storage]\npaths = "disk.raw"\n[load]\nprecondition = true\n'
    )
    penstock("run", "plans/p.toml", "--dry-run")
    assert (tmp_path / "plans" / "disk.raw").read_bytes() == bytes(MIB)
    assert [each.name for each in tmp_path.iterdir()] == ["plans"]


def test_data_is_only_read_unless_forced(file):
    subprocess.run(["/sbin/mke2fs", "-q", "-t", "ext2", file], check=True)
    before = file.read_bytes()
    for load in ({"pattern": ["randread", "randrw"]}, {"precondition": True}):
        with pytest.raises(PenstockError, match=r"holds data \(ext2\).*--force"):
            run(plan_on(file, **load))
    run(plan_on(file, engine=["bdev", "libaio"]))
    assert file.read_bytes() == before
    run(plan_on(file, precondition=True), force=True)
    assert bytes(512) not in file.read_bytes()


def preconditioned(plan):
    with workspace.opened() as space:
        return Drives(plan, space, lambda _step: None, force=False).precondition("randread")


def test_blank_drive_is_filled_before_it_is_read(file):
    assert preconditioned(plan_on(file, precondition=False)) == "None."
    assert preconditioned(plan_on(file, pattern="randwrite")) == "None."
    assert file.read_bytes() == bytes(4 * MIB)

    assert preconditioned(plan_on(file)) == "One sequential fill in 128 KiB writes."
    assert bytes(512) not in file.read_bytes()


def test_plan_that_only_reads_keeps_data_that_has_no_signature_and_says_so(file):
    file.write_bytes(before := bytes(4 * MIB - 1) + b"!")

    assert preconditioned(plan_on(file)).startswith("NOT filled")
    assert file.read_bytes() == before

    assert "One sequential fill" in preconditioned(plan_on(file, pattern="randrw"))


def test_each_block_size_is_a_case(file):
    cases = run(plan_on(file, block_size=["4k", "64k"])).bdev_cases

    assert [case.block_size for case in cases] == [4096, 65536]
    assert [round(case.bytes_per_s / case.iops / 1024) for case in cases] == [4, 64]


@pytest.mark.root
def test_drive_in_use_is_refused_even_when_forced(file):
    with file.open("rb"), pytest.raises(PenstockError, match=f"pid {os.getpid()}"):
        run(plan_on(file, pattern="write"), force=True)
    with loop_on(file) as loop:
        with pytest.raises(PenstockError, match=f"is behind {loop.name}"):
            run(plan_on(file, pattern="write"), force=True)
        claim = os.open(loop, os.O_RDONLY | os.O_EXCL)
        try:
            with pytest.raises(PenstockError, match="open exclusively"):
                run(plan_on(loop, pattern="write"), force=True)
        finally:
            os.close(claim)
    assert file.read_bytes() == bytes(4 * MIB)


@pytest.mark.root
def test_interrupted_run_puts_the_tuning_back_and_resumes(file):
    saved, steps = [], []

    def interrupt(so_far):
        saved.append((so_far.model_copy(deep=True), tuning_of(loop)))
        raise KeyboardInterrupt

    with loop_on(file) as loop:
        plan, before = plan_on(loop, queue_depth=[1, 2], precondition=False), tuning_of(loop)
        with pytest.raises(KeyboardInterrupt):
            run(plan, save=interrupt)
        [(earlier, during)] = saved
        assert during == devices.TUNING != before == tuning_of(loop)
        whole = run(plan, earlier=earlier, progress=steps.append)
    assert steps == [
        "Resuming after 1 finished case",
        "Run 2 of 2: libaio, randread at depth 2, 1 drive on 1 core",
    ]
    assert whole.bdev_cases[:1] == earlier.bdev_cases and len(whole.bdev_cases) == 2


@pytest.mark.root
def test_next_command_undoes_a_killed_run(penstock, tmp_path, file, state_dir):
    with loop_on(file) as loop:
        before = tuning_of(loop)
        (tmp_path / "plan.toml").write_text(
            f'kind = "bdev"\n[storage]\npaths = "{loop}"\n[matrix]\nengine = "libaio"\n'
            "[load]\nprecondition = false\n"
        )
        command = [Path(sys.executable).with_name("penstock"), "run", "plan.toml"]
        with subprocess.Popen(command, cwd=tmp_path) as process:

            def recorded_child():
                assert process.poll() is None
                records = map(workspace.Workspace.load, workspace.Workspace.files())
                return next((record.child for record in records if record), None)

            child = wait_until(recorded_child)
            process.send_signal(signal.SIGKILL)
        assert tuning_of(loop) == devices.TUNING
        penstock("fleet", "list")
        assert tuning_of(loop) == before
    assert not child.is_running()
    assert list(state_dir.iterdir()) == []


def test_writes_that_do_not_settle_are_not_called_steady(file):
    plan = plan_on(file, pattern=["read", "write"], precondition="steady", settle=1)
    with workspace.opened() as space:
        drives = Drives(plan, space, lambda _step: None, force=False)
        assert drives.precondition("read") == "Two sequential fills in 128 KiB writes."
        filled = file.read_bytes()
        assert "IOPS were NOT steady after 1 s" in drives.precondition("write")
    assert bytes(512) not in filled
    assert file.read_bytes() != filled


def test_cpu_time_of_an_engine_that_ended_before_we_looked_is_counted(monkeypatch):
    def stall(_space, pid):
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)

    monkeypatch.setattr(workspace.Workspace, "adopt", stall)
    with workspace.opened() as space:
        _, cpu = engines.run(["true"], space)
    assert cpu.target_cores > 0


def test_report_is_found_among_warnings():
    output = 'note: {\nbad\nfio: warning\n{\n  "jobs": [1]\n}\nfio: late warning\n'
    assert perf.find_report(output) == {"jobs": [1]}


def test_time_spent_waiting_for_a_core_is_not_reported_as_a_submits():
    def split(cpu_ns, submit_ns, complete_ns):
        totals = Totals(iops=1, bytes_per_s=1, mean_us=1, cpu_ns=cpu_ns)
        engines.split_cpu_time(totals, submit_ns, complete_ns)
        return totals.submit_ns, totals.complete_ns

    assert split(50, 35, 16) == (35, 16)
    assert split(123, 452, 28) == split(100, 130, -30) == (None, None)
