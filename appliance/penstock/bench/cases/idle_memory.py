"""Measures what a connected device costs penstockd in memory, with many and with a tenth."""

import resource
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from penstock.bench import generator, targets, volumes
from penstock.bench.case import Context, Report
from penstock.bench.cases import scale
from penstock.bench.cases.scale import Figure
from penstock.bench.generator import Load
from penstock.bench.many_disks import ONE_QUEUE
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

_Backing = Literal["split", "volume", "file of its own"]
_STACKS: list[tuple[Bus, _Backing]] = [
    ("blk", "split"),
    ("scsi", "volume"),
    ("blk", "file of its own"),
]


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
        for protocol, backing in _STACKS:
            name = f"{protocol} on a {backing}"
            context.progress(f"{case.name}  {name}")
            most = min(case.devices, room // _DESCRIPTORS[protocol])
            tenth, full = (
                _added_kib(protocol, backing, count, context) / count
                for count in (most // 10, most)
            )
            label = name if most == case.devices else f"{name} (only {most} fit `ulimit -Hn`)"
            is_met = max(tenth, full) < case.goal_kib
            figures.append(
                Figure(case.name, f"{label}, KiB each", tenth, full, case.goal_kib, is_met)
            )
        return scale.report(figures)


def _added_kib(protocol: Bus, backing: _Backing, count: int, context: Context) -> int:
    machine = context.machine
    with scratch(context.file_dir) as folder, targets.penstockd(machine.target_core) as server:
        readings = [_footprint_kib(server)]
        sockets = server.attach(protocol, _create_bdevs(server, backing, count, folder))

        def read() -> None:
            if targets.count_started(server.client) == count:
                readings.append(_footprint_kib(server))

        load, core = Load(protocol, rate=1), machine.generator_core
        generator.while_idle(load, sockets, core, _LONGEST_S, read, *ONE_QUEUE)
    if len(readings) != 2:
        raise PenstockError(f"not all of the {count} devices had started")
    return readings[1] - readings[0]


def _create_bdevs(server: Server, backing: _Backing, count: int, folder: Path) -> list[str]:
    if backing == "split":
        return volumes.add_splits(server, count)
    if backing == "volume":
        store = volumes.Store.on(server, volumes.add_bdev(server, "null", "Null", 64 * GIB))
        return [store.create(f"volume{index}", GIB) for index in range(count)]
    names = [f"file{index}" for index in range(count)]
    for name in names:
        volumes.make_sparse(folder / name, MIB)
        server.client.call("bdev_uring_create", name=name, filename=folder / name)
    return names


def _footprint_kib(server: Server) -> int:
    """Resident memory, page tables, and the kernel's part of threads and descriptors."""
    resident, tables, threads = map(server.status_number, ("VmRSS", "VmPTE", "Threads"))
    descriptors = sum(1 for _ in Path(f"/proc/{server.process.pid}/fd").iterdir())
    return resident + tables + threads * THREAD_KIB + descriptors * DESCRIPTOR_KIB
