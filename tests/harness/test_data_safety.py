"""Ordinary slips and races with the real command, none of which may lose or leak data."""

import json
import os
import random
import subprocess
from contextlib import contextmanager

import pytest

from penstock.errors import PenstockError
from penstock.storage import disks, pools, snapshots, transfers
from penstock.target import running_target
from penstock.util.units import MIB

from ..framework.commands import finish, paused
from ..framework.waiting import wait_until

DATA = random.Random(0).randbytes(MIB)


@pytest.fixture
def image(tmp_path):
    (tmp_path / "image.raw").write_bytes(DATA)
    return tmp_path / "image.raw"


def listed(penstock, kind):
    return json.loads(penstock(kind, "list", "--json").stdout)


@contextmanager
def open_in_qemu(path, *flags):
    """qemu-io takes the same locks as QEMU does for a guest's disk."""
    command = ["qemu-io", "-f", path.suffix[1:], *flags, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as qemu:
        assert qemu.stdout.read(len("qemu-io>")) == b"qemu-io>"
        yield
        qemu.communicate(b"quit\n")


def make_qcow2(path):
    subprocess.run(["qemu-img", "create", "-q", "-f", "qcow2", path, "8M"], check=True)
    os.truncate(path, MIB)  # As in an image that has been written to, its blocks are whole.
    return path


def test_qcow2_file_is_served_as_a_raw_disk_only_if_forced(penstock, target, tmp_path):
    make_qcow2(tmp_path / "vm.qcow2")

    refused = penstock("disk", "create", "vm", "--path", "vm.qcow2", status=1)

    assert "qcow2" in refused.stderr and "penstock disk import" in refused.stderr
    assert (target.bdevs(), target.controllers()) == ({}, {})
    penstock("disk", "create", "vm", "--path", "vm.qcow2", "--force")
    assert disks.find(target, "vm").size_bytes == MIB


@pytest.mark.parametrize(
    "command",
    [
        "disk create new --path vm.raw",
        "disk import new vm.raw --pool tank",
        "pool create new --path vm.raw --force",
        "disk export data vm.raw --force",
    ],
)
def test_image_that_qemu_writes_to_is_refused(penstock, target, tank, tmp_path, command):
    disks.create_in_pool(target, "data", "tank", MIB)
    (file := tmp_path / "vm.raw").write_bytes(DATA * 16)
    before = target.bdevs().keys()

    with open_in_qemu(file):
        assert "QEMU" in penstock(*command.split(), status=1).stderr

    assert target.bdevs().keys() == before
    assert list(tmp_path.iterdir()) == [file]
    assert file.read_bytes() == DATA * 16


def test_qcow2_that_qemu_writes_to_is_not_imported(target, tank, tmp_path):
    with (
        open_in_qemu(file := make_qcow2(tmp_path / "vm.qcow2")),
        pytest.raises(PenstockError, match=r"QEMU .* open for writing"),
    ):
        transfers.import_image(target, "new", file, "tank")


def test_image_that_qemu_only_reads_is_shared_with_readers_and_not_replaced(
    target, tank, image, content
):
    with open_in_qemu(image, "-r"):
        transfers.import_image(target, "copy", image, "tank")
        with pytest.raises(PenstockError, match="QEMU"):
            transfers.export_image(target, "copy", image, overwrite=True)
        disks.create(target, "reader", path=image, readonly=True)

    assert content("copy") == DATA


def test_volume_that_is_only_named_like_a_disks_own_outlives_the_disk(penstock, target, tank):
    target.call("bdev_lvol_create", lvs_name="tank", lvol_name="disk-data", size_in_mib=1)
    penstock("disk", "create", "data", "--bdev", "tank/disk-data")

    deleted = penstock("disk", "delete", "data")

    assert [each.name for each in pools.list_volumes(target)] == ["disk-data"]
    assert "with its data" not in deleted.stdout


def test_loser_of_two_equal_creates_leaves_the_winners_file(penstock, target, tmp_path):
    command = ["disk", "create", "data", "--path", "data.raw", "--size", "8M"]

    with paused(target, *command, cwd=tmp_path) as (loser, resume):
        penstock(*command)
        winners_file = (tmp_path / "data.raw").stat().st_ino
        resume()
        status, output = finish(loser)

    assert (tmp_path / "data.raw").stat().st_ino == winners_file
    assert status == 5 and "exists already" in output
    assert disks.find(target, "data").size_bytes == 8 * MIB


def test_two_resizes_by_a_step_both_count(penstock, target, tank, tmp_path):
    disks.create_in_pool(target, "data", "tank", 8 * MIB)

    with paused(target, "disk", "resize", "data", "+8M", cwd=tmp_path) as (slower, resume):
        penstock("disk", "resize", "data", "+8M")
        resume()
        assert finish(slower)[0] == 0

    assert disks.find(target, "data").size_bytes == 24 * MIB


def test_snapshot_beside_a_delete_never_reaches_the_next_disk_of_that_name(
    penstock, target, tank, image, content, tmp_path
):
    transfers.import_image(target, "data", image, "tank")
    with paused(target, "disk", "delete", "data", "--snapshots", cwd=tmp_path) as (delete, resume):
        penstock("disk", "snapshot", "data", "late")
        resume()
        assert finish(delete)[0] == 0
    disks.create_in_pool(target, "data", "tank", MIB)

    penstock("disk", "rollback", "data", "late", status=4)

    assert content("data") == bytes(MIB)
    assert [each.name for each in pools.list_volumes(target)] == ["disk-data"]


def test_pool_whose_device_is_missing_is_listed_as_down_and_served_when_it_returns(
    penstock, state_dir, tmp_path, image
):
    flags, device = ["--state-dir", str(state_dir / "target")], tmp_path / "tank.raw"
    with running_target(state_dir, extra_args=flags) as first:
        pools.create(first.client, "tank", device, size_bytes=16 * MIB)
        transfers.import_image(first.client, "data", image, "tank")
    device.rename(tmp_path / "away")

    with running_target(state_dir, extra_args=flags) as second:
        shown = penstock("pool", "list").stdout
        assert "Pool tank is down: " in shown
        assert str(device) in shown.partition("is down: ")[2]
        assert "Disk data is down: " in penstock("disk", "list").stdout
        assert "down" in penstock("disk", "delete", "data", status=1).stderr

        (tmp_path / "away").rename(device)

        wait_until(lambda: disks.find(second.client, "data").state == "up", "the disk's return")
        assert [(each["state"], each["reason"]) for each in listed(penstock, "pool")] == [
            ("up", None)
        ]
        transfers.export_image(second.client, "data", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == DATA


@pytest.mark.parametrize("harm", ["truncated", "deleted"])
def test_pool_whose_file_is_harmed_is_shown_as_failed(penstock, target, tank, image, harm):
    transfers.import_image(target, "data", image, "tank")

    if harm == "truncated":
        os.truncate(tank.path, MIB)
    else:
        tank.path.unlink()

    wait_until(lambda: "Pool tank has failed: " in penstock("pool", "list").stdout, timeout_s=30)
    assert harm in pools.find(target, "tank").reason
    assert [each["state"] for each in listed(penstock, "disk")] == ["failed"]


def test_names_may_be_as_long_as_a_volume_uuid(penstock, target, image, content):
    pool, disk, label, clone = (
        f"{kind}-3f2b8c1e-7a54-4d09-b6e2-91c0d5a8f347"
        for kind in ("pool", "volume", "snapshot", "clone-of-it")
    )
    assert len(clone) == 48

    penstock("pool", "create", pool, "--path", "pool.raw", "--size", "16M")
    penstock("disk", "import", disk, image, "--pool", pool)
    snapshots.take(target, disk, label)
    penstock("disk", "clone", f"{disk}@{label}", clone, "--bus", "scsi")

    assert content(clone) == DATA
    assert len({each.serial for each in disks.list_disks(target)}) == 2
    with pytest.raises(PenstockError, match="up to 48"):
        disks.create_in_pool(target, clone + "x", pool, MIB)
