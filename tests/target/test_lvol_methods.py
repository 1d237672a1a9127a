"""Each `bdev_lvol_*` method, with every volume's data held against a model."""

import json
import random

import pytest

from ..framework import effort
from ..framework.lvols import (
    CLUSTER,
    STORE_BYTES,
    VOLUME_BYTES,
    Store,
    assert_same,
    attached,
    read_all,
    refused,
)
from ..framework.mock_guest.device import DiskError
from ..framework.mock_guest.memory import KIB, MIB
from ..framework.rig import noise, round_trips, script, spdk_rpc


@pytest.fixture
def store(rig):
    return Store(rig)


def build_chain(store):
    """first <- second <- third <- disk, and `branch` on second. Each has a part of cluster 0."""
    store.create("disk")
    for step, name in enumerate(["first", "second", "third"]):
        store.write("disk", (step * 100 * KIB, 40 * KIB), ((step + 1) * CLUSTER - 512, 8 * KIB))
        store.snapshot("disk", name)
    store.clone("second", "branch")
    store.write("disk", (512, 512))
    store.write("branch", (110 * KIB, 512))


def test_thin_volume_takes_clusters_as_it_is_written_and_a_thick_one_at_once(store):
    store.create("thin", 16 * MIB)
    assert store.used() == 0
    store.write("thin", (CLUSTER - 512, 1024))
    assert store.used() == 2
    store.create("thick", thin=False)
    assert store.used() == 6
    store.fill("thick")
    assert store.used() == 6
    listed = {
        name: (entry["is_thin_provisioned"], entry["num_allocated_clusters"])
        for name, entry in store.volumes().items()
    }
    assert listed == {"thin": (True, 2), "thick": (False, 4)}
    store.verify_reopened()


def test_volume_is_a_bdev_named_by_its_uuid_with_an_alias(rig, store):
    store.create("disk")
    store.snapshot("disk", "then")
    uuid = store.volumes()["disk"]["uuid"]
    (bdev,) = rig.call("bdev_get_bdevs", name=store["disk"])
    assert (bdev["name"], bdev["uuid"], bdev["aliases"]) == (uuid, uuid, [store["disk"]])
    details = bdev["driver_specific"]["lvol"]
    assert (details["lvol_store_uuid"], details["base_snapshot"]) == (store.uuid, "then")
    (snapshot,) = rig.call("bdev_get_bdevs", name=store["then"])
    assert snapshot["driver_specific"]["lvol"]["clones"] == ["disk"]


@pytest.mark.parametrize("thin", [True, False])
def test_snapshot_keeps_its_moment_while_origin_and_clones_diverge(rig, store, thin):
    store.create("disk", thin=thin)
    with attached(rig, store["disk"]) as guest:
        store.write_through(guest, "disk", 0, 3 * MIB)
        store.snapshot("disk", "then")
        store.write_through(guest, "disk", 512, 4 * KIB)
    for number in range(2):
        store.clone("then", f"clone{number}")
        store.write(f"clone{number}", (CLUSTER - 512 * (number + 1), 20 * KIB))
    with attached(rig, store["then"]) as guest:
        assert guest.is_read_only()
        with pytest.raises(DiskError):
            guest.write(0, noise(512))
    store.verify_reopened()


@pytest.mark.parametrize("victim", ["first", "second", "third"])
def test_snapshot_is_deleted_from_anywhere_in_a_chain(store, victim):
    build_chain(store)
    before = store.parents()
    store.delete(victim)
    heir = before.pop(victim)
    assert store.parents() == {name: heir if up == victim else up for name, up in before.items()}
    store.write("disk", (100 * KIB, 512))
    store.verify_reopened()
    for volume in list(store.images):
        store.delete(volume)
    assert store.used() == 0


def test_deleting_the_only_snapshot_gives_back_all_that_it_cost(store):
    store.create("disk")
    store.fill("disk")
    store.snapshot("disk", "then")
    store.write("disk", *((cluster * CLUSTER, 4 * KIB) for cluster in range(4)))
    assert store.used() == 8
    store.delete("then")
    assert store.used() == 4
    store.verify_reopened()


