"""The target's disks. The target owns their records, and each change here is one call to it.

Each disk has a vhost controller with the disk's name. A scsi disk that was hot-plugged into a guest
is served by a controller that the guest already had, and its own stays empty meanwhile.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

from pydantic.dataclasses import dataclass

from penstock.errors import AlreadyExists, PenstockError
from penstock.specs import Backend, Bus, State, check_object_name
from penstock.target import RpcError, Target
from penstock.util import processes
from penstock.util.waiting import wait_until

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
    """The bdev that holds the data."""
    hosts: list[str]
    """The NQNs of the hosts that may connect."""


@dataclass(frozen=True)
class Disk:
    """A bdev that the target serves to a guest over vhost-user."""

    id: str
    name: str
    state: State
    reason: str | None
    """Why it is not up."""
    bus: Bus
    bdev: str
    size_bytes: int
    used_bytes: int | None
    """The space that it takes in its pool, or in its file's file system."""
    block_size: int
    serial: str
    readonly: bool
    socket: Path
    connected: bool
    controller: str
    """The controller that serves it now, and listens on `socket`."""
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
    """A tag by which its creator, such as a fleet, finds it again."""
    domain: Domain | None
    share: Share | None
    imported: bool
    """Whether another host holds the data, and shares it with this one."""

    @property
    def data_bdev(self) -> str:
        return self.share.bdev if self.share else self.bdev


class DiskOptions(TypedDict, total=False):
    """The optional settings of any new disk. By default it is a writable blk disk."""

    bus: Bus
    serial: str | None
    readonly: bool
    packed: bool
    owner: str | None
    cpumask: str | None


def list_disks(target: Target) -> list[Disk]:
    """Every disk, by name, with those that are down."""
    return [Disk(**each) for each in target.query("penstock_disk_list")]


def find(target: Target, name: str) -> Disk:
    return Disk(**target.query("penstock_disk_list", name=name)[0])


def find_or_none(target: Target, name: str) -> Disk | None:
    return next((each for each in list_disks(target) if each.name == name), None)


def is_shared(disk: Disk) -> bool:
    """Whether it is shared over NVMe-oF, by this host or by another."""
    return disk.share is not None or disk.imported


def create_from(target: Target, name: str, **params: object) -> Disk:
    """Create a disk. `params` are those of `penstock_disk_create`, and say where its data is."""
    return Disk(**target.change("penstock_disk_create", name=name, **params))


def create_on_bdev(
    target: Target,
    name: str,
    bdev: str,
    *,
    calls: Sequence[Mapping[str, Any]] = (),
    **options: Unpack[DiskOptions],
) -> Disk:
    """Create a disk on a bdev. A bdev that exists already outlives the disk.

    `calls`, each a `method` and its `params`, create the bdev first. What they create is deleted
    with the disk.
    """
    return create_from(target, name, bdev=bdev, calls=list(calls) or None, **options)


def create(
    target: Target,
    name: str,
    *,
    path: Path | None = None,
    size_bytes: int | None = None,
    backend: Backend = "aio",
    block_size: int = 512,
    shared: bool = False,
    force: bool = False,
    **options: Unpack[DiskOptions],
) -> Disk:
    """Create a disk with a bdev of its own. A `path` that does not exist becomes a sparse file.

    `shared` lets another target serve the same path, so that a guest can migrate between them.
    `force` serves a path as raw bytes although it starts like an image file or holds a pool.
    """
    storage = {"path": path and path.absolute(), "size_bytes": size_bytes, "backend": backend}
    overrides = {"shared": shared or None, "force": force or None}
    return create_from(target, name, block_size=block_size, **storage, **overrides, **options)


def create_on_rbd(
    target: Target,
    name: str,
    image: str,
    *,
    ceph_conf: Path | None = None,
    ceph_user: str | None = None,
    block_size: int = 512,
    **options: Unpack[DiskOptions],
) -> Disk:
    """Create a disk on a Ceph image, `POOL/IMAGE`, which other targets may serve too."""
    if not (match := re.fullmatch(r"([^/]+)/([^/@]+)", image)):
        raise PenstockError(f"disk {name}: {image!r} is not POOL/IMAGE; write it as in rbd/vm1")
    bdev = f"disk-{name}"
    params: dict[str, object] = {"name": bdev, "pool_name": match[1], "rbd_name": match[2]}
    params |= {"block_size": block_size, "read_only": bool(options.get("readonly")), "shared": True}
    if ceph_conf:
        params["config_file"] = ceph_conf.absolute()
    if ceph_user:
        params["user_id"] = ceph_user.removeprefix("client.")
    calls = [{"method": "bdev_rbd_create", "params": params}]
    return create_on_bdev(target, name, bdev, calls=calls, **options)


