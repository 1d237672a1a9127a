"""Volumes under concurrent I/O: racing first writes and unmaps, and changes made online."""

import itertools
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from penstock.util import processes

from ..framework import effort
from ..framework.lvols import CLUSTER, Store, assert_same, attached, check_file, read_all
from ..framework.mock_guest import blk
from ..framework.mock_guest.memory import KIB, MIB
from ..framework.mock_guest.protocol import DEADLINE_S
from ..framework.rig import noise
from ..framework.waiting import wait_until

QUEUES = 4


@pytest.fixture
def rig(start):
    """A daemon with two reactors, if the host has the cores."""
    return start(cores=sorted(os.sched_getaffinity(0))[:2])


@pytest.mark.parametrize("leaf", ["uring", "malloc", "nvme:p4510"])
@pytest.mark.parametrize("shape", ["thin", "thick", "clone"])
@pytest.mark.parametrize("stride", [512, 31 * KIB], ids=["one granule", "one cluster"])
def test_concurrent_first_writes_are_all_kept(rig, leaf, shape, stride):
    store = Store(rig, rig.bdev(leaf, size=40 * MIB))
    store.create("disk", 16 * MIB, thin=shape != "thick")
    if shape == "clone":
        store.fill("disk")
        store.snapshot("disk", "then")
    with attached(rig, store["disk"], queues=QUEUES) as guest:
        reactors = rig.call("framework_get_reactors")["reactors"]
        assert all(reactor["lw_threads"] for reactor in reactors)
        for cluster in range(clusters := effort.rounds(16)):
            writes = {cluster * CLUSTER + slot * stride: noise(512) for slot in range(32)}
            requests = [
                guest.begin_write(offset, data, queue=number % QUEUES)
                for number, (offset, data) in enumerate(writes.items())
            ]
            for request, (offset, data) in zip(requests, writes.items(), strict=True):
                request.result()
                store.images["disk"][offset : offset + 512] = data
    assert store.used() == {"thin": clusters, "thick": 16, "clone": 16 + clusters}[shape]
    store.verify()


def store_with_one_cluster(rig, base):
    """`disk` has the only cluster that `other` could get."""
    store = Store(rig, base)
    store.create("filler", (store.free() - 1) * CLUSTER, thin=False)
    store.create("disk", MIB)
    store.create("other", MIB)
    store.fill("disk")
    return store


def with_rare_slow_writes(rig):
    """A bdev that holds each hundredth write back, so that later requests pass it."""
    latencies = {"avg_read_latency": 0, "p99_read_latency": 0, "avg_write_latency": 0}
    base = {"name": "slow", "base_bdev_name": rig.bdev("uring")}
    return rig.call("bdev_delay_create", **base, **latencies, p99_write_latency=10**6)


def leave_one_write_in_flight(guest, data):
    writes = [guest.begin_write(at * len(data), data) for at in range(100)]
    wait_until(lambda: sum(not write.is_done() for write in writes) <= 1)
    return writes


def test_write_that_an_unmap_overtakes_never_lands_in_the_next_owner(rig):
    store = store_with_one_cluster(rig, with_rare_slow_writes(rig))
    with attached(rig, store["disk"], ring_size=512) as guest:
        other = rig.guest("blk", store["other"])
        writes = leave_one_write_in_flight(guest, noise(512))
        guest.discard(0, CLUSTER)
        store.write_through(other, "other", 0, CLUSTER)
        for write in writes:
            write.result()
        assert_same(other.read(0, CLUSTER), store.images["other"])


def test_read_that_an_unmap_overtakes_never_sees_the_next_owner(rig):
    store = store_with_one_cluster(rig, rig.delayed(rig.bdev("uring"), read_s=0.4))
    with attached(rig, store["disk"]) as guest, attached(rig, store["other"]) as other:
        read = guest.begin_read(0, 4 * KIB)
        rig.await_taken(guest, read)
        guest.discard(0, CLUSTER)
        store.write_through(other, "other", 0, CLUSTER)
        assert_same(read.result(), store.images["disk"][: 4 * KIB])


