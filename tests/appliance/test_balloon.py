"""A guest inside the appliance gives pages back while it uses an NVMe drive behind an IOMMU.

Its disks are made by raw RPC, so only the daemon, in its unit's sandbox, can protect them. The
guest runs one script in place of systemd, since it is emulated twice over.
"""

import errno
import re
import shlex
import time
from pathlib import Path
from xml.sax.saxutils import escape

import pytest

from penstock.vm import guest_image

from ..framework.waiting import wait_until
from .machine import DEADLINE_S, Drive

pytestmark = pytest.mark.slow

DRIVE = Drive("NESTED", ((64, 512), (64, 512)))
VIRSH = "virsh -c qemu:///system"
TIMEOUT_S = 3600
LOG = "/var/log/libvirt/qemu/nested-console.log"
FULL_MIB, INFLATED_MIB = 256, 208
DISKS = {"default": "nvme0n1", "forced": "nvme0n2"}
DEVICES = {"default": "vdb", "forced": "vdc"}

# Each fio is a new process, whose buffers are pages that the guest may have given back since.
SCRIPT = """
export PATH=/usr/bin:/usr/sbin; mount -t sysfs sys /sys; modprobe virtio_balloon; echo started;
while true; do
fio --direct=1 --ioengine=libaio --iodepth=8 --rw=randwrite --bs=256k --size=2m --verify=crc32c
--verify_fatal=1 --verify_state_save=0 --thread --name=default --filename=/dev/vdb
--name=forced --filename=/dev/vdc 2>&1 | grep -e err= -e ^fio: ; done
""".replace("\n", " ")
KERNEL = "<kernel>{image.kernel}</kernel><initrd>{image.initrd}</initrd><cmdline>{words}</cmdline>"
ROOT = """
<disk type='file'><driver name='qemu' type='raw'/><source file='{image.root}'/>
  <target dev='vda' bus='virtio'/><readonly/></disk>
"""
DISK = """
<disk type='vhostuser'><driver name='qemu' type='raw'/>
  <source type='unix' path='/run/penstock/{name}'/><target dev='{dev}' bus='virtio'/></disk>
"""
DOMAIN = """
<domain type='qemu' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
  <name>nested</name>
  <memory unit='MiB'>{memory_mib}</memory>
  <memoryBacking><source type='memfd'/><access mode='shared'/></memoryBacking>
  <os>
    <type arch='x86_64' machine='pc'>hvm</type>
    {boot}
  </os>
  <features><acpi/></features>
  <devices>
    {disks}
    <serial type='file'><source path='{log}'/></serial>
    <controller type='usb' model='none'/>
    {balloon}
  </devices>
  <!-- Its clock follows its instructions, or on a busy host it would only serve timer ticks. -->
  <qemu:commandline><qemu:arg value='-icount'/><qemu:arg value='shift=4'/></qemu:commandline>
</domain>
"""


@pytest.fixture(scope="module")
def machine(new_machine):
    machine = new_machine([DRIVE], memory_mib=2048, timeout_s=TIMEOUT_S)
    machine.write_seed("penstock: {drives: [{name: nvme0, serial: NESTED}]}\n")
    assert machine.boot(network=False) == []
    for name, bdev in DISKS.items():
        machine.rpc("vhost_create_blk_controller", ctrlr=name, dev_name=bdev, serial=name)
        machine.sh(f"chown libvirt-qemu /run/penstock/{name}")
    machine.rpc("penstock_vhost_set_pinning", ctrlr="forced", mode="always")
    return machine


def start_guest(machine, balloon, boot, root=""):
    disks = root + "".join(DISK.format(name=name, dev=dev) for name, dev in DEVICES.items())
    text = DOMAIN.format(memory_mib=FULL_MIB, boot=boot, disks=disks, log=LOG, balloon=balloon)
    machine.sh(
        f"{VIRSH} destroy nested; rm -f {LOG}; printf %s {shlex.quote(text)} >/root/vm.xml; "
        f"{VIRSH} create /root/vm.xml"
    )


