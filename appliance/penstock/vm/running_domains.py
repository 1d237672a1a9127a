"""A domain that the user already runs, which we reach only through its own guest agent.

Nothing is assumed of the guest but Linux, a POSIX shell and fio. Every process that a run starts
there carries the run's id, and all else that it creates is named after that id, so that
`clean_up` needs to know nothing more.
"""

import base64
import os
import time
import xml.etree.ElementTree as ET
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Self

import libvirt

from penstock.errors import NotFound, PenstockError
from penstock.util import paths
from penstock.vm import guest_limits, hypervisor
from penstock.vm.guests import Guest, GuestDisk, GuestError

SCRIPTS = paths.DATA / "vm-images" / "running-domain"

_POLL_S = 1
_DESCRIBE = """
    uname -r
    if [ -d /sys/fs/cgroup/blkio ]; then echo v1
    elif grep -qsw io /sys/fs/cgroup/cgroup.subtree_control; then echo v2
    elif grep -qsw io /sys/fs/cgroup/cgroup.controllers; then echo v2-off
    else echo none; fi
    if fio --enghelp=libaio >/dev/null 2>&1; then fio --version; fi
"""
# The arguments are the cgroup, and then the name and the value of each file to write.
_SET_LIMITS = """
    [ -d /sys/fs/cgroup/blkio ] || echo +io >/sys/fs/cgroup/cgroup.subtree_control
    mkdir -p "$1"
    cd "$1"
    shift
    while [ $# -gt 0 ]; do
        echo "$2" >"$1"
        echo "$1: $(cat "$1")"
        shift 2
    done
"""


@dataclass(frozen=True)
class System:
    """What a guest runs."""

    kernel: str
    cgroup: Literal["v1", "v2"] | None
    """The version of cgroups that can limit its I/O, if any can."""
    io_controller_is_off: bool
    fio: str


@dataclass(frozen=True)
class Exit:
    status: int | None
    """None if a signal ended the program."""
    output: bytes


