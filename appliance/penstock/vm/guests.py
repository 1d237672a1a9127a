"""Boots guests, and runs commands in them through qemu-guest-agent.

An error about a guest always names it, and quotes the end of its console log.
"""

import base64
import json
import re
import time
import xml.etree.ElementTree as ET
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import libvirt
import libvirt_qemu

from penstock.errors import PenstockError
from penstock.host import facts
from penstock.util import processes, units
from penstock.util.progress import Progress, silent
from penstock.util.waiting import wait_until
from penstock.vm import guest_definition, hypervisor

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")

_AGENT_TIMEOUT_S = 60
_TERMINAL_CODES = re.compile(r"\x1b(\[[0-9;?=!]*[A-Za-z]|.)|[\x00-\x08\x0b-\x1f]")
# With panic=-1 a guest that cannot boot restarts for ever, so the log is the only sign.
_PANIC = "Kernel panic - not syncing"
_BOOT_ID = "/proc/sys/kernel/random/boot_id"


class GuestError(PenstockError):
    """A guest did not come up, stopped answering, or failed a command."""


@dataclass(frozen=True)
class GuestDisk:
    path: str
    number: str
    """The device number, as MAJOR:MINOR."""


@dataclass(frozen=True)
class Guest:
    """A domain that runs our image."""

    domain: libvirt.virDomain
    console_log: Path

    @property
    def name(self) -> str:
        return str(self.domain.name())

    def run(self, *command: str, timeout_s: float = 120) -> str:
        """Run a program as root and return its output. Any status but 0 is an error."""
        arguments: dict[str, Any] = {"path": command[0], "arg": command[1:], "capture-output": True}
        pid = self._call_agent("guest-exec", **arguments)["pid"]
        # Each question takes CPU time from the program, if the guest is emulated.
        status = wait_until(
            lambda: self._exit_status(pid), timeout_s, interval_s=0.1, backs_off_to_s=0.5
        )
        if not status:
            raise self.failure(f"did not finish {command[0]} in {timeout_s:g} s")
        output, errors = (
            base64.b64decode(status.get(key, "")).decode(errors="replace")
            for key in ("out-data", "err-data")
        )
        if status.get("exitcode") != 0:
            ending = status.get("exitcode", f"signal {status.get('signal')}")
            raise GuestError(
                f"{self.name}: {command[0]} failed ({ending}):\n{processes.tail(output + errors)}"
            )
        return output

    def shell(self, script: str, *arguments: str, timeout_s: float = 120) -> str:
        """Run a script under `sh -e`. Values go in `arguments`, where they stay text."""
        return self.run("sh", "-ec", script, "sh", *arguments, timeout_s=timeout_s)

    def find_disk(self, serial: str, timeout_s: float = 30) -> GuestDisk:
        """The disk with this serial number, waiting for it if it was only just plugged in."""

        def look_up() -> GuestDisk | None:
            with suppress(GuestError):
                return GuestDisk(*self.run("disk-by-serial", serial).split())
            return None

        if disk := wait_until(look_up, timeout_s, interval_s=0.5):
            return disk
        raise self.failure(f"has no disk with the serial number {serial}")

    def reboot(self, timeout_s: float = 300) -> None:
        """Restart the guest's system inside the same QEMU, and wait for it."""
        self.run("rm", guest_definition.READY_FILE)
        boot = self.run("cat", _BOOT_ID)
        self._call_agent("guest-exec", path="shutdown", arg=["-r"])
        if not wait_until(lambda: self._has_rebooted(boot), timeout_s, interval_s=0.5):
            raise self.failure(f"did not come back in {timeout_s:g} s")

    def is_up(self) -> bool:
        """Whether the guest has finished booting. If the boot has failed, this raises."""
        self._check_still_booting()
        if not self._agent_answers():
            return False
        if not self._finish_set_up():
            raise self.failure("did not come up: cloud-init did not finish")
        return True

    def crashed_in_firmware(self) -> bool:
        """Whether QEMU ended by itself before the guest had printed anything."""
        crashed = [libvirt.VIR_DOMAIN_SHUTOFF, libvirt.VIR_DOMAIN_SHUTOFF_CRASHED]
        return bool(self.domain.state() == crashed) and not self._console()

    def failure(self, what: str, until: str | None = None) -> GuestError:
        """An error that names the guest and shows its console, up to the line with `until`."""
        console = self._console()
        if until:
            before, found, after = console.partition(until)
            console = before + found + after.partition("\n")[0]
        return GuestError(f"{self.name} {what}. Its console log ends:\n{processes.tail(console)}")

    def _check_still_booting(self) -> None:
        if not self.domain.isActive():
            raise self.failure("stopped while it was booting")
        if _PANIC in self._console():
            raise self.failure("did not come up: its kernel panicked", until=_PANIC)

    def _console(self) -> str:
        try:
            return _TERMINAL_CODES.sub("", self.console_log.read_text(errors="replace"))
        except OSError as error:
            return f"({self.console_log}: {error.strerror})"

    def _agent_answers(self) -> bool:
        # Asking before the agent has opened its port would fill libvirt's log with errors.
        definition = ET.fromstring(self.domain.XMLDesc())
        if definition.find("devices/channel/target[@state='connected']") is None:
            return False
        try:
            self._call_agent("guest-ping", timeout_s=2)
        except GuestError:
            return False
        return True

    def _has_rebooted(self, old_boot_id: str) -> bool:
        with suppress(GuestError):
            is_new_boot = self._agent_answers() and self.run("cat", _BOOT_ID) != old_boot_id
            return is_new_boot and self._finish_set_up()
        return False

    def _finish_set_up(self) -> bool:
        """Whether the guest is set up. One without cloud-init is set up here."""
        with suppress(GuestError):
            handle = self._call_agent("guest-file-open", path=guest_definition.READY_FILE)
            self._call_agent("guest-file-close", handle=handle)
            return True
        command_line = ET.fromstring(self.domain.XMLDesc()).findtext("os/cmdline", "")
        if guest_definition.NO_CLOUD_INIT not in command_line.split():
            return False
        self.shell(
            f"systemctl --no-block start console-shell.service\n{guest_definition.setup_script()}"
        )
        return True

    def _exit_status(self, pid: int) -> dict[str, Any] | None:
        status: dict[str, Any] = self._call_agent("guest-exec-status", pid=pid)
        return status if status["exited"] else None

    def _call_agent(
        self, command: str, *, timeout_s: int = _AGENT_TIMEOUT_S, **arguments: object
    ) -> Any:
        request = json.dumps({"execute": command, "arguments": arguments})
        try:
            reply = libvirt_qemu.qemuAgentCommand(self.domain, request, timeout_s, 0)
        except libvirt.libvirtError as error:
            raise self.failure(f"failed {command} ({error})") from error
        return json.loads(reply)["return"]


