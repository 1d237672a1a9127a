"""Where reactors and guests go, on chosen hosts and on random ones of up to 2 x 64 x 2 CPUs."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from penstock.errors import PenstockError
from penstock.fleets import layout
from penstock.fleets.placement import place
from penstock.host.topology import Node, Topology
from penstock.report import placement as drawing
from penstock.specs import FleetSpec, TargetSpec
from penstock.specs.host import Drive
from penstock.util.units import GIB, MIB

from ..framework.effort import rounds

SMALL = 2 * MIB


def host_of(nodes, cores, threads, *, pages=(), isolated=(), excluded=()):
    """CPUs are numbered as on most servers. `pages` has each node's GiB of 2 MiB pages."""
    total, pages = nodes * cores, pages or [0] * nodes
    every = [tuple(range(first, total * threads, total)) for first in range(total)]
    made = (
        Node(n, tuple(every[n * cores : (n + 1) * cores]), 1024 * GIB, {SMALL: pages[n] * GIB})
        for n in range(nodes)
    )
    return Topology(tuple(made), frozenset(isolated), frozenset(excluded))


def placed_on(host, drive_nodes=(None,), target=None, running=(), **fleet):
    drives = [Drive(f"drive{index}", node) for index, node in enumerate(drive_nodes)]
    return place(host, drives, FleetSpec(**fleet), TargetSpec(**target or {}), running)


def vcpus_of(placed):
    return [guest.vcpus for guest in placed.guests]


def compromises(placed):
    return drawing.drawings({"": placed})[0].compromises


@pytest.mark.parametrize(
    ("cores", "threads", "vms", "vcpus", "reactor", "expected"),
    [
        (6, 1, 2, 2, 1, [[2, 3], [4, 5]]),
        (3, 1, 3, 1, 1, [[2], [0], [2]]),
        (2, 1, 1, 1, 0, [[1]]),
        (2, 1, 72, 1, 0, [[1], [0]] * 36),
        (2, 2, 2, 1, 0, [[1], [3]]),
        (2, 2, 4, 1, 0, [[1], [3], [2], [0]]),
        (1, 1, 1, 1, 0, [[0]]),
    ],
)
def test_guests_share_the_targets_core_only_on_the_smallest_hosts(
    cores, threads, vms, vcpus, reactor, expected
):
    placed = placed_on(host_of(1, cores, threads), vms=vms, vcpus=vcpus)
    assert (placed.reactors, vcpus_of(placed)) == ([reactor], expected)


def test_vcpus_get_a_core_each_and_then_share_cores_within_a_guest():
    host = host_of(1, 8, 2)

    roomy, tight = (placed_on(host, vms=vms, vcpus=2) for vms in (3, 6))

    assert vcpus_of(roomy) == [[2, 3], [4, 5], [6, 7]]
    assert vcpus_of(tight) == [[core, core + 8] for core in range(2, 8)]
    assert all(guest.emulator == [0, 8] for guest in roomy.guests + tight.guests)


def test_isolated_cores_go_to_reactors_and_vcpus_but_not_to_qemus_own_threads():
    placed = placed_on(host_of(1, 8, 1, isolated=range(4, 8)), vms=2)
    assert (placed.reactors, vcpus_of(placed)) == ([4], [[5], [6]])
    assert placed.guests[0].emulator == [0, 1, 2, 3]


def test_reference_host_has_its_reactors_where_its_drives_are():
    host = host_of(2, 20, 2, pages=[256, 256])

    placed = placed_on(host, [0] * 6 + [1] * 18, {"cores": 4}, vms=72, vcpus=2, memory="4G")

    assert [drive.reactors for drive in placed.drives] == [[1]] * 6 + [[20, 21, 22]] * 18
    assert all(it.memory_node == placed.drives[it.drive].node for it in placed.guests)
    assert compromises(placed) == ["On node 1, 108 vCPUs share 34 CPUs."]


def test_guests_of_one_drive_take_an_idle_node_before_they_share_cpus():
    placed = placed_on(host_of(2, 4, 1), [1], vms=7)
    assert [guest.memory_node for guest in placed.guests] == [1, 1, 1, 0, 0, 0, 0]
    assert compromises(placed) == ["The drive is on another node for 4 guests."]


def test_hugepages_are_counted_on_each_node():
    def nodes_and_pages(pages):
        placed = placed_on(host_of(2, 8, 1, pages=pages), [1], vms=3, memory="2G")
        return [guest.memory_node for guest in placed.guests], placed.page_bytes

    assert nodes_and_pages([0, 6]) == ([1, 1, 1], SMALL)
    assert nodes_and_pages([2, 4]) == ([1, 1, 0], SMALL)
    assert nodes_and_pages([3, 3]) == ([1, 1, 1], None)


