"""The baselines without a guest: what they refuse, and how they cut up storage."""

import socket
from pathlib import Path

import pytest

from penstock import baselines
from penstock.baselines import slices
from penstock.errors import PenstockError
from penstock.fleets import layout, lifecycle
from penstock.specs import FleetSpec, TargetSpec
from penstock.storage import files
from penstock.target import running_target
from penstock.util import processes
from penstock.util.units import MIB
from penstock.vm.fleet_state import Slice


@pytest.mark.parametrize(
    ("fleet", "target", "message"),
    [
        ({"mix": ["blk/split", "qsd/blk"]}, {}, "cannot mix blk/split, qsd/blk"),
        ({"stack": "qsd/blk", "boot": "clone"}, {}, 'use boot = "overlay"'),
        ({"stack": "qsd/blk"}, {"backend": "malloc"}, "no malloc backend; use null"),
        ({"stack": "qemu/virtio-blk"}, {"cpu_limit": 50}, "remove cpu_limit"),
        ({"stack": "kernel/vhost-scsi"}, {"nvme": "memory:"}, "block device with `path`"),
        ({"stack": "spdk/blk/lvol"}, {}, "no SPDK is named in spdk_dir; set spdk_dir"),
        ({"stack": "spdk/scsi/split"}, {"spdk_dir": "/absent"}, "vhost does not exist"),
        ({}, {"cpu_limit": 0.5}, "choose from 1%"),
    ],
    ids=str,
)
def test_fleet_that_cannot_run_is_refused_before_any_change(state_dir, fleet, target, message):
    with pytest.raises(PenstockError, match=message):
        lifecycle.up("lab", FleetSpec(**fleet), TargetSpec(**target))
    assert list(state_dir.iterdir()) == []


def test_baseline_refuses_a_path_that_holds_data(tmp_path):
    files.create_file(drive := tmp_path / "drive", 8 * MIB)
    processes.run("mkfs.vfat", drive)
    with pytest.raises(PenstockError, match=r"holds data \(vfat\)"):
        lifecycle.check("lab", FleetSpec(stack="qsd/blk", disk_size="8M"), TargetSpec(path=drive))


def test_baseline_refuses_a_path_that_a_target_serves_even_by_force(state_dir, tmp_path):
    files.create_file(drive := tmp_path / "drive", 8 * MIB)
    spec = FleetSpec(stack="qsd/blk", disk_size="8M")
    with running_target(state_dir) as running:
        running.client.call("bdev_aio_create", name="drive", filename=drive, block_size=512)
        with pytest.raises(PenstockError, match="is open in a target"):
            lifecycle.check("lab", spec, TargetSpec(path=drive), force=True)


def test_storage_daemon_serves_slices_of_one_file_side_by_side(tmp_path):
    files.create_file(drive := tmp_path / "a, b", 3 * MIB)
    spec, target_spec = FleetSpec(stack="qsd/blk", vms=2, disk_size="1M"), TargetSpec(path=drive)
    state = layout.lay_out("lab", spec, target_spec, None)
    state.folder.mkdir()
    try:
        baselines.of(state).serve(state, spec, target_spec)
        second = state.folder / "vhost" / state.members[1].disk
        perf = str(processes.find_own_program("penstock-perf"))
        processes.run(perf, "vhost", "--blk", second, "-w", "verify", "-q", "4", "-t", "1")
    finally:
        lifecycle.down(state)

    data = drive.read_bytes()
    assert [any(data[n * MIB : (n + 1) * MIB]) for n in range(3)] == [False, True, False]
    assert not state.baseline.is_running()


@pytest.fixture
def file(tmp_path):
    files.create_file(tmp_path / "drive", 4 * MIB)
    return tmp_path / "drive"


@pytest.fixture
def whole_disk(file):
    device = processes.run("losetup", "--find", "--show", "--partscan", file).strip()
    yield Path(device)
    processes.run("losetup", "--detach", device)


def two_slices(source):
    sizes = {"size_bytes": MIB, "block_size": 512, "backend": "aio"}
    return [Slice(source=source, offset_bytes=n * MIB, **sizes) for n in range(2)]


@pytest.mark.root
@pytest.mark.parametrize("kind", ["file", "whole_disk"])
def test_slices_are_recorded_first_and_removed_from_the_record_alone(request, file, kind):
    source = request.getfixturevalue(kind)
    parts, record = two_slices(source), []

    def save():
        record[:] = [part.model_copy() for part in parts]

    try:
        devices = slices.make_all(parts, save)
        for number, device in enumerate(devices, 1):
            assert files.size_of(device) == MIB
            device.write_bytes(bytes([number]) * MIB)
    finally:
        for part in record:
            slices.remove(part)

    assert [part.partition for part in record] == ([None, None] if kind == "file" else [1, 2])
    assert processes.run("losetup", "-j", source) == ""
    assert not list(Path("/sys/block", source.name).glob("*/partition"))
    assert file.read_bytes() == b"\1" * MIB + b"\2" * MIB + bytes(2 * MIB)


@pytest.mark.root
def test_someone_elses_loop_device_is_neither_shared_nor_detached(file, whole_disk):
    parts = two_slices(file)
    with pytest.raises(PenstockError, match=f"is in use by {whole_disk}"):
        slices.make_all(parts, lambda: None)

    parts[0].loop = whole_disk  # As if it had been free when we wrote it down.
    slices.remove(parts[0])

    assert files.size_of(whole_disk) == 4 * MIB


def test_reserved_port_is_kept_from_others_but_not_from_qemu():
    with layout.reserved_ports(1) as (port,):
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", port))
        socket.create_server(("127.0.0.1", port)).close()  # Like QEMU, it sets SO_REUSEADDR.
