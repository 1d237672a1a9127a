"""What the benchmark measures, as data: a stack of devices, a load on it, and the goals.

Every target serves the same stack and takes the same load.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Literal

from penstock.errors import PenstockError
from penstock.target import Target

PENSTOCKD = "penstockd"
SPDK = "SPDK"
STORAGE_DAEMON = "qemu-storage-daemon"
# Other set-ups of penstockd, against which its logical volumes are measured.
OUR_SPLIT = "penstockd, split"
OUR_FLAT = "penstockd, flat"

MIB, GIB, TIB = 1 << 20, 1 << 30, 1 << 40
BLOCK_BYTES = 512
DEVICES = 6
DEVICE_BYTES = GIB

Blockdev = dict[str, object]
Transport = Literal["blk", "scsi"]


@dataclass(frozen=True)
class Stack:
    """How to build a number of devices on each kind of target."""

    # Makes them through SPDK's RPC methods and returns their bdev names.
    create_bdevs: Callable[[Target, int], list[str]]
    # qemu-storage-daemon's --blockdev options, ending with one for each device, if it has a match.
    blockdevs: Callable[[int], list[Blockdev]] | None = None


def _create_split_null(target: Target, devices: int) -> list[str]:
    blocks = devices * DEVICE_BYTES // BLOCK_BYTES
    target.call("bdev_null_create", name="Null0", block_size=BLOCK_BYTES, num_blocks=blocks)
    return list(target.call("bdev_split_create", base_bdev="Null0", split_count=devices))


def _split_null_blockdevs(devices: int) -> list[Blockdev]:
    # Like the others' null bdev, it leaves the buffer of a read untouched.
    null = {"driver": "null-co", "size": devices * DEVICE_BYTES, "read-zeroes": False}
    return [
        {
            "driver": "raw",
            "node-name": f"slice{index}",
            "offset": index * DEVICE_BYTES,
            "size": DEVICE_BYTES,
            "file": null,
        }
        for index in range(devices)
    ]


SPLIT_NULL = Stack(_create_split_null, _split_null_blockdevs)


@dataclass(frozen=True)
class Load:
    """What the generator does to each device."""

    protocol: Transport = "blk"
    poll: bool = False
    workload: str = "randread"
    io_bytes: int = 4096
    queue_depth: int = 32
    # The share of reads in a mixed workload.
    read_percent: int | None = None
    # Requests a second on each device, if not as many as it takes.
    rate: int | None = None


@dataclass(frozen=True)
class Case:
    """A stack that every target serves afresh for each run."""

    name: str
    load: Load
    stack: Stack
    # By peer: how many times its IOPS penstockd must reach.
    goals: Mapping[str, float] = field(default_factory=dict)
    devices: int = DEVICES


@dataclass(frozen=True)
class ReadCase:
    """Reads of fully written volumes in a store on a null or malloc bdev."""

    name: str
    load: Load
    # What to compare with, and the goal if there is one.
    goals: Mapping[str, float | None]
    # SPDK reads its metadata back, so it cannot make a store on a null bdev.
    base: Literal["null", "malloc"] = "null"
    # What each generation rewrote before its snapshot. Flat volumes have no generations.
    history: Literal["flat", "parts", "scattered"] = "flat"
    store_bytes: int = 64 * GIB
    volume_bytes: int = DEVICE_BYTES
    devices: int = DEVICES
    generations: int = 100
    scattered_writes: int = 16
    # Short rounds for each of --runs. It is even, so that both orders count the same.
    pairs: int = 10


@dataclass(frozen=True)
class FirstWriteCase:
    """Writes to clusters that a volume does not own yet, in a store on a sparse file."""

    name: str
    volumes: Literal["thin", "clone"]
    volume_bytes: int
    store_bytes: int
    goals: Mapping[str, float]
    load: Load = Load(workload="randwrite")
    devices: int = DEVICES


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


@dataclass(frozen=True)
class IdleCase:
    """The memory of connected devices that do nothing, and of a tenth as many."""

    name: str
    devices: int = 1000
    goal_kib: float = 1024


@dataclass(frozen=True)
class FabricsCase:
    """Our NVMe/TCP target over SPDK's, and with many connections over its own peak."""

    name: str
    iops_goal: float = 1.2
    latency_goal: float = 1.0
    crowd_goal: float = 0.9


@dataclass(frozen=True)
class LayerCase:
    """The block layer over the bare NVMe driver, on a controller in memory that moves no data."""

    name: str
    queue_depth: int
    # The most CPU time that a request may take, as a multiple of the baseline's.
    goal: float = 1.04


@dataclass(frozen=True)
class EngineCase:
    """One fio job on a file, through our engine and a uring bdev, over fio's io_uring engine."""

    name: str
    queue_depth: int
    # How many requests fio submits and reaps at once.
    batch: int = 1
    file_bytes: int = 256 * MIB
    goal: float = 1.0


