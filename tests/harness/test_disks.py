"""`penstock disk` and `penstock rpc` against a real target."""

import json
import subprocess

import pytest

from penstock.errors import PenstockError
from penstock.storage import disks
from penstock.target import start_target
from penstock.util.daemons import Daemon
from penstock.util.units import MIB


@pytest.mark.parametrize(("bus", "backend"), [("blk", "aio"), ("scsi", "uring")])
def test_disk_is_created_listed_and_deleted_and_its_file_stays(
    penstock, target, tmp_path, bus, backend
):
    flags = ["--bus", bus, "--backend", backend, "--block-size", "4k", "--serial", "S 1"]
    penstock("disk", "create", "data", "--path", "my disk.raw", "--size", "8M", *flags)

    (disk,) = json.loads(penstock("disk", "list", "--json").stdout)
    assert (disk["name"], disk["bus"], disk["serial"]) == ("data", bus, "S 1")
    assert (disk["size_bytes"], disk["block_size"], disk["connected"]) == (8 * MIB, 4096, False)

    penstock("disk", "delete", "data")
    assert (target.bdevs(), target.controllers()) == ({}, {})
    assert (tmp_path / "my disk.raw").stat().st_size == 8 * MIB


def test_deleting_a_disk_keeps_a_bdev_that_the_user_made(penstock, target):
    made = penstock("rpc", "bdev_null_create", "name=mine", '{"num_blocks": 8, "block_size": 512}')
    assert json.loads(made.stdout) == "mine"

    penstock("disk", "create", "data", "--bdev", "mine")
    penstock("disk", "delete", "data")

    assert list(target.bdevs()) == ["mine"]


@pytest.mark.parametrize(
    ("arguments", "expected", "status"),
    [
        (["plain", "--path", "new.raw", "--size", "1M"], "exists already", 5),
        (["a/b", "--path", "new.raw", "--size", "1M"], "not a valid name", 1),
        (["new", "--path", "new.raw"], "give --size", 1),
        (["new", "--path", "new.raw", "--size", "1000"], "whole 512 B blocks", 1),
        (["new", "--path", "no/folder.raw", "--size", "1M"], "No such file", 1),
        (["new", "--path", ".", "--size", "1M"], "neither a file nor a block device", 1),
        (["new", "--path", "new.raw", "--size", "1M", "--serial", "x" * 21], "serial", 1),
        (["new", "--backend", "null", "--size", "1M", "--shared"], "--shared does not go", 1),
        (
            ["new", "--pool", "tank", "--size", "1M", "--block-size", "4k"],
            "--block-size does not",
            1,
        ),
        (["new", "--pool", "tank", "--size", "1M", "--path", "new.raw"], "--path does not", 1),
        (["new", "--bdev", "disk-plain", "--size", "1M"], "--size does not go with --bdev", 1),
        (["new", "--bdev", "disk-plain", "--force"], "--force does not go with --bdev", 1),
        (["new", "--rbd", "rbd/vm1", "--thin"], "--thin does not go with --rbd", 1),
        (["new", "--size", "1M"], "say where its data lives", 1),
        (["new", "--backend", "aio", "--size", "1M"], "--path", 1),
        (["new", "--path", "new.raw", "--size", "1M", "--shared", "--backend", "uring"], "aio", 1),
        (["new", "--bus", "scsi", "--bdev", "absent"], "absent", 4),
    ],
)
def test_failed_create_changes_nothing(penstock, unchanged_target, arguments, expected, status):
    assert expected in penstock("disk", "create", *arguments, status=status).stderr


def test_refused_call_shows_the_targets_message(penstock, target):
    failed = penstock("rpc", "bdev_null_delete", "name=absent", status=4)

    assert failed.stderr.startswith("penstock: bdev_null_delete: ")
    assert "absent" in failed.stderr


def test_missing_target_is_named(penstock, state_dir):
    failed = penstock("disk", "list", status=6)

    assert f"no target listens on {state_dir}/rpc.sock" in failed.stderr


def test_target_that_does_not_start_shows_its_log(state_dir):
    with pytest.raises(PenstockError, match=r"(?s)did not start.*--no-such-flag"):
        start_target(state_dir, extra_args=["--no-such-flag"])


def test_process_that_reuses_a_daemons_id_is_left_alone():
    with subprocess.Popen(["sleep", "60"]) as process:
        Daemon(process.pid, started="earlier").stop()
        assert process.poll() is None

        daemon = Daemon.of(process.pid)
        daemon.stop()
        assert not daemon.is_running()


def test_scsi_disk_that_cannot_move_stays_where_it_was(target):
    null = {"backend": "null", "size_bytes": MIB}
    disk = disks.create(target, "data", bus="scsi", serial="S", readonly=True, **null)
    disks.create(target, "blk", **null)
    disks.create(target, "host", bus="scsi", **null)

    with pytest.raises(PenstockError, match="only a scsi one has targets"):
        disks.move(target, disk, "blk")

    assert disks.find(target, "data") == disk
    disks.move(target, disk, "host")
    moved = disks.find(target, "data")
    assert (moved.controller, moved.serial, moved.readonly) == ("host", "S", True)
    disks.delete(target, "data")
    assert target.controllers().keys() == {"blk", "host"}
    assert target.bdevs().keys() == {"disk-blk", "disk-host"}
