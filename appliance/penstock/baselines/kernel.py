"""The kernel's vhost-scsi: LIO, its SCSI target, serves a partition or a loop device to each guest.

Its workers, one or more for each guest, are confined to the target's cores. Every name in configfs
derives from the fleet's id, so clean-up finds the fleet's objects and no others. The host's saved
LIO configuration is neither read nor written.
"""

import os
import platform
import re
import xml.etree.ElementTree as ET
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from penstock.baselines import common, slices
from penstock.errors import PenstockError, kernel_refusal
from penstock.host import cgroups
from penstock.host.facts import Obstacle
from penstock.specs import FleetSpec, TargetSpec
from penstock.util import processes
from penstock.util.daemons import Daemon
from penstock.vm import domains
from penstock.vm.emulators import Qemu
from penstock.vm.fleet_state import FleetState, Member, Slice
from penstock.vm.guests import Guest

_SYSTEM_SOCKETS = ("/run/libvirt/libvirt-sock", "/run/libvirt/virtqemud-sock")
_FIRST_WITH_WORKERS_IN_QEMU = (6, 4)

MODULES = ("vhost_scsi", "target_core_iblock")
_CONFIGFS = Path("/sys/kernel/config")
FABRIC = _CONFIGFS / "target" / "vhost"
_PAGE_BYTES = 4096


def _load_lio() -> None:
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
        _remove_if_empty(self._store.parent)


def _remove_if_empty(folder: Path) -> None:
    """Remove an object, unless it holds others."""
    with suppress(OSError):
        folder.rmdir()


class KernelVhostScsi(common.Baseline):
    """The stack kernel/vhost-scsi."""

    # Only root may open /dev/vhost-scsi, and a private libvirt never runs as root.
    default_uri = "qemu:///system"

    def obstacle(self, target_spec: TargetSpec) -> Obstacle | None:
        for module in MODULES:
            if not processes.has_module(module):
                return Obstacle(
                    f"this kernel has no {module} module",
                    "use a distribution's kernel, or the appliance",
                )
        if os.geteuid() != 0:
            return Obstacle("only root may set LIO up", "run as root")
        if not any(Path(socket).exists() for socket in _SYSTEM_SOCKETS):
            return Obstacle(
                "it needs the system's libvirt, which does not run",
                "sudo apt install libvirt-daemon-system",
            )
        if not _workers_are_in_qemu():
            return cgroups.obstacle()
        if target_spec.cpu_limit:
            return Obstacle("since Linux 6.4 its workers are threads of QEMU", "remove cpu_limit")
        return None

    def serve(self, state: FleetState, spec: FleetSpec, target_spec: TargetSpec) -> None:
        _load_lio()
        state.made_lio_fabric = not FABRIC.exists()
        common.cut_slices(state, spec, target_spec)
        for source, on_drive in groupby(_exports(state).items(), lambda it: it[1].part.source):
            exports = dict(on_drive)
            parts = [export.part for export in exports.values()]
            devices = slices.make_all(parts, state.save) if source else None
            for index, (disk, export) in enumerate(exports.items()):
                export.create(devices[index] if devices else None, disk)

    def add_disk(
        self, domain: ET.Element, state: FleetState, member: Member, qemu_uid: int, qemu: Qemu
    ) -> None:
        domains.add_kernel_disk(domain, _exports(state)[member.disk].wwpn)

    def confine(self, state: FleetState, guests: Sequence[Guest], percent: float | None) -> None:
        workers = {
            worker: state.cores_for(member)
            for member, guest in zip(state.members, guests, strict=True)
            for worker in _workers_of(guest)
        }
        state.workers = [Daemon.of(worker) for worker in workers]
        state.save()
        if not _workers_are_in_qemu():  # Under cgroup v2 a thread cannot leave its process's group.
            cgroups.confine(state.cgroup, list(workers), state.target_cores, percent)
        for worker, cores in workers.items():
            os.sched_setaffinity(worker, cores)

    def served_ios(self, state: FleetState, guests: Sequence[Guest]) -> dict[str, int]:
        return {disk: export.commands() for disk, export in _exports(state).items()}

    def versions(self, state: FleetState) -> dict[str, str]:
        return {"vhost-scsi": f"Linux {platform.release()}"}

    def remove(self, state: FleetState) -> None:
        for export in _exports(state).values():
            export.remove()
            slices.remove(export.part)
        if state.made_lio_fabric:
            _remove_if_empty(FABRIC)


def _exports(state: FleetState) -> dict[str, Export]:
    return {
        disk: Export(state.id, index, part)
        for index, (disk, part) in enumerate(state.slices.items())
    }


def _workers_are_in_qemu() -> bool:
    version = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    return version >= _FIRST_WITH_WORKERS_IN_QEMU


def _workers_of(guest: Guest) -> list[int]:
    """Find the vhost worker threads, which the kernel names after the pid of a guest's QEMU."""
    vcpu = common.ask_qemu(guest, "query-cpus-fast")[0]["thread-id"]
    pid = re.findall(r"^Tgid:\s*(\d+)", Path(f"/proc/{vcpu}/status").read_text(), re.MULTILINE)[0]
    if _workers_are_in_qemu():
        candidates = [task.name for task in Path(f"/proc/{pid}/task").iterdir()]
    else:
        # Any process can take such a name, so look only among the children of kthreadd.
        candidates = Path("/proc/2/task/2/children").read_text().split()
    found = []
    for thread in candidates:
        with suppress(OSError):
            if Path("/proc", thread, "comm").read_text() == f"vhost-{pid}\n":
                found.append(int(thread))
    if not found:
        raise PenstockError(f"cannot find the vhost worker of {guest.name}, so cannot confine it")
    return found
