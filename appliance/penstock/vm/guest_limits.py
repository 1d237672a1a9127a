"""Limits on a guest's disk, set inside the guest with cgroup-tools: v2 `io.max`, or v1 blkio.

Each script detects the guest's version. A limit counts as set only once it has been read back.
"""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

from penstock.vm.guests import Guest, GuestDisk, GuestError

GROUP = "penstock"

_CONTROLLER = "if [ -d /sys/fs/cgroup/blkio ]; then controller=blkio; else controller=io; fi"
V2_KEYS = {
    "read_iops": "riops",
    "write_iops": "wiops",
    "read_bandwidth": "rbps",
    "write_bandwidth": "wbps",
}
V1_FILES = {key: f"blkio.throttle.{key.replace('bandwidth', 'bps')}_device" for key in V2_KEYS}
_READ_LIMITS = f"""
    if [ -d /sys/fs/cgroup/blkio/{GROUP} ]; then
        cgget -n -r {" -r ".join(V1_FILES.values())} {GROUP}
    elif [ -e /sys/fs/cgroup/{GROUP}/io.max ]; then
        cgget -n -r io.max {GROUP}
    fi
"""
# io.max refuses 1, and both versions treat the largest 32-bit count as no limit.
_MIN_RATE, _MAX_IOPS, _MAX_BANDWIDTH = 2, 2**32 - 2, 2**63


@dataclass(frozen=True)
class Rates:
    """Requests or bytes per second. None means no limit."""

    read_iops: int | None = None
    write_iops: int | None = None
    read_bandwidth: int | None = None
    write_bandwidth: int | None = None


def create(guest: Guest) -> None:
    """Make the cgroup that limits apply to, unless it exists."""
    guest.shell(f'{_CONTROLLER}; cgcreate -g "$controller:{GROUP}"')


def inside(*command: str) -> list[str]:
    """The command line that runs a program in the cgroup."""
    return ["sh", "-c", f'{_CONTROLLER}; exec cgexec -g "$controller:{GROUP}" "$@"', "sh", *command]


def change_limits(guest: Guest, disk: GuestDisk, changes: Mapping[str, int | None]) -> Rates:
    """Change some fields of `Rates`, or none, and return all that are then in force."""
    for key, value in changes.items():
        maximum = _MAX_IOPS if key.endswith("iops") else _MAX_BANDWIDTH
        if value is not None and not _MIN_RATE <= value <= maximum:
            raise GuestError(
                f"{guest.name}: a cgroup cannot limit {key} to {value:,}; choose from "
                f"{_MIN_RATE} to {maximum:,}, or set the limit in the target"
            )
    v2 = " ".join(f"{V2_KEYS[key]}={value or 'max'}" for key, value in changes.items())
    v1 = [f"-r{V1_FILES[key]}={disk.number} {value or 0}" for key, value in changes.items()]
    # This is one script, because under TCG each call to the agent takes most of a second.
    write = f"""
        {_CONTROLLER}
        cgcreate -g "$controller:{GROUP}"
        [ "$controller" = blkio ] && shift || set -- "$1"
        cgset "$@" {GROUP}
    """
    script = (write if changes else "") + _READ_LIMITS
    shown = parse(guest.shell(script, f"-rio.max={disk.number} {v2}", *v1), disk.number)
    if shown != replace(shown, **changes):
        raise GuestError(
            f"{guest.name}: the limits on {disk.path} were set to {dict(changes)}, "
            f"but read back as {asdict(shown)}"
        )
    return shown


def set_iops_limit(guest: Guest, disk: GuestDisk, iops: int | None) -> None:
    """Limit reads and writes to `iops` each, or lift the limit with None."""
    change_limits(guest, disk, {"read_iops": iops, "write_iops": iops})


def parse(output: str, number: str) -> Rates:
    """One device's limits in the output of `cgget -n`, which indents a value's further lines."""
    found = {}
    for file, text in re.findall(r"^([a-z_.]+):(.*(?:\n\t.*)*)", output, re.MULTILINE):
        for device, *fields in filter(None, map(str.split, text.splitlines())):
            if device == number:
                for field in fields:
                    key, _, value = field.rpartition("=")
                    found[key or file] = value
    values = {key: found.get(V2_KEYS[key]) or found.get(V1_FILES[key], "") for key in V2_KEYS}
    return Rates(**{key: int(value) for key, value in values.items() if value.isdecimal()})
