"""The checks of `penstock doctor`: of this host, and of a running target's pools and disks.

Each says how to fix what it finds. A "fail" stops the demo or endangers data. A "warn" only costs
speed or a feature. Only `reserve_hugepages` changes anything.
"""

import os
import pwd
import resource
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from penstock.errors import PenstockError
from penstock.host import facts, hugepages, nvme, pci
from penstock.monitor import health, readings, top
from penstock.monitor.health import Check
from penstock.monitor.readings import Reading
from penstock.plans import loader
from penstock.storage import qos
from penstock.storage.disks import Disk
from penstock.target import Target
from penstock.util import paths, processes, units
from penstock.vm import guest_image, host_policy, hypervisor
from penstock.vm.emulators import FIRST_TO_RECONNECT_SCSI, Qemu

# Programs, by the Debian package that has them.
_FLEET_TOOLS = {"qemu-img": "qemu-utils", "mkfs.vfat": "dosfstools", "mcopy": "mtools"}
_IMAGE_TOOLS = {"mmdebstrap": "mmdebstrap", "fakeroot": "fakeroot", "mke2fs": "e2fsprogs"}


def examine_host(uri: str | None = None) -> list[Check]:
    qemu = _program("QEMU", "qemu-system-x86_64", "qemu-system-x86")
    return [
        _kvm(),
        _hugepages(),
        check_iommu(),
        *check_drive_power(),
        _penstockd(),
        _libvirt(hypervisor.users_uri(uri)),
        *check_host_policy(),
        qemu,
        *([check_reconnect(qemu.detail)] if qemu.status == "ok" else []),
        _program("fio", "fio", "fio"),
        _tools("fleet tools", _FLEET_TOOLS),
        _image(),
        _permissions(),
    ]


def reserve_hugepages(node_bytes: int | None = None, *, root: Path = nvme.ROOT) -> list[Check]:
    """Reserve hugepages on each NUMA node. Getting less than was asked for is a "fail"."""
    checks = []
    for each in hugepages.reserve(node_bytes, root=root):
        check = partial(Check, f"node {each.node}")
        before, wanted, got = map(
            units.format_size, (each.before_bytes, each.wanted_bytes, each.reserved_bytes)
        )
        if each.reserved_bytes < each.wanted_bytes:
            fix = "free some memory, or reserve them at boot with hugepages=COUNT"
            checks.append(check("fail", f"got {got} of {wanted} of hugepages", fix))
        elif each.reserved_bytes == each.before_bytes:
            checks.append(check("ok", f"has {got} of hugepages already"))
        else:
            checks.append(check("ok", f"has {got} of hugepages until reboot, up from {before}"))
    return checks


def _kvm() -> Check:
    if obstacle := facts.kvm_obstacle():
        return Check("KVM", "warn", f"{obstacle.cause}, so guests are emulated", obstacle.fix)
    return Check("KVM", "ok", "usable")


def _hugepages() -> Check:
    demo = loader.demo().fleet
    needed_bytes, free_bytes = demo.vms * demo.memory, facts.free_hugepage_bytes()
    free = f"{units.format_size(free_bytes)} free in 2 MiB pages"
    others = facts.other_hugepages()
    others = others and f"; {others}, for `page_size` or your own domains"
    if free_bytes >= needed_bytes:
        return Check("hugepages", "ok", free + others)
    detail = f"{free}, so the demo's {units.format_size(needed_bytes)} of guests use shared memfd"
    return Check(
        "hugepages", "warn", detail + others, facts.hugepage_fix(needed_bytes - free_bytes)
    )


def check_iommu(root: Path = nvme.ROOT) -> Check:
    """Whether drives can be handed to VFIO."""
    # VFIO's no-IOMMU mode creates fake groups, which isolate nothing.
    groups = [
        group
        for group in root.glob("sys/kernel/iommu_groups/*")
        if pci.read_attribute(group / "name") != "vfio-noiommu"
    ]
    if not groups:
        return Check("IOMMU", "warn", "off; only drives handed to VFIO need it", nvme.IOMMU_FIX)
    for cause, fix in _vfio_problems(root):
        return Check("IOMMU", "warn", f"on, but {cause}", fix)
    return Check("IOMMU", "ok", f"{len(groups)} groups, ready for VFIO")


def check_drive_power(root: Path = nvme.ROOT) -> list[Check]:
    """The drives on vfio-pci that would lose their caches if the target died."""
    detail = "may be suspended when penstockd dies, which loses the writes in its cache"
    return [
        Check("drive power", "fail", f"{address} {detail}", f"sudo penstock nvme bind {address}")
        for address in nvme.may_lose_power(root=root)
    ]


