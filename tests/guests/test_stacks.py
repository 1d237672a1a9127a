"""A real guest on each baseline that needs only Debian's packages, and guests without cloud-init.

The kernel's stack is in tests/appliance/test_long.py, and SPDK's are in spdk_stacks.py.
"""

import os
import signal
import subprocess
import time
from pathlib import Path

import libvirt
import libvirt_qemu
import pytest

from penstock.baselines.common import ask_qemu
from penstock.fleets import lifecycle
from penstock.host import cgroups
from penstock.specs import FleetSpec, TargetSpec
from penstock.vm import fleet_state, guests
from penstock.vm.domains import QEMU_DISK_ALIAS

from .stack_checks import check_stack

pytestmark = pytest.mark.slow


def test_storage_daemon_serves_a_guest_under_a_cpu_limit(verify, leftovers):
    target_spec = TargetSpec(cpu_limit=50, block_size=4096)
    versions = check_stack("qsd/blk", target_spec, verify, leftovers, counts=False, vcpus=2)
    assert versions["qemu-storage-daemon"][0].isdigit()


@pytest.mark.parametrize("backend", ["aio", "null"])
def test_qemu_serves_its_own_guest(verify, leftovers, backend):
    check_stack("qemu/virtio-blk", TargetSpec(backend=backend), verify, leftovers)


def test_two_qemus_open_their_slices_of_one_file(monkeypatch, leftovers):
    def start_paused(defined, **_):
        for guest in defined:
            guest.domain.createWithFlags(libvirt.VIR_DOMAIN_START_PAUSED)

    monkeypatch.setattr(guests, "boot", start_paused)
    spec = FleetSpec(stack="qemu/virtio-blk", vms=2, disk_size="8MiB", setup="agent")
    with lifecycle.running_fleet("two", spec, TargetSpec()) as fleet:
        for index, guest in enumerate(fleet.guests):
            write = f'qemu-io -d {QEMU_DISK_ALIAS}/virtio-backend "write -P {index + 1} 0 8M"'
            libvirt_qemu.qemuMonitorCommand(guest.domain, write, 1)
        data = (fleet.state.folder / "storage.raw").read_bytes()
        assert (data.count(1, 0, 8 << 20), data.count(2, 8 << 20)) == (8 << 20, 8 << 20)
    assert leftovers() == []


def test_qemu_that_crashes_in_firmware_is_started_once_more_and_no_more(monkeypatch, leftovers):
    crashes, is_up = [], guests.Guest.is_up

    def crash(guest):
        crashes.append(ask_qemu(guest, "query-cpus-fast")[0]["thread-id"])
        os.kill(crashes[-1], signal.SIGABRT)
        while guest.domain.isActive():
            time.sleep(0.1)
        return is_up(guest)

    create = libvirt.virDomain.createWithFlags
    monkeypatch.setattr(
        libvirt.virDomain, "create", lambda domain: create(domain, libvirt.VIR_DOMAIN_START_PAUSED)
    )
    monkeypatch.setattr(guests.Guest, "is_up", crash)
    with pytest.raises(guests.GuestError, match="stopped while it was booting"):
        lifecycle.up("crash", FleetSpec(setup="agent"), TargetSpec(backend="null"))
    assert len(crashes) == 2 and leftovers() == []


def test_guest_without_cloud_init_has_cgroup_v1_and_is_set_up_again_after_a_reboot(leftovers):
    spec = FleetSpec(setup="agent", cgroup="v1")
    with lifecycle.running_fleet("lean", spec, TargetSpec(backend="null", cpu_limit=30)) as fleet:
        assert cgroups.show(fleet.state.cgroup).pids == [fleet.state.penstockd.pid]
        (guest,) = lifecycle.attach(fleet.state).guests
        guest.reboot()
        assert guest.run("hostname") == "lean-0\n"
        assert guest.run("ls", "/sys/class/net") == "lo\n"
        assert "/sys/fs/cgroup/blkio cgroup " in guest.run("cat", "/proc/mounts")
        assert guest.shell("ls /var/lib/cloud/instances 2>/dev/null || true") == ""
    assert leftovers() == []


def test_killed_run_on_a_baseline_goes_with_the_next_command(penstock_command, leftovers):
    flags = ["--stack=qsd/blk", "--cpu-limit=50%", "--setup=agent"]
    command = [penstock_command, "fleet", "up", "cut", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        assert any("Booting" in line for line in run.stderr)
        run.send_signal(signal.SIGKILL)
    state = fleet_state.load("cut")
    cgroups.confine(state.cgroup, state.baseline.pid, cpu_percent=50)
    # As if the kill had come between the daemon's start and the record of it.
    state.model_copy(update={"baseline": None}).save()

    lifecycle.sweep()

    assert not state.baseline.is_running() and leftovers() == []
    assert list(Path("/sys/fs/cgroup").glob(f"**/penstock-{state.cgroup}")) == []
