"""Guests on real hugepages, with 4096-byte blocks, from a target that the user runs."""

import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from penstock import fleets, host, storage
from penstock.specs import FleetSpec, TargetSpec
from penstock.target import running_target
from penstock.units import MIB

SPEC = FleetSpec(
    vms=2, mix=["blk/split", "scsi/split"], disk_size="32M", memory_backing="hugepages"
)


@contextmanager
def hugepages_reserved(needed_bytes):
    """Grow the pool if it is too small, and put its size back afterwards."""

    def resize(pages):
        sudo = [] if os.geteuid() == 0 else ["sudo", "--non-interactive"]
        subprocess.run([*sudo, "/sbin/sysctl", "-q", f"vm.nr_hugepages={pages}"], check=True)

    missing = (needed_bytes - host.free_hugepage_bytes()) // host.HUGEPAGE_BYTES
    if missing <= 0:
        yield
        return
    before = int(Path("/proc/sys/vm/nr_hugepages").read_text())
    resize(before + missing)
    try:
        yield
    finally:
        resize(before)


@pytest.fixture(scope="module")
def target(state_dir):
    file = state_dir / "drive.raw"
    storage.create_file(file, SPEC.vms * SPEC.disk_size)
    with running_target(state_dir) as target:
        storage.create_bdev(target.client, "drive", "uring", 4096, file)
        yield target


@pytest.fixture(scope="module")
def fleet(target):
    users = TargetSpec(rpc_socket=target.client.rpc_socket, bdev="drive")
    with (
        hugepages_reserved(SPEC.vms * SPEC.memory),
        fleets.running_fleet("huge", SPEC, users) as fleet,
    ):
        yield fleet
    assert list(target.client.bdevs()) == ["drive"], "the fleet must leave the target as it was"
    assert not target.client.controllers()


def test_target_maps_the_guests_memory_from_hugepages(fleet, target):
    status = Path(f"/proc/{target.process.pid}/smaps").read_text()
    sizes_kib = [
        int(size)
        for size, page in re.findall(r"^Size: +(\d+) kB\nKernelPageSize: +(\d+) kB", status, re.M)
        if page == "2048"
    ]

    assert fleet.state.hugepages
    assert sum(sizes_kib) * 1024 >= SPEC.vms * SPEC.memory


@pytest.mark.parametrize("index", [0, 1], ids=["blk", "scsi"])
def test_disk_with_4096_byte_blocks_verifies(fleet, verify, index):
    guest = fleet.guests[index]
    device = guest.find_disk(fleet.state.members[index].disk).path
    geometry = guest.run("blockdev", "--getss", "--getsize64", device).split()
    assert geometry == ["4096", str(32 * MIB)]

    small, large = verify(
        guest,
        device,
        *("--name=small", "--bs=4k", "--size=1m", "--offset=31m"),
        *("--name=large", "--stonewall", "--bsrange=4k-4m", "--size=32m"),
    )

    assert small["read"]["io_bytes"] == MIB
    assert large["read"]["io_bytes"] == large["write"]["io_bytes"]
