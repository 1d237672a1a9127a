"""What each version of QEMU does when the target restarts.

Every version that we support reconnects a blk disk, and none of them notices an upgrade.
"""

import re
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True, order=True)
class Qemu:
    major: int
    minor: int

    @classmethod
    def named_in(cls, text: str) -> Self | None:
        """The release in a `--version` line, or in a machine type such as pc-i440fx-7.2."""
        match = re.search(r"(?:version |^pc-(?:i440fx|q35)-)(\d+)\.(\d+)", text)
        return cls(int(match[1]), int(match[2])) if match else None

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    @property
    def reconnects_scsi(self) -> bool:
        return self >= FIRST_TO_RECONNECT_SCSI

    @property
    def scsi_reconnect_option(self) -> str | None:
        """The option that makes a scsi controller's chardev reconnect. QEMU 9.2 renamed it."""
        if not self.reconnects_scsi:
            return None
        return "reconnect-ms=250" if self >= Qemu(9, 2) else "reconnect=1"


FIRST_TO_RECONNECT_SCSI = Qemu(8, 2)
