"""The rows of the table against SPDK: their disks, their loads and their goals."""

from dataclasses import dataclass
from typing import Any, Literal

from penstock.bench.generator import Load
from penstock.bench.volumes import DEVICE_BYTES, DEVICES
from penstock.specs import Bus


@dataclass(frozen=True)
class Disks:
    """The devices of a row. Neighbouring rows that have the same ones share running targets."""

    kind: Literal["null", "split", "lvol", "malloc", "file"]
    # With None there are no controllers, and the load runs in the process that has the bdevs.
    protocol: Bus | None = "blk"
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


Role = Literal["ours", "peer", "responder", "memcpy"]


@dataclass(frozen=True)
class Reading:
    """One run of one side."""

    round: int
    case: str
    side: str
    role: Role
    iops: float
    least_share: float
    busy_share: float | None
    core_share: float | None
    # The `total` of the generator's report.
    total: Any
