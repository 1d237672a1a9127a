"""Domains as a user would define them, on a libvirt and a target that the tests can upset.

Run as root, the target is root's and QEMU is nobody's, as under a system libvirt.
"""

import os
import signal
import uuid
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from penstock.storage import disks
from penstock.storage import files as storage
from penstock.target import start_target
from penstock.util import processes
from penstock.util.daemons import Daemon
from penstock.util.units import MIB
from penstock.vm import attachments, guest_definition, guest_image, guests, hypervisor
from penstock.vm.guests import Guest

from ..framework.waiting import wait_until

BUSES = ["blk", "scsi"]
DISK_BYTES = 64 * MIB
BACKPORTED_QEMU = Path(__file__).parents[2] / "build/qemu-backports"
# Reads overtake writes, and one request in a hundred is overtaken by all others.
UNEVEN_US = {
    "avg_read_latency": 10_000,
    "avg_write_latency": 100_000,
    "p99_read_latency": 300_000,
    "p99_write_latency": 300_000,
}


def await_hang_ups(target):
    wait_until(lambda: not any(disk.connected for disk in disks.list_disks(target)), "hang-ups")


def backported_qemu(folder):
    """The path of QEMU 10, copied to where QEMU's user can reach it.

    A guest that must survive a live migration needs it. Under TCG, QEMU before 9.0 does not reset
    its TLBs when it clears the dirty bitmap, so now and then it loses a vCPU's own write.
    """
    assert BACKPORTED_QEMU.exists(), "run `make build/qemu-backports`"
    if not (folder / "qemu").exists():
        processes.run("cp", "-a", BACKPORTED_QEMU, folder / "qemu")
        processes.run("chmod", "-R", "a+rX", folder / "qemu")
    return folder / "qemu/qemu-system-x86_64"


def write_boot_disk(disk):
    """A FAT disk with syslinux and the kernel.

    It has no partition table. An MBR reads the next boot sector over its own code, and TCG
    goes on running the old code, since it cannot see another process write to guest memory.
    """
    image, menu = guest_image.ensure(), disk.with_name("syslinux.cfg")
    menu.write_text(
        f"DEFAULT kernel initrd=initrd {guest_image.EMULATED_COMMAND_LINE} init_on_alloc=1\n"
    )
    processes.run("mkfs.vfat", "-C", disk, "32768")
    processes.run("mcopy", "-i", disk, image.kernel, image.initrd, menu, "::")
    processes.run("syslinux", "--install", disk)


def write_root_disk(disk):
    """The image without cloud-init, which is slow under emulation and has nothing to set up."""
    stand_in, commands = disk.with_name("cloud-init"), disk.with_name("debugfs")
    stand_in.write_text(f"#!/bin/sh\n: >{guest_definition.READY_FILE}\n")
    stand_in.chmod(0o755)
    commands.write_text(f"cd /usr/bin\nrm cloud-init\nwrite {stand_in} cloud-init\n")
    processes.run("cp", "--sparse=always", guest_image.ensure().root, disk)
    processes.run("debugfs", "-w", "-f", commands, disk)


class Site(ExitStack):
    """What one host has: a libvirt and a target."""

    def __init__(self, folder):
        super().__init__()
        folder.mkdir()
        folder.chmod(0o711)
        self.folder = folder
        self.home = hypervisor.private_home(folder)
        self.uri = hypervisor.private_uri(folder)
        with ExitStack() as undo:
            self._start_target()
            undo.callback(lambda: self.running.stop())
            undo.callback(processes.stop, hypervisor.start_private(folder))
            self.connection = undo.enter_context(closing(hypervisor.connect(self.uri)))
            undo.callback(self._destroy_domains)
            self.push(undo.pop_all())

    def _start_target(self):
        self.running = start_target(self.folder, extra_args=["--state-dir", self.folder / "state"])
        self.target = self.running.client

    def _destroy_domains(self):
        for domain in self.connection.listAllDomains():
            if domain.isActive():
                domain.destroy()

    @property
    def env(self):
        return {"LIBVIRT_DEFAULT_URI": self.uri, "PENSTOCK_RPC_SOCKET": str(self.target.rpc_socket)}

    def learn_from(self, other):
        """Spare this libvirt the probing of the QEMUs that another one knows."""
        cache = "qemu/cache/capabilities"
        processes.run("cp", "-a", "--no-target-directory", other.home / cache, self.home / cache)

    def virsh(self, *arguments):
        return processes.run("virsh", "--connect", self.uri, *map(str, arguments))

    def define(self, name, edit=lambda xml: xml):
        template = Path(__file__).with_name("user-domain.xml").read_text()
        file = self.folder / f"{name}.xml"
        file.write_text(edit(template.format(name=name, home=self.home)))
        self.virsh("define", file)

    def crash_and_restart_target(self):
        victim = Daemon.of(self.running.pid)
        os.kill(victim.pid, signal.SIGKILL)
        victim.stop()
        self.running.process.wait()
        self._start_target()

    def upgrade_target(self):
        """Other suites can hold up the host's disk for longer than an upgrade waits by default."""
        return self.target.upgrade(timeout_s=120, drain_timeout_s=25)

    def in_flight(self, name):
        """The requests under way on a disk's controller."""
        controller = self.target.controllers()[disks.find(self.target, name).controller]
        return sum(session["inflight_task_cnt"] for session in controller["sessions"])

    def logs(self):
        files = [self.running.log, *self.home.glob("*.log"), *self.home.glob("qemu/log/*.log")]
        return "".join(f"{file}:\n{processes.tail_of_file(file, 25)}\n" for file in files)


