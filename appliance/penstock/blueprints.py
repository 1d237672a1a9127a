"""What it takes for another target to serve the same disk, with the same data and limits.

Only storage that two targets may have open will do: an NVMe-oF namespace, an RBD image, or a file
that is marked as shared. A blueprint can hold a Ceph key, so it is never printed.
"""

import re
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from penstock import disks, subsystems, target_limits, volumes
from penstock.disks import Disk
from penstock.errors import PenstockError
from penstock.specs import Bus
from penstock.target import Target

_ATTACH = "bdev_nvme_attach_controller"
_COPYING = "penstock_vhost_set_copying"
_CLUSTER = "bdev_rbd_register_cluster"
# These describe the host that connects, not the storage.
_OF_THE_HOST = ("hostnqn", "hostaddr", "hostsvcid")
_RELEASE_S = 30


class Source(BaseModel):
    """The storage behind a disk."""

    kind: Literal["nvmf", "rbd", "file"]
    identity: str
    """The same on every host that has the same data."""
    bdev: str
    calls: list[tuple[str, dict[str, Any]]] = Field(repr=False)

    @property
    def subsystem(self) -> str | None:
        return self.calls[0][1]["subnqn"] if self.kind == "nvmf" else None

    @property
    def owner(self) -> str:
        """The name of the controller or bdev that the calls make."""
        return str(self.calls[-1][1]["name"])


class Blueprint(BaseModel):
    name: str
    bus: Bus
    serial: str
    readonly: bool
    packed: bool
    size_bytes: int
    block_size: int
    source: Source
    limits: dict[str, int | str | None]
    group: dict[str, int | None] | None
    """The limits of the group that it is in."""
    copying: bool = False
    """Whether its guest's memory must stay unpinned, as that of one with a balloon must."""
    inode: int | None = None
    """Of a regular file. A shared file system shows every host the same."""


def source_of(target: Target, disk: Disk) -> Source:
    """Refuses a disk that only one target can serve."""
    saved = _saved(target)
    controller, _, namespace = disk.bdev.rpartition("n")
    paths = [
        (method, _for_any_host(params))
        for method, params in saved
        if method == _ATTACH and params["name"] == controller and params.get("subnqn")
    ]
    if paths and re.fullmatch("[0-9]+", namespace):
        if not paths[0][1].get("shared"):
            raise PenstockError(
                f"disk {disk.name} is on {controller}, which is for one target alone; attach "
                "that with shared=true"
            )
        identity = f"namespace {namespace} of {paths[0][1]['subnqn']}"
        return Source(kind="nvmf", identity=identity, bdev=disk.bdev, calls=paths)
    for method, params in (call for call in saved if call[1].get("name") == disk.bdev):
        if method == "bdev_rbd_create":
            name = params.get("cluster_name")
            calls = [call for call in saved if call[0] == _CLUSTER and call[1]["name"] == name]
            identity = f"the RBD image {params['pool_name']}/{params['rbd_name']}"
            calls.append((method, params))
            return Source(kind="rbd", identity=identity, bdev=disk.bdev, calls=calls)
        if method == "bdev_aio_create" and params.get("shared"):
            identity = f"the shared file {params['filename']}"
            return Source(kind="file", identity=identity, bdev=disk.bdev, calls=[(method, params)])
    raise PenstockError(
        f"only this host can reach the data of disk {disk.name}; run `penstock disk share "
        f"{disk.name}` while no guest uses it, or keep it on RBD"
    )


def describe(target: Target, disk: Disk) -> Blueprint:
    """Of a disk that has its controller to itself."""
    _check_alone(target, disk)
    limits = limits_of(target, disk)
    [group] = target_limits.of_groups(target, [limits["group"]]) if limits["group"] else [{}]
    source = source_of(target, disk)
    return Blueprint(
        name=disk.name,
        bus=disk.bus,
        serial=disk.serial,
        readonly=disk.readonly,
        packed=disk.packed,
        size_bytes=disk.size_bytes,
        block_size=disk.block_size,
        source=source,
        limits=limits,
        group={key: group[key] for key in target_limits.GROUP_KEYS} if group else None,
        copying=_is_copying(target, disk),
        inode=_inode(source),
    )


