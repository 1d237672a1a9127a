"""Chooses a fleet's CPUs and NUMA nodes. It is a pure function of the host's topology.

Reactors come first, each on a whole core near the drives. The guests take the other cores of their
drive's node, and QEMU's own threads get what is left over.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from penstock.errors import PenstockError
from penstock.host.topology import Node, Topology, format_list
from penstock.results.placement import PlacedDrive, PlacedGuest, PlacedNode, Placement
from penstock.specs import FleetSpec, TargetSpec
from penstock.specs.host import Drive

MAX_VCPUS = 4096


class _Cpus:
    """Looks up the core and the node of a host's CPUs."""

    def __init__(self, host: Topology) -> None:
        self.host = host
        self.core = {cpu: core for node in host.nodes for core in node.cores for cpu in core}
        self.node = {cpu: node.id for node in host.nodes for cpu in node.cpus}
        # Linux does most of its own chores on CPU 0. A host of two cores cannot spare it.
        self._chores = self.core.get(0, ()) if self.count_cores(host.cpus) > 2 else ()

    def count_cores(self, cpus: Collection[int]) -> int:
        return len({self.core[cpu] for cpu in cpus})

    def with_siblings(self, cpus: Collection[int]) -> set[int]:
        return {sibling for cpu in cpus for sibling in self.core.get(cpu, ())}

    def noise(self, cpu: int) -> tuple[bool, bool]:
        """A key that sorts the CPUs first on which the host disturbs least."""
        return cpu not in self.host.isolated, cpu in self._chores

    def named_by(self, table: str, spec: FleetSpec | TargetSpec) -> list[int]:
        """The usable CPUs of a table's `cpuset` or `nodeset`, or else all that are usable."""
        usable = self.host.cpus
        nodes = {self.node[cpu] for cpu in usable}
        for key, noun, named, known in (
            ("cpuset", "CPU", spec.cpuset, set(usable)),
            ("nodeset", "node", spec.nodeset, nodes),
        ):
            if missing := set(named) - known:
                raise PenstockError(
                    f"{table}.{key}: the host has no usable {noun} {format_list(missing)}; "
                    f"choose among {format_list(known)}"
                )
        return list(spec.cpuset) or [
            it for it in usable if self.node[it] in (spec.nodeset or nodes)
        ]


def place(
    host: Topology,
    drives: Sequence[Drive],
    fleet: FleetSpec,
    target: TargetSpec,
    running_reactors: Sequence[int] = (),
) -> Placement:
    """Deal the guests over the drives in turn, and place them and the target's reactors.

    If the host is short of memory, this is where the guests would go if it had enough.
    """
    if fleet.vms * fleet.vcpus > MAX_VCPUS:
        raise PenstockError(
            f"these are {fleet.vms * fleet.vcpus:,} vCPUs, and the most for one host is "
            f"{MAX_VCPUS:,}; use fewer guests"
        )
    cpus = _Cpus(host)
    dealt = [index % len(drives) for index in range(fleet.vms)]
    wanted = Counter(drives[index].node for index in dealt)
    reactors = list(running_reactors) or _choose_reactors(cpus, target, fleet, wanted)
    pool = _GuestCpus(cpus, fleet, reactors)

    # A drive without a node is as near to one node as to another, so its guests join the reactors.
    beside = [cpus.node[cpu] for cpu in reactors if cpu in cpus.node] or list(pool.by_node)
    homes = [
        beside[number % len(beside)] if (node := drives[index].node) is None else node
        for number, index in enumerate(dealt)
    ]
    usable = [node for node in host.nodes if node.id in pool.by_node]
    page_bytes = _choose_pages(usable, fleet)
    nodes = _choose_nodes(homes, fleet.vcpus, pool.by_node, _room(usable, fleet, page_bytes))

    pins = {node: iter(pool.pin(node, count)) for node, count in Counter(nodes).items()}
    has_memory = {it.id for it in usable if it.memory_bytes or any(it.hugepage_bytes.values())}
    guests = []
    for drive, node in zip(dealt, nodes, strict=True):
        vcpus, emulator = next(pins[node])
        bound = node if len(host.nodes) > 1 and node in has_memory else None
        guests.append(
            PlacedGuest(drive=drive, node=node, vcpus=vcpus, emulator=emulator, memory_node=bound)
        )
    return Placement(
        nodes=[PlacedNode(id=it.id, cores=list(map(list, it.cores))) for it in host.nodes],
        isolated=sorted(host.isolated),
        excluded=sorted(host.excluded),
        reactors=reactors,
        drives=[
            PlacedDrive(name=it.name, node=it.node, reactors=_serving(cpus, reactors, it, wanted))
            for it in drives
        ],
        guests=guests,
        guest_memory_bytes=fleet.memory,
        page_bytes=page_bytes,
    )


