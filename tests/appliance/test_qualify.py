"""`penstock nvme qualify` in the appliance, on emulated drives behind real VFIO.

The machine boots from compressed MIME user data, so that `appliance check` can be held to a boot.
"""

import gzip
import json
from email.mime.multipart import MIMEMultipart
from email.mime.text import MIMEText

import pytest

from penstock.util import processes

from ..framework.waiting import wait_until
from .machine import DEADLINE_S, MIB, Drive

pytestmark = pytest.mark.slow

SPARE = Drive("SPARE-512", ((64, 512),))
USED = Drive("USED-4096", ((16, 512), (64, 4096)))
REPORT = "/run/report.json"


@pytest.fixture(scope="module")
def machine(new_machine):
    made = new_machine([SPARE, USED], timeout_s=3000)
    processes.run("mke2fs", "-q", "-t", "ext2", made.file(USED, 2))
    made.file(USED, 1).write_bytes(b"kept" * (4 * MIB))
    made.write_seed("")
    file = made.folder / "user-data"
    parts = (
        file.read_text(),
        "## template: jinja\n#cloud-config\npenstock: {hugepages: {{ 2**6 }}M}",
    )
    packed = MIMEMultipart(_subparts=[MIMEText(part) for part in parts])
    file.write_bytes(gzip.compress(packed.as_bytes()))
    processes.run("mcopy", "-o", "-i", made.seed, file, "::")
    assert made.boot(network=False) == []
    return made


def qualify(machine, drive, *flags):
    words = " ".join([machine.address(drive), "--load 2s --report", REPORT, *flags])
    return f"rm -f {REPORT}; echo $$ >/run/qualify.pid; exec penstock nvme qualify {words}"


def driver_of(machine, drive):
    link = machine.sh(f"readlink /sys/bus/pci/devices/{machine.address(drive)}/driver")
    return link.strip().rpartition("/")[2]


def results(machine):
    report = json.loads(machine.call("read", REPORT) or '{"steps": []}')
    return {step["name"]: step["result"] for step in report["steps"]}


def test_check_of_the_user_data_agrees_with_the_boot(machine):
    checked = machine.sh("penstock appliance check --json /var/lib/cloud/instance/user-data.txt")
    pages = int(machine.call("read", "/proc/sys/vm/nr_hugepages"))
    assert json.loads(checked)["hugepages"] == pages * 2 * MIB == 64 * MIB


def test_spare_drive_passes_and_goes_back_to_the_kernel_erased(machine):
    assert "has passed" in machine.sh(qualify(machine, SPARE))

    assert set(results(machine).values()) == {"passed"} and "daemon crash" in results(machine)
    text = machine.call("read", REPORT)
    assert "QEMU NVMe Ctrl" in text and SPARE.serial not in text and "under-test" not in text
    assert driver_of(machine, SPARE) == "nvme"
    content = machine.file(SPARE).read_bytes()
    assert content[:MIB] == content[-MIB:] == bytes(MIB) and content.count(0) < len(content)


def test_bound_drive_with_data_needs_force_and_stays_bound(machine):
    machine.sh(f"penstock nvme bind --force {machine.address(USED)}")
    before = machine.file(USED, 2).read_bytes()

    status, output = machine.call("sh", qualify(machine, USED, "--namespace 2"))
    assert status == 1 and "holds data (an ext2, ext3 or ext4 file system)" in output
    assert machine.file(USED, 2).read_bytes() == before

    assert "has passed" in machine.sh(qualify(machine, USED, "--namespace 2 --force"))
    assert driver_of(machine, USED) == "vfio-pci"
    assert machine.file(USED, 1).read_bytes() == b"kept" * (4 * MIB)


def test_simulated_drive_that_drops_writes_fails(machine):
    command = f"rm -f {REPORT}; penstock nvme qualify memory:profile=drops-writes --report {REPORT}"
    status, output = machine.call("sh", command)
    assert status == 1 and "wrong data" in output
    assert results(machine)["write and read"] == "failed"


@pytest.mark.parametrize("signal", ["TERM", "KILL"])
def test_interrupted_run_gives_the_drive_back(machine, signal):
    machine.sh(f"rm -f {REPORT}")
    job = machine.call("start", "sh", qualify(machine, SPARE, "--force"))
    wait_until(lambda: results(machine).get("create disks") == "passed", "disks", DEADLINE_S)
    assert driver_of(machine, SPARE) == "vfio-pci"

    machine.sh(f"kill -{signal} $(cat /run/qualify.pid)")
    assert machine.call("finish", job)[0] != 0
    if signal == "KILL":
        assert "left by a command that was killed" in machine.sh("penstock nvme list")

    assert driver_of(machine, SPARE) == "nvme"
    assert results(machine)["erase and detach"] == "not run"
