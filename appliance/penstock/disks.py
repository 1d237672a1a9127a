"""Disks: a bdev behind a vhost controller of the same name as the disk.

A scsi disk that was plugged into a running guest rides on that guest's controller, labelled with
its name, and its own stays empty meanwhile. The target is the only record of them.
A failed `create` undoes what it had done.
"""

import os
import re
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from penstock import processes, storage, units
from penstock.errors import PenstockError
from penstock.specs import Backend, Bus, check_block_size, check_name
from penstock.target import RpcError, Target

# A bdev named so was made for its disk, and goes when the disk goes.
_OWN_BDEV_PREFIX = "disk-"
# The NVMe controller that is named so reaches a disk that is shared over NVMe-oF.
SHARE_PREFIX = "share-"
_ANY_TARGET = -1
MAX_SCSI_TARGETS = 8
# The group of limits that is named so holds all disks of a pool.
POOL_GROUP_PREFIX = "pool:"
_METHOD_NOT_FOUND = -32601


@dataclass(frozen=True)
class Disk:
    """What a guest gets when it is attached to a controller."""

    name: str
    bus: Bus
    bdev: str
    size_bytes: int
    block_size: int
    serial: str
    readonly: bool
    socket: Path
    connected: bool
    pool: str | None = None
    volume: str | None = None
    thin: bool = False
    controller: str = ""
    """The one that serves it now, whose socket `socket` is."""
    scsi_target: int | None = None
    packed: bool = False
    """Whether that controller offers packed virtqueues."""


def list_disks(target: Target) -> list[Disk]:
    """Every disk. A scsi target without a label has its controller's name."""
    bdevs = target.bdevs()
    return [
        Disk(
            name=details.get("label") or name,
            bus=bus,
            bdev=bdev,
            size_bytes=bdevs[bdev]["num_blocks"] * bdevs[bdev]["block_size"],
            block_size=bdevs[bdev]["block_size"],
            serial=details.get("serial", bdev),
            readonly=details.get("readonly", False),
            socket=Path(controller["socket"]),
            connected=bool(controller.get("sessions")),
            controller=name,
            scsi_target=details.get("scsi_dev_num"),
            packed=controller.get("packed_ring", False),
            **_place_in_pool(bdevs[bdev]),
        )
        for name, controller in sorted(target.controllers().items())
        for bus, bdev, details in _units_of(controller["backend_specific"])
        if bdev in bdevs
    ]


def _place_in_pool(bdev: dict[str, Any]) -> dict[str, Any]:
    lvol = bdev.get("driver_specific", {}).get("lvol")
    if not lvol or not bdev["aliases"]:
        return {}
    pool, _, volume = bdev["aliases"][0].partition("/")
    return {"pool": pool, "volume": volume, "thin": lvol["thin_provision"]}


def _units_of(backend: dict[str, Any]) -> list[tuple[Bus, str, dict[str, Any]]]:
    if "block" in backend:
        return [("blk", backend["block"]["bdev"], backend["block"])]
    return [
        ("scsi", lun["bdev_name"], entry | lun)
        for entry in backend["scsi"]
        for lun in entry["luns"]
    ]


def find(target: Target, name: str) -> Disk:
    """The disk with this name."""
    for disk in list_disks(target):
        if disk.name == name:
            return disk
    raise PenstockError(f"there is no disk named {name}; `penstock disk list` shows them")


def is_shared(disk: Disk) -> bool:
    """Whether `penstock.shares` made it, on this host or on another."""
    return disk.bdev == f"{SHARE_PREFIX}{disk.name}n1"


