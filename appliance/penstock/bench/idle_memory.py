"""Measures what a connected device costs penstockd in memory, with many and with a tenth."""

import resource
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from penstock.bench import generator, volumes
from penstock.bench.cases import GIB, MIB, SPLIT_NULL, IdleCase, Load, Transport
from penstock.bench.machine import Machine
from penstock.bench.scale import Figure
from penstock.bench.targets import Penstockd, Server, scratch
from penstock.errors import PenstockError
from penstock.util.progress import Progress, silent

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
    return SPLIT_NULL.create_bdevs(server.client, count)


def _volumes(server: Server, _: Path, count: int) -> list[str]:
    store = volumes.Store.on(server, volumes.add_null(server, "Null", 64 * GIB))
    return [store.create(f"volume{index}", GIB) for index in range(count)]


def _files(server: Server, folder: Path, count: int) -> list[str]:
    names = [f"file{index}" for index in range(count)]
    for name in names:
        volumes.make_sparse(folder / name, MIB)
        server.client.call("bdev_uring_create", name=name, filename=str(folder / name))
    return names


_STACKS: dict[str, tuple[Transport, _Maker]] = {
    "blk on a split": ("blk", _splits),
    "scsi on a volume": ("scsi", _volumes),
    "blk on a file of its own": ("blk", _files),
}


def measure(
    case: IdleCase, machine: Machine, file_dir: Path, *, progress: Progress = silent
) -> list[Figure]:
    """For each stack, the KiB that one device adds. A growth of 1 is then linear."""
    room = resource.getrlimit(resource.RLIMIT_NOFILE)[1] - _SPARE_DESCRIPTORS
    figures = [Figure(case.name, "Devices", case.devices // 10, case.devices, None, None)]
    for name, (protocol, make) in _STACKS.items():
        progress(f"{case.name}  {name}")
        most = min(case.devices, room // _DESCRIPTORS[protocol])
        tenth, full = (
            _added_kib(protocol, make, count, machine, file_dir) / count
            for count in (most // 10, most)
        )
        label = name if most == case.devices else f"{name} (only {most} fit `ulimit -Hn`)"
        is_met = max(tenth, full) < case.goal_kib
        figures.append(Figure(case.name, f"{label}, KiB each", tenth, full, case.goal_kib, is_met))
    return figures


def _added_kib(
    protocol: Transport, make: _Maker, count: int, machine: Machine, file_dir: Path
) -> int:
    with (
        scratch(file_dir) as files,
        scratch() as folder,
        Penstockd().start(machine.target_core, folder) as server,
    ):
        readings = [_footprint_kib(server)]
        sockets = server.attach(protocol, make(server, files, count))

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
    proc = Path(f"/proc/{server.process.pid}")
    status = (proc / "status").read_text()
    resident, tables, threads = (
        int(status.partition(f"\n{key}:")[2].split()[0]) for key in ("VmRSS", "VmPTE", "Threads")
    )
    descriptors = sum(1 for _ in (proc / "fd").iterdir())
    return resident + tables + threads * THREAD_KIB + descriptors * DESCRIPTOR_KIB