def limits_of(target: Target, disk: Disk) -> dict[str, Any]:
    """All that `target_limits.set_disk` can set."""
    [shown] = target_limits.of_disks(target, [disk])
    return {key: shown[key] for key in target_limits.DISK_KEYS}


def check(target: Target, plan: Blueprint) -> Disk | None:
    """The disk, if this target has it already. Another under its name is refused."""
    if (found := _named(target, plan.name)) is None:
        if plan.source.kind == "file":
            # The same path may well be another file here. Only the user knows.
            raise PenstockError(
                f"there is no disk named {plan.name}; if this host has {plan.source.identity} "
                f"too, make it with `penstock disk create {plan.name} --path PATH --shared`"
            )
        disks.check_new_name(target, plan.name)
        return None
    if not _is_on(target, found, plan.source.identity):
        raise PenstockError(
            f"its disk {plan.name} is not {plan.source.identity}; delete that disk, or use "
            "another name"
        )
    if plan.inode and _inode(plan.source) not in (None, plan.inode):
        raise PenstockError(
            f"{plan.source.identity} is another file here than at its source; keep it on a "
            f"file system that both hosts mount, and make disk {plan.name} here anew"
        )
    disks.check_unused(found)
    _check_alone(target, found)
    _check_alike(found, plan)
    return found


def build(target: Target, plan: Blueprint, undo: ExitStack) -> Disk:
    """Serve the disk here too, under its limits. `undo` takes back whatever this changed."""
    disk = check(target, plan) or _make(target, plan, undo)
    group = plan.limits["group"]
    known = {each["group"] for each in target_limits.of_groups(target)}
    if plan.group is not None and isinstance(group, str) and group not in known:
        target_limits.set_group(target, group, plan.group)
        undo.callback(target_limits.delete_group, target, group)
    if (before := limits_of(target, disk)) != plan.limits:
        target_limits.set_disk(target, disk, plan.limits)
        undo.callback(target_limits.set_disk, target, disk, before)
    if plan.copying and not _is_copying(target, disk):
        target.call(_COPYING, ctrlr=disk.controller, enable=True)
        undo.callback(target.call, _COPYING, ctrlr=disk.controller, enable=False)
    return disk


def is_at_home(target: Target, source: Source) -> bool:
    """Whether this target is the one that exports it."""
    return bool(source.subsystem and subsystems.find(target, source.subsystem))


def connections(target: Target) -> list[str]:
    """The names of its NVMe controllers and registered Ceph clusters."""
    return [params["name"] for method, params in _saved(target) if method in (_ATTACH, _CLUSTER)]


def dismantle(target: Target, name: str, keep: Collection[str] = ()) -> None:
    """Stop serving a disk, and let go of its storage but for the `connections` in `keep`.

    The data stays where it is.
    """
    source = source_of(target, disks.find(target, name))
    _unserve(target, name)
    if source.kind != "nvmf" or source.owner not in keep:
        _close(target, source)


def retire(target: Target, name: str, identity: str, keep: Collection[str] = ()) -> None:
    """`dismantle` a disk, unless it is gone, has become another, or has found a new guest."""
    disk = await_release(target, name)
    if disk and not disk.connected and _is_on(target, disk, identity):
        _check_alone(target, disk)
        calls = source_of(target, disk).calls
        dismantle(target, name, keep)
        clusters = {params["name"] for method, params in calls if method == _CLUSTER}
        for cluster in clusters.difference(keep):
            # Its key would stay in the saved state of a host that has no more need of it.
            if all(params.get("cluster_name") != cluster for _, params in _saved(target)):
                target.call("bdev_rbd_unregister_cluster", name=cluster)


def await_release(target: Target, name: str) -> Disk | None:
    """The target sees a guest's end a moment after libvirt does."""
    deadline = time.monotonic() + _RELEASE_S
    while (disk := _named(target, name)) and disk.connected and time.monotonic() < deadline:
        time.sleep(0.05)
    return disk