@dataclass(frozen=True)
class RunningDomain(Guest):
    """A user's domain, as the run with this id uses it."""

    run_id: str

    @classmethod
    def of(cls, domain: libvirt.virDomain, run_id: str) -> Self:
        return cls(domain, Path(os.devnull), run_id)

    @classmethod
    def find(cls, connection: libvirt.virConnect, name: str, run_id: str) -> Self:
        """Look a domain up, and refuse one whose agent would not run our commands."""
        with hypervisor.explained(f"cannot ask libvirt about {name}"):
            found = [each for each in connection.listAllDomains() if each.name() == name]
            if not found:
                raise NotFound(
                    f"{connection.getURI()} has no domain named {name}; `virsh list` shows them, "
                    "and --connect names another libvirt"
                )
            guest = cls.of(found[0], run_id)
            guest._check_agent()
        return guest

    @property
    def definition(self) -> ET.Element:
        return ET.fromstring(self.domain.XMLDesc())

    @property
    def folder(self) -> str:
        """The guest's folder for the run's files."""
        return f"/run/penstock-{self.run_id}"

    def cgroup(self, version: str | None) -> str:
        """The guest's cgroup for the run's fio. It exists once a limit has been set."""
        return f"/sys/fs/cgroup{'/blkio' if version == 'v1' else ''}/penstock-{self.run_id}"

    def run(self, *command: str, timeout_s: float = 120) -> str:
        return super().run(*self._tagged(command), timeout_s=timeout_s)

    def failure(self, what: str, until: str | None = None) -> GuestError:
        """The user's console is not ours to read."""
        return GuestError(f"{self.name} {what}")

    def describe(self) -> System:
        """Refuse a guest without fio."""
        kernel, cgroup, *fio = self.shell(_DESCRIBE).splitlines()
        if not fio:
            raise self.failure(
                "has no fio with the libaio engine; install fio in the guest, and on Fedora or "
                "RHEL also fio-engine-libaio"
            )
        version: Literal["v1", "v2"] = "v1" if cgroup == "v1" else "v2"
        return System(kernel, None if cgroup == "none" else version, cgroup == "v2-off", fio[0])

    def set_limits(self, version: str | None, disk: GuestDisk, rates: guest_limits.Rates) -> None:
        """Replace the limits of the run's cgroup, and read them back. Nothing else is limited."""
        values = asdict(rates)
        if version == "v1":
            files = {guest_limits.V1_FILES[key]: str(rate or 0) for key, rate in values.items()}
        else:
            pairs = (f"{guest_limits.V2_KEYS[key]}={rate or 'max'}" for key, rate in values.items())
            files = {"io.max": " ".join(pairs)}
        writes = (word for name, text in files.items() for word in (name, f"{disk.number} {text}"))
        output = self.shell(_SET_LIMITS, self.cgroup(version), *writes)
        if (shown := guest_limits.parse(output, disk.number)) != rates:
            raise self.failure(f"took the limits {values} on {disk.path} as {asdict(shown)}")

    def clean_up(self, *, turn_io_off: bool) -> None:
        """End the run's processes, and remove its cgroup and files."""
        script = (SCRIPTS / "clean-up.sh").read_text()
        # This is the one command without the run's id in its environment, or it would end itself.
        super().run("sh", "-ec", script, "sh", self.run_id, "io" if turn_io_off else "")

    def start(self, script: str, *arguments: str) -> int:
        """Like `shell`, but returns at once with the process id to pass to `poll`."""
        path, *words = self._tagged(("sh", "-ec", script, "sh", *arguments))
        started = self._call_agent("guest-exec", path=path, arg=words, **{"capture-output": True})
        return int(started["pid"])

    def poll(self, pid: int) -> Exit | None:
        """How a process ended, or None while it runs."""
        if not (status := self._exit_status(pid)):
            return None
        streams = (base64.b64decode(status.get(key, "")) for key in ("err-data", "out-data"))
        return Exit(status.get("exitcode"), b"".join(streams))

    def _tagged(self, command: Sequence[str]) -> list[str]:
        return ["env", f"PENSTOCK_RUN={self.run_id}", *command]

    def _check_agent(self) -> None:
        if self.domain.state()[0] != libvirt.VIR_DOMAIN_RUNNING:
            raise self.failure("is not running; start or resume it with virsh")
        port = self.definition.find("devices/channel/target[@name='org.qemu.guest_agent.0']")
        if port is None:
            raise self.failure("has no channel for a guest agent; add org.qemu.guest_agent.0 to it")
        if port.get("state") != "connected":
            raise self.failure("has no guest agent running; install and start qemu-guest-agent")
        commands = self._call_agent("guest-info", timeout_s=30)["supported_commands"]
        enabled = {each["name"] for each in commands if each["enabled"]}
        if {"guest-exec", "guest-exec-status"} <= enabled:
            return
        if "guest-fsfreeze-thaw" in enabled and "guest-fsfreeze-freeze" not in enabled:
            raise self.failure("has its file systems frozen; try again once they are thawed")
        raise self.failure(
            "has an agent that runs no commands; allow guest-exec and guest-exec-status in "
            "qemu-guest-agent's settings"
        )


def await_all(
    started: Sequence[tuple[RunningDomain, int]],
    timeout_s: float,
    watch: Callable[[], None] = lambda: None,
) -> list[Exit | PenstockError | None]:
    """Wait for a process in each guest. Each has its end, its agent's error, or None if it runs on.

    This uses no threads, so Ctrl-C ends the wait at once.
    """
    ends: list[Exit | PenstockError | None] = [None] * len(started)
    deadline = time.monotonic() + timeout_s
    while None in ends and time.monotonic() < deadline:
        time.sleep(_POLL_S)
        watch()
        for index, (guest, pid) in enumerate(started):
            try:
                ends[index] = ends[index] or guest.poll(pid)
            except GuestError as error:
                ends[index] = error
    return ends