def export(
    target: Target,
    name: str,
    bdev: str,
    *,
    bus: Bus = "blk",
    serial: str | None = None,
    readonly: bool = False,
    packed: bool = False,
) -> Disk:
    """Make a disk of an existing bdev. Its serial number defaults to its name."""
    check_new_name(target, name)
    _join_pools_limit(target, bdev)
    options = {"serial": serial or name, "readonly": readonly}
    rings = {"packed_ring": True} if packed else {}
    if bus == "blk":
        target.call("vhost_create_blk_controller", ctrlr=name, dev_name=bdev, **options, **rings)
    else:
        with ExitStack() as undo:
            target.call("vhost_create_scsi_controller", ctrlr=name, **rings)
            undo.callback(target.call, "vhost_delete_controller", ctrlr=name)
            target.call(
                "vhost_scsi_controller_add_target",
                ctrlr=name,
                scsi_target_num=0,
                bdev_name=bdev,
                **options,
            )
            undo.pop_all()
    return find(target, name)


def _join_pools_limit(target: Target, name: str) -> None:
    try:
        limits = target.call("penstock_qos_get")
    except RpcError as error:
        if error.code == _METHOD_NOT_FOUND:  # SPDK has no groups.
            return
        raise
    if groups := {group["name"]: group["bdevs"] for group in limits["groups"]}:
        [bdev] = target.call("bdev_get_bdevs", name=name)
        pool = _place_in_pool(bdev).get("pool")
        is_free = not any(bdev["name"] in members for members in groups.values())
        if pool and is_free and POOL_GROUP_PREFIX + pool in groups:
            target.call("penstock_qos_set", name=bdev["name"], group=POOL_GROUP_PREFIX + pool)


def create(
    target: Target,
    name: str,
    *,
    path: Path | None = None,
    size_bytes: int | None = None,
    backend: Backend = "aio",
    block_size: int = 512,
    bus: Bus = "blk",
    serial: str | None = None,
    readonly: bool = False,
    shared: bool = False,
    packed: bool = False,
) -> Disk:
    """Make a disk with a bdev of its own. A `path` that does not exist becomes a sparse file.

    `shared` lets another target serve the same path, so that a guest can migrate between them.
    """
    check_new_name(target, name)
    if shared and (path is None or backend != "aio"):
        raise PenstockError(f"disk {name}: --shared needs --path and the aio backend")
    source = _check_source(name, path, size_bytes, backend, block_size)
    bdev = _OWN_BDEV_PREFIX + name
    with ExitStack() as undo:
        if isinstance(source, Path) and size_bytes and not source.exists():
            storage.create_file(source, size_bytes)
            undo.callback(source.unlink)
        storage.create_bdev(target, bdev, backend, block_size, source, shared=shared)
        undo.callback(storage.delete_bdev, target, bdev)
        disk = export(target, name, bdev, bus=bus, serial=serial, readonly=readonly, packed=packed)
        undo.pop_all()
    return disk


def create_on_rbd(
    target: Target,
    name: str,
    image: str,
    *,
    ceph_conf: Path | None = None,
    ceph_user: str | None = None,
    block_size: int = 512,
    bus: Bus = "blk",
    serial: str | None = None,
    readonly: bool = False,
) -> Disk:
    """Make a disk on a Ceph image, `POOL/IMAGE`, which other targets may serve too."""
    check_new_name(target, name)
    place = re.fullmatch(r"([^/]+)/([^/@]+)", image)
    if not place:
        raise PenstockError(f"disk {name}: {image!r} is not POOL/IMAGE; write it as in rbd/vm1")
    bdev = _OWN_BDEV_PREFIX + name
    with ExitStack() as undo:
        target.call_unexamined(
            "bdev_rbd_create",
            name=bdev,
            pool_name=place[1],
            rbd_name=place[2],
            block_size=block_size,
            config_file=ceph_conf and ceph_conf.absolute(),
            user_id=ceph_user and ceph_user.removeprefix("client."),
            read_only=readonly,
            shared=True,
        )
        undo.callback(storage.delete_bdev, target, bdev)
        disk = export(target, name, bdev, bus=bus, serial=serial, readonly=readonly)
        undo.pop_all()
    return disk


