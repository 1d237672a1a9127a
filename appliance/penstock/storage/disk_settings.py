"""The settings of a disk that a share or a migration may change, saved so that it can be undone."""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, cast, get_args

from pydantic import BaseModel

from penstock.storage import disks, qos
from penstock.storage.disks import Disk, Domain
from penstock.target import Target

Pinning = Literal["never", "auto", "always"]
"""When drives may use a guest's memory for DMA. The safest mode comes first."""

_ACL = "system.posix_acl_access"


class Settings(BaseModel):
    disk_id: str
    limits: dict[str, int | str | None]
    pinning: Pinning
    scsi_state: dict[str, Any]
    domain: Domain | None
    socket_uid: int
    socket_mode: int
    socket_acl: str | None
    """The extended attribute that holds the ACL, in hexadecimal."""


def read(target: Target, disk: Disk) -> Settings:
    status = disk.socket.stat()
    return Settings(
        disk_id=disk.id,
        limits=limits_of(target, disk),
        pinning=pinning_of(target, disk),
        scsi_state=scsi_state_of(target, disk),
        domain=disk.domain,
        socket_uid=status.st_uid,
        socket_mode=stat.S_IMODE(status.st_mode),
        socket_acl=_acl_of(disk.socket),
    )


def restore(target: Target, disk: Disk, before: Settings) -> None:
    """Restore the domain last, so that it marks a restore which was cut short as unfinished."""
    now = read(target, disk)
    if now.limits != before.limits:
        qos.set_disk(target, disk, before.limits)
    if now.pinning != before.pinning:
        set_pinning(target, disk, before.pinning)
    if now.scsi_state != before.scsi_state:
        set_scsi_state(target, disk, before.scsi_state)
    if now.socket_uid != before.socket_uid:
        target.call(
            "penstock_vhost_set_socket_access", ctrlr=disk.controller, uid=before.socket_uid
        )
    if now.socket_acl != before.socket_acl:
        if before.socket_acl:
            os.setxattr(disk.socket, _ACL, bytes.fromhex(before.socket_acl))
        else:
            os.removexattr(disk.socket, _ACL)
            disk.socket.chmod(before.socket_mode)
    if now.domain != before.domain:
        disks.set_domain(target, disk.name, before.domain, replace=True)


def limits_of(target: Target, disk: Disk) -> dict[str, Any]:
    """Every limit that `qos.set_disk` can set."""
    [shown] = qos.of_disks(target, [disk])
    return {key: shown[key] for key in qos.DISK_KEYS}


def pinning_of(target: Target, disk: Disk) -> Pinning:
    return cast(Pinning, target.controllers()[disk.controller]["pinning"])


def set_pinning(target: Target, disk: Disk, mode: Pinning) -> None:
    target.call("penstock_vhost_set_pinning", ctrlr=disk.controller, mode=mode)


def scsi_state_of(target: Target, disk: Disk) -> dict[str, Any]:
    """The reservations and mode pages that its guest has set."""
    if disk.bus != "scsi":
        return {}
    return dict(target.call("penstock_scsi_get_state", bdev_name=disk.bdev))


def set_scsi_state(target: Target, disk: Disk, state: dict[str, Any]) -> None:
    target.call("penstock_scsi_set_state", bdev_name=disk.bdev, state=state)


def is_safer(mode: Pinning, than: Pinning) -> bool:
    return get_args(Pinning).index(mode) < get_args(Pinning).index(than)


def _acl_of(path: Path) -> str | None:
    with suppress(OSError):  # It has none, or its file system has no ACLs.
        return os.getxattr(path, _ACL).hex()
    return None
