"""The drives that a [target] names: their nodes and sizes, and whether guests may overwrite them.

Every named drive is checked, even one that gets no guest, because a plan's later fleets are forced.
"""

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from penstock.errors import PenstockError
from penstock.host import device_users, nvme, pci, topology
from penstock.specs import FleetSpec, TargetSpec
from penstock.specs.host import Drive, HostSpec
from penstock.storage import drives, files
from penstock.target import Target
from penstock.util import units
from penstock.vm import fleet_storage

_SIMULATED_MIB = 64


def describe(target_spec: TargetSpec, host: HostSpec | None = None) -> list[Drive]:
    """The named drives, on a described host or else on this one. This opens none for writing."""
    if host:
        known = host.drives("nvme" if target_spec.nvme else "path")
        if missing := [name for name in target_spec.drives if name not in known]:
            raise PenstockError(
                f"the described host has no drive {missing[0]}; add it to the description, "
                "or name no drives, so that all are used"
            )
        return [known[name] for name in target_spec.drives]
    if target_spec.rpc_socket:
        return [_describe_bdev(Target(target_spec.rpc_socket), it) for it in target_spec.bdev]
    if target_spec.nvme:
        return [_describe_nvme(address, target_spec.namespace) for address in target_spec.nvme]
    return [Drive(str(it), topology.node_of_path(it), files.size_of(it)) for it in target_spec.path]


def or_scratch(named: list[Drive], target_spec: TargetSpec) -> list[Drive]:
    """The named drives, or else the storage that a fleet makes for itself."""
    has_file = target_spec.backend in ("aio", "uring")
    return named or [Drive("a scratch file" if has_file else f"a {target_spec.backend} bdev")]


def check(spec: FleetSpec, target_spec: TargetSpec, *, force: bool) -> None:
    """Refuse storage that is named twice, is too small, is in use or holds data."""
    if spec.boot == "clone" and target_spec.backend == "null":
        raise PenstockError("the null backend keeps no data for a clone to boot from; use another")
    if target_spec.rpc_socket:
        target = Target(target_spec.rpc_socket)
        check_bdevs(target, target_spec.bdev, spec, target_spec, force=force)
    for address in target_spec.nvme:
        drives.check_bound(address)  # Its size and data are checked once it is attached.
    if target_spec.path:
        _check_paths(target_spec.path, spec, force=force)


def check_bdevs(
    target: Target, names: Sequence[str], spec: FleetSpec, target_spec: TargetSpec, *, force: bool
) -> None:
    """Check the named drives through their bdevs. Errors use the names that the user gave."""
    named: dict[str, Drive] = {}
    for drive, name in zip(target_spec.drives, names, strict=True):
        bdev = target.call("bdev_get_bdevs", name=name)[0]
        if first := named.get(bdev["uuid"]):
            raise _named_twice(first.name, drive)
        if bdev["claimed"]:
            holders = ", ".join(bdev["claimed_by"])
            raise PenstockError(f"{drive} is in use by {holders}; choose another bdev")
        if not bdev["supported_io_types"]["write"]:
            raise PenstockError(f"{drive} is read-only; choose another drive")
        named[bdev["uuid"]] = Drive(drive, size_bytes=bdev["num_blocks"] * bdev["block_size"])
    check_sizes(list(named.values()), spec)
    if not force:
        found = (target.call("penstock_bdev_get_signature", bdev_name=it) for it in names)
        _refuse_data(target_spec.drives, [it["signature"] for it in found])


def check_sizes(named: Sequence[Drive], spec: FleetSpec) -> None:
    """Refuse a drive that is too small for the disks that it is dealt."""
    for drive, share in zip(named, spec.dealt(len(named)), strict=False):
        needed_bytes = fleet_storage.needed_bytes(share)
        if drive.size_bytes is not None and drive.size_bytes < needed_bytes:
            raise PenstockError(
                f"{drive.name} is {units.format_size(drive.size_bytes)}, too small for "
                f"{units.plural(share.vms, 'disk')} of {units.format_size(spec.disk_size)}; "
                f"lower disk_size (this fleet needs {units.format_size(needed_bytes)})"
            )


def _check_paths(paths: Sequence[Path], spec: FleetSpec, *, force: bool) -> None:
    named = [Drive(str(path), size_bytes=files.size_of(path)) for path in paths]
    extents = [(path, _extents(path)) for path in paths]
    for (first, ours), (second, theirs) in itertools.combinations(extents, 2):
        if any(a.is_relative_to(b) or b.is_relative_to(a) for a in ours for b in theirs):
            raise _named_twice(first, second)
    for path in paths:
        files.check_not_in_use(path)
        if device_users.is_locked(path):
            raise PenstockError(f"{path} is open in a target or in QEMU; choose another path")
    check_sizes(named, spec)
    if not force:
        _refuse_data(paths, [", ".join(device_users.signatures_of(path)) for path in paths])


def _refuse_data(names: Sequence[object], signatures: Sequence[str | None]) -> None:
    """Name every drive that holds data, because one --force overwrites them all."""
    found = zip(names, signatures, strict=True)
    if held := [f"{name} holds data ({signature})" for name, signature in found if signature]:
        raise PenstockError(
            f"{' and '.join(held)} that the guests would overwrite; "
            "choose other storage, or pass --force"
        )


def _extents(path: Path) -> list[Path]:
    """Names for what a write to this path lands on. A partition's is below that of its disk."""
    if not path.is_block_device():
        return [Path(f"/inode/{path.stat().st_dev}/{path.stat().st_ino}")]
    folder = topology.block_folder(path)
    disk = folder.parent if (folder / "partition").exists() else folder
    backing, offset, limit = (
        pci.read_attribute(disk / "loop" / it) for it in ("backing_file", "offset", "sizelimit")
    )
    beneath = _extents(Path(backing)) if backing and Path(backing).exists() else []
    window = "" if offset == limit == "0" else f"at {offset}"
    return [folder, *(it / window / folder.relative_to(disk) for it in beneath)]


def _named_twice(first: object, second: object) -> PenstockError:
    return PenstockError(
        f"{first} and {second} are the same storage, so their guests would overwrite each other; "
        "name each drive once"
    )


def _describe_nvme(address: str, namespace: int | None) -> Drive:
    kind, where = drives.transport(address)
    if kind == "PCIe":
        # The size that is saved is that of all namespaces together.
        size_bytes = None if namespace else nvme.saved_size_bytes(where)
        return Drive(address, pci.Device(where, nvme.ROOT).numa_node(), size_bytes)
    settings = {key: int(value) for key, value in re.findall(r"(\w+)=([0-9]{1,12})\b", where)}
    return Drive(
        address, settings.get("node"), settings.get("size_mib", _SIMULATED_MIB) * units.MIB
    )


def _describe_bdev(target: Target, name: str) -> Drive:
    bdev = target.call("bdev_get_bdevs", name=name)[0]
    return Drive(name, _node_of_bdev(target, name), bdev["num_blocks"] * bdev["block_size"])


def _node_of_bdev(target: Target, name: str) -> int | None:
    """The node of the PCI device or the file at the bottom of a bdev."""
    for details in target.call("bdev_get_bdevs", name=name)[0].get("driver_specific", {}).values():
        match details:
            case [{"pci_address": str(address)}, *_]:
                return pci.Device(address, nvme.ROOT).numa_node()
            case {"filename": str(file)} if os.access(file, os.F_OK):
                return topology.node_of_path(Path(file))
            case {"base_bdev": str(base)}:
                return _node_of_bdev(target, base)
    return None
