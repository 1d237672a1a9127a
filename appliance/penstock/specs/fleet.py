"""The [target] and [fleet] tables: the storage, and the guests that it is served to."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    WrapSerializer,
    model_validator,
)

from penstock.host import topology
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

MAX_DRIVES = 256


def _guest_memory(size_bytes: int) -> int:
    if size_bytes < 192 * units.MIB or size_bytes % (2 * units.MIB):
        raise ValueError(
            'a guest needs an even number of MiB, at least 192; write it like "320MiB"'
        )
    return size_bytes


def _page_size(size_bytes: int) -> int:
    if size_bytes not in topology.PAGE_SIZES:
        raise ValueError(f'a hugepage is "2MiB" or "1GiB", not {units.format_size(size_bytes)}')
    return size_bytes


def _numbers(value: object) -> list[int]:
    parts = value if isinstance(value, list | tuple) else [value]
    return topology.parse_list(",".join(map(str, parts)))


def _drives(value: object) -> object:
    if not isinstance(value, list | tuple):
        return () if value is None else [value]
    if len(value) > MAX_DRIVES:
        raise ValueError(f"these are {len(value):,} drives; the most is {MAX_DRIVES}")
    return value


def _stored_drives(drives: tuple[Any, ...], serialize: Any) -> Any:
    """Format 2 of the results has null for no drive, and a plain value for one."""
    listed = serialize(drives)
    return listed if len(listed) > 1 else next(iter(listed), None)


_Drive = TypeVar("_Drive")
_Drives = Annotated[
    tuple[_Drive, ...], BeforeValidator(_drives), WrapSerializer(_stored_drives, when_used="json")
]
NumberSet = Annotated[tuple[int, ...], BeforeValidator(_numbers)]
"""CPUs or NUMA nodes, as a list or as text such as "2-5,8"."""


class TargetSpec(Spec):
    """The storage that a fleet's disks are cut from, and the target that serves it."""

    cores: Count = 1
    cpuset: NumberSet = ()
    """The CPUs to choose the reactors from. Without `cores`, each of them gets one."""
    nodeset: NumberSet = ()
    backend: Backend = "aio"
    path: _Drives[Path] = ()
    block_size: Annotated[Size, AfterValidator(check_block_size)] = 512
    nvme: _Drives[Annotated[str, AfterValidator(check_drive)]] = ()
    namespace: Count | None = None
    rpc_socket: Path | None = None
    bdev: _Drives[str] = ()
    spdk_dir: Path | None = None
    cpu_limit: Annotated[float, Field(gt=0), BeforeValidator(units.parse_percent)] | None = None
    """The target's CPU time, in percent of one core."""

    @property
    def drives(self) -> list[str]:
        """The paths, PCI addresses or bdevs that the guests are dealt over, if any are named."""
        return [str(drive) for drive in self.path or self.nvme or self.bdev]

    @model_validator(mode="before")
    @classmethod
    def _has_a_reactor_on_each_named_cpu(cls, keys: Any) -> Any:
        if isinstance(keys, dict) and "cpuset" in keys and "cores" not in keys:
            with suppress(ValueError):  # The key's own validator reports it.
                return keys | {"cores": len(_numbers(keys["cpuset"])) or 1}
        return keys

    @model_validator(mode="after")
    def _names_one_kind_of_storage(self) -> Self:
        if self.rpc_socket and not self.bdev:
            raise Conflict("rpc_socket", "a running target also needs `bdev`, the bdev to split")
        if self.bdev and not self.rpc_socket:
            raise Conflict("bdev", "this also needs `rpc_socket`, the socket of its target")
        if self.bdev:
            self._refuse_keys("a running target", "cpuset", "nodeset", "cores")
            self._refuse_keys("a running target", "backend", "path", "block_size", "nvme")
        if self.nvme:
            self._refuse_keys("an NVMe drive", "backend", "path", "block_size")
        elif self.namespace:
            raise Conflict("namespace", "this also needs `nvme`, the drive's PCI address")
        if self.path and self.backend not in ("aio", "uring"):
            raise Conflict("path", f"the {self.backend} backend has no file; use aio or uring")
        return self

    @model_validator(mode="after")
    def _names_each_drive_once(self) -> Self:
        for key in ("path", "nvme", "bdev"):
            for name, count in Counter(map(str, getattr(self, key))).items():
                # Each mention of a simulated drive makes a new one.
                if count > 1 and not (key == "nvme" and name.startswith("memory")):
                    raise Conflict(key, f"{name} is named twice; name each drive once")
        return self

    @model_validator(mode="after")
    def _names_enough_cpus(self) -> Self:
        self._refuse_both("cpuset", "nodeset")
        if 0 < len(self.cpuset) < self.cores:
            raise Conflict(
                "cpuset", f"{self.cores} reactors need a CPU each; name more, or lower `cores`"
            )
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
    page_size: Annotated[Size, AfterValidator(_page_size)] = 2 * units.MIB
    cpuset: NumberSet = ()
    """The host's CPUs for the vCPUs and for QEMU's own threads."""
    nodeset: NumberSet = ()
    emulator: Path | None = None
    cgroup: Literal["v2", "v1"] = "v2"
    setup: Literal["auto", "cloud-init", "agent"] = "auto"
    boot_timeout: Annotated[Seconds, Field(gt=0)] = 300
    image: Path | None = None
    """The user's cloud image, which the guests boot in place of ours."""
    domains: ListOf[str] = ()
    """Running domains to test in place of new guests, each as NAME or NAME/DISK."""

    @model_validator(mode="before")
    @classmethod
    def _take_defaults_from_users_guests(cls, given: Any) -> Any:
        if isinstance(given, dict) and (domains := given.get("domains")):
            return {"vms": len(domains) if isinstance(domains, list | tuple) else 1, **given}
        if isinstance(given, dict) and given.get("image"):
            # Distributions' images do not boot in much less memory, and take minutes if emulated.
            return {"memory": units.GIB, "boot_timeout": 1200, **given}
        return given

    @model_validator(mode="after")
    def _suits_users_guests(self) -> Self:
        if self.image and self.boot == "clone":
            raise Conflict("boot", "a cloud image boots from an overlay; remove this")
        if self.image and self.setup == "agent":
            raise Conflict("setup", "cloud-init sets a cloud image up; remove this")
        if not self.domains:
            return self
        names = [each.partition("/")[0] for each in self.domains]
        if not all(names) or len(set(names)) < len(names):
            raise Conflict("domains", 'name each domain once, like ["db", "web/vdb"]')
        for key, field in FleetSpec.model_fields.items():
            settled = len(names) if key == "vms" else field.default
            if key != "domains" and getattr(self, key) != settled:
                raise Conflict(key, "the running domains have settled this already; remove it")
        return self

    @model_validator(mode="after")
    def _has_stack_or_mix(self) -> Self:
        self._refuse_both("stack", "mix")
        if self.thin and not any(
            stack.endswith("/lvol") for stack in (self.stack or "", *self.mix)
        ):
            raise Conflict("thin", "only an lvol disk can be thin; choose blk/lvol or scsi/lvol")
        return self

    @model_validator(mode="after")
    def _can_be_placed(self) -> Self:
        self._refuse_both("cpuset", "nodeset")
        if self.page_size == units.GIB and self.memory_backing == "memfd":
            raise Conflict("page_size", "memfd memory has no hugepages; remove one of the two")
        if self.memory % self.page_size:
            raise Conflict("memory", 'pages of 1 GiB need a whole number of them, such as "4GiB"')
        return self

    def dealt(self, hands: int) -> list[Self]:
        """Deal the guests over hosts or drives in turn. Returns the share of each that has any."""
        shares = []
        for first in range(min(hands, self.vms)):
            stacks = tuple(map(self.stack_of, range(first, self.vms, hands)))
            thin = self.thin and any(stack.endswith("/lvol") for stack in stacks)
            own = {"vms": len(stacks), "stack": None, "mix": stacks, "thin": thin}
            shares.append(self.model_copy(update=own))
        return shares

    def stack_of(self, index: int) -> Stack:
        """The stack of the guest with this number. The guests take the stacks of a mix in turn."""
        stacks = self.mix or (self.stack or "blk/split",)
        return stacks[index % len(stacks)]
