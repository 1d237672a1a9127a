"""Builds bdevs, stores and volumes, and checks that they are what a case says they are."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from penstock.bench import generator
from penstock.bench.generator import Load
from penstock.bench.targets import Server
from penstock.errors import PenstockError
from penstock.util.units import GIB, MIB

DEVICES, DEVICE_BYTES = 6, GIB
SPLIT_BASE = "Null0"
BLOCK_BYTES, FILE_BLOCK_BYTES = 512, 4096
FILL_TIMEOUT_S = 600
_SEQUENTIAL = Load(workload="write", io_bytes=128 << 10, queue_depth=8)


@dataclass(frozen=True)
class Store:
    """A store with its target's default settings. Volumes go by their `store/name` aliases."""

    server: Server
    name: str

    @classmethod
    def on(cls, server: Server, bdev: str) -> "Store":
        store = cls(server, f"on{bdev}")
        server.client.call("bdev_lvol_create_lvstore", bdev_name=bdev, lvs_name=store.name)
        return store

    def create(self, name: str, size_bytes: int, *, thin: bool = True) -> str:
        self.server.client.call(
            "bdev_lvol_create",
            lvs_name=self.name,
            lvol_name=name,
            size_in_mib=size_bytes // MIB,
            thin_provision=thin,
        )
        return f"{self.name}/{name}"

    def snapshot(self, volume: str, name: str) -> str:
        self.server.client.call("bdev_lvol_snapshot", lvol_name=volume, snapshot_name=name)
        return f"{self.name}/{name}"

    def clone(self, snapshot: str, name: str) -> str:
        self.server.client.call("bdev_lvol_clone", snapshot_name=snapshot, clone_name=name)
        return f"{self.name}/{name}"

    def delete(self, volume: str) -> None:
        self.server.client.call("bdev_lvol_delete", name=volume)

    def status(self) -> Any:
        """Its entry in `bdev_lvol_get_lvstores`."""
        return self.server.client.call("bdev_lvol_get_lvstores", lvs_name=self.name)[0]

    def listing(self) -> dict[str, Any]:
        """Its volumes' entries in `bdev_lvol_get_lvols`, by alias."""
        entries = self.server.client.call("bdev_lvol_get_lvols", lvs_name=self.name)
        return {entry["alias"]: entry for entry in entries}

    def create_written(
        self, names: Sequence[str], size_bytes: int, core: int, load: Load = _SEQUENTIAL
    ) -> list[str]:
        """Make volumes and write all of them, from a generator on `core`.

        They are thin, so that the clusters they take prove that they are mapped.
        """
        before = self.status()
        volumes = [self.create(name, size_bytes) for name in names]
        fill(self.server, volumes, size_bytes, core, load)
        taken = before["free_clusters"] - self.status()["free_clusters"]
        wanted = len(volumes) * size_bytes // before["cluster_size"]
        if taken != wanted:
            raise PenstockError(f"{self.server.name} mapped {taken} clusters instead of {wanted}")
        return volumes


def add_bdev(server: Server, kind: Literal["null", "malloc"], name: str, size_bytes: int) -> str:
    """Make a bdev that has no file behind it."""
    blocks = size_bytes // BLOCK_BYTES
    server.client.call(f"bdev_{kind}_create", name=name, block_size=BLOCK_BYTES, num_blocks=blocks)
    return name


def add_splits(server: Server, count: int) -> list[str]:
    """Make this many splits of a new null bdev."""
    base = add_bdev(server, "null", SPLIT_BASE, count * DEVICE_BYTES)
    return list(server.client.call("bdev_split_create", base_bdev=base, split_count=count))


def add_data(server: Server, size_bytes: int, core: int) -> str:
    """Make a malloc bdev with no zeroes in it, for `write` to take from."""
    data = add_bdev(server, "malloc", "Data", size_bytes)
    fill(server, [data], size_bytes, core)
    return data


def make_sparse(file: Path, size_bytes: int) -> None:
    """Make a file that is one hole."""
    try:
        file.touch()
        os.truncate(file, size_bytes)
    except OSError as error:
        raise PenstockError(
            f"cannot make {file} with {size_bytes} bytes: {error.strerror}; "
            "name another file system with --file-dir"
        ) from error


def add_file(server: Server, file: Path) -> str:
    """Make an aio bdev. `fallocate` has SPDK punch freed clusters out, as penstockd does."""
    server.client.call(
        "bdev_aio_create", name="File", filename=file, block_size=FILE_BLOCK_BYTES, fallocate=True
    )
    return "File"


def fill(
    server: Server, bdevs: Sequence[str], size_bytes: int, core: int, load: Load = _SEQUENTIAL
) -> None:
    """Write bdevs from end to end."""
    sockets = server.attach(load.protocol, bdevs)
    # The generator counts no request of its last batch, so that one is spare.
    batches = math.ceil(size_bytes / (load.io_bytes * load.queue_depth)) + 1
    report = generator.run(load, sockets, core, FILL_TIMEOUT_S, flags=["--batches", str(batches)])
    if min(device["writes"] for device in report["devices"]) * load.io_bytes < size_bytes:
        raise PenstockError(f"{server.name}'s disks were not written within {FILL_TIMEOUT_S} s")
    server.detach(sockets)


def write(server: Server, data: str, volume: str, offset_bytes: int, length_bytes: int) -> None:
    """Copy an exact range of `data` into a volume of penstockd. The generator cannot aim so."""
    written = server.client.call(
        "penstock_bdev_copy",
        src_name=data,
        dst_name=volume,
        offset_bytes=offset_bytes,
        length_bytes=length_bytes,
    )
    if written != length_bytes:
        raise PenstockError(f"{volume} got {written} bytes of data instead of {length_bytes}")
