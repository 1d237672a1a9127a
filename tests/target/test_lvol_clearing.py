"""What becomes of freed data on the device, and how trims add up to whole clusters."""

import random
import signal

import pytest

from ..framework.lvols import CLUSTER, Store, attached, refused
from ..framework.mock_guest.memory import KIB, MIB
from ..framework.rig import noise
from ..framework.waiting import wait_until


def is_on_device(file, data):
    return bytes(data[-4 * KIB :]) in file.read_bytes()


def small_store(rig, **options):
    return Store(rig, rig.bdev("uring", size=16 * MIB), **options)


@pytest.mark.parametrize("asked_of", ["store", "volume"])
def test_deleted_volume_is_zeroed_before_the_call_returns_also_after_reopening(rig, asked_of):
    method = {"clear_method": "write_zeroes"}
    store = small_store(rig, **(method if asked_of == "store" else {"clear_method": "none"}))
    store.close()
    store.open()
    store.create("disk", **(method if asked_of == "volume" else {}))
    store.fill("disk")
    store.snapshot("disk", "then")
    data = store.images["then"]
    store.close()
    store.open()
    store.delete("disk")
    store.verify()
    store.delete("then")
    assert not is_on_device(store.file, data)


def test_none_leaves_the_data_and_unmap_gives_it_back(rig):
    store = small_store(rig)
    for method in ("none", "unmap"):
        store.create(method, clear_method=method)
        store.fill(method)
    images = dict(store.images)
    store.close()
    store.open()
    store.delete("none")
    store.delete("unmap")
    wait_until(lambda: not is_on_device(store.file, images["unmap"]))
    assert is_on_device(store.file, images["none"])
    store.create("next", 8 * MIB)
    store.write("next", *((cluster * CLUSTER, 512) for cluster in range(8)))
    store.verify()


@pytest.mark.parametrize("method", ["write_zeroes", "unmap", "none", None])
def test_new_store_clears_its_device_as_asked(rig, method):
    file = rig.folder / "used.img"
    file.write_bytes(bytes(15 * MIB) + (data := noise(MIB)))
    base = rig.call("bdev_uring_create", name="used", filename=file, block_size=512)
    Store(rig, base, **({"clear_method": method} if method else {}))
    assert is_on_device(file, data) == (method in ("none", None))


def test_unknown_clear_method_is_refused(rig):
    with refused("use none, unmap or write_zeroes"):
        small_store(rig, clear_method="shred")


def test_clearing_that_a_crash_cut_short_goes_on(start):
    store = small_store(start(), clear_method="write_zeroes")
    store.create("disk")
    store.fill("disk")
    data = store.images["disk"].copy()
    store.resize("disk", MIB)
    store.rig.stop(signal.SIGKILL)
    store.rig = start()
    store.open()
    wait_until(lambda: not is_on_device(store.file, data))
    store.verify()


def test_deleted_volume_is_unmapped_in_small_steps(rig):
    store = Store(rig, rig.bdev("null", size=2048 * MIB))
    volume = rig.call("bdev_lvol_create", lvs_name=store.name, lvol_name="big", size_in_mib=256)
    with attached(rig, volume) as guest:
        for cluster in range(256):
            guest.write(cluster * CLUSTER, bytes(512))
    before = rig.iostat(store.base)
    rig.call("bdev_lvol_delete", name=volume)

    def gained(counter):
        return rig.iostat(store.base)[counter] - before[counter]

    wait_until(lambda: gained("bytes_unmapped") == 256 * MIB)
    assert gained("num_unmap_ops") == 16


@pytest.mark.parametrize("request_name", ["discard", "write_zeroes"])
@pytest.mark.parametrize("order", ["ascending", "shuffled"])
def test_adjacent_trims_of_300_kib_free_whole_clusters(rig, request_name, order):
    store = Store(rig)
    store.create("disk", 16 * MIB)
    store.fill("disk")
    offsets = list(range(0, 16 * MIB, 300 * KIB))
    if order == "shuffled":
        random.Random(0).shuffle(offsets)
    with attached(rig, store["disk"]) as guest:
        for offset in offsets:
            getattr(guest, request_name)(offset, min(300 * KIB, 16 * MIB - offset))
    assert store.used() == 0


def test_write_between_two_trims_of_a_granule_is_kept(rig):
    store = Store(rig)
    store.create("disk", MIB)
    store.fill("disk")
    with attached(rig, store["disk"]) as guest:
        guest.discard(0, 8 * KIB)
        guest.write(4 * KIB, data := noise(512))
        guest.discard(8 * KIB, CLUSTER - 8 * KIB)
        assert guest.read(4 * KIB, 512) == data