def test_missing_hugepages_are_asked_for_on_the_node_that_needs_them():
    host = host_of(2, 8, 1, pages=[3, 3])
    placed = placed_on(host, [1], vms=3, memory="2G", memory_backing="hugepages")
    wanted = r"need 6 GiB on node 1 and 3 GiB are free.*node1/hugepages/hugepages-2048kB/nr_"
    with pytest.raises(PenstockError, match=wanted):
        layout.check_memory(host, placed)


def test_named_cpus_and_nodes_win_over_the_drives_node():
    host = host_of(2, 4, 2)

    by_cpu = placed_on(host, [1], {"cpuset": "0,8"}, vms=3, cpuset=[2, "3"])
    by_node = placed_on(host, [1], vms=2, nodeset=0)

    assert (by_cpu.reactors, vcpus_of(by_cpu)) == ([0, 8], [[2], [3], [2]])
    assert "The drives of node 1 have no reactor on their node." in compromises(by_cpu)
    assert (by_node.reactors, [it.memory_node for it in by_node.guests]) == ([4], [0, 0])
    assert placed_on(host, [1], {"nodeset": 0}).reactors == [1]
    assert placed_on(host, [1], cpuset="12,13").reactors == [6]


def test_guests_avoid_the_siblings_of_a_running_target_outside_our_cpuset():
    placed = placed_on(host_of(1, 4, 2, excluded=[3]), running=[3], vms=12)
    assert {cpu for pins in vcpus_of(placed) for cpu in pins} == {0, 1, 2, 4, 5, 6}


def test_guest_is_not_bound_to_a_node_without_memory():
    first, second = host_of(2, 4, 1).nodes
    host = Topology((first, replace(second, memory_bytes=0)))
    assert placed_on(host, [1]).guests[0].memory_node == 0
    assert placed_on(host, [1], nodeset=1).guests[0].memory_node is None


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cpuset": "6-9"}, "fleet.cpuset: the host has no usable CPU 7-9; choose among 0-6"),
        ({"target": {"nodeset": 2}}, "target.nodeset: the host has no usable node 2"),
        ({"target": {"nodeset": 1, "cores": 4}}, "but target.nodeset has 3; lower `cores`"),
        ({"vms": 10**9}, "the most for one host is 4,096"),
    ],
)
def test_what_the_host_lacks_is_refused(keys, message):
    with pytest.raises(PenstockError, match=message):
        placed_on(host_of(2, 4, 1, excluded=[7]), **keys)


@pytest.mark.parametrize(("vms", "row"), [(18, "9R9"), (19, "9R+")])
def test_key_explains_each_mark(vms, row):
    placed = placed_on(host_of(1, 3, 1), vms=vms)
    *lines, key = drawing.as_text(drawing.drawings({"fleet": placed}))
    assert f"    {row}" in lines
    assert ("+ more than 9 vCPUs" in key) == ("+" in row)


def random_case(seed):
    rng = random.Random(seed)
    shape = rng.randint(1, 2), rng.choice([1, 2, 3, 4, 8, 20, 64]), rng.randint(1, 2)
    host = host_of(*shape if seed else (2, 64, 2), pages=rng.choices([0, 3, 20, 200], k=2))
    cores = [core for node in host.nodes for core in node.cores]
    isolated = rng.sample(cores, rng.choice([0, rng.randrange(len(cores))]))
    excluded = rng.sample(host.cpus, rng.choice([0, 0, rng.randrange(len(host.cpus))]))
    host = Topology(host.nodes, frozenset(sum(isolated, ())), frozenset(excluded))
    drives = rng.choices([None, *range(len(host.nodes))], [1, 4, 4][: len(host.nodes) + 1], k=24)
    target = {"cores": rng.randint(1, min(12, len(host.cpus)))}
    fleet = {"vms": rng.choice([1, 2, 5, 24, 72]), "vcpus": rng.choice([1, 1, 2, 3]), "memory": GIB}
    return host, placed_on(host, drives[: rng.choice([1, 2, 4, 24])], target, **fleet)


@pytest.fixture(scope="module")
def cases():
    return [random_case(seed) for seed in range(rounds(400))]


def cores_of(host, cpus):
    return {core for node in host.nodes for core in node.cores if set(core) & set(cpus)}


