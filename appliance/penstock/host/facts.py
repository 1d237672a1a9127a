"""What this host offers to guests, and the choices that follow: KVM or TCG, hugepages, cores.

Nothing here changes the host. If it cannot meet a plan's demand, the error gives the fix.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from penstock.errors import PenstockError
from penstock.util import units

Accel = Literal["kvm", "tcg"]

KVM_DEVICE = Path("/dev/kvm")
HUGEPAGE_BYTES = 2 * units.MIB
HUGEPAGE_POOL = Path("/sys/kernel/mm/hugepages/hugepages-2048kB")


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


def _hugepage_count(name: str, pool: Path | None = None) -> int:
    file = (pool or HUGEPAGE_POOL) / f"{name}_hugepages"
    return int(file.read_text()) if file.exists() else 0


def free_hugepage_bytes() -> int:
    """The size of the 2 MiB hugepages that are neither in use nor reserved by a mapping."""
    return (_hugepage_count("free") - _hugepage_count("resv")) * HUGEPAGE_BYTES


def other_hugepages() -> str:
    """The host's hugepages of sizes other than 2 MiB in words, or "" if it has none."""
    found = []
    for pool in sorted(HUGEPAGE_POOL.parent.glob("hugepages-*kB")):
        if pool != HUGEPAGE_POOL and (count := _hugepage_count("nr", pool)):
            size = units.format_size(int(pool.name.split("-")[1][:-2]) * units.KIB)
            free = _hugepage_count("free", pool) - _hugepage_count("resv", pool)
            found.append(f"{free} of {units.plural(count, 'page')} of {size} free")
    return ", ".join(found)


def hugepage_fix(needed_bytes: int) -> str:
    """The command that adds hugepages until this many bytes of them are free."""
    missing = -((free_hugepage_bytes() - needed_bytes) // HUGEPAGE_BYTES)
    count = _hugepage_count("nr") + missing
    if _proc_field("meminfo", "Hugepagesize") == "2048 kB":
        return f"sudo sysctl vm.nr_hugepages={count}"
    # The sysctl counts pages of the default size, which is 1 GiB on such a host.
    return f"echo {count} | sudo tee {HUGEPAGE_POOL}/nr_hugepages"


def choose_hugepages(wanted: Literal["auto", "hugepages", "memfd"], needed_bytes: int) -> bool:
    """Whether guests with this much memory in total get hugepages. Otherwise they get memfd."""
    free_bytes, needed = free_hugepage_bytes(), units.format_size(needed_bytes)
    if wanted != "memfd" and free_bytes >= needed_bytes:
        return True
    if wanted == "hugepages":
        others = other_hugepages()
        unusable = f" in 2 MiB pages (a fleet cannot use the {others})" if others else ""
        raise PenstockError(
            f"too few hugepages: the guests need {needed} and {units.format_size(free_bytes)} "
            f"are free{unusable}; run `{hugepage_fix(needed_bytes)}`, "
            'or set memory_backing to "auto"'
        )
    if needed_bytes > (available := available_memory_bytes()):
        raise PenstockError(
            f"too little memory: the guests need {needed} and {units.format_size(available)} "
            "are available; use fewer or smaller guests"
        )
    return False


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


def pin_vcpus(
    cores: Sequence[int], target_cores: Sequence[int], vms: int, vcpus: int
) -> list[list[int]]:
    """A host core for each vCPU of each guest, assigned round-robin.

    Guests avoid the target's cores, unless they need more cores and fewer than two others are left.
    """
    candidates = [core for core in cores if core not in target_cores]
    if len(candidates) < min(2, vms * vcpus):
        candidates += [core for core in cores if core in target_cores]
    return [
        [candidates[(vm * vcpus + n) % len(candidates)] for n in range(vcpus)] for vm in range(vms)
    ]
