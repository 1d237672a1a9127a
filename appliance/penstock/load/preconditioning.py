"""Preconditions an NVMe drive with fio, so that benchmarks measure its steady state.

It overwrites every namespace, through the kernel's driver. A drive in use is always refused, and
so is one with a known signature, unless forced.
"""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from penstock.errors import PenstockError
from penstock.host import nvme
from penstock.load import fio_jobs
from penstock.load.fio_jobs import STEADY_TOLERANCE, STEADY_WINDOW_S, Options
from penstock.storage import files
from penstock.util import processes
from penstock.util.progress import Meter, Progress, silent

_FILLS = 2

Job = dict[str, Any]


def run(
    address: str,
    *,
    random_s: int = 0,
    force: bool = False,
    progress: Progress = silent,
    root: Path = nvme.ROOT,
) -> bool:
    """Fill a drive twice, then write at random for up to `random_s`. Returns whether it settled."""
    if 0 < random_s <= STEADY_WINDOW_S:
        raise PenstockError(
            f"IOPS must hold for {STEADY_WINDOW_S} s to count as steady; give --random longer"
        )
    drive = nvme.find(address, root=root)
    nvme.check_unused(drive)
    if drive.driver != nvme.KERNEL_DRIVER:
        raise PenstockError(
            f"the kernel's driver does not have {drive.address}; "
            f"run `penstock nvme release {drive.address}` first"
        )
    if not drive.namespaces:
        raise PenstockError(f"{drive.address} has no namespace; make one with `nvme create-ns`")
    if not force:
        nvme.check_holds_no_data(drive, "preconditioning would destroy", root=root)
    disks = [root / "dev" / name for name in drive.namespaces]
    with nvme.claim(drive, root=root):
        for number in range(1, _FILLS + 1):
            for disk in disks:
                _fill(disk, Meter(progress, f"Fill {number} of {_FILLS} on {disk.name}"))
        return bool(random_s) and _settle(disks, random_s, progress)


def _fill(disk: Path, meter: Meter) -> None:
    size_bytes = files.size_of(disk)

    def show(job: Job) -> None:
        meter.show(job["write"]["io_bytes"] / size_bytes)

    # fio stops at the last whole block, and a drive's size is rarely a multiple of 128 KiB.
    tail_bytes = size_bytes % (128 << 10)
    if size_bytes > tail_bytes:
        _fio([disk], {**fio_jobs.FILL, "size": size_bytes - tail_bytes}, show)
    if tail_bytes:
        tail = {"bs": tail_bytes, "offset": size_bytes - tail_bytes, "size": tail_bytes}
        _fio([disk], {**fio_jobs.FILL, **tail}, lambda _job: None)
    meter.show(1)


def _settle(disks: list[Path], limit_s: int, progress: Progress) -> bool:
    meter = Meter(progress, f"Random writes until steady, for up to {limit_s} s")
    start = time.monotonic()
    job = _fio(
        disks,
        fio_jobs.until_steady(limit_s, STEADY_WINDOW_S, STEADY_TOLERANCE),
        lambda _job: meter.show(min(1, (time.monotonic() - start) / limit_s)),
    )
    return fio_jobs.became_steady(job)


def _fio(disks: list[Path], options: Options, show: Callable[[Job], None]) -> Job:
    """Run one job, and show its status each second. Returns the last status."""
    where = {"allow_file_create": "0", "filename": ":".join(disk.name for disk in disks)}
    shared = {**fio_jobs.LIBAIO, **fio_jobs.FRESH_DATA, **where, "iodepth": 32}
    command = fio_jobs.command(
        "--status-interval=1", "--name=precondition", job=shared | {**options}
    )
    job: Job = {}
    with (
        tempfile.TemporaryFile("w+") as errors,
        processes.start(
            command, cwd=disks[0].parent, stdout=subprocess.PIPE, stderr=errors, process_group=0
        ) as process,
    ):
        try:
            report = b""
            for line in process.stdout or ():
                report = line if line == b"{\n" else report + line
                if line == b"}\n":
                    with suppress(ValueError):  # A warning can land in the middle of a report.
                        job = json.loads(report)["jobs"][0]
                        show(job)
            process.wait()
        finally:
            processes.stop(process)
        if process.returncode or not job:
            errors.seek(0)
            raise PenstockError(f"fio failed on {disks[0].name}:\n{processes.tail(errors.read())}")
    return job
