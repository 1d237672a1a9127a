"""Sets up LIO, the kernel's SCSI target, with a backstore and a vhost target for each disk.

Every name in configfs derives from the fleet's id, so clean-up finds the fleet's objects and no
others. The host's saved LIO configuration is neither read nor written.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from penstock.errors import kernel_refusal
from penstock.util import processes
from penstock.vm.fleet_state import Slice

MODULES = ("vhost_scsi", "target_core_iblock")
_CONFIGFS = Path("/sys/kernel/config")
FABRIC = _CONFIGFS / "target" / "vhost"
_PAGE_BYTES = 4096


def load() -> None:
    """Load the modules, and mount configfs if it is not mounted."""
    for module in MODULES:
        processes.load_module(module)
    if not os.path.ismount(_CONFIGFS):
        processes.run("mount", "-t", "configfs", "configfs", _CONFIGFS)


@dataclass(frozen=True)
class Export:
    """The LIO objects of one disk."""

    fleet_id: str
    index: int
    part: Slice

    @property
    def wwpn(self) -> str:
        return f"naa.5{self.fleet_id[:11]}{self.index:04x}"

    @property
    def _store(self) -> Path:
        adapter = f"{'iblock' if self.part.source else 'rd_mcp'}_{int(self.fleet_id[:7], 16)}"
        return FABRIC.parent / "core" / adapter / f"penstock-{self.fleet_id[:8]}-{self.index}"

    @property
    def _lun(self) -> Path:
        return FABRIC / self.wwpn / "tpgt_1" / "lun" / "lun_0"

    def create(self, device: Path | None, serial: str) -> None:
        """Serve a block device, or without one a RAM disk or a null disk."""
        store, lun = self._store, self._lun
        pages, is_null = self.part.size_bytes // _PAGE_BYTES, self.part.backend == "null"
        with kernel_refusal(f"LIO: cannot set up {self.wwpn}"):
            store.mkdir(parents=True)
            (store / "control").write_text(
                f"udev_path={device}" if device else f"rd_pages={pages},rd_nullio={int(is_null)}"
            )
            (store / "enable").write_text("1")
            (store / "wwn/vpd_unit_serial").write_text(serial)
            if not device:
                (store / "attrib/block_size").write_text(str(self.part.block_size))
            portal = lun.parents[1]
            portal.mkdir(parents=True)
            (portal / "nexus").write_text(self.wwpn.replace("naa.5", "naa.6"))
            lun.mkdir()
            (lun / "disk").symlink_to(store)

    def commands(self) -> int:
        """Count the SCSI commands of every kind that the disk has received."""
        return int((self._store / "statistics/scsi_lu/num_cmds").read_text())

    def remove(self) -> None:
        """Undo as much of `create` as was done."""
        lun = self._lun
        with kernel_refusal(f"LIO: cannot remove {self.wwpn}"):
            (lun / "disk").unlink(missing_ok=True)
            for folder in (lun, lun.parents[1], lun.parents[2], self._store):
                with suppress(FileNotFoundError):
                    folder.rmdir()
        remove_if_empty(self._store.parent)


def remove_if_empty(folder: Path) -> None:
    """Remove an object, unless it holds others."""
    with suppress(OSError):
        folder.rmdir()