def test_inflate_makes_a_clone_thick_and_free_of_its_ancestors(rig, store):
    build_chain(store)
    rig.call("bdev_lvol_inflate", name=store["disk"])
    entry = store.volumes()["disk"]
    assert (entry["is_thin_provisioned"], entry["is_clone"]) == (False, False)
    store.verify()
    for other in ("branch", "third", "first", "second"):
        store.delete(other)
    assert store.used() == VOLUME_BYTES // CLUSTER
    store.verify_reopened()


def test_decouple_moves_a_clone_up_one_snapshot_at_a_time(rig, store):
    build_chain(store)
    for parent in ("second", "first", None):
        rig.call("bdev_lvol_decouple_parent", name=store["disk"])
        assert store.parents()["disk"] == parent
        store.verify()
    assert store.volumes()["disk"]["is_thin_provisioned"]
    with refused("no parent"):
        rig.call("bdev_lvol_decouple_parent", name=store["disk"])
    store.verify_reopened()


def test_rollback_restores_data_and_size_and_keeps_the_uuid(rig, store):
    build_chain(store)
    store.resize("disk", 2 * VOLUME_BYTES)
    uuid = store.volumes()["disk"]["uuid"]
    with attached(rig, store["disk"]), refused("blk"):
        store.roll_back("disk", "first")
    with refused("not a snapshot"):
        store.roll_back("disk", "branch")
    store.roll_back("disk", "first")
    assert (store.volumes()["disk"]["uuid"], store.parents()["disk"]) == (uuid, "first")
    store.write("disk", (0, 512))
    store.verify_reopened()


@pytest.mark.parametrize("thin", [True, False])
def test_volume_grows_under_a_guest_and_shrinks_only_without_one(rig, store, kind, thin):
    store.create("disk", thin=thin)
    store.fill("disk")
    with attached(rig, store["disk"], kind) as guest:
        store.resize("disk", 6 * MIB)
        # A scsi disk may first report the change.
        if kind == "scsi":
            guest.attempt(bytes(6))
        assert guest.geometry()[0] == 6 * MIB
        store.write_through(guest, "disk", 6 * MIB - 512, 512)
        with refused(kind):
            store.resize("disk", MIB)
    store.verify()
    store.resize("disk", MIB)
    assert store.used() == 1
    store.verify_reopened()


def test_resize_by_the_stores_uuid_reaches_the_guest(rig, store):
    with attached(rig, store.create("disk")) as guest:
        rig.call("bdev_lvol_resize", name=f"{store.uuid}/disk", size_in_mib=6)
        assert guest.geometry()[0] == 6 * MIB
        assert round_trips(guest, 5 * MIB)


def test_renames_move_the_aliases_and_leave_guests_alone(rig, store):
    old = store.create("disk")
    with attached(rig, old) as guest:
        rig.call("bdev_lvol_rename", old_name=old, new_name="boot")
        rig.call("bdev_lvol_rename_lvstore", old_name=store.name, new_name="pool")
        store.name, store.images = "pool", {"boot": store.images["disk"]}
        store.write_through(guest, "boot", 0, 4 * KIB)
    assert [bdev["aliases"] for bdev in rig.client.bdevs().values()][-1] == ["pool/boot"]
    with refused("disk"):
        rig.call("bdev_get_bdevs", name=old)
    store.verify_reopened()


def test_read_only_volume_refuses_its_guests_changes_and_can_be_cloned(rig, store, kind):
    store.create("disk")
    with attached(rig, store["disk"], kind) as guest:
        store.write_through(guest, "disk", 0, 64 * KIB)
        rig.call("bdev_lvol_set_read_only", name=store["disk"])
        for offset in (0, CLUSTER):
            with pytest.raises(DiskError):
                guest.write(offset, noise(512))
        with pytest.raises(DiskError):
            guest.discard(0, CLUSTER)
    store.clone("disk", "copy")
    store.write("copy", (512, 512))
    store.verify_reopened()
    with attached(rig, store["disk"], kind) as guest:
        assert guest.is_read_only()


