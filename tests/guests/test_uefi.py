"""OVMF boots from our disks. It drives a transitional virtio device as a legacy one.

QEMU runs without libvirt here, with its devices where libvirt and `disk attach` put them.
"""

import itertools
import json
import re
import socket
import subprocess
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

from penstock.util import processes
from penstock.util.units import MIB
from penstock.vm import guest_image

from ..framework.rig import Rig
from ..framework.waiting import wait_until
from .lab import BACKPORTED_QEMU, BUSES

FIRMWARE = "/usr/share/ovmf/OVMF.fd"
QEMUS = {"system": "qemu-system-x86_64", "backported": BACKPORTED_QEMU / "qemu-system-x86_64"}
BOOT_S = 900


class Guest(ExitStack):
    """A QEMU whose serial port is a file, with these controllers and their devices' options."""

    def __init__(self, rig, qemu, machine, controllers):
        super().__init__()
        self.rig, self.console = rig, rig.folder / "console"
        command = [QEMUS[qemu], "-nodefaults", "-display", "none", "-accel", "tcg", "-no-reboot"]
        command += ["-machine", f"{machine},memory-backend=ram", "-bios", FIRMWARE]
        command += ["-object", "memory-backend-memfd,id=ram,size=384M,share=on", "-m", "384"]
        command += ["-serial", "stdio", "-qmp", f"unix:{rig.folder}/qmp,server=on,wait=off"]
        for number, (name, options) in enumerate(controllers.items(), 1):
            bus, port = name.split(".")[0], ""
            if (machine, bus) == ("q35", "blk"):
                command += ["-device", f"pcie-root-port,id=port{number},chassis={number}"]
                port = f",bus=port{number}"
            command += ["-chardev", f"socket,id={name},path={rig.socket(name)}"]
            command += ["-device", f"vhost-user-{bus}-pci,chardev={name}{port}{options}"]
        with self.console.open("wb") as output:
            pipes = {"stdin": subprocess.PIPE, "stdout": output, "stderr": subprocess.STDOUT}
            self.process = self.enter_context(subprocess.Popen(command, bufsize=0, **pipes))
        self.callback(self.process.kill)
        self.callback(lambda: print(self.output()[-4000:]))

    def output(self):
        return self.console.read_text(errors="replace")

    def expect(self, pattern):
        def look():
            for controller in self.rig.client.controllers().values():
                assert controller["last_error"] is None
            assert self.process.poll() is None, "QEMU has ended"
            return re.search(pattern, self.output(), re.DOTALL)

        return wait_until(look, pattern, BOOT_S)

    def shell(self, command):
        """The words that a command prints."""
        mark = uuid.uuid4().hex[:8]
        self.process.stdin.write(f"printf '%s<%s>' {mark} \"$({command})\"\n".encode())
        return self.expect(f"{mark}<(.*?)>")[1].split()

    def monitor(self, command):
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(f"{self.rig.folder}/qmp")
            replies = (it for it in map(json.loads, link.makefile()) if {"return", "error"} & {*it})
            for name in ("qmp_capabilities", command):
                link.sendall(json.dumps({"execute": name}).encode())
                assert "return" in next(replies)


@pytest.fixture
def rig(state_dir):
    with tempfile.TemporaryDirectory(dir=state_dir) as folder, Rig(Path(folder)) as rig:
        yield rig


def fat_disk(rig, *files):
    """A bdev with these files and folders at its root."""
    image = rig.folder / "boot.raw"
    processes.run("mkfs.vfat", "-C", image, "32768")
    processes.run("mcopy", "-s", "-i", image, *files, "::")
    return rig.call("bdev_aio_create", name="boot", filename=image, block_size=512)


def cases(quick, *others):
    slow = (pytest.param(*case, marks=pytest.mark.slow) for case in others if case != quick)
    return pytest.mark.parametrize(("bus", "machine", "qemu"), [quick, *slow])


@cases(("blk", "pc", "backported"), *itertools.product(BUSES, ["pc", "q35"], QEMUS))
def test_firmware_runs_the_program_on_our_disk(rig, bus, machine, qemu):
    folder, message = rig.folder, uuid.uuid4().hex
    (folder / "message").write_text(message)
    (folder / "EFI/BOOT").mkdir(parents=True)
    code, program = folder / "hello.o", folder / "EFI/BOOT/BOOTX64.EFI"
    processes.run("as", "-I", folder, "-o", code, Path(__file__).with_name("hello.s"))
    processes.run("ld", "-m", "i386pep", "--subsystem=10", "-e", "start", "-s", "-o", program, code)
    controller = rig.serve(bus, fat_disk(rig, folder / "EFI"))
    with Guest(rig, qemu, machine, {controller: ",bootindex=0"}) as guest:
        guest.expect(message)


@cases(("scsi", "q35", "system"), ("blk", "pc", "backported"))
def test_linux_takes_over_from_the_firmware_and_sees_a_disk_grow_in_a_pause(
    rig, bus, machine, qemu
):
    image, script = guest_image.ensure(), rig.folder / "startup.nsh"
    (kernel := rig.folder / "linux.efi").symlink_to(image.kernel)
    options = guest_image.EMULATED_COMMAND_LINE.replace(" rw ", " ro ")
    script.write_text(f"fs0:\nlinux.efi initrd=\\initrd {options} init=/bin/sh\n")
    boot = rig.serve(bus, fat_disk(rig, kernel, image.initrd, script), serial="boot")
    processes.run("cp", "--sparse=always", image.root, root_file := rig.folder / "root.raw")
    root = rig.serve(bus, rig.call("bdev_aio_create", name="root", filename=root_file))
    grown = rig.serve("blk", growing := rig.bdev("null"), serial="grown")
    # Linux too drives the last disk as a legacy device.
    controllers = {boot: ",bootindex=0", root: "", grown: ",disable-legacy=off,disable-modern=on"}
    with Guest(rig, qemu, machine, controllers) as guest:
        guest.expect("# $")
        disk, _ = guest.shell("mount -t sysfs sysfs /sys; /usr/local/bin/disk-by-serial boot")
        guest.shell(f"echo taken over | dd of={disk} seek=65535 conv=sync,fsync")
        assert (rig.folder / "boot.raw").read_bytes()[-512:].startswith(b"taken over\n")

        disk, _ = guest.shell("/usr/local/bin/disk-by-serial grown")
        guest.monitor("stop")
        rig.call("bdev_null_resize", name=growing, new_size=12)
        guest.monitor("cont")
        wait_until(lambda: guest.shell(f"/sbin/blockdev --getsize64 {disk}") == [str(12 * MIB)])
