"""The packaged service under systemd: what it waits for, and all its storage as its own user.

The tests share one machine and run in the order of this file. Linux's NVMe-oF target and a Ceph
cluster run inside it, the latter from the host's programs.
"""

import json
import shlex
import sys

import pytest

from ..framework.waiting import wait_until
from .machine import DEADLINE_S, HERE, MIB, Drive, Machine

pytestmark = [pytest.mark.slow, pytest.mark.appliance]

USER_DATA = """
penstock:
  hugepages: 128MiB
  drives: [{name: a, serial: DRIVE}]
  pools: [{name: fast, bdev: an1, cluster_size: 1MiB}]
  disks: [{name: local, pool: fast, size: 8MiB}]
"""
QEMU_USER = "libvirt-qemu"
NQN = "nqn.2026-01.example:far"
NVMET = f"""
modprobe nvmet-tcp
mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
truncate -s 8M /srv/far.raw
cd /sys/kernel/config/nvmet
mkdir -p subsystems/{NQN}/namespaces/1 ports/1
(cd subsystems/{NQN} && echo 1 >attr_allow_any_host && cd namespaces/1 &&
    printf /srv/far.raw >device_path && echo 6ba7b810-9dad-41d1-80b4-00c04fd430c8 >device_uuid &&
    echo 1 >enable)
cd ports/1
echo tcp >addr_trtype; echo ipv4 >addr_adrfam; echo 127.0.0.1 >addr_traddr; echo 4420 >addr_trsvcid
ln -s /sys/kernel/config/nvmet/subsystems/{NQN} subsystems
"""
# Each stands for something slow at boot. It ends once the target is ready, or after half a minute,
# so a target that does not wait for it starts first.
SLOW_UNIT = """
[Unit]
Before={target}
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=-timeout 30 sh -c 'until [ -S /run/penstock/rpc.sock ]; do sleep 1; done'
ExecStart={then}
[Install]
WantedBy={target}
"""
CLUSTER = """
import json, pathlib, time
from tests.framework.ceph_cluster import Cluster
with Cluster() as cluster:
    found = cluster.options() | {"image": cluster.new_image(8 << 20)}
    pathlib.Path("/tmp/cluster.json").write_text(json.dumps(found))
    while pathlib.Path("/tmp/cluster.json").exists():
        time.sleep(1)
"""


class SharingMachine(Machine):
    """It can mount the host's files, read-only."""

    def start(self, options):
        share = "local,mount_tag=host,security_model=none,multidevs=remap,path=/,readonly=on"
        super().start([*options, ("-virtfs", share)])


@pytest.fixture(scope="module")
def machine(new_machine):
    machine = new_machine([Drive("DRIVE", ((64, 512),))], memory_mib=2048, kind=SharingMachine)
    machine.write_seed(USER_DATA)
    assert machine.boot() == []
    return machine


def put(machine, path, text):
    machine.sh(f"printf %s {shlex.quote(text)} >{path}")


def show(machine, unit, name):
    return machine.sh(f"systemctl show --value -p {name} {unit}").strip()


def user_of(machine, unit="penstockd"):
    return machine.sh(f"stat -c %U /proc/{show(machine, unit, 'MainPID')}").strip()


def verify(disk, user=QEMU_USER, seconds=1):
    """A command that does verified I/O as a user who is in no group of ours."""
    become = f"setpriv --reuid {user} --regid nogroup --clear-groups"
    flags = f"-w verify -q 4 -t {seconds} --timeout 300"
    return f"{become} penstock-perf vhost --blk /run/penstock/{disk} {flags}"


def create(machine, disk, *flags):
    machine.penstock("disk", "create", disk, *flags)
    admit_qemu(machine, disk)


def admit_qemu(machine, disk):
    """Let QEMU's user open a disk's socket, as `penstock disk attach` does."""
    uid = int(machine.sh(f"id -u {QEMU_USER}"))
    machine.rpc("penstock_vhost_set_socket_access", ctrlr=disk, uid=uid)


def sessions(machine, disk):
    return machine.rpc("vhost_get_controllers", name=disk)[0]["sessions"]


def await_idle(machine):
    wait_until(
        lambda: not any(each["sessions"] for each in machine.rpc("vhost_get_controllers")),
        "the guests to leave",
        DEADLINE_S,
    )


