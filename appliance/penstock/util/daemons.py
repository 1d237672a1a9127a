"""Processes that outlive the command that started them.

One is known by its id and its start time together, so a reused id is never signalled.
"""

import os
import select
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_PF_EXITING = 0x4


def _stat(pid: int) -> list[str]:
    """The fields that follow a process's name, or none once it is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return []


def _identity(pid: int) -> str | None:
    if not (fields := _stat(pid)):
        return None
    state, threads, start_ticks = fields[0], fields[17], fields[19]
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    # The first thread can end before the others, which then still hold the sockets.
    return None if (state, threads) == ("Z", "1") else f"{boot}+{start_ticks}"


@dataclass(frozen=True)
class Daemon:
    """A process that can be written down now and stopped by another command later."""

    pid: int
    started: str

    @classmethod
    def of(cls, pid: int) -> "Daemon":
        return cls(pid, _identity(pid) or "")

    def is_running(self) -> bool:
        return _identity(self.pid) == self.started

    def is_serving(self) -> bool:
        """Whether it runs and has not begun to end. Its peers are cut off before it is gone."""
        fields = _stat(self.pid)
        return bool(fields) and not int(fields[6]) & _PF_EXITING and self.is_running()

    def cpu_s(self, *, thread: bool = False) -> float:
        """The CPU time of the process so far, or of just the thread with its id. 0 once gone."""
        try:
            if not thread:
                # The id that clock_getcpuclockid(3) gives. /proc counts only in steps of 10 ms.
                return time.clock_gettime(~self.pid << 3 | 2)
            stat = Path(f"/proc/{self.pid}/task/{self.pid}/stat").read_text()
        except OSError:
            return 0
        fields = stat.rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def stop(self, grace_s: float = 30) -> None:
        """Ask it to end, kill it if it has not in time, and wait until it is gone."""
        try:
            handle = os.pidfd_open(self.pid)
        except ProcessLookupError:
            return
        try:
            if not self.is_running():
                return
            with suppress(ProcessLookupError):
                for number in (signal.SIGTERM, signal.SIGKILL):
                    signal.pidfd_send_signal(handle, number)
                    if select.select([handle], [], [], grace_s)[0]:
                        break
            self._await_reaping()
        finally:
            os.close(handle)

    def _await_reaping(self) -> None:
        try:
            os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:
            # It is init's child by now, and `ps` shows it until init has noticed.
            deadline = time.monotonic() + 3
            while Path(f"/proc/{self.pid}").exists() and time.monotonic() < deadline:
                time.sleep(0.05)


def writing_to(logs: Sequence[Path]) -> list[Daemon]:
    """The processes that were spawned with one of these files as their output and their errors."""
    names, found = {str(log.resolve()) for log in logs}, []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            daemon = Daemon.of(int(process.name))
            if all(str((process / "fd" / fd).readlink()) in names for fd in "12"):
                found.append(daemon)
    return found
