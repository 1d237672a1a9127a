"""One boot of the appliance, in two halves: before the target starts, and after.

User data is applied at each boot until that succeeds, and when it changes. No failure stops a boot.
"""

import fcntl
import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from penstock.appliance import drives
from penstock.appliance.record import Problems, Record
from penstock.appliance.user_data import applied, is_packed
from penstock.errors import PenstockError
from penstock.host import facts, pci
from penstock.target import Target
from penstock.util import processes, units
from penstock.util.progress import Progress
from penstock.util.waiting import wait_until

if TYPE_CHECKING:
    from penstock.appliance.config import Config

INSTANCE = Path("/var/lib/cloud/instance")

_LOCK = Path("/run/penstock-appliance.lock")
_TARGET_TIMEOUT_S = 600


def read_user_data() -> bytes | None:
    """The user data that cloud-init last found, if it is or holds a cloud-config."""
    if not INSTANCE.exists():
        return None
    raw = (INSTANCE / "user-data.txt").read_bytes()
    return applied(raw, (INSTANCE / "cloud-config.txt").read_bytes() if is_packed(raw) else b"")


@dataclass
class Setup:
    """The steps of a boot, which `penstock appliance apply` also runs."""

    progress: Progress
    target: Target = field(default_factory=Target)
    problems: Problems = field(default_factory=Problems)
    config: "Config | None" = None
    digest: str | None = None

    def prepare(self) -> None:
        """Provide what the target needs to start: hugepages, and the drives that it had before."""
        with self.problems.collect():
            user_data = read_user_data()
            if user_data is None:
                raise PenstockError(
                    "no user data was found; plug in a disk labelled CIDATA that holds "
                    "user-data and meta-data, and reboot"
                )
            digest = hashlib.sha256(user_data).hexdigest()
            if digest != Record.load().applied:
                self.load(user_data)
                self.digest = digest
        self.reserve_hugepages()
        with self.problems.collect():
            if not self._target_listens():
                drives.rebind(self.problems)

    def load(self, user_data: bytes, source: str = "user-data") -> None:
        """Parse the user data that `finish` is to apply."""
        from penstock.appliance import config

        self.config = config.parse(user_data, source)

    def reserve_hugepages(self) -> None:
        """Reserve the hugepages that the user data asks for, or else half of the memory."""
        with self.problems.collect("hugepages"):
            record = Record.load()
            if self.config and self.config.hugepages != record.hugepage_bytes:
                record.hugepage_bytes = self.config.hugepages
                record.save()
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            wanted = memory // 2 if record.hugepage_bytes is None else record.hugepage_bytes
            if wanted > (maximum := max(memory - 512 * units.MIB, memory // 2)):
                self.problems.append(
                    f"hugepages: {units.format_size(wanted)} would leave the host too little "
                    f"memory, so half was reserved; ask for at most {maximum // units.MIB}MiB"
                )
                wanted = memory // 2
            file, pages = facts.HUGEPAGE_POOL / "nr_hugepages", wanted // facts.HUGEPAGE_BYTES
            pci.write_attribute(file, str(pages))
            if (got := int(file.read_text())) < pages:
                raise PenstockError(f"only {got} of {pages} pages could be had; ask for less")

    def finish(self) -> None:
        """Wait for the target, apply what is new, and start the fleet."""
        with self.problems.collect(), _LOCK.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not wait_until(self._target_listens, _TARGET_TIMEOUT_S, interval_s=0.2):
                raise PenstockError("penstockd did not start; `journalctl -u penstockd` says why")
            record = Record.load()
            if self.config:
                from penstock.appliance.apply import apply

                apply(self.target, self.config, record, self.problems, self.progress)
                if self.digest and not self.problems:
                    record.applied = self.digest
                    record.save()
            if record.fleet:
                from penstock.appliance import fleet

                with self.problems.collect("fleet"):
                    fleet.resume(record.fleet, record.iops, self.progress)

    def _target_listens(self) -> bool:
        return processes.accepts_connections(self.target.rpc_socket)
