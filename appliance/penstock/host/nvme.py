"""The host's NVMe drives: listing them, handing one to VFIO for the target, and giving it back.

A drive that anything uses never changes driver, forced or not. `root` is the folder that holds
sys, proc, dev and run.
"""

import json
import os
import re
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from penstock.errors import NotFound, PenstockError
from penstock.host import device_users, pci, signatures
from penstock.util import host_tools, processes

ROOT = Path("/")
KERNEL_DRIVER = "nvme"
IOMMU_FIX = "turn on VT-d or AMD-Vi in the firmware, and boot with intel_iommu=on iommu=pt"

_NVME_CLASS = 0x010802
_SECTOR_BYTES = 512
_START_TIMEOUT_S = 60
_SCAN_TIMEOUT_S = 5
# sysfs cannot name a drive that VFIO has, so `bind` leaves a note of its model, serial number and
# size, and of whether the kernel was allowed to suspend it.
_NOTES = "run/penstock-nvme"
# A file for each drive to bind at boot, named after its address and holding its serial number.
_KEPT = "etc/penstock/nvme"


@dataclass(frozen=True)
class Drive:
    """One controller. Model, serial and size are None if no driver of the host has seen them."""

    address: str
    model: str | None
    serial: str | None
    size_bytes: int | None
    numa_node: int | None
    driver: str | None
    iommu_group: int | None
    namespaces: list[str]
    """The kernel's block devices, such as nvme0n1."""
    used_by: list[str]


def list_drives(*, root: Path = ROOT) -> list[Drive]:
    """Every NVMe drive on the PCI bus, by address."""
    return [_describe(device) for device in pci.devices(_NVME_CLASS, root)]


def find(address: str, *, root: Path = ROOT) -> Drive:
    """The drive at an address, once the kernel has finished starting it."""
    device = _device(address, root)
    _await_start(device)
    return _describe(device)


def bind(address: str, force: bool = False, *, root: Path = ROOT) -> Drive:
    """Hand a drive to vfio-pci until the next boot, and keep it powered there.

    vfio-pci suspends a drive that no process has open, so one with a volatile cache would lose
    completed writes when the target dies. A drive that is there already is only kept powered.

    `force` only allows a drive with data on it, other than a pool, which the host then loses sight
    of. Nothing is written to the drive.
    """
    drive = find(address, root=root)
    device = pci.Device(drive.address, root)
    if drive.driver == pci.VFIO_DRIVER:
        if device.may_be_suspended():
            _require_root("bind", device)
            device.allow_suspend(False)
        return drive
    _require_root("bind", device)
    check_unused(drive)
    if drive.iommu_group is None:
        raise PenstockError(f"{drive.address} is behind no IOMMU, which VFIO needs; {IOMMU_FIX}")
    if not force:
        check_holds_no_data(drive, "the host would lose sight of", but_pools=True, root=root)
    _load_driver(pci.VFIO_DRIVER, root)
    note = _note(device)
    note.parent.mkdir(parents=True, exist_ok=True)
    note.write_text(
        json.dumps([drive.model, drive.serial, drive.size_bytes, device.may_be_suspended()])
    )
    with processes.uninterrupted(), claim(drive, root=root), ExitStack() as undo:
        undo.callback(device.move_to, None)
        device.move_to(pci.VFIO_DRIVER)
        if device.driver() != pci.VFIO_DRIVER:
            raise PenstockError(f"vfio-pci did not take {drive.address}; `dmesg` says why")
        # vfio-pci allows suspending as it takes a device, so this cannot come any earlier.
        device.allow_suspend(False)
        undo.pop_all()
    return _describe(device)


def may_lose_power(*, root: Path = ROOT) -> list[str]:
    """The addresses of drives that vfio-pci suspends when the target dies, until `bind` is run."""
    return [
        device.address
        for device in pci.devices(_NVME_CLASS, root)
        if device.driver() == pci.VFIO_DRIVER and device.may_be_suspended()
    ]