def free_cpus(host, placed, node=None):
    """The usable CPUs, on one node or on all, whose cores have no reactor."""
    taken = sum(cores_of(host, placed.reactors), ())
    return set(host.cpus).intersection(node.cpus if node else host.cpus).difference(taken)


def test_all_stays_within_the_cpuset_and_each_guest_within_one_node(cases):
    for host, placed in cases:
        assert len(set(placed.reactors)) == len(placed.reactors)
        assert set(placed.reactors) <= set(host.cpus)
        for guest in placed.guests:
            assert guest.emulator and {*guest.vcpus, *guest.emulator} <= set(host.cpus)
            assert set(guest.vcpus) <= set(host.nodes[guest.node].cpus)
            assert guest.memory_node == (guest.node if host.nodes[1:] else None)


def test_guests_are_dealt_evenly_over_the_drives(cases):
    for _, placed in cases:
        counts = Counter(guest.drive for guest in placed.guests)
        assert len(counts) == min(len(placed.drives), len(placed.guests))
        assert max(counts.values()) - min(counts.values()) <= 1


def test_reactors_have_whole_cores_if_the_host_has_enough(cases):
    for host, placed in cases:
        most = len(cores_of(host, host.cpus))
        assert len(cores_of(host, placed.reactors)) == min(most, len(placed.reactors))
        free = free_cpus(host, placed)
        for guest in placed.guests if len(cores_of(host, free)) > 1 else ():
            assert {*guest.vcpus, *guest.emulator} <= free & set(host.nodes[guest.node].cpus)


def test_each_disk_is_served_on_its_drives_node_if_there_are_reactors_enough(cases):
    for host, placed in cases:
        used = [placed.drives[guest.drive] for guest in placed.guests]
        homes = [it for it in host.nodes if any(drive.node == it.id for drive in used)]
        assert {cpu for drive in used for cpu in drive.reactors} == set(placed.reactors)
        for home in homes if len(placed.reactors) >= len(homes) else ():
            others = {cpu for node in homes if node != home for cpu in node.cpus}
            for drive in (it for it in used if it.node == home.id):
                if set(home.cpus) & set(host.cpus):
                    assert set(drive.reactors) & set(home.cpus)
                    assert not set(drive.reactors) & others


def test_no_cpu_or_core_is_shared_while_another_on_the_node_is_idle(cases):
    for host, placed in cases:
        load = Counter(cpu for guest in placed.guests for cpu in guest.vcpus)
        for node in host.nodes:
            free = free_cpus(host, placed, node)
            loads = [load[cpu] for cpu in free] or [0]
            assert max(loads) - min(loads) <= 1
            if sum(load[cpu] for cpu in node.cpus) <= len(cores_of(host, free)):
                assert all(sum(load[cpu] for cpu in core) <= 1 for core in node.cores)


def test_guest_leaves_its_drives_node_only_for_lack_of_cpus_or_memory(cases):
    for host, placed in cases:
        for guest in placed.guests:
            if (number := placed.drives[guest.drive].node) not in (None, guest.node):
                home, there = host.nodes[number], [it.node for it in placed.guests].count(number)
                lacks_cpus = (there + 1) * len(guest.vcpus) > len(free_cpus(host, placed, home))
                lacks_pages = placed.page_bytes and (there + 1) * GIB > home.hugepage_bytes[SMALL]
                assert lacks_cpus or lacks_pages


def test_no_node_gives_more_hugepages_than_it_has(cases):
    with_pages = [(host, placed) for host, placed in cases if placed.page_bytes]
    assert 0 < len(with_pages) < len(cases)
    for host, placed in with_pages:
        for node, guests in Counter(guest.node for guest in placed.guests).items():
            assert guests * GIB <= host.nodes[node].hugepage_bytes[SMALL]


def test_isolated_cores_of_a_node_are_taken_first(cases):
    for host, placed in cases:
        busy = {*placed.reactors, *(cpu for guest in placed.guests for cpu in guest.vcpus)}
        for node in host.nodes:
            idle = {cpu for core in node.cores if busy.isdisjoint(core) for cpu in core}
            if idle & host.isolated & set(host.cpus):
                assert busy.intersection(node.cpus) <= host.isolated


def test_drawing_shows_every_cpu_and_vcpu_once(cases):
    for host, placed in cases[:50]:
        (drawn,) = drawing.drawings({"fleet": placed, "its twin": placed})
        cpus = [cpu for node in drawn.nodes for core in node.cores for cpu in core]
        assert sorted(cpu.id for cpu in cpus) == sorted({*host.cpus, *host.excluded})
        assert sum(cpu.vcpus for cpu in cpus) == sum(map(len, vcpus_of(placed)))
