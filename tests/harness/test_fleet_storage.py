"""A fleet's disks fit the size that it asks for, and its bdev is given back as it was."""

import itertools

import pytest

from penstock.fleets import removal
from penstock.specs import FleetSpec
from penstock.storage import disks, files, pools
from penstock.target import running_target
from penstock.util.units import MIB
from penstock.vm import fleet_storage
from penstock.vm.fleet_state import FleetState, Member

KEYS = [
    {"stack": "blk/lvol", "disk_size": "1M"},
    {"stack": "scsi/lvol", "thin": True},
    {"mix": ["blk/split", "scsi/lvol", "scsi/split"]},
    {"stack": "blk/split", "boot": "clone"},
]
# A file would have to reserve all of it.
LARGE = {"stack": "scsi/lvol", "disk_size": "100G"}


@pytest.mark.parametrize(
    ("keys", "backend"), [*itertools.product(KEYS, ["aio", "null"]), (LARGE, "null")], ids=str
)
def test_disks_are_served_as_asked_and_removed_without_trace(state_dir, keys, backend):
    spec = FleetSpec(vms=3, **keys)
    members = [
        Member(
            name=f"vm{index}",
            stack=spec.stack_of(index),
            disk=f"vm{index}",
            boot_disk=f"boot{index}" if spec.boot == "clone" else None,
            cpus=[0],
        )
        for index in range(spec.vms)
    ]
    state = FleetState(
        name="lab",
        id="12345678",
        folder=state_dir,
        uri="",
        rpc_socket=state_dir / "rpc.sock",
        accel="tcg",
        hugepages=False,
        target_cores=[0],
        members=members,
    )
    drive, image = state_dir / "drive", state_dir / "image"
    files.create_file(drive, fleet_storage.needed_bytes(spec))
    files.create_file(image, 8 * MIB)
    with running_target(state_dir) as running:
        target = running.client
        source = drive if backend == "aio" else files.size_of(drive)
        files.create_bdev(target, "drive", backend, 512, source)

        fleet_storage.serve(state, spec, ["drive"], image, force=False)

        for member in members:
            disk = disks.find(target, member.disk)
            assert f"{disk.bus}/{'lvol' if disk.pool else 'split'}" == member.stack
            assert (disk.size_bytes, disk.thin) == (spec.disk_size, spec.thin)
            if member.boot_disk:
                assert disks.find(target, member.boot_disk).size_bytes == 8 * MIB

        removal.check(state)
        removal.remove(state)

        assert (list(target.bdevs()), target.controllers()) == (["drive"], {})
        assert pools.list_pools(target) == []
    files.check_holds_no_data(drive)
