"""PCI devices as sysfs shows them, and moving one between drivers.

Nothing here checks whether a move is safe; `host.nvme` does.
"""

import re
from dataclasses import dataclass
from pathlib import Path

VFIO_DRIVER = "vfio-pci"
# The drivers that the kernel lets share an IOMMU group with VFIO.
_HARMLESS_DRIVERS = (None, VFIO_DRIVER, "pci-stub", "pcieport")
_BUS = "sys/bus/pci"


def parse_address(text: str) -> str:
    """Return an address as sysfs spells it. lspci's form, without the domain, is accepted."""
    match = re.fullmatch(
        r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[01][0-9a-f]\.[0-7])", text.strip().lower()
    )
    if not match:
        raise ValueError(f'{text!r} is not a PCI address; write it like "0000:5e:00.0"')
    return f"{match[1] or '0000'}:{match[2]}"


def read_attribute(file: Path) -> str:
    """A sysfs attribute, or "" if it or its device does not exist."""
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def write_attribute(file: Path, value: str) -> None:
    """Set a sysfs attribute. If the kernel refuses, the error names the file."""
    try:
        file.write_text(value + "\n")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(file)) from error


@dataclass(frozen=True)
class Device:
    """One PCI function. `root` is the folder that holds sys, proc and dev."""

    address: str
    root: Path

    @property
    def folder(self) -> Path:
        return self.root / _BUS / "devices" / self.address

    def driver(self) -> str | None:
        return self._link("driver")

    def iommu_group(self) -> int | None:
        """The number of the device's IOMMU group, or None if it is behind no IOMMU."""
        group = self._link("iommu_group")
        return None if group is None else int(group)

    def numa_node(self) -> int | None:
        """The device's NUMA node, or None if the firmware does not report one."""
        node = read_attribute(self.folder / "numa_node")
        return int(node) if node.isdigit() else None

    def group_blockers(self) -> list["Device"]:
        """The other devices of its IOMMU group whose drivers keep VFIO from using the group."""
        members = sorted(self.folder.glob("iommu_group/devices/*"))
        others = (Device(each.name, self.root) for each in members if each.name != self.address)
        return [other for other in others if other.driver() not in _HARMLESS_DRIVERS]

    def move_to(self, driver: str | None) -> None:
        """Bind the device to this driver, or with None to the one that the kernel chooses."""
        write_attribute(self.folder / "driver_override", driver or "")
        if self.driver():
            write_attribute(self.folder / "driver/unbind", self.address)
        write_attribute(self.root / _BUS / "drivers_probe", self.address)

    def may_be_suspended(self) -> bool:
        """Whether the kernel may power it down while no process has it open."""
        return read_attribute(self.folder / "power/control") == "auto"

    def allow_suspend(self, is_allowed: bool) -> None:
        """Set its runtime power management. Forbidding a suspend also wakes it."""
        if is_allowed != self.may_be_suspended():
            write_attribute(self.folder / "power/control", "auto" if is_allowed else "on")

    def _link(self, name: str) -> str | None:
        link = self.folder / name
        return link.readlink().name if link.is_symlink() else None


def devices(class_code: int, root: Path) -> list[Device]:
    """The devices of one class, by address."""
    return [
        Device(folder.name, root)
        for folder in sorted((root / _BUS).glob("devices/*"))
        if read_attribute(folder / "class") == f"{class_code:#08x}"
    ]


def has_driver(name: str, root: Path) -> bool:
    return (root / _BUS / "drivers" / name).exists()
