"""Brings an NVMe drive to the state in which benchmarks measure it, with fio.

It overwrites every namespace, through the kernel's driver. A drive in use is always refused, and
one with a known signature unless forced.
"""

import json
import secrets
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from penstock.errors import PenstockError
from penstock.host import nvme
from penstock.storage import files
from penstock.util import processes
from penstock.util.progress import Meter, Progress, silent

_FILLS = 2
_FILL = ["--rw=write", "--bs=128k"]
_RANDOM = ["--rw=randwrite", "--bs=4k", "--norandommap", "--random_generator=tausworthe64"]
# Steady is when each second's IOPS stay within a tenth of their mean for five minutes.
STEADY_TOLERANCE = "10%"
STEADY_WINDOW_S = 300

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
        _fio([disk], [*_FILL, f"--size={size_bytes - tail_bytes}"], show)
    if tail_bytes:
        tail = [f"--offset={size_bytes - tail_bytes}", f"--size={tail_bytes}"]
        _fio([disk], ["--rw=write", f"--bs={tail_bytes}", *tail], lambda _job: None)
    meter.show(1)


def _settle(disks: list[Path], limit_s: int, progress: Progress) -> bool:
    meter = Meter(progress, f"Random writes until steady, for up to {limit_s} s")
    start = time.monotonic()
    steady = [f"--steadystate=iops:{STEADY_TOLERANCE}", f"--steadystate_duration={STEADY_WINDOW_S}"]
    job = _fio(
        disks,
        [*_RANDOM, "--time_based", f"--runtime={limit_s}", *steady],
        lambda _job: meter.show(min(1, (time.monotonic() - start) / limit_s)),
    )
    return bool(job["steadystate"]["attained"])


def _fio(disks: list[Path], flags: list[str], show: Callable[[Job], None]) -> Job:
    """Run one job, showing its status each second. Returns the last."""
    command: list[str | Path] = [processes.require_program("fio"), "--output-format=json"]
    command += ["--status-interval=1", "--name=precondition", "--thread", "--allow_file_create=0"]
    command += ["--ioengine=libaio", "--direct=1", "--iodepth=32"]
    # Fresh data for every write, or a drive that compresses or deduplicates would stay empty.
    command += ["--refill_buffers", f"--randseed={secrets.randbits(31)}"]
    command += [f"--filename={':'.join(disk.name for disk in disks)}", *flags]
    job: Job = {}
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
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