def test_host_with_local_disks_does_not_wait_for_the_network(machine):
    assert user_of(machine) == "root"
    assert show(machine, "penstock-wait-online", "ActiveState") == "active"
    assert show(machine, "network-online.target", "ActiveState") == "inactive"
    assert "network-online" not in show(machine, "penstockd", "After")


def test_switch_is_undone_if_the_user_cannot_open_a_disk(machine):
    create(machine, "file", "--path", "/srv/file.raw", "--size", "8M")
    refusal = machine.penstock("service", "run-as", "penstock", status=1)
    assert "stays with user root" in refusal and "/srv/file.raw" in refusal
    assert user_of(machine) == "root"
    machine.sh(verify("file"))


def test_switch_leaves_no_privilege(machine):
    machine.sh("chown penstock /srv/file.raw && systemctl start penstock-metrics")
    await_idle(machine)
    machine.penstock("service", "run-as", "penstock")
    assert user_of(machine) == "penstock"
    lines = machine.call("read", f"/proc/{show(machine, 'penstockd', 'MainPID')}/status")
    status = dict(line.split(":", 1) for line in lines.splitlines())
    assert [int(status[name], 16) for name in ("CapPrm", "CapBnd", "NoNewPrivs")] == [0, 0, 1]
    machine.sh("truncate -s 1M /srv/roots.raw && chmod 600 /srv/roots.raw")
    refusal = machine.penstock("disk", "create", "roots", "--path", "/srv/roots.raw", status=1)
    assert "Permission denied" in refusal


def test_metrics_follow_the_switch(machine):
    script = "from urllib.request import *; print(urlopen('http://127.0.0.1:9747/metrics').read())"
    wait_until(
        lambda: "penstock_up 1" in machine.call("sh", f'python3 -c "{script}"')[1],
        "the metrics",
        DEADLINE_S,
    )
    assert user_of(machine, "penstock-metrics") == "penstock"
    machine.sh("systemctl disable --now penstock-metrics")


def test_drive_takes_data_straight_from_pinned_memory(machine):
    steps = [{"do": "write", "offset": 0, "size": MIB, "seed": 1}]
    machine.call("through_vhost", "local", steps)  # The volume's own I/O is copied.
    before = machine.rpc("penstock_nvme_get_stats", name="a")
    reads = [{"do": "read", "offset": 0, "size": 4096}] * 200
    assert len(set(machine.call("through_vhost", "local", reads))) == 1
    after = machine.rpc("penstock_nvme_get_stats", name="a")
    commands, copied = (after[key] - before[key] for key in ("commands", "bounced_commands"))
    assert commands - copied >= len(reads)
    machine.rpc("penstock_vhost_set_pinning", ctrlr="local", mode="auto")
    journal = machine.sh("journalctl -u penstockd _UID=$(id -u penstock)")
    assert "DMA memory is on hugepages" in journal


def test_only_qemus_user_reaches_a_disk_also_after_a_crash(machine):
    pid = show(machine, "penstockd", "MainPID")
    machine.sh(f"kill -9 {pid}")
    wait_until(lambda: show(machine, "penstockd", "MainPID") not in (pid, "0"), "it", DEADLINE_S)
    wait_until(lambda: show(machine, "penstockd", "SubState") == "running", "it", DEADLINE_S)
    machine.sh(verify("local"))
    status, output = machine.call("sh", verify("local", "nobody"))
    assert status and "Permission denied" in output


def test_linuxs_nvme_over_tcp_target_is_reached(machine):
    put(machine, "/root/nvmet", NVMET)
    machine.sh("sh -e /root/nvmet")
    where = {"trtype": "TCP", "traddr": "127.0.0.1", "trsvcid": "4420", "subnqn": NQN}
    assert machine.rpc("bdev_nvme_attach_controller", name="far", **where) == ["farn1"]
    create(machine, "remote", "--bdev", "farn1")
    machine.sh(verify("remote"))
    assert machine.sh("tr -d '\\0' </srv/far.raw | wc -c").strip() != "0"


def test_reload_keeps_a_guest_and_the_user(machine):
    job = machine.call("start", "sh", f"echo $$ >/run/load; exec {verify('local', seconds=3000)}")
    wait_until(lambda: sessions(machine, "local"), "the guest", DEADLINE_S)
    assert "stop those guests" in machine.penstock("service", "run-as", "root", status=1)
    pid = show(machine, "penstockd", "MainPID")
    # On a busy host an upgrade may run out of time, which changes nothing.
    wait_until(lambda: machine.call("sh", "systemctl reload penstockd")[0] == 0, "it", DEADLINE_S)
    assert show(machine, "penstockd", "MainPID") != pid
    assert user_of(machine) == "penstock"
    # The target judges each guest by its process, which is another user's.
    (local,) = machine.rpc("vhost_get_controllers", name="local")
    assert local["backend_specific"]["block"]["data_path_reason"].startswith("penstock-perf")
    machine.sh("kill $(cat /run/load)")
    status, output = machine.call("finish", job)
    assert status == 130, output
    machine.sh(verify("remote"))


