"""Binds NVMe drives to VFIO for the target: new ones after a check, and known ones at each boot.

A drive is identified by its serial number, since its address changes when the card is moved.
"""

import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from penstock.appliance.record import Problems, Record
from penstock.errors import NotFound, PenstockError
from penstock.host import device_users, nvme, pci
from penstock.util import atomic, units
from penstock.util.waiting import wait_until

TARGET_STATE = Path("/var/lib/penstock/config.json")
ATTACH = "bdev_nvme_attach_controller"
EMPTY, POOL = "empty", "pool"

_NAMESPACE_TIMEOUT_S = 20


def find(serial: str | None, address: str | None) -> nvme.Drive:
    """The one drive that has this serial number, this address, or both."""
    present = nvme.list_drives()
    if any(not drive.serial and drive.driver == nvme.KERNEL_DRIVER for drive in present):
        present = [nvme.find(drive.address) for drive in present]  # Waits for them to start.
    matches = [
        drive
        for drive in present
        if serial in (None, drive.serial) and address in (None, drive.address)
    ]
    if len(matches) == 1:
        return nvme.find(matches[0].address)
    wanted = " at ".join(filter(None, (serial, address)))
    if matches:
        raise PenstockError(f"{len(matches)} drives have the serial {serial}; add `address`")
    seen = ", ".join(f"{drive.serial} at {drive.address}" for drive in present) or "none"
    raise NotFound(f"there is no NVMe drive {wanted}; this machine has {seen}")


def attach_parameters(calls: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The parameters of each saved call that attaches an NVMe controller."""
    return [call["params"] for call in calls if call["method"] == ATTACH]


def rebind(problems: Problems) -> None:
    """Bind the drives that the target's saved state names. The target must not be running.

    If a drive has moved, its new address is written into that state.
    """
    if not TARGET_STATE.exists():
        return
    try:
        state = json.loads(TARGET_STATE.read_bytes())
        calls = [call for part in state["subsystems"] for call in part["config"] or ()]
        attached = attach_parameters(calls)
    except (ValueError, LookupError, TypeError) as error:
        raise PenstockError(f"{TARGET_STATE} is damaged; restore it from a backup") from error
    for params in attached:
        if params["trtype"].lower() != "pcie":
            continue
        with problems.collect(f"drive {params['name']}"):
            try:
                drive = find(params.get("serial"), params["traddr"])
            except PenstockError:
                if not params.get("serial"):
                    raise
                drive = find(params["serial"], None)
                params["traddr"] = drive.address
                atomic.write(TARGET_STATE, json.dumps(state, indent=2), mode=0o600)
            # Any signature on the drive was written by a guest.
            nvme.bind(drive.address, force=True)


def take(
    drive: nvme.Drive, wanted: Collection[int], pools: Collection[int], record: Record
) -> None:
    """Bind a drive that the target does not have yet, unless it holds data.

    The `wanted` namespaces must exist. Those in `pools` may hold a pool, which is then reused.
    """
    if drive.driver == pci.VFIO_DRIVER and drive.serial in record.checked:
        return
    if drive.driver != nvme.KERNEL_DRIVER or not drive.serial:
        raise PenstockError(
            f"{drive.address} is not with the kernel's driver, so it cannot be checked for data; "
            f"run `penstock nvme release {drive.address}`"
        )
    devices = _await_namespaces(drive.address, wanted)
    nvme.check_unused(nvme.find(drive.address))
    record.checked[drive.serial] = {
        str(number): contents(device, may_be_pool=number in pools)
        for number, device in devices.items()
    }
    record.save()
    nvme.bind(drive.address)


def contents(device: Path, *, may_be_pool: bool) -> str:
    """Return EMPTY or POOL. A device with anything else on it is refused."""
    found = device_users.signatures_of(device)
    if may_be_pool and device_users.POOL_SIGNATURE in found:
        return POOL
    if not found and _has_blank_ends(device):
        return EMPTY
    raise PenstockError(
        f"{device} holds data ({', '.join(found) or 'of no known kind'}), so the drive was left "
        f"alone; choose another, or erase it with `blkdiscard -f {device}`"
    )


def _has_blank_ends(device: Path) -> bool:
    # Encrypted and raw data carry no signature. An erased drive reads as 00s or as FFs.
    with device.open("rb") as file:
        ends = [file.read(units.MIB)]
        file.seek(max(0, file.seek(0, os.SEEK_END) - units.MIB))
        ends.append(file.read())
    return all(end in (bytes(len(end)), b"\xff" * len(end)) for end in ends)


def _await_namespaces(address: str, wanted: Collection[int]) -> dict[int, Path]:
    """A drive's block devices by namespace id, which need not be the number in their names."""

    def scan() -> dict[int, Path]:
        return {
            int(pci.read_attribute(Path("/sys/class/block", name, "nsid"))): Path("/dev", name)
            for name in nvme.find(address).namespaces
        }

    wait_until(lambda: scan().keys() >= set(wanted), _NAMESPACE_TIMEOUT_S, interval_s=0.2)
    if missing := set(wanted) - (devices := scan()).keys():
        has = ", ".join(f"n{number}" for number in devices) or "none"
        raise NotFound(f"{address} has no namespace n{min(missing)}; it has {has}")
    return devices
