"""The kernel's vhost-scsi: LIO serves a partition or a loop device to each guest.

Its workers, one or more for each guest, are confined to the target's cores.
"""

import os
import platform
import re
import xml.etree.ElementTree as ET
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from penstock.baselines import common, lio, slices
from penstock.errors import PenstockError
from penstock.host import cgroups
from penstock.host.facts import Obstacle
from penstock.specs import FleetSpec, TargetSpec
from penstock.util import processes
from penstock.util.daemons import Daemon
from penstock.vm import domains
from penstock.vm.emulators import Qemu
from penstock.vm.fleet_state import FleetState, Member
from penstock.vm.guests import Guest

_SYSTEM_SOCKETS = ("/run/libvirt/libvirt-sock", "/run/libvirt/virtqemud-sock")
_FIRST_WITH_WORKERS_IN_QEMU = (6, 4)


class KernelVhostScsi(common.Baseline):
    """The stack kernel/vhost-scsi."""

    # Only root may open /dev/vhost-scsi, and a private libvirt never runs as root.
    default_uri = "qemu:///system"

    def obstacle(self, target_spec: TargetSpec) -> Obstacle | None:
        for module in lio.MODULES:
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
        lio.load()
        state.made_lio_fabric = not lio.FABRIC.exists()
        common.cut_slices(state, spec, target_spec)
        parts = list(state.slices.values())
        devices = slices.make_all(parts, state.save) if parts[0].source else None
        for index, (disk, export) in enumerate(_exports(state).items()):
            export.create(devices[index] if devices else None, disk)

    def add_disk(
        self, domain: ET.Element, state: FleetState, member: Member, qemu_uid: int, qemu: Qemu
    ) -> None:
        domains.add_kernel_disk(domain, _exports(state)[member.disk].wwpn)

    def confine(self, state: FleetState, guests: Sequence[Guest], percent: float | None) -> None:
        workers = [worker for guest in guests for worker in _workers_of(guest)]
        state.workers = [Daemon.of(worker) for worker in workers]
        state.save()
        if _workers_are_in_qemu():
            # Under cgroup v2 a thread cannot leave its process's group.
            for worker in workers:
                os.sched_setaffinity(worker, state.target_cores)
        else:
            cgroups.confine(state.cgroup, workers, state.target_cores, percent)

    def served_ios(self, state: FleetState, guests: Sequence[Guest]) -> dict[str, int]:
        return {disk: export.commands() for disk, export in _exports(state).items()}

    def versions(self, state: FleetState) -> dict[str, str]:
        return {"vhost-scsi": f"Linux {platform.release()}"}

    def remove(self, state: FleetState) -> None:
        for export in _exports(state).values():
            export.remove()
            slices.remove(export.part)
        if state.made_lio_fabric:
            lio.remove_if_empty(lio.FABRIC)


def _exports(state: FleetState) -> dict[str, lio.Export]:
    return {
        disk: lio.Export(state.id, index, part)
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
