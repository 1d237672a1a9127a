"""The disks of a row of the table, and how penstockd or SPDK is made to serve them."""

import shutil
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from penstock.bench import volumes
from penstock.bench.generator import Load
from penstock.bench.targets import Server, scratch
from penstock.bench.volumes import DEVICE_BYTES, DEVICES, FILE_BLOCK_BYTES, Store
from penstock.errors import PenstockError
from penstock.util.units import MIB, format_size

Layout = Literal["split", "lvol"]

BASE = "Base"
MEMORY_DIR = Path("/dev/shm")
_LEAST_METADATA_BYTES = 64 * MIB
# The quickest way to map a large volume, where no data moves.
_WHOLE_CLUSTERS = Load(workload="write", io_bytes=MIB, queue_depth=2)


@dataclass(frozen=True)
class Disks:
    """Equal parts of one base. The drive is simulated, and like the null bdev it stores nothing."""

    base: Literal["null", "drive", "malloc", "file in memory", "file"]
    layout: Layout = "split"
    count: int = DEVICES
    size_bytes: int = DEVICE_BYTES
    # How many of them are connected and get no request.
    idle: int = 0
    # How long the drive takes for a command.
    latency_us: int = 0
    # Whether the drive gets copies of the guests' data, and not their pinned memory.
    copied: bool = False

    @property
    def holds_data(self) -> bool:
        return self.base not in ("null", "drive")

    @property
    def base_bytes(self) -> int:
        """The base also has room for a store's metadata."""
        data_bytes = self.count * self.size_bytes
        return data_bytes + max(_LEAST_METADATA_BYTES, data_bytes // 16)

    def nearest_in_spdk(self) -> Self:
        """What SPDK serves in their place. Each difference leaves it less to do.

        It has no simulated drive, and it cannot make a store on a null bdev.
        """
        return self if self.holds_data else replace(self, base="null", layout="split")


@dataclass(frozen=True)
class File:
    """A file, and the kind of bdev that opens it."""

    path: Path
    backend: str


def create_file(stack: ExitStack, disks: Disks, file_dir: Path) -> Path:
    """Make a sparse file for these disks. It is removed when `stack` is closed."""
    parent = MEMORY_DIR if disks.base == "file in memory" else file_dir
    if not parent.is_dir() or shutil.disk_usage(parent).free < disks.base_bytes:
        raise PenstockError(f"{parent} must have {format_size(disks.base_bytes)} free")
    path = stack.enter_context(scratch(parent)) / "base"
    volumes.make_sparse(path, disks.base_bytes)
    return path


def create_bdevs(server: Server, disks: Disks, core: int, file: File | None = None) -> list[str]:
    """Make the disks. Volumes, and disks that hold data, are written in full from `core`."""
    base = _create_base(server, disks, file)
    if disks.layout == "lvol":
        names = [f"disk{index}" for index in range(disks.count)]
        store = Store.on(server, base)
        if disks.holds_data:
            return store.create_written(names, disks.size_bytes, core)
        return store.create_written(names, disks.size_bytes, core, _WHOLE_CLUSTERS)
    sizes = {"split_count": disks.count, "split_size_mb": disks.size_bytes // MIB}
    splits = list(server.client.call("bdev_split_create", base_bdev=base, **sizes))
    if disks.holds_data:
        volumes.fill(server, splits, disks.size_bytes, core)
    return splits


def _create_base(server: Server, disks: Disks, file: File | None) -> str:
    call = server.client.call
    match disks.base:
        case "null" | "malloc":
            return volumes.add_bdev(server, disks.base, BASE, disks.base_bytes)
        case "drive":
            shape = f"size_mib={disks.base_bytes // MIB},data=off,latency_us={disks.latency_us}"
            [bdev] = call("bdev_nvme_attach_controller", name=BASE, trtype="memory", traddr=shape)
            return str(bdev)
        case "file in memory" | "file":
            assert file
            method = f"bdev_{file.backend}_create"
            call(method, name=BASE, filename=file.path, block_size=FILE_BLOCK_BYTES)
            return BASE
