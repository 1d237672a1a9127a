"""libvirt's hook runs this before it starts a QEMU, with the domain's XML as its input.

The start fails, with our message, if QEMU could not reach one of its Penstock disks. libvirt waits
for the hook, so this must not call libvirt.
"""

import os
import sys
import time
import xml.etree.ElementTree as ET
from pathlib import Path

from penstock.util.waiting import wait_until
from penstock.vm import command_line, socket_probe

_SERVICE_FOLDERS = ("/run/penstock/", "/var/run/penstock/")
# This is long enough for the target to restart.
WAIT_S = 10
# For this long after the host boots, a disk's device may still be on its way.
_BOOT_S = 180


def our_sockets(domain: ET.Element) -> list[Path]:
    """The sockets that Penstock added, or that its service has. Other servers are left alone."""
    named = [
        (source.get("path", ""), "".join(each.get("name", "") for each in disk.iterfind("alias")))
        for disk in domain.iterfind("devices/disk[@type='vhostuser']")
        for source in disk.iterfind("source")
    ]
    named += [
        (each.properties.get("path", ""), each.properties.get("id", ""))
        for each in command_line.chardevs(domain)
        if not each.is_on("server")
    ]
    return [
        Path(path)
        for path, name in named
        if path.startswith(_SERVICE_FOLDERS) or name.startswith(("ua-penstock-", "penstock-"))
    ]


def obstacle(domain: ET.Element, wait_s: float) -> str | None:
    """Why the domain's QEMU cannot reach one of its disks, if that lasts for `wait_s`."""
    qemu = socket_probe.Credentials.of(domain, os.geteuid(), os.getegid())
    waiting, found = our_sockets(domain), None

    def reaches_all() -> bool:
        nonlocal found
        while waiting and not (found := socket_probe.obstacle(waiting[0], qemu)):
            del waiting[0]
        return not waiting

    if wait_until(reaches_all, wait_s, interval_s=1):
        return None
    return f"disk {waiting[0].name} is unreachable: {found}"


if __name__ == "__main__":
    _uptime_s = time.clock_gettime(time.CLOCK_BOOTTIME)
    if _found := obstacle(ET.parse(sys.stdin.buffer).getroot(), max(WAIT_S, _BOOT_S - _uptime_s)):
        sys.exit(f"penstock: {_found}")
