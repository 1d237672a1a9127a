"""Domains that the user defined with virsh: they boot from our disks, and gain and lose others.

Run as root, the target is root's and QEMU is nobody's, as under a system libvirt.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from penstock import guests, hypervisor, images, processes, seeds, storage
from penstock.guests import Guest, GuestError
from penstock.target import running_target

BUSES = ["blk", "scsi"]
DIMM = (
    """<memory model="dimm"><target><size unit="MiB">128</size><node>0</node></target></memory>"""
)


def write_boot_disk(disk, hostname, scratch):
    """A FAT disk with syslinux, the kernel and the seed.

    It has no partition table. An MBR reads the next boot sector over its own code, and TCG
    goes on running the old code, since it cannot see another process write to guest memory.
    """
    image = images.ensure()
    processes.run("mkfs.vfat", "-n", "CIDATA", "-C", disk, "32768")
    menu = f"DEFAULT kernel initrd=initrd {images.EMULATED_COMMAND_LINE}\n"
    texts = seeds.seed_files(hostname) | {"syslinux.cfg": menu}
    for name, text in texts.items():
        (scratch / name).write_text(text)
    files = [image.kernel, image.initrd, *(scratch / name for name in texts)]
    processes.run("mcopy", "-i", disk, *files, "::")
    processes.run("syslinux", "--install", disk)


@pytest.fixture(scope="module")
def uri(state_dir):
    libvirtd = hypervisor.start_private(state_dir)
    yield hypervisor.private_uri(state_dir)
    try:
        for domain in hypervisor.connect(hypervisor.private_uri(state_dir)).listAllDomains():
            if domain.isActive():
                domain.destroy()
    finally:
        processes.stop(libvirtd)


@pytest.fixture(scope="module")
def virsh(uri):
    return lambda *arguments: processes.run("virsh", "--connect", uri, *arguments)


@pytest.fixture(scope="module")
def target(state_dir):
    with running_target(state_dir) as running:
        yield running


@pytest.fixture(scope="module")
def disk(penstock, target, uri):
    """Runs `penstock disk ...` against this module's target and libvirt."""
    env = {"LIBVIRT_DEFAULT_URI": uri, "PENSTOCK_RPC_SOCKET": str(target.client.rpc_socket)}
    return lambda *arguments, status=0: penstock("disk", *arguments, status=status, env=env)


@pytest.fixture(scope="module")
def define(state_dir, virsh):
    def define(name, edit=lambda xml: xml):
        template = Path(__file__).with_name("user-domain.xml").read_text()
        file = state_dir / f"{name}.xml"
        file.write_text(edit(template.format(name=name, home=hypervisor.private_home(state_dir))))
        virsh("define", file)

    return define


@pytest.fixture(scope="module")
def booted(state_dir, tmp_path_factory, uri, target, disk, define):
    """A guest for each bus, whose boot disk and root disk are both ours."""
    connection = hypervisor.connect(uri)
    by_bus = {}
    for bus in BUSES:
        name, file = f"mine-{bus}", state_dir / f"{bus}.raw"
        write_boot_disk(file, name, tmp_path_factory.mktemp(bus))
        define(name)
        disk("create", f"boot-{bus}", "--path", file, "--bus", bus)
        disk("attach", f"boot-{bus}", name, "--queues", 4)
        root = state_dir / f"root-{bus}.raw"
        processes.run("cp", "--sparse=always", images.ensure().root, root)
        storage.create_bdev(target.client, f"root-{bus}", "aio", 512, root)
        if bus == "blk":
            disk("create", "root-blk", "--bdev", "root-blk")
            disk("attach", "root-blk", name)
        else:
            second = {"scsi_target_num": 1, "bdev_name": "root-scsi"}
            target.client.call("vhost_scsi_controller_add_target", ctrlr="boot-scsi", **second)
        log = hypervisor.private_home(state_dir) / f"{name}.log"
        by_bus[bus] = Guest(connection.lookupByName(name), log)
    guests.boot(list(by_bus.values()), at_once=2, timeout_s=300)
    return by_bus


@pytest.mark.parametrize("bus", BUSES)
def test_firmware_boots_from_a_disk_with_four_queues(booted, virsh, bus):
    guest = booted[bus]
    device = guest.find_disk(f"root-{bus}").path

    assert {"blk": "queues='4'", "scsi": "num_queues=4"}[bus] in virsh("dumpxml", guest.name)
    assert "BOOT_IMAGE=kernel" in guest.run("cat", "/proc/cmdline")
    assert guest.run("findmnt", "-no", "SOURCE", "/").strip() == device


