"""The tables of a plan, which `fleet up` also fills from its flags.

A value that passes these models is well formed. Whether this host can do it is checked later.
"""

import re
from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    TypeAdapter,
    model_validator,
)

from penstock.host import pci
from penstock.util import host_names, units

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


def _guest_memory(size_bytes: int) -> int:
    if size_bytes < 192 * units.MIB or size_bytes % (2 * units.MIB):
        raise ValueError(
            'a guest needs an even number of MiB, at least 192; write it like "320MiB"'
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


def _preconditioning(value: object) -> object:
    if value == "steady":
        return value
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValueError:
        raise ValueError(f'{value!r} is not allowed; write true, false or "steady"') from None


def _hosts(texts: tuple[str, ...]) -> tuple[str, ...]:
    for text in texts:
        if "," in text.partition("?")[0]:
            raise ValueError(f'{text!r} is several hosts; write a list like ["node1", "node2"]')
    host_names.parse_all(texts)
    return texts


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


class Conflict(ValueError):
    """Values that are each valid but do not go together. `key` is the one to change."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Spec(BaseModel):
    """An immutable table that refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    def _refuse_both(self, first: str, second: str) -> None:
        if getattr(self, first) and getattr(self, second):
            raise Conflict(second, f"give `{first}` or `{second}`, not both")


class TargetSpec(Spec):
    """The storage that a fleet's disks are cut from, and the target that serves it."""

    cores: Count = 1
    backend: Backend = "aio"
    path: Path | None = None
    block_size: Annotated[Size, AfterValidator(check_block_size)] = 512
    nvme: Annotated[str, AfterValidator(check_drive)] | None = None
    namespace: Count | None = None
    rpc_socket: Path | None = None
    bdev: str | None = None
    spdk_dir: Path | None = None
    cpu_limit: Annotated[float, Field(gt=0), BeforeValidator(units.parse_percent)] | None = None
    """The target's CPU time, in percent of one core."""

    @model_validator(mode="after")
    def _names_one_kind_of_storage(self) -> Self:
        if self.rpc_socket and not self.bdev:
            raise Conflict("rpc_socket", "a running target also needs `bdev`, the bdev to split")
        if self.bdev and not self.rpc_socket:
            raise Conflict("bdev", "this also needs `rpc_socket`, the socket of its target")
        if self.bdev:
            self._refuse_keys("a running target", "cores", "backend", "path", "block_size", "nvme")
        if self.nvme:
            self._refuse_keys("an NVMe drive", "backend", "path", "block_size")
        elif self.namespace:
            raise Conflict("namespace", "this also needs `nvme`, the drive's PCI address")
        if self.path and self.backend not in ("aio", "uring"):
            raise Conflict("path", f"the {self.backend} backend has no file; use aio or uring")
        return self

    def _refuse_keys(self, decided_by: str, *keys: str) -> None:
        for key in keys:
            if getattr(self, key) != TargetSpec.model_fields[key].default:
                raise Conflict(key, f"{decided_by} has settled this already; remove it")


class FleetSpec(Spec):
    """The guests."""

    vms: Count = 1
    stack: Stack | None = None
    mix: ListOf[Stack] = ()
    vcpus: Annotated[int, Field(gt=0, le=64), BeforeValidator(units.parse_count)] = 1
    memory: Annotated[Size, AfterValidator(_guest_memory)] = 320 * units.MIB
    disk_size: WholeMebibytes = 256 * units.MIB
    thin: bool = False
    packed: bool = False
    boot: Literal["overlay", "clone"] = "overlay"
    accel: Literal["auto", "kvm", "tcg"] = "auto"
    memory_backing: Literal["auto", "hugepages", "memfd"] = "auto"
    emulator: Path | None = None
    cgroup: Literal["v2", "v1"] = "v2"
    setup: Literal["auto", "cloud-init", "agent"] = "auto"
    boot_timeout: Annotated[Seconds, Field(gt=0)] = 300

    @model_validator(mode="after")
    def _has_stack_or_mix(self) -> Self:
        self._refuse_both("stack", "mix")
        if self.thin and not any(
            stack.endswith("/lvol") for stack in (self.stack or "", *self.mix)
        ):
            raise Conflict("thin", "only an lvol disk can be thin; choose blk/lvol or scsi/lvol")
        return self

    def stack_of(self, index: int) -> Stack:
        """The stack of the guest with this number. The guests take the stacks of a mix in turn."""
        stacks = self.mix or (self.stack or "blk/split",)
        return stacks[index % len(stacks)]


class LimitSpec(Spec):
    """The limit on each guest's disk."""

    where: Literal["guest", "target"] = "guest"
    iops: Count | None = None
    read_iops: Count | None = None
    write_iops: Count | None = None
    bandwidth: Bandwidth | None = None
    read_bandwidth: Bandwidth | None = None
    write_bandwidth: Bandwidth | None = None
    tolerance: Percent | None = None
    control: bool = True

    @model_validator(mode="after")
    def _has_a_rate(self) -> Self:
        if not self.rates():
            others = ", ".join(RATES[1:])
            raise Conflict("iops", f"this key is required, unless there is one of {others}")
        return self

    def rates(self) -> dict[str, int]:
        """The rates that are given, by key. Bandwidths are in bytes a second."""
        return {key: rate for key in RATES if (rate := getattr(self, key))}

    def __str__(self) -> str:
        return ", ".join(
            f"{rate:,} {key.replace('_', ' ').replace('iops', 'IOPS')}"
            if key.endswith("iops")
            else f"{units.format_size(rate)}/s {key.rpartition('_')[0]}".strip()
            for key, rate in self.rates().items()
        )


class BaseLoadSpec(Spec):
    """The [load] table that every kind of plan has. Each pattern runs at each queue depth."""

    pattern: NonEmptyListOf[Pattern] = ("randread",)
    queue_depth: NonEmptyListOf[Count] = (1,)
    block_size: Size = 4096
    read_percent: Annotated[int, Field(le=100), BeforeValidator(units.parse_percent)] = 70
    ramp: Seconds = 2
    runtime: Annotated[Seconds, Field(gt=0)] = 20
    precondition: Annotated[bool | Literal["steady"], BeforeValidator(_preconditioning)] = False
    settle: Annotated[Seconds, Field(gt=0)] = 1800
    """The longest that random writes may take to become steady."""


class LoadSpec(BaseLoadSpec):
    """What fio does in each guest."""

    direct: bool = True
    job_file: Path | None = None

    @model_validator(mode="after")
    def _has_job_file_or_pattern(self) -> Self:
        for key in ("pattern", "queue_depth", "block_size", "read_percent", "direct"):
            if self.job_file and getattr(self, key) != LoadSpec.model_fields[key].default:
                raise Conflict(key, "the job file settles this; remove it here")
        return self


class MatrixSpec(Spec):
    """What varies from one fleet to the next, and how often each load is run."""

    stack: ListOf[Stack] = ()
    cores: ListOf[Count] = ()
    vms: ListOf[Count] = ()
    vms_per_core: Count | None = None
    max_vms: Count | None = None
    divide: bool = False
    """Whether the disks share all of `target.path`, where there is one, whatever `disk_size` is."""
    repeats: Count = 1

    @model_validator(mode="after")
    def _counts_vms_one_way(self) -> Self:
        self._refuse_both("vms", "vms_per_core")
        if self.max_vms and not self.vms_per_core:
            raise Conflict("max_vms", "this caps `vms_per_core`; add that, or remove this")
        return self


class CriteriaSpec(Spec):
    """What every case must meet for the run to pass, besides the limit's tolerance."""

    p99: Microseconds | None = None
    fairness: Percent | None = None
    """The slowest VM's IOPS, as a share of the fastest's."""
    min_iops: Count | None = None


class CapacitySpec(Spec):
    """The range in which to search for the most VMs that meet the criteria."""

    min_vms: Count = 1
    max_vms: Count

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.min_vms > self.max_vms:
            raise Conflict("min_vms", f"this is more than max_vms, {self.max_vms}; lower it")
        return self


class Plan(Spec):
    """The keys that every kind of plan has."""

    kind: str
    name: Name = "plan"
    description: str = ""


class VhostPlan(Plan):
    """A plan with guests. It is defined here, and not with its kind, because results store it."""

    kind: Literal["vhost"] = "vhost"
    hosts: Annotated[ListOf[str], AfterValidator(_hosts)] = ()
    """Each host runs a target and a share of the guests. By default this host runs them all."""
    target: TargetSpec = TargetSpec()
    fleet: FleetSpec = FleetSpec()
    limit: LimitSpec | None = None
    load: LoadSpec = LoadSpec()
    matrix: MatrixSpec = MatrixSpec()
    criteria: CriteriaSpec = CriteriaSpec()
    capacity: CapacitySpec | None = None

    def baseline_stacks(self) -> list[Stack]:
        """The plan's stacks that `penstockd` does not serve."""
        stacks = (*self.matrix.stack, *self.fleet.mix, self.fleet.stack_of(0))
        return [stack for stack in stacks if not stack.startswith(("blk/", "scsi/"))]

    @model_validator(mode="after")
    def _has_no_conflicting_keys(self) -> Self:
        matrix, fleet = self.matrix, self.fleet
        counted = "vms" if matrix.vms else "vms_per_core" if matrix.vms_per_core else None
        for clash, key, other in (
            (matrix.stack and fleet.stack, "matrix.stack", "fleet.stack"),
            (matrix.stack and fleet.mix, "matrix.stack", "fleet.mix"),
            (matrix.cores and self.target.cores != 1, "matrix.cores", "target.cores"),
            (matrix.cores and self.target.bdev, "matrix.cores", "a running target"),
            (counted and fleet.vms != 1, f"matrix.{counted}", "fleet.vms"),
            (counted and self.capacity, f"matrix.{counted}", "[capacity]"),
            (self.capacity and fleet.vms != 1, "fleet.vms", "[capacity]"),
        ):
            if clash:
                raise Conflict(key, f"{other} settles this too; remove one of the two")
        return self

    @model_validator(mode="after")
    def _can_be_judged(self) -> Self:
        tolerant = self.limit and self.limit.tolerance is not None
        if self.capacity and not tolerant and self.criteria == CriteriaSpec():
            raise Conflict(
                "capacity", "a search needs something to meet; add [criteria] or limit.tolerance"
            )
        others = self.baseline_stacks()
        if others and self.limit and self.limit.where == "target":
            raise Conflict(
                "limit.where", f'{others[0]} takes no limit in the target; use "guest", or drop it'
            )
        return self

    @model_validator(mode="after")
    def _load_suits_disks(self) -> Self:
        if self.limit and not self.load.direct:
            raise Conflict(
                "load.direct",
                "without direct I/O the guest's page cache would hide the limit; "
                "set `direct = true` or remove [limit]",
            )
        size = units.format_size(self.load.block_size)
        if self.load.block_size % self.target.block_size:
            raise Conflict(
                "load.block_size",
                f"{size} is not a multiple of the disks' {self.target.block_size}-byte blocks",
            )
        if self.load.block_size > self.fleet.disk_size:
            raise Conflict("load.block_size", f"{size} is more than a disk; raise fleet.disk_size")
        return self
