"""Imports image files as disks of a pool, and exports disks as image files. Both keep holes.

A job of the target copies the raw bytes. Only the conversion to and from qcow2 is done here.
A disk or a file gets its name only once it is complete.
"""

import errno
import hashlib
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Unpack

from penstock.errors import AlreadyExists, PenstockError
from penstock.host import device_users
from penstock.storage import disks, files, image_files, jobs, pools, scratch
from penstock.storage.disks import DiskOptions
from penstock.storage.image_files import Format
from penstock.storage.jobs import Job
from penstock.storage.snapshots import NO_QUIESCE, Quiesce
from penstock.target import RpcError, Target
from penstock.util import atomic, paths
from penstock.util.progress import Meter, Progress, silent


def import_image(
    target: Target,
    name: str,
    source: Path,
    pool: str,
    *,
    image_format: Format | None = None,
    thin: bool = True,
    scratch_dir: Path | None = None,
    progress: Progress = silent,
    **options: Unpack[DiskOptions],
) -> None:
    """Create a disk that holds a copy of an image. A qcow2 image is unpacked in `scratch_dir`.

    If the target is importing this file under this name already, that job is followed instead.
    """
    raw = source.absolute()
    if not files.size_of(source):
        raise PenstockError(f"{source} is empty; give an image of a disk")
    is_qcow2 = image_files.format_to_read(source, image_format) == "qcow2"
    unpacked_name = _unpacked_name(raw)
    settings = {"pool": pool, "thin": thin, "bus": "blk", "readonly": False, **options}

    def followed_earlier_import() -> bool:
        def is_same_file(path: Path) -> bool:
            return path.name == unpacked_name if is_qcow2 else path == source.absolute()

        if has_followed := _follow_earlier(target, "import", name, is_same_file, progress):
            _check_settings(target, name, settings)
        return has_followed

    if followed_earlier_import():
        return
    with ExitStack() as held:
        if is_qcow2:
            # Unpacking takes long, so what the target would refuse afterwards is refused now.
            disks.check_new_name(target, name)
            pools.find(target, pool)
            _check_qcow2_source(source)
            folder = scratch.folder_in(scratch_dir or paths.state_dir(), target)
            raw = held.enter_context(folder) / unpacked_name
            image_files.convert(source, "qcow2", raw, "raw", Meter(progress, "Unpacking"))
            held.enter_context(scratch.opened_to(target, raw.parent, writable=False))

        start = partial(jobs.start, target, "penstock_disk_import", name=name, path=raw, **settings)
        try:
            jobs.run(target, start, progress)
        except RpcError as error:
            # The earlier command's job may have begun since we looked.
            if error.code != -errno.EBUSY or not followed_earlier_import():
                raise


def _check_settings(target: Target, name: str, wanted: dict[str, object]) -> None:
    disk = disks.find_or_none(target, name)
    if disk and any(value not in (None, getattr(disk, key)) for key, value in wanted.items()):
        raise AlreadyExists(
            f"an earlier command has imported that file as disk {name}, with other flags; "
            "delete that disk, or choose another name"
        )


def _unpacked_name(source: Path) -> str:
    """A file name by which a later command recognises the job that imports this qcow2 file."""
    status = source.stat()
    identity = f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns}"
    return f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.raw"


def _check_qcow2_source(source: Path) -> None:
    files.check_not_in_use(source)
    if device_users.is_locked(source, by_writer=True):
        raise PenstockError(
            f"QEMU or a target has {source} open for writing; stop its guest, or delete its disk"
        )
    if not image_files.check_qcow2(source):
        raise PenstockError(f"{source} is empty; give an image of a disk")


def export_image(
    target: Target,
    name: str,
    to: Path,
    *,
    image_format: Format | None = None,
    overwrite: bool = False,
    quiesce: Quiesce = NO_QUIESCE,
    progress: Progress = silent,
) -> None:
    """Write a snapshot (`DISK@LABEL`), or a disk as it is at this moment, to a new file.

    If the target is exporting the same to this file already, that job is followed instead.
    """

    def export_raw(path: Path) -> None:
        with ExitStack() as held:
            held.enter_context(quiesce)

            def thaw(job: Job) -> None:
                try:
                    held.close()
                except PenstockError:
                    # The guest may have thawed too early, and then the copy cannot be trusted.
                    if jobs.cancel(target, job.id).state == "done":
                        path.unlink()
                    raise

            # The target has taken its snapshot by the time that the job has started.
            start = partial(jobs.start, target, "penstock_disk_export", name=name, path=path)
            jobs.run(target, start, progress, once_started=thaw)

    is_qcow2 = (image_format or image_files.format_by_name(to)) == "qcow2"
    if not is_qcow2 and _follow_earlier(target, "export", name, to.absolute().__eq__, progress):
        return
    _check_destination(to, overwrite=overwrite)
    if not is_qcow2 and not to.exists():
        export_raw(to.absolute())
        return
    with scratch.folder_in(to.parent, target) as folder:
        with scratch.opened_to(target, folder, writable=True):
            export_raw(draft := folder / "raw")
        if is_qcow2:
            raw, draft = draft, folder / "qcow2"
            image_files.convert(raw, "raw", draft, "qcow2", Meter(progress, "Packing"))
            draft.chmod(0o600)
            atomic.sync(draft)
        _check_destination(to, overwrite=overwrite)
        _put_in_place(draft, to, overwrite=overwrite)


def _check_destination(to: Path, *, overwrite: bool) -> None:
    if not to.parent.is_dir():
        raise PenstockError(f"there is no folder {to.parent}; make it, or choose another path")
    if not os.path.lexists(to):
        return
    if to.is_symlink() or not to.is_file():
        raise PenstockError(f"{to} exists and is not a plain file; name a new file")
    with device_users.exclusive(to):
        if not overwrite:
            raise PenstockError(f"{to} exists; choose another path, or pass --force to replace it")


def _put_in_place(draft: Path, to: Path, *, overwrite: bool) -> None:
    if overwrite and to.exists():
        with device_users.exclusive(to):
            draft.replace(to)
    else:
        try:
            os.link(draft, to)  # Unlike a rename, this never replaces a file.
        except PermissionError:  # The file system has no hard links.
            to.touch(exist_ok=False)
            draft.replace(to)
    atomic.sync(to.parent)


def _follow_earlier(
    target: Target, kind: str, disk: str, is_same_file: Callable[[Path], bool], progress: Progress
) -> bool:
    """Wait for an earlier command's job that does the same. Returns whether one has succeeded."""
    for job in jobs.list_jobs(target):
        is_alike = (job.kind, job.disk, job.state) == (kind, disk, "running")
        if is_alike and job.path and is_same_file(job.path):
            progress(f"Following the {kind} that is under way, job {job.id}")
            with suppress(jobs.JobFailed):
                jobs.run(target, partial(jobs.find, target, job.id), progress)
                return True
            progress(f"Job {job.id} has failed and is undone; starting again")
    return False
