"""The fleet of the user data. It is created once, and started and limited again at each boot."""

import os
import shutil

from penstock.appliance.config import ApplianceFleetSpec
from penstock.fleets import lifecycle
from penstock.specs import TargetSpec
from penstock.target import Target
from penstock.util import paths
from penstock.util.progress import Progress
from penstock.vm import fleet_state, guest_limits, guests, hypervisor

URI = "qemu:///system"
_BOOT_TIMEOUT_S = 1800


def make(target: Target, spec: ApplianceFleetSpec, progress: Progress) -> None:
    """Bring the fleet up unless it exists, after removing what an interrupted attempt left."""
    lifecycle.sweep(progress)
    if spec.name in fleet_state.load_all():
        return
    shutil.rmtree(paths.state_dir() / spec.name, ignore_errors=True)
    target_spec = TargetSpec(rpc_socket=target.rpc_socket, bdev=spec.bdev)
    lifecycle.up(spec.name, spec, target_spec, uri=URI, progress=progress).connection.close()
    os.sync()


def resume(name: str, iops: int | None, progress: Progress) -> None:
    """Start the guests that are off, and set each one's limit. A deleted fleet stays deleted."""
    if not (state := fleet_state.load_all().get(name)):
        return
    with hypervisor.explained("cannot start its guests"):
        members = lifecycle.attach(state).guests
        if off := [guest for guest in members if not guest.domain.isActive()]:
            guests.boot(off, timeout_s=_BOOT_TIMEOUT_S, progress=progress)
        for guest, member in zip(members, state.members, strict=True):
            guest_limits.set_iops_limit(guest, guest.find_disk(member.disk), iops)
