"""Processes that one command records and a later command checks or stops.

A process is identified by its id and its start time together, so a reused id is never signalled.
"""

import os
import select
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from penstock.util.waiting import wait_until

_PF_EXITING = 0x4


def _stat(pid: int, file: str = "stat") -> list[str]:
    """The fields of proc_pid_stat(5) that follow the process's name, or none once it is gone."""
    try:
        return Path(f"/proc/{pid}/{file}").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return []


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _start_time(pid: int) -> str | None:
    if not (fields := _stat(pid)):
        return None
    state, threads, start_ticks = fields[0], fields[17], fields[19]
    # The main thread can be a zombie while other threads still run and hold the sockets.
    return None if (state, threads) == ("Z", "1") else f"{_boot_id()}+{start_ticks}"


@dataclass(frozen=True)
class Daemon:
    """The identity of a process, which stays valid when it is stored."""

    pid: int
    started: str
    """The id of the host's boot and the process's start time, joined by "+"."""

    @classmethod
    def of(cls, pid: int) -> "Daemon":
        return cls(pid, _start_time(pid) or "")

    @classmethod
    def current(cls) -> "Daemon":
        return cls.of(os.getpid())

    def is_of_this_boot(self) -> bool:
        return self.started.partition("+")[0] == _boot_id()

    def is_running(self) -> bool:
        return _start_time(self.pid) == self.started

    def is_serving(self) -> bool:
        """Whether it runs and has not begun to exit, which closes its sockets before it is gone."""
        fields = _stat(self.pid)
        return bool(fields) and not int(fields[6]) & _PF_EXITING and self.is_running()

    def cpu_s(self, *, thread: bool = False) -> float:
        """The CPU time so far of the process, or of only the thread with its id. 0 once gone."""
        if thread:
            user_and_system_ticks = _stat(self.pid, f"task/{self.pid}/stat")[11:13]
            return sum(map(int, user_and_system_ticks)) / os.sysconf("SC_CLK_TCK")
        try:
            # This is the clock that clock_getcpuclockid(3) names. /proc counts in 10 ms steps.
            return time.clock_gettime(~self.pid << 3 | 2)
        except OSError:
            return 0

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
            try:
                os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:
                # It is not our child, and `ps` shows it until its parent has reaped it.
                wait_until(lambda: not Path(f"/proc/{self.pid}").exists(), 3)
        finally:
            os.close(handle)


def writing_to(logs: Sequence[Path]) -> list[Daemon]:
    """The processes whose stdout and stderr both go to these files."""
    names, found = {str(log.resolve()) for log in logs}, []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            daemon = Daemon.of(int(process.name))
            if all(str((process / "fd" / fd).readlink()) in names for fd in "12"):
                found.append(daemon)
    return found
