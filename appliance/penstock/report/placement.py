"""Draws where a fleet runs, for the report and as text for `--dry-run`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from penstock.host.topology import format_list
from penstock.results.placement import PlacedNode, Placement
from penstock.util import units
from penstock.util.units import plural

Role = Literal["reactor", "shared", "vcpu", "crowded", "emulator", "idle", "excluded"]

_KEY = {
    "reactor": ("R", "a reactor"),
    "shared": ("!", "a reactor and vCPUs"),
    "vcpu": ("1-9", "that many vCPUs"),
    "crowded": ("+", "more than 9 vCPUs"),
    "emulator": ("q", "QEMU's own threads"),
    "idle": (".", "unused"),
    "excluded": ("x", "not allowed"),
}
_CORES_A_LINE = 64


@dataclass(frozen=True)
class Cpu:
    id: int
    role: Role
    vcpus: int
    is_isolated: bool

    @property
    def mark(self) -> str:
        return str(self.vcpus) if self.role == "vcpu" else _KEY[self.role][0]


@dataclass(frozen=True)
class NodeDrawing:
    title: str
    cores: list[list[Cpu]]
    cpu_lists: str
    drives: list[tuple[str, int]]
    """The name of each drive on the node, and the number of its guests."""


@dataclass(frozen=True)
class Drawing:
    title: str
    summary: str
    nodes: list[NodeDrawing]
    compromises: list[str]
    """A sentence for each way in which the host was too small for the best placement."""

    @property
    def key(self) -> list[tuple[str, str, str]]:
        """The role, the mark and the meaning of each kind of CPU that is drawn."""
        roles = {cpu.role for node in self.nodes for core in node.cores for cpu in core}
        return [(role, *entry) for role, entry in _KEY.items() if role in roles]


def drawings(placements: Mapping[str, Placement]) -> list[Drawing]:
    """Draw each placement once, under the title of the first fleet that has it."""
    titles: dict[str, list[str]] = {}
    for title, placed in placements.items():
        titles.setdefault(placed.model_dump_json(), []).append(title)
    return [
        Drawing(
            title=f"{first} (and {plural(len(others), 'other fleet')})" if others else first,
            summary=_summary(placed := placements[first]),
            nodes=[_node(placed, node) for node in placed.nodes if node.cores],
            compromises=list(_compromises(placed)),
        )
        for first, *others in titles.values()
    ]


def as_text(drawn: list[Drawing]) -> list[str]:
    """Lines in which each core is a column, with a row for each of its CPUs."""
    lines = []
    for drawing in drawn:
        lines += ["", drawing.title, f"  {drawing.summary}"]
        for node in drawing.nodes:
            lines.append(f"  {node.title}")
            lines += (f"    {row}" for row in (*_rows(node.cores), node.cpu_lists) if row)
        lines += (f"  {each}" for each in drawing.compromises)
    key = dict.fromkeys(f"{mark} {meaning}" for each in drawn for _, mark, meaning in each.key)
    return [*lines, "", f"Each column is a core. Key: {'; '.join(key)}"] if drawn else []


def _rows(cores: list[list[Cpu]]) -> Iterator[str]:
    for start in range(0, len(cores), _CORES_A_LINE):
        part = cores[start : start + _CORES_A_LINE]
        for thread in range(max(map(len, part))):
            yield "".join(core[thread].mark if core[thread:] else " " for core in part).rstrip()


def _summary(placed: Placement) -> str:
    counts = Counter(guest.drive for guest in placed.guests)
    where = placed.drives[0].name
    if len(placed.drives) > 1:
        fewest, most = min(counts.values()), max(counts.values())
        used = plural(len(counts), "drive")
        if len(counts) < len(placed.drives):
            used = f"{len(counts)} of {len(placed.drives)} drives"
        where = f"{used}, {f'{fewest} or ' if fewest < most else ''}{plural(most, 'guest')} a drive"
    memory = "ordinary memory"
    if placed.page_bytes:
        memory = f"hugepages of {units.format_size(placed.page_bytes)}"
    return f"{plural(len(placed.guests), 'guest')} on {where}, with {memory}."


def _node(placed: Placement, node: PlacedNode) -> NodeDrawing:
    vcpus = Counter(cpu for guest in placed.guests for cpu in guest.vcpus)
    emulator = {cpu for guest in placed.guests for cpu in guest.emulator}

    def role(cpu: int) -> Role:
        if cpu in placed.reactors:
            return "shared" if vcpus[cpu] else "reactor"
        if vcpus[cpu]:
            return "vcpu" if vcpus[cpu] <= 9 else "crowded"
        return "emulator" if cpu in emulator else "excluded" if cpu in placed.excluded else "idle"

    own = {cpu for core in node.cores for cpu in core}
    guests = sum(guest.node == node.id for guest in placed.guests)
    counts = Counter(guest.drive for guest in placed.guests)
    drives = [
        (it.name, counts[index]) for index, it in enumerate(placed.drives) if it.node == node.id
    ]
    holds = {"drive": len(drives), "reactor": len(own & set(placed.reactors)), "guest": guests}
    title = ", ".join(plural(count, noun) for noun, count in holds.items() if count) or "unused"
    if guests:
        title += f" with {units.format_size(guests * placed.guest_memory_bytes)}"
    lists = {
        "reactors on": own.intersection(placed.reactors),
        "vCPUs on": own.intersection(vcpus),
        "QEMU's threads on": own & emulator,
        "isolated:": own.intersection(placed.isolated),
    }
    return NodeDrawing(
        title=f"Node {node.id}: {title}",
        cores=[
            [Cpu(cpu, role(cpu), vcpus[cpu], cpu in placed.isolated) for cpu in core]
            for core in node.cores
        ],
        cpu_lists="; ".join(f"{what} {format_list(cpus)}" for what, cpus in lists.items() if cpus),
        drives=drives,
    )


def _compromises(placed: Placement) -> Iterator[str]:
    reactor_nodes, is_beside_reactor = set(), False
    for node in placed.nodes:
        vcpus = [cpu for guest in placed.guests if guest.node == node.id for cpu in guest.vcpus]
        if len(set(vcpus)) < len(vcpus):
            yield f"On node {node.id}, {len(vcpus)} vCPUs share {plural(len(set(vcpus)), 'CPU')}."
        for core in node.cores:
            if set(core).intersection(placed.reactors):
                reactor_nodes.add(node.id)
                is_beside_reactor |= not set(core).isdisjoint(vcpus)
    if is_beside_reactor:
        yield "vCPUs share a core with a reactor."
    homes = [(placed.drives[it.drive].node, it.node) for it in placed.guests]
    if away := sum(home not in (None, node) for home, node in homes):
        yield f"The drive is on another node for {plural(away, 'guest')}."
    if unserved := {home for home, _ in homes if home is not None} - reactor_nodes:
        yield f"The drives of node {format_list(unserved)} have no reactor on their node."
