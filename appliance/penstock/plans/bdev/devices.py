"""The drives of a run: the checks before it may touch them, scratch files, and kernel tuning.

A drive in use is always refused. One with a known signature is refused, unless forced, by any
plan that writes. No drive ever changes its driver.
"""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from penstock.errors import PenstockError
from penstock.host import device_users, image_locks, nvme
from penstock.host.pci import read_attribute
from penstock.host.workspace import Workspace
from penstock.plans.bdev.specs import BdevPlan, Engine, is_in_memory
from penstock.storage import drives
from penstock.storage import files as storage
from penstock.target import running_target
from penstock.util import paths, units

# As SPDK's reports set their kernel baselines.
TUNING = {"iostats": "0", "rq_affinity": "0", "nomerges": "2"}


@dataclass(frozen=True)
class Device:
    """One drive, as our engines and the kernel's reach it."""

    bdev: str
    """For a file or block device, also the name of a link to it in the workspace."""
    path: Path | None = None
    nvme: str | None = None

    @property
    def transport(self) -> tuple[str, str]:
        return drives.transport(self.nvme or "")


@dataclass(frozen=True)
class Devices:
    """All that a run uses."""

    plan: BdevPlan
    on_nvme: list[Device]
    on_paths: list[Device]

    def of(self, engine: Engine, count: int) -> list[Device]:
        return (self.on_nvme if self.plan.storage.uses_nvme(engine) else self.on_paths)[:count]


def wanted(plan: BdevPlan) -> tuple[int, int]:
    """How many NVMe drives, and how many files or block devices, a plan needs."""
    kinds = {plan.storage.uses_nvme(engine) for engine in plan.matrix.engine}
    most = plan.matrix.most_drives()
    return most * (True in kinds), most * (False in kinds)


def check(plan: BdevPlan, *, force: bool) -> None:
    """Refuse drives that are too few, unfit, in use or hold data. This changes nothing."""
    spec, (on_nvme, on_paths) = plan.storage, wanted(plan)
    if len(spec.nvme) < on_nvme:
        raise _too_few(plan, on_nvme, "nvme", "NVMe drives that are bound to VFIO")
    if len(spec.paths) < on_paths and not spec.scratch:
        only_ours = all(engine in ("bdev", "fio-bdev") for engine in plan.matrix.engine)
        also = " (or NVMe drives under `nvme`)" if only_ours and not spec.paths else ""
        raise _too_few(plan, on_paths, "paths", f"block devices or files{also}")
    for address in spec.nvme[:on_nvme]:
        drives.check_bound(address)
        if not is_in_memory(address):
            nvme.check_unused(nvme.find(address))
    chosen = spec.paths[:on_paths]
    for path in chosen:
        _check_path(path, plan, force=force)
        if same := [other for other in chosen[: chosen.index(path)] if other.samefile(path)]:
            raise PenstockError(f"{path} is {same[0]} again; remove one from storage.paths")
    needed_bytes = (spec.scratch or 0) * on_paths
    if needed_bytes > (free_bytes := shutil.disk_usage(paths.state_dir()).free):
        raise PenstockError(
            f"the scratch files need {units.format_size(needed_bytes)}, and {paths.state_dir()} "
            f"has {units.format_size(free_bytes)} free; lower storage.scratch"
        )
    if any("iopoll" in engine for engine in plan.matrix.engine) and not can_poll(chosen):
        raise PenstockError(
            "IOPOLL needs block devices with poll queues; boot with nvme.poll_queues=8 and list "
            "the drives in storage.paths, or pass --scale to leave those engines out"
        )


def can_poll(chosen: Sequence[Path]) -> bool:
    """Whether these are block devices whose drivers have poll queues."""
    return bool(chosen) and all(
        path.is_block_device() and read_attribute(_queue(path) / "io_poll") == "1"
        for path in chosen
    )