def test_blk_disk_is_plugged_into_a_running_guest_and_out_again(
    booted, disk, virsh, verify, state_dir
):
    guest = booted["scsi"]
    stored = virsh("dumpxml", "--inactive", guest.name)
    disk(
        "create", "extra", "--path", state_dir / "extra.raw", "--size", "16M", "--serial", "<a & b>"
    )

    disk("attach", "extra", guest.name)

    verify(guest, guest.find_disk("<a & b>").path, "--name=extra", "--bs=16k", "--size=2m")
    assert "penstock disk detach extra" in disk("delete", "extra", status=1).stderr
    assert f"attached to {guest.name}" in disk("attach", "extra", "mine-blk", status=1).stderr

    disk("detach", "extra", guest.name)
    disk("delete", "extra")

    with pytest.raises(GuestError, match="has no disk"):
        guest.find_disk("<a & b>", timeout_s=0)
    assert virsh("dumpxml", "--inactive", guest.name) == stored
    assert "extra" not in [entry["name"] for entry in json.loads(disk("list", "--json").stdout)]


def test_readonly_disk_is_readonly_in_the_guest(booted, disk):
    guest = booted["blk"]
    disk("create", "golden", "--backend", "malloc", "--size", "1M", "--readonly")

    disk("attach", "golden", guest.name)

    assert guest.run("blockdev", "--getro", guest.find_disk("golden").path).strip() == "1"


@pytest.mark.parametrize("bus", BUSES)
def test_memory_is_plugged_in_under_verifying_load(booted, target, verify, bus):
    guest = booted[bus]

    def memory_kib():
        return int(guest.run("grep", "MemTotal", "/proc/meminfo").split()[1])

    def writes():
        (stats,) = target.client.call("bdev_get_iostat", name=f"root-{bus}")["bdevs"]
        return stats["num_write_ops"]

    memory_before, writes_before = memory_kib(), writes()
    load = ["--name=load", "--bs=16k", "--size=4m", "--verify_backlog=64", "--time_based"]
    with ThreadPoolExecutor() as pool:
        running = pool.submit(verify, guest, "/load", *load, "--runtime=10")
        while writes() < writes_before + 500 and not running.done():
            time.sleep(0.1)
        guest.domain.attachDevice(DIMM)
        assert not running.done(), running.result()
        running.result()

    # New pages are handed out first, so these buffers lie in the memory that was plugged in.
    verify(guest, "/load", "--name=after", "--bs=4m", "--size=32m")
    assert memory_kib() - memory_before == 128 * 1024


@pytest.mark.parametrize("bus", BUSES)
def test_attach_and_detach_leave_a_stopped_domain_as_it_was(disk, define, virsh, bus):
    name = f"stopped-{bus}"
    define(name)
    before = virsh("dumpxml", name)
    disk("create", name, "--backend", "null", "--size", "1M", "--bus", bus)

    assert "next start" in disk("attach", name, name).stdout
    disk("attach", name, name)
    assert virsh("dumpxml", name).count(f"vhost/{name}") == 1

    disk("detach", name, name)
    assert virsh("dumpxml", name) == before
    assert "is not attached" in disk("detach", name, name, status=1).stderr


def test_domain_without_shared_memory_is_refused_with_the_fix(disk, define, virsh):
    define("private", lambda xml: xml.replace('<access mode="shared"/>', ""))
    before = virsh("dumpxml", "private")
    disk("create", "unwanted", "--backend", "null", "--size", "1M")

    assert "<access mode='shared'/>" in disk("attach", "unwanted", "private", status=1).stderr
    assert virsh("dumpxml", "private") == before


def test_fleet_never_replaces_a_users_domain_of_the_same_name(penstock, uri, define, virsh):
    define("clash-0")
    before = virsh("dumpxml", "clash-0")

    refused = penstock("fleet", "up", "clash", "--connect", uri, status=1)

    assert "has a domain named clash-0 already" in refused.stderr
    assert virsh("dumpxml", "clash-0") == before


def test_fleet_stays_up_in_the_users_libvirt_and_removes_only_its_own(penstock, uri, virsh, define):
    define("bystander")
    before = virsh("list", "--all")

    penstock("fleet", "up", "lab", "--connect", uri)
    try:
        assert "lab-0" in virsh("list", "--name").split()
        (listed,) = json.loads(penstock("fleet", "list", "--json").stdout)
        assert listed["status"] == {"lab-0": "running"}
        assert "is up already" in penstock("fleet", "up", "lab", status=1).stderr

        virsh("shutdown", "lab-0")
        deadline = time.monotonic() + 120
        while "stopped" not in penstock("fleet", "list").stdout:
            assert time.monotonic() < deadline, "the guest ignored virsh shutdown"
    finally:
        penstock("fleet", "down", "lab")

    assert virsh("list", "--all") == before
    assert json.loads(penstock("fleet", "list", "--json").stdout) == []
