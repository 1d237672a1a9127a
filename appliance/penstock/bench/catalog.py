"""Every benchmark case by name, with its load and its goals."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

from penstock.bench.case import Case
from penstock.bench.cases.costs import EngineCase, LayerCase
from penstock.bench.cases.fabrics import FabricsCase
from penstock.bench.cases.first_writes import FirstWriteCase
from penstock.bench.cases.idle_memory import IdleCase
from penstock.bench.cases.instructions import InstructionCase
from penstock.bench.cases.limits import PaceCase, SharingCase, UnreachedCase
from penstock.bench.cases.reads import OUR_FLAT, OUR_SPLIT, ReadCase
from penstock.bench.cases.scale import ScaleCase
from penstock.bench.cases.splits import SplitCase
from penstock.bench.cases.table.case import TableCase
from penstock.bench.cases.table.rows import Disks, Mean
from penstock.bench.cases.upgrades import UpgradeCase
from penstock.bench.generator import Load
from penstock.bench.targets import SPDK, STORAGE_DAEMON
from penstock.errors import PenstockError
from penstock.util.units import GIB, MIB

_BLK_GOALS = {SPDK: 1.5, STORAGE_DAEMON: 3.0}
_SCSI_GOALS = {SPDK: 1.5}
_BLK_POLL, _SCSI_POLL = Load("blk", poll=True), Load("scsi", poll=True)
_on_malloc = partial(ReadCase, base="malloc", store_bytes=512 * MIB, volume_bytes=64 * MIB, pairs=2)

_MIXES = {
    "read": Load(),
    "write": Load(workload="randwrite"),
    "mixed": Load(workload="randrw", read_percent=70),
}
_POLLING, _CALLS = Mean("null, polling", 12, 4, 3), Mean("null, with calls", 12, 2, None)
_MALLOC, _FILE = Disks("malloc", size_bytes=64 * MIB), Disks("file", size_bytes=64 * MIB)
_ONE, _QD1 = Disks("split", count=1), Load(queue_depth=1)
_NULL_DISKS = (Disks("split"), Disks("lvol"), Disks("split", "scsi"), Disks("lvol", "scsi"))

TABLE = "table-*"
ROWS = (
    *(
        TableCase(
            f"table-{disks.protocol}-{disks.kind}-{mix}-{wait}",
            disks,
            replace(load, protocol=disks.protocol or "blk", poll=mean is _POLLING),
            mean.least_goal,
            mean=mean,
        )
        for disks in _NULL_DISKS
        for wait, mean in (("poll", _POLLING), ("calls", _CALLS))
        for mix, load in _MIXES.items()
    ),
    TableCase("table-72-qd1", Disks("split", count=72), _QD1, 1.5),
    TableCase("table-malloc-read", _MALLOC, _BLK_POLL, 1.2, memcpy_goal=0.9),
    TableCase(
        "table-malloc-write", _MALLOC, replace(_MIXES["write"], poll=True), 1.2, memcpy_goal=0.9
    ),
    TableCase("table-file", _FILE, _BLK_POLL, 1.1),
    TableCase("table-qd1-poll", _ONE, replace(_QD1, poll=True), 1, "latency"),
    TableCase("table-qd1-calls", _ONE, _QD1, 1, "latency"),
    TableCase("table-beside-idle", Disks("split", count=256, idle=255), _BLK_POLL, 0.95),
    TableCase("table-light", Disks("split", count=24), Load(rate=100), 0.15, "core"),
    TableCase("table-bdev-null", Disks("null", None, count=1), Load(), 1.5),
    TableCase("table-bdev-split", Disks("split", None), Load(), 1.5),
)

CASES: tuple[Case, ...] = (
    SplitCase("blk-split-poll", _BLK_POLL, _BLK_GOALS),
    SplitCase("blk-split-calls", Load("blk"), _BLK_GOALS),
    SplitCase("scsi-split-poll", _SCSI_POLL, _SCSI_GOALS),
    SplitCase("scsi-split-calls", Load("scsi"), _SCSI_GOALS),
    ReadCase("blk-lvol-poll", _BLK_POLL, {OUR_SPLIT: 0.97}),
    ReadCase("scsi-lvol-poll", _SCSI_POLL, {OUR_SPLIT: 0.97}),
    _on_malloc("blk-lvol-malloc", _BLK_POLL, {SPDK: 1.2}),
    _on_malloc("scsi-lvol-malloc", _SCSI_POLL, {SPDK: 1.2}),
    ReadCase("lvol-deep", _BLK_POLL, {OUR_FLAT: 0.95}, history="parts"),
    ReadCase("lvol-deep-scattered", _BLK_POLL, {OUR_FLAT: None}, history="scattered", pairs=4),
    FirstWriteCase("lvol-first-thin", "thin", 256 * GIB, 512 * GIB, {SPDK: 2.0}),
    FirstWriteCase("lvol-first-clone", "clone", 2 * GIB, 32 * GIB, {SPDK: 2.0}),
    ScaleCase("lvol-scale"),
    IdleCase("idle-memory"),
    FabricsCase("nvmf-tcp"),
    LayerCase("block-layer", 128, goal=1.04),
    EngineCase("fio-uring", 32, goal=1),
    EngineCase("fio-uring-batched", 32, goal=1, batch=32),
    EngineCase("fio-uring-qd1", 1, goal=1),
    UpgradeCase("upgrade-split", on_lvols=False),
    UpgradeCase("upgrade-lvol", on_lvols=True),
    PaceCase("limit-10000", 10_000),
    PaceCase("limit-1500", 1500),
    PaceCase("limit-50", 50, window_s=1),
    UnreachedCase("limit-unreached", ["rw_ios_per_sec"]),
    UnreachedCase("limit-unreached-bytes", ["rw_ios_per_sec", "r_bytes_per_sec"]),
    SharingCase("limit-pool-rate", {"rw_ios_per_sec": 200_000}),
    SharingCase("limit-pool-file", {"queue_depth": 64}, on_file=True),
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
