"""What the target's own NVMe drives report of their wear, temperature, errors and namespaces."""

from typing import Literal

from pydantic import BaseModel

from penstock.target import Target

WARNINGS = {
    "spare": "is short of spare blocks",
    "temperature": "is outside its range of temperatures",
    "reliability": "reports that it is no longer reliable",
    "read_only": "has made itself read-only",
    "backup": "can no longer save its cache when the power fails",
}
"""The bits of the health log's Critical Warning, each as words that follow a drive's name."""


class HealthLog(BaseModel):
    temperature_celsius: int
    available_spare_percentage: int
    percentage_used: int
    """The share of its rated endurance that the drive has used, which can pass 100."""
    media_errors: int
    unsafe_shutdowns: int


class NamespaceChange(BaseModel):
    """How a namespace differs from when the drive was attached."""

    nsid: int
    change: Literal["added", "removed", "grown", "replaced"]


class DriveHealth(BaseModel):
    name: str
    traddr: str
    model_number: str
    firmware_revision: str
    state: str
    warnings: list[str]
    log: HealthLog | None
    namespace_changes: list[NamespaceChange]


def list_drives(target: Target) -> list[DriveHealth]:
    """The target answers from what it last read, so a drive that hangs does not delay this."""
    return [DriveHealth.model_validate(each) for each in target.query("penstock_nvme_get_health")]
