"""The drives of a run without guests, and their preconditioning.

A block that was never written is read without reaching the medium, so drives are filled before
they are read. But a plan that only reads never destroys data: it fills only a drive that is blank.
"""

import os

from penstock.errors import PenstockError
from penstock.host.workspace import Workspace
from penstock.load import fio_jobs
from penstock.load.fio_jobs import Options
from penstock.plans.bdev import engines
from penstock.plans.bdev.devices import Device, has_hardware, prepare
from penstock.plans.bdev.specs import BdevPlan, Engine
from penstock.specs import writes
from penstock.util.progress import Progress

_FILL: Options = {**fio_jobs.FILL, **fio_jobs.FRESH_DATA, "iodepth": 32}
_FIND_DATA: Options = {**_FILL, **fio_jobs.FIND_DATA}


class Drives:
    """A run's drives. They are filled before its first case, and settled before its first write."""

    def __init__(
        self, plan: BdevPlan, workspace: Workspace, progress: Progress, *, force: bool
    ) -> None:
        self._plan, self._workspace, self._progress = plan, workspace, progress
        self._devices = prepare(plan, workspace, force=force)
        # A simulated controller loses its data with each process.
        self._lasting = [each for each in self._devices if each.path or has_hardware([each])]
        self._settle_s = plan.settle_s
        self._done: list[str] | None = None

    def of(self, engine: Engine, count: int) -> list[Device]:
        on_nvme = self._plan.storage.uses_nvme(engine)
        return [device for device in self._devices if bool(device.nvme) == on_nvme][:count]

    def precondition(self, pattern: str) -> str:
        """Do what is still needed before a load. Returns all that was done, for the report."""
        if self._done is None:
            self._done = self._fill() if self._plan.fills else []
        if self._settle_s and writes(pattern):
            self._done.append(self._settle(self._settle_s))
            self._settle_s = 0
        return " ".join(self._done) or "None."

    def _fill(self) -> list[str]:
        plan, chosen, done = self._plan, self._lasting, []
        if plan.storage.scratch and plan.load.precondition == "auto":
            chosen = [device for device in chosen if not device.path]
            done += ["The scratch files were made of random data."] * (chosen != self._lasting)
        kept = [] if plan.writes else [device for device in chosen if not self._is_blank(device)]
        if chosen := [device for device in chosen if device not in kept]:
            once = plan.fills == 1
            self._progress("Filling the drives" if once else "Filling the drives twice")
            engines.run_on_each(chosen, {**_FILL, "loops": plan.fills}, self._workspace)
            fills = "One sequential fill" if once else "Two sequential fills"
            done.append(f"{fills} in 128 KiB writes.")
        if kept:
            names = ", ".join(str(device.path or device.nvme) for device in kept)
            done.append(
                f"NOT filled, as a plan that only reads overwrites no data: {names}. Reads of any "
                "unwritten blocks there are too fast; load.precondition = true fills them."
            )
            self._progress(done[-1])
        return done

    def _is_blank(self, device: Device) -> bool:
        """Whether it can be written, and holds only zeros. Reading stops at the first data."""
        if device.path and not os.access(device.path, os.W_OK):
            return False
        self._progress(f"Checking whether {device.path or device.nvme} is blank")
        try:
            engines.run_on_each([device], _FIND_DATA, self._workspace)
        except PenstockError:
            return False
        return True

    def _settle(self, limit_s: int) -> str:
        self._progress(f"Writing at random until steady, for up to {limit_s} s")
        job = fio_jobs.until_steady(limit_s)
        if all(
            map(fio_jobs.became_steady, engines.run_on_each(self._lasting, job, self._workspace))
        ):
            return "Before the first write test, random writes until IOPS were steady."
        return f"IOPS were NOT steady after {limit_s} s of random writes."
