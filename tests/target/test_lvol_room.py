"""A store's metadata grows with it, and a full file system under it breaks no promise."""

import pytest

from ..framework.lvols import CLUSTER, Store, assert_same, attached, check_file, refused
from ..framework.mock_guest.memory import GIB, KIB, MIB
from ..framework.rig import AS_ROOT, make_file, noise, run
from ..framework.waiting import wait_until


def add_snapshots(store, count):
    """Each snapshot keeps a leaf of its own, and takes one cluster."""
    with attached(store.rig, store["disk"]) as guest:
        for number in range(count):
            store.rig.call("bdev_lvol_snapshot", lvol_name=store["disk"], snapshot_name=str(number))
            store.write_through(guest, "disk", number * 4 * KIB, 512)


@pytest.fixture
def small_metadata(rig):
    """A store whose areas hold 24 KB, with a volume whose map takes 3 KB."""
    base = rig.bdev("uring", size=4 * MIB)
    store = Store(rig, base, cluster_sz=4 * KIB, num_md_pages_per_cluster_ratio=1)
    store.create("disk", 2 * MIB)
    store.fill("disk")
    return store


def delete_all_but_disk(store):
    for name in store.volumes().keys() - {"disk"}:
        store.rig.call("bdev_lvol_delete", name=store[name])


def test_metadata_grows_while_the_store_has_room_and_shrinks_again(small_metadata):
    store, before = small_metadata, small_metadata.status()
    add_snapshots(store, 30)
    assert store.status()["metadata_bytes"] > 3 * before["metadata_limit_bytes"]
    store.close()
    assert len(check_file(store.rig, store.file)["lvols"]) == 31
    store.open()
    delete_all_but_disk(store)
    assert store.status() == before
    store.verify_reopened()


def test_store_that_metadata_has_filled_recovers_by_deleting(rig, small_metadata):
    store = small_metadata
    shape = {"lvs_name": store.name, "size": (store.free() - 9) * 4 * KIB}
    rig.call("bdev_lvol_create", lvol_name="thick", **shape)
    with refused("no free space for more metadata"):
        for number in range(1000):
            rig.call("bdev_lvol_create", lvol_name=str(number), thin_provision=True, **shape)
    assert store.free() < 4
    delete_all_but_disk(store)
    store.snapshot("disk", "then")
    store.write("disk", (512, 512))
    store.verify_reopened()


class FileSystem:
    def __init__(self, mount):
        self.mount, self.ballast = mount, mount / "ballast"

    def fill(self):
        with pytest.raises(OSError, match="No space"), self.ballast.open("ab", buffering=0) as file:
            for _ in range(10_000):
                file.write(bytes(4 * KIB))


@pytest.fixture(params=["tmpfs", "ext4"])
def file_system(request, folder):
    """Of 16 MiB. Name it before the fixtures that use it."""
    mount = folder / "small"
    mount.mkdir()
    if request.param == "tmpfs":
        run(*AS_ROOT, "mount", "-t", "tmpfs", "-o", "size=16M", "tmpfs", mount)
    else:
        image = make_file(folder / "small.img", 16 * MIB)
        run("/sbin/mkfs.ext4", "-q", "-b4096", "-m0", "-O^has_journal", image)
        run(*AS_ROOT, "mount", "-o", "loop", image, mount)
        run(*AS_ROOT, "chmod", "777", mount)
    yield FileSystem(mount)
    run(*AS_ROOT, "umount", mount)


def add_base(rig, file_system):
    file = file_system.mount / "pool.img"
    return rig.call("bdev_aio_create", name="base", filename=file, block_size=512)


def sparse_store(rig, file_system, size=64 * MIB):
    make_file(file_system.mount / "pool.img", size)
    return Store(rig, add_base(rig, file_system))


@pytest.mark.root
def test_thick_volumes_trims_and_deletes_need_no_room_even_after_a_restart(file_system, start):
    store = sparse_store(start(), file_system)
    store.create("thick", 4 * MIB, thin=False)
    for name in ("thin", "doomed"):
        store.create(name, 2 * MIB)
        store.write(name, (0, 512), (CLUSTER, 512))
    file_system.fill()
    assert store.free() == 0
    store.write("thick", (0, 2 * MIB))
    assert store.rig.stop() == 0
    file_system.fill()

    rig = store.rig = start()
    add_base(rig, file_system)
    store.fill("thin")
    store.fill("thick")
    with attached(rig, store["thick"]) as guest:
        guest.discard(0, 4 * MIB)
    with attached(rig, store["thin"]) as guest:
        guest.discard(0, CLUSTER)
    store.images["thin"][:CLUSTER] = bytes(CLUSTER)
    store.delete("doomed")
    assert store.free() == 3
    wait_until(lambda: (file_system.mount / "pool.img").stat().st_blocks * 512 < 6 * MIB)
    file_system.fill()
    store.fill("thick")
    assert store.status()["fault"] is None
    store.verify()


@pytest.mark.root
def test_free_space_is_what_the_file_system_can_give(file_system, rig):
    store = sparse_store(rig, file_system)
    free = store.free()
    assert 12 <= free < 16
    with refused("file system under the store is too full"):
        store.create("thick", 20 * MIB, thin=False)
    assert (store.free(), store.status()["used_clusters"]) == (free, 0)
    store.create("thin", (free - 1) * CLUSTER)
    store.fill("thin")
    assert store.free() <= 1
    store.verify()


@pytest.mark.root
def test_write_that_waits_for_the_file_system_fails_nothing_else(file_system, rig):
    store = sparse_store(rig, file_system)
    store.create("disk")
    store.create("other")
    file_system.fill()
    with attached(rig, store["disk"]) as guest:
        write = guest.begin_write(0, data := noise(4 * KIB))
        wait_until(lambda: "is full" in rig.log())
        store.delete("other")
        assert store.status()["fault"] is None
        file_system.ballast.unlink()
        write.result()
        assert_same(guest.read(0, len(data)), data)


def test_store_of_16_tib_on_a_sparse_file_allocates_only_what_is_written(rig):
    store = Store(rig, rig.bdev("uring", size=16 * 1024 * GIB - MIB))
    size = store.status()["total_data_clusters"] * CLUSTER
    assert size > 0.999 * 16 * 1024 * GIB
    shape = {"size_in_mib": size // MIB, "thin_provision": True}
    rig.call("bdev_lvol_create", lvs_name=store.name, lvol_name="disk", **shape)
    data = noise(4 * KIB)
    with attached(rig, store["disk"]) as guest:
        guest.write(size - len(data), data)
    assert rig.iostat(store.base)["bytes_written"] < MIB
    assert store.file.stat().st_blocks * 512 < CLUSTER + MIB
    store.close()
    store.open()
    with attached(rig, store["disk"]) as guest:
        assert_same(guest.read(size - MIB, MIB), data.rjust(MIB, b"\0"))
