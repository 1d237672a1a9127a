"""The disks of a user's running domain as its own kernel sees them: their uses and their data.

Whenever something cannot be told, a disk counts as one that holds data.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from penstock.util import units
from penstock.vm import running_domains
from penstock.vm.guests import GuestDisk, GuestError
from penstock.vm.running_domains import Exit, RunningDomain

_SIGNATURE = 'blkid -p -o value -s TYPE -s PTTYPE "$1" 2>/dev/null || true'
# Direct reads leave the guest's page cache as it was. If dd fails, cmp finds its input too short.
_IS_ZERO = 'dd if="$1" bs=1M iflag=direct 2>/dev/null | cmp -s -n "$2" - /dev/zero'


@dataclass(frozen=True)
class FoundDisk(GuestDisk):
    size_bytes: int
    is_read_only: bool
    scheduler: str
    serial: str
    use: str | None = None
    """What uses it or one of its partitions, such as "mounted on /srv"."""

    @property
    def name(self) -> str:
        return self.path.removeprefix("/dev/")

    def __str__(self) -> str:
        details = (units.format_size(self.size_bytes), self.serial, self.use)
        return f"{self.name} ({', '.join(filter(None, details))})"


def list_disks(guest: RunningDomain) -> list[FoundDisk]:
    """The guest's whole disks."""
    output = guest.shell((running_domains.SCRIPTS / "list-disks.sh").read_text())
    found: dict[str, FoundDisk] = {}
    try:
        for kind, name, rest in (line.split(" ", 2) for line in output.splitlines()):
            if kind == "disk":
                number, sectors, read_only, scheduler, serial = rest.split(" ", 4)
                facts = (512 * int(sectors), read_only == "1", scheduler, serial.strip())
                found[name] = FoundDisk(f"/dev/{name}", number, *facts)
            elif not found[name].use:  # The first use is the most telling.
                found[name] = replace(found[name], use=rest)
    except (KeyError, ValueError) as error:
        raise guest.failure(f"listed its disks in an unknown form: {output[:200]!r}") from error
    return list(found.values())


def signature(guest: RunningDomain, disk: GuestDisk) -> str | None:
    """The file system, partition table or other known format that a disk holds."""
    return ", ".join(guest.shell(_SIGNATURE, disk.path).split()) or None


def are_blank(disks: Sequence[tuple[RunningDomain, FoundDisk]], most_bytes: int = 0) -> list[bool]:
    """Whether each disk holds only zeroes, in all of it or in its first `most_bytes`."""
    started = []
    for guest, disk in disks:
        size_bytes = min(most_bytes or disk.size_bytes, disk.size_bytes)
        started.append((guest, guest.start(_IS_ZERO, disk.path, str(size_bytes))))
    ends = running_domains.await_all(started, math.inf)
    if error := next((end for end in ends if isinstance(end, GuestError)), None):
        raise error
    return [isinstance(end, Exit) and end.status == 0 for end in ends]


def make_blank(guest: RunningDomain, disk: FoundDisk) -> None:
    """Zero a disk by discarding it. This fails on a disk that could do so only by writing."""
    command = ("fallocate", "--punch-hole", "--length", str(disk.size_bytes), disk.path)
    # After a time-out it would go on zeroing a disk that the user has got back.
    guest.run(*command, timeout_s=math.inf)
