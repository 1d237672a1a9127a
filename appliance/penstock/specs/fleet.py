"""The [target] and [fleet] tables: the storage, and the guests that it is served to."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    model_validator,
)

from penstock.specs.values import (
    Backend,
    Conflict,
    Count,
    ListOf,
    Seconds,
    Size,
    Spec,
    Stack,
    WholeMebibytes,
    check_block_size,
    check_drive,
)
from penstock.util import units


def _guest_memory(size_bytes: int) -> int:
    if size_bytes < 192 * units.MIB or size_bytes % (2 * units.MIB):
        raise ValueError(
            'a guest needs an even number of MiB, at least 192; write it like "320MiB"'
        )
    return size_bytes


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
