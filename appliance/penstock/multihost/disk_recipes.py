"""What it takes for another target to serve the same disk, with the same data and limits.

Only storage that two targets may have open will do: an NVMe-oF namespace, an RBD image, or a file
that is marked as shared. A blueprint can hold a Ceph key, so it is never printed.
"""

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
from penstock.target import Target
from penstock.vm import disk_owners, fleet_state

_ATTACH = "bdev_nvme_attach_controller"
_CLUSTER = "bdev_rbd_register_cluster"
# These describe the host that connects, not the storage.
_OF_THE_HOST = ("hostnqn", "hostaddr", "hostsvcid")


class Source(BaseModel):
    """The storage behind a disk."""

    kind: Literal["nvmf", "rbd", "file"]
    identity: str
    """Its name, which is the same on every host that has the same data."""
    fingerprint: str | None
    """What tells it from other storage of that name, such as an image of another cluster."""
    bdev: str
    calls: list[tuple[str, dict[str, Any]]] = Field(repr=False)

    @property
    def subsystem(self) -> str | None:
        return self.calls[0][1]["subnqn"] if self.kind == "nvmf" else None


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
    """Its own, and its place in a group. A pool's limit stays with the pool."""
    group: dict[str, int | None] | None
    """The limits of the group that it is in."""
    pinning: Pinning
    scsi_state: dict[str, Any]
    """It travels only with the disk's guest."""
    fleet: str | None
    """The fleet that owns it. The other host's fleet of that name will own the copy."""


