"""Measures what a large store costs penstockd in time and memory, and what a tenth of it costs."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from penstock.bench import targets, volumes
from penstock.bench.case import Context, Machine, Report
from penstock.bench.generator import Load
from penstock.bench.targets import Server, scratch
from penstock.bench.verdicts import markdown, verdict
from penstock.bench.volumes import Store
from penstock.errors import PenstockError
from penstock.util.units import GIB, MIB, TIB

VOLUME_BYTES = 16 * GIB
OPENINGS = 3
_MAPPING = Load(workload="write", io_bytes=16 * MIB, queue_depth=8)

T = TypeVar("T")
# By name: a value, and the most that it may be.
_Readings = dict[str, tuple[float, float | None]]


@dataclass(frozen=True)
class Figure:
    """One quantity at both sizes. The goal is an upper bound at the full size."""

    case: str
    name: str
    tenth: float
    full: float
    goal: float | None
    goal_met: bool | None


@dataclass(frozen=True)
class ScaleCase:
    """The cost of managing a large store, and a tenth of it."""

    name: str
    volumes: int = 10_000
    # A file on ext4 must be smaller than 16 TiB.
    store_bytes: int = 16 * TIB - GIB
    mapped_bytes: int = TIB
    format_goal_ms: float = 1000
    change_goal_ms: float = 20
    open_goal_ms: float = 2000
    memory_goal_mib: float = 64

    @classmethod
    def run(cls, cases: Sequence[Self], context: Context) -> Report:
        [case] = cases
        tenth, full = _measure(case, context, 10), _measure(case, context, 1)
        figures = []
        for name, (value, goal) in full.items():
            is_met = None if goal is None else value <= goal
            figures.append(Figure(case.name, name, tenth[name][0], value, goal, is_met))
        return report(figures)


def report(figures: Sequence[Figure]) -> Report:
    """The table of one case. Its growth is 10 for a cost that is linear in the size."""
    rows = [[figures[0].case, "A tenth", "Full size", "Growth", "At most"]]
    for figure in figures:
        growth = f"{figure.full / figure.tenth:.1f}" if figure.tenth > 0 else ""
        sizes = [f"{value:,.2f}".removesuffix(".00") for value in (figure.tenth, figure.full)]
        rows.append([figure.name, *sizes, growth, verdict(figure.goal, figure.goal_met)])
    return Report([markdown(rows)], {"scale": figures})


def _measure(case: ScaleCase, context: Context, divisor: int) -> _Readings:
    """Measure the case with its volumes and sizes divided by `divisor`."""
    count = case.volumes // divisor
    store_bytes = case.store_bytes // divisor // GIB * GIB
    mapped_bytes = case.mapped_bytes // divisor // GIB * GIB
    context.progress(f"{case.name}  {count:,} volumes")
    times = _times(case, context, store_bytes, count)
    context.progress(f"{case.name}  mapping {mapped_bytes // GIB} GiB")
    return times | _memory(case, context.machine, store_bytes, mapped_bytes)


def _times(case: ScaleCase, context: Context, store_bytes: int, count: int) -> _Readings:
    machine = context.machine
    readings: _Readings = {"Volumes": (count, None), "Store, TiB": (store_bytes / TIB, None)}
    with scratch(context.file_dir) as folder:
        file, state = folder / "store", f"--state-dir={folder / 'state'}"
        volumes.make_sparse(file, store_bytes)
        with targets.penstockd(machine.target_core, state) as server:
            store, ms = _timed(partial(Store.on, server, volumes.add_file(server, file)))
            readings["Make the store, ms"] = ms, case.format_goal_ms
            for change, all_ms in _populate(store, count, machine.generator_core).items():
                # Only the last tenth were made in a store that had about `count` volumes.
                last = sorted(all_ms[-math.ceil(len(all_ms) / 10) :])
                p99 = last[math.ceil(0.99 * len(last)) - 1]
                readings[f"{change}, median, ms"] = statistics.median(last), case.change_goal_ms
                readings[f"{change}, p99, ms"] = p99, case.change_goal_ms
        openings = [_open(file, store.name, count, machine) for _ in range(OPENINGS)]
    open_ms, resident_mib = map(statistics.median, zip(*openings, strict=True))
    readings["Open, ms"] = open_ms, case.open_goal_ms
    readings["Memory once open, MiB"] = resident_mib, None
    return readings


def _populate(store: Store, count: int, core: int) -> dict[str, list[float]]:
    """Make `count` volumes, as families of three, and return the milliseconds of each call."""
    data = volumes.add_data(store.server, MIB, core)
    times: dict[str, list[float]] = {"Create": [], "Snapshot": [], "Clone": []}
    for index in range(count % 3):
        store.create(f"single{index}", VOLUME_BYTES)
    for index in range(count // 3):
        volume, ms = _timed(partial(store.create, f"volume{index}", VOLUME_BYTES))
        times["Create"].append(ms)
        volumes.write(store.server, data, volume, 0, volumes.FILE_BLOCK_BYTES)
        snapshot, ms = _timed(partial(store.snapshot, volume, f"snapshot{index}"))
        times["Snapshot"].append(ms)
        _, ms = _timed(partial(store.clone, snapshot, f"clone{index}"))
        times["Clone"].append(ms)
    return times


def _open(file: Path, name: str, count: int, machine: Machine) -> tuple[float, float]:
    """The milliseconds in which a new daemon finds the store, and its MiB of memory then."""
    with targets.penstockd(machine.target_core) as server:
        _, ms = _timed(partial(volumes.add_file, server, file))
        resident_mib = _resident_mib(server)
        if (found := len(Store(server, name).listing())) != count:
            raise PenstockError(f"the store opened with {found} volumes instead of {count}")
    return ms, resident_mib


def _memory(case: ScaleCase, machine: Machine, store_bytes: int, mapped_bytes: int) -> _Readings:
    with targets.penstockd(machine.target_core) as server:
        store = Store.on(server, volumes.add_bdev(server, "null", "Null", store_bytes))
        # This is on a null bdev, because a sparse file would have to reserve all of its space.
        thick, thick_ms = _timed(partial(store.create, "thick", store_bytes // 2, thin=False))
        store.delete(thick)
        empty_mib = _resident_mib(server)
        store.create_written(["volume"], mapped_bytes, machine.generator_core, _MAPPING)
        added_mib = _resident_mib(server) - empty_mib
    mapped_tib = mapped_bytes / TIB
    return {
        "Make a thick volume of half the store, ms": (thick_ms, case.format_goal_ms),
        "Mapped, TiB": (mapped_tib, None),
        "Memory with an empty store, MiB": (empty_mib, None),
        "Memory added by mapping, MiB": (added_mib, None),
        "Memory for each TiB mapped, MiB": (added_mib / mapped_tib, case.memory_goal_mib),
    }


def _timed(call: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return call(), (time.perf_counter() - start) * 1000


def _resident_mib(server: Server) -> float:
    return server.status_number("VmRSS") / 1024
