"""What a guest stores over blk and over scsi comes back, through fio and ext4.

The guest is a fleet's, on real hugepages and on a target that the user runs.
"""

import hashlib
import re
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from tests.framework.hugepages import hugepages_reserved

from penstock.fleets import lifecycle
from penstock.specs import FleetSpec, TargetSpec
from penstock.storage import disks, files
from penstock.target import running_target
from penstock.util.units import KIB, MIB
from penstock.vm import attachments, guest_limits
from penstock.vm.guests import Guest, GuestError

from .lab import BUSES, DISK_BYTES

pytestmark = pytest.mark.hugepage_pool

SPEC = FleetSpec(stack="scsi/split", vcpus=2, disk_size=DISK_BYTES, memory_backing="hugepages")


@pytest.fixture(scope="module")
def target(state_dir):
    """It has two splits of one file: the first for blk, and the second for the fleet."""
    file = state_dir / "drive.raw"
    files.create_file(file, len(BUSES) * DISK_BYTES)
    with running_target(state_dir) as target:
        files.create_bdev(target.client, "drive", "aio", 512, file)
        target.client.call("bdev_split_create", base_bdev="drive", split_count=len(BUSES))
        yield target


@pytest.fixture(scope="module")
def fleet(target, state_dir):
    client = target.client
    disks.create_on_bdev(client, "blk", "drivep0")
    for bus in BUSES:
        on_file = {"path": state_dir / f"{bus}-4k.raw", "size_bytes": 32 * MIB, "backend": "uring"}
        disks.create(client, f"{bus}-4k", block_size=4096, bus=bus, **on_file)
        in_memory = {"size_bytes": MIB, "backend": "malloc"}
        disks.create(client, f"{bus}-ro", readonly=True, bus=bus, **in_memory)
    mine = disks.list_disks(client)
    before = client.bdevs().keys(), client.controllers().keys()
    users = TargetSpec(rpc_socket=client.rpc_socket, bdev="drivep1")
    with hugepages_reserved(SPEC.memory), lifecycle.running_fleet("data", SPEC, users) as fleet:
        for disk in mine:
            assert attachments.attach(client, fleet.connection, disk.name, "data-0")
        yield fleet
    after = client.bdevs().keys(), client.controllers().keys()
    assert after == before, "the fleet must leave the target as it was"
    assert [disk.name for disk in disks.list_disks(client)] == [disk.name for disk in mine]


@dataclass
class Vm:
    guest: Guest
    serial: str
    backing_file: Path
    index: int

    @property
    def device(self):
        return self.guest.find_disk(self.serial).path

    def digest_on_host(self, index):
        with self.backing_file.open("rb") as file:
            file.seek(index * DISK_BYTES)
            return hashlib.md5(file.read(DISK_BYTES)).hexdigest()

    def allocated_bytes(self):
        return self.backing_file.stat().st_blocks * 512


@pytest.fixture(params=BUSES)
def vm(request, fleet, state_dir):
    index = BUSES.index(request.param)
    serial = ["blk", fleet.state.members[0].disk][index]
    return Vm(fleet.guests[0], serial, state_dir / "drive.raw", index)


def test_target_maps_the_guests_memory_from_hugepages(fleet, target):
    status = Path(f"/proc/{target.process.pid}/smaps").read_text()
    sizes_kib = [
        int(size)
        for size, page in re.findall(r"^Size: +(\d+) kB\nKernelPageSize: +(\d+) kB", status, re.M)
        if page == "2048"
    ]

    assert fleet.state.hugepages
    assert sum(sizes_kib) * 1024 >= SPEC.vms * SPEC.memory


@pytest.mark.parametrize("bus", BUSES)
def test_disk_with_4096_byte_blocks_verifies(fleet, verify, bus):
    guest = fleet.guests[0]
    device = guest.find_disk(f"{bus}-4k").path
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


@pytest.mark.parametrize("bus", BUSES)
def test_readonly_disk_is_readonly_in_the_guest(fleet, bus):
    guest = fleet.guests[0]

    assert guest.run("blockdev", "--getro", guest.find_disk(f"{bus}-ro").path).strip() == "1"


def test_disk_is_found_by_serial_on_its_bus_with_its_size(vm):
    assert vm.device.startswith(["/dev/vd", "/dev/sd"][vm.index])
    assert int(vm.guest.run("blockdev", "--getsize64", vm.device)) == DISK_BYTES


