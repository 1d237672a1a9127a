"""Sets up a target with many disks, as `penstock disk create` makes them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from penstock.target import Target
from penstock.util.units import GIB, MIB

DISK_BYTES = 16 * MIB
POOL = "tank"
# With one queue each, 1,000 connected disks fit the usual limit of 20,000 descriptors.
ONE_QUEUE = ("--vcpus", "1")


@dataclass(frozen=True)
class Disks:
    """A target's disks: in one pool in `folder`, or each on a file of its own there."""

    client: Target
    folder: Path
    layout: Literal["pool", "files"]

    def populate(self, count: int) -> list[Path]:
        """Make the pool, if there is to be one, and this many disks. Return their sockets."""
        if self.layout == "pool":
            path, size_bytes = self.folder / POOL, count * DISK_BYTES + GIB
            self.client.call("penstock_pool_create", name=POOL, path=path, size_bytes=size_bytes)
        return [self.create(f"d{number}") for number in range(count)]

    def create(self, name: str) -> Path:
        """Make a disk, and return its socket."""
        place = {"pool": POOL} if self.layout == "pool" else {"path": self.folder / f"{name}.img"}
        disk = self.client.call("penstock_disk_create", name=name, size_bytes=DISK_BYTES, **place)
        return Path(disk["socket"])
