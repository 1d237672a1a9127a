"""`fleet down` deletes only what the fleet made. These fleets have storage, and no guests."""

import json
import os
import subprocess
import uuid
from pathlib import Path

import pytest

from penstock.baselines import spdk
from penstock.specs import FleetSpec, TargetSpec
from penstock.storage import disks, files, pools, snapshots
from penstock.target import Target, running_target, start_target
from penstock.util import processes
from penstock.util.daemons import Daemon
from penstock.util.units import MIB
from penstock.vm import fleet_state, fleet_storage, hypervisor
from penstock.vm.fleet_state import FleetState, Member

from ..framework.waiting import wait_until

SPEC = FleetSpec(vms=2, mix=["blk/lvol", "scsi/split"], disk_size="16M", thin=True)


def new_state(state_dir, rpc_socket=None):
    (folder := state_dir / "lab").mkdir()
    return FleetState(
        name="lab",
        id=uuid.uuid4().hex,
        folder=folder,
        uri=hypervisor.private_uri(folder),
        rpc_socket=rpc_socket or folder / "rpc.sock",
        accel="tcg",
        hugepages=False,
        target_cores=[0],
        members=[
            Member(name=f"lab-{n}", stack=SPEC.stack_of(n), disk=f"vm{n}", cpus=[0]) for n in (0, 1)
        ],
    )


@pytest.fixture
def shared(state_dir):
    """A fleet on the bdev `drive` of the user's target."""
    with running_target(state_dir) as running:
        files.create_file(state_dir / "drive", fleet_storage.needed_bytes(SPEC))
        files.create_bdev(running.client, "drive", "aio", 512, state_dir / "drive")
        state = new_state(state_dir, running.client.rpc_socket)
        fleet_storage.serve(state, SPEC, ["drive"], state_dir, force=False)
        yield state


@pytest.fixture
def own(state_dir):
    """A fleet with a target and a scratch file of its own."""
    state = new_state(state_dir)
    running = start_target(state.folder, extra_args=["--state-dir", str(state.folder / "target")])
    try:
        state.penstockd = Daemon.of(running.process.pid)
        bases = fleet_storage.create_bases(state, SPEC, TargetSpec())
        fleet_storage.serve(state, SPEC, bases, state_dir, force=False)
        yield state
    finally:
        running.stop()
        running.client.stop()


@pytest.fixture(params=["shared", "own"])
def state(request):
    return request.getfixturevalue(request.param)


def names(state):
    return [disk.name for disk in disks.list_disks(Target(state.rpc_socket))]


def add_disk(state):
    disks.create_in_pool(Target(state.rpc_socket), "mine", state.pools[0], MIB)


def test_what_the_user_added_to_the_pool_is_named_and_goes_only_by_force(penstock, state):
    target = Target(state.rpc_socket)
    add_disk(state)
    snapshots.take(target, "vm0", "kept")
    target.call("bdev_lvol_create", lvs_name=state.pools[0], lvol_name="bare", size_in_mib=1)
    before = target.bdevs().keys()

    said = penstock("fleet", "down", "lab", status=1).stderr

    wanted = ("disk mine", "snapshot vm0@kept", f"volume {state.pools[0]}/bare", "--force")
    assert all(each in said for each in wanted) and "disk vm" not in said
    assert (names(state), target.bdevs().keys()) == (["mine", "vm0", "vm1"], before)

    penstock("fleet", "down", "lab", "--force")

    assert not state.folder.exists()
    if not state.penstockd:
        assert (list(target.bdevs()), names(state), pools.list_pools(target)) == (["drive"], [], [])


def test_users_disks_elsewhere_stay_whatever_their_names(penstock, shared):
    target = Target(shared.rpc_socket)
    disks.delete(target, "vm1")
    theirs = [f"data-{shared.id[:8]}", "vm1"]
    for name in theirs:
        disks.create(target, name, backend="malloc", size_bytes=MIB)

    penstock("fleet", "down", "lab")

    assert names(shared) == theirs


def test_users_disk_on_a_split_or_in_the_memory_of_the_fleet_is_named(penstock, own, tmp_path):
    target = Target(own.rpc_socket)
    part = disks.find(target, "vm1").bdev
    disks.delete(target, "vm1")
    disks.create_on_bdev(target, "on-split", part)
    disks.create(target, "in-memory", backend="malloc", size_bytes=MIB)
    disks.create(target, "outside", path=tmp_path / "outside.raw", size_bytes=MIB)

    said = penstock("fleet", "down", "lab", status=1).stderr

    assert "disk in-memory, disk on-split." in said and "outside" not in said