class Machine(ExitStack):
    """A guest with two vCPUs, all of whose disks are ours, in files that two targets can share.

    Firmware boots it from `boot_bus`. Its disks "blk" and "scsi" are splits of a delay bdev.
    """

    def __init__(self, folder, boot_bus, emulator=None, *, packed=False):
        super().__init__()
        self.name, self.boot_bus, self.emulator = folder.name, boot_bus, emulator
        self.site = self.enter_context(Site(folder))
        self.drive = folder / "drive.raw"
        self.uuid = uuid.uuid4()
        self.spent, self.packed = False, packed

    def boot(self):
        folder, target = self.site.folder, self.site.target
        write_boot_disk(folder / "boot.raw")
        write_root_disk(folder / "root.raw")
        storage.create_file(self.drive, len(BUSES) * DISK_BYTES)
        self.serve(self.site)
        storage.create_file(folder / "pool.raw", DISK_BYTES)
        storage.create_bdev(target, "pool", "uring", 512, folder / "pool.raw")
        target.call("bdev_delay_create", name="slow-pool", base_bdev_name="pool", **UNEVEN_US)
        target.call("bdev_lvol_create_lvstore", bdev_name="slow-pool", lvs_name="tank")
        self.now_at(self.site)
        for attempts_left in (2, 1, 0):
            log = self.site.home / f"qemu/log/{self.name}.log"
            log.unlink(missing_ok=True)
            try:
                return guests.boot([self.guest], timeout_s=400)
            except guests.GuestError:
                # Under TCG, QEMU 10.0 now and then aborts on this while firmware maps its devices.
                if not attempts_left or "iotlb_to_section: Assertion" not in log.read_text():
                    raise
        return None

    def serve(self, site):
        """Give a site this machine's disks and definition."""
        target, files = site.target, self.drive.parent
        emulator = f"<emulator>{self.emulator}</emulator>" if self.emulator else ""
        own = f"<uuid>{self.uuid}</uuid><devices>{emulator}"
        site.define(self.name, lambda xml: xml.replace("<devices>", own))
        for name in ("boot", "root"):
            path = files / f"{name}.raw"
            disks.create(
                target, name, path=path, bus=self.boot_bus, shared=True, packed=self.packed
            )
        storage.create_bdev(target, "drive", "aio", 512, self.drive, shared=True)
        target.call("bdev_delay_create", name="slow", base_bdev_name="drive", **UNEVEN_US)
        parts = target.call("bdev_split_create", base_bdev="slow", split_count=len(BUSES))
        for bus, part in zip(BUSES, parts, strict=True):
            disks.create_on_bdev(target, bus, part, bus=bus, packed=self.packed)
        attachments.attach(target, site.connection, "boot", self.name, queues=4)
        if self.boot_bus == "scsi":
            disks.move(target, disks.find(target, "root"), "boot")
            # Ahead of the first blk disk, which is libvirt's choice.
            definition = site.virsh("dumpxml", self.name)
            site.connection.defineXML(
                definition.replace("num_queues=4", "num_queues=4,bootindex=0")
            )
        for name in ("root", *BUSES):
            attachments.attach(target, site.connection, name, self.name)

    def now_at(self, site):
        self.site = site
        self.guest = Guest(site.connection.lookupByName(self.name), site.home / f"{self.name}.log")

    def await_agent(self):
        """libvirt connects to the agent of a guest that it has resumed a moment later."""
        wait_until(self.guest.is_up, "the guest agent")

    def save_and_restore(self):
        site, saved = self.site, self.site.home / "saved"
        site.virsh("save", self.name, saved)
        await_hang_ups(site.target)
        site.virsh("restore", saved)
        saved.unlink()
        self.await_agent()

    def migrate_to(self, site):
        """Both sites are on one host, so the domain's paths change with the site."""
        source, file = self.site, site.folder / "arriving.xml"
        definition = source.virsh("dumpxml", "--migratable", self.name)
        file.write_text(definition.replace(f"{source.folder}/", f"{site.folder}/"))
        source.virsh("migrate-setmaxdowntime", self.name, 1000)
        stream = f"unix://{site.home}/migration"
        source.virsh("migrate", "--live", self.name, site.uri, stream, "--xml", file)
        self.now_at(site)
        self.await_agent()

    @contextmanager
    def plugged(self, *names):
        """Attach disks to the running guest for the length of the block, and then delete them."""
        site = self.site
        for name in names:
            assert attachments.attach(site.target, site.connection, name, self.name)
        yield list(names)
        for name in names:
            assert attachments.detach(site.target, site.connection, name, self.name)
            wait_until(lambda name=name: not disks.find(site.target, name).connected)
            disks.delete(site.target, name)

    def with_lvols(self, buses=BUSES):
        """`plugged` with a new thin volume on each bus."""
        for bus in buses:
            disks.create_in_pool(self.site.target, f"{bus}-lvol", "tank", 16 * MIB, bus=bus)
        return self.plugged(*(f"{bus}-lvol" for bus in buses))