@dataclass(frozen=True)
class UpgradeCase:
    """An upgrade in place under load, on splits of a null bdev or on volumes in a file."""

    name: str
    on_lvols: bool
    devices: int = 72
    load: Load = Load(queue_depth=8)
    goal_ms: float = 100


@dataclass(frozen=True)
class PaceCase:
    """Devices that each have a limit in the target, and ask for more."""

    name: str
    iops: int
    devices: int = 72
    load: Load = Load()
    # One request more or less in it must be well under 5%.
    window_s: float = 0.1


@dataclass(frozen=True)
class UnreachedCase:
    """The same devices with and without limits that they cannot reach."""

    name: str
    rates: Sequence[str]
    load: Load = Load(poll=True)


@dataclass(frozen=True)
class SharingCase:
    """Minimums and weights in a group with these settings, on a null bdev or on a file."""

    name: str
    group: Mapping[str, int]
    on_file: bool = False


@dataclass(frozen=True)
class Disks:
    """The devices of a row. Neighbouring rows that have the same ones share running targets."""

    kind: Literal["null", "split", "lvol", "malloc", "file"]
    # With None there are no controllers, and the load runs in the process that has the bdevs.
    protocol: Transport | None = "blk"
    count: int = DEVICES
    # How many of them are connected and get no request.
    idle: int = 0
    size_bytes: int = DEVICE_BYTES


@dataclass(frozen=True)
class Mean:
    """A goal for the geometric mean of several rows' ratios, and perhaps for the lowest."""

    name: str
    rows: int
    goal: float
    least_goal: float | None


@dataclass(frozen=True)
class Row:
    """A row of the comparison with SPDK. `goal` is the least ratio, or the most of a core."""

    name: str
    disks: Disks
    load: Load
    goal: float | None
    figure: Literal["iops", "latency", "core"] = "iops"
    # This ratio to a bare memcpy loop meets the goal too.
    memcpy_goal: float | None = None
    mean: Mean | None = None


LimitCase = PaceCase | UnreachedCase | SharingCase
CostCase = LayerCase | EngineCase
RatioCase = Case | ReadCase | FirstWriteCase
AnyCase = RatioCase | ScaleCase | IdleCase | FabricsCase | CostCase | UpgradeCase | LimitCase | Row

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
        Row(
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
    Row("table-72-qd1", Disks("split", count=72), _QD1, 1.5),
    Row("table-malloc-read", _MALLOC, _BLK_POLL, 1.2, memcpy_goal=0.9),
    Row("table-malloc-write", _MALLOC, replace(_MIXES["write"], poll=True), 1.2, memcpy_goal=0.9),
    Row("table-file", _FILE, _BLK_POLL, 1.1),
    Row("table-qd1-poll", _ONE, replace(_QD1, poll=True), 1, "latency"),
    Row("table-qd1-calls", _ONE, _QD1, 1, "latency"),
    Row("table-beside-idle", Disks("split", count=256, idle=255), _BLK_POLL, 0.95),
    Row("table-light", Disks("split", count=24), Load(rate=100), 0.15, "core"),
    Row("table-bdev-null", Disks("null", None, count=1), Load(), 1.5),
    Row("table-bdev-split", Disks("split", None), Load(), 1.5),
)

CASES: tuple[AnyCase, ...] = (
    Case("blk-split-poll", _BLK_POLL, SPLIT_NULL, _BLK_GOALS),
    Case("blk-split-calls", Load("blk"), SPLIT_NULL, _BLK_GOALS),
    Case("scsi-split-poll", _SCSI_POLL, SPLIT_NULL, _SCSI_GOALS),
    Case("scsi-split-calls", Load("scsi"), SPLIT_NULL, _SCSI_GOALS),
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
    LayerCase("block-layer", 128),
    EngineCase("fio-uring", 32),
    EngineCase("fio-uring-batched", 32, batch=32),
    EngineCase("fio-uring-qd1", 1),
    UpgradeCase("upgrade-split", on_lvols=False),
    UpgradeCase("upgrade-lvol", on_lvols=True),
    PaceCase("limit-10000", 10_000),
    PaceCase("limit-1500", 1500),
    PaceCase("limit-50", 50, window_s=1),
    UnreachedCase("limit-unreached", ["rw_ios_per_sec"]),
    UnreachedCase("limit-unreached-bytes", ["rw_ios_per_sec", "r_bytes_per_sec"]),
    SharingCase("limit-pool-rate", {"rw_ios_per_sec": 200_000}),
    SharingCase("limit-pool-file", {"queue_depth": 64}, on_file=True),
    *ROWS,
)


def select(patterns: Sequence[str]) -> list[AnyCase]:
    """The cases that match any of these shell patterns, or all of them if there is none."""
    for pattern in patterns:
        if not any(fnmatchcase(case.name, pattern) for case in CASES):
            names = ", ".join(case.name for case in CASES)
            raise PenstockError(f"no case matches {pattern}; the cases are {names}")
    return [case for case in CASES if any(fnmatchcase(case.name, p) for p in patterns or ["*"])]
