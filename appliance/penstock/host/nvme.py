"""Lists the host's NVMe drives, binds one to VFIO for the target, and releases it again.

A drive that is in use never changes its driver, even by force. In every function, `root` is the
folder that holds sys, proc, dev and run.
"""

import json
import os
import re
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from penstock.errors import NotFound, PenstockError
from penstock.host import device_users, pci
from penstock.util import atomic, processes
from penstock.util.waiting import wait_until

ROOT = Path("/")
KERNEL_DRIVER = "nvme"
IOMMU_FIX = "turn on VT-d or AMD-Vi in the firmware, and boot with intel_iommu=on iommu=pt"

_NVME_CLASS = 0x010802
_SECTOR_BYTES = 512
_START_TIMEOUT_S = 60
_SCAN_TIMEOUT_S = 5
# sysfs does not identify a drive that VFIO has. So `bind` saves its model, serial number and size
# here, and whether the kernel was allowed to suspend it.
_SAVED_IDENTITIES = "run/penstock-nvme"
# A file for each drive to bind at boot, named after its address and holding its serial number.
_BIND_AT_BOOT = "etc/penstock/nvme"


@dataclass(frozen=True)
class Drive:
    """One controller. Its model, serial and size are None if the nvme driver has never had it."""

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
    """Bind a drive to vfio-pci until the next boot, and forbid the kernel to suspend it.

    vfio-pci suspends a drive that no process has open, so one with a volatile cache would lose
    completed writes when the target dies. Without `force`, a drive that holds data other than a
    pool is refused, since the host would lose sight of it. Nothing is written to the drive.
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
    identity = [drive.model, drive.serial, drive.size_bytes, device.may_be_suspended()]
    (root / _SAVED_IDENTITIES).mkdir(parents=True, exist_ok=True)
    atomic.write(_identity_file(device), json.dumps(identity))
    with processes.uninterrupted(), claim(drive, root=root), ExitStack() as undo:
        undo.callback(device.move_to, None)
        device.move_to(pci.VFIO_DRIVER)
        if device.driver() != pci.VFIO_DRIVER:
            raise PenstockError(f"vfio-pci did not take {drive.address}; `dmesg` says why")
        # vfio-pci allows suspending when it binds a device, so this must come afterwards.
        device.allow_suspend(False)
        undo.pop_all()
    return _describe(device)


def saved_size_bytes(address: str, *, root: Path = ROOT) -> int | None:
    """The size that a drive had when it was bound to VFIO, if that is known."""
    with suppress(OSError, TypeError, ValueError):
        return int(json.loads(_identity_file(pci.Device(address, root)).read_text())[2])
    return None


def may_lose_power(*, root: Path = ROOT) -> list[str]:
    """The addresses of drives that vfio-pci suspends when the target dies, until `bind` is run."""
    return [
        device.address
        for device in pci.devices(_NVME_CLASS, root)
        if device.driver() == pci.VFIO_DRIVER and device.may_be_suspended()
    ]


def keep(drive: Drive, *, root: Path = ROOT) -> None:
    """Have `restore` bind this drive at each boot, until it is released."""
    if not drive.serial:
        raise PenstockError(
            f"the serial number of {drive.address} is unknown, so it could not be recognised at "
            "boot; release it, then bind it again"
        )
    (root / _BIND_AT_BOOT).mkdir(parents=True, exist_ok=True)
    atomic.write(root / _BIND_AT_BOOT / drive.address, f"{drive.serial}\n")


def restore(*, root: Path = ROOT) -> list[str]:
    """Bind the drives given to `keep`, but no other drive in their slots. Returns the failures."""
    failures = []
    for file in sorted((root / _BIND_AT_BOOT).glob("[!.]*")):
        try:
            device, serial = _device(file.name, root), file.read_text().strip()
            if not device.driver():  # At boot, udev may not have loaded the driver yet.
                _load_driver(KERNEL_DRIVER, root)
                wait_until(partial(_controller, device), _SCAN_TIMEOUT_S)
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


def release(address: str, *, keep: bool = False, root: Path = ROOT) -> Drive:
    """Bind a drive to the kernel's nvme driver again, and unless `keep`, at later boots too."""
    drive = find(address, root=root)

    def stop_binding_at_boot() -> None:
        if not keep:
            (root / _BIND_AT_BOOT / drive.address).unlink(missing_ok=True)

    if drive.driver == KERNEL_DRIVER:
        stop_binding_at_boot()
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
            device.allow_suspend(json.loads(_identity_file(device).read_text())[3])
        _identity_file(device).unlink(missing_ok=True)
        stop_binding_at_boot()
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
        found = device_users.signatures_of(root / "dev" / name)
        if found and not (but_pools and device_users.POOL_SIGNATURE in found):
            raise PenstockError(
                f"{drive.address} holds data ({', '.join(found)} on {name}) that {harm}; "
                "choose another drive, or pass --force"
            )


def claim(drive: Drive, *, root: Path = ROOT) -> ExitStack:
    """Open a drive's namespaces exclusively, so that the host cannot mount or assemble them."""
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
            model, serial, size_bytes = json.loads(_identity_file(device).read_text())[:3]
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
    # With native multipath a controller lists hidden paths (nvme0c1n2), and not disks (nvme0n2).
    matches = (re.fullmatch(r"(nvme\d+)(?:c\d+)?n(\d+)", e.name) for e in controller.glob("nvme*"))
    return [f"{disk}n{n}" for disk, n in sorted((m[1], int(m[2])) for m in matches if m)]


def _size_bytes(name: str, root: Path) -> int:
    return int(pci.read_attribute(root / "sys/class/block" / name / "size") or 0) * _SECTOR_BYTES


def _vfio_users(device: pci.Device) -> list[str]:
    if device.driver() != pci.VFIO_DRIVER:
        return []
    files = [f"vfio/devices/{each.name}" for each in device.folder.glob("vfio-dev/*")]
    return device_users.processes_with([f"vfio/{device.iommu_group()}", *files], device.root)


def _identity_file(device: pci.Device) -> Path:
    return device.root / _SAVED_IDENTITIES / f"{device.address}.json"


def _await_start(device: pci.Device) -> None:
    """Wait for the kernel's namespace scan, before which a drive with data looks empty."""
    if not (controller := _controller(device)):
        return
    starting = ("new", "connecting", "resetting")
    state = controller / "state"
    if not wait_until(lambda: pci.read_attribute(state) not in starting, _START_TIMEOUT_S):
        raise PenstockError(f"the kernel is still starting {device.address}; `dmesg` says why")
    # Nothing marks the end of the scan, and a drive may have no namespace.
    wait_until(
        lambda: any((device.root / "dev" / name).exists() for name in _namespaces(controller)),
        _SCAN_TIMEOUT_S,
    )


def _require_root(verb: str, device: pci.Device) -> None:
    if not os.access(device.folder / "driver_override", os.W_OK):
        raise PenstockError(f"only root may {verb} {device.address}; use sudo")


def _load_driver(name: str, root: Path) -> None:
    if root == ROOT and not pci.has_driver(name, root):
        processes.load_module(name)
    if not pci.has_driver(name, root):
        raise PenstockError(f"this kernel has no {name} driver; boot one that has")
