"""Checks and prepares the drives of a run without guests.

A drive that is in use is always refused. A plan that writes also refuses a drive with a known
signature, unless it is forced. A run never changes a drive's driver.
"""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from penstock.errors import PenstockError
from penstock.host import device_users, facts, nvme
from penstock.host.pci import read_attribute
from penstock.host.workspace import Workspace
from penstock.load import fio_jobs, perf
from penstock.plans.bdev.specs import BdevPlan, is_in_memory
from penstock.storage import drives, files
from penstock.target import running_target
from penstock.util import paths, processes, units

# SPDK's performance reports use these settings for the kernel's engines.
TUNING = {"iostats": "0", "rq_affinity": "0", "nomerges": "2"}


@dataclass(frozen=True)
class Device:
    """One drive, which has either a `path` or an `nvme` address."""

    bdev: str
    """For a file or block device, this is also the name of a link to it in the workspace."""
    path: Path | None = None
    nvme: str | None = None

    @property
    def transport(self) -> tuple[str, str]:
        return drives.transport(self.nvme or "")

    def attach_call(self) -> perf.RpcCall:
        """The call that attaches an NVMe drive. Its bdev is named CONTROLLERnNAMESPACE."""
        return perf.attach_call(self.bdev.rpartition("n")[0], self.transport)


def has_hardware(devices: Sequence[Device]) -> bool:
    """Whether any of these is a real drive that is bound to VFIO."""
    return any(device.nvme and not is_in_memory(device.nvme) for device in devices)


def _drives_needed(plan: BdevPlan) -> tuple[int, int]:
    """How many NVMe drives, and how many files or block devices, a plan needs."""
    kinds = {plan.storage.uses_nvme(engine) for engine in plan.matrix.engine}
    most = plan.matrix.most_drives()
    return most * (True in kinds), most * (False in kinds)


def check(plan: BdevPlan, *, force: bool) -> None:
    """Refuse a plan that this host cannot run. This changes nothing."""
    if (most := max(plan.matrix.cores)) > (cores := len(facts.usable_cores())):
        raise PenstockError(
            f"plan {plan.name} needs {most} cores and this host has {cores}; "
            "lower matrix.cores, or pass --scale"
        )
    _check_drives(plan, force=force)
    if 0 < plan.settle_s <= fio_jobs.STEADY_WINDOW_S:
        raise PenstockError(
            f"IOPS must hold for {fio_jobs.STEADY_WINDOW_S} s to count as steady; raise load.settle"
        )
    processes.require_program("fio")
    has_real_nvme = not all(map(is_in_memory, plan.storage.nvme))
    if "fio-bdev" in plan.matrix.engine or (plan.fills and has_real_nvme):
        fio_jobs.find_engine()


def _check_drives(plan: BdevPlan, *, force: bool) -> None:
    spec, (on_nvme, on_paths) = plan.storage, _drives_needed(plan)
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


def prepare(plan: BdevPlan, workspace: Workspace, *, force: bool) -> list[Device]:
    """Make the scratch files and tune the block devices, until the workspace is removed."""
    spec, (on_nvme, on_paths) = plan.storage, _drives_needed(plan)
    namespaces = _namespaces(spec.nvme[:on_nvme], workspace, check_data=plan.writes and not force)
    linked = []
    for index in range(on_paths):
        # fio cannot quote a file's name, so it gets a link with a plain one.
        link = workspace.folder / f"drive{index}"
        if spec.scratch:
            files.write_random_file(link, spec.scratch)
        else:
            link.symlink_to(spec.paths[index].absolute())
        if spec.tune and link.is_block_device():
            for name, value in TUNING.items():
                workspace.change(_queue(link) / name, value)
        linked.append(Device(link.name, path=link.resolve()))
    return namespaces + linked


def describe(plan: BdevPlan) -> str:
    spec, (on_nvme, on_paths) = plan.storage, _drives_needed(plan)
    parts = []
    if simulated := sum(map(is_in_memory, spec.nvme[:on_nvme])):
        parts.append(
            f"Simulated NVMe controllers in memory: {simulated}. They answer at once, so their "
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
    if (size_bytes := files.size_of(path)) < max(*plan.load.block_size, units.MIB):
        raise PenstockError(f"{path} is only {units.format_size(size_bytes)}; use a larger one")
    if users := device_users.of_path(path.resolve(), nvme.ROOT):
        raise PenstockError(
            f"{path} is in use: {', '.join(users)}; end that use, or choose another path"
        )
    files.check_not_in_use(path)
    if device_users.is_locked(path):
        raise PenstockError(f"{path} is open in a target; choose another path")
    if plan.writes and not force:
        files.check_holds_no_data(path, "this plan")


def _queue(path: Path) -> Path:
    number = path.stat().st_rdev
    folder = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()
    return (folder.parent if (folder / "partition").exists() else folder) / "queue"


def _namespaces(
    addresses: Sequence[str], workspace: Workspace, *, check_data: bool
) -> list[Device]:
    """Find each VFIO drive's namespace, and check it for data. Only a target can read it."""
    if not addresses:
        return []
    found = []
    no_pci = ["--no-pci"] if all(map(is_in_memory, addresses)) else []
    with running_target(workspace.folder, extra_args=no_pci) as running:
        workspace.adopt(running.process.pid)
        for index, address in enumerate(addresses):
            method, params = perf.attach_call(f"Nvme{index}", drives.transport(address))
            bdevs = running.client.call_unexamined(method, **params)
            if len(bdevs) != 1:
                raise PenstockError(
                    f"{address} has {len(bdevs)} namespaces, and a plan loads drives that have "
                    "one; choose another drive"
                )
            if check_data:
                drives.check_holds_no_data(running.client, bdevs[0], "this plan")
            found.append(Device(bdevs[0], nvme=address))
    return found
