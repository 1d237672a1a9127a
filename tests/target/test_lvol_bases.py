"""What lies under a store and under a clone: finding them again, flushes, and refused formats."""

import shutil
import struct

import pytest

from ..framework.lvols import CLUSTER, STORE_BYTES, Store, assert_same, attached, read_all, refused
from ..framework.mock_guest import blk
from ..framework.mock_guest.device import DiskError
from ..framework.mock_guest.memory import KIB, MIB
from ..framework.rig import noise, run


def populate(store):
    store.create("thick", 2 * MIB, thin=False)
    store.write("thick", (CLUSTER - 4 * KIB, 8 * KIB))
    store.create("disk", 2 * MIB)
    store.write("disk", (4 * KIB, 100 * KIB))
    store.snapshot("disk", "then")
    store.write("disk", (8 * KIB, 4 * KIB))


@pytest.mark.parametrize("block_bytes", [512, 4096])
@pytest.mark.parametrize(("leaf", "next_leaf"), [("aio", "uring"), ("uring", "aio")])
def test_store_is_found_on_a_bdev_of_any_name_and_kind(rig, leaf, next_leaf, block_bytes):
    store = Store(rig, rig.bdev(leaf, block_bytes, STORE_BYTES))
    populate(store)
    before = store.volumes()
    rig.call(f"bdev_{leaf}_delete", name=store.base)
    assert rig.client.bdevs() == {}
    rig.call(f"bdev_{next_leaf}_create", name="new", filename=store.file, block_size=block_bytes)
    assert (store.status()["base_bdev"], store.status()["block_size"]) == ("new", block_bytes)
    assert store.volumes() == before
    store.verify()


def split_file_with_stores(rig):
    base = rig.bdev("uring", size=STORE_BYTES)
    stores = [Store(rig, part) for part in split(rig, base)]
    for store in stores:
        populate(store)
    return base, stores


def split(rig, base):
    return rig.call("bdev_split_create", base_bdev=base, split_count=2)


def test_stores_on_a_splits_parts_are_found_with_the_parts_and_not_with_the_whole(start):
    rig = start()
    base, stores = split_file_with_stores(rig)
    assert rig.stop() == 0
    rig = start()
    rig.call("bdev_uring_create", name=base, filename=rig.folder / f"{base}.img", block_size=512)
    assert rig.call("bdev_lvol_get_lvstores") == []
    split(rig, base)
    for store in stores:
        store.rig = rig
        store.verify()


def test_deleting_a_split_closes_the_stores_on_its_parts(rig):
    base, stores = split_file_with_stores(rig)
    with attached(rig, stores[1]["disk"]) as guest, refused(guest.path.name):
        rig.call("bdev_split_delete", base_bdev=base)
    stores[0].verify()
    rig.call("bdev_split_delete", base_bdev=base)
    assert list(rig.client.bdevs()) == [base]
    split(rig, base)
    for store in stores:
        store.verify()


def test_volume_that_is_split_cannot_grow_since_its_parts_would_move(rig):
    store = Store(rig)
    split(rig, store.create("disk"))
    with refused("split"):
        store.resize("disk", 8 * MIB)


def test_store_may_lie_on_a_volume_of_another(start):
    rig = start()
    outer = Store(rig)
    inner = Store(rig, outer.create("nest", 16 * MIB))
    populate(inner)
    rig.call("bdev_lvol_snapshot", lvol_name=outer["nest"], snapshot_name="then")
    inner.write("disk", (0, 2 * MIB))
    config = rig.save_config()
    assert rig.stop() == 0
    inner.rig = start(config=config)
    inner.verify()


def test_saved_configuration_with_a_store_in_memory_loads(start):
    rig = start()
    store = Store(rig, rig.bdev("malloc"))
    config = rig.save_config()
    assert rig.stop() == 0
    assert list(start(config=config).client.bdevs()) == [store.base]


def test_copy_of_an_open_store_is_left_closed(rig):
    store = Store(rig)
    populate(store)
    twin = shutil.copy(store.file, rig.folder / "twin.img")
    rig.call("bdev_aio_create", name="twin", filename=twin, block_size=512)
    with refused("name or UUID"):
        rig.call("bdev_examine", name="twin")
    assert store.status()["base_bdev"] == store.base
    store.verify()


def test_store_on_a_read_only_bdev_is_served_and_never_written(rig):
    store = Store(rig)
    populate(store)
    store.close()
    before = store.file.read_bytes()
    rig.call("bdev_uring_create", name=store.base, filename=store.file, readonly=True)
    store.verify()
    with attached(rig, store["disk"]) as guest, pytest.raises(DiskError):
        guest.write(0, noise(4 * KIB))
    with refused("read-only"):
        store.create("new")
    store.close()
    assert_same(store.file.read_bytes(), before)


@pytest.mark.parametrize("stack", ["thin-aio", "thick-uring", "clone-uring"])
def test_flush_and_durable_write_on_a_volume_empty_the_drives_cache(loop, rig, kind, stack):
    shape, leaf = stack.split("-")
    store = Store(rig, rig.call(f"bdev_{leaf}_create", name="drive", filename=loop.path))
    store.create("disk", 2 * MIB, thin=shape != "thick")
    store.write("disk", (0, 4 * KIB))
    if shape == "clone":
        store.snapshot("disk", "then")
    with attached(rig, store["disk"], kind) as guest:
        for _ in range(2):
            guest.write(0, noise(4 * KIB))
            before = loop.flushes()
            guest.flush()
            assert loop.flushes() > before
    options, how = ({"without": blk.F_FLUSH}, {}) if kind == "blk" else ({}, {"fua": True})
    with attached(rig, store["disk"], kind, **options) as guest:
        for offset in (0, CLUSTER, CLUSTER):
            before = loop.flushes()
            guest.write(offset, noise(4 * KIB), **how)
            assert loop.flushes() > before
    rig.call(f"bdev_{leaf}_delete", name="drive")