@pytest.mark.parametrize("new_bytes", [STORE_BYTES + 8 * MIB, 64 * STORE_BYTES])
def test_store_grows_into_its_file_under_a_guest(rig, store, new_bytes):
    """The larger step also moves the metadata."""
    before = store.free()
    store.create("filler", (before - 1) * CLUSTER, thin=False)
    with attached(rig, store.create("disk")) as guest:
        store.write_through(guest, "disk", 0, CLUSTER)
        with store.file.open("r+b") as file:
            file.truncate(new_bytes)
        rig.call("bdev_uring_rescan", name=store.base)
        rig.call("bdev_lvol_grow_lvstore", lvs_name=store.name)
        assert store.free() >= 0.98 * (new_bytes - STORE_BYTES) // CLUSTER
        store.write_through(guest, "disk", CLUSTER, 3 * CLUSTER)
    store.delete("filler")
    store.verify_reopened()


def test_what_a_guest_uses_cannot_be_deleted(rig, store):
    with attached(rig, store.create("disk")) as guest:
        for method, params in [
            ("bdev_lvol_delete", {"name": store["disk"]}),
            ("bdev_lvol_delete_lvstore", {"lvs_name": store.name}),
            ("bdev_uring_delete", {"name": store.base}),
        ]:
            with refused(guest.path.name):
                rig.call(method, **params)
        store.write_through(guest, "disk", 0, 4 * KIB)
    with refused("lvol store"):
        rig.serve("blk", store.base)
    store.verify_reopened()


def test_deleted_store_is_not_found_again_and_leaves_its_bdev_free(rig, store):
    build_chain(store)
    rig.call("bdev_lvol_delete_lvstore", uuid=store.uuid)
    store.close()
    store.open()
    assert (rig.call("bdev_lvol_get_lvstores"), list(rig.client.bdevs())) == ([], [store.base])
    again = Store(rig, store.base)
    again.create("disk")
    again.verify()


def test_bad_calls_are_refused_with_a_reason_and_change_nothing(rig, store):
    build_chain(store)
    spare, before = rig.bdev(), store.volumes()

    def create(name="new", mib=1, lvs_name=store.name):
        return "create", {"lvs_name": lvs_name, "lvol_name": name, "size_in_mib": mib}

    def create_store(name="new", **more):
        return "create_lvstore", {"bdev_name": spare, "lvs_name": name, **more}

    for (method, params), words in [
        (create("disk"), "already names"),
        (create(""), "cannot name"),
        (create("a/b"), "cannot name"),
        (create("x" * 1000), "cannot name"),
        (create(mib=0), "cannot have"),
        (create(mib=2**63), "cannot have"),
        (create(mib=1024), "free"),
        (create(lvs_name="absent"), "absent"),
        (create_store(store.name), store.name),
        (create_store(cluster_sz=3 * MIB), "power of two"),
        (create_store(cluster_sz=64 * MIB), "larger"),
        (create_store(num_md_pages_per_cluster_ratio=2**32 - 1), "larger"),
        (("snapshot", {"lvol_name": store["disk"], "snapshot_name": "first"}), "already names"),
        (("snapshot", {"lvol_name": store["first"], "snapshot_name": "new"}), "read-only"),
        (("clone", {"snapshot_name": store["disk"], "clone_name": "new"}), "writable"),
        (("rename", {"old_name": store["disk"], "new_name": "branch"}), "already names"),
        (("resize", {"name": store["first"], "size_in_mib": 8}), "read-only"),
        (("delete", {"name": store["absent"]}), "absent"),
        (("delete", {"name": spare}), spare),
    ]:
        with refused(words):
            rig.call(f"bdev_lvol_{method}", **params)
    assert store.volumes() == before
    assert len(rig.call("bdev_lvol_get_lvstores")) == 1
    store.verify()


