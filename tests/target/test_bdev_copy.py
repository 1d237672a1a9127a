"""`penstock_bdev_copy`: the same bytes arrive, and holes stay holes on both sides."""

import pytest

from ..framework.lvols import Store, assert_same, attached, read_all, refused
from ..framework.mock_guest.memory import KIB, MIB
from ..framework.rig import DISK_BYTES, noise


def copy(rig, source, target, offset=0, size=DISK_BYTES):
    extent = {"offset_bytes": offset, "length_bytes": size}
    return rig.call("penstock_bdev_copy", src_name=source, dst_name=target, **extent)


def fill(rig, bdev, offset=0, size=DISK_BYTES):
    with attached(rig, bdev) as guest:
        guest.write(offset, data := noise(size))
    return data


def test_import_and_export_keep_the_data_and_the_holes(rig):
    store, source, target = Store(rig), rig.bdev("aio"), rig.bdev("uring")
    fill(rig, source, 64 * KIB, 64 * KIB)
    fill(rig, source, 4 * MIB - 64 * KIB, 128 * KIB)
    with attached(rig, source) as guest:
        guest.write(6 * MIB, bytes(MIB))
    image = read_all(rig, source)
    assert copy(rig, source, store.create("disk", DISK_BYTES)) == 192 * KIB
    assert store.used() == 3
    assert copy(rig, store.snapshot("disk", "then"), target) == 192 * KIB
    assert rig.iostat(target)["num_flush_ops"] == 1
    exported = rig.folder / f"{target}.img"
    assert_same(exported.read_bytes(), image)
    assert exported.stat().st_blocks * 512 < 256 * KIB


@pytest.mark.parametrize("stack", ["malloc", "aio", "split-uring", "clone-uring"])
def test_copy_replaces_exactly_its_range_also_with_zeroes(rig, stack):
    source, target = rig.bdev("split-aio"), rig.bdev(stack, 4096)
    fill(rig, source, MIB + 512, 512)
    start, end = 4 * KIB, 7 * MIB - 4 * KIB
    old, new = fill(rig, target), read_all(rig, source)
    copy(rig, source, target, start, end - start)
    assert_same(read_all(rig, target), old[:start] + new[start:end] + old[end:])


def test_copy_is_refused_for_a_bad_range_or_a_bdev_in_use(rig):
    store, source, target = Store(rig), rig.bdev(), rig.bdev(block_bytes=4096)
    fill(rig, source)
    for offset, size in [(512, 4096), (0, 512), (4096, DISK_BYTES), (2**64 - 4096, 8192)]:
        with refused("cannot be copied"):
            copy(rig, source, target, offset, size)
    for busy in (source, target):
        with attached(rig, busy) as guest, refused(guest.path.name):
            copy(rig, source, target)
    with refused(source):
        copy(rig, source, source)
    with refused(store.name):
        copy(rig, source, store.base)
    store.create("disk", DISK_BYTES)
    with refused("read-only"):
        copy(rig, source, store.snapshot("disk", "then"))
    assert_same(read_all(rig, target), bytes(DISK_BYTES))
    store.verify()


def test_copy_into_a_full_store_says_so(rig):
    store, source = Store(rig, rig.bdev("uring")), rig.bdev()
    fill(rig, source)
    with refused("space"):
        copy(rig, source, store.create("disk", DISK_BYTES))
