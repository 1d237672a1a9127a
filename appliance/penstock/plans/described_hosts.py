"""Reads the description of a host for `run --dry-run --on`, and writes one of this host."""

import json
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from penstock.host import facts, nvme, topology
from penstock.host.nvme import Drive
from penstock.host.topology import Topology, format_list
from penstock.plans import loader, mistakes
from penstock.specs.host import HostSpec
from penstock.util import units


def read(file: Path) -> HostSpec:
    """Read a description. Every mistake in it is reported at once."""
    text, document = loader.read_toml(file, "the host's description")

    def message(detail: ErrorDetails) -> str:
        key, cause = mistakes.explain(detail, HostSpec)
        if key == ["node"] and detail["type"] in ("missing", "model_type"):
            cause = "write [[node]] above the keys of each NUMA node"
        # Lines are found by their keys, and each [[node]] has the same ones.
        numbers = [part for part in detail["loc"][:2] if isinstance(part, int)]
        place = f"{file}: [[node]] number {numbers[0] + 1}" if numbers else None
        return f"{place or mistakes.locate(file, text, key)}: {'.'.join(key)}: {cause}"

    try:
        return HostSpec.model_validate(document)
    except ValidationError as error:
        # pydantic also calls a list too short if its items are invalid.
        found = [it for it in error.errors() if it["type"] != "too_short" or not it["input"]]
        mistakes.refuse(found, message)
        raise


def describe_this_host() -> str:
    """Describe the CPUs that we may use, the free memory and the NVMe drives that are unused."""
    unused = [drive for drive in nvme.list_drives() if not drive.used_by]
    return describe(topology.here(), unused, kvm=facts.kvm_obstacle() is None)


def describe(host: Topology, drives: Sequence[Drive], *, kvm: bool) -> str:
    usable, ids = set(host.cpus), [node.id for node in host.nodes]
    lines = [f"kvm = {json.dumps(kvm)}", f'isolated = "{format_list(host.isolated & usable)}"']
    for node in host.nodes:
        cores = [format_list(own) for core in node.cores if (own := usable.intersection(core))]
        small, large = (node.hugepage_bytes.get(size, 0) for size in topology.PAGE_SIZES)
        lines += ["", "[[node]]", f"id = {node.id}", f"siblings = {json.dumps(cores)}"]
        lines.append(f"memory = {_mebibytes(node.memory_bytes + small + large)}")
        lines += [f"hugepages_2m = {_mebibytes(small)}", f"hugepages_1g = {_mebibytes(large)}"]
        for drive in drives:
            if node.id == (drive.numa_node if drive.numa_node in ids else ids[0]):
                lines += ["", "[[node.drive]]", f'nvme = "{drive.address}"']
                if len(drive.namespaces) == 1:
                    lines.append(f'path = "/dev/{drive.namespaces[0]}"')
                if drive.size_bytes:
                    lines.append(f"size = {drive.size_bytes}")
    return "\n".join(lines)


def _mebibytes(size_bytes: int) -> str:
    return f'"{size_bytes // units.MIB}MiB"'
