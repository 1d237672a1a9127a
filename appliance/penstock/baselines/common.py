"""The interface that every baseline implements, and the code that several of them share."""

import json
import os
import subprocess
import xml.etree.ElementTree as ET
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import libvirt_qemu

from penstock.host import cgroups
from penstock.host.facts import Obstacle
from penstock.specs import FleetSpec, TargetSpec
from penstock.util import processes
from penstock.util.daemons import Daemon
from penstock.vm import domains, fleet_storage, hypervisor
from penstock.vm.emulators import Qemu
from penstock.vm.fleet_state import FleetState, Member, Slice
from penstock.vm.guests import Guest

START_TIMEOUT_S = 60
NO_MALLOC = Obstacle("QEMU has no malloc backend", "use null, or a `path` in /dev/shm")


class Baseline(ABC):
    """A fleet calls these methods in order. Each saves a change in `state` before making it."""

    default_uri: str | None = None
    """The libvirt to use if the user names none. With None, the fleet starts a private one."""

    @abstractmethod
    def obstacle(self, target_spec: TargetSpec) -> Obstacle | None:
        """Say why the baseline cannot run on this host, if it cannot."""

    @abstractmethod
    def serve(self, state: FleetState, spec: FleetSpec, target_spec: TargetSpec) -> None:
        """Make every guest's disk."""

    @abstractmethod
    def add_disk(
        self, domain: ET.Element, state: FleetState, member: Member, qemu_uid: int, qemu: Qemu
    ) -> None:
        """Put a guest's disk in its definition, and let its QEMU reach it."""

    @abstractmethod
    def confine(self, state: FleetState, guests: Sequence[Guest], percent: float | None) -> None:
        """Confine the baseline to the target's cores and CPU limit, once the guests run."""

    def served_ios(self, state: FleetState, guests: Sequence[Guest]) -> dict[str, int] | None:
        """The requests served so far, by disk, or None if the baseline does not count them."""
        return None

    def versions(self, state: FleetState) -> dict[str, str]:
        """The baseline's version, under its name. Every report already has QEMU's."""
        return {}

    def additions(self, state: FleetState) -> list[str]:
        """List what the user has added that `remove` would destroy."""
        return []

    def remove(self, state: FleetState) -> None:
        """Undo as much of `serve` as was done. The guests have already stopped."""
        if state.baseline:
            state.baseline.stop()


class VhostUserBaseline(Baseline):
    """A baseline that is one daemon, with a vhost-user socket for each disk."""

    def add_disk(
        self, domain: ET.Element, state: FleetState, member: Member, qemu_uid: int, qemu: Qemu
    ) -> None:
        socket = socket_dir(state) / member.disk
        grant(socket, qemu_uid)
        domains.add_disk(domain, "scsi" if "scsi" in member.stack else "blk", socket, qemu=qemu)

    def confine(self, state: FleetState, guests: Sequence[Guest], percent: float | None) -> None:
        assert state.baseline
        if percent:
            cgroups.confine(state.cgroup, state.baseline.pid, state.target_cores, percent)

    def spawn(
        self, state: FleetState, command: processes.Command, env: Mapping[str, str] | None = None
    ) -> subprocess.Popen[bytes]:
        """Start the daemon, and record it in the fleet's state."""
        socket_dir(state).mkdir()
        socket_dir(state).chmod(0o755)
        with processes.uninterrupted():
            process = processes.spawn(command, state.baseline_log, env=env)
            state.baseline = Daemon.of(process.pid)
            state.save()
        return process


def socket_dir(state: FleetState) -> Path:
    """The folder of a daemon's vhost-user sockets."""
    return state.folder / "vhost"


def grant(file: Path, uid: int) -> None:
    """Let QEMU's user open a file or socket that we made, and keep other users out."""
    file.chmod(0o600)
    if os.geteuid() == 0:
        os.chown(file, uid, -1)
    elif uid not in (0, os.geteuid()):
        processes.add_acl(file, f"user:{uid}:rw")


def cut_slices(state: FleetState, spec: FleetSpec, target_spec: TargetSpec) -> None:
    """Divide the drives into a slice for each guest, and record the slices in `state`."""
    sources = fleet_storage.sources(state, spec, target_spec)
    for index, _, members in fleet_storage.by_drive(state, spec, len(sources)):
        source = sources[index]
        for position, member in enumerate(members):
            state.slices[member.disk] = Slice(
                source=source.resolve() if isinstance(source, Path) else None,
                offset_bytes=position * spec.disk_size,
                size_bytes=spec.disk_size,
                block_size=target_spec.block_size,
                backend=target_spec.backend,
            )
    state.save()


def set_affinity(pid: int, cores: Sequence[int]) -> None:
    """Keep every thread of a process on these cores. It needs no privilege."""
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


def ask_qemu(guest: Guest, command: str) -> Any:
    """Send a QMP query to a guest's QEMU, and return the answer."""
    with hypervisor.explained(f"the QEMU of {guest.name} failed {command}"):
        reply = libvirt_qemu.qemuMonitorCommand(guest.domain, json.dumps({"execute": command}), 0)
    return json.loads(reply)["return"]
