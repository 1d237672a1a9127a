"""Imports image files as disks of a pool, and exports disks as image files. Both keep holes.

The target does the copying. A disk or a file gets its name only once it is complete.
"""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from penstock import image_files, paths, pools, processes, snapshots, storage, units, volumes
from penstock.disks import Disk
from penstock.errors import PenstockError
from penstock.image_files import Format
from penstock.pools import Volume
from penstock.progress import Meter, Progress, silent
from penstock.specs import Bus
from penstock.target import RpcError, Target

# Ctrl-C waits for the chunk that is under way.
_CHUNK_BYTES = 64 * units.MIB


def import_image(
    target: Target,
    name: str,
    source: Path,
    pool: str,
    *,
    image_format: Format | None = None,
    thin: bool = True,
    bus: Bus = "blk",
    serial: str | None = None,
    readonly: bool = False,
    scratch: Path | None = None,
    progress: Progress = silent,
) -> Disk:
    """Make a disk that holds a copy of an image. A qcow2 one is first unpacked in `scratch`."""
    found = volumes.check_new(target, name, pool)
    size_bytes = storage.size_of(source)
    storage.check_not_in_use(source)
    if storage.is_locked(source, by_writer=True):
        raise PenstockError(f"a target has {source} open for writing; delete its disk first")
    image_format = image_files.format_to_read(source, image_format)
    if image_format == "qcow2":
        size_bytes = image_files.vet_qcow2(source)
    if not size_bytes:
        raise PenstockError(f"{source} is empty; give an image of a disk")
    padded_bytes = size_bytes + -size_bytes % found.block_size
    with ExitStack() as undo:
        with processes.uninterrupted():
            volume = volumes.allocate(target, found, f"import-{_tag()}", padded_bytes, thin=thin)
            undo.callback(volumes.discard, target, volume)
        with ExitStack() as held:
            raw = source
            if image_format != "raw" or padded_bytes != size_bytes:
                raw = held.enter_context(_scratch_folder(scratch or paths.state_dir())) / "raw"
                image_files.convert(source, image_format, raw, "raw", Meter(progress, "Unpacking"))
                os.truncate(raw, padded_bytes)
            file = held.enter_context(_opened(target, raw, readonly=True))
            try:
                _copy(target, file, volume, padded_bytes, progress)
            except RpcError as error:
                free = units.format_size(found.free_bytes)
                raise PenstockError(
                    f"cannot import {source} into pool {pool}, which has {free} free: "
                    f"{error.message}"
                ) from error
        with processes.uninterrupted():
            target.call("bdev_lvol_rename", old_name=volume, new_name=volumes.name_for(name))
            undo.pop_all()
            return volumes.serve_new(
                target, name, volume, bus=bus, serial=serial, readonly=readonly
            )


def export_image(
    target: Target,
    name: str,
    to: Path,
    *,
    image_format: Format | None = None,
    overwrite: bool = False,
    freeze: bool = True,
    uri: str | None = None,
    progress: Progress = silent,
) -> None:
    """Write a snapshot (`DISK@LABEL`), or a disk as it is at this moment, to a new file."""
    _check_destination(to, overwrite=overwrite)
    with _scratch_folder(to.parent) as folder:
        draft = folder / "raw"
        with _still(target, name, freeze=freeze, uri=uri, progress=progress) as volume:
            storage.create_file(draft, volume.size_bytes)
            with _opened(target, draft, readonly=False) as file:
                _copy(target, volume.uuid, file, volume.size_bytes, progress)
        if (image_format or image_files.format_by_name(to)) == "qcow2":
            raw, draft = draft, folder / "qcow2"
            image_files.convert(raw, "raw", draft, "qcow2", Meter(progress, "Packing"))
            draft.chmod(0o600)
        _sync(draft)
        with processes.uninterrupted():
            _check_destination(to, overwrite=overwrite)
            if not overwrite:
                to.touch(exist_ok=False)  # Takes the name, or fails, in one step.
            draft.replace(to)
            _sync(to.parent)


def _check_destination(to: Path, *, overwrite: bool) -> None:
    if not to.parent.is_dir():
        raise PenstockError(f"there is no folder {to.parent}; make it, or choose another path")
    if not os.path.lexists(to):
        return
    if to.is_symlink() or not to.is_file():
        raise PenstockError(f"{to} exists and is not a plain file; name a new file")
    if storage.is_locked(to):
        raise PenstockError(f"{to} is open in a target; choose another path")
    if not overwrite:
        raise PenstockError(f"{to} exists; choose another path, or pass --force to replace it")


@contextmanager
def _still(
    target: Target, name: str, *, freeze: bool, uri: str | None, progress: Progress
) -> Iterator[Volume]:
    """A volume that does not change: the named snapshot, or a passing one of the named disk."""
    if "@" in name:
        yield snapshots.find(target, name)
        return
    _disk, volume = volumes.find(target, name)
    if volume.is_snapshot:
        yield volume
        return
    with ExitStack() as undo:
        with processes.uninterrupted():
            snapshot = snapshots.take(
                target, name, f"export-{_tag()}", freeze=freeze, uri=uri, progress=progress
            )
            undo.callback(_drop, target, snapshot, volume)
        yield snapshot


def _drop(target: Target, snapshot: Volume, origin: Volume) -> None:
    with processes.uninterrupted():
        volumes.discard(target, snapshot.uuid)
        if not origin.thin:  # The snapshot has ended its reservation.
            patient = replace(target, timeout_s=pools.SLOW_CALL_TIMEOUT_S)
            patient.call("bdev_lvol_inflate", name=origin.uuid)


@contextmanager
def _opened(target: Target, path: Path, *, readonly: bool) -> Iterator[str]:
    """A bdev on a raw file, for the length of the block."""
    name = f"transfer-{_tag()}"
    with ExitStack() as undo:
        with processes.uninterrupted():
            storage.open_file(target, name, path, readonly=readonly)
            undo.callback(storage.delete_bdev, target, name)
        yield name


@contextmanager
def _scratch_folder(parent: Path) -> Iterator[Path]:
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise PenstockError(f"{parent} is not a folder that you can write to; choose another")
    with tempfile.TemporaryDirectory(prefix=".penstock-", dir=parent) as folder:
        yield Path(folder)


def _copy(target: Target, source: str, to: str, size_bytes: int, progress: Progress) -> None:
    meter = Meter(progress, f"Copying {units.format_size(size_bytes)}")
    patient = replace(target, timeout_s=pools.SLOW_CALL_TIMEOUT_S)
    for offset in range(0, size_bytes, _CHUNK_BYTES):
        length = min(_CHUNK_BYTES, size_bytes - offset)
        # Neither bdev can be removed while the target still copies.
        with processes.uninterrupted():
            patient.call(
                "penstock_bdev_copy",
                src_name=source,
                dst_name=to,
                offset_bytes=offset,
                length_bytes=length,
            )
        meter.show((offset + length) / size_bytes)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _tag() -> str:
    return uuid.uuid4().hex[:8]
