"""Pools: lvol stores on files, block devices and NVMe drives, and the volumes in them.

A failed `create` leaves no file and no bdev behind, and `check` never writes.
"""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from penstock import drives, processes, storage, units
from penstock.errors import PenstockError
from penstock.specs import FileBackend, check_block_size, check_name
from penstock.target import RpcError, Target, running_target

_BDEV_PREFIX = "pool-"
# A check reads all of a pool's metadata, and a change may copy or free many clusters.
SLOW_CALL_TIMEOUT_S = 3600


@dataclass(frozen=True)
class Pool:
    """An open pool. Its sizes leave out its metadata."""

    name: str
    uuid: str
    bdev: str
    path: Path | None
    size_bytes: int
    free_bytes: int
    promised_bytes: int
    """The sizes of its volumes, without snapshots. Thin ones can take it past `size_bytes`."""
    cluster_bytes: int
    block_size: int
    volumes: int
    snapshots: int


@dataclass(frozen=True)
class Volume:
    """A logical volume, which may be a snapshot."""

    pool: str
    name: str
    uuid: str
    size_bytes: int
    clusters: int
    """Those that it holds and its parent does not."""
    thin: bool
    is_snapshot: bool
    parent: str | None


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
    return [
        Volume(
            pool=entry["lvs"]["name"],
            name=entry["name"],
            uuid=entry["uuid"],
            size_bytes=entry["size_bytes"],
            clusters=entry["num_allocated_clusters"],
            thin=entry["is_thin_provisioned"],
            is_snapshot=entry["is_snapshot"],
            parent=entry.get("base_snapshot"),
        )
        for entry in target.call("bdev_lvol_get_lvols", lvs_name=pool)
    ]


def list_pools(target: Target) -> list[Pool]:
    """Every pool, by name."""
    found = []
    for store in target.call("bdev_lvol_get_lvstores"):
        volumes = list_volumes(target, store["name"])
        writable = [volume for volume in volumes if not volume.is_snapshot]
        found.append(
            Pool(
                name=store["name"],
                uuid=store["uuid"],
                bdev=store["base_bdev"],
                path=storage.backing_path(target, store["base_bdev"]),
                size_bytes=store["total_data_clusters"] * store["cluster_size"],
                free_bytes=store["free_clusters"] * store["cluster_size"],
                promised_bytes=sum(volume.size_bytes for volume in writable),
                cluster_bytes=store["cluster_size"],
                block_size=store["block_size"],
                volumes=len(writable),
                snapshots=len(volumes) - len(writable),
            )
        )
    return sorted(found, key=lambda pool: pool.name)


def find(target: Target, name: str) -> Pool:
    """The pool with this name."""
    for pool in list_pools(target):
        if pool.name == name:
            return pool
    raise PenstockError(f"there is no pool named {name}; `penstock pool list` shows them")


def create(
    target: Target,
    name: str,
    path: Path,
    *,
    size_bytes: int | None = None,
    backend: FileBackend = "aio",
    block_size: int | None = None,
    cluster_bytes: int | None = None,
    force: bool = False,
) -> Pool:
    """Format a file or block device. A `path` that does not exist becomes a sparse file."""
    _check_request(target, name, block_size, cluster_bytes)
    path = path.absolute()
    is_new = not path.exists()
    if is_new and not size_bytes:
        raise PenstockError(f"{path} does not exist; give --size to create it")
    if not is_new:
        _check_existing(path, size_bytes, force=force)
    if block_size is None and not path.is_block_device():
        block_size = 512
    bdev = _BDEV_PREFIX + name
    with processes.uninterrupted(), ExitStack() as undo:
        if is_new and size_bytes:
            storage.create_file(path, size_bytes)
            undo.callback(path.unlink)
        target.call_unexamined(
            f"bdev_{backend}_create", name=bdev, filename=path, block_size=block_size
        )
        undo.callback(storage.delete_bdev, target, bdev)
        _format(target, name, bdev, cluster_bytes, force=force)
        undo.pop_all()
    return find(target, name)


def create_on_drive(
    target: Target,
    name: str,
    address: str,
    *,
    namespace: int | None = None,
    cluster_bytes: int | None = None,
    force: bool = False,
) -> Pool:
    """Format a namespace of an NVMe drive that is bound to VFIO."""
    _check_request(target, name, None, cluster_bytes)
    with processes.uninterrupted(), drives.attaching(target, address, namespace) as bdev:
        if not force:
            drives.check_holds_no_data(target, bdev, "a new pool")
        _format(target, name, bdev, cluster_bytes, force=force)
    return find(target, name)


def _format(
    target: Target, name: str, bdev: str, cluster_bytes: int | None, *, force: bool
) -> None:
    target.call(
        "bdev_lvol_create_lvstore",
        bdev_name=bdev,
        lvs_name=name,
        cluster_sz=cluster_bytes,
        force=force,
    )


def check(path: Path) -> Check:
    """Check the pool on a file or device that no target has open, in a target of its own.

    A pool that could not be opened is an error that names the damage.
    """
    path = path.absolute()
    if not path.exists():
        raise PenstockError(f"{path} does not exist; give the file or device that holds the pool")
    if not storage.size_of(path):
        raise PenstockError(f"{path} is empty; give the file or device that holds the pool")
    if storage.is_locked(path, by_writer=True):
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
            storage.open_file(target, "pool", path, readonly=True)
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


def _check_request(
    target: Target, name: str, block_size: int | None, cluster_bytes: int | None
) -> None:
    try:
        check_name(name)
        if block_size is not None:
            check_block_size(block_size)
    except ValueError as error:
        raise PenstockError(f"pool: {error}") from error
    if cluster_bytes is not None and cluster_bytes.bit_count() != 1:
        raise PenstockError(f"pool {name}: --cluster-size must be a power of two, such as 1MiB")
    if any(store["name"] == name for store in target.call("bdev_lvol_get_lvstores")):
        raise PenstockError(f"a pool named {name} exists already; choose another name")


def _check_existing(path: Path, size_bytes: int | None, *, force: bool) -> None:
    actual = storage.size_of(path)
    if size_bytes not in (None, actual):
        raise PenstockError(
            f"{path} exists and is {units.format_size(actual)}; leave out --size to use it"
        )
    storage.check_not_in_use(path)
    if storage.is_locked(path):
        raise PenstockError(f"{path} is open in a target; choose another path")
    if not force:
        storage.check_holds_no_data(path, "a new pool")
