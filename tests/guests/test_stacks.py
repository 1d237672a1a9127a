"""A real guest on each baseline that needs only Debian's packages, and guests without cloud-init.

The kernel's stack is in tests/appliance/test_long.py, and SPDK's are in spdk_stacks.py.
"""

import signal
import subprocess
from pathlib import Path

import pytest

from penstock import fleet_state, fleets, host_cgroups
from penstock.specs import FleetSpec, TargetSpec

from .stack_checks import check_stack

pytestmark = pytest.mark.slow


def test_storage_daemon_serves_a_guest_under_a_cpu_limit(verify, leftovers):
    target_spec = TargetSpec(cpu_limit=50, block_size=4096)
    versions = check_stack("qsd/blk", target_spec, verify, leftovers, counts=False, vcpus=2)
    assert versions["qemu-storage-daemon"][0].isdigit()


@pytest.mark.parametrize("backend", ["aio", "null"])
def test_qemu_serves_its_own_guest(verify, leftovers, backend):
    check_stack("qemu/virtio-blk", TargetSpec(backend=backend), verify, leftovers)


def test_guest_without_cloud_init_has_cgroup_v1_and_is_set_up_again_after_a_reboot(leftovers):
    spec = FleetSpec(setup="agent", cgroup="v1")
    with fleets.running_fleet("lean", spec, TargetSpec(backend="null", cpu_limit=30)) as fleet:
        assert host_cgroups.show(fleet.state.cgroup).pids == [fleet.state.penstockd.pid]
        (guest,) = fleets.attach(fleet.state).guests
        guest.reboot()
        assert guest.run("hostname") == "lean-0\n"
        assert "10.0.2.15" in guest.run("ip", "address")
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
    host_cgroups.confine(state.cgroup, state.baseline.pid, cpu_percent=50)
    # As if the kill had come between the daemon's start and the record of it.
    state.model_copy(update={"baseline": None}).save()

    fleets.sweep()

    assert not state.baseline.is_running() and leftovers() == []
    assert list(Path("/sys/fs/cgroup").glob(f"**/penstock-{state.cgroup}")) == []
