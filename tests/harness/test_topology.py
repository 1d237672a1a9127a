"""Reading a host's topology from a made-up sysfs, and describing it in a file."""

import os

import pytest

from penstock.host import affinity, nvme, topology
from penstock.plans import described_hosts
from penstock.util.daemons import Daemon
from penstock.util.units import GIB, MIB

CPUS, NODES = "sys/devices/system/cpu", "sys/devices/system/node"
SMALL, LARGE = (f"hugepages/hugepages-{kib}kB" for kib in (2048, 1048576))
ONLINE = range(7)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.fixture
def server(tmp_path):
    """Two sockets whose CPUs alternate, with one sibling offline, and a node of memory alone."""
    files = {f"{CPUS}/online": "0-6", f"{CPUS}/isolated": "2-3,6-7"}
    for cpu in ONLINE:
        files[f"{CPUS}/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 4},{cpu % 4 + 4}"
    for node, cpus, small, large in ((0, "0,2,4,6", 10, 0), (1, "1,3,5,7", 2, 3), (10, "", 0, 0)):
        lines = {"MemTotal": 9999999, "MemFree": 1024, "Active": 77, "Inactive(file)": 2048}
        files |= {
            f"{NODES}/node{node}/cpulist": cpus,
            f"{NODES}/node{node}/meminfo": "\n".join(
                f"Node {node} {name}: {kib} kB" for name, kib in lines.items()
            ),
            f"{NODES}/node{node}/{SMALL}/free_hugepages": small,
            f"{NODES}/node{node}/{LARGE}/free_hugepages": large,
        }
    for pool, free, reserved in ((SMALL, 12, 4), (LARGE, 3, 0)):
        files[f"sys/kernel/mm/{pool}/free_hugepages"] = free
        files[f"sys/kernel/mm/{pool}/resv_hugepages"] = reserved
    write(tmp_path, files)
    return tmp_path


def test_nodes_have_their_cores_memory_and_unreserved_hugepages(server):
    first, second, third = topology.read(server, ONLINE, ONLINE).nodes

    assert (first.cores, second.cores, third.cores) == (((0, 4), (2, 6)), ((1, 5), (3,)), ())
    assert (first.memory_bytes, third.id) == (3 * MIB, 10)
    assert first.hugepage_bytes == {2 * MIB: 16 * MIB, GIB: 0}
    assert second.hugepage_bytes == {2 * MIB: 4 * MIB, GIB: 3 * GIB}


@pytest.mark.parametrize(
    ("affinity", "cpuset", "usable"),
    [
        ({0, 1, 4, 5}, ONLINE, list(ONLINE)),
        ({0, 4}, ONLINE, [0, 4]),
        ({0, 1}, {0, 1, 2}, [0, 1, 2]),
    ],
    ids=["as isolcpus leaves it", "taskset", "cpuset"],
)
def test_isolated_cpus_are_usable_unless_the_user_keeps_us_off(server, affinity, cpuset, usable):
    assert topology.read(server, affinity, cpuset).cpus == usable


def test_node_outside_the_cpuset_has_no_memory_for_us(server):
    write(server, {"proc/self/status": "Mems_allowed_list:\t0"})
    second = topology.read(server, ONLINE, ONLINE).nodes[1]
    assert (second.memory_bytes, second.hugepage_bytes) == (0, {})


def test_host_without_numa_or_sysfs_is_one_node(tmp_path):
    write(tmp_path, {"proc/meminfo": "MemAvailable: 1024 kB"})
    (node,) = topology.read(tmp_path, {0, 1}, {0, 1}).nodes
    assert (node.cores, node.memory_bytes) == (((0,), (1,)), MIB)


def test_reading_this_host_leaves_our_affinity_alone():
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(before)])
    try:
        assert min(before) in topology.here().cpus
        assert os.sched_getaffinity(0) == {min(before)}
    finally:
        os.sched_setaffinity(0, before)


@pytest.mark.parametrize(
    ("folder", "node"),
    [
        ("pci0/a/nvme/nvme0/nvme0n1/nvme0n1p1", 1),
        ("pci0/unknown/sda", None),
        ("virtual/dm-0", 1),
        ("virtual/md0", None),
        ("virtual/subsystem/nvme0n1", 1),
    ],
)
def test_file_is_on_the_node_of_the_devices_beneath_it(tmp_path, folder, node):
    devices, controller = tmp_path / "sys/devices", "pci0/a/nvme/nvme0"
    nodes = {"pci0/a": 1, controller: 1, "pci0/b": 0, "pci0/unknown": -1}
    write(devices, {f"{device}/numa_node": number for device, number in nodes.items()})
    number = tmp_path.stat().st_dev
    for link, to in {
        "virtual/dm-0/slaves/a": f"{controller}/nvme0n1",
        "virtual/md0/slaves/a": f"{controller}/nvme0n1",
        "virtual/md0/slaves/b": "pci0/b/sdb",
        "virtual/subsystem/nvme0n1/device": "virtual/subsystem",
        "virtual/subsystem/nvme0": controller,
        f"../dev/block/{os.major(number)}:{os.minor(number)}": folder,
    }.items():
        (devices / to).mkdir(parents=True, exist_ok=True)
        (devices / link).parent.mkdir(parents=True, exist_ok=True)
        (devices / link).symlink_to(devices / to)

    assert topology.node_of_path(tmp_path, tmp_path) == node


def test_description_of_a_host_reads_back_as_that_host(server):
    host = topology.read(server, ONLINE, ONLINE)
    drives = [
        nvme.Drive("0000:5e:00.0", None, None, GIB, 1, "nvme", 1, ["nvme3n1"], []),
        nvme.Drive("0000:5f:00.0", None, None, None, None, "vfio-pci", 2, [], []),
    ]
    (server / "host.toml").write_text(described_hosts.describe(host, drives, kvm=False))

    described = described_hosts.read(server / "host.toml")

    assert (described.topology, described.kvm) == (host, False)
    (by_path,) = described.drives("path").values()
    assert (by_path.name, by_path.node, by_path.size_bytes) == ("/dev/nvme3n1", 1, GIB)
    assert sorted(described.drives("nvme")) == [drive.address for drive in drives]


@pytest.mark.parametrize("text", ["", "3", "0-3,8,10-11"])
def test_lists_of_cpus_are_written_as_they_are_read(text):
    assert topology.format_list(topology.parse_list(text)) == text


@pytest.mark.parametrize("text", ["3-1", "0x3", "-1", "0-99999999", "1 2"])
def test_bad_list_of_cpus_is_refused(text):
    with pytest.raises(ValueError, match=r"write it like|too high"):
        topology.parse_list(text)


def test_affinity_that_is_reset_during_a_block_is_given_back():
    every = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(every)])
    try:
        with affinity.kept(Daemon.current()):
            os.sched_setaffinity(0, every)
        assert os.sched_getaffinity(0) == {max(every)}
    finally:
        os.sched_setaffinity(0, every)
