"""QEMU's own virtio-blk: each guest's QEMU serves its slice, from an I/O thread of its own."""

import os
import pwd
import xml.etree.ElementTree as ET
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from penstock.baselines import common
from penstock.errors import PenstockError
from penstock.host.facts import Obstacle
from penstock.specs import FleetSpec, TargetSpec
from penstock.util import processes
from penstock.util.daemons import Daemon
from penstock.vm import domains, hypervisor
from penstock.vm.emulators import Qemu
from penstock.vm.fleet_state import FleetState, Member
from penstock.vm.guests import Guest

_AIO_EVENTS_PER_QEMU = 1024


class QemuVirtioBlk(common.Baseline):
    """The stack qemu/virtio-blk."""

    def obstacle(self, target_spec: TargetSpec) -> Obstacle | None:
        if target_spec.cpu_limit:
            return Obstacle("its I/O threads share their cgroups with vCPUs", "remove cpu_limit")
        return common.NO_MALLOC if target_spec.backend == "malloc" else None

    def serve(self, state: FleetState, spec: FleetSpec, target_spec: TargetSpec) -> None:
        if target_spec.backend == "aio":
            _check_aio_events(spec.vms)
        if state.uri == hypervisor.private_uri(state.folder):
            for path in target_spec.path:
                _check_open_to_private_qemu(path)
        common.cut_slices(state, spec, target_spec)

    def add_disk(
        self, domain: ET.Element, state: FleetState, member: Member, qemu_uid: int, qemu: Qemu
    ) -> None:
        part = state.slices[member.disk]
        if part.source and part.source.parent == state.folder.resolve():
            common.grant(part.source, qemu_uid)
        domains.add_qemu_disk(domain, part, member.serial, state.cores_for(member))

    def confine(self, state: FleetState, guests: Sequence[Guest], percent: float | None) -> None:
        # libvirt has already pinned the I/O threads, so we only record them.
        state.workers = [
            Daemon.of(thread["thread-id"])
            for guest in guests
            for thread in common.ask_qemu(guest, "query-iothreads")
        ]
        state.save()

    def served_ios(self, state: FleetState, guests: Sequence[Guest]) -> dict[str, int]:
        counts = dict.fromkeys(state.slices, 0)
        for member, guest in zip(state.members, guests, strict=True):
            with suppress(PenstockError):  # A guest that has ended has no counters.
                counts[member.disk] = sum(
                    device["stats"]["rd_operations"] + device["stats"]["wr_operations"]
                    for device in common.ask_qemu(guest, "query-blockstats")
                    if domains.QEMU_DISK_ALIAS in device.get("qdev", "")
                )
        return counts


def _check_aio_events(vms: int) -> None:
    # A QEMU that gets no aio events falls back to a thread pool, and says so only in its log.
    used, most = (int(Path("/proc/sys/fs", name).read_text()) for name in ("aio-nr", "aio-max-nr"))
    if (needed := used + vms * _AIO_EVENTS_PER_QEMU) > most:
        raise PenstockError(
            f"{vms} QEMUs need more aio events than this host allows; "
            f'run `sudo sysctl fs.aio-max-nr={needed}`, or set backend to "uring"'
        )


def _check_open_to_private_qemu(path: Path) -> None:
    if os.geteuid() != 0:
        return
    user = pwd.getpwnam("nobody")
    probe = ["sh", "-c", 'test -r "$1" && test -w "$1"', "sh", str(path.absolute())]
    if processes.capture(probe, user=user.pw_uid, group=user.pw_gid, extra_groups=[]).returncode:
        raise PenstockError(
            f"a private libvirt runs QEMU as nobody, who may not write {path}; "
            "pass --connect qemu:///system, or give nobody access with setfacl"
        )
