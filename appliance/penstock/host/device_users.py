"""Finds out, without changing anything, what on the host uses a disk or a device file.

Each finding is a phrase for a message, such as "nvme0n1p2 is mounted on /srv".
"""

import errno
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from penstock.host.pci import read_attribute

# udev opens every disk for a moment whenever it appears or changes.
_TRANSIENT_READERS = ("systemd-udevd", "(udev-worker)")


def of_disk(name: str, root: Path) -> list[str]:
    """How the kernel uses a disk or its partitions, through any stack of dm and md devices."""
    found = [use for part in with_partitions(name, root) for use in _kernel_uses(part, root)]
    # An exclusive open also detects mounts in other namespaces, and btrfs or ZFS members.
    if not found and _is_open_exclusively(root / "dev" / name):
        found.append(f"{name} is open exclusively")
    return found


def with_partitions(name: str, root: Path) -> list[str]:
    markers = (root / "sys/class/block" / name).glob("*/partition")
    return [name, *sorted(marker.parent.name for marker in markers)]


def of_path(path: Path, root: Path) -> list[str]:
    """What uses a block device or a file, given by its real path."""
    if path.is_block_device():
        number = path.stat().st_rdev
        name = (root / f"sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve().name
        return of_disk(name, root) + processes_with(with_partitions(name, root), root)
    return [*_loops_on({str(path)}, path.name, root), *processes_with([str(path)], root)]


def processes_with(names: Collection[str], root: Path) -> list[str]:
    """The processes that have these files (absolute, or in /dev) open. Only root sees them all."""
    wanted = {str(Path("/dev", name)) for name in names}
    found = []
    for process in root.glob("proc/[0-9]*") if wanted else ():
        open_files = set()
        with suppress(OSError):  # A process may exit or close a file during the scan.
            for descriptor in (process / "fd").iterdir():
                with suppress(OSError):
                    open_files.add(str(descriptor.readlink()))
        for path in sorted(wanted & open_files):
            if (command := read_attribute(process / "comm")) not in _TRANSIENT_READERS:
                found.append(f"{command} (pid {process.name}) has {path} open")
    return found


def _kernel_uses(name: str, root: Path) -> Iterator[str]:
    folder = root / "sys/class/block" / name
    number = read_attribute(folder / "dev")
    mapped_name = read_attribute(folder / "dm/name")
    paths = {f"/dev/{name}", f"/dev/mapper/{mapped_name}"}
    for line in (root / "proc/self/mountinfo").read_text(errors="replace").splitlines():
        mount, _, file_system = (part.split(" ") for part in line.partition(" - "))
        # btrfs reports a device number of its own, and the root may be called /dev/root.
        if mount[2] == number or file_system[1] in paths:
            is_root = mount[4] == "/"
            yield f"{name} " + (
                "holds the root file system" if is_root else f"is mounted on {mount[4]}"
            )
    if paths.intersection(read_attribute(root / "proc/swaps").split()):
        yield f"{name} is swap space"
    yield from _loops_on(paths, name, root)
    for holder in sorted(folder.glob("holders/*")):
        yield f"{name} is part of {holder.name}"
        for part in with_partitions(holder.name, root):
            yield from _kernel_uses(part, root)


def _loops_on(paths: set[str], name: str, root: Path) -> Iterator[str]:
    for file in root.glob("sys/class/block/loop*/loop/backing_file"):
        if read_attribute(file) in paths:
            yield f"{name} is behind {file.parents[1].name}"


def _is_open_exclusively(path: Path) -> bool:
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_EXCL))
    except OSError as error:
        return error.errno == errno.EBUSY
    return False