def keep(drive: Drive, *, root: Path = ROOT) -> None:
    """Have `restore` bind this drive, until it is released."""
    if not drive.serial:
        raise PenstockError(
            f"the serial number of {drive.address} is unknown, so it could not be recognised at "
            "boot; release it, then bind it again"
        )
    (root / _KEPT).mkdir(parents=True, exist_ok=True)
    with (root / _KEPT / drive.address).open("w") as file:
        print(drive.serial, file=file, flush=True)
        os.fsync(file)


def restore(*, root: Path = ROOT) -> list[str]:
    """Bind each kept drive, but never another drive in its slot. Returns what went wrong."""
    failures = []
    for file in sorted((root / _KEPT).glob("*")):
        try:
            device, serial = _device(file.name, root), file.read_text().strip()
            if not device.driver():  # At boot, udev may not have got to it yet.
                _load_driver(KERNEL_DRIVER, root)
                _wait(partial(_controller, device), _SCAN_TIMEOUT_S)
            drive = find(device.address, root=root)
            if drive.serial != serial:
                raise PenstockError(
                    f"{drive.address} is drive {drive.serial or 'unknown'}, not {serial}; "
                    "bind it with --keep if it is meant for the target, or else release it"
                )
            bind(drive.address, force=True, root=root)
        except (PenstockError, OSError) as error:
            failures.append(f"{file}: {error}")
    return failures


def release(address: str, *, root: Path = ROOT) -> Drive:
    """Give a drive back to the kernel's driver. One that is there already is left alone."""
    drive = find(address, root=root)
    kept = root / _KEPT / drive.address
    if drive.driver == KERNEL_DRIVER:
        kept.unlink(missing_ok=True)
        return drive
    device = pci.Device(drive.address, root)
    _require_root("release", device)
    if drive.driver not in (None, pci.VFIO_DRIVER):
        raise PenstockError(f"{drive.address} belongs to {drive.driver}; unbind it from that first")
    if users := _vfio_users(device):
        raise PenstockError(
            f"{drive.address} is in use: {', '.join(users)}; stop that process, or detach the "
            "drive with `penstock rpc bdev_nvme_detach_controller name=NAME`"
        )
    _load_driver(KERNEL_DRIVER, root)
    with processes.uninterrupted():
        device.move_to(None)
        with suppress(OSError, ValueError, IndexError):
            device.allow_suspend(json.loads(_note(device).read_text())[3])
        _note(device).unlink(missing_ok=True)
        kept.unlink(missing_ok=True)
    if device.driver() != KERNEL_DRIVER:
        raise PenstockError(f"the nvme driver did not take {drive.address}; `dmesg` says why")
    return find(drive.address, root=root)


def check_unused(drive: Drive) -> None:
    """Refuse a drive that the host or a process uses."""
    if drive.used_by:
        raise PenstockError(
            f"{drive.address} is in use: {', '.join(drive.used_by)}; "
            "end that use, or choose another drive"
        )


def check_holds_no_data(
    drive: Drive, harm: str, *, but_pools: bool = False, root: Path = ROOT
) -> None:
    """Refuse a drive with a known signature on any namespace."""
    for name in drive.namespaces:
        found = signatures.of_path(root / "dev" / name)
        if found and not (but_pools and signatures.POOL in found):
            raise PenstockError(
                f"{drive.address} holds data ({', '.join(found)} on {name}) that {harm}; "
                "choose another drive, or pass --force"
            )


def claim(drive: Drive, *, root: Path = ROOT) -> ExitStack:
    """Keep the host from mounting or assembling a drive, for the length of a block."""
    with ExitStack() as held:
        for name in drive.namespaces:
            held.callback(os.close, os.open(root / "dev" / name, os.O_RDONLY | os.O_EXCL))
        return held.pop_all()