def create_in_pool(
    target: Target,
    name: str,
    pool: str,
    size_bytes: int,
    *,
    thin: bool = True,
    **options: Unpack[DiskOptions],
) -> Disk:
    """Create an empty disk in a pool. A thick disk reserves all of its space now."""
    return create_from(target, name, pool=pool, size_bytes=size_bytes, thin=thin, **options)


def clone_external(
    target: Target, name: str, pool: str, bdev: str, **options: Unpack[DiskOptions]
) -> Disk:
    """Create a thin disk in a pool, as a clone of a read-only bdev outside the pool."""
    return create_from(target, name, pool=pool, external_bdev=bdev, **options)


def resize(target: Target, name: str, size_bytes: int, *, shrink: bool = False) -> Disk:
    """Grow a disk, even one in use. Making it smaller needs `shrink`, and no guest."""
    reply = target.change("penstock_disk_resize", name=name, size_bytes=size_bytes, shrink=shrink)
    return Disk(**reply)


def grow(target: Target, name: str, add_bytes: int) -> Disk:
    """Add to a disk's size. The target does the sum, so two concurrent calls both count."""
    return Disk(**target.change("penstock_disk_resize", name=name, add_bytes=add_bytes))


def delete(target: Target, name: str, *, with_snapshots: bool = False, force: bool = False) -> bool:
    """Delete a disk, and any volume that was made for it. Returns whether data was erased.

    A disk that has snapshots needs `with_snapshots`. Their clones keep their data.
    `force` deletes a disk that has a domain, or that is down.
    """
    reply = target.change("penstock_disk_delete", name=name, snapshots=with_snapshots, force=force)
    return bool(reply["erased"])


def set_domain(target: Target, name: str, domain: Domain | None, *, replace: bool = False) -> Disk:
    """Record a disk's domain, or that it has none. Replacing another domain needs `replace`."""
    return Disk(
        **target.change(
            "penstock_disk_set_domain", name=name, domain=domain and asdict(domain), replace=replace
        )
    )


def move(target: Target, disk: Disk, controller: str) -> Disk:
    """Move a scsi disk to another controller. A guest on either gets a hot-plug event."""
    return Disk(
        **target.change("penstock_disk_set_controller", name=disk.name, controller=controller)
    )


def others_on_controller(target: Target, disk: Disk) -> list[Disk]:
    return [each for each in list_disks(target) if each.controller == disk.name != each.name]


def check_controller_unshared(target: Target, disk: Disk) -> None:
    """Refuse a disk whose controller also serves other disks."""
    if names := [each.name for each in others_on_controller(target, disk)]:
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
    """Refuse a malformed or taken name now, so that no long work is done in vain."""
    try:
        check_object_name(name)
    except ValueError as error:
        raise PenstockError(f"disk: {error}") from error
    if find_or_none(target, name):
        raise AlreadyExists(f"a disk named {name} exists already; choose another name")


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
        processes.add_acl(disk.socket, f"user:{uid}:rw")


def revoke(target: Target, disk: Disk) -> None:
    """Undo `grant`, unless the socket is another disk's."""
    if disk.controller != disk.name or not disk.socket.exists():
        return
    owner, targets_user = disk.socket.stat().st_uid, target.rpc_socket.stat().st_uid
    has_acl = "system.posix_acl_access" in os.listxattr(disk.socket)
    if owner != targets_user or has_acl:
        target.call("penstock_vhost_set_socket_access", ctrlr=disk.name, uid=targets_user)
    if has_acl and os.geteuid() in (0, owner):
        processes.run("setfacl", "--remove-all", disk.socket)


def await_release(target: Target, name: str) -> Disk | None:
    """Wait for a stopped guest to disconnect, which the target sees a moment after libvirt does."""
    wait_until(lambda: not ((disk := find_or_none(target, name)) and disk.connected), 30)
    return find_or_none(target, name)
