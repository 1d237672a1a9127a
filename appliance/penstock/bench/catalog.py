"""Every benchmark case by name, with its load and its goals."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import product
from typing import get_args

from penstock.bench import rows
from penstock.bench.case import Case
from penstock.bench.cases.changes import ChangeCase
from penstock.bench.cases.costs import EngineCase, LayerCase
from penstock.bench.cases.drives import ZeroingCase
from penstock.bench.cases.fabrics import FabricsCase
from penstock.bench.cases.first_writes import DriveFirstWriteCase, FirstWriteCase
from penstock.bench.cases.idle_memory import IdleCase
from penstock.bench.cases.instructions import InstructionCase
from penstock.bench.cases.limits import PaceCase, SharingCase, UnreachedCase
from penstock.bench.cases.promises import HistogramCase, PromiseCase
from penstock.bench.cases.reads import OUR_FLAT, OUR_SPLIT, ReadCase
from penstock.bench.cases.scale import ScaleCase
from penstock.bench.cases.table import PacedCase, TableCase
from penstock.bench.cases.upgrades import UpgradeCase
from penstock.bench.disks import Disks, Layout
from penstock.bench.generator import Load
from penstock.errors import PenstockError
from penstock.specs import Bus
from penstock.util.units import GIB, KIB, MIB, TIB

_against_split = partial(ReadCase, goal=0.95, against=OUR_SPLIT)
_on_p4510 = partial(DriveFirstWriteCase, goal=0.5, figures=(rows.KILO_IOPS,))
_first_writes = partial(
    FirstWriteCase, load=Load(workload="randwrite"), goal=2, figures=(rows.KILO_IOPS,)
)
_fio = partial(EngineCase, goal=1, figures=(rows.CPU_TIME,), share=2)
_upgrade = partial(UpgradeCase, load=Load(queue_depth=8), goal=100, figures=(rows.SLOWEST,))
_upgrade_1000 = partial(_upgrade, load=Load(rate=10, queue_depth=2), devices=1000, load_s=4)

_QD1, _WRITES = Load(queue_depth=1), Load(workload="randwrite")
_LARGE = Load(io_bytes=128 * KIB, queue_depth=8)
_FLUSHED = replace(_WRITES, queue_depth=1, flushes=True)

_NULL, _DRIVE, _COPIED = Disks("null"), Disks("drive"), Disks("drive", copied=True)
_MALLOC, _IN_MEMORY = (
    Disks("malloc", size_bytes=64 * MIB),
    Disks("file in memory", size_bytes=64 * MIB),
)
_MANY = Disks("null", count=72, size_bytes=256 * MIB)
_ON_FILE = Disks("file", count=24, size_bytes=8 * MIB)
_KILO, _COSTS = (rows.KILO_IOPS,), (rows.CPU_TIME, rows.INSTRUCTIONS)
_LATENCIES = (rows.MEAN_LATENCY, rows.P99_LATENCY)

# The table has each of these on each bus and layout.
_WORK = (
    TableCase("null-6x32", Load(), 5, disks=_NULL),
    TableCase("null-72x1", _QD1, 2.5, disks=_MANY),
    TableCase("null-128k", _LARGE, 3, disks=_NULL),
    TableCase("drive-6x32", Load(), 4, disks=_DRIVE),
    TableCase("drive-72x1", _QD1, 2, disks=replace(_MANY, base="drive")),
    TableCase("copied", Load(), 0.8, disks=_COPIED, peer="bare copies"),
    TableCase("malloc-4k", Load(), 1.5, _KILO, disks=_MALLOC),
    TableCase("malloc-128k", _LARGE, 1.1, _KILO, disks=_MALLOC),
    TableCase("file-read", Load(), 1.5, _KILO, disks=_IN_MEMORY),
    TableCase("file-write", _WRITES, 1.5, _KILO, disks=_IN_MEMORY),
    TableCase("flush", _FLUSHED, 1.5, _KILO, share=0.3, disks=_ON_FILE),
)
_PACED = PacedCase(
    "paced",
    Load(rate=10_000),
    20,
    share=0.4,
    ramp_s=0.1,
    disks=replace(_MANY, base="drive", latency_us=80),
)


def _row(work: TableCase, bus: Bus, layout: Layout) -> TableCase:
    load, disks = replace(work.load, protocol=bus), replace(work.disks, layout=layout)
    return replace(work, name=f"table-{work.name}-{bus}-{layout}", load=load, disks=disks)


TABLE = "table-*"
CASES: tuple[Case, ...] = (
    *(_row(*it) for it in product(_WORK, get_args(Bus), get_args(Layout))),
    *(_row(_PACED, bus, "lvol") for bus in get_args(Bus)),
    TableCase("drive-copied-write", _WRITES, 0.8, disks=_COPIED, peer="bare copies"),
    # Runs are long, because qemu-storage-daemon stays with a queue for as long as it is refilled.
    TableCase("storage-daemon", Load(), 3, share=1, ramp_s=0.3, disks=_NULL, peer="storage daemon"),
    TableCase("latency-qd1", _QD1, 1, _LATENCIES, disks=replace(_NULL, count=1)),
    # The ramp lets the target disconnect the last run's idle devices, before it is measured alone.
    TableCase(
        "idle-neighbours",
        Load(),
        0.95,
        ramp_s=0.3,
        disks=Disks("null", count=256, idle=255),
        peer=None,
    ),
    # A light load has few requests, so it needs the whole of --seconds.
    TableCase(
        "idle-cpu", Load(rate=100), 15, (rows.CORE,), share=1, disks=replace(_NULL, count=24)
    ),
    _against_split("lvol-small", Load()),
    _against_split("lvol-large", Load(), devices=12, volume_bytes=TIB),
    _against_split("lvol-large-qd1", _QD1, devices=72, volume_bytes=TIB, rounds=4),
    ReadCase("lvol-deep", Load(), 0.95, against=OUR_FLAT, history="parts"),
    ReadCase("lvol-deep-scattered", Load(), None, against=OUR_FLAT, history="scattered", rounds=4),
    _on_p4510(
        "lvol-first-24x1", replace(_WRITES, queue_depth=1), devices=24, volume_bytes=16 * GIB
    ),
    _on_p4510(
        "lvol-first-72x1", replace(_WRITES, queue_depth=1), devices=72, volume_bytes=16 * GIB
    ),
    _on_p4510("lvol-first-6x32", _WRITES, devices=6, volume_bytes=128 * GIB),
    _first_writes("lvol-first-thin", volumes="thin", volume_bytes=256 * GIB, store_bytes=512 * GIB),
    _first_writes("lvol-first-clone", volumes="clone", volume_bytes=2 * GIB, store_bytes=32 * GIB),
    ScaleCase("lvol-scale"),
    IdleCase("idle-memory"),
    FabricsCase("nvmf-tcp"),
    LayerCase("block-layer", Load(queue_depth=128), 0.962, _COSTS, rounds=6, share=0.1),
    _fio("fio-uring", Load()),
    _fio("fio-uring-batched", Load(), batch=32),
    _fio("fio-uring-qd1", _QD1),
    _upgrade("upgrade-split"),
    _upgrade("upgrade-lvol", layout="pool"),
    _upgrade_1000("upgrade-1000-pool", layout="pool"),
    _upgrade_1000("upgrade-1000-files", layout="files"),
    ChangeCase("changes-pool", "pool"),
    ChangeCase("changes-files", "files"),
    PaceCase("limit-10000", 10_000),
    PaceCase("limit-1500", 1500),
    PaceCase("limit-50", 50, window_s=1),
    UnreachedCase("limit-unreached", ["rw_ios_per_sec"]),
    UnreachedCase("limit-unreached-bytes", ["rw_ios_per_sec", "r_bytes_per_sec"]),
    SharingCase("limit-pool-rate", {"rw_ios_per_sec": 200_000}),
    SharingCase("limit-pool-file", {"queue_depth": 64}, on_file=True),
    PromiseCase("promise-split"),
    PromiseCase("promise-lvol", on_lvols=True),
    HistogramCase("histogram-cost", 6, Load()),
    HistogramCase("histogram-cost-qd1", 72, _QD1),
    ZeroingCase("drive-zeroing", "profile=p4510"),
    ZeroingCase("drive-zeroing-cached", "profile=p4510,cache=on"),
    InstructionCase("instructions"),
)


def select(patterns: Sequence[str]) -> list[Case]:
    """The cases that match any of these shell patterns."""
    for pattern in patterns:
        if not any(fnmatchcase(case.name, pattern) for case in CASES):
            names = ", ".join(case.name for case in CASES)
            raise PenstockError(f"no case matches {pattern}; the cases are {names}")
    return [case for case in CASES if any(fnmatchcase(case.name, p) for p in patterns)]
