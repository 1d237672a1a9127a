"""Checks whether this host can run a fleet, and says how to fix what it cannot.

A "fail" stops the demo. A "warn" only costs speed or a feature. Nothing is changed.
"""

import os
import pwd
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from penstock import host, hypervisor, images, paths, plans, processes, units
from penstock.errors import PenstockError

# Programs, by the Debian package that has them.
_FLEET_TOOLS = {"qemu-img": "qemu-utils", "mkfs.vfat": "dosfstools", "mcopy": "mtools"}
_IMAGE_TOOLS = {"mmdebstrap": "mmdebstrap", "fakeroot": "fakeroot", "mke2fs": "e2fsprogs"}


@dataclass(frozen=True)
class Check:
    """One finding."""

    name: str
    status: Literal["ok", "warn", "fail"]
    detail: str
    fix: str = ""


def examine(uri: str | None = None) -> list[Check]:
    """Run every check."""
    return [
        _kvm(),
        _hugepages(),
        _iommu(),
        _penstockd(),
        _libvirt(hypervisor.users_uri(uri)),
        _program("QEMU", "qemu-system-x86_64", "qemu-system-x86"),
        _program("fio", "fio", "fio"),
        _tools("fleet tools", _FLEET_TOOLS),
        _image(),
        _permissions(),
    ]


def _kvm() -> Check:
    if obstacle := host.kvm_obstacle():
        return Check("KVM", "warn", f"{obstacle.cause}, so guests are emulated", obstacle.fix)
    return Check("KVM", "ok", "usable")


def _hugepages() -> Check:
    demo = plans.load(plans.DEMO).fleet
    needed_bytes, free_bytes = demo.vms * demo.memory, host.free_hugepage_bytes()
    free = f"{units.format_size(free_bytes)} free"
    if free_bytes >= needed_bytes:
        return Check("hugepages", "ok", free)
    detail = f"{free} of the demo's {units.format_size(needed_bytes)}, so guests use shared memfd"
    return Check("hugepages", "warn", detail, host.hugepage_fix(needed_bytes))


def _iommu() -> Check:
    if groups := list(Path("/sys/kernel/iommu_groups").glob("*")):
        return Check("IOMMU", "ok", f"{len(groups)} groups")
    return Check(
        "IOMMU",
        "warn",
        "off; only drives handed to VFIO need it",
        "turn on VT-d or AMD-Vi in the firmware, and boot with intel_iommu=on iommu=pt",
    )


def _penstockd() -> Check:
    try:
        return Check("penstockd", "ok", str(processes.find_own_program("penstockd")))
    except PenstockError as error:
        cause, _, fix = str(error).partition("; ")
        return Check("penstockd", "fail", cause, fix or "correct or unset $PENSTOCKD")


def _libvirt(uri: str | None) -> Check:
    if uri is None:
        return _program("libvirt", "libvirtd", "libvirt-daemon libvirt-daemon-driver-qemu")
    try:
        with closing(hypervisor.connect(uri)) as connection:
            version = hypervisor.format_version(connection.getLibVersion())
    except PenstockError as error:
        fix = "start libvirtd and join the libvirt group, or name no URI to get a private libvirtd"
        return Check("libvirt", "fail", str(error), fix)
    return Check("libvirt", "ok", f"{version} at {uri}")


def _program(name: str, program: str, packages: str) -> Check:
    try:
        return Check(name, "ok", processes.run(program, "--version").partition("\n")[0])
    except PenstockError:
        return Check(name, "fail", f"{program} does not run", f"sudo apt-get install {packages}")


def _tools(name: str, tools: dict[str, str]) -> Check:
    if missing := [tool for tool in tools if not processes.find_program(tool)]:
        fix = "sudo apt-get install " + " ".join(tools[tool] for tool in missing)
        return Check(name, "fail", "missing " + ", ".join(missing), fix)
    return Check(name, "ok", ", ".join(tools))


def _image() -> Check:
    name = "guest image"
    if processes.find_program("fio") and (image := images.cached()).exists():
        return Check(name, "ok", str(image.folder))
    if (tools := _tools(name, _IMAGE_TOOLS)).status != "ok":
        return tools
    if os.geteuid() != 0 and not _has_subordinate_ids():
        fix = (
            "sudo apt-get install uidmap && "
            "sudo usermod --add-subuids 100000-165535 --add-subgids 100000-165535 $USER"
        )
        return Check(name, "fail", "building it without root needs subordinate user ids", fix)
    return Check(name, "warn", "not built yet; the first fleet builds it", "penstock image")


def _has_subordinate_ids() -> bool:
    file = Path("/etc/subuid")
    if not file.exists() or not processes.find_program("newuidmap"):
        return False
    owners = {line.partition(":")[0] for line in file.read_text().splitlines()}
    return bool(owners & {str(os.geteuid()), pwd.getpwuid(os.geteuid()).pw_name})


def _permissions() -> Check:
    for cause, fix in _permission_problems():
        return Check("permissions", "fail", cause, fix)
    return Check("permissions", "ok", f"fleets go in {paths.state_dir()}")


def _permission_problems() -> Iterator[tuple[str, str]]:
    cache = paths.cache_dir()
    if not os.access(next(each for each in (cache, *cache.parents) if each.exists()), os.W_OK):
        yield f"you may not write to {cache}", "set $PENSTOCK_CACHE_DIR to a folder of yours"
    try:
        state = paths.state_dir()
    except (PenstockError, OSError) as error:
        yield str(error), "set $PENSTOCK_STATE_DIR to a folder of yours"
        return
    if os.geteuid() == 0 and (closed := paths.closed_to_others(state)):
        yield f"QEMU's user may not enter {closed}", "set $PENSTOCK_STATE_DIR to a folder elsewhere"
