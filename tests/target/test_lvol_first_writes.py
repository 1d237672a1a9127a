"""First writes that need no flush are done by the reactors, and not by the store's thread."""

import os
import signal
import subprocess
from contextlib import contextmanager

import pytest

from ..framework.lvols import CLUSTER, Store, assert_same, attached, check_file, read_all
from ..framework.mock_guest.memory import KIB, MIB
from ..framework.rig import AS_ROOT, make_file, noise
from ..framework.waiting import wait_until
from .test_lvol_races import verifying_load

GRANULE = 16 * KIB


@pytest.fixture
def rig(start):
    """A daemon with two reactors, if the host has the cores."""
    return start(cores=sorted(os.sched_getaffinity(0))[:2])


def on_p4510(rig):
    (base,) = rig.drive("profile=p4510,size_mib=64", "D")
    return Store(rig, base)


def store_thread_wakeups(rig):
    (status,) = (
        (task / "status").read_text()
        for task in (rig.proc / "task").iterdir()
        if (task / "comm").read_text() == "lvol_store\n"
    )
    return int(status.partition("\nvoluntary_ctxt_switches:")[2].split()[0])


def write_at_once(store, guest, volume, offsets, size):
    writes = [(offset, noise(size)) for offset in offsets]
    requests = [guest.begin_write(*write, queue=n % 2) for n, write in enumerate(writes)]
    for request, (offset, data) in zip(requests, writes, strict=True):
        request.result()
        store.images[volume][offset : offset + size] = data


@pytest.mark.parametrize("shape", ["thin", "thick", "clone"])
def test_drive_without_a_cache_needs_no_thread_for_first_writes_or_their_flushes(rig, shape):
    store = on_p4510(rig)
    store.create("disk", thin=shape != "thick")
    if shape == "clone":
        store.fill("disk")
        store.snapshot("disk", "then")
    offsets = range(4 * KIB, 4 * CLUSTER, GRANULE)
    with attached(rig, store["disk"]) as guest:
        before = store_thread_wakeups(rig)
        for offset in offsets:
            store.write_through(guest, "disk", offset, 4 * KIB)
            guest.flush()
        # It still wakes now and then, to release the clusters that a clone has left.
        assert store_thread_wakeups(rig) - before < len(offsets) / 4
    store.verify()


def test_large_granules_and_more_writes_than_buffers_are_copied_whole(rig):
    (base,) = rig.drive("profile=p4510,size_mib=128")
    store = Store(rig, base, cluster_sz=16 * MIB)
    store.create("disk", 32 * MIB)
    store.write("disk", (0, 16 * MIB))
    store.snapshot("disk", "then")
    with attached(rig, store["disk"], queues=2, ring_size=512) as guest:
        write_at_once(store, guest, "disk", range(512, 32 * MIB, 257 * KIB), 1536)
    store.verify()


def test_first_write_that_the_drive_fails_is_done_again_and_leaks_nothing(rig):
    store = on_p4510(rig)
    store.create("disk")
    with attached(rig, store["disk"]) as guest:
        rig.call("penstock_nvme_inject", name="D", fault="fail")
        store.write_through(guest, "disk", 0, 4 * KIB)
        store.write_through(guest, "disk", CLUSTER, 4 * KIB)
    assert (store.used(), store.status()["fault"]) == (2, None)
    store.verify()


def test_cluster_that_a_first_write_leaves_is_freed_with_no_further_request(rig):
    store = on_p4510(rig)
    store.create("disk", CLUSTER)
    store.fill("disk")
    store.snapshot("disk", "first")
    store.write("disk", (0, GRANULE))
    store.snapshot("disk", "second")
    store.clone("second", "clone")
    for snapshot in ("first", "second"):
        store.delete(snapshot)
    store.fill("clone")
    trims = rig.call("penstock_nvme_get_stats", name="D")["seen"]["trims"]
    store.write("disk", (GRANULE, CLUSTER - GRANULE))
    wait_until(lambda: rig.call("penstock_nvme_get_stats", name="D")["seen"]["trims"] > trims)
    store.verify()


@pytest.mark.parametrize(("kind", "io_size"), [("blk", "4k"), ("scsi", "300k")])
def test_snapshots_and_first_writes_take_turns_under_a_verifying_load(rig, kind, io_size):
    store = on_p4510(rig)
    with verifying_load(rig, kind, store.create("disk"), io_size) as is_running:
        while is_running():
            frozen = read_all(rig, store.snapshot("disk", "first"))
            store.snapshot("disk", "second")
            assert_same(read_all(rig, store["first"]), frozen)
            store.delete("second")
            store.delete("first")


@contextmanager
def write_through(loop):
    """The kernel takes the device for one without a cache."""

    def set_cache(mode):
        setting = f"/sys/block/{loop.path.name}/queue/write_cache"
        tee = [*AS_ROOT, "tee", setting]
        subprocess.run(tee, input=mode, text=True, check=True, capture_output=True)

    set_cache("write through")
    try:
        yield
    finally:
        set_cache("write back")


def flushes_of_base(store):
    return store.rig.iostat(store.base)["num_flush_ops"]


def flushes_for_a_copy_on_write(store, volume):
    store.create(volume, CLUSTER)
    store.fill(volume)
    store.snapshot(volume, f"{volume}-then")
    with attached(store.rig, store[volume]) as guest:
        before = flushes_of_base(store)
        store.write_through(guest, volume, 0, 4 * KIB)
        return flushes_of_base(store) - before


@pytest.mark.root
def test_first_writes_are_flushed_again_once_the_cache_is_turned_on(loop, rig):
    with write_through(loop):
        store = Store(rig, rig.call("bdev_aio_create", name="base", filename=loop.path))
        assert flushes_for_a_copy_on_write(store, "early") == 0
        before = flushes_of_base(store)
    wait_until(lambda: flushes_of_base(store) > before)
    assert flushes_for_a_copy_on_write(store, "late") > 0
    store.verify()


def test_store_on_a_volume_flushes_whatever_the_drive_says_of_its_cache(rig):
    inner = Store(rig, on_p4510(rig).create("base", 32 * MIB))
    assert flushes_for_a_copy_on_write(inner, "disk") > 0


def write_then_kill_and_reopen(rig, start, path):
    store = Store(rig, rig.call("bdev_aio_create", name="base", filename=path, block_size=512))
    store.create("disk")
    guest = rig.guest("blk", store["disk"], queues=2)
    store.write_through(guest, "disk", 0, 512)
    for first in range(1, 16):
        offsets = range(first * GRANULE + 512, 4 * CLUSTER, CLUSTER // 4)
        write_at_once(store, guest, "disk", offsets, 4 * KIB)
    rig.stop(signal.SIGKILL)

    store.rig = start()
    assert check_file(store.rig, path)["notes"] == []
    store.rig.call("bdev_aio_create", name="base", filename=path, block_size=512)
    store.verify()
    assert store.rig.stop() == 0


@pytest.mark.root
def test_first_writes_to_a_write_through_device_survive_kill_9(loop, rig, start):
    with write_through(loop):
        write_then_kill_and_reopen(rig, start, loop.path)


def test_first_writes_to_an_allocated_file_survive_kill_9(rig, start, folder):
    with (file := make_file(folder / "pool.img", 16 * MIB)).open("r+b") as opened:
        os.posix_fallocate(opened.fileno(), 0, 16 * MIB)
    write_then_kill_and_reopen(rig, start, file)
