"""A store's space: what takes it and gives it back, running out, and what reuse may show."""

import pytest

from ..framework.lvols import CLUSTER, Store, assert_same, attached, check_file, read_all, refused
from ..framework.mock_guest.memory import KIB, MIB
from ..framework.rig import make_file, noise
from ..framework.waiting import wait_until

# A file is zeroed by punching holes. Memory has to be written, which is a different path.
either_leaf = pytest.mark.parametrize("leaf", ["uring", "malloc"])


def small_store(rig, leaf="uring"):
    return Store(rig, rig.bdev(leaf, size=12 * MIB))


def assert_no_space(guest, offset):
    """The write is left unanswered when a reset waits for all that is in flight, and ends it."""
    write = guest.begin_write(offset, noise(4 * KIB))
    # It has been fetched once a later request is answered.
    guest.read(0, 512)
    guest.reset()
    assert not write.is_done()


def disk_bytes(file):
    return file.stat().st_blocks * 512


@pytest.mark.parametrize("request_name", ["discard", "write_zeroes"])
def test_erased_clusters_go_back_to_the_store_and_the_file_system(rig, kind, request_name):
    store = Store(rig)
    store.create("disk", 8 * MIB)
    store.fill("disk")
    assert disk_bytes(store.file) >= 8 * MIB
    with attached(rig, store["disk"], kind) as guest:
        getattr(guest, request_name)(CLUSTER, 6 * CLUSTER)
    store.images["disk"][CLUSTER : 7 * CLUSTER] = bytes(6 * CLUSTER)
    assert store.used() == 2
    wait_until(lambda: disk_bytes(store.file) < 3 * MIB)
    store.verify_reopened()


@either_leaf
def test_full_store_holds_only_the_writes_that_need_space_and_recovers(rig, kind, leaf):
    store = small_store(rig, leaf)
    store.create("thick", 2 * MIB, thin=False)
    store.create("other", MIB)
    store.fill("other")
    store.snapshot("other", "then")
    store.create("disk", 16 * MIB)
    end = store.free() * CLUSTER
    with attached(rig, store["disk"], kind) as guest:
        store.write_through(guest, "disk", 0, end)
        assert store.free() == 0
        assert_no_space(guest, end)
        assert_no_space(guest, end - 2 * KIB)
        with attached(rig, store["other"], kind) as other:
            assert_no_space(other, 0)
        with refused("free"):
            store.create("another", MIB, thin=False)
        assert "is full" in rig.log()

        store.write_through(guest, "disk", CLUSTER - 512, 8 * KIB)
        guest.flush()
        store.fill("thick")

        guest.discard(0, CLUSTER)
        store.images["disk"][:CLUSTER] = bytes(CLUSTER)
        store.write_through(guest, "disk", end, 4 * KIB)
        assert_no_space(guest, end + CLUSTER)
        store.delete("thick")
        store.write_through(guest, "disk", end + 2 * CLUSTER - 512, 1024)
    store.verify()


def test_snapshot_in_the_middle_of_a_chain_is_deleted_from_a_full_store(rig):
    store = small_store(rig)
    store.create("disk", 2 * MIB)
    store.fill("disk")
    for step, name in enumerate(["first", "second"]):
        store.snapshot("disk", name)
        store.write("disk", (step * 64 * KIB, 512), (CLUSTER, 512))
    store.create("filler", store.free() * CLUSTER)
    store.fill("filler")
    with refused("free"):
        rig.call("bdev_lvol_inflate", name=store["first"])
    store.delete("second")
    store.delete("first")
    assert store.free() == 4
    store.verify_reopened()


@either_leaf
@pytest.mark.parametrize("way", ["delete", "discard", "shrink", "new store"])
@pytest.mark.parametrize("thin", [True, False])
def test_reused_clusters_show_nothing_of_their_last_owner(rig, leaf, way, thin):
    store = small_store(rig, leaf)
    size = store.free() * CLUSTER
    store.create("old", size)
    store.fill("old")
    if way == "delete":
        store.delete("old")
    elif way == "shrink":
        store.resize("old", MIB)
        store.resize("old", size)
    elif way == "discard":
        with attached(rig, store["old"]) as guest:
            guest.discard(0, size)
        store.images["old"] = bytearray(size)
    else:
        rig.call("bdev_lvol_delete_lvstore", lvs_name=store.name)
        store = Store(rig, store.base)
    clusters = store.free()
    store.create("new", clusters * CLUSTER, thin)
    store.verify()
    store.write("new", *((cluster * (CLUSTER + 512), 512) for cluster in range(clusters)))
    assert store.free() == 0
    store.verify()


@either_leaf
def test_discarded_part_of_a_cluster_does_not_come_back_with_the_next_write(rig, leaf):
    store = small_store(rig, leaf)
    store.create("disk", MIB)
    store.fill("disk")
    with attached(rig, store["disk"]) as guest:
        guest.discard(64 * KIB, 64 * KIB)
        store.images["disk"][64 * KIB : 128 * KIB] = bytes(64 * KIB)
        store.write_through(guest, "disk", 65 * KIB, 512)
    store.verify()


def test_clone_that_shrinks_and_grows_does_not_show_its_snapshot_again(rig):
    store = Store(rig)
    store.create("disk")
    store.fill("disk")
    store.snapshot("disk", "then")
    store.resize("disk", MIB)
    store.resize("disk", 4 * MIB)
    store.write("disk", (2 * CLUSTER, 512))
    store.verify_reopened()


@either_leaf
@pytest.mark.parametrize("shape", ["thin", "thick", "clone"])
def test_small_first_write_moves_far_less_than_a_cluster(rig, leaf, shape):
    store = Store(rig, rig.bdev(leaf, size=32 * MIB))
    store.create("disk", 9 * MIB, thin=shape != "thick")
    if shape == "clone":
        store.fill("disk")
        store.snapshot("disk", "then")
    store.write("disk", (0, 4 * KIB))

    def moved_bytes():
        counts = rig.iostat(store.base)
        return counts["bytes_read"] + counts["bytes_written"]

    before = moved_bytes()
    store.write("disk", *((cluster * CLUSTER + 4 * KIB, 4 * KIB) for cluster in range(1, 9)))
    assert 4 * KIB <= (moved_bytes() - before) / 8 <= CLUSTER / 16
    store.verify()


def test_snapshots_and_clones_take_no_clusters(rig):
    store = Store(rig)
    store.create("disk", MIB)
    store.fill("disk")
    for number in range(20):
        store.snapshot("disk", f"snapshot{number}")
        store.clone(f"snapshot{number}", f"clone{number}")
    assert store.used() == 1
    assert_same(read_all(rig, store["clone19"]), store.images["disk"])


def test_store_on_a_full_file_system_loses_nothing_and_recovers(small_file_system, rig, kind):
    file = make_file(small_file_system / "pool.img", 16 * MIB)
    base = rig.call("bdev_uring_create", name="base", filename=file, block_size=512)
    store = Store(rig, base, cluster_sz=64 * KIB)
    store.create("disk")
    ballast = small_file_system / "ballast"
    with attached(rig, store["disk"], kind) as guest:
        store.write_through(guest, "disk", 0, 64 * KIB)
        with pytest.raises(OSError, match="No space"):
            ballast.write_bytes(bytes(16 * MIB))
        assert_no_space(guest, CLUSTER)
        assert_same(guest.read(0, 4 * MIB), store.images["disk"])
        ballast.unlink()
        store.write_through(guest, "disk", CLUSTER, 4 * KIB)
    store.verify()
    store.close()
    assert check_file(rig, file)["notes"] == []
