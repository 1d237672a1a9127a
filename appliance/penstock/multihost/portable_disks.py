"""Describes a disk so that another host's target can serve it, with the same data and limits.

The disk must be on storage that two targets may open at once: an NVMe-oF namespace, an RBD image,
or a file marked as shared. A description can hold a Ceph key, so it is never printed.
"""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from penstock.errors import PenstockError
from penstock.host import shared_paths
from penstock.specs import Bus
from penstock.storage import disk_settings, disks, qos, subsystems
from penstock.storage.disk_settings import Pinning, Settings
from penstock.storage.disks import Disk, Domain
from penstock.target import Target, find_rpc_socket
from penstock.vm import disk_owners, fleet_state

_ATTACH = "bdev_nvme_attach_controller"
_CLUSTER = "bdev_rbd_register_cluster"
# These describe the host that connects, not the storage.
_HOST_PARAMETERS = ("hostnqn", "hostaddr", "hostsvcid")
# A guest sees these, so they must be equal on both hosts.
_PROPERTIES = ("bus", "serial", "readonly", "packed", "size_bytes", "block_size")


class Backing(BaseModel):
    """The storage behind a disk."""

    kind: Literal["nvmf", "rbd", "file"]
    identity: str
    """A name for the storage that is the same on every host with the same data."""
    fingerprint: str | None
    """An id that tells it from other storage of that name, such as an image in another cluster."""
    bdev: str
    calls: list[tuple[str, dict[str, Any]]] = Field(repr=False)
    """The RPC calls that open the storage as `bdev`."""

    @property
    def subsystem(self) -> str | None:
        return self.calls[0][1]["subnqn"] if self.kind == "nvmf" else None


class PortableDisk(BaseModel):
    """Everything that a target needs to create its own copy of a disk."""

    name: str
    bus: Bus
    serial: str
    readonly: bool
    packed: bool
    size_bytes: int
    block_size: int
    backing: Backing
    limits: dict[str, int | str | None]
    """The disk's own limits and its group. A pool's limits are not copied."""
    group: dict[str, int | None] | None
    """The limits of the disk's group."""
    pinning: Pinning
    scsi_state: dict[str, Any]
    """SCSI reservations and mode pages. They are copied only when a guest migrates."""
    fleet: str | None
    """The fleet that owns the disk. The other host's fleet of that name will own the copy."""


def fleet_of(target: Target) -> str | None:
    """The name of the fleet that started this target, if one did."""
    return next((it.name for it in fleet_state.on_target(target.rpc_socket) if it.penstockd), None)


def local_target(fleet: str | None) -> Target:
    """This host's target for that fleet, or with None the one that `penstock disk` would use."""
    if fleet:
        return Target(fleet_state.load(fleet).rpc_socket)
    return Target(Path(os.environ.get("PENSTOCK_RPC_SOCKET") or find_rpc_socket()))


def backing_of(target: Target, disk: Disk) -> Backing:
    """The storage behind a disk. A disk that only one target can serve is refused."""
    config = target.call("framework_get_config", name="bdev")
    saved = [(call["method"], call.get("params", {})) for call in config]
    for method, params in saved:
        if method == _ATTACH and (found := _namespace(disk, _without_host_parameters(params))):
            return found
        if params.get("name") != disk.bdev:
            continue
        if method == "bdev_rbd_create":
            name = params.get("cluster_name")
            cluster = [call for call in saved if call[0] == _CLUSTER and call[1]["name"] == name]
            return Backing(
                kind="rbd",
                identity=f"the RBD image {params['pool_name']}/{params['rbd_name']}",
                fingerprint=f"image {params.get('penstock_image_id')} of cluster "
                f"{params.get('penstock_fsid')}",
                bdev=disk.bdev,
                calls=[*cluster, (method, params)],
            )
        if method == "bdev_aio_create" and params.get("shared"):
            return Backing(
                kind="file",
                identity=f"the shared file {params['filename']}",
                fingerprint=shared_paths.fingerprint(Path(params["filename"])),
                bdev=disk.bdev,
                calls=[(method, params)],
            )
    raise PenstockError(
        f"only this host can reach the data of disk {disk.name}; run `penstock disk share "
        f"{disk.name}` while no guest uses it, or keep it on RBD"
    )


