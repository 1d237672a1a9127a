"""A fleet's storage on several drives, from the refusals to the removal. No guest boots."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

import pytest
from pydantic import ValidationError

from penstock.baselines import spdk
from penstock.errors import PenstockError
from penstock.fleets import layout, lifecycle
from penstock.fleets.layout import Setup
from penstock.host import topology
from penstock.host.topology import Node, Topology
from penstock.specs import FleetSpec, TargetSpec
from penstock.storage import disks, files, pools
from penstock.target import Target, running_target
from penstock.util import processes
from penstock.util.units import GIB, MIB
from penstock.vm import fleet_storage
from penstock.vm.guest_image import Image


@pytest.fixture
def paths(tmp_path):
    made = [tmp_path / name for name in "abc"]
    for path in made:
        files.create_file(path, 64 * MIB)
    return made


@pytest.fixture
def two_nodes(monkeypatch, paths):
    """Two of our CPUs pose as a node each. Drive b is on the second. Returns the CPUs."""
    cpus = sorted(os.sched_getaffinity(0))[:2]
    nodes = tuple(Node(number, ((cpu,),), 64 * GIB) for number, cpu in enumerate(cpus))
    monkeypatch.setattr(topology, "here", lambda: Topology(nodes))
    monkeypatch.setattr(topology, "node_of_path", lambda path: int(path.name == "b"))
    return cpus


@contextmanager
def served(target_spec, image=None, *, force=False, **fleet):
    """All that `up` does before it defines the guests."""
    spec = FleetSpec(**{"disk_size": "1M"} | fleet)
    lifecycle.check("lab", spec, target_spec, force=force)
    state = layout.lay_out("lab", spec, target_spec, None)
    state.folder.mkdir()
    try:
        lifecycle._serve(state, spec, target_spec, Image(image or Path()), force=force)
        yield state
    finally:
        lifecycle.down(state)


def overwrite(state, index):
    socket, perf = state.folder / "vhost" / state.members[index].disk, "penstock-perf"
    words = ["vhost", "--blk", socket, "-w", "write", "-o", "65536", "-q", "4", "-t", "0.2"]
    processes.run(processes.find_own_program(perf), *words)


@pytest.mark.parametrize("stack", ["blk/split", "qsd/blk"])
def test_guests_take_the_drives_in_turn(paths, stack):
    with served(TargetSpec(path=paths), stack=stack, vms=5) as state:
        for index in (2, 4):
            overwrite(state, index)

    written = [[any(it.read_bytes()[n * MIB : (n + 1) * MIB]) for n in range(3)] for it in paths]
    assert written == [[False] * 3, [False, True, False], [True, False, False]]


def test_each_drive_has_its_own_pool_and_clones_and_is_left_clean(paths, tmp_path):
    for path in paths:
        os.truncate(path, 5 * GIB)
    files.create_file(Image(tmp_path).root, 8 * MIB)
    mix = ["blk/lvol", "scsi/split"]

    with served(TargetSpec(path=paths), tmp_path, mix=mix, vms=6, boot="clone") as state:
        target = Target(state.rpc_socket)
        assert len(set(state.pools)) == 3
        for index, member in enumerate(state.members):
            assert disks.find(target, member.boot_disk).pool == state.pools[index % 3]
            wanted = None if index % 2 else state.pools[index % 3]
            assert disks.find(target, member.disk).pool == wanted

    for path in paths:
        files.check_holds_no_data(path)


def test_simulated_drives_with_the_same_settings_are_two_drives():
    with served(TargetSpec(nvme=["memory:", "memory:"]), vms=3) as state:
        found = [disks.find(Target(state.rpc_socket), it.disk).bdev for it in state.members]
    assert found == ["Nvme0n1p0", "Nvme1n1p0", "Nvme0n1p1"]


def test_running_targets_bdevs_are_given_back_as_they_were(target):
    for name in "ab":
        files.create_bdev(target, name, "malloc", 512, 32 * MIB)
    spec = TargetSpec(rpc_socket=target.rpc_socket, bdev=["a", "b"])

    with served(spec, mix=["blk/lvol", "blk/split", "scsi/split"], vms=4) as state:
        assert (state.split_bdevs, len(pools.list_pools(target))) == (["a", "b"], 2)

    assert (sorted(target.bdevs()), target.controllers()) == (["a", "b"], {})


def test_disk_is_served_by_the_reactor_of_its_drives_node(paths, two_nodes):
    with served(TargetSpec(path=paths, cores=2), mix=["blk/split", "scsi/lvol"], vms=6) as state:
        controllers = Target(state.rpc_socket).controllers()
    masks = [int(controllers[member.disk]["cpumask"], 16) for member in state.members]
    assert masks == [1 << two_nodes[node] for node in (0, 1, 0)] * 2


@pytest.mark.parametrize("scsi", [False, True])
def test_spdks_controller_gets_the_reactors_of_its_drives_node(state_dir, two_nodes, scsi):
    """Our target stands in for SPDK. Both refuse a parameter that a method lacks."""
    with running_target(state_dir, cores=two_nodes) as running:
        target = running.client
        files.create_bdev(target, "a", "malloc", 512, MIB)
        spdk.export(target, "vm0", "a", scsi=scsi, cpumask=f"[{two_nodes[1]}]")
        assert int(target.controllers()["vm0"]["cpumask"], 16) == 1 << two_nodes[1]


def test_storage_daemon_has_its_threads_on_the_drives_nodes(paths, two_nodes):
    with served(TargetSpec(path=paths, cores=2), stack="qsd/blk", vms=3) as state:
        tasks = Path(f"/proc/{state.baseline.pid}/task")

        def run_ns(cpu):
            pinned = (it for it in tasks.iterdir() if os.sched_getaffinity(int(it.name)) == {cpu})
            return sum(int((it / "schedstat").read_text().split()[0]) for it in pinned)

        for index, node in enumerate((0, 1, 0)):
            before = list(map(run_ns, two_nodes))
            overwrite(state, index)
            spent = [run_ns(cpu) - ns for cpu, ns in zip(two_nodes, before, strict=True)]
            assert spent[node] > spent[1 - node]


def test_drive_with_data_is_refused_although_this_fleet_would_not_reach_it(paths):
    processes.run("mkfs.ext4", "-q", paths[2])
    with pytest.raises(PenstockError, match=r"/c holds data \(ext4\)"):
        lifecycle.check("lab", FleetSpec(disk_size="1M"), TargetSpec(path=paths))


def test_refusal_names_every_drive_that_force_would_overwrite(paths):
    for path in paths[::2]:
        processes.run("mkfs.ext4", "-q", path)
    with pytest.raises(PenstockError, match=r"/a holds data \(ext4\) and .*/c holds data"):
        lifecycle.check("lab", FleetSpec(disk_size="1M"), TargetSpec(path=paths))


def test_nvme_drive_is_refused_under_the_name_that_the_user_gave():
    spec = TargetSpec(nvme=["memory:", "memory:size_mib=8"])
    with (
        pytest.raises(PenstockError, match=r"^memory:size_mib=8 is 8 MiB, too small"),
        served(spec, vms=2, disk_size="16M"),
    ):
        pass


@pytest.mark.parametrize("flaw", ["in use by", "read-only"])
def test_forced_drive_keeps_its_data_if_a_later_one_cannot_be_used(target, paths, flaw):
    processes.run("mkfs.ext4", "-q", paths[0])
    before = paths[0].read_bytes()
    files.open_file(target, "a", paths[0], readonly=False)
    files.open_file(target, "b", paths[1], readonly=flaw == "read-only")
    if flaw == "in use by":
        disks.create_on_bdev(target, "mine", "b")
    spec = TargetSpec(rpc_socket=target.rpc_socket, bdev=["a", "b"])

    with (
        pytest.raises(PenstockError) as caught,
        served(spec, force=True, stack="blk/lvol", vms=2),
    ):
        pass

    is_unchanged = paths[0].read_bytes() == before
    assert is_unchanged and str(caught.value).startswith(f"b is {flaw}")


@pytest.mark.parametrize("has_volume", [True, False])
def test_drive_that_has_failed_leaves_no_pool_on_the_others(target, paths, has_volume):
    for path in paths:
        files.open_file(target, path.name, path, readonly=False)
    target.call("bdev_error_create", base_name="a")
    spec = TargetSpec(rpc_socket=target.rpc_socket, bdev=["EE_a", "b", "c"])

    with served(spec, stack="blk/lvol", vms=3) as state:
        if not has_volume:  # The failure then shows only when the pool itself is erased.
            disks.delete(target, state.members[0].disk)
        fault = {"io_type": "all", "error_type": "failure", "num": 10**6}
        target.call("bdev_error_inject_error", name="EE_a", **fault)

    assert (pools.list_pools(target), target.controllers()) == ([], {})
    for path in paths[1:]:
        files.check_holds_no_data(path)


@pytest.mark.root
@pytest.mark.parametrize(("flag", "suffix"), [("-P", ""), ("-P", "p1"), ("-o4096", "")])
def test_file_and_a_loop_device_on_it_are_refused_even_by_force(paths, flag, suffix):
    loop = processes.run("losetup", "--find", "--show", flag, paths[0]).strip()
    try:
        if suffix:
            processes.run("addpart", loop, "1", "2048", "8192")
        spec = TargetSpec(path=[paths[0], loop + suffix])
        with pytest.raises(PenstockError, match="are the same storage"):
            lifecycle.check("lab", FleetSpec(disk_size="1M"), spec, force=True)
    finally:
        processes.run("losetup", "--detach", loop)


def test_each_drive_must_hold_its_own_share(paths):
    os.truncate(paths[1], 33 * MIB)
    lifecycle.check("lab", FleetSpec(vms=4, disk_size="32M"), TargetSpec(path=paths))
    with pytest.raises(PenstockError, match="/b is 33 MiB, too small for 2 disks"):
        lifecycle.check("lab", FleetSpec(vms=5, disk_size="32M"), TargetSpec(path=paths))


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_file_under_two_names_is_refused_even_by_force(paths, tmp_path, link):
    link(tmp_path / "again", paths[1])
    spec = TargetSpec(path=[*paths, tmp_path / "again"])
    with pytest.raises(PenstockError, match=r"/b and .*/again are the same storage"):
        lifecycle.check("lab", FleetSpec(disk_size="1M"), spec, force=True)


def test_bdev_under_two_names_is_refused_even_by_force(target):
    files.create_bdev(target, "a", "malloc", 512, 8 * MIB)
    spec = TargetSpec(rpc_socket=target.rpc_socket, bdev=["a", target.bdevs()["a"]["uuid"]])
    with pytest.raises(PenstockError, match="are the same storage"):
        lifecycle.check("lab", FleetSpec(disk_size="1M"), spec, force=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--nvme 5e:00.0 --nvme 0000:5E:00.0", "--nvme: 0000:5e:00.0 is named twice"),
        ("--path a --path ./a", "--path: a is named twice"),
        ("--target-cpuset 0 --cores 2", "--target-cpuset: 2 reactors need a CPU each"),
        ("--cpuset 0 --nodeset 0", "--nodeset: give `cpuset` or `nodeset`"),
        ("--cpuset 8000", "fleet.cpuset: the host has no usable CPU 8000"),
        ("--page-size 4k", '--page-size: a hugepage is "2MiB" or "1GiB"'),
        ("--page-size 1G", "--memory: pages of 1 GiB need a whole number"),
        ("--stack blk", "--stack: 'blk' is not allowed"),
    ],
)
def test_bad_flag_is_named(penstock, flags, message):
    assert message in penstock("fleet", "up", *flags.split(), status=1).stderr


def test_too_many_drives_are_refused():
    with pytest.raises(ValidationError, match="the most is 256"):
        TargetSpec(path=[f"/{number}" for number in range(257)])


@pytest.mark.parametrize("stored", [None, "/a", ["/a", "/b"]])
def test_results_keep_null_and_a_single_drive_as_plain_values(stored):
    assert json.loads(TargetSpec(path=stored).model_dump_json())["path"] == stored


@pytest.mark.parametrize(("vms", "mib"), [(1, 64), (3, 40), (4, 32), (5, 20), (9, 13)])
def test_divided_drives_get_equal_disks_that_fit_on_all(paths, vms, mib):
    os.truncate(paths[1], 40 * MIB)
    divided = layout.divide(Setup(FleetSpec(vms=vms), TargetSpec(path=paths)))
    assert divided.fleet.disk_size == mib * MIB


def test_divided_nvme_drives_are_filled():
    target_spec = TargetSpec(nvme=["memory:", "memory:size_mib=128"])
    spec = layout.divide(Setup(FleetSpec(vms=4, stack="blk/lvol"), target_spec)).fleet
    assert fleet_storage.needed_bytes(spec.dealt(2)[0]) in (63 * MIB, 64 * MIB)
    with served(target_spec, **spec.model_dump()) as state:
        assert len(state.pools) == 2
