"""The channel to a guest's fio server: a virtio-serial port whose host end is a Unix socket.

The socket is in a folder that no other user may enter. There is no other way to reach the server.
"""

import os
import xml.etree.ElementTree as ET
from pathlib import Path

from penstock.util import processes
from penstock.vm import domains

PORT_NAME = "org.penstock.fio.0"


def socket_in(guest_folder: Path) -> Path:
    """Where libvirt listens for the guest whose files are in this folder."""
    return guest_folder / "fio" / "sock"


def make_folder(guest_folder: Path, qemu_uid: int) -> None:
    """Create the socket's folder. libvirt creates the socket, as root or as QEMU's user."""
    folder = socket_in(guest_folder).parent
    folder.mkdir(mode=0o700)
    if os.geteuid() == 0:
        os.chown(folder, qemu_uid, -1)
    elif qemu_uid != os.geteuid():
        # The system's libvirt gives the socket to QEMU's user. It inherits this ACL, for us.
        processes.add_acl(folder, f"default:user:{os.geteuid()}:rw")


def add(domain: ET.Element, guest_folder: Path) -> None:
    """Add the port to a domain, after the guest agent's port, which must be the first."""
    values = {"socket": socket_in(guest_folder), "name": PORT_NAME}
    (devices,) = domain.iterfind("devices")
    devices.append(domains.from_template("fio-channel", **values))


def socket_of(domain: ET.Element) -> Path | None:
    source = domain.find(f"devices/channel/target[@name='{PORT_NAME}']/../source")
    return None if source is None else Path(source.attrib["path"])