def describe(target: Target, disk: Disk, fleet: str | None) -> PortableDisk:
    """Describe a disk that is up and has its own controller. `fleet` is `fleet_of(target)`."""
    check_up(disk)
    _check_own_controller(target, disk)
    limits = disk_settings.limits_of(target, disk)
    [group] = qos.of_groups(target, [limits["group"]]) if limits["group"] else [{}]
    if not group:
        limits |= {"min_iops": None, "weight": None}
    return PortableDisk(
        name=disk.name,
        **{key: getattr(disk, key) for key in _PROPERTIES},
        backing=backing_of(target, disk),
        limits=limits,
        group={key: group[key] for key in qos.GROUP_KEYS} if group else None,
        pinning=disk_settings.pinning_of(target, disk),
        scsi_state=disk_settings.scsi_state_of(target, disk),
        fleet=fleet if fleet and disk.owner == fleet_state.load(fleet).tag else None,
    )


def check_up(disk: Disk) -> None:
    if disk.state != "up":
        raise PenstockError(
            f"disk {disk.name} is {disk.state}: {disk.reason}; try again once "
            "`penstock disk list` shows it up"
        )


def check_no_domain(disk: Disk, uri: str | None) -> None:
    """Refuse a disk that a domain has, running or not. This changes nothing."""
    disks.check_unused(disk)
    for owner in disk_owners.anywhere(disk, uri):
        raise PenstockError(
            f"disk {disk.name} is attached to {owner.name}; run `penstock disk detach "
            f"{disk.name} {owner.name}` there first"
        )


def check(target: Target, wanted: PortableDisk) -> Disk | None:
    """Return this target's copy of the disk, if any. A different disk of that name is refused."""
    if (found := disks.find_or_none(target, wanted.name)) is None:
        if wanted.backing.kind == "file":
            # The same path may be a different file on this host, so the user must confirm it.
            raise PenstockError(
                f"there is no disk named {wanted.name}; if this host has {wanted.backing.identity} "
                f"too, make it with `penstock disk create {wanted.name} --path PATH --shared`"
            )
        return None
    check_up(found)
    if not is_on(target, found, wanted.backing.identity):
        raise PenstockError(
            f"its disk {wanted.name} is not {wanted.backing.identity}; delete that disk, or use "
            "another name"
        )
    _check_same_data(backing_of(target, found), wanted)
    disks.check_unused(found)
    _check_own_controller(target, found)
    _check_same_properties(found, wanted)
    return found


def build(
    target: Target, wanted: PortableDisk, undo: ExitStack, domain: Domain | None = None
) -> Disk:
    """Create or update this target's copy of a disk, and register the reverse in `undo`.

    `undo` also revokes any access to the socket that the caller grants afterwards.
    """
    disk = check(target, wanted)
    group = wanted.limits["group"]
    known = {each["group"] for each in qos.of_groups(target)}
    if wanted.group is not None and isinstance(group, str) and group not in known:
        qos.set_group(target, group, wanted.group)
        undo.callback(delete_group_if_empty, target, group)
    uuid = domain.uuid if domain else None
    if disk:
        undo.callback(restore, target, wanted.name, disk_settings.read(target, disk), uuid)
    else:
        # The calls hold the storage's ids, so the target refuses other storage of the same name.
        disk = disks.create_on_bdev(
            target,
            wanted.name,
            wanted.backing.bdev,
            **wanted.model_dump(include={"bus", "serial", "readonly", "packed"}),
            owner=fleet_state.load(wanted.fleet).tag if wanted.fleet else None,
            calls=[{"method": method, "params": params} for method, params in wanted.backing.calls],
        )
        undo.callback(delete_copy, target, wanted.name, wanted.backing.identity, uuid)
        _check_same_properties(disk, wanted)
    if domain:
        disks.set_domain(target, disk.name, domain, replace=True)
    if disk_settings.limits_of(target, disk) != wanted.limits:
        qos.set_disk(target, disk, wanted.limits)
    if domain and disk_settings.scsi_state_of(target, disk) != wanted.scsi_state:
        disk_settings.set_scsi_state(target, disk, wanted.scsi_state)
    # A laxer pinning mode was chosen for one guest, so it is copied only with that guest.
    here, there = disk_settings.pinning_of(target, disk), wanted.pinning
    if disk_settings.is_safer(there, here) or (domain and here == "auto" != there):
        disk_settings.set_pinning(target, disk, there)
    return disk