def test_clean_up_after_a_killed_command_keeps_the_users_disk(penstock, own):
    add_disk(own)
    with subprocess.Popen(["sleep", "600"]) as command:
        own.owner = Daemon.of(command.pid)
        command.kill()
    own.save()
    own.penstockd.stop()  # As after a reboot.
    wait_until(lambda: not processes.accepts_connections(own.rpc_socket))

    said = penstock("fleet", "list").stderr

    assert "disk mine" in said
    assert "mine" in names(own) and fleet_state.load("lab").owner is None
    disks.delete(Target(own.rpc_socket), "mine")
    penstock("fleet", "down", "lab")
    assert not own.folder.exists() and not processes.accepts_connections(own.rpc_socket)


def serve_without_tags(state):
    """Create the fleet's storage and its record as the release dd5b2cc does."""
    target = Target(state.rpc_socket)
    target.call("bdev_malloc_create", name="drive", num_blocks=131072, block_size=512)
    first, second = target.call("bdev_split_create", base_bdev="drive", split_count=2)
    target.call("bdev_lvol_create_lvstore", bdev_name=second, lvs_name="old")
    volume = target.call("bdev_lvol_create", lvs_name="old", lvol_name="v", size_in_mib=1)
    spdk.export(target, "vm0", volume, scsi=False)
    spdk.export(target, "vm1", first, scsi=True)
    record = state.model_dump(mode="json", exclude={"tags_objects", "pools", "split_bdevs"})
    state.file.write_text(json.dumps(record | {"pool": "old", "split_bdev": "drive"}))
    state.pools = ["old"]


def test_fleet_of_the_first_release_is_known_by_its_record(penstock, state_dir):
    with running_target(state_dir) as running:
        target, state = running.client, new_state(state_dir, running.client.rpc_socket)
        serve_without_tags(state)
        add_disk(state)

        assert "with it: disk mine." in penstock("fleet", "down", "lab", status=1).stderr
        disks.delete(target, "mine")
        penstock("fleet", "down", "lab")

        assert (list(target.bdevs()), target.controllers()) == (["drive"], {})


@pytest.mark.release
def test_fleet_whose_own_target_is_of_the_earlier_release_goes_down(
    penstock, state_dir, monkeypatch
):
    state = new_state(state_dir)
    with monkeypatch.context() as patch:
        patch.setenv("PENSTOCKD", str(Path(os.environ["PENSTOCK_EARLIER"]).resolve()))
        running = start_target(state.folder)
    try:
        state.penstockd = Daemon.of(running.process.pid)
        serve_without_tags(state)

        penstock("fleet", "down", "lab")

        assert not state.folder.exists() and not state.penstockd.is_running()
    finally:
        running.stop()
        running.client.stop()


def test_spdk_baseline_needs_no_method_of_ours(state_dir, monkeypatch):
    request = Target.request

    def as_spdk(target, method, params):
        assert not method.startswith("penstock_")
        return request(target, method, params)

    with running_target(state_dir) as running, monkeypatch.context() as patch:
        patch.setattr(Target, "request", as_spdk)
        target, state = running.client, new_state(state_dir, running.client.rpc_socket)
        state.baseline, baseline = Daemon.of(running.process.pid), spdk.Spdk()
        target.call("bdev_malloc_create", name="storage", num_blocks=131072, block_size=512)
        for member, bdev in zip(
            state.members, spdk._cut(state, 0, SPEC, state.members), strict=True
        ):
            spdk.export(target, member.disk, bdev, scsi="scsi" in member.stack)
        before = baseline.served_ios(state, [])
        perf = str(processes.find_own_program("penstock-perf"))
        sockets = ("--blk", running.socket_dir / "vm0", "--scsi", running.socket_dir / "vm1")
        processes.run(perf, "vhost", *sockets, "-q", "2", "--batches", "3")

        assert baseline.served_ios(state, []) == {disk: before[disk] + 6 for disk in ("vm0", "vm1")}
        assert baseline.additions(state) == []
        target.call("bdev_lvol_create", lvs_name="pool", lvol_name="mine", size_in_mib=1)
        assert baseline.additions(state) == ["volume pool/mine"]