def source_of(target: Target, disk: Disk) -> Source:
    """Refuses a disk that only one target can serve."""
    saved = _saved(target)
    for method, params in saved:
        if method == _ATTACH and (found := _namespace(disk, _for_any_host(params))):
            return found
        if params.get("name") != disk.bdev:
            continue
        if method == "bdev_rbd_create":
            name = params.get("cluster_name")
            cluster = [call for call in saved if call[0] == _CLUSTER and call[1]["name"] == name]
            return Source(
                kind="rbd",
                identity=f"the RBD image {params['pool_name']}/{params['rbd_name']}",
                fingerprint=f"image {params.get('penstock_image_id')} of cluster "
                f"{params.get('penstock_fsid')}",
                bdev=disk.bdev,
                calls=[*cluster, (method, params)],
            )
        if method == "bdev_aio_create" and params.get("shared"):
            return Source(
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


def describe(target: Target, disk: Disk, fleet: str | None) -> Blueprint:
    """Of a disk that is up, and has its controller to itself. `fleet` is the target's."""
    check_up(disk)
    _check_alone(target, disk)
    limits = disk_settings.limits_of(target, disk)
    [group] = qos.of_groups(target, [limits["group"]]) if limits["group"] else [{}]
    if not group:
        limits |= {"min_iops": None, "weight": None}
    return Blueprint(
        name=disk.name,
        bus=disk.bus,
        serial=disk.serial,
        readonly=disk.readonly,
        packed=disk.packed,
        size_bytes=disk.size_bytes,
        block_size=disk.block_size,
        source=source_of(target, disk),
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


def check(target: Target, plan: Blueprint) -> Disk | None:
    """The disk, if this target has it already. Another under its name is refused."""
    if (found := disks.find_or_none(target, plan.name)) is None:
        if plan.source.kind == "file":
            # The same path may well be another file here. Only the user knows.
            raise PenstockError(
                f"there is no disk named {plan.name}; if this host has {plan.source.identity} "
                f"too, make it with `penstock disk create {plan.name} --path PATH --shared`"
            )
        return None
    check_up(found)
    if not is_on(target, found, plan.source.identity):
        raise PenstockError(
            f"its disk {plan.name} is not {plan.source.identity}; delete that disk, or use "
            "another name"
        )
    _check_same_data(source_of(target, found), plan)
    disks.check_unused(found)
    _check_alone(target, found)
    _check_alike(found, plan)
    return found


def build(target: Target, plan: Blueprint, undo: ExitStack, domain: Domain | None = None) -> Disk:
    """Serve the disk here too, under its limits. `undo` takes back whatever this changed.

    That includes access to the socket that the caller grants afterwards.
    """
    disk = check(target, plan)
    group = plan.limits["group"]
    known = {each["group"] for each in qos.of_groups(target)}
    if plan.group is not None and isinstance(group, str) and group not in known:
        qos.set_group(target, group, plan.group)
        undo.callback(delete_group_if_empty, target, group)
    uuid = domain.uuid if domain else None
    if disk:
        undo.callback(put_back, target, plan.name, disk_settings.read(target, disk), uuid)
    else:
        disk = _make(target, plan)
        undo.callback(retire, target, plan.name, plan.source.identity, uuid)
        _check_alike(disk, plan)
    if domain:
        disks.set_domain(target, disk.name, domain, replace=True)
    if disk_settings.limits_of(target, disk) != plan.limits:
        qos.set_disk(target, disk, plan.limits)
    if domain and disk_settings.scsi_state_of(target, disk) != plan.scsi_state:
        disk_settings.set_scsi_state(target, disk, plan.scsi_state)
    # A mode that is less safe was chosen for one guest, and travels only with that guest.
    here = disk_settings.pinning_of(target, disk)
    if disk_settings.is_safer(plan.pinning, here) or (domain and here == "auto" != plan.pinning):
        disk_settings.set_pinning(target, disk, plan.pinning)
    return disk


def put_back(target: Target, name: str, before: Settings, domain_uuid: str | None) -> None:
    """Undo `build` on a disk that was there already, unless it has gone to another guest since."""
    disk = disks.await_release(target, name)
    if not disk or disk.id != before.disk_id or disk.connected:
        return
    if domain_uuid is None or (disk.domain and disk.domain.uuid == domain_uuid):
        disk_settings.restore(target, disk, before)


def retire(target: Target, name: str, identity: str, domain_uuid: str | None) -> None:
    """Delete a disk, unless it is gone, has become another, or has found a new guest.

    The target lets go of the storage that it opened for the disk. The data stays where it is.
    """
    disk = disks.await_release(target, name)
    if not disk or disk.connected or not is_on(target, disk, identity):
        return
    if disk.domain is None or disk.domain.uuid == domain_uuid:
        disks.delete(target, name, force=True)


def forget_domain(target: Target, name: str, domain_uuid: str) -> None:
    """Record that a domain has left a disk that stays, unless the disk has found another."""
    disk = disks.await_release(target, name)
    if disk and disk.domain and disk.domain.uuid == domain_uuid:
        disks.set_domain(target, name, None)


def delete_group_if_empty(target: Target, name: str) -> None:
    if any(each["group"] == name and not each["disks"] for each in qos.of_groups(target)):
        qos.delete_group(target, name)


def is_at_home(target: Target, source: Source) -> bool:
    """Whether this target is the one that exports it."""
    return bool(source.subsystem and subsystems.find(target, source.subsystem))


def is_on(target: Target, disk: Disk, identity: str) -> bool:
    try:
        return source_of(target, disk).identity == identity
    except PenstockError:
        return False


def _namespace(disk: Disk, attach: dict[str, Any]) -> Source | None:
    """The disk's storage, if it is a namespace of the controller that these parameters attach."""
    for nsid, uuid in attach.get("penstock_namespaces", {}).items():
        if disk.bdev != f"{attach['name']}n{nsid}":
            continue
        if not attach.get("shared"):
            raise PenstockError(
                f"disk {disk.name} is on {attach['name']}, which is for one target alone; attach "
                "that with shared=true"
            )
        return Source(
            kind="nvmf",
            identity=f"namespace {nsid} of {attach['subnqn']}",
            fingerprint=f"UUID {uuid}",
            bdev=disk.bdev,
            calls=[(_ATTACH, attach)],
        )
    return None


def _check_same_data(here: Source, plan: Blueprint) -> None:
    there = plan.source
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
            f"{plan.name} here anew"
        )


def _check_alone(target: Target, disk: Disk) -> None:
    if disk.controller != disk.name or disks.others_on_controller(target, disk):
        raise PenstockError(
            f"disk {disk.name} shares a scsi controller with another; detach them, and attach "
            "each while the domain is off"
        )


def _make(target: Target, plan: Blueprint) -> Disk:
    """The calls hold the storage's ids, so the target refuses other storage of the same name."""
    return disks.create_on_bdev(
        target,
        plan.name,
        plan.source.bdev,
        bus=plan.bus,
        serial=plan.serial,
        readonly=plan.readonly,
        packed=plan.packed,
        owner=fleet_state.load(plan.fleet).tag if plan.fleet else None,
        calls=[{"method": method, "params": params} for method, params in plan.source.calls],
    )


def _check_alike(disk: Disk, plan: Blueprint) -> None:
    for key in ("bus", "serial", "readonly", "packed", "size_bytes", "block_size"):
        if (here := getattr(disk, key)) != (there := getattr(plan, key)):
            raise PenstockError(
                f"disk {plan.name} has the {key} {here} here and {there} at its source; "
                "delete it here, or make the two alike"
            )


def _for_any_host(params: dict[str, Any]) -> dict[str, Any]:
    return {
        key: list(map(_for_any_host, value)) if key == "penstock_other_paths" else value
        for key, value in params.items()
        if key not in _OF_THE_HOST
    }


def _saved(target: Target) -> list[tuple[str, dict[str, Any]]]:
    calls = target.call("framework_get_config", name="bdev")
    return [(call["method"], call.get("params", {})) for call in calls]
