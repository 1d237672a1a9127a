"""The README's steps on a stock host, and what follows from them. The tests share that host."""

import json
import re
import shlex
import xml.etree.ElementTree as ET

import pytest

from ..docs.pages import code_blocks, inline_tokens
from ..framework.mock_libvirt import definition

VM = "my-vm"
FIO = (
    "fio --name=check --filename=$(disk-by-serial {serial} | cut -d' ' -f1) --direct=1 --size=2M "
    "--bs=64k --rw=randwrite --ioengine=libaio --iodepth=4 --verify=crc32c --verify_state_save=0 "
    "--end_fsync=1 {more}"
)
# For each command that the README says fails on our disks, the arguments that follow the domain.
REFUSED = {
    "blockresize": "vdb 30G",
    "blockcopy": "vdb /var/lib/libvirt/images/copy.raw --transient-job",
    "blockcommit": "vdb --active",
    "blockpull": "vdb",
    "blkdeviotune": "vdb --total-iops-sec 100",
    "domblkstat": "vdb",
    "domblkinfo": "vdb",
}


def verify_io(host, serial, more=""):
    script = f"for _ in $(seq 120); do disk-by-serial {serial} && break; sleep 1; done\n"
    assert "err= 0" in host.in_guest(VM, script + FIO.format(serial=serial, more=more))


def refusal(host, command):
    status, output = host.call("sh", command)
    assert status != 0, output
    return output


def write(host, name, text):
    (host.share / name).write_text(text)
    return f"/mnt/share/{name}"


def new_disk(host, name, bus="blk"):
    return host.rpc(
        "penstock_disk_create", name=name, backend="malloc", size_bytes=4 << 20, bus=bus
    )


@pytest.fixture(scope="module")
def host(stock_host):
    """A host on which the README's steps gave a running domain of virt-install its disk."""
    host = stock_host
    if not host.call("exists", "/srv/data.raw"):
        host.virt_install(VM)
        host.virsh(f"suspend {VM}")  # Its first boot would only take time.
        host.copy_package()
        [steps] = [block for block in code_blocks("README.md", "sh") if "apt install" in block]
        build, *lines = steps.splitlines()
        assert build == "make deb"
        said = "".join(map(host.type, lines))
        assert f"Shut {VM} down and start it again" in said
        host.virsh(f"destroy {VM}")
        host.virsh(f"start {VM}")
    host.await_guest(VM)
    return host


@pytest.fixture(scope="module")
def other(host):
    """A second domain, which is shut off and has the disks `theirs` and `theirs-scsi`."""
    if not host.call("exists", "/run/penstock/theirs"):
        host.virsh(f"define {write(host, 'other.xml', definition('other', kind='kvm'))}")
        for name, bus in (("theirs", "blk"), ("theirs-scsi", "scsi")):
            new_disk(host, name, bus)
            host.penstock("disk", "attach", name, "other")
    return "other"


def test_domain_is_confined_and_has_its_balloon(host):
    domain = ET.fromstring(host.virsh(f"dumpxml {VM}"))
    pid = host.call("read", f"/run/libvirt/qemu/{VM}.pid").strip()

    assert host.call("read", "/etc/debian_version").startswith(f"{host.release}.")
    assert domain.get("type") == "kvm"
    assert domain.find("devices/memballoon").get("model") == "virtio"
    label = host.call("read", f"/proc/{pid}/attr/current").strip()
    assert label == f"libvirt-{domain.findtext('uuid')} (enforce)"


def test_guest_does_verified_io_on_its_file(host):
    verify_io(host, "data")

    in_guest = host.in_guest(VM, "dd if=/dev/vdb bs=1M count=2 iflag=direct status=none | md5sum")
    assert in_guest == host.sh("head -c 2M /srv/data.raw | md5sum")


def test_doctor_finds_the_rules_and_the_hook(host):
    checks = {it["name"]: it["status"] for it in json.loads(host.penstock("doctor", "--json"))}
    assert (checks["AppArmor"], checks["libvirt hook"]) == ("ok", "ok")


def test_disk_is_hot_plugged_only_if_qemu_can_reach_it(host):
    new_disk(host, "plugged")
    host.sh("chmod 700 /run/penstock")
    try:
        said = host.penstock("disk", "attach", "plugged", VM, status=1)
    finally:
        host.sh("chmod 755 /run/penstock")
    assert "libvirt-qemu may not enter /run/penstock" in said

    assert f"{VM} has disk plugged." in host.penstock("disk", "attach", "plugged", VM)
    verify_io(host, "plugged")
    host.penstock("disk", "detach", "plugged", VM)
    refusal(host, "runuser -u libvirt-qemu -- test -w /run/penstock/plugged")


