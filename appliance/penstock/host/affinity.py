"""Saves and restores the CPUs of each thread of a process.

Before Linux 6.2, a change to the cpusets resets every affinity. That happens when a process joins a
cpuset, and to the whole host when the system's libvirt starts its first domain.
"""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from penstock.util.daemons import Daemon


def of_threads(pid: int) -> dict[int, set[int]]:
    """The CPUs of each thread, by its id. A process that has ended has none."""
    found = {}
    with suppress(FileNotFoundError, ProcessLookupError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            with suppress(ProcessLookupError):
                found[int(task.name)] = os.sched_getaffinity(int(task.name))
    return found


def restore(process: Daemon, saved: Mapping[int, Collection[int]]) -> None:
    for thread, cpus in saved.items() if process.is_running() else ():
        if Path(f"/proc/{process.pid}/task/{thread}").exists():
            # Its cpuset may now have none of those CPUs, or it may be another user's.
            with suppress(OSError):
                os.sched_setaffinity(thread, cpus)


@contextmanager
def kept(process: Daemon | None) -> Iterator[None]:
    """Give a process's threads back the CPUs that they had before the block."""
    saved = of_threads(process.pid) if process else {}
    yield
    if process:
        restore(process, saved)
