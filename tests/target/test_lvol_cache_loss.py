"""A device loses its cache while the store runs on."""

import time
from contextlib import suppress

import pytest

from penstock.target import RpcError

from ..framework.lvols import CLUSTER, Store, attached, check_file
from ..framework.mock_guest import blk
from ..framework.mock_guest.device import DiskError
from ..framework.mock_guest.memory import KIB, MIB
from ..framework.rig import noise
from .test_lvol_damage import PAGE, log_pages, write_page


def test_store_opens_after_a_guests_failed_flush_has_lost_a_commit(start):
    rig = start()
    leaf = rig.bdev("uring", size=16 * MIB)
    rig.call("bdev_error_create", base_name=leaf)
    store, file = Store(rig, f"EE_{leaf}"), rig.folder / f"{leaf}.img"
    store.create("disk")
    store.write("disk", (0, 4 * KIB))
    store.create("settled")
    next_page = [offset + PAGE for offset in log_pages(file)[-1]]
    rig.call("bdev_error_inject_error", name=store.base, io_type="flush", error_type="failure")
    with attached(rig, store["disk"]) as guest:
        store.write_through(guest, "disk", CLUSTER, 4 * KIB)
        # The store's own flush may be the one that fails.
        with suppress(DiskError):
            guest.flush()
        for offset in next_page:
            write_page(file, offset, bytes(PAGE))
        store.write_through(guest, "disk", 2 * CLUSTER, 4 * KIB)
    store.create("later")
    assert rig.stop() == 0

    store.rig = start()
    assert check_file(store.rig, file)["notes"] == []
    store.rig.call("bdev_uring_create", name=leaf, filename=file, block_size=512)
    store.verify()


def test_reset_that_loses_the_cache_is_told_to_each_volume_and_the_store_stays_whole(rig):
    (base,) = rig.drive("size_mib=16,cache=on", "D")
    store = Store(rig, base)
    guests = [rig.guest("blk", store.create(name)) for name in ("one", "two")]
    for guest in guests:
        guest.write(0, flushed := noise(4 * KIB))
        guest.flush()
    guests[0].write(CLUSTER, noise(4 * KIB))
    rig.call("penstock_nvme_inject", name="D", fault="crash")
    assert guests[1].read(0, 4 * KIB) == flushed
    for guest in guests:
        with pytest.raises(DiskError):
            guest.flush()
    for guest in guests:
        guest.write(2 * CLUSTER, later := noise(4 * KIB))
        guest.flush()
        rig.detach(guest)
    with attached(rig, store["two"]) as guest:
        assert guest.read(2 * CLUSTER, 4 * KIB) == later
    assert store.status()["fault"] is None


def test_reset_is_told_to_a_volume_that_was_written_only_in_place_after_an_inflate(rig):
    (base,) = rig.drive("size_mib=32,cache=on", "D")
    store = Store(rig, base)
    store.create("origin")
    store.fill("origin")
    store.snapshot("origin", "golden")
    rig.call("bdev_lvol_inflate", name=store.clone("golden", "disk"))
    guest = rig.guest("blk", store["disk"])
    guest.write(0, noise(4 * KIB))
    rig.call("penstock_nvme_inject", name="D", fault="crash")
    guest.read(0, 4 * KIB)
    # The drive reports the loss to one flush, which is here the store's own.
    with suppress(RpcError):
        store.create("other")
    with pytest.raises(DiskError):
        guest.flush()
    guest.flush()


def test_copy_is_not_committed_while_another_guests_flush_may_still_report_a_loss(rig):
    leaf = rig.bdev("uring", size=16 * MIB)
    rig.call("bdev_error_create", base_name=leaf)
    store = Store(rig, f"EE_{leaf}")
    store.create("clone")
    store.write("clone", (0, 64 * KIB))
    store.snapshot("clone", "golden")
    flusher, writer = rig.guest("blk", store.create("idle")), rig.guest("blk", store["clone"])
    rig.call("bdev_error_inject_error", name=store.base, io_type="flush", error_type="pending")
    flush = flusher.begin(blk.FLUSH)
    flusher.read(0, 512)
    write = writer.begin_write(0, data := noise(512))
    time.sleep(0.3)
    assert not write.is_done()
    rig.call("bdev_error_resume_pending", name=store.base)
    flush.result()
    write.result()
    assert writer.read(0, 512) == data
