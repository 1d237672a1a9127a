"""Reserves 2 MiB pages on each NUMA node, until the next boot. A reservation is never lowered."""

import re
from dataclasses import dataclass
from pathlib import Path

from penstock.errors import PenstockError
from penstock.host.facts import HUGEPAGE_BYTES
from penstock.util import units

DEFAULT_BYTES = 2 * units.GIB
_NR_HUGEPAGES = "hugepages/hugepages-2048kB/nr_hugepages"


@dataclass(frozen=True)
class Reservation:
    """One node's hugepages: before the call, as requested, and afterwards."""

    node: int
    before_bytes: int
    wanted_bytes: int
    reserved_bytes: int


def reserve(node_bytes: int | None = None, *, root: Path = Path("/")) -> list[Reservation]:
    """Grow each node's hugepages to `node_bytes`: by default 2 GiB, or a quarter of a small node.

    The kernel reserves less if the node's memory is in use or fragmented.
    """
    nodes = _nodes(root)
    if not nodes:
        raise PenstockError("this kernel has no 2 MiB hugepages; boot one with CONFIG_HUGETLBFS")
    for node, (_, memory_bytes) in nodes.items():
        if node_bytes and node_bytes > memory_bytes * 0.95:
            raise PenstockError(
                f"node {node} has {units.format_size(memory_bytes)} of memory, and the host needs "
                f"some of it; ask for less than {units.format_size(node_bytes)} on each node"
            )
    done = []
    for node, (file, memory_bytes) in nodes.items():
        wanted_bytes = min(DEFAULT_BYTES, memory_bytes // 4) if node_bytes is None else node_bytes
        wanted, before = -(-wanted_bytes // HUGEPAGE_BYTES), int(file.read_text())
        if wanted > before:
            try:
                file.write_text(f"{wanted}\n")
            except PermissionError as error:
                raise PenstockError("only root may reserve hugepages; use sudo") from error
        counts = (before, wanted, int(file.read_text()))
        done.append(Reservation(node, *(count * HUGEPAGE_BYTES for count in counts)))
    return done


def _nodes(root: Path) -> dict[int, tuple[Path, int]]:
    """For each node that has memory: its nr_hugepages file and its memory in bytes."""
    places = {
        int(folder.name.removeprefix("node")): (folder / _NR_HUGEPAGES, folder / "meminfo")
        for folder in root.glob("sys/devices/system/node/node[0-9]*")
    }
    if not places:  # A kernel without NUMA.
        places = {0: (root / "sys/kernel/mm" / _NR_HUGEPAGES, root / "proc/meminfo")}
    nodes = {}
    for node, (file, meminfo) in sorted(places.items()):
        if file.exists() and (kib := re.search(r"MemTotal:\s*([1-9]\d*)", meminfo.read_text())):
            nodes[node] = (file, int(kib[1]) * units.KIB)
    return nodes
