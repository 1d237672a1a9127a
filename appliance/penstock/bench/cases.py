"""What the benchmark measures, as data: a stack of devices, a load on it, and the goals.

Every target serves the same stack and takes the same load.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal

from penstock.errors import PenstockError
from penstock.target import Target

PENSTOCKD = "penstockd"
SPDK = "SPDK"
STORAGE_DAEMON = "qemu-storage-daemon"

BLOCK_BYTES = 512
DEVICE_BYTES = 1 << 30

Blockdev = dict[str, object]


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
class Case:
    """One row of the results."""

    name: str
    protocol: Literal["blk", "scsi"]
    stack: Stack
    poll: bool
    # By peer: how many times its IOPS penstockd must reach.
    goals: Mapping[str, float] = field(default_factory=dict)
    devices: int = 6
    workload: str = "randread"
    io_bytes: int = 4096
    queue_depth: int = 32


_BLK_GOALS = {SPDK: 1.5, STORAGE_DAEMON: 3.0}
_SCSI_GOALS = {SPDK: 1.5}

CASES = (
    Case("blk-split-poll", "blk", SPLIT_NULL, poll=True, goals=_BLK_GOALS),
    Case("blk-split-calls", "blk", SPLIT_NULL, poll=False, goals=_BLK_GOALS),
    Case("scsi-split-poll", "scsi", SPLIT_NULL, poll=True, goals=_SCSI_GOALS),
    Case("scsi-split-calls", "scsi", SPLIT_NULL, poll=False, goals=_SCSI_GOALS),
)


def select(patterns: Sequence[str]) -> list[Case]:
    """The cases that match any of these shell patterns, or all of them if there is none."""
    for pattern in patterns:
        if not any(fnmatchcase(case.name, pattern) for case in CASES):
            names = ", ".join(case.name for case in CASES)
            raise PenstockError(f"no case matches {pattern}; the cases are {names}")
    return [case for case in CASES if any(fnmatchcase(case.name, p) for p in patterns or ["*"])]
