"""`penstock doctor`: reserving hugepages and judging the IOMMU, on a made-up sysfs."""

import os
from pathlib import Path

import pytest

from penstock import doctor
from penstock.errors import PenstockError
from penstock.host import hugepages
from penstock.util.units import GIB, MIB

COUNT = "hugepages/hugepages-2048kB/nr_hugepages"


def write(file, text=""):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def add_node(root, node, memory_gib, pages=0):
    folder = root / f"sys/devices/system/node/node{node}"
    write(folder / "meminfo", f"Node {node} MemTotal:   {memory_gib << 20} kB\n")
    return write(folder / COUNT, f"{pages}\n")


def test_each_node_with_memory_gets_the_default_and_none_is_lowered(tmp_path):
    files = [
        add_node(tmp_path, 0, 64),
        add_node(tmp_path, 1, 4),
        add_node(tmp_path, 2, 0),
        add_node(tmp_path, 10, 64, pages=4096),
    ]
    checks = doctor.reserve_hugepages(root=tmp_path)
    assert [int(file.read_text()) for file in files] == [1024, 512, 0, 4096]
    assert [(check.name, check.status, check.detail) for check in checks] == [
        ("node 0", "ok", "has 2 GiB of hugepages until reboot, up from 0 B"),
        ("node 1", "ok", "has 1 GiB of hugepages until reboot, up from 0 B"),
        ("node 10", "ok", "has 8 GiB of hugepages already"),
    ]


def test_kernel_without_numa_is_one_node_and_sizes_round_up(tmp_path):
    write(tmp_path / "proc/meminfo", "MemTotal: 1048576 kB\n")
    file = write(tmp_path / "sys/kernel/mm" / COUNT, "0\n")
    assert hugepages.reserve(5 * MIB, root=tmp_path)[0].reserved_bytes == 6 * MIB
    assert file.read_text() == "3\n"


def test_more_than_a_node_has_is_refused_before_any_change(tmp_path):
    first = add_node(tmp_path, 0, 64)
    add_node(tmp_path, 1, 8)
    with pytest.raises(PenstockError, match="node 1 has 8 GiB"):
        hugepages.reserve(8 * GIB, root=tmp_path)
    assert first.read_text() == "0\n"


def test_getting_less_than_asked_is_a_failure_that_says_how_much(tmp_path, monkeypatch):
    add_node(tmp_path, 0, 64)
    monkeypatch.setattr(Path, "write_text", lambda file, _text: file.write_bytes(b"100\n"))
    [check] = doctor.reserve_hugepages(GIB, root=tmp_path)
    assert (check.status, check.detail) == ("fail", "got 200 MiB of 1 GiB of hugepages")


def test_fix_reads_this_hosts_nodes(penstock):
    assert "of hugepages already" in penstock("doctor", "--fix", "--hugepages", "0").stdout
    assert "add --fix" in penstock("doctor", "--hugepages", "0", status=1).stderr


def test_iommu_check_names_each_thing_that_vfio_lacks(tmp_path, monkeypatch):
    def detail():
        return doctor.check_iommu(tmp_path).detail

    write(tmp_path / "sys/kernel/iommu_groups/0/name", "vfio-noiommu\n")
    assert detail().startswith("off")
    write(tmp_path / "sys/kernel/iommu_groups/1/type", "DMA\n")
    assert "no vfio-pci" in detail()
    write(tmp_path / "lib/modules" / os.uname().release / "modules.dep", "pci/vfio-pci.ko:\n")
    write(tmp_path / "proc/interrupts", "  0:  9  IO-APIC  2-edge  timer\n")
    assert "not remapped" in detail()
    write(tmp_path / "proc/interrupts", "  0:  9  IR-IO-APIC  2-edge  timer\n")
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(doctor.resource, "getrlimit", lambda _kind: (8 * MIB, 8 * MIB))
    assert "lock only 8 MiB" in detail()
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert doctor.check_iommu(tmp_path).status == "ok"


@pytest.mark.parametrize(("control", "found"), [("auto", ["fail"]), ("on", [])])
def test_bound_drive_that_the_kernel_may_suspend_is_a_failure(tmp_path, control, found):
    device = tmp_path / "sys/bus/pci/devices/0000:5e:00.0"
    write(device / "class", "0x010802\n")
    write(device / "power/control", f"{control}\n")
    (driver := tmp_path / "sys/bus/pci/drivers/vfio-pci").mkdir(parents=True)
    (device / "driver").symlink_to(driver)

    checks = doctor.check_drive_power(tmp_path)

    assert [check.status for check in checks] == found
    assert all(check.fix == "sudo penstock nvme bind 0000:5e:00.0" for check in checks)


@pytest.mark.parametrize(("version", "status"), [("7.2.22", "warn"), ("10.0.2", "ok")])
def test_doctor_says_whether_the_qemu_on_the_path_reconnects_scsi(
    penstock, tmp_path, version, status
):
    write(tmp_path / "qemu-system-x86_64", f"#!/bin/sh\necho QEMU emulator version {version}\n")
    (tmp_path / "qemu-system-x86_64").chmod(0o755)

    said = penstock("doctor", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}).stdout

    assert f"{status:<5} reconnect " in said
