"""Imports image files as disks of a pool, and exports disks as image files. Both keep holes.

A job of the target copies the raw bytes. Only the packing and unpacking of qcow2 is done here.
A disk or a file gets its name only once it is complete.
"""

import errno
import hashlib
import os
from contextlib import ExitStack, suppress
from pathlib import Path

from penstock.errors import PenstockError
from penstock.host import image_locks
from penstock.specs import Bus
from penstock.storage import disks, files, image_files, jobs, pools, snapshots
from penstock.storage import scratch as scratch_folders
from penstock.storage.image_files import Format
from penstock.storage.jobs import Job
from penstock.target import RpcError, Target
from penstock.util import paths
from penstock.util.progress import Meter, Progress, silent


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
) -> None:
    """Make a disk that holds a copy of an image. A qcow2 one is first unpacked in `scratch`.

    If the target is importing this file under this name already, that job is followed instead.
    """
    raw = source.absolute()
    if not files.size_of(source):
        raise PenstockError(f"{source} is empty; give an image of a disk")
    is_packed = image_files.format_to_read(source, image_format) == "qcow2"
    unpacked_name = _unpacked_name(raw)

    def followed_earlier_import() -> bool:
        for job in _running(target, "import", name):
            if is_packed:
                is_same_file = job.path is not None and job.path.name == unpacked_name
            else:
                is_same_file = job.path == source.absolute()
            if is_same_file and _follow(target, job, progress):
                _check_made_as(
                    target, name, pool=pool, thin=thin, bus=bus, serial=serial, readonly=readonly
                )
                return True
        return False

    if followed_earlier_import():
        return
    with ExitStack() as held:
        if is_packed:
            # Unpacking takes long, so what the target would refuse afterwards is refused now.
            disks.check_new_name(target, name)
            pools.find(target, pool)
            _check_packed_source(source)
            folder = scratch_folders.folder_in(scratch or paths.state_dir(), target)
            raw = held.enter_context(folder) / unpacked_name
            image_files.convert(source, "qcow2", raw, "raw", Meter(progress, "Unpacking"))

        def start() -> Job:
            return jobs.from_reply(
                target.change(
                    "penstock_disk_import",
                    name=name,
                    pool=pool,
                    path=raw,
                    thin=thin,
                    bus=bus,
                    serial=serial,
                    readonly=readonly,
                )
            )

        try:
            jobs.run(target, start, progress)
        except RpcError as error:
            # The earlier command's job may have begun since we looked.
            if error.code != -errno.EBUSY or not followed_earlier_import():
                raise


def _check_made_as(target: Target, name: str, **wanted: object) -> None:
    for disk in disks.list_disks(target):
        differs = any(value not in (None, getattr(disk, key)) for key, value in wanted.items())
        if disk.name == name and differs:
            raise PenstockError(
                f"an earlier command has imported that file as disk {name}, with other flags; "
                "delete that disk, or choose another name"
            )


def _unpacked_name(source: Path) -> str:
    """A file name by which a later command knows the job that imports this very qcow2 file."""
    status = source.stat()
    identity = f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns}"
    return f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.raw"


def _check_packed_source(source: Path) -> None:
    files.check_not_in_use(source)
    if image_locks.is_locked(source, by_writer=True):
        raise PenstockError(
            f"QEMU or a target has {source} open for writing; stop its guest, or delete its disk"
        )
    if not image_files.vet_qcow2(source):
        raise PenstockError(f"{source} is empty; give an image of a disk")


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
    """Write a snapshot (`DISK@LABEL`), or a disk as it is at this moment, to a new file.

    If the target is exporting the same to this file already, that job is followed instead.
    """

    def export_raw(path: Path) -> None:
        with ExitStack() as held:
            if "@" not in name:
                frozen = snapshots.quiesced(target, name, freeze=freeze, uri=uri, progress=progress)
                held.enter_context(frozen)

            def start() -> Job:
                return jobs.from_reply(target.change("penstock_disk_export", name=name, path=path))

            def thaw(job: Job) -> None:
                try:
                    held.close()
                except PenstockError:
                    # The guest may have thawed too early, and then the copy cannot be trusted.
                    if jobs.cancel(target, job.id).state == "done":
                        path.unlink()
                    raise

            # The target has taken its snapshot when the call returns.
            jobs.run(target, start, progress, once_started=thaw)

    is_packed = (image_format or image_files.format_by_name(to)) == "qcow2"
    for job in [] if is_packed else _running(target, "export", name):
        if job.path == to.absolute() and _follow(target, job, progress):
            return
    _check_destination(to, overwrite=overwrite)
    if not is_packed and not to.exists():
        export_raw(to.absolute())
        return
    with scratch_folders.folder_in(to.parent, target) as folder:
        export_raw(draft := folder / "raw")
        if is_packed:
            raw, draft = draft, folder / "qcow2"
            image_files.convert(raw, "raw", draft, "qcow2", Meter(progress, "Packing"))
            draft.chmod(0o600)
            _sync(draft)
        _check_destination(to, overwrite=overwrite)
        _put_in_place(draft, to, overwrite=overwrite)


def _check_destination(to: Path, *, overwrite: bool) -> None:
    if not to.parent.is_dir():
        raise PenstockError(f"there is no folder {to.parent}; make it, or choose another path")
    if not os.path.lexists(to):
        return
    if to.is_symlink() or not to.is_file():
        raise PenstockError(f"{to} exists and is not a plain file; name a new file")
    with image_locks.exclusive(to):
        if not overwrite:
            raise PenstockError(f"{to} exists; choose another path, or pass --force to replace it")


def _put_in_place(draft: Path, to: Path, *, overwrite: bool) -> None:
    if overwrite and to.exists():
        with image_locks.exclusive(to):
            draft.replace(to)
    else:
        try:
            os.link(draft, to)  # Takes the name, or fails, in one step.
        except PermissionError:  # The file system has no hard links.
            to.touch(exist_ok=False)
            draft.replace(to)
    _sync(to.parent)


def _running(target: Target, kind: str, disk: str) -> list[Job]:
    wanted = (kind, disk, "running")
    return [job for job in jobs.list_jobs(target) if (job.kind, job.disk, job.state) == wanted]


def _follow(target: Target, job: Job, progress: Progress) -> bool:
    """Wait for an earlier command's job. If it fails it is undone, and ours can start afresh."""
    progress(f"Following the {job.kind} that is under way, job {job.id}")
    with suppress(jobs.JobFailed):
        jobs.run(target, lambda: job, progress)
        return True
    progress(f"Job {job.id} has failed; starting again")
    return False


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
