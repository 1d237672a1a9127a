"""What takes too long for CI: logging in, and guests under the appliance's own KVM."""

import json
import shlex

import pytest

from penstock.util import processes

from ..framework.waiting import wait_until
from .machine import DEADLINE_S, Drive

pytestmark = pytest.mark.slow

DRIVE = Drive("NESTED", ((256, 512), (256, 4096)))
VIRSH = "virsh -c qemu:///system"
TIMEOUT_S = 3600

USER_DATA = """
penstock:
  hugepages: 512MiB
  drives: [{name: nvme0, serial: NESTED}]
  pools: [{name: fast, bdev: nvme0n2}]
  disks: [{name: data, pool: fast, size: 64MiB}]
  fleet: {bdev: nvme0n1, stack: blk/lvol, disk_size: 64MiB, boot_timeout: 1h}
  limits: {iops: 50}
"""
FIO = "fio --name=verify --direct=1 --ioengine=libaio --iodepth=8 --rw=randwrite --bs=16k \
--size=4m --verify=crc32c --verify_state_save=0 --output-format=json"

KERNEL_PLAN = """
name = "lio"
[target]
path = "/dev/nvme0n1"
cpu_limit = "80%"
[fleet]
stack = "kernel/vhost-scsi"
disk_size = "64MiB"
setup = "agent"
boot_timeout = "1h"
[load]
pattern = "randrw"
queue_depth = 4
runtime = "20s"
"""
# All that a fleet on the kernel's stack makes, beside things of the same kinds that are not its.
HOLDINGS = f"""
cd /sys/kernel/config/target; ls -d core/*/* vhost/*
losetup -n -O NAME,BACK-FILE; cat /proc/partitions; ls -d /sys/fs/cgroup/penstock*
{VIRSH} list --all --name; ls /var/tmp/penstock-0
"""
USERS_OWN = """
set -e; modprobe -a vhost_scsi loop
mountpoint -q /sys/kernel/config || mount -t configfs configfs /sys/kernel/config
cd /sys/kernel/config/target; mkdir -p core/rd_mcp_0/mine vhost/naa.5001405000000001
truncate -s 1M /root/mine; losetup -f /root/mine
mkdir -p /sys/fs/cgroup/penstock-mine; mkdir -p -m 711 /var/tmp/penstock-0
"""


@pytest.fixture(scope="module")
def machine(new_machine):
    """A machine whose first boot lost its power once the drive had been taken."""
    machine = new_machine([DRIVE], memory_mib=2048, timeout_s=TIMEOUT_S)
    machine.write_seed(USER_DATA)
    machine.power_on()
    wait_until(
        lambda: machine.setup().get("step", "").startswith("Defining"),
        "the fleet's turn",
        DEADLINE_S,
    )
    machine.cut_power()
    assert machine.boot() == []
    return machine


def in_guest(machine, script):
    return machine.call("in_guest", "fleet-0", script)


def verify(machine, serial, *flags):
    """Run fio on a disk in the guest, and see its I/O pass through the NVMe driver."""
    before = machine.rpc("penstock_nvme_get_stats", name="nvme0")
    disk = f"$(disk-by-serial {shlex.quote(serial)} | cut -d' ' -f1)"
    (job,) = json.loads(in_guest(machine, f"{FIO} --filename={disk} {' '.join(flags)}"))["jobs"]
    assert job["error"] == 0 and job["read"]["io_bytes"] == 4 << 20
    after = machine.rpc("penstock_nvme_get_stats", name="nvme0")
    assert after["commands"] >= before["commands"] + 256


def fleet_disk(machine):
    (fleet,) = json.loads(machine.penstock("fleet", "list", "--json"))
    assert fleet["hugepages"] and fleet["status"] == {"fleet-0": "running"}
    return fleet["members"][0]["disk"]


def test_user_data_can_open_ssh_and_run_commands(new_machine, tmp_path):
    processes.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "key")
    machine = new_machine([])
    public = (tmp_path / "key.pub").read_text().strip()
    machine.write_seed(f"ssh_authorized_keys: [{json.dumps(public)}]\nruncmd: [touch /run/ran]\n")
    assert machine.boot() == []
    assert machine.sh("systemctl is-system-running --wait").strip() == "running"
    assert machine.call("exists", "/run/ran")
    machine.sh(f"umask 077; printf %s {shlex.quote((tmp_path / 'key').read_text())} >/run/key")
    ssh = "ssh -q -o StrictHostKeyChecking=no -i /run/key admin@127.0.0.1"
    assert "ready" in machine.sh(f"{ssh} sudo penstock appliance status")
    machine.cut_power()


