"""The values that plans and flags are made of, such as names, sizes and lists."""

import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
)

from penstock.host import pci
from penstock.util import units

Bus = Literal["blk", "scsi"]
Stack = Literal[
    "blk/split",
    "scsi/split",
    "blk/lvol",
    "scsi/lvol",
    "kernel/vhost-scsi",
    "qsd/blk",
    "qemu/virtio-blk",
    "spdk/blk/split",
    "spdk/scsi/split",
    "spdk/blk/lvol",
    "spdk/scsi/lvol",
]
Backend = Literal["aio", "uring", "null", "malloc"]
FileBackend = Literal["aio", "uring"]
Pattern = Literal["randread", "randwrite", "randrw", "read", "write", "rw"]
State = Literal["up", "down", "failed"]
"""A pool or a disk that is down is not served. One that has failed answers with errors."""

MAX_NAME_LENGTH = 20
_MAX_OBJECT_NAME_LENGTH = 48
RATES = ("iops", "read_iops", "write_iops", "bandwidth", "read_bandwidth", "write_bandwidth")


def check_name(name: str, longest: int = MAX_NAME_LENGTH) -> str:
    """Accept a name that is safe in paths, host names, serial numbers and QEMU options."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", name) or len(name) > longest:
        raise ValueError(
            f"{name!r} is not a valid name; use up to {longest} letters, digits, "
            "'-', '_' and '.', starting with a letter or digit"
        )
    return name


def check_object_name(name: str) -> str:
    """Accept the name of a pool, a disk or a group, which may be as long as a `volume-UUID`."""
    return check_name(name, _MAX_OBJECT_NAME_LENGTH)


def writes(pattern: object) -> bool:
    """Whether a pattern changes what a disk holds."""
    return pattern not in ("read", "randread")


def _whole_mebibytes(size_bytes: int) -> int:
    if size_bytes % units.MIB:
        raise ValueError(
            f'{units.format_size(size_bytes)} is not a whole number of MiB; write it like "256MiB"'
        )
    return size_bytes


def check_block_size(size_bytes: int) -> int:
    """Accept the logical block sizes that guests can use."""
    if size_bytes not in (512, 4096):
        raise ValueError(f"a disk's block size is 512 or 4096 bytes, not {size_bytes}")
    return size_bytes


def check_drive(text: str) -> str:
    """Accept an NVMe drive's PCI address, or "memory:SETTINGS" for a simulated controller."""
    return text if text.partition(":")[0] == "memory" else pci.parse_address(text)


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


Name = Annotated[str, AfterValidator(check_name)]
ObjectName = Annotated[str, AfterValidator(check_object_name)]
LongName = Annotated[str, AfterValidator(lambda name: check_name(name, 40))]
"""The name of a plan without a fleet, which goes into no host name or serial number."""
Size = Annotated[int, Field(gt=0), BeforeValidator(units.parse_size)]
WholeMebibytes = Annotated[Size, AfterValidator(_whole_mebibytes)]
Count = Annotated[int, Field(gt=0), BeforeValidator(units.parse_count)]
Seconds = Annotated[int, BeforeValidator(units.parse_duration)]
Percent = Annotated[float, Field(le=100), BeforeValidator(units.parse_percent)]
Bandwidth = Annotated[int, Field(gt=0), BeforeValidator(units.parse_bandwidth)]
Microseconds = Annotated[
    int, Field(gt=0), BeforeValidator(units.parse_latency), PlainSerializer(lambda us: f"{us}us")
]
_Item = TypeVar("_Item")
ListOf = Annotated[tuple[_Item, ...], BeforeValidator(_as_list)]
"""A list, for which the user may also write a single value."""
NonEmptyListOf = Annotated[tuple[_Item, ...], Field(min_length=1), BeforeValidator(_as_list)]
OneOrMoreOf = Annotated[
    NonEmptyListOf[_Item], PlainSerializer(lambda items: list(items) if items[1:] else items[0])
]
"""A list that is stored as a single value if it has only one, as format 2 of the results has it."""


class Conflict(ValueError):
    """Values that are each valid but do not go together. `key` is the one to change."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Spec(BaseModel):
    """An immutable table that refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    def given(self) -> dict[str, Any]:
        """The keys that have a value."""
        return {key: value for key, value in self if value is not None}

    def _refuse_both(self, first: str, second: str) -> None:
        if getattr(self, first) and getattr(self, second):
            raise Conflict(second, f"give `{first}` or `{second}`, not both")