def _device(address: str, root: Path) -> pci.Device:
    try:
        device = pci.Device(pci.parse_address(address), root)
    except ValueError as error:
        raise PenstockError(f"{error}, as `penstock nvme list` does") from error
    if device not in pci.devices(_NVME_CLASS, root):
        raise NotFound(
            f"there is no NVMe drive at {device.address}; `penstock nvme list` shows them"
        )
    return device


def _describe(device: pci.Device) -> Drive:
    driver, root = device.driver(), device.root
    model = serial = size_bytes = None
    namespaces: list[str] = []
    used_by = _vfio_users(device)
    if controller := _controller(device):
        model, serial = (pci.read_attribute(controller / name) for name in ("model", "serial"))
        sizes = {name: _size_bytes(name, root) for name in _namespaces(controller)}
        namespaces, size_bytes = [name for name in sizes if sizes[name]], sum(sizes.values())
        files = [controller.name, *(name.replace("nvme", "ng") for name in sizes)]
        for name in sizes:
            used_by += device_users.of_disk(name, root)
            files += device_users.with_partitions(name, root)
        used_by += device_users.processes_with(files, root)
    elif driver == pci.VFIO_DRIVER:
        with suppress(OSError, ValueError):
            model, serial, size_bytes = json.loads(_note(device).read_text())[:3]
    elif driver not in (None, KERNEL_DRIVER):
        used_by.append(f"the {driver} driver has it")
    used_by += [
        f"{other.address} shares its IOMMU group and is on {other.driver()}"
        for other in device.group_blockers()
    ]
    return Drive(
        address=device.address,
        model=model,
        serial=serial,
        size_bytes=size_bytes,
        numa_node=device.numa_node(),
        driver=driver,
        iommu_group=device.iommu_group(),
        namespaces=namespaces,
        used_by=used_by,
    )


def _controller(device: pci.Device) -> Path | None:
    return next(device.folder.glob("nvme/nvme*"), None)


def _namespaces(controller: Path) -> list[str]:
    # With native multipath a controller has hidden paths, nvme0c1n2, to the disks, nvme0n2.
    matches = (re.fullmatch(r"(nvme\d+)(?:c\d+)?n(\d+)", e.name) for e in controller.glob("nvme*"))
    return [f"{disk}n{n}" for disk, n in sorted((m[1], int(m[2])) for m in matches if m)]


def _size_bytes(name: str, root: Path) -> int:
    return int(pci.read_attribute(root / "sys/class/block" / name / "size") or 0) * _SECTOR_BYTES


def _vfio_users(device: pci.Device) -> list[str]:
    if device.driver() != pci.VFIO_DRIVER:
        return []
    files = [f"vfio/devices/{each.name}" for each in device.folder.glob("vfio-dev/*")]
    return device_users.processes_with([f"vfio/{device.iommu_group()}", *files], device.root)


def _note(device: pci.Device) -> Path:
    return device.root / _NOTES / f"{device.address}.json"


def _await_start(device: pci.Device) -> None:
    """The kernel finds namespaces in the background, and until then a full drive looks empty."""
    if not (controller := _controller(device)):
        return
    starting = ("new", "connecting", "resetting")
    if not _wait(
        lambda: pci.read_attribute(controller / "state") not in starting, _START_TIMEOUT_S
    ):
        raise PenstockError(f"the kernel is still starting {device.address}; `dmesg` says why")
    # Nothing marks the end of the scan, and a drive may have no namespace.
    _wait(
        lambda: any((device.root / "dev" / name).exists() for name in _namespaces(controller)),
        _SCAN_TIMEOUT_S,
    )


def _wait(is_done: Callable[[], object], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not is_done():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def _require_root(verb: str, device: pci.Device) -> None:
    if not os.access(device.folder / "driver_override", os.W_OK):
        raise PenstockError(f"only root may {verb} {device.address}; use sudo")


def _load_driver(name: str, root: Path) -> None:
    if root == ROOT and not pci.has_driver(name, root):
        host_tools.load_module(name)
    if not pci.has_driver(name, root):
        raise PenstockError(f"this kernel has no {name} driver; boot one that has")