def test_systemctl_reload_upgrades_and_a_crash_restarts(new_machine):
    machine = new_machine([DRIVE], memory_mib=2048)
    machine.write_seed(USER_DATA.split("  fleet:")[0])
    assert machine.boot() == []
    pids = set()
    for command in ("true", "systemctl reload penstockd", "systemctl kill -s KILL penstockd"):
        machine.sh(command)
        show = "systemctl show --value -p MainPID -p SubState penstockd"
        wait_until(
            lambda s=show: (
                (now := machine.sh(s).split())[1] == "running" and int(now[0]) not in pids
            ),
            command,
            DEADLINE_S,
        )
        pids.add(machine.rpc("framework_get_reactors")["pid"])
        machine.sh("penstock-perf vhost --blk /run/penstock/data -w verify -q 4 --timeout 300 -t 1")
        restarts = machine.sh("systemctl show --value -p NRestarts penstockd")
        assert int(restarts) == ("KILL" in command)
    machine.cut_power()


@pytest.fixture(scope="class")
def host(new_machine):
    """A machine that leaves its drive to the kernel."""
    machine = new_machine([DRIVE], memory_mib=2048, timeout_s=TIMEOUT_S)
    machine.cores = 2
    machine.write_seed("penstock: {hugepages: 256MiB}\n")
    assert machine.boot(network=False) == []
    yield machine
    machine.cut_power()


class TestKernelVhostScsi:
    def test_plan_runs_on_a_partition_with_its_worker_confined(self, host):
        partitions = host.sh("cat /proc/partitions")
        host.sh(f"printf %s {shlex.quote(KERNEL_PLAN)} >/root/plan.toml")
        run = host.call("start", "sh", "penstock run /root/plan.toml -o /root/out")
        limit = "cd /sys/fs/cgroup/penstock-lio-* && grep . cgroup.procs && cat cpu.max"

        def is_confined():
            assert not host.call("is_done", run), host.call("finish", run)[1]
            return host.call("sh", f"sleep 5; {limit}")[0] == 0

        wait_until(is_confined, "the worker's cgroup", TIMEOUT_S)
        worker, *quota = host.sh(limit).split()
        status = host.sh(f"cat /proc/{worker}/status")
        assert quota == ["80000", "100000"]
        assert "Name:\tvhost-" in status and "Cpus_allowed_list:\t0\n" in status
        assert "nvme0n1p1" in host.sh("cat /proc/partitions")
        exit_status, output = host.call("finish", run)
        print(output)

        assert exit_status == 0
        results = json.loads(host.call("read", "/root/out/results.json"))
        ((sample,),) = (case["samples"] for case in results["cases"])
        assert sample["stack"] == "kernel/vhost-scsi"
        assert sample["target_ios"] >= sample["read"]["ios"] + sample["write"]["ios"]
        assert "<svg" in (page := host.call("read", "/root/out/report.html")) or "svg+xml" in page
        with host.file(DRIVE).open("rb") as drive:
            assert drive.read(64 << 20).strip(b"\0") and not drive.read().strip(b"\0")
        assert host.sh("cat /proc/partitions") == partitions
        assert host.sh("ls /sys/kernel/config/target/core").split() == ["alua"]
        assert host.call("sh", "ls -d /sys/fs/cgroup/penstock-*")[0] != 0

    @pytest.mark.parametrize("backend", ["aio", "null"])
    def test_killed_fleet_goes_with_the_next_command_and_nothing_else_does(self, host, backend):
        host.sh(USERS_OWN)
        before = host.sh(HOLDINGS)
        flags = f"--stack kernel/vhost-scsi -n 2 --backend {backend} --setup agent"
        host.sh(
            f"penstock fleet up cut {flags} >/root/log 2>&1 & "
            f"until {VIRSH} list --name | grep -q cut-1; do "
            "kill -0 $! || { cat /root/log; exit 1; }; sleep 3; done; kill -9 $!; wait $! || true"
        )
        during = host.sh(HOLDINGS)
        assert during.count("vhost/naa.") == 3
        assert during.count("storage.raw") == (2 if backend == "aio" else 0)

        host.penstock("fleet", "list")

        assert host.sh(HOLDINGS) == before


def test_fleet_guest_is_limited_and_verifies_its_lvol(machine):
    assert "riops=50 wiops=50" in in_guest(machine, "cat /sys/fs/cgroup/penstock/io.max")
    verify(machine, fleet_disk(machine))
    assert machine.sh(f"{VIRSH} net-list --name").strip() == ""


def test_guest_started_by_virsh_verifies_an_lvol_of_the_user_data(machine):
    machine.sh(f"{VIRSH} destroy fleet-0")
    machine.penstock("disk", "attach", "data", "fleet-0", "--connect", "qemu:///system")
    machine.sh(f"{VIRSH} start fleet-0")
    ping = f"""{VIRSH} qemu-agent-command fleet-0 '{{"execute": "guest-ping"}}' || ! sleep 5"""
    wait_until(lambda: machine.call("sh", ping)[0] == 0, "the guest", TIMEOUT_S)
    verify(machine, "data")


def test_fleet_its_limit_and_its_data_are_back_after_a_reboot(machine):
    machine.shut_down("reboot")
    assert machine.boot(uefi=True) == []
    assert "riops=50 wiops=50" in in_guest(machine, "cat /sys/fs/cgroup/penstock/io.max")
    for serial in ("data", fleet_disk(machine)):
        verify(machine, serial, "--verify_only")
