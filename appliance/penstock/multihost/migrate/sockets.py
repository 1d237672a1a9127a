"""The Unix sockets that carry a migrating guest's memory and root disk, in a private folder.

QEMU does not authenticate its peer, so it never gets a TCP port. It listens in the folder on the
destination. On the source it connects to the same paths, from which a tunnel leads there.
"""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, Field

from penstock.errors import PenstockError
from penstock.host import workspace
from penstock.ssh import tunnels
from penstock.ssh.connection import Host
from penstock.util import processes

MEMORY, DISK = "memory", "disk"

# libvirt gives both QEMUs the same path, so it cannot be in a state folder. /dev/shm is on every
# host, is never on a network file system, and is visible in QEMU's mount namespace.
_PARENT = Path("/dev/shm")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Listener(BaseModel):
    """How the source reaches the destination's sockets."""

    folder: Path
    folder_id: str
    address: tuple[str, int] | Path
    key: str = Field(repr=False)


def new_folder_path() -> Path:
    """A path that no other user can predict."""
    return _PARENT / f"penstock-migration-{secrets.token_hex(12)}"


def remove(folder: Path | None) -> None:
    """Delete the folder if it exists, as it does after a command was killed."""
    if folder:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def receiving(folder: Path, address: str | None, uid: int, gid: int | None) -> Iterator[Listener]:
    """On the destination: listen on a free port of `address`, or else on a socket for SSH.

    QEMU runs as `uid`. If `gid` is given, the folder is opened to that group and not to the user.
    """
    key = tunnels.new_key()
    with (
        workspace.opened() as space,
        _private_folder(folder),
        tunnels.far_end(
            (address, 0) if address else space.folder / "tunnel", key, _channels(folder), uid
        ) as bound,
    ):
        _grant_access(folder, uid, gid)
        yield Listener(folder=folder, folder_id=_id_of(folder), address=bound, key=key)


@contextmanager
def sending(host: Host, listener: Listener, uid: int, gid: int | None) -> Iterator[None]:
    """On the source: make the folder's sockets lead to those on `host`."""
    folder, far = listener.folder, listener.address
    if folder.exists() and _id_of(folder) == listener.folder_id:
        yield  # Both libvirts are on this machine, so the two QEMUs share the folder.
        return
    if isinstance(far, Path):
        [far] = host.reach([far])
    with _private_folder(folder), tunnels.near_end(far, listener.key, _channels(folder)):
        _grant_access(folder, uid, gid)
        yield


@contextmanager
def _private_folder(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(mode=0o700)
    except OSError as error:
        raise PenstockError(f"cannot make {folder}: {error.strerror}") from error
    try:
        yield
    finally:
        remove(folder)


def _grant_access(folder: Path, uid: int, gid: int | None) -> None:
    us = os.geteuid()
    if uid == us:
        return
    if us != 0:
        # The default entry lets us connect to the sockets that QEMU makes.
        processes.add_acl(folder, f"user:{uid}:rwx", f"default:user:{us}:rw")
    elif gid is None:
        os.chown(folder, uid, -1)
    else:
        os.chown(folder, -1, gid)
        folder.chmod(0o770)


def _channels(folder: Path) -> dict[str, Path]:
    return {name: folder / name for name in (MEMORY, DISK)}


def _id_of(folder: Path) -> str:
    status = folder.lstat()
    return f"{_BOOT_ID.read_text().strip()} {status.st_dev} {status.st_ino}"
