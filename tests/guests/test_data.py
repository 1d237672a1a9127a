"""What a guest stores over blk and over scsi comes back, through fio, ext4 and a reboot."""

import hashlib
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from penstock import cgroups, fleets
from penstock.guests import Guest, GuestError
from penstock.specs import FleetSpec, TargetSpec
from penstock.units import KIB, MIB

DISK_BYTES = 64 * MIB
BUSES = ["blk", "scsi"]


@pytest.fixture(scope="module")
def fleet(state_dir):
    spec = FleetSpec(vms=2, mix=[f"{bus}/split" for bus in BUSES], vcpus=2, disk_size=DISK_BYTES)
    with fleets.running_fleet("data", spec, TargetSpec()) as fleet:
        yield fleet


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
def vm(request, fleet):
    index = BUSES.index(request.param)
    serial = fleet.state.members[index].disk
    return Vm(fleet.guests[index], serial, fleet.state.folder / "storage.raw", index)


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
    cgroups.create(guest)

    cgroups.set_iops_limit(guest, disk, 1234)
    assert "riops=1234 wiops=1234" in guest.run("cat", f"/sys/fs/cgroup/{cgroups.GROUP}/io.max")

    cgroups.set_iops_limit(guest, disk, None)
    assert cgroups.iops_limits(guest, disk) == (None, None)


def test_failed_command_names_the_guest_and_shows_its_output(fleet):
    with pytest.raises(GuestError, match=r"data-0: sh failed \(3\):\s+\$\(no\) such"):
        fleet.guests[0].shell('echo "$1" >&2; exit 3', "$(no) such")


def test_vcpus_are_pinned(fleet):
    for guest, member in zip(fleet.guests, fleet.state.members, strict=True):
        allowed = [[n for n, on in enumerate(cpus) if on] for cpus in guest.domain.vcpus()[1]]
        assert allowed == [[cpu] for cpu in member.cpus]


def test_target_sleeps_while_its_guests_are_idle(fleet):
    def activity():
        """Context switches, and clock ticks of CPU, which a thread that spins would run up."""
        process = Path(f"/proc/{fleet.state.penstockd.pid}")
        switches = sum(
            int(line.split()[1])
            for status in process.glob("task/*/status")
            for line in status.read_text().splitlines()
            if "ctxt_switches" in line
        )
        return switches, sum(map(int, (process / "stat").read_text().split()[13:15]))

    assert all(controller["sessions"] for controller in fleet.target.controllers().values())
    time.sleep(1)
    switches, ticks = activity()
    time.sleep(5)

    assert activity()[0] - switches < 100
    assert activity()[1] - ticks < 5


def test_guest_reboots_and_goes_on(vm, verify):
    job = ["--name=kept", "--bs=64k", "--size=8m"]
    verify(vm.guest, vm.device, *job)
    boot_id = vm.guest.run("cat", "/proc/sys/kernel/random/boot_id")

    vm.guest.reboot()

    assert vm.guest.run("cat", "/proc/sys/kernel/random/boot_id") != boot_id
    kept, fresh = verify(
        vm.guest, vm.device, *job, "--verify_only", "--name=new", "--offset=8m", "--size=1m"
    )
    assert (kept["read"]["io_bytes"], fresh["read"]["io_bytes"]) == (8 * MIB, MIB)
