"""What takes too long for CI: logging in, and guests inside the appliance, emulated twice over."""

import json
import shlex

import pytest

from penstock import processes

from .machine import Drive, wait_for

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


@pytest.fixture(scope="module")
def machine(new_machine):
    """A machine whose first boot lost its power once the drive had been taken."""
    machine = new_machine([DRIVE], memory_mib=2048, timeout_s=TIMEOUT_S)
    machine.write_seed(USER_DATA)
    machine.power_on()
    wait_for("the fleet's turn", lambda: machine.setup().get("step", "").startswith("Defining"))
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
        wait_for(
            command,
            lambda s=show: (
                (now := machine.sh(s).split())[1] == "running" and int(now[0]) not in pids
            ),
        )
        pids.add(machine.rpc("framework_get_reactors")["pid"])
        machine.sh("penstock-perf vhost --blk /run/penstock/data -w verify -q 4 --timeout 300 -t 1")
        restarts = machine.sh("systemctl show --value -p NRestarts penstockd")
        assert int(restarts) == ("KILL" in command)
    machine.cut_power()


def test_fleet_guest_is_limited_and_verifies_its_lvol(machine):
    assert "riops=50 wiops=50" in in_guest(machine, "cat /sys/fs/cgroup/penstock/io.max")
    verify(machine, fleet_disk(machine))
    assert machine.sh(f"{VIRSH} net-list --name").strip() == ""


def test_guest_started_by_virsh_verifies_an_lvol_of_the_user_data(machine):
    machine.sh(f"{VIRSH} destroy fleet-0")
    machine.penstock("disk", "attach", "data", "fleet-0", "--connect", "qemu:///system")
    machine.sh(f"{VIRSH} start fleet-0")
    ping = f"""{VIRSH} qemu-agent-command fleet-0 '{{"execute": "guest-ping"}}' || ! sleep 5"""
    wait_for("the guest", lambda: machine.call("sh", ping)[0] == 0, TIMEOUT_S)
    verify(machine, "data")


def test_fleet_its_limit_and_its_data_are_back_after_a_reboot(machine):
    machine.shut_down("reboot")
    assert machine.boot(uefi=True) == []
    assert "riops=50 wiops=50" in in_guest(machine, "cat /sys/fs/cgroup/penstock/io.max")
    for serial in ("data", fleet_disk(machine)):
        verify(machine, serial, "--verify_only")