def _vfio_problems(root: Path) -> Iterator[tuple[str, str]]:
    modules = pci.read_attribute(root / "lib/modules" / os.uname().release / "modules.dep")
    if not pci.has_driver(pci.VFIO_DRIVER, root) and "/vfio-pci.ko" not in modules:
        yield "this kernel has no vfio-pci", "boot a kernel with CONFIG_VFIO_PCI"
    # x86 names its interrupt chips IR-IO-APIC, IR-PCI-MSI and so on when it remaps.
    interrupts = pci.read_attribute(root / "proc/interrupts")
    waived = root / "sys/module/vfio_iommu_type1/parameters/allow_unsafe_interrupts"
    if "IO-APIC" in interrupts and " IR-" not in interrupts and pci.read_attribute(waived) != "Y":
        yield (
            "interrupts are not remapped, which VFIO demands",
            "turn on interrupt remapping in the firmware, or intremap=on for QEMU's IOMMU",
        )
    for group in sorted(root.glob("dev/vfio/[0-9]*")):
        if not os.access(group, os.R_OK | os.W_OK):
            yield f"you may not open {group}", f"run as root, or sudo chown $USER {group}"
    limit_bytes = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if os.geteuid() != 0 and limit_bytes != resource.RLIM_INFINITY:
        yield (
            f"you may lock only {units.format_size(limit_bytes)}, and VFIO locks guests' memory",
            "run as root, or set memlock to unlimited in /etc/security/limits.conf",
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


def check_host_policy(root: Path = nvme.ROOT) -> list[Check]:
    """Check what the system's libvirt needs. A fleet's private libvirt needs none of it."""
    if not host_policy.has_system_libvirt(root):
        return []
    found = [("libvirt hook", host_policy.hook_obstacle(root), "checks disks at a domain's start")]
    if host_policy.uses_apparmor(root):
        found.append(("AppArmor", host_policy.apparmor_obstacle(root), "lets QEMU reach its disks"))
    if host_policy.uses_selinux(root):
        found.append(("SELinux", host_policy.selinux_obstacle(root), "has Penstock's module"))
    return [
        Check(name, "warn", obstacle.cause, obstacle.fix) if obstacle else Check(name, "ok", good)
        for name, obstacle, good in found
    ]


def check_reconnect(version_line: str) -> Check:
    """Check which buses this QEMU reconnects after a restart of the target."""
    qemu = Qemu.named_in(version_line)
    if qemu and qemu.reconnects_scsi:
        return Check("reconnect", "ok", "blk and scsi disks outlive a restart of the target")
    return Check(
        "reconnect",
        "warn",
        "blk disks outlive a restart of the target, but scsi disks only `penstock upgrade`",
        f"use blk disks, or install QEMU {FIRST_TO_RECONNECT_SCSI} or later (on Debian 12, from "
        "bookworm-backports) and run `penstock disk attach` again",
    )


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
    if processes.find_program("fio") and (image := guest_image.cached()).exists():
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
    fail = partial(Check, "permissions", "fail")
    cache = paths.cache_dir()
    if not os.access(next(each for each in (cache, *cache.parents) if each.exists()), os.W_OK):
        return fail(f"you may not write to {cache}", "set $PENSTOCK_CACHE_DIR to a folder of yours")
    try:
        state = paths.state_dir()
    except (PenstockError, OSError) as error:
        return fail(str(error), "set $PENSTOCK_STATE_DIR to a folder of yours")
    if os.geteuid() == 0 and (closed := paths.closed_to_others(state)):
        return fail(f"QEMU's user may not enter {closed}", "set $PENSTOCK_STATE_DIR elsewhere")
    return Check("permissions", "ok", f"fleets go in {state}")


def examine_target(target: Target) -> list[Check]:
    """Check the target. Having none is not a problem, because a fleet starts its own."""
    if not os.path.lexists(target.rpc_socket):
        return [Check("target", "ok", f"none found on {target.rpc_socket}")]
    try:
        reading = readings.take(target)
    except PenstockError as error:
        fix = "see that penstockd runs, and that you may open its socket"
        return [Check("target", "warn", str(error), fix)]
    return [
        Check("target", "ok", f"{reading.version} on {target.rpc_socket}"),
        *_target_checks(reading),
    ]


def _target_checks(reading: Reading) -> Iterator[Check]:
    problems = health.problems(reading)
    troubled = {problem.name for problem in problems}
    limits = {group["group"]: group for group in reading.groups}
    yield from health.healthy_drives(reading)
    for pool in reading.pools:
        if (subject := f"pool {pool.name}") not in troubled:
            detail = (
                f"{health.space_of(pool)}; warning at {pool.warn_percent}%, "
                f"critical at {pool.critical_percent}%"
            )
            if limit := top.limit_in_words(limits.get(qos.POOL_PREFIX + pool.name, {})):
                detail += f"; limited to {limit}"
            yield Check(subject, "ok", detail)
    for each in reading.disks:
        if (subject := f"disk {each.disk.name}") not in troubled:
            yield Check(subject, "ok", _described(each.disk))
    yield from problems


def _described(disk: Disk) -> str:
    size = units.format_size(disk.size_bytes)
    if disk.used_bytes is not None:
        size = f"{units.format_size(disk.used_bytes)} of {size} used"
    vm = f"VM {disk.domain.name}" if disk.domain else None
    return "; ".join(part for part in (size, vm, disk.data_path) if part)