def restore(target: Target, name: str, before: Settings, domain_uuid: str | None) -> None:
    """Undo `build` on a disk that existed before, unless another guest has it by now."""
    disk = disks.await_release(target, name)
    if not disk or disk.id != before.disk_id or disk.connected:
        return
    if domain_uuid is None or (disk.domain and disk.domain.uuid == domain_uuid):
        disk_settings.restore(target, disk, before)


def delete_copy(target: Target, name: str, identity: str, domain_uuid: str | None) -> None:
    """Delete this target's copy of a disk, unless it was replaced or another guest has it.

    The target closes the storage that it opened for the disk. The data is not touched.
    """
    disk = disks.await_release(target, name)
    if not disk or disk.connected or not is_on(target, disk, identity):
        return
    if disk.domain is None or disk.domain.uuid == domain_uuid:
        disks.delete(target, name, force=True)


def forget_domain(target: Target, name: str, domain_uuid: str) -> None:
    """Clear a disk's record of a domain that has left, unless it now names another domain."""
    disk = disks.await_release(target, name)
    if disk and disk.domain and disk.domain.uuid == domain_uuid:
        disks.set_domain(target, name, None)


def delete_group_if_empty(target: Target, name: str) -> None:
    if any(each["group"] == name and not each["disks"] for each in qos.of_groups(target)):
        qos.delete_group(target, name)


def is_exported_by(target: Target, backing: Backing) -> bool:
    """Whether the storage is an NVMe-oF subsystem of this target itself."""
    return bool(backing.subsystem and subsystems.find(target, backing.subsystem))


def find_backing(target: Target, disk: Disk) -> Backing | None:
    try:
        return backing_of(target, disk)
    except PenstockError:
        return None


def is_on(target: Target, disk: Disk, identity: str) -> bool:
    return (backing := find_backing(target, disk)) is not None and backing.identity == identity


def _namespace(disk: Disk, attach: dict[str, Any]) -> Backing | None:
    """The disk's storage, if it is a namespace of the controller that these parameters attach."""
    for nsid, uuid in attach.get("penstock_namespaces", {}).items():
        if disk.bdev != f"{attach['name']}n{nsid}":
            continue
        if not attach.get("shared"):
            raise PenstockError(
                f"disk {disk.name} is on {attach['name']}, which only one target may use; attach "
                "it with shared=true"
            )
        return Backing(
            kind="nvmf",
            identity=f"namespace {nsid} of {attach['subnqn']}",
            fingerprint=f"UUID {uuid}",
            bdev=disk.bdev,
            calls=[(_ATTACH, attach)],
        )
    return None


def _check_same_data(here: Backing, wanted: PortableDisk) -> None:
    there = wanted.backing
    if not (here.fingerprint and there.fingerprint):
        raise PenstockError(
            f"nothing shows that {there.identity} is the same on both hosts; you must be able to "
            "see it on each, and a block device needs a WWID, or an LVM volume on top of it"
        )
    if here.fingerprint != there.fingerprint:
        thing = {"file": "file", "rbd": "image", "nvmf": "namespace"}[there.kind]
        raise PenstockError(
            f"{there.identity} is another {thing} here than at its source ({here.fingerprint}, "
            f"not {there.fingerprint}); give both hosts the same storage, and make disk "
            f"{wanted.name} here anew"
        )


def _check_own_controller(target: Target, disk: Disk) -> None:
    if disk.controller != disk.name or disks.others_on_controller(target, disk):
        raise PenstockError(
            f"disk {disk.name} shares a scsi controller with another; detach them, and attach "
            "each while the domain is off"
        )


def _check_same_properties(disk: Disk, wanted: PortableDisk) -> None:
    for key in _PROPERTIES:
        if (here := getattr(disk, key)) != (there := getattr(wanted, key)):
            raise PenstockError(
                f"disk {wanted.name} has the {key} {here} here and {there} at its source; "
                "delete it here, or make the two alike"
            )


def _without_host_parameters(params: dict[str, Any]) -> dict[str, Any]:
    return {
        key: list(map(_without_host_parameters, value)) if key == "penstock_other_paths" else value
        for key, value in params.items()
        if key not in _HOST_PARAMETERS
    }
