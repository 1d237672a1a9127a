"""Domains that the user defined with virsh gain and lose disks, and a fleet lives beside them."""

import json
import re

import libvirt
import pytest

from penstock.storage import disks
from penstock.target import Target
from penstock.util.daemons import Daemon
from penstock.vm import fleet_state

from ..framework.mock_libvirt import definition
from ..framework.waiting import wait_until
from .lab import BUSES, Site, backported_qemu


@pytest.fixture(scope="module")
def site(state_dir):
    with Site(state_dir / "site") as running:
        yield running


@pytest.fixture
def uri(site):
    return site.uri


@pytest.fixture
def virsh(site):
    return site.virsh


@pytest.fixture
def define(site):
    return site.define


@pytest.fixture
def disk(penstock, site):
    """Runs `penstock disk ...` against this module's target and libvirt."""
    return lambda *arguments, status=0: penstock("disk", *arguments, status=status, env=site.env)


def test_scsi_reconnects_once_the_domains_qemu_can(site, disk, state_dir):
    site.define("moved")
    disks.create(site.target, "moved", backend="null", size_bytes=1 << 20, bus="scsi")
    disk("attach", "moved", "moved")
    old = site.virsh("dumpxml", "moved")
    assert "reconnect" not in old
    newer = str(backported_qemu(state_dir))
    site.connection.defineXML(old.replace("/usr/bin/qemu-system-x86_64", newer))

    for _ in range(2):
        disk("attach", "moved", "moved")

    assert "vhost/moved,reconnect-ms=250'" in site.virsh("dumpxml", "moved")


def test_hot_plug_warns_of_a_libvirt_that_does_not_reconnect_it(site, disk):
    site.define("paused")
    site.virsh("start", "--paused", "paused")
    disks.create(site.target, "plugged", backend="null", size_bytes=1 << 20)

    warning = disk("attach", "plugged", "paused").stderr

    assert ("virsh managedsave paused" in warning) == (site.connection.getLibVersion() < 11_003_000)
    site.virsh("destroy", "paused")


def test_domain_that_gains_a_balloon_is_copied_with_no_further_command(site, disk):
    def data_path():
        return disks.find(site.target, "drive").data_path

    (bdev,) = site.target.call("bdev_nvme_attach_controller", name="D", trtype="memory", traddr="")
    disks.create_on_bdev(site.target, "drive", bdev)
    site.define("gains", lambda xml: re.sub("<maxMemory.*", "", xml))
    assert "data path is zero-copy" in disk("attach", "drive", "gains").stdout
    domain = site.connection.lookupByName("gains")

    domain.create()  # The firmware starts the disk.
    wait_until(lambda: data_path() == "zero-copy")
    with pytest.raises(libvirt.libvirtError, match="not supported"):
        domain.attachDevice("<memballoon model='virtio'/>")
    domain.destroy()
    site.connection.defineXML(
        domain.XMLDesc().replace("balloon model='none'", "balloon model='virtio'")
    )
    domain.create()

    wait_until(lambda: data_path() == "copied")
    domain.destroy()


def test_domain_whose_arguments_share_its_memory_starts_with_its_disk(site, disk):
    words = ["-object", "memory-backend-memfd,id=m,size=128M", "-machine", "memory-backend=m"]
    text = definition("arguments", memory="", arguments=words)
    domain = site.connection.defineXML(text)
    disks.create(site.target, "arguments", backend="null", size_bytes=1 << 20)
    disk("attach", "arguments", "arguments")

    domain.create()

    wait_until(lambda: disks.find(site.target, "arguments").connected)
    assert "until it stops" in disk("detach", "arguments", "arguments").stdout
    domain.destroy()
    disk("delete", "arguments")


def test_scsi_disks_that_share_a_controller_are_parted_without_loss(site, disk):
    target = site.target

    def places():
        return {d.name: d.controller for d in disks.list_disks(target) if d.name in names}

    names = ["host", "rider"]
    for name in names:
        site.define(name)
        disks.create(target, name, backend="null", size_bytes=1 << 20, bus="scsi", serial="S")
    disk("attach", "host", "host")
    site.virsh("start", "--paused", "host")

    assert "next start" not in disk("attach", "rider", "host").stdout

    site.virsh("destroy", "host")
    site.crash_and_restart_target()
    assert places() == {"host": "host", "rider": "host"}
    assert "also serves rider" in disk("delete", "host", "--force", status=1).stderr
    assert "also serves rider" in disk("detach", "host", "host", status=1).stderr
    site.virsh("undefine", "host")

    disk("attach", "host", "rider")

    assert places() == {"host": "host", "rider": "rider"}
    assert disks.find(target, "rider").serial == "S"


@pytest.mark.parametrize("bus", BUSES)
def test_attach_and_detach_leave_a_stopped_domain_as_it_was(site, disk, define, virsh, bus):
    name = f"stopped-{bus}"
    define(name)
    before = virsh("dumpxml", name)
    disks.create(site.target, name, backend="null", size_bytes=1 << 20, bus=bus)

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

    refused = penstock("fleet", "up", "clash", "--connect", uri, status=5)

    assert "has a domain named clash-0 already" in refused.stderr
    assert virsh("dumpxml", "clash-0") == before


@pytest.mark.slow
def test_fleet_on_another_qemu_stays_up_through_an_upgrade_and_removes_only_its_own(
    penstock, uri, virsh, define, state_dir
):
    define("bystander")
    before = virsh("list", "--all")
    emulator = backported_qemu(state_dir)

    penstock("fleet", "up", "lab", "-c", uri, "--emulator", emulator, "--stack", "scsi/lvol")
    try:
        assert "lab-0" in virsh("list", "--name").split()
        assert f"<emulator>{emulator}<" in (text := virsh("dumpxml", "lab-0"))
        assert "reconnect-ms=" in text
        assert "is up already" in penstock("fleet", "up", "lab", status=5).stderr
        state = fleet_state.load("lab")
        target = Target(state.rpc_socket)
        second = target.upgrade().pid
        wait_until(lambda: not state.penstockd.is_running())
        (listed,) = json.loads(penstock("fleet", "list", "--json").stdout)
        assert listed["status"] == {"lab-0": "running"}
        assert listed["penstockd"]["pid"] == second
        third = Daemon.of(target.upgrade().pid)

        virsh("shutdown", "lab-0")
        wait_until(lambda: "shut off" in virsh("domstate", "lab-0"), "the guest to shut down")
        assert "stopped" in penstock("fleet", "list").stdout
    finally:
        penstock("fleet", "down", "lab")

    assert not third.is_running()
    assert virsh("list", "--all") == before
    assert json.loads(penstock("fleet", "list", "--json").stdout) == []


@pytest.mark.slow
@pytest.mark.parametrize("bus", ["blk", "scsi"])
def test_domain_with_more_vcpus_than_the_target_has_queues_starts(site, disk, bus):
    name = f"wide-{bus}"
    text = definition(name).replace("<os>", "<vcpu>130</vcpu><os>")
    domain = site.connection.defineXML(text)
    disk("create", name, "--backend", "null", "--size", "1M", "--bus", bus)
    disk("attach", name, name)

    domain.createWithFlags(libvirt.VIR_DOMAIN_START_PAUSED)

    assert disks.find(site.target, name).connected
    domain.destroy()
