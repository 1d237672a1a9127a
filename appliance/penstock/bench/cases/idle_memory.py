"""Measures what a connected device costs penstockd in memory, with many and with a tenth."""

import resource
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from penstock.bench import generator, targets, volumes
from penstock.bench.case import Context, Report
from penstock.bench.cases import scale
from penstock.bench.cases.scale import Figure
from penstock.bench.generator import Load
from penstock.bench.targets import Server, scratch
from penstock.errors import PenstockError
from penstock.specs import Bus
from penstock.util.units import GIB, MIB

# The kernel shows neither for a process, so these are allowances. A thread has a 16 KiB stack and
# its task record, and a descriptor has a file and at most a socket or an epoll entry.
THREAD_KIB, DESCRIPTOR_KIB = 32, 2
_LONGEST_S = 600
# What a device takes at most, and what the daemon needs besides.
_DESCRIPTORS = {"blk": 19, "scsi": 22}
_SPARE_DESCRIPTORS = 200

_Maker = Callable[[Server, Path, int], list[str]]


class _Measured(Exception):
    """Ends the generator."""


def _splits(server: Server, _: Path, count: int) -> list[str]:
    return volumes.add_splits(server, count)


def _volumes(server: Server, _: Path, count: int) -> list[str]:
    store = volumes.Store.on(server, volumes.add_bdev(server, "null", "Null", 64 * GIB))
    return [store.create(f"volume{index}", GIB) for index in range(count)]


def _files(server: Server, folder: Path, count: int) -> list[str]:
    names = [f"file{index}" for index in range(count)]
    for name in names:
        volumes.make_sparse(folder / name, MIB)
        server.client.call("bdev_uring_create", name=name, filename=str(folder / name))
    return names


_STACKS: dict[str, tuple[Bus, _Maker]] = {
    "blk on a split": ("blk", _splits),
    "scsi on a volume": ("scsi", _volumes),
    "blk on a file of its own": ("blk", _files),
}


@dataclass(frozen=True)
class IdleCase:
    """The memory of connected devices that do nothing, and of a tenth as many."""

    name: str
    devices: int = 1000
    goal_kib: float = 1024

    @classmethod
    def run(cls, cases: Sequence[Self], context: Context) -> Report:
        """For each stack, the KiB that one device adds. A growth of 1 is then linear."""
        [case] = cases
        room = resource.getrlimit(resource.RLIMIT_NOFILE)[1] - _SPARE_DESCRIPTORS
        figures = [Figure(case.name, "Devices", case.devices // 10, case.devices, None, None)]
        for name, (protocol, make) in _STACKS.items():
            context.progress(f"{case.name}  {name}")
            most = min(case.devices, room // _DESCRIPTORS[protocol])
            tenth, full = (
                _added_kib(protocol, make, count, context) / count for count in (most // 10, most)
            )
            label = name if most == case.devices else f"{name} (only {most} fit `ulimit -Hn`)"
            is_met = max(tenth, full) < case.goal_kib
            figures.append(
                Figure(case.name, f"{label}, KiB each", tenth, full, case.goal_kib, is_met)
            )
        return scale.report(figures)


def _added_kib(protocol: Bus, make: _Maker, count: int, context: Context) -> int:
    machine = context.machine
    with scratch(context.file_dir) as folder, targets.penstockd(machine.target_core) as server:
        readings = [_footprint_kib(server)]
        sockets = server.attach(protocol, make(server, folder, count))

        def read() -> None:
            sessions = [it["sessions"] for it in server.client.controllers().values()]
            if sum(bool(it and it[0]["started"]) for it in sessions) == count:
                readings.append(_footprint_kib(server))
            raise _Measured

        # The generator must load one device, so the first gets a request each second.
        load, flags = Load(protocol, rate=1), ["--inflight", "--idle", str(count - 1)]
        with suppress(_Measured):
            generator.run(load, sockets, machine.generator_core, _LONGEST_S, 0, flags, read)
    if len(readings) != 2:
        raise PenstockError(f"not all of the {count} devices had started")
    return readings[1] - readings[0]


def _footprint_kib(server: Server) -> int:
    """Resident memory, page tables, and the kernel's part of threads and descriptors."""
    resident, tables, threads = map(server.status_number, ("VmRSS", "VmPTE", "Threads"))
    descriptors = sum(1 for _ in Path(f"/proc/{server.process.pid}/fd").iterdir())
    return resident + tables + threads * THREAD_KIB + descriptors * DESCRIPTOR_KIB
