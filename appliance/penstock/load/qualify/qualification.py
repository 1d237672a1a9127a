"""One qualification of a drive, from its guards to its report.

A drive in use is always refused, and so is one with a known signature, unless forced. However the
run ends, the drive is left with the driver that it had.
"""

import os
import random
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from penstock.errors import PenstockError
from penstock.host import nvme, pci, workspace
from penstock.load import perf
from penstock.load.qualify import steps
from penstock.load.qualify.report import Report, Step, Writer
from penstock.specs import check_drive
from penstock.storage import drives
from penstock.target import LOG_NAME
from penstock.util import locks, units
from penstock.util.progress import Progress, silent


def run(
    address: str,
    report_file: Path,
    *,
    namespace: int | None = None,
    load_s: float = 60,
    force: bool = False,
    progress: Progress = silent,
    root: Path = nvme.ROOT,
) -> Report:
    """Take the steps up to the first that fails. A drive that is refused raises an error."""
    try:
        address = check_drive(address)
    except ValueError as error:
        raise PenstockError(f"{error}, as `penstock nvme list` does") from error
    if os.path.lexists(report_file):
        raise PenstockError(f"--report: {report_file} exists already; name a new file")
    perf.program()
    with ExitStack() as held:
        drive = None
        if drives.transport(address)[0] == "PCIe":
            refusal = f"{address} is being qualified already; wait for that to end"
            held.enter_context(locks.held(f"qualify-{address}", refusal))
            drive = _check_spare(address, namespace, force, root)
        place = held.enter_context(workspace.opened())
        trial = steps.Trial(place, address, seed := random.getrandbits(32), load_s)
        held.callback(trial.disconnect)
        names = ["attach", *trial.steps()]
        writer = Writer(report_file, seed, names, place.folder, place.folder / LOG_NAME)
        writer.report.drive["simulated"] = None if drive else address
        if drive:
            writer.describe_device(pci.Device(address, root), drive.model, drive.serial)
        writer.save()
        if drive:
            place.bind(drive, root)
        trial.start_target()
        writer.report.target_version = trial.target.version()
        first, *others = writer.report.steps
        try:
            is_attached = _take(first, partial(trial.attach, namespace), trial, writer, progress)
            if is_attached:
                _check_namespace(trial, address, force)
        except PenstockError:
            report_file.unlink(missing_ok=True)  # A refusal says nothing about the drive.
            raise
        if is_attached:
            writer.report.passed = all(
                _take(step, trial.steps()[step.name], trial, writer, progress) for step in others
            )
            writer.save()
        return writer.report


def _check_spare(address: str, namespace: int | None, force: bool, root: Path) -> nvme.Drive:
    drive = nvme.find(address, root=root)
    nvme.check_unused(drive)
    if drive.driver is None:
        raise PenstockError(f"no driver has {address}; run `penstock nvme release {address}` first")
    if len(drive.namespaces) > 1 and namespace is None:
        raise PenstockError(f"{address} has several namespaces; choose one with --namespace")
    if not force:
        nvme.check_holds_no_data(drive, "qualifying would destroy", root=root)
    return drive


def _check_namespace(trial: steps.Trial, address: str, force: bool) -> None:
    """Only the target can see what a drive holds that VFIO had already."""
    for bdev in () if force else trial.target.bdevs():
        drives.check_holds_no_data(trial.target, bdev, f"qualifying {address}")
    if steps.size_of(trial.bdev) < steps.MIN_NAMESPACE_BYTES:
        least = units.format_size(steps.MIN_NAMESPACE_BYTES)
        raise PenstockError(f"the namespace of {address} is too small; the checks need {least}")


def _take(
    step: Step, work: Callable[[], str], trial: steps.Trial, writer: Writer, progress: Progress
) -> bool:
    """Take one step and record its result. Returns whether the next can follow."""
    progress(f"Checking: {step.name}")
    step.result, start = "unfinished", time.monotonic()
    writer.save()
    try:
        step.result, detail = "passed", work()
    except steps.NotApplicable as reason:
        step.result, detail = "skipped", str(reason)
    except drives.NamespaceNotChosen:
        raise
    except (PenstockError, OSError) as error:
        step.result, detail = "failed", str(error)
    step.seconds = round(time.monotonic() - start, 1)
    if trial.controller:
        writer.describe_controller(trial.target, trial.controller, trial.bdev)
    step.detail = writer.anonymous(detail)
    writer.save()
    return step.result != "failed"
