"""The report of a qualification, which its owner sends to strangers.

So it names the drive's model and the host's kind, but nothing that identifies either of them.
"""

import os
import re
import socket
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from penstock.errors import PenstockError
from penstock.host import facts, pci
from penstock.target import Target
from penstock.util import atomic

_DMI, _OS_RELEASE = Path("/sys/class/dmi/id"), Path("/etc/os-release")
_LOG_LINES = 200
_DRIVE_FACTS = ("model_number", "firmware_revision", "state", "warnings", "events", "workarounds")
_PCI_FACTS = (
    *("vendor", "device", "subsystem_vendor", "subsystem_device", "revision", "numa_node"),
    *("current_link_speed", "current_link_width", "reset_method"),
)


class Step(BaseModel):
    name: str
    result: Literal["passed", "failed", "skipped", "unfinished", "not run"] = "not run"
    seconds: float = 0
    detail: str = ""


class Report(BaseModel):
    passed: bool = False
    date: str = Field(default_factory=lambda: datetime.now(UTC).date().isoformat())
    target_version: str = ""
    seed: int
    drive: dict[str, Any]
    host: dict[str, Any]
    steps: list[Step]
    target_log: list[str] = []


class Writer:
    """Saves the report at each step, so that even a host that hangs leaves one."""

    def __init__(self, file: Path, seed: int, steps: list[str], folder: Path, log: Path) -> None:
        self._file, self._log = file, log
        listed = [Step(name=name) for name in steps]
        self.report = Report(seed=seed, drive={}, host=_describe_host(), steps=listed)
        self._private = {
            str(folder): "FOLDER",
            socket.gethostname(): "HOST",
            pci.read_attribute(Path("/etc/machine-id")): "MACHINE",
        }

    def describe_device(self, device: pci.Device, model: str | None, serial: str | None) -> None:
        """Add what is known of a drive even if the target cannot attach it."""
        attributes = {name: pci.read_attribute(device.folder / name) for name in _PCI_FACTS}
        self.report.drive |= {"model_number": model, "pci": attributes}
        self._private[serial or ""] = "SERIAL"

    def describe_controller(self, target: Target, name: str, bdev: dict[str, Any]) -> None:
        """Add the drive's latest state, unless the target has died."""
        drive = self.report.drive
        drive |= {key: bdev[key] for key in ("block_size", "num_blocks", "supported_io_types")}
        with suppress(PenstockError):
            (health,) = target.call("penstock_nvme_get_health", name=name)
            self._private[health["serial_number"]] = "SERIAL"
            drive |= {key: health[key] for key in _DRIVE_FACTS}
            drive["health"] = _numbers(health["log"] or {})
            drive["driver_counters"] = _numbers(target.call("penstock_nvme_get_stats", name=name))

    def anonymous(self, text: str) -> str:
        for private, stand_in in self._private.items():
            if private:
                text = re.sub(rf"(?<![\w-]){re.escape(private)}(?![\w-])", stand_in, text)
        return text

    def save(self) -> None:
        lines = pci.read_attribute(self._log).splitlines()[-_LOG_LINES:]
        self.report.target_log = [self.anonymous(line) for line in lines]
        try:
            atomic.write(self._file, self.report.model_dump_json(indent=2) + "\n")
        except OSError as error:
            raise PenstockError(
                f"cannot write the report {self._file}: {error.strerror}; choose another --report"
            ) from error


def _numbers(fields: dict[str, Any]) -> dict[str, int]:
    return {name: value for name, value in fields.items() if isinstance(value, int)}


def _describe_host() -> dict[str, Any]:
    arguments = pci.read_attribute(Path("/proc/cmdline")).split()
    system = re.search(r'^PRETTY_NAME="?([^"\n]*)', pci.read_attribute(_OS_RELEASE), re.MULTILINE)
    board = (pci.read_attribute(_DMI / name) for name in ("sys_vendor", "product_name"))
    return {
        "system": system[1] if system else None,
        "kernel": os.uname().release,
        "iommu_arguments": [word for word in arguments if re.match(r"(\w+_)?iommu[.=]", word)],
        "machine": " ".join(board).strip(),
        "firmware": pci.read_attribute(_DMI / "bios_version"),
        "cpu": facts.cpu_model(),
        "cores": os.cpu_count(),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
    }