def console(machine):
    time.sleep(2)  # Each look takes time from the guest.
    text = machine.call("read", LOG)
    assert "Kernel panic" not in text, text
    return text


def errors(machine, disk):
    """fio's error number for each of its runs on a disk so far."""
    found = re.findall(rf"^{disk}: \(groupid.*err= ?(\d+)\D", console(machine), re.MULTILINE)
    return [int(each) for each in found]


def await_another_run(machine):
    count = len(errors(machine, "forced"))
    wait_until(lambda: len(errors(machine, "forced")) > count, "fio", TIMEOUT_S)


def data_path(machine, disk):
    (controller,) = machine.rpc("vhost_get_controllers", name=disk)
    block = controller["backend_specific"]["block"]
    return block["data_path"], block["data_path_reason"]


def move_balloon(machine, memory_mib):
    machine.sh(f"{VIRSH} setmem nested {memory_mib}M")
    reached, look = f"actual {memory_mib << 10}\n", f"sleep 5; {VIRSH} dommemstat nested"
    wait_until(lambda: reached in machine.sh(look), reached, TIMEOUT_S)


def test_guest_without_a_balloon_is_not_copied_before_or_after_an_upgrade(machine):
    def counts():
        stats = machine.rpc("penstock_nvme_get_stats", name="nvme0")
        return stats["commands"], stats["bounced_commands"]

    commands, copied = counts()
    # Its firmware is guest enough: it starts the disk, and reads the boot sector.
    start_guest(machine, "<memballoon model='none'/>", "<boot dev='hd'/>")
    wait_until(lambda: counts()[0] > commands, "the firmware's read", DEADLINE_S)
    assert counts()[1] == copied
    assert data_path(machine, "default")[0] == "zero-copy"

    pid = machine.rpc("framework_get_reactors")["pid"]
    machine.sh("systemctl reload penstockd")

    assert machine.rpc("framework_get_reactors")["pid"] != pid
    wait_until(lambda: data_path(machine, "default")[0] == "zero-copy", "pinning", DEADLINE_S)


def test_guest_that_gained_a_balloon_verifies_its_data_unless_pinning_is_forced(machine):
    image = guest_image.Image(Path(machine.sh("ls -d /var/cache/penstock/guest-*").strip()))
    words = (
        f'{guest_image.EMULATED_COMMAND_LINE.replace(" rw ", " ro ")} init=/bin/sh -- -c "{SCRIPT}"'
    )
    start_guest(
        machine,
        "<memballoon model='virtio' freePageReporting='on'/>",
        KERNEL.format(image=image, words=escape(words)),
        ROOT.format(image=image),
    )
    wait_until(lambda: "started" in console(machine), "the guest", TIMEOUT_S)
    for memory_mib in (INFLATED_MIB, FULL_MIB) * 2:
        print(time.strftime("%T"), console(machine), flush=True)
        move_balloon(machine, memory_mib)
        await_another_run(machine)

    default, forced = (errors(machine, disk) for disk in DISKS)
    print(f"{default=} {forced=}")
    assert data_path(machine, "default") == ("copied", "the VM has a memory balloon")
    assert len(default) >= 4 and set(default) == {0}
    assert errno.EILSEQ in forced, "fio found no wrong data where the pages were pinned"


def test_bound_drive_stays_powered_while_no_daemon_has_it(machine):
    machine.sh(f"{VIRSH} destroy nested; systemctl stop penstockd; sleep 2")
    power = f"/sys/bus/pci/devices/{machine.address(DRIVE)}/power"
    assert machine.sh(f"cat {power}/runtime_status").strip() == "active"
    # This is how vfio-pci leaves a drive by itself.
    machine.sh(f"echo auto >{power}/control; sleep 2")
    assert machine.sh(f"cat {power}/runtime_status").strip() == "suspended"