def test_stock_client_drives_every_method(rig):
    golden, image = rig.file("golden"), noise(2 * MIB)
    golden.write_bytes(image)
    script(
        rig,
        [
            f"bdev_aio_create {golden} golden 512",
            f"bdev_aio_create {rig.file('pool', STORE_BYTES)} base 512",
            "bdev_lvol_create_lvstore -c 65536 --clear-method none base first",
            "bdev_lvol_rename_lvstore first pool",
            "bdev_lvol_grow_lvstore -l pool",
            "bdev_lvol_create -l pool -t -c unmap spare 2",
            "bdev_lvol_clone_bdev golden pool disk",
            "bdev_lvol_snapshot pool/disk then",
            "bdev_lvol_clone pool/then copy",
            "bdev_lvol_rename pool/copy twin",
            "bdev_lvol_decouple_parent pool/twin",
            "bdev_lvol_inflate pool/disk",
            "bdev_lvol_resize pool/disk 3",
            "bdev_lvol_set_read_only pool/disk",
            "bdev_lvol_delete pool/spare",
        ],
    )
    listed = json.loads(spdk_rpc(rig, "bdev_lvol_get_lvols", "-l", "pool"))
    kinds = {entry["alias"]: (entry["is_snapshot"], entry["is_esnap_clone"]) for entry in listed}
    assert kinds == {
        "pool/disk": (False, False),
        "pool/then": (True, True),
        "pool/twin": (False, True),
    }
    assert_same(read_all(rig, "pool/disk"), image + bytes(MIB))
    assert_same(read_all(rig, "pool/twin"), image)
    assert json.loads(spdk_rpc(rig, "bdev_lvol_get_lvstores"))[0]["cluster_size"] == 65536
    spdk_rpc(rig, "bdev_lvol_delete_lvstore", "-l", "pool")
    assert set(rig.client.bdevs()) == {"golden", "base"}


@pytest.mark.parametrize("cluster", [4 * KIB, 64 * KIB, MIB])
def test_random_changes_match_the_model(rig, cluster):
    store, dice = (
        Store(rig, rig.bdev("uring", size=256 * MIB), cluster_sz=cluster),
        random.Random(1),
    )
    image = noise(2 * MIB)
    rig.file("golden").write_bytes(image)
    rig.call("bdev_aio_create", name="golden", filename=rig.folder / "golden.img", block_size=512)
    store.create("thick", 2 * MIB, thin=False)
    store.clone_bdev("golden", "outside", image)
    writable, snapshots = ["thick", "outside"], []
    for step in range(effort.rounds(60)):
        volume = dice.choice(writable)
        model = store.images[volume]
        with attached(rig, store[volume]) as guest:
            for _ in range(6):
                offset = dice.randrange(0, len(model), dice.choice([512, 4 * KIB, cluster]))
                size = min(512 * dice.randint(1, dice.choice([8, 3000])), len(model) - offset)
                if dice.random() < 0.7:
                    store.write_through(guest, volume, offset, size)
                else:
                    guest.write_zeroes(offset, size, dice.random() < 0.5)
                    model[offset : offset + size] = bytes(size)
            assert_same(guest.read(0, len(model)), model, f"{volume} at step {step}")
        match dice.randrange(8) if snapshots else 0:
            case 0 | 1:
                snapshots.append(f"snapshot{step}")
                store.snapshot(volume, snapshots[-1])
            case 2:
                writable.append(f"clone{step}")
                store.clone(dice.choice(snapshots), writable[-1])
            case 3:
                store.delete(snapshots.pop(dice.randrange(len(snapshots))))
            case 4:
                store.roll_back(volume, dice.choice(snapshots))
            case 5:
                store.resize(volume, dice.randint(1, 3) * MIB)
            case 6 if store.parents()[volume]:
                rig.call("bdev_lvol_decouple_parent", name=store[volume])
            case _:
                rig.call("bdev_lvol_inflate", name=store[volume])
    store.verify_reopened()