def test_root_exports_and_imports_qcow2(machine):
    steps = [{"do": "write", "offset": 0, "size": MIB, "seed": 2}]
    read = {"do": "read", "offset": 0, "size": MIB}
    written = machine.call("through_vhost", "local", [*steps, read])
    machine.penstock("disk", "export", "local", "/srv/local.qcow2")
    machine.penstock("disk", "import", "copy", "/srv/local.qcow2", "--pool", "fast")
    assert machine.call("through_vhost", "copy", [read]) == written


def test_ceph_image_is_served(machine):
    machine.sh(
        "mkdir /host && mount -t 9p -o trans=virtio,msize=512000,ro,cache=loose host /host && "
        "for folder in dev proc sys; do mount --rbind /$folder /host/$folder; done && "
        "mount --make-rslave /host && mkdir /tmp/ceph && mount --bind /tmp/ceph /host/tmp"
    )
    # What `apt install librbd1` would add.
    machine.sh(
        "library=/usr/lib/x86_64-linux-gnu/librbd.so.1; "
        "for file in $library $(chroot /host ldd $library | grep -o '/[^ ]*'); do "
        "[ -e $file ] || install -D /host$file $file; done; ldconfig"
    )
    python = f"PYTHONPATH={HERE.parents[1]} chroot /host {sys.executable} -B"
    job = machine.call("start", "sh", f"{python} -c {shlex.quote(CLUSTER)}")

    def cluster_is_up():
        assert not machine.call("is_done", job), machine.call("finish", job)
        return machine.call("read", "/tmp/ceph/cluster.json")

    cluster = json.loads(wait_until(cluster_is_up, "Ceph", 3 * DEADLINE_S))
    keyring = "/etc/ceph/ceph.client.penstock.keyring"
    machine.sh("mkdir -p /etc/ceph")
    put(machine, "/etc/ceph/ceph.conf", f"[global]\nmon_host = {cluster['mon_host']}\n")
    put(machine, keyring, f"[client.penstock]\nkey = {cluster['key']}\n")
    machine.sh(f"chgrp penstock {keyring} && chmod 640 {keyring}")

    def is_created():
        flags = ["--rbd", f"vms/{cluster['image']}", "--ceph-user", "penstock"]
        status, output = machine.call("penstock", "disk", "create", "rbd", *flags)
        # On an emulated CPU, the first connection may take longer than the target waits.
        assert status == 0 or "timed out" in output, output
        return status == 0

    wait_until(is_created, "the disk", DEADLINE_S)
    admit_qemu(machine, "rbd")
    machine.sh(verify("rbd"))
    await_idle(machine)
    machine.penstock("disk", "delete", "rbd")
    machine.sh("rm /tmp/ceph/cluster.json")
    assert machine.call("finish", job)[0] == 0


def test_boot_waits_for_the_network_and_remote_file_systems(machine):
    slow = {"network-online.target": "sh -e /root/nvmet", "remote-fs.target": "true"}
    units = [f"before-{target}.service" for target in slow]
    for unit, (target, then) in zip(units, slow.items(), strict=True):
        put(machine, f"/etc/systemd/system/{unit}", SLOW_UNIT.format(target=target, then=then))
    machine.sh(f"systemctl enable remote-fs.target {' '.join(units)}")
    machine.shut_down("reboot")
    assert machine.boot() == []
    started = int(show(machine, "penstockd", "ExecMainStartTimestampMonotonic"))
    for unit in units:
        assert 0 < int(show(machine, unit, "ActiveEnterTimestampMonotonic")) < started
    assert "ordering cycle" not in machine.sh("journalctl -b")
    assert user_of(machine) == "penstock"
    for disk in ("local", "file", "remote"):
        machine.sh(verify(disk))


def test_switch_back_to_root_keeps_every_disk(machine):
    await_idle(machine)
    machine.penstock("service", "run-as", "root")
    assert user_of(machine) == "root"
    for disk in ("local", "file", "remote"):
        machine.sh(verify(disk))