def test_slow_write_never_changes_a_snapshot_that_was_taken_over_it(rig):
    store = Store(rig, with_rare_slow_writes(rig))
    store.create("disk", MIB)
    store.fill("disk")
    with attached(rig, store["disk"], ring_size=512) as guest:
        writes = leave_one_write_in_flight(guest, noise(512))
        at_first = read_all(rig, store.snapshot("disk", "then"))
        for write in writes:
            write.result()
    assert_same(read_all(rig, store["then"]), at_first)


def test_guest_may_leave_with_first_writes_in_flight(rig):
    store = Store(rig, rig.delayed(rig.bdev("uring", size=32 * MIB), write_s=0.05))
    controller = rig.serve("blk", store.create("disk", 16 * MIB))
    guest, data = rig.connect(controller, without=blk.F_FLUSH), noise(4 * KIB)
    writes = [guest.begin_write(cluster * CLUSTER, data) for cluster in range(16)]
    rig.await_taken(guest, writes[0])
    guest.close()
    wait_until(lambda: rig.guest_mappings() == 0)
    guest = rig.connect(controller)
    found = {guest.read(cluster * CLUSTER, len(data)) for cluster in range(16)}
    assert found - {bytes(len(data))} == {data}


@contextmanager
def verifying_load(rig, kind, bdev, io_size):
    """Yields a function that says whether the load is still running."""
    controller = rig.serve(kind, bdev)
    command = [processes.find_own_program("penstock-perf"), "vhost", f"--{kind}"]
    command += [rig.socket(controller), "-w", "verify", "-t", "2", "-q", "4", "--queues", "2"]
    command += ["-o", io_size, "--format", "json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as load:
        try:
            wait_until(lambda: rig.iostat(bdev)["num_write_ops"] or load.poll() is not None)
            yield lambda: load.poll() is None
            output, errors = load.communicate(timeout=DEADLINE_S)
        finally:
            load.kill()
    assert load.returncode == 0, errors
    assert json.loads(output)
    rig.call("vhost_delete_controller", ctrlr=controller)


@pytest.mark.parametrize(("kind", "io_size"), [("blk", "4k"), ("scsi", "12k"), ("blk", "300k")])
def test_every_online_change_leaves_a_verifying_load_undisturbed(rig, kind, io_size):
    store, golden = Store(rig, rig.bdev("uring", size=128 * MIB)), rig.bdev("aio", size=4 * MIB)
    disk = store.clone_bdev(golden, "disk", bytes(4 * MIB))
    uuid = store.volumes()["disk"]["uuid"]

    def call(method, **params):
        rig.call(f"bdev_lvol_{method}", **params)

    with verifying_load(rig, kind, disk, io_size) as is_running:
        for turn in itertools.count():
            for name in ("first", "second", "third"):
                call("snapshot", lvol_name=disk, snapshot_name=name)
            frozen = read_all(rig, store["second"])
            call("clone", snapshot_name=store["second"], clone_name="copy")
            call("decouple_parent", name=disk)
            call("delete", name=store["first"])
            call("rename", old_name=disk, new_name="moved")
            call("rename", old_name=uuid, new_name="disk")
            call("rename_lvstore", old_name=store.name, new_name=store.name)
            with store.file.open("r+b") as file:
                file.truncate((129 + turn) * MIB)
            rig.call("bdev_uring_rescan", name=store.base)
            call("grow_lvstore", lvs_name=store.name)
            if kind == "blk" and turn < 4:
                call("resize", name=disk, size_in_mib=5 + turn)
            if turn % 2 == 0:
                call("inflate", name=disk)
            call("delete", name=store["second"])
            assert_same(read_all(rig, store["copy"]), frozen)
            call("delete", name=store["copy"])
            call("delete", name=store["third"])
            if not is_running():
                break
    store.close()
    assert check_file(rig, store.file)["lvols"] == ["disk"]


def test_concurrent_callers_each_get_their_own_volumes(rig):
    store = Store(rig)

    def churn(caller):
        name = f"disk{caller}"
        for _ in range(5):
            store.create(name, MIB)
            store.write(name, (0, 4 * KIB))
            store.snapshot(name, f"then{caller}")
            store.delete(name)
            assert_same(read_all(rig, store[f"then{caller}"]), store.images[f"then{caller}"])
            store.delete(f"then{caller}")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))
    assert (store.volumes(), store.used()) == ({}, 0)
