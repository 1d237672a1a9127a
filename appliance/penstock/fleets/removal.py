"""Removes a fleet's disks, pools and splits from its target, and finds what would be lost too.

A pool or disk belongs to the fleet if its owner is the fleet's tag or, in a fleet without tags, if
the fleet's record names it. All else is the user's.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from penstock.errors import PenstockError
from penstock.storage import disks, files, pools, qos, snapshots
from penstock.storage.disks import Disk
from penstock.storage.pools import Pool
from penstock.target import RpcError, Target
from penstock.util.waiting import wait_until
from penstock.vm.fleet_state import FleetState

_DISCONNECT_TIMEOUT_S = 30


class UserDataError(PenstockError):
    """Taking a fleet down would lose, or might lose, what the user has added to it."""


def check(state: FleetState) -> None:
    """Fail, naming them, if objects of the user's would be lost with the fleet."""
    refuse(state, list(_users_additions(state, Target(state.rpc_socket))))


def refuse(state: FleetState, additions: Sequence[str]) -> None:
    """Raise `UserDataError` if the list of the user's objects is not empty."""
    if additions:
        raise UserDataError(
            f"fleet {state.name} did not make these, and they would be lost with it: "
            f"{', '.join(additions)}. Export and delete them first, or run "
            f"`penstock fleet down {state.name} --force`"
        )


def remove(state: FleetState) -> None:
    """Undo as much of `fleet_storage.serve` as was done, with all that is built on it."""
    if state.scratch_file.exists():
        return  # Everything is deleted with the fleet's own target and folder.
    target = Target(state.rpc_socket)
    lost_pools, lost_disks = _find_dependents(state, target)
    names = {disk.name for disk in lost_disks}
    # The target sees a guest disconnect a moment after libvirt reports that it has stopped.
    wait_until(
        lambda: not any(it.connected and it.name in names for it in disks.list_disks(target)),
        _DISCONNECT_TIMEOUT_S,
    )
    for disk in disks.list_disks(target):
        if disks.is_shared(disk) and disk.name in names:  # Other hosts may still use it.
            disks.await_release(target, disk.name)
            if disk.share and disk.state == "up":
                target.change("penstock_disk_unshare", name=disk.name)
            disks.delete(target, disk.name, with_snapshots=True, force=True)
    for disk in disks.list_disks(target):
        if disk.name != disk.controller and names & {disk.name, disk.controller}:
            disks.move(target, disk, disk.name)
    for disk in disks.list_disks(target):
        if disk.name in names:
            disks.delete(target, disk.name, with_snapshots=True, force=True)
    for group in qos.of_groups(target):
        if group["group"].startswith(state.group_prefix):
            qos.delete_group(target, group["group"])
    for pool in lost_pools:
        _delete_pool(target, pool)
    bdevs = target.bdevs()
    if state.image_bdev and state.image_bdev in bdevs:
        files.delete_bdev(target, state.image_bdev)
    for base in state.split_bdevs:
        _delete_splits(target, bdevs, base)


def _delete_pool(target: Target, pool: Pool) -> None:
    """Erase a pool, or forget it if its drive has failed, which may show only now."""
    try:
        if pool.state == "up" and pools.list_volumes(target, pool.name):
            target.change("bdev_lvol_delete_lvstore", lvs_name=pool.name)
        else:
            pools.delete(target, pool.name, force=pool.state != "up")
    except RpcError:
        for left in (it for it in pools.list_pools(target) if it.id == pool.id):
            if left.state == "up":
                raise
            pools.delete(target, left.name, force=True)


def _users_additions(state: FleetState, target: Target) -> Iterator[str]:
    lost_pools, lost_disks = _find_dependents(state, target)
    for disk in lost_disks:
        if not _is_own(state, disk):
            yield f"disk {disk.name}"
        elif disk.domain and all(disk.domain.name != each.name for each in state.members):
            yield f"the use of disk {disk.name} by domain {disk.domain.name}"
    pool_names = {pool.name for pool in lost_pools}
    lost = [each for each in snapshots.list_snapshots(target) if each.pool in pool_names]
    yield from (f"snapshot {each.name}" for each in lost)
    named = {each.uuid for each in lost} | {disk.data_bdev for disk in lost_disks}
    for pool in lost_pools:
        if not _is_own(state, pool):
            yield f"pool {pool.name}"
        elif pool.state != "down":
            others = (it for it in pools.list_volumes(target, pool.name) if it.uuid not in named)
            yield from (f"volume {pool.name}/{volume.name}" for volume in others)


def _is_own(state: FleetState, thing: Disk | Pool) -> bool:
    if state.tags_objects or thing.owner:
        return thing.owner == state.tag
    if isinstance(thing, Pool):
        return thing.name in state.pools
    return any(thing.name in (member.disk, member.boot_disk) for member in state.members)


def _find_dependents(state: FleetState, target: Target) -> tuple[list[Pool], list[Disk]]:
    """What is lost with a fleet, whoever owns it. Each pool comes before those beneath it."""
    bdevs, every_pool = target.bdevs(), pools.list_pools(target)
    by_uuid = {bdev["uuid"]: name for name, bdev in bdevs.items()}
    own_stores = {pool.uuid for pool in every_pool if _is_own(state, pool) and pool.uuid}

    def with_bases(name: str) -> Iterator[dict[str, Any]]:
        """A bdev and all that it is built on."""
        if bdev := bdevs.get(by_uuid.get(name, name)):
            yield bdev
            for key in ("base_bdev", "external_snapshot_name"):
                for base in _details(bdev, key):
                    yield from with_bases(base)

    def is_in_folder(path: Path | str | None) -> bool:
        return path is not None and Path(path).resolve().is_relative_to(state.folder.resolve())

    def is_fleet_storage(bdev: dict[str, Any]) -> bool:
        return (
            any(base in state.split_bdevs for base in _details(bdev, "base_bdev", of="split"))
            or not own_stores.isdisjoint(_details(bdev, "lvol_store_uuid"))
            or any(map(is_in_folder, _details(bdev, "filename")))
            or (state.penstockd is not None and bdev["product_name"] == "Malloc disk")
        )

    def depends_on_fleet(thing: Disk | Pool, bdev: str) -> bool:
        is_direct = _is_own(state, thing) or is_in_folder(thing.path)
        return is_direct or any(map(is_fleet_storage, with_bases(bdev)))

    lost = [pool for pool in every_pool if depends_on_fleet(pool, pool.bdev)]
    lost.sort(key=lambda pool: -len(list(with_bases(pool.bdev))))
    names, found = {pool.name for pool in lost}, disks.list_disks(target)
    return lost, [it for it in found if it.pool in names or depends_on_fleet(it, it.data_bdev)]


def _details(bdev: dict[str, Any], key: str, *, of: str | None = None) -> list[str]:
    """The values of a key in a bdev's `driver_specific`, or only in that of the driver `of`."""
    return [
        details[key]
        for driver, details in bdev.get("driver_specific", {}).items()
        if of in (None, driver) and isinstance(details, dict) and details.get(key)
    ]


def _delete_splits(target: Target, bdevs: dict[str, dict[str, Any]], base: str) -> None:
    parts = [name for name, it in bdevs.items() if base in _details(it, "base_bdev", of="split")]
    for part in parts:
        _delete_splits(target, bdevs, part)
    if parts:
        target.call("bdev_split_delete", base_bdev=base)