def spare_bytes(host: Topology, placed: Placement) -> dict[int | None, int]:
    """What the guests leave of their kind of memory, which is negative if there is too little.

    Hugepages are counted on each node that a guest is bound to. None stands for the whole host.
    """
    free: dict[int | None, int] = {it.id: _free_bytes(it, placed.page_bytes) for it in host.nodes}
    free[None] = sum(free.values())
    guests = Counter(guest.memory_node for guest in placed.guests if placed.page_bytes)
    guests[None] = len(placed.guests)
    return {node: free[node] - count * placed.guest_memory_bytes for node, count in guests.items()}


def _choose_reactors(
    cpus: _Cpus, target: TargetSpec, fleet: FleetSpec, guests: Counter[int | None]
) -> list[int]:
    """Share the reactors among the nodes in proportion to the `guests` of each node's drives."""
    allowed = cpus.named_by("target", target)
    if target.cores > len(allowed):
        offers = "target.cpuset" if target.cpuset else "target.nodeset" if target.nodeset else ""
        raise PenstockError(
            f"the target is to have {target.cores} cores, but {offers or 'this host'} has "
            f"{len(allowed)}; lower `cores`"
        )
    promised = cpus.with_siblings(fleet.cpuset)
    cores = Counter(cpus.node[core[0]] for core in {cpus.core[cpu] for cpu in cpus.host.cpus})
    chosen: set[int] = set()
    count: Counter[int] = Counter()

    def drawbacks(cpu: int) -> tuple[object, ...]:
        node = cpus.node[cpu]
        takes_last_core = count[node] > 0 and count[node] + 1 >= cores[node]
        return (
            cpu in fleet.cpuset,
            not chosen.isdisjoint(cpus.core[cpu]),
            cpu in promised,
            not guests[node],
            takes_last_core,
            (count[node] / guests[node], -guests[node]) if guests[node] else (),
            cpu not in cpus.host.isolated,
            -count[node],  # With no drive to follow, the reactors stay together.
            node,
            cpus.noise(cpu),
        )

    for _ in range(target.cores):
        chosen.add(cpu := min((it for it in allowed if it not in chosen), key=drawbacks))
        count[cpus.node[cpu]] += 1
    return sorted(chosen)


def _serving(
    cpus: _Cpus, reactors: list[int], drive: Drive, wanted: Collection[int | None]
) -> list[int]:
    """The reactors on a drive's node and those with no drive of their own, or else all."""
    nodes = {cpu: cpus.node.get(cpu) for cpu in reactors}
    if drive.node is None or drive.node not in nodes.values():
        return reactors
    return [cpu for cpu, node in nodes.items() if node == drive.node or node not in wanted]


def _free_bytes(node: Node, page_bytes: int | None) -> int:
    return node.hugepage_bytes.get(page_bytes, 0) if page_bytes else node.memory_bytes


