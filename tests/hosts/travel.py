"""A user's domain that costs next to nothing, and a tap that breaks libvirt's calls."""

import socket
import struct
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import libvirt

from penstock.util import processes
from penstock.vm import attachments

from ..framework.waiting import wait_until

NAME = "my vm"
DOMAIN = f"""
<domain type="qemu">
  <name>{NAME}</name>
  <memory unit="MiB">32</memory>
  <memoryBacking><source type="memfd"/><access mode="shared"/></memoryBacking>
  <os><type arch="x86_64" machine="pc">hvm</type></os>
  <features><acpi/></features>
  <devices><controller type="usb" model="none"/></devices>
</domain>
"""
# From libvirt's remote protocol.
PROGRAM = 0x20008086
RESUME, PREPARE, FINISH, CONFIRM = 28, 303, 306, 307
CALL, REPLY = 0, 1


def boot_sector(folder):
    """See counter.s."""
    source, made = Path(__file__).with_name("counter.s"), folder / "counter"
    processes.run("as", "--32", "-o", f"{made}.o", source)
    flat = ["-m", "elf_i386", "-Ttext=0x7c00", "-e", "0x7c00", "--oformat=binary"]
    processes.run("ld", *flat, "-o", made, f"{made}.o")
    return made.read_bytes()


def start_guest(host, disk, xml=DOMAIN):
    domain = host.libvirt.defineXML(xml)
    attachments.attach(host.target, host.libvirt, disk, NAME)
    domain.create()
    return domain


def counts_on(read):
    """Wait for the guest to count further. `read(offset, length)` reads its disk."""

    def count():
        return int.from_bytes(read(512, 4), "little")

    before = count()
    wait_until(lambda: count() > before + 3, "the guest to count on", 60)


def state_on(host):
    names = {libvirt.VIR_DOMAIN_RUNNING: "running", libvirt.VIR_DOMAIN_PAUSED: "paused"}
    try:
        return names.get(host.libvirt.lookupByName(NAME).state()[0], "off")
    except libvirt.libvirtError as error:
        assert error.get_error_code() == libvirt.VIR_ERR_NO_DOMAIN
        return None


class Tap(ExitStack):
    """A second socket of a host's libvirt, which passes its messages on one by one."""

    def __init__(self, host):
        super().__init__()
        self.path, self._far, self._traps = host.folder / "tap", host.libvirt_socket, {}
        self._listener = self.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(str(self.path))
        self._listener.listen()
        self.callback(self._listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept, daemon=True).start()

    def lose(self, procedure, kind, accident=lambda: None):
        """Once, in place of passing this message on, call `accident` and end its connection."""
        self._traps[PROGRAM, procedure, kind] = accident, True

    def pause(self, procedure, kind, action):
        """Once, call `action` before passing this message on."""
        self._traps[PROGRAM, procedure, kind] = action, False

    @property
    def has_sprung(self):
        return not self._traps

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.socket(socket.AF_UNIX)
                far.connect(str(self._far))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink):
        with suppress(OSError), source.makefile("rb") as stream:
            while len(header := stream.read(20)) == 20:
                length, program, _version, procedure, kind = struct.unpack(">5I", header)
                message = header + stream.read(length - 20)
                if trap := self._traps.pop((program, procedure, kind), None):
                    action, is_lost = trap
                    action()
                    if is_lost:
                        break
                sink.sendall(message)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()