def in_parallel(work: Callable[[ItemT], ResultT], items: Sequence[ItemT]) -> list[ResultT]:
    """Run `work` on each item in threads. The first failure is raised once running work ends."""
    # With more threads, emulated guests would starve each other until their agents timed out.
    pool = ThreadPoolExecutor(4 * len(facts.usable_cores()))
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)


def boot(guests: Sequence[Guest], *, timeout_s: float, progress: Progress = silent) -> None:
    """Start guests, two for each core at a time, and wait until each is set up."""
    waiting = list(guests)
    retried: set[str] = set()
    booting: list[tuple[Guest, float]] = []
    progress(f"Booting {units.plural(len(guests), 'guest')}")
    while waiting or booting:
        while waiting and len(booting) < 2 * len(facts.usable_cores()):
            guest = waiting.pop(0)
            with hypervisor.explained(f"{guest.name} did not start"):
                guest.domain.create()
            booting.append((guest, time.monotonic() + timeout_s))
        time.sleep(0.5)
        for guest, deadline in list(booting):
            try:
                is_up = guest.is_up()
            except GuestError:
                # Under TCG, QEMU 10.0 occasionally aborts while the firmware maps its devices.
                if guest.name in retried or not guest.crashed_in_firmware():
                    raise
                progress(f"The QEMU of {guest.name} crashed as it started; trying once more")
                retried.add(guest.name)
                booting.remove((guest, deadline))
                waiting.append(guest)
                continue
            if is_up:
                booting.remove((guest, deadline))
                if left := len(waiting) + len(booting):
                    progress(f"{guest.name} is up; waiting for {left} more")
            elif time.monotonic() > deadline:
                raise guest.failure(f"did not come up in {timeout_s:g} s (see boot_timeout)")
