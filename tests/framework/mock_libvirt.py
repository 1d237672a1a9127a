"""A private libvirtd whose guests cost nothing, for tests of commands that talk to domains.

`qemu` is its QEMU driver, for domains that stay shut off. `fake` is its test driver, whose domains
"run", freeze, thaw and are saved. libvirtd holds their state, so all processes agree on it.
"""

from contextlib import ExitStack, closing
from xml.sax.saxutils import quoteattr

from penstock.util import processes
from penstock.vm import hypervisor

SHARED = "<memoryBacking><source type='memfd'/><access mode='shared'/></memoryBacking>"
AGENT = """<channel type='unix'><source mode='bind' path='/run/agent'/>
<target type='virtio' name='org.qemu.guest_agent.0'/></channel>"""


def definition(name, *, kind="qemu", sockets=(), memory=SHARED, devices="", arguments=()):
    """A domain with a vhost-user-blk <disk> for each socket, and these arguments for QEMU."""
    for letter, socket in zip("abcdefghijklmnopqrstuvwxyz", sockets, strict=False):
        devices += (
            "<disk type='vhostuser'><driver name='qemu' type='raw'/>"
            f"<source type='unix' path={quoteattr(str(socket))}/>"
            f"<target dev='vd{letter}' bus='virtio'/></disk>"
        )
    line = "".join(f"<qemu:arg value={quoteattr(each)}/>" for each in arguments)
    return (
        f"<domain type='{kind}' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>"
        f"<name>{name}</name><memory unit='MiB'>128</memory>{memory}"
        f"<os><type arch='x86_64' machine='pc'>hvm</type></os><devices>{devices}</devices>"
        + (f"<qemu:commandline>{line}</qemu:commandline>" if line else "")
        + "</domain>"
    )


class MockLibvirt(ExitStack):
    """`folder` must exist, have a short path, and be in a folder that all users may enter."""

    def __init__(self, folder):
        super().__init__()
        self.qemu_uri = hypervisor.private_uri(folder)
        self.fake_uri = self.qemu_uri.replace("qemu+unix:///session", "test+unix:///default")
        with ExitStack() as undo:
            self.process = hypervisor.start_private(folder)
            undo.callback(processes.stop, self.process)
            self.qemu = undo.enter_context(closing(hypervisor.connect(self.qemu_uri)))
            # The test driver forgets its domains when its last connection closes.
            self.fake = undo.enter_context(closing(hypervisor.connect(self.fake_uri)))
            self.push(undo.pop_all())

    def start_guest(self, name, *sockets):
        """A running domain of `fake` with a guest agent. It does not connect to the sockets."""
        text = definition(name, kind="test", sockets=sockets, devices=AGENT)
        domain = self.fake.defineXML(text.replace("arch='x86_64' machine='pc'", ""))
        domain.create()
        return domain


def is_frozen(domain):
    """The driver has no query for this, so /boot is frozen, and thawed again if it was not before.

    A command that freezes the guest at this very moment may therefore find /boot thawed.
    """
    if domain.fsFreeze(["/boot"]) == 0:
        return True
    domain.fsThaw(["/boot"])
    return False
