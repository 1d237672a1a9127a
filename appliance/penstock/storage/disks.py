"""The target's disks. The target owns their records, and each change here is one call to it.

A disk has a vhost controller of its own name. A scsi disk that was plugged into a running guest is
a target of that guest's controller instead, and its own stays empty meanwhile.
"""

import os
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from penstock.errors import PenstockError
from penstock.specs import Backend, Bus, State, check_object_name
from penstock.target import RpcError, Target
from penstock.util import processes

MAX_SCSI_TARGETS = 8


@dataclass(frozen=True)
class Domain:
    """The libvirt domain that a disk is attached to, whether or not it runs."""

    name: str
    uuid: str
    uri: str


@dataclass(frozen=True)
class Share:
    """How this host exports a disk over NVMe-oF."""

    nqn: str
    listen_address: dict[str, str]
    """SPDK's `trtype`, `adrfam`, `traddr` and `trsvcid`."""
    bdev: str
    """The one that holds the data."""
    hosts: list[str]
    """The NQNs that may connect."""


@dataclass(frozen=True)
class Disk:
    """What a guest gets when it is attached to a controller."""

    id: str
    name: str
    state: State
    reason: str | None
    """Why it is not up."""
    bus: Bus
    bdev: str
    size_bytes: int
    used_bytes: int | None
    """What its volume takes of its pool."""
    block_size: int
    serial: str
    readonly: bool
    socket: Path
    connected: bool
    controller: str
    """The one that serves it now, whose socket `socket` is."""
    scsi_target: int | None
    packed: bool
    """Whether that controller offers packed virtqueues."""
    pool: str | None
    volume: str | None
    thin: bool
    path: Path | None
    data_path: Literal["zero-copy", "copied"] | None
    owns_data: bool
    """Whether deleting the disk deletes its volume."""
    owner: str | None
    """Any text that its creator gave."""
    domain: Domain | None
    share: Share | None
    imported: bool
    """Whether another host holds the data, and shares it with this one."""


_DISK = TypeAdapter(Disk)


def from_reply(reply: object) -> Disk:
    """The disk in the result of a `penstock_disk_*` method."""
    return _DISK.validate_python(reply)


def list_disks(target: Target) -> list[Disk]:
    """Every disk, by name, with those that are down."""
    return [from_reply(each) for each in target.query("penstock_disk_list")]


def find(target: Target, name: str) -> Disk:
    """The disk with this name."""
    return from_reply(target.query("penstock_disk_list", name=name)[0])


def is_shared(disk: Disk) -> bool:
    """Whether it is shared over NVMe-oF, by this host or by another."""
    return disk.share is not None or disk.imported


def export(
    target: Target,
    name: str,
    bdev: str,
    *,
    bus: Bus = "blk",
    serial: str | None = None,
    readonly: bool = False,
    packed: bool = False,
    owner: str | None = None,
    calls: Sequence[Mapping[str, Any]] = (),
) -> Disk:
    """Make a disk of an existing bdev, which outlives the disk.

    `calls`, each a `method` and its `params`, make the bdev first. What they made goes with the
    disk.
    """
    return from_reply(
        target.change(
            "penstock_disk_create",
            name=name,
            bdev=bdev,
            calls=list(calls) or None,
            bus=bus,
            serial=serial,
            readonly=readonly,
            packed=packed,
            owner=owner,
        )
    )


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
    force: bool = False,
    owner: str | None = None,
) -> Disk:
    """Make a disk with a bdev of its own. A `path` that does not exist becomes a sparse file.

    `shared` lets another target serve the same path, so that a guest can migrate between them.
    `force` serves a path as raw bytes although it starts like an image file or holds a pool.
    """
    return from_reply(
        target.change(
            "penstock_disk_create",
            name=name,
            path=path and path.absolute(),
            size_bytes=size_bytes,
            backend=backend,
            block_size=block_size,
            shared=shared or None,
            force=force or None,
            bus=bus,
            serial=serial,
            readonly=readonly,
            packed=packed,
            owner=owner,
        )
    )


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
    packed: bool = False,
) -> Disk:
    """Make a disk on a Ceph image, `POOL/IMAGE`, which other targets may serve too."""
    place = re.fullmatch(r"([^/]+)/([^/@]+)", image)
    if not place:
        raise PenstockError(f"disk {name}: {image!r} is not POOL/IMAGE; write it as in rbd/vm1")
    bdev = f"disk-{name}"
    params: dict[str, object] = {
        "name": bdev,
        "pool_name": place[1],
        "rbd_name": place[2],
        "block_size": block_size,
        "read_only": readonly,
        "shared": True,
    }
    if ceph_conf:
        params["config_file"] = ceph_conf.absolute()
    if ceph_user:
        params["user_id"] = ceph_user.removeprefix("client.")
    calls = [{"method": "bdev_rbd_create", "params": params}]
    return export(
        target, name, bdev, bus=bus, serial=serial, readonly=readonly, packed=packed, calls=calls
    )


def delete(target: Target, name: str, *, with_snapshots: bool = False, force: bool = False) -> bool:
    """Remove a disk, and the volume that was made for it. Returns whether it had one.

    A disk with snapshots is refused unless they are to go too. Their clones keep their data.
    `force` deletes a disk that has a domain, or that is down.
    """
    reply = target.change("penstock_disk_delete", name=name, snapshots=with_snapshots, force=force)
    return bool(reply["erased"])


def set_domain(target: Target, name: str, domain: Domain | None, *, replace: bool = False) -> Disk:
    """Record a disk's domain, or that it has none. Another domain's disk needs `replace`."""
    return from_reply(
        target.change(
            "penstock_disk_set_domain", name=name, domain=domain and asdict(domain), replace=replace
        )
    )


def move(target: Target, disk: Disk, controller: str) -> Disk:
    """Make a scsi disk a target of another controller. A guest on either is told."""
    return from_reply(
        target.change("penstock_disk_set_controller", name=disk.name, controller=controller)
    )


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


def check_new_name(target: Target, name: str) -> None:
    """Refuse a name that is malformed or taken, ahead of long work that the target would refuse."""
    try:
        check_object_name(name)
    except ValueError as error:
        raise PenstockError(f"disk: {error}") from error
    if any(disk.name == name for disk in list_disks(target)):
        raise PenstockError(f"a disk named {name} exists already; choose another name")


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


def await_release(target: Target, name: str) -> Disk | None:
    """The target sees a guest's end a moment after libvirt does."""
    deadline = time.monotonic() + 30
    while (disk := named(target, name)) and disk.connected and time.monotonic() < deadline:
        time.sleep(0.05)
    return disk


def named(target: Target, name: str) -> Disk | None:
    """The disk of this name, if there is one."""
    return next((each for each in list_disks(target) if each.name == name), None)
