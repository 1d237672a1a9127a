"""A host's NUMA nodes, with their cores and free memory, as sysfs shows them.

A CPU is what Linux schedules on. A core has one, or with SMT several, which are siblings.
"""

import itertools
import os
import re
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from penstock.host.pci import read_attribute
from penstock.util import units

ROOT = Path("/")
PAGE_SIZES = (2 * units.MIB, units.GIB)
"""The sizes of x86-64's hugepages."""
MAX_CPUS = 8192
"""The most that Linux can be built for."""

Core = tuple[int, ...]

_CPUS, _NODES = "sys/devices/system/cpu", "sys/devices/system/node"


@dataclass(frozen=True)
class Node:
    id: int
    cores: tuple[Core, ...]
    memory_bytes: int
    """The ordinary memory that is available. It is 0 if the node has none that we may use."""
    hugepage_bytes: Mapping[int, int] = field(default_factory=dict)
    """The free hugepages, by the size of a page."""

    @property
    def cpus(self) -> list[int]:
        return [cpu for core in self.cores for cpu in core]


@dataclass(frozen=True)
class Topology:
    nodes: tuple[Node, ...]
    isolated: frozenset[int] = frozenset()
    """The CPUs that `isolcpus` keeps other work off."""
    excluded: frozenset[int] = frozenset()
    """The CPUs that a cpuset or an affinity mask forbids."""

    @property
    def cpus(self) -> list[int]:
        """The CPUs that we may use."""
        return sorted({cpu for node in self.nodes for cpu in node.cpus} - self.excluded)


def parse_list(text: str) -> list[int]:
    """Read CPUs or nodes as the kernel and libvirt write them, such as "0-3,8"."""
    found: set[int] = set()
    for span in filter(None, map(str.strip, text.split(","))):
        match = re.fullmatch(r"([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?", span)
        if not match or (first := int(match[1])) > (last := int(match[2] or match[1])):
            raise ValueError(f'{span!r} is not a number or a range; write it like "2-5,8"')
        if last >= MAX_CPUS:
            raise ValueError(f"{last} is too high; Linux counts up to {MAX_CPUS - 1}")
        found.update(range(first, last + 1))
    return sorted(found)


def format_list(numbers: Iterable[int]) -> str:
    """The reverse of `parse_list`."""
    runs = itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def here() -> Topology:
    """This host, as far as this process may use it."""
    return read(ROOT, os.sched_getaffinity(0), _cpuset())


def read(root: Path, affinity: Collection[int], cpuset: Collection[int]) -> Topology:
    """The host whose sys and proc are in `root`, for a process with this affinity and cpuset."""
    online = set(_read_list(root / _CPUS / "online") or cpuset)
    isolated = online.intersection(_read_list(root / _CPUS / "isolated"))
    usable = set(affinity)
    # No process starts on the isolated CPUs. A mask that also lacks others is the user's choice.
    if usable >= set(cpuset) - isolated:
        usable |= isolated.intersection(cpuset)
    folders = {int(it.name[4:]): it for it in (root / _NODES).glob("node[0-9]*")}
    nodes = [_node(root, number, folders[number], online) for number in sorted(folders)]
    if len(nodes) < 2:  # The host's own figures are the more exact, and exist without NUMA.
        memory_bytes = _kib(read_attribute(root / "proc/meminfo"), "MemAvailable")
        pages = {size: _unreserved_bytes(root, size) for size in PAGE_SIZES}
        nodes = [Node(min(folders, default=0), _cores(root, online), memory_bytes, pages)]
    return Topology(tuple(nodes), frozenset(isolated), frozenset(online - usable))


def node_of_path(path: Path, root: Path = ROOT) -> int | None:
    """The node of a block device, or of the one that a file is on, if the firmware reports it."""
    return _node_of_device(block_folder(path, root))


def block_folder(path: Path, root: Path = ROOT) -> Path:
    """The folder in sysfs of a block device, or of the one that a file is on. It may not exist."""
    number = path.stat().st_rdev if path.is_block_device() else path.stat().st_dev
    return (root / f"sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()


def _node_of_device(folder: Path) -> int | None:
    # A partition is on its disk's node, and a disk on its adapter's.
    for each in (folder, *folder.parents):
        if node := read_attribute(each / "numa_node"):
            return int(node) if node.isdigit() else None
    # LVM and RAID name the devices beneath them, and NVMe's multipath disks their controllers.
    disk = folder.parent if (folder / "partition").exists() else folder
    beneath = [*disk.glob("slaves/*"), *(it.parent for it in disk.glob("device/nvme*/numa_node"))]
    nodes = {_node_of_device(each.resolve()) for each in beneath}
    return nodes.pop() if len(nodes) == 1 else None


def _cpuset() -> set[int]:
    """The CPUs of our cpuset, to which the kernel narrows any affinity that a thread asks for."""

    def widest_affinity() -> set[int]:
        os.sched_setaffinity(0, range(MAX_CPUS))
        return os.sched_getaffinity(0)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(widest_affinity).result()


def _node(root: Path, number: int, folder: Path, online: set[int]) -> Node:
    cores = _cores(root, online.intersection(_read_list(folder / "cpulist")))
    allowed = re.search(r"Mems_allowed_list:\s*(\S+)", read_attribute(root / "proc/self/status"))
    if allowed and number not in parse_list(allowed[1]):
        return Node(number, cores, 0)
    meminfo = read_attribute(folder / "meminfo")
    reclaimable = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")
    # Pages that a mapping has reserved count as free on each node, but not for the whole host.
    pages = {
        size: min(_pool_bytes(folder, size, "free"), _unreserved_bytes(root, size))
        for size in PAGE_SIZES
    }
    return Node(number, cores, sum(_kib(meminfo, name) for name in reclaimable), pages)


def _cores(root: Path, cpus: set[int]) -> tuple[Core, ...]:
    def core_of(cpu: int) -> Core:
        siblings = _read_list(root / _CPUS / f"cpu{cpu}/topology/thread_siblings_list")
        return tuple(sorted(cpus.intersection(siblings) | {cpu}))

    return tuple(sorted(set(map(core_of, cpus))))


def _read_list(file: Path) -> list[int]:
    return parse_list(read_attribute(file))


def _kib(meminfo: str, name: str) -> int:
    match = re.search(rf"\b{re.escape(name)}:\s*(\d+)", meminfo)
    return int(match[1]) * units.KIB if match else 0


def _pool_bytes(folder: Path, page_bytes: int, name: str) -> int:
    file = folder / f"hugepages/hugepages-{page_bytes // units.KIB}kB/{name}_hugepages"
    return int(read_attribute(file) or 0) * page_bytes


def _unreserved_bytes(root: Path, page_bytes: int) -> int:
    host = root / "sys/kernel/mm"
    return _pool_bytes(host, page_bytes, "free") - _pool_bytes(host, page_bytes, "resv")