def test_every_size_from_512_bytes_to_4_mib_verifies(vm, verify):
    sizes = [512 << shift for shift in range(14)]
    options = []
    for size in sizes:
        span = min(max(64 * size, 128 * KIB), 16 * MIB)
        options += [f"--name={size}", "--stonewall", f"--bs={size}", f"--size={span}"]
    options += ["--name=mixed", "--stonewall", "--bsrange=512-1m", "--size=16m"]

    jobs = verify(vm.guest, vm.device, *options)

    assert [job["jobname"] for job in jobs] == [*map(str, sizes), "mixed"]
    assert all(job["read"]["io_bytes"] == job["write"]["io_bytes"] for job in jobs)


def test_each_vcpu_has_a_queue_and_both_carry_verified_io(vm, verify):
    device = vm.device
    assert vm.guest.shell('ls "/sys/block/${1##*/}/mq"', device).split() == ["0", "1"]
    options = ["--bs=4k", "--size=2m"]
    for cpu in (0, 1):
        options += [f"--name=cpu{cpu}", f"--cpus_allowed={cpu}", f"--offset={cpu * 2}m"]

    jobs = verify(vm.guest, device, *options)

    assert [job["read"]["io_bytes"] for job in jobs] == [2 * MIB, 2 * MIB]


def test_filling_a_disk_lands_in_its_own_split_and_no_further(vm):
    neighbour = vm.digest_on_host(1 - vm.index)

    digest = vm.guest.shell(
        """
        yes "$2" | head -c 1M >/run/pattern
        yes /run/pattern | head -n 64 | xargs cat | dd of="$1" bs=1M iflag=fullblock oflag=direct
        dd if="$1" bs=1M iflag=direct | md5sum
        """,
        vm.device,
        vm.serial,
    ).split()[0]

    written = (f"{vm.serial}\n".encode() * MIB)[:MIB] * 64
    assert digest == hashlib.md5(written).hexdigest() == vm.digest_on_host(vm.index)
    assert vm.digest_on_host(1 - vm.index) == neighbour


def test_ext4_is_filled_trimmed_remounted_and_checks_clean(vm):
    device = vm.device
    digest = vm.guest.shell(
        """
        mkfs.ext4 -qF -m 0 "$1"
        mount "$1" /mnt
        cp /usr/bin/fio /mnt/kept
        dd if=/dev/zero of=/mnt/filler bs=1M 2>&1 | grep -q 'No space left'
        sync
        md5sum </usr/bin/fio
        """,
        device,
    )
    full_bytes = vm.allocated_bytes()

    vm.guest.shell("rm /mnt/filler; sync; fstrim /mnt; umount /mnt")

    assert full_bytes - vm.allocated_bytes() > 40 * MIB
    assert vm.guest.shell('mount "$1" /mnt; md5sum </mnt/kept; umount /mnt', device) == digest
    assert "Pass 5" in vm.guest.run("e2fsck", "-fn", device)


def test_limit_reads_back_and_can_be_lifted(fleet):
    guest = fleet.guests[0]
    disk = guest.find_disk(fleet.state.members[0].disk)
    guest_limits.create(guest)

    guest_limits.set_iops_limit(guest, disk, 1234)
    assert "riops=1234 wiops=1234" in guest.run(
        "cat", f"/sys/fs/cgroup/{guest_limits.GROUP}/io.max"
    )

    guest_limits.set_iops_limit(guest, disk, None)
    assert guest_limits.change_limits(guest, disk, {}) == guest_limits.Rates()


def test_failed_command_names_the_guest_and_shows_its_output(fleet):
    with pytest.raises(GuestError, match=r"data-0: sh failed \(3\):\s+\$\(no\) such"):
        fleet.guests[0].shell('echo "$1" >&2; exit 3', "$(no) such")


def test_vcpus_are_pinned(fleet):
    for guest, member in zip(fleet.guests, fleet.state.members, strict=True):
        allowed = [[n for n, on in enumerate(cpus) if on] for cpus in guest.domain.vcpus()[1]]
        assert allowed == [[cpu] for cpu in member.cpus]


def test_target_sleeps_while_its_guests_are_idle(fleet, target):
    def activity():
        """Context switches, and clock ticks of CPU, which a thread that spins would run up."""
        process = Path(f"/proc/{target.process.pid}")
        switches = sum(
            int(line.split()[1])
            for status in process.glob("task/*/status")
            for line in status.read_text().splitlines()
            if "ctxt_switches" in line
        )
        return switches, sum(map(int, (process / "stat").read_text().split()[13:15]))

    assert all(disk.connected for disk in disks.list_disks(fleet.target))
    time.sleep(1)
    switches, ticks = activity()
    time.sleep(5)

    assert activity()[0] - switches < 100
    assert activity()[1] - ticks < 5
