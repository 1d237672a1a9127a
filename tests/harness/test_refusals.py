"""What the host cannot do gets one clear message, before anything is changed."""

import json
import os

import pytest

from penstock.errors import PenstockError
from penstock.fleets import lifecycle
from penstock.host import facts
from penstock.specs import FleetSpec, TargetSpec
from penstock.storage import files
from penstock.target import running_target
from penstock.util import processes
from penstock.util.units import MIB


@pytest.fixture
def refused(penstock, tmp_path, state_dir):
    """Runs a plan that must fail, checks that it left nothing, and returns the message."""

    def run(plan, *flags, env=None):
        (tmp_path / "plan.toml").write_text(plan)
        before = sorted(tmp_path.iterdir())
        message = penstock("run", "plan.toml", *flags, status=1, env=env).stderr
        assert len(message.splitlines()) == 1
        assert sorted(tmp_path.iterdir()) == before
        assert not [path for path in state_dir.rglob("*") if not path.is_dir()]
        return message

    return run


def test_too_few_hugepages_gives_the_command_that_reserves_them(refused):
    message = refused('[fleet]\nmemory = "64TiB"\nmemory_backing = "hugepages"')

    assert "too few hugepages" in message
    assert "sysctl vm.nr_hugepages=" in message


def test_too_little_memory_is_refused(refused):
    assert "too little memory" in refused('[fleet]\nmemory = "64TiB"')


def test_more_target_cores_than_the_host_has_is_refused(refused):
    assert "lower `cores`" in refused("[target]\ncores = 9999")


def test_missing_emulator_is_named_from_the_plans_folder(refused, tmp_path):
    assert f"{tmp_path}/qemu is not an executable" in refused('[fleet]\nemulator = "qemu"')


def test_state_folder_too_long_for_sockets_is_refused(refused, state_dir):
    deep = state_dir / ("x" * 60)

    assert "choose a shorter folder" in refused('name = "a"', env={"PENSTOCK_STATE_DIR": str(deep)})


def test_file_with_a_file_system_is_not_overwritten(refused, tmp_path):
    file = tmp_path / "precious.raw"
    files.create_file(file, 4 * MIB)
    processes.run("mkfs.ext4", "-q", file)
    before = file.read_bytes()

    message = refused('[target]\npath = "precious.raw"\n[fleet]\ndisk_size = "1M"')

    assert "holds data (ext4)" in message
    assert "--force" in message
    assert file.read_bytes() == before


@pytest.mark.parametrize("kind", ["volume", "split"])
def test_bdev_with_a_file_system_is_not_overwritten(penstock, tmp_path, state_dir, kind):
    file = tmp_path / "precious.raw"
    files.create_file(file, 4 * MIB)
    processes.run("mkfs.ext4", "-q", file)
    with running_target(state_dir) as running:
        call = running.client.call
        call("bdev_aio_create", name="file", filename=file, block_size=512)
        call("bdev_malloc_create", name="base", num_blocks=65536, block_size=512)
        if kind == "volume":
            call("bdev_lvol_create_lvstore", bdev_name="base", lvs_name="pool")
            bdev = call("bdev_lvol_clone_bdev", bdev="file", lvs_name="pool", clone_name="root")
        else:
            (both := tmp_path / "both.raw").write_bytes(bytes(4 * MIB) + file.read_bytes())
            call("bdev_aio_create", name="both", filename=both, block_size=512)
            bdev = call("bdev_split_create", base_bdev="both", split_count=2)[1]
        where = TargetSpec(rpc_socket=running.client.rpc_socket, bdev=bdev)

        with pytest.raises(PenstockError, match=r"holds data .*ext4.*--force"):
            lifecycle.check("lab", FleetSpec(disk_size=MIB), where)
        lifecycle.check("lab", FleetSpec(disk_size=MIB), where, force=True)
        flags = ("--rpc-socket", where.rpc_socket, "--bdev", bdev, "--disk-size", "1M")
        assert "ext4" in penstock("fleet", "up", *flags, status=1).stderr


def test_file_too_small_for_the_disks_is_refused(refused, tmp_path):
    files.create_file(tmp_path / "small.raw", MIB)

    assert "too small for 1 disk of" in refused('[target]\npath = "small.raw"')


def test_thick_disks_that_the_scratch_file_cannot_reserve_are_refused(refused):
    plan = '[fleet]\nstack = "blk/lvol"\ndisk_size = "8TiB"'
    assert "filling the disks takes" in refused(plan)
    assert "reserving the disks takes" in refused(plan, "--set", "load.precondition=false")


def test_earlier_results_are_not_overwritten(refused, tmp_path):
    (tmp_path / "results.json").write_text("{}")

    assert "holds an earlier run" in refused('name = "a"', "--output", tmp_path)


def test_libvirt_that_does_not_answer_is_named(refused, state_dir):
    uri = f"qemu+unix:///system?socket={state_dir}/absent"

    assert f"cannot connect to libvirt at {uri}" in refused('name = "a"', "--connect", uri)


def test_missing_plan_is_named(penstock):
    assert "cannot read the plan absent.toml" in penstock("run", "absent.toml", status=1).stderr


def test_bad_flag_value_names_the_flag(penstock):
    failed = penstock("fleet", "up", "--disk-size", "big", status=1)

    assert "--disk-size: 'big' is not a size" in failed.stderr


def test_unknown_fleet_is_named(penstock):
    assert "no fleet named ghost" in penstock("fleet", "down", "ghost", status=4).stderr


def test_demanded_kvm_is_never_quietly_emulated(monkeypatch):
    monkeypatch.setattr(facts, "kvm_obstacle", lambda: facts.Obstacle("no vmx", "turn it on"))

    assert facts.choose_accel("auto") == "tcg"
    with pytest.raises(PenstockError, match="no vmx; turn it on"):
        facts.choose_accel("kvm")


def test_doctor_gives_a_fix_for_everything_that_is_missing(penstock, tmp_path):
    env = {"PATH": str(tmp_path), "PENSTOCKD": os.devnull}

    checks = {
        c["name"]: c for c in json.loads(penstock("doctor", "--json", status=1, env=env).stdout)
    }

    assert checks["fio"]["fix"] == "sudo apt-get install fio"
    assert checks["penstockd"]["status"] == checks["QEMU"]["status"] == "fail"
    assert all(check["fix"] for check in checks.values() if check["status"] != "ok")


def test_doctor_passes_on_a_host_that_can_run_the_tests(penstock):
    assert "fail " not in penstock("doctor").stdout
