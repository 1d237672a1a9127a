"""Every benchmark case by name, with its load and its goals."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

from penstock.bench import rows
from penstock.bench.case import Case
from penstock.bench.cases.costs import EngineCase, LayerCase
from penstock.bench.cases.drives import CopiedCase, ZeroingCase
from penstock.bench.cases.fabrics import FabricsCase
from penstock.bench.cases.first_writes import FirstWriteCase
from penstock.bench.cases.idle_memory import IdleCase
from penstock.bench.cases.instructions import InstructionCase
from penstock.bench.cases.limits import PaceCase, SharingCase, UnreachedCase
from penstock.bench.cases.promises import HistogramCase, PromiseCase
from penstock.bench.cases.reads import OUR_FLAT, OUR_SPLIT, ReadCase
from penstock.bench.cases.scale import ScaleCase
from penstock.bench.cases.table import Disks, TableCase
from penstock.bench.cases.upgrades import UpgradeCase
from penstock.bench.generator import Load
from penstock.bench.rows import Mean
from penstock.bench.targets import SPDK
from penstock.errors import PenstockError
from penstock.util.units import GIB, MIB

_BLK_POLL, _SCSI_POLL = Load("blk", poll=True), Load("scsi", poll=True)
_on_malloc = partial(
    ReadCase, base="malloc", store_bytes=512 * MIB, volume_bytes=64 * MIB, rounds=2
)

# Each run is long, because qemu-storage-daemon stays with a queue for as long as it is refilled.
_on_splits = partial(TableCase, goal=1.5, share=1, ramp_s=0.3)
_first_writes = partial(
    FirstWriteCase, load=Load(workload="randwrite"), goal=2, figures=(rows.KILO_IOPS,)
)
_copied = partial(CopiedCase, goal=0.9, memcpy_goal=0.9, rounds=2, share=0.5, ramp_s=0.1)
_fio = partial(EngineCase, goal=1, figures=(rows.CPU_TIME,), share=2)
_upgrade = partial(UpgradeCase, load=Load(queue_depth=8), goal=100, figures=(rows.SLOWEST,))

_MIXES = {
    "read": Load(),
    "write": Load(workload="randwrite"),
    "mixed": Load(workload="randrw", read_percent=70),
}
_POLLING, _CALLS = Mean("null, polling", 12, 4, 3), Mean("null, with calls", 12, 2, None)
_MALLOC, _FILE = Disks("malloc", size_bytes=64 * MIB), Disks("file", size_bytes=64 * MIB)
_ONE, _QD1 = Disks("split", count=1), Load(queue_depth=1)
_NULL_DISKS = (Disks("split"), Disks("lvol"), Disks("split", "scsi"), Disks("lvol", "scsi"))
_MOSTLY_IDLE = Disks("split", count=256, idle=255)
_POLLED_WRITES = Load(workload="randwrite", poll=True)
_LATENCIES, _COSTS = (rows.MEAN_LATENCY, rows.P99_LATENCY), (rows.CPU_TIME, rows.INSTRUCTIONS)

TABLE = "table-*"
ROWS = (
    *(
        TableCase(
            f"table-{disks.protocol}-{disks.kind}-{mix}-{wait}",
            replace(load, protocol=disks.protocol or "blk", poll=mean is _POLLING),
            mean.least_goal,
            mean=mean,
            disks=disks,
        )
        for disks in _NULL_DISKS
        for wait, mean in (("poll", _POLLING), ("calls", _CALLS))
        for mix, load in _MIXES.items()
    ),
    TableCase("table-72-qd1", _QD1, 1.5, disks=Disks("split", count=72)),
    TableCase("table-malloc-read", _BLK_POLL, 1.2, memcpy_goal=0.9, disks=_MALLOC),
    TableCase("table-malloc-write", _POLLED_WRITES, 1.2, memcpy_goal=0.9, disks=_MALLOC),
    TableCase("table-file", _BLK_POLL, 1.1, (rows.KILO_IOPS,), disks=_FILE),
    TableCase("table-qd1-poll", replace(_QD1, poll=True), 1, _LATENCIES, disks=_ONE),
    TableCase("table-qd1-calls", _QD1, 1, _LATENCIES, disks=_ONE),
    # The ramp lets the target disconnect the last run's idle devices, before it is measured alone.
    TableCase("table-beside-idle", _BLK_POLL, 0.95, ramp_s=0.3, disks=_MOSTLY_IDLE),
    # A paced load has few requests, so it needs the whole of --seconds.
    TableCase(
        "table-light", Load(rate=100), 15, (rows.CORE,), share=1, disks=Disks("split", count=24)
    ),
    TableCase("table-bdev-null", Load(), 1.5, disks=Disks("null", None, count=1)),
    TableCase("table-bdev-split", Load(), 1.5, disks=Disks("split", None)),
)

CASES: tuple[Case, ...] = (
    _on_splits("blk-split-poll", _BLK_POLL, storage_daemon_goal=3, disks=Disks("split")),
    _on_splits("blk-split-calls", Load("blk"), storage_daemon_goal=3, disks=Disks("split")),
    _on_splits("scsi-split-poll", _SCSI_POLL, disks=Disks("split", "scsi")),
    _on_splits("scsi-split-calls", Load("scsi"), disks=Disks("split", "scsi")),
    ReadCase("blk-lvol-poll", _BLK_POLL, 0.97, against=OUR_SPLIT),
    ReadCase("scsi-lvol-poll", _SCSI_POLL, 0.97, against=OUR_SPLIT),
    _on_malloc("blk-lvol-malloc", _BLK_POLL, 1.2, against=SPDK),
    _on_malloc("scsi-lvol-malloc", _SCSI_POLL, 1.2, against=SPDK),
    ReadCase("lvol-deep", _BLK_POLL, 0.95, against=OUR_FLAT, history="parts"),
    ReadCase(
        "lvol-deep-scattered", _BLK_POLL, None, against=OUR_FLAT, history="scattered", rounds=4
    ),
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
    _upgrade("upgrade-lvol", on_lvols=True),
    PaceCase("limit-10000", 10_000),
    PaceCase("limit-1500", 1500),
    PaceCase("limit-50", 50, window_s=1),
    UnreachedCase("limit-unreached", ["rw_ios_per_sec"]),
    UnreachedCase("limit-unreached-bytes", ["rw_ios_per_sec", "r_bytes_per_sec"]),
    SharingCase("limit-pool-rate", {"rw_ios_per_sec": 200_000}),
    SharingCase("limit-pool-file", {"queue_depth": 64}, on_file=True),
    PromiseCase("promise-split"),
    PromiseCase("promise-lvol", on_lvols=True),
    HistogramCase("histogram-cost", 6, _BLK_POLL),
    HistogramCase("histogram-cost-qd1", 72, replace(_QD1, poll=True)),
    _copied("drive-copied-read", _BLK_POLL),
    _copied("drive-copied-write", _POLLED_WRITES),
    ZeroingCase("drive-zeroing", "profile=p4510"),
    ZeroingCase("drive-zeroing-cached", "profile=p4510,cache=on"),
    InstructionCase("instructions"),
    *ROWS,
)


def select(patterns: Sequence[str]) -> list[Case]:
    """The cases that match any of these shell patterns."""
    for pattern in patterns:
        if not any(fnmatchcase(case.name, pattern) for case in CASES):
            names = ", ".join(case.name for case in CASES)
            raise PenstockError(f"no case matches {pattern}; the cases are {names}")
    return [case for case in CASES if any(fnmatchcase(case.name, p) for p in patterns)]