def prepare(plan: BdevPlan, workspace: Workspace, *, force: bool) -> Devices:
    """Make the scratch files and tune the block devices, until the workspace is removed."""
    spec, (on_nvme, on_paths) = plan.storage, wanted(plan)
    namespaces = _namespaces(spec.nvme[:on_nvme], workspace, check_data=plan.writes and not force)
    files = []
    for index in range(on_paths):
        # fio cannot quote a name, so it gets a plain one.
        link = workspace.folder / f"drive{index}"
        if spec.scratch:
            storage.write_random_file(link, spec.scratch)
        else:
            link.symlink_to(spec.paths[index].absolute())
        if spec.tune and link.is_block_device():
            for name, value in TUNING.items():
                workspace.change(_queue(link) / name, value)
        files.append(Device(link.name, path=link.resolve()))
    return Devices(plan, namespaces, files)


def describe(plan: BdevPlan) -> str:
    """What the figures were measured on, for the report."""
    spec, (on_nvme, on_paths) = plan.storage, wanted(plan)
    parts = []
    if stand_ins := sum(map(is_in_memory, spec.nvme[:on_nvme])):
        parts.append(
            f"Simulated NVMe controllers in memory: {stand_ins}. They answer at once, so their "
            "figures show the software's cost and no drive's speed."
        )
    if real := [each for each in spec.nvme[:on_nvme] if not is_in_memory(each)]:
        models = (f"{each} ({nvme.find(each).model or 'model unknown'})" for each in real)
        parts.append(f"NVMe drives through VFIO: {', '.join(models)}.")
    if on_paths and spec.scratch:
        parts.append(
            f"Scratch files of {units.format_size(spec.scratch)} on the host's file system: "
            f"{on_paths}. They share whatever drive is beneath it."
        )
    elif chosen := spec.paths[:on_paths]:
        parts.append(f"Through the kernel: {', '.join(map(str, chosen))}.")
        if spec.tune and any(path.is_block_device() for path in chosen):
            settings = ", ".join(f"{name}={value}" for name, value in TUNING.items())
            parts.append(f"Block devices were tuned with {settings}.")
    if on_paths and not spec.nvme and {"bdev", "fio-bdev"} & set(plan.matrix.engine):
        parts.append("The block layer reached them through io_uring, not the polled driver.")
    return " ".join(parts)


def _too_few(plan: BdevPlan, count: int, key: str, what: str) -> PenstockError:
    return PenstockError(
        f"plan {plan.name} needs {count} {what}, and storage.{key} lists "
        f"{len(getattr(plan.storage, key))}; list them under [storage], or pass --scale to run "
        "on fewer, or on stand-ins"
    )


def _check_path(path: Path, plan: BdevPlan, *, force: bool) -> None:
    if not path.exists():
        raise PenstockError(f"{path} does not exist; create it, or remove it from storage.paths")
    if (size_bytes := storage.size_of(path)) < max(plan.load.block_size, units.MIB):
        raise PenstockError(f"{path} is only {units.format_size(size_bytes)}; use a larger one")
    if users := device_users.of_path(path.resolve(), nvme.ROOT):
        raise PenstockError(
            f"{path} is in use: {', '.join(users)}; end that use, or choose another path"
        )
    storage.check_not_in_use(path)
    if image_locks.is_locked(path):
        raise PenstockError(f"{path} is open in a target; choose another path")
    if plan.writes and not force:
        storage.check_holds_no_data(path, "this plan")


def _queue(path: Path) -> Path:
    number = path.stat().st_rdev
    folder = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()
    return (folder.parent if (folder / "partition").exists() else folder) / "queue"


def _namespaces(
    addresses: Sequence[str], workspace: Workspace, *, check_data: bool
) -> list[Device]:
    """Only a target can read a bound drive, so one looks at each before anything is written."""
    if not addresses:
        return []
    found = []
    no_pci = ["--no-pci"] if all(map(is_in_memory, addresses)) else []
    with running_target(workspace.folder, extra_args=no_pci) as running:
        workspace.adopt(running.process.pid)
        for index, address in enumerate(addresses):
            kind, where = drives.transport(address)
            bdevs = running.client.call_unexamined(
                "bdev_nvme_attach_controller", name=f"Nvme{index}", trtype=kind, traddr=where
            )
            if len(bdevs) != 1:
                raise PenstockError(
                    f"{address} has {len(bdevs)} namespaces, and a plan loads drives that have "
                    "one; choose another drive"
                )
            if check_data:
                drives.check_holds_no_data(running.client, bdevs[0], "this plan")
            found.append(Device(bdevs[0], nvme=address))
    return found