def _choose_pages(nodes: Sequence[Node], fleet: FleetSpec) -> int | None:
    """The size of the guests' hugepages, or None for ordinary memory."""
    if fleet.memory_backing == "auto":
        fitting = sum(_free_bytes(node, fleet.page_size) // fleet.memory for node in nodes)
        return fleet.page_size if fitting >= fleet.vms else None
    return fleet.page_size if fleet.memory_backing == "hugepages" else None


def _room(nodes: Sequence[Node], fleet: FleetSpec, page_bytes: int | None) -> Mapping[int, float]:
    """How many guests each node has memory for. If they cannot all fit, memory decides nothing."""
    room = {node.id: _free_bytes(node, page_bytes) // fleet.memory for node in nodes}
    return room if sum(room.values()) >= fleet.vms else dict.fromkeys(room, math.inf)


def _choose_nodes(
    homes: list[int], vcpus: int, cpus: Mapping[int, list[int]], room: Mapping[int, float]
) -> list[int]:
    """Put each guest on its home node while that has memory, and CPUs or no idle neighbour."""
    idle = cpus.keys() - homes
    count: Counter[int] = Counter()
    chosen: dict[int, int] = {}

    def load_with_another(node: int) -> float:
        return (count[node] + 1) * vcpus / len(cpus[node])

    for guest, home in enumerate(homes):
        if count[home] < room.get(home, 0) and (not idle or load_with_another(home) <= 1):
            chosen[guest] = home
            count[home] += 1
    for guest, home in enumerate(homes):
        if guest not in chosen:
            with_room = [node for node in cpus if count[node] < room[node]]
            near = [node for node in (home, *idle) if node in with_room]
            chosen[guest] = min(near or with_room, key=load_with_another)
            count[chosen[guest]] += 1
    return [chosen[guest] for guest in range(len(homes))]


class _GuestCpus:
    """The CPUs that guests may use, and how the guests of one node share them."""

    def __init__(self, cpus: _Cpus, fleet: FleetSpec, reactors: list[int]) -> None:
        self._cpus, self._vcpus = cpus, fleet.vcpus
        self._reactors, self._reactor_cores = set(reactors), cpus.with_siblings(reactors)
        self._allowed = cpus.named_by("fleet", fleet)
        free = [cpu for cpu in self._allowed if cpu not in self._reactor_cores]
        # A reactor sleeps while it is idle, so its core beats crowding all guests onto one other.
        self._is_small = cpus.count_cores(free) < 2
        is_crowded = self._is_small and len(free) < fleet.vms * fleet.vcpus
        self.by_node: dict[int, list[int]] = {}
        for cpu in self._allowed if fleet.cpuset or is_crowded else free:
            self.by_node.setdefault(cpus.node[cpu], []).append(cpu)

    def pin(self, node: int, guests: int) -> list[tuple[list[int], list[int]]]:
        """The CPUs of the vCPUs and of QEMU's own threads, for each of a node's guests."""
        pool, load = self.by_node[node], Counter[int]()
        uses_siblings = guests * self._vcpus > self._cpus.count_cores(pool)
        pins = [self._take_cpus(pool, load, uses_siblings=uses_siblings) for _ in range(guests)]
        return [(own, self._emulator_cpus(pool, load, own)) for own in pins]

    def _take_cpus(self, pool: list[int], load: Counter[int], *, uses_siblings: bool) -> list[int]:
        own: list[int] = []

        def drawbacks(cpu: int) -> tuple[object, ...]:
            core = self._cpus.core[cpu]
            return (
                load[cpu],
                own.count(cpu),
                cpu in self._reactors,
                cpu in self._reactor_cores,
                # If vCPUs must share cores, those of one guest do.
                uses_siblings and not any(sibling in own for sibling in core),
                sum(load[sibling] for sibling in core),
                self._cpus.noise(cpu),
            )

        for _ in range(self._vcpus):
            own.append(min(pool, key=drawbacks))
            load[own[-1]] += 1
        return own

    def _emulator_cpus(self, pool: list[int], load: Counter[int], own: list[int]) -> list[int]:
        taken = self._reactor_cores | self._cpus.with_siblings(load)
        spare = [cpu for cpu in pool if cpu not in taken]
        # Linux moves no thread between isolated CPUs, so they suit only threads that are pinned.
        isolated = self._cpus.host.isolated
        if spare:
            return [cpu for cpu in spare if cpu not in isolated] or spare
        if self._is_small:
            return self._allowed
        if max(load.values()) > 1 and (shared := [cpu for cpu in pool if cpu not in isolated]):
            return shared
        siblings = self._cpus.with_siblings(own)
        return [cpu for cpu in pool if cpu in own or (cpu in siblings and not load[cpu])]