def delete(target: Target, name: str) -> None:
    """Remove a disk, and its bdev if `create` made it. Files and volumes are never deleted."""
    disk = find(target, name)
    check_unused(disk)
    check_no_riders(target, disk)
    if disk.controller != name:
        move(target, disk, name)
    target.call("vhost_delete_controller", ctrlr=name)
    if disk.bdev == _OWN_BDEV_PREFIX + name:
        storage.delete_bdev(target, disk.bdev)


def move(target: Target, disk: Disk, controller: str) -> None:
    """Make a scsi disk a target of another controller. A guest on either is told."""
    place = {"ctrlr": disk.controller, "scsi_target_num": disk.scsi_target}
    saved = next(
        call["params"]
        for call in target.call("framework_get_config", name="vhost_scsi")
        if place.items() <= call["params"].items()
    )
    label = None if controller == disk.name else disk.name
    moved = saved | {"ctrlr": controller, "scsi_target_num": _ANY_TARGET, "label": label}
    with processes.uninterrupted():
        if controller not in target.controllers():
            target.call("vhost_create_scsi_controller", ctrlr=controller)
        target.call("vhost_scsi_controller_remove_target", **place)
        try:
            target.call("vhost_scsi_controller_add_target", **moved)
        except RpcError:
            target.call("vhost_scsi_controller_add_target", **saved)
            raise


def riders(target: Target, disk: Disk) -> list[Disk]:
    """The other disks on a disk's own controller."""
    return [each for each in list_disks(target) if each.controller == disk.name != each.name]


def check_no_riders(target: Target, disk: Disk) -> None:
    """Refuse a disk whose controller others need."""
    if names := [each.name for each in riders(target, disk)]:
        raise PenstockError(
            f"the controller of disk {disk.name} also serves {', '.join(names)}; "
            "detach or delete those first"
        )


def check_unused(disk: Disk) -> None:
    """Refuse a disk that a guest is connected to."""
    if disk.connected:
        raise PenstockError(
            f"a running guest uses disk {disk.name}; "
            f"run `penstock disk detach {disk.name} DOMAIN` first"
        )


def grant(target: Target, disk: Disk, uid: int) -> None:
    """Let one more user, QEMU's, open the disk's socket."""
    owner = disk.socket.stat().st_uid
    if uid in (0, owner):
        return
    try:
        target.call("penstock_vhost_set_socket_access", ctrlr=disk.controller, uid=uid)
    except RpcError:
        # An unprivileged target cannot give its socket away, but the owner can add to its ACL.
        if os.geteuid() not in (0, owner):
            raise
        processes.run("setfacl", "-m", f"user:{uid}:rw", disk.socket)


def check_new_name(target: Target, name: str) -> None:
    """Refuse a name that is malformed or taken."""
    try:
        check_name(name)
    except ValueError as error:
        raise PenstockError(f"disk: {error}") from error
    if name in target.controllers():
        raise PenstockError(f"a disk named {name} exists already; choose another name")


def _check_source(
    name: str, path: Path | None, size_bytes: int | None, backend: Backend, block_size: int
) -> Path | int:
    try:
        check_block_size(block_size)
    except ValueError as error:
        raise PenstockError(f"disk {name}: {error}") from error
    if size_bytes is not None and (size_bytes <= 0 or size_bytes % block_size):
        raise PenstockError(f"disk {name}: --size must be one or more whole {block_size} B blocks")
    if backend in ("null", "malloc"):
        if path or not size_bytes:
            raise PenstockError(f"disk {name}: the {backend} backend takes --size and no --path")
        return size_bytes
    if path is None:
        raise PenstockError(f"disk {name}: say where its data lives, with --path, --pool or --bdev")
    if path.exists():
        actual = storage.size_of(path)
        if size_bytes not in (None, actual):
            raise PenstockError(
                f"{path} exists and is {units.format_size(actual)}; leave out --size to use it"
            )
        storage.check_not_in_use(path)
    elif size_bytes is None:
        raise PenstockError(f"{path} does not exist; give --size to create it")
    return path.absolute()
