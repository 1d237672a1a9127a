"""Pools: lvol stores on files, block devices and NVMe drives, and the volumes in them.

The target owns their records, and each change here is one call to it. `check` never writes.
"""

import tempfile
from pathlib import Path
from typing import Literal, TypedDict, Unpack

from pydantic.dataclasses import dataclass

from penstock.errors import PenstockError
from penstock.host import device_users
from penstock.specs import FileBackend, State
from penstock.storage import drives, files
from penstock.target import SLOW_CALL_TIMEOUT_S, RpcError, Target, running_target


@dataclass(frozen=True)
class Pool:
    """A pool. Its sizes leave out its metadata, and are 0 while it is down."""

    id: str
    name: str
    uuid: str | None
    """The UUID of its lvol store, which may be unknown while the pool is down."""
    state: State
    reason: str | None
    """Why it is not up."""
    bdev: str
    path: Path | None
    size_bytes: int
    free_bytes: int
    used_bytes: int
    promised_bytes: int
    """The total size of its volumes, without snapshots. With thin ones it can exceed the pool's."""
    cluster_bytes: int
    block_size: int
    volumes: int
    snapshots: int
    metadata_bytes: int
    warn_percent: int
    critical_percent: int
    level: Literal["ok", "warning", "critical", "full"]
    full_wait_s: int
    """How long a write waits for room before it fails."""
    waiting_writes: int
    failed_writes: int
    owner: str | None
    """A tag by which its creator, such as a fleet, finds it again."""


class PoolOptions(TypedDict, total=False):
    cluster_bytes: int | None
    force: bool
    """Whether to overwrite storage that has a known signature."""
    owner: str | None


@dataclass(frozen=True)
class Volume:
    """A logical volume, which may be a snapshot."""

    name: str
    uuid: str
    clusters: int
    """The number of clusters that it does not share with its parent."""


@dataclass(frozen=True)
class Check:
    """What `check` found in a pool that can be opened."""

    name: str
    uuid: str
    size_bytes: int
    free_bytes: int
    volumes: list[str]
    damage: list[str]
    """Metadata that is damaged in one copy and whole in the other."""


def list_volumes(target: Target, pool: str | None = None) -> list[Volume]:
    """The volumes of one pool or of all, oldest first."""
    found = target.call("bdev_lvol_get_lvols", lvs_name=pool)
    return [Volume(each["name"], each["uuid"], each["num_allocated_clusters"]) for each in found]


def list_pools(target: Target) -> list[Pool]:
    """Every pool, by name, with those that are down."""
    return [Pool(**each) for each in target.query("penstock_pool_list")]


def find(target: Target, name: str) -> Pool:
    return Pool(**target.query("penstock_pool_list", name=name)[0])


def create(
    target: Target,
    name: str,
    path: Path,
    *,
    size_bytes: int | None = None,
    backend: FileBackend = "aio",
    block_size: int | None = None,
    **options: Unpack[PoolOptions],
) -> Pool:
    """Format a file or block device. A `path` that does not exist becomes a sparse file."""
    storage = {"path": path.absolute(), "size_bytes": size_bytes, "backend": backend}
    return _create(target, name=name, block_size=block_size, **storage, **options)


def create_on_drive(
    target: Target,
    name: str,
    address: str,
    *,
    namespace: int | None = None,
    **options: Unpack[PoolOptions],
) -> Pool:
    """Format a namespace of an NVMe drive that is bound to VFIO."""
    drives.check_bound(address)
    nvme = dict(zip(("trtype", "traddr"), drives.transport(address), strict=True))
    return _create(target, name=name, nvme=nvme, namespace=namespace, **options)


def create_on_bdev(target: Target, name: str, bdev: str, **options: Unpack[PoolOptions]) -> Pool:
    """Format a bdev that the target has. The bdev outlives the pool."""
    return _create(target, name=name, bdev=bdev, **options)


def _create(target: Target, **params: object) -> Pool:
    return Pool(**target.change("penstock_pool_create", **params))


def configure(target: Target, name: str, **settings: int | None) -> Pool:
    """Change `warn_percent`, `critical_percent` or `full_wait_s`. None changes nothing."""
    return Pool(**target.change("penstock_pool_set", name=name, **settings))


def delete(target: Target, name: str, *, force: bool = False) -> None:
    """Remove a pool that has no volumes. Its file stays.

    `force` forgets a pool that is down or has failed, with its disks, and erases nothing.
    """
    target.change("penstock_pool_delete", name=name, force=force)


def open_on_bdev(target: Target, bdev: str, *, uuid: str | None = None) -> None:
    """Open the pool on a bdev, whichever host closed it. If `uuid` is given, it must match."""
    target.change("bdev_examine", name=bdev, uuid=uuid)


def take_over(target: Target, bdev: str, *, uuid: str | None = None) -> bool:
    """Open a pool whose host has died. Returns whether the storage has fenced that host."""
    return bool(target.change("penstock_lvol_take_over", bdev_name=bdev, uuid=uuid)["fenced"])


def check(path: Path) -> Check:
    """Check the pool on a file or device that no target has open, by starting a temporary target.

    If the pool cannot be opened, the error names the damage.
    """
    path = path.absolute()
    if not path.exists():
        raise PenstockError(f"{path} does not exist; give the file or device that holds the pool")
    if not files.size_of(path):
        raise PenstockError(f"{path} is empty; give the file or device that holds the pool")
    if device_users.is_locked(path, by_writer=True):
        raise PenstockError(
            f"{path} is open in a target, and only a closed pool can be checked; "
            "stop that penstockd first"
        )
    with (
        tempfile.TemporaryDirectory(prefix="penstock-", dir="/var/tmp") as folder,
        running_target(Path(folder), extra_args=["--no-pci"]) as running,
    ):
        target = Target(running.client.rpc_socket, SLOW_CALL_TIMEOUT_S)
        try:
            files.open_file(target, "pool", path, readonly=True)
            report = target.call("penstock_lvol_check", bdev_name="pool")
        except RpcError as error:
            raise PenstockError(f"{path}: {error.message.removeprefix('pool: ')}") from error
    return Check(
        name=report["name"],
        uuid=report["uuid"],
        size_bytes=report["total_data_clusters"] * report["cluster_size"],
        free_bytes=report["free_clusters"] * report["cluster_size"],
        volumes=report["lvols"],
        damage=report["notes"],
    )
