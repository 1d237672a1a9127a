"""What this host offers to guests, and the choices that follow, such as KVM or TCG.

Nothing here changes the host. If it cannot meet a plan's demand, the error gives the fix.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from penstock.errors import PenstockError
from penstock.util import units

Accel = Literal["kvm", "tcg"]

KVM_DEVICE = Path("/dev/kvm")
HUGEPAGE_BYTES = 2 * units.MIB
HUGEPAGE_POOL = Path("/sys/kernel/mm/hugepages/hugepages-2048kB")
_NODES = Path("/sys/devices/system/node")


def _proc_field(file: str, name: str) -> str:
    match = re.search(rf"^{name}\s*:\s*(.*)$", Path("/proc", file).read_text(), re.MULTILINE)
    return match[1] if match else ""


def cpu_model() -> str:
    return _proc_field("cpuinfo", "model name")


def tsc_khz() -> int | None:
    """The rate of the processor's time stamp counter, if it has a constant one."""
    if "constant_tsc" not in _proc_field("cpuinfo", "flags").split():
        return None
    # Linux derives BogoMIPS from the TSC's rate, and exposes the rate nowhere else.
    return round(float(_proc_field("cpuinfo", "bogomips") or 0) * 500) or None


def available_memory_bytes() -> int:
    """The memory that can be allocated without swapping."""
    return int(_proc_field("meminfo", "MemAvailable").split()[0]) * units.KIB


@dataclass(frozen=True)
class Obstacle:
    """Why something cannot be used, and what to do about it."""

    cause: str
    fix: str


def kvm_obstacle() -> Obstacle | None:
    """Why this user cannot use KVM, or None if they can."""
    if not {"vmx", "svm"} & set(_proc_field("cpuinfo", "flags").split()):
        return Obstacle(
            "the CPU shows neither vmx nor svm",
            "turn on VT-x or AMD-V in the firmware, or nested virtualisation in the hypervisor",
        )
    if not KVM_DEVICE.exists():
        return Obstacle(f"{KVM_DEVICE} is missing", "sudo modprobe kvm_intel (or kvm_amd)")
    if not os.access(KVM_DEVICE, os.R_OK | os.W_OK):
        return Obstacle(
            f"you may not open {KVM_DEVICE}", "sudo usermod -aG kvm $USER, then log in again"
        )
    return None


def choose_accel(wanted: Literal["auto", "kvm", "tcg"]) -> Accel:
    """KVM if it works and TCG was not asked for, or else TCG."""
    obstacle = kvm_obstacle()
    if wanted == "kvm" and obstacle:
        raise PenstockError(
            f'accel is "kvm", but {obstacle.cause}; {obstacle.fix}, or set accel to "auto"'
        )
    return "tcg" if obstacle or wanted == "tcg" else "kvm"


def _pool(page_bytes: int, node: int | None = None) -> Path:
    folder = HUGEPAGE_POOL.parent if node is None else _NODES / f"node{node}/hugepages"
    return folder / f"hugepages-{page_bytes // units.KIB}kB"


def _hugepage_count(name: str, pool: Path) -> int:
    file = pool / f"{name}_hugepages"
    return int(file.read_text()) if file.exists() else 0


def free_hugepage_bytes(page_bytes: int = HUGEPAGE_BYTES) -> int:
    """The size of the hugepages that are neither in use nor reserved by a mapping."""
    pool = _pool(page_bytes)
    return (_hugepage_count("free", pool) - _hugepage_count("resv", pool)) * page_bytes


def other_hugepages(page_bytes: int = HUGEPAGE_BYTES) -> str:
    """The host's hugepages of other sizes than this in words, or "" if it has none."""
    found = []
    for pool in sorted(HUGEPAGE_POOL.parent.glob("hugepages-*kB")):
        if pool != _pool(page_bytes) and (count := _hugepage_count("nr", pool)):
            size = units.format_size(int(pool.name.split("-")[1][:-2]) * units.KIB)
            free = _hugepage_count("free", pool) - _hugepage_count("resv", pool)
            found.append(f"{free} of {units.plural(count, 'page')} of {size} free")
    return ", ".join(found)


def hugepage_fix(
    missing_bytes: int, page_bytes: int = HUGEPAGE_BYTES, node: int | None = None
) -> str:
    """The command that adds this much in hugepages, to a node or to the host."""
    pool = _pool(page_bytes, node)
    count = _hugepage_count("nr", pool) - (-missing_bytes // page_bytes)
    # The sysctl counts pages of the default size, and spreads them over all nodes.
    if node is None and _proc_field("meminfo", "Hugepagesize") == f"{page_bytes // units.KIB} kB":
        return f"sudo sysctl vm.nr_hugepages={count}"
    return f"echo {count} | sudo tee {pool}/nr_hugepages"


def usable_cores() -> list[int]:
    """The cores that this process may run on."""
    return sorted(os.sched_getaffinity(0))


def choose_target_cores(count: int) -> list[int]:
    """The first `count` usable cores, on which the target runs."""
    cores = usable_cores()
    if count > len(cores):
        raise PenstockError(
            f"the target is to have {count} cores, but this host has {len(cores)}; lower `cores`"
        )
    return cores[:count]
