"""Limits on a guest's disk, set inside the guest with cgroup-tools (cgroup v2, `io.max`).

A limit counts as set only once the guest's kernel has shown it back.
"""

from penstock.guests import Guest, GuestDisk, GuestError

GROUP = "penstock"


def create(guest: Guest) -> None:
    """Make the cgroup that limits apply to."""
    guest.run("cgcreate", "-g", f"io:{GROUP}")


def inside(*command: str) -> list[str]:
    """The command line that runs a program in the cgroup."""
    return ["cgexec", "-g", f"io:{GROUP}", *command]


def set_iops_limit(guest: Guest, disk: GuestDisk, iops: int | None) -> None:
    """Limit reads and writes to `iops` each, or lift the limit with None."""
    value = "max" if iops is None else iops
    guest.run("cgset", "-r", f"io.max={disk.number} riops={value} wiops={value}", GROUP)
    shown = iops_limits(guest, disk)
    if shown != (iops, iops):
        raise GuestError(
            f"{guest.name}: the limit on {disk.path} was set to {value}, but reads back as {shown}"
        )


def iops_limits(guest: Guest, disk: GuestDisk) -> tuple[int | None, int | None]:
    """The read and write limits in force. None is no limit."""
    settings: dict[str, str] = {}
    for line in guest.run("cgget", "-n", "-v", "-r", "io.max", GROUP).splitlines():
        if line.split()[:1] == [disk.number]:
            settings = dict(field.split("=") for field in line.split()[1:])
    read, write = (settings.get(key, "max") for key in ("riops", "wiops"))
    return None if read == "max" else int(read), None if write == "max" else int(write)