def add_golden(rig, image=None):
    file = rig.folder / "golden.img"
    if image:
        file.unlink(missing_ok=True)
        file.write_bytes(image)
    return rig.call("bdev_aio_create", name="golden", filename=file, block_size=512)


def test_clone_of_an_outside_bdev_reads_through_and_never_writes_to_it(rig):
    store, image = Store(rig), noise(3 * MIB + 1536)
    store.clone_bdev(add_golden(rig, image), "disk", image)
    assert store.used() == 0
    store.write("disk", (512, 512), (3 * MIB + 512, 512))
    with attached(rig, store["disk"]) as guest:
        for offset, size in [(CLUSTER, CLUSTER), (2 * CLUSTER + 512, 40 * KIB)]:
            guest.write_zeroes(offset, size, unmap=True)
            store.images["disk"][offset : offset + size] = bytes(size)
    store.snapshot("disk", "then")
    store.clone("then", "copy")
    store.write("copy", (CLUSTER + 512, 512), (64 * KIB, 512))
    with refused("clones"):
        rig.serve("blk", "golden")
    with refused("clones"):
        rig.call("bdev_aio_delete", name="golden")
    store.verify_reopened()
    assert_same((rig.folder / "golden.img").read_bytes(), image)


def test_clone_waits_for_its_missing_outside_bdev_while_the_rest_is_served(rig):
    store, image = Store(rig), noise(2 * MIB)
    store.clone_bdev(add_golden(rig, image), "clone", image)
    store.write("clone", (512, 512))
    store.create("plain")
    store.close()
    rig.call("bdev_aio_delete", name="golden")
    store.open()
    rig.bdev("aio", size=2 * MIB)
    degraded = {name: entry["is_degraded"] for name, entry in store.volumes().items()}
    assert degraded == {"clone": True, "plain": False}
    with refused("clone"):
        rig.serve("blk", store["clone"])
    store.fill("plain")
    add_golden(rig)
    assert not store.volumes()["clone"]["is_degraded"]
    store.verify()


@pytest.mark.parametrize("way", ["inflate", "decouple_parent", "delete", "rollback"])
def test_outside_bdev_is_let_go_with_its_last_clone(rig, way):
    store, image = Store(rig), noise(2 * MIB)
    store.create("plain", MIB)
    store.snapshot("plain", "blank")
    store.clone_bdev(add_golden(rig, image), "disk", image)
    store.write("disk", (512, 512))
    if way == "rollback":
        store.roll_back("disk", "blank")
    elif way == "delete":
        store.delete("disk")
    else:
        rig.call(f"bdev_lvol_{way}", name=store["disk"])
    rig.call("bdev_aio_delete", name="golden")

    image = noise(2 * MIB)
    store.clone_bdev(add_golden(rig, image), "next", image)
    store.write("next", (512, 512))
    store.verify()


def test_snapshot_in_another_store_can_be_the_outside_bdev(rig):
    images, store = Store(rig), Store(rig)
    images.create("disk")
    images.fill("disk")
    store.clone_bdev(images.snapshot("disk", "then"), "disk", images.images["then"])
    store.write("disk", (512, 512))
    with refused("clones"):
        images.delete("then")
    with refused("itself"):
        images.clone_bdev(images["then"], "loop", b"")
    store.verify_reopened()


def put(offset, data):
    def write(file):
        with file.open("r+b") as stream:
            stream.seek(offset)
            stream.write(data)

    return write


LINUX_PARTITION = struct.pack("<B3xB3xII", 0, 0x83, 2048, 8192)
SIGNATURES = {
    "ext4": lambda file: run("/sbin/mkfs.ext4", "-q", file),
    "swap": lambda file: run("/sbin/mkswap", file),
    "partition table": put(446, LINUX_PARTITION.ljust(64, b"\0") + b"\x55\xaa"),
    "GPT": put(STORE_BYTES - 512, b"EFI PART"),
    "LVM": put(512, b"LABELONE"),
    "SPDK blobstore": put(0, b"SPDKBLOB"),
}


@pytest.mark.parametrize("content", SIGNATURES)
def test_bdev_with_a_known_signature_is_formatted_only_by_force(rig, content):
    file = rig.file("used", STORE_BYTES)
    SIGNATURES[content](file)
    before = file.read_bytes()
    base = rig.call("bdev_uring_create", name="used", filename=file, block_size=512)
    with refused(f"{content}.*force"):
        Store(rig, base)
    assert_same(file.read_bytes(), before)
    store = Store(rig, base, force=True)
    store.create("disk", thin=False)
    store.verify_reopened()


def test_store_is_formatted_over_only_when_it_is_closed_and_by_force(rig):
    store = Store(rig)
    populate(store)
    with refused(store.name):
        Store(rig, store.base, force=True)
    twin = shutil.copy(store.file, rig.folder / "twin.img")
    rig.call("bdev_aio_create", name="twin", filename=twin, block_size=512)
    with refused("Penstock lvol store.*force"):
        Store(rig, "twin")
    fresh = Store(rig, "twin", force=True)
    assert (fresh.volumes(), fresh.used()) == ({}, 0)
    assert_same(read_all(rig, fresh.create("disk", 8 * MIB, thin=False)), bytes(8 * MIB))