def _named(target: Target, name: str) -> Disk | None:
    return next((each for each in disks.list_disks(target) if each.name == name), None)


def _is_on(target: Target, disk: Disk, identity: str) -> bool:
    try:
        return source_of(target, disk).identity == identity
    except PenstockError:
        return False


def _is_copying(target: Target, disk: Disk) -> bool:
    return any(call["method"] == _COPYING for call in volumes.controller_calls(target, disk))


def _inode(source: Source) -> int | None:
    with suppress(OSError):  # Only the target need be able to reach it.
        if source.kind == "file" and (path := Path(source.calls[0][1]["filename"])).is_file():
            return path.stat().st_ino
    return None


def _check_alone(target: Target, disk: Disk) -> None:
    if disk.controller != disk.name or disks.riders(target, disk):
        raise PenstockError(
            f"disk {disk.name} shares a scsi controller with another; detach them, and attach "
            "each while the domain is off"
        )


def _make(target: Target, plan: Blueprint, undo: ExitStack) -> Disk:
    source, saved = plan.source, _saved(target)
    # Another namespace of the same subsystem may have brought its controller here.
    is_open = source.bdev in target.bdevs() and any(
        method == _ATTACH
        and (params["name"], params.get("subnqn")) == (source.owner, source.subsystem)
        for method, params in saved
    )
    taken = source.bdev in target.bdevs() or any(
        method == _ATTACH and params["name"] == source.owner for method, params in saved
    )
    if taken and not is_open:
        raise PenstockError(f"{source.owner} is something else here; delete that first")
    opened = False
    for method, params in [] if is_open else source.calls:
        if method != _CLUSTER:
            target.call_unexamined(method, **params)
            if not opened:
                undo.callback(_close, target, source)
            opened = True
        elif same_name := [
            old for m, old in saved if m == method and old["name"] == params["name"]
        ]:
            if same_name != [params]:
                raise PenstockError(
                    f"the Ceph cluster {params['name']} has other settings here; make the disk "
                    "here yourself"
                )
        else:
            target.request(method, params)
            undo.callback(target.call, "bdev_rbd_unregister_cluster", name=params["name"])
    disk = disks.export(
        target,
        plan.name,
        source.bdev,
        bus=plan.bus,
        serial=plan.serial,
        readonly=plan.readonly,
        packed=plan.packed,
    )
    undo.callback(_unserve, target, plan.name)
    _check_alike(disk, plan)
    return disk


def _check_alike(disk: Disk, plan: Blueprint) -> None:
    for key in ("bus", "serial", "readonly", "packed", "size_bytes", "block_size"):
        if (here := getattr(disk, key)) != (there := getattr(plan, key)):
            raise PenstockError(
                f"disk {plan.name} has the {key} {here} here and {there} at its source; "
                "delete it here, or make the two alike"
            )


def _unserve(target: Target, name: str) -> None:
    await_release(target, name)
    target.call("vhost_delete_controller", ctrlr=name)


def _close(target: Target, source: Source) -> None:
    if source.kind != "nvmf":
        kind = "rbd" if source.kind == "rbd" else "aio"
        target.call(f"bdev_{kind}_delete", name=source.bdev)
        return
    served = {disk.bdev for disk in disks.list_disks(target)}
    if not any(
        re.fullmatch(rf"{re.escape(source.owner)}n[0-9]+", name)
        and (name in served or bdev.get("claimed"))
        for name, bdev in target.bdevs().items()
    ):
        target.call("bdev_nvme_detach_controller", name=source.owner)


def _for_any_host(params: dict[str, Any]) -> dict[str, Any]:
    return {
        key: list(map(_for_any_host, value)) if key == "penstock_other_paths" else value
        for key, value in params.items()
        if key not in _OF_THE_HOST
    }


def _saved(target: Target) -> list[tuple[str, dict[str, Any]]]:
    calls = target.call("framework_get_config", name="bdev")
    return [(call["method"], call.get("params", {})) for call in calls]