def test_qemu_cannot_open_another_domains_socket(host, other):
    def plug(name):
        element = (
            "<disk type='vhostuser'><driver name='qemu' type='raw'/>"
            "<target dev='vdz' bus='virtio'/>"
            f"<source type='unix' path='/run/penstock/{name}'/></disk>"
        )
        return f"virsh attach-device {VM} {write(host, 'plug.xml', element)} --live"

    # Both QEMUs run as one user, so the permissions do not tell them apart.
    host.sh("runuser -u libvirt-qemu -- test -w /run/penstock/theirs")
    refusal(host, plug("theirs"))
    assert "theirs: refused the QEMU of" in host.sh("journalctl -u penstockd")

    # The same QEMU gets the same socket once the disk is its domain's.
    [theirs] = host.rpc("penstock_disk_list", name="theirs")
    [ours] = host.rpc("penstock_disk_list", name="data")
    host.rpc("penstock_disk_set_domain", name="theirs", domain=ours["domain"], replace=True)
    host.sh(plug("theirs"))
    verify_io(host, "theirs")
    assert "refuses this domain" in refusal(host, f"virsh start {other} --paused")
    host.penstock("disk", "detach", "theirs", VM)
    host.penstock("disk", "attach", "theirs", theirs["domain"]["name"])


def test_qemu_may_listen_for_a_migration_and_nowhere_else(host, other):
    def listen_in(folder):
        host.sh(f"install -d -o libvirt-qemu {folder}")
        address = {"type": "unix", "data": {"path": f"{folder}/disk"}}
        command = json.dumps({"execute": "nbd-server-start", "arguments": {"addr": address}})
        return json.loads(host.virsh(f"qemu-monitor-command {other} {shlex.quote(command)}"))

    host.virsh(f"start {other} --paused")
    try:
        assert "Permission denied" in listen_in("/dev/shm/elsewhere")["error"]["desc"]
        assert "return" in listen_in("/dev/shm/penstock-migration-0123")
    finally:
        host.virsh(f"destroy {other}")


def test_start_fails_with_a_reason_while_the_target_is_down_and_guests_go_on(host, other):
    host.sh("systemctl kill --signal=KILL penstockd; systemctl stop penstockd")
    try:
        said = refusal(host, f"virsh start {other} --paused")
    finally:
        host.sh("systemctl start penstockd")

    assert "disk theirs is unreachable: no target serves /run/penstock/theirs" in said
    assert host.virsh(f"domstate {other}").strip() == "shut off"
    verify_io(host, "data")


def test_ordinary_users_target_is_found(host):
    said = host.type(
        "penstockd --no-state 2>/dev/null & "
        "until [ -S /tmp/penstock-$UID/rpc.sock ]; do sleep 1; done; "
        "penstock disk create mine --backend null --size 1M; kill $!"
    )
    assert re.search(r"/tmp/penstock-\d+/mine", said)


def test_fio_engine_fits_the_hosts_fio(host):
    disk = {"name": "disk", "num_blocks": 64, "block_size": 4096}
    calls = [{"method": "bdev_malloc_create", "params": disk}]
    config = json.dumps({"subsystems": [{"subsystem": "bdev", "config": calls}]})
    said = host.sh(
        "fio --ioengine=/usr/lib/penstock/libpenstock_fio.so --thread "
        f"--penstock_config={write(host, 'bdevs.json', config)} --penstock_no_huge=1 "
        "--name=check --filename=disk --rw=randwrite --verify=crc32c --verify_state_save=0"
    )
    assert "issued rwts: total=64,64," in said


def test_virsh_does_with_our_disks_what_the_readme_says(host):
    spans = " ".join(it.content for it in inline_tokens("README.md") if it.type == "code_inline")
    assert set(re.findall(r"\b(?:block|blk|domblk)[a-z]+", spans)) == set(REFUSED)
    for command, arguments in REFUSED.items():
        said = refusal(host, f"virsh {command} {VM} {arguments}")
        # blockcommit may look for a backing file before it looks at the disk's type.
        assert re.search("vhostuser|not supported for disk|could not find base", said), command

    host.virsh(f"snapshot-create-as {VM} partial --disk-only")
    taken = ET.fromstring(host.virsh(f"snapshot-dumpxml {VM} partial")).iterfind("disks/disk")
    assert {it.get("name"): it.get("snapshot") for it in taken} == {"vda": "external", "vdb": "no"}


def test_autostarted_guest_finds_its_data_after_a_reboot_of_the_host(host):
    verify_io(host, "data")
    host.virsh(f"autostart {VM}")

    host.reboot()

    host.await_guest(VM)
    verify_io(host, "data", "--verify_only")
    verify_io(host, "data")


def test_service_as_its_own_user_serves_a_disk_only_to_its_domain(host, other):
    host.virsh(f"destroy {VM}")
    host.sh("chown penstock /srv/data.raw")
    host.penstock("service", "run-as", "penstock")

    host.virsh(f"start {other} --paused")
    [theirs] = host.rpc("vhost_get_controllers", name="theirs")
    host.virsh(f"destroy {other}")
    assert theirs["sessions"]

    [ours] = host.rpc("penstock_disk_list", name="data")
    host.rpc("penstock_disk_set_domain", name="theirs", domain=ours["domain"], replace=True)
    assert "refuses this domain" in refusal(host, f"virsh start {other} --paused")
