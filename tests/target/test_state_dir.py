"""`--state-dir`: each change is durable when its call returns, and is restored at start."""

import fcntl
import os
import re
import threading

import pytest

from penstock.util import processes

from ..framework.lvols import STORE_BYTES, Store, assert_same, attached, refused
from ..framework.mock_guest.memory import KIB, MIB
from ..framework.rig import noise, round_trips, run, write_config


def pending(rig):
    return [entry["method"] for entry in rig.call("penstock_state_get_pending")]


def hide(file):
    """Takes a file away. Returns a function that brings it back."""
    hidden = file.rename(file.with_suffix(".hidden"))
    return lambda: hidden.rename(file)


def test_every_change_survives_kill_9_straight_after_its_call(boot):
    rig = boot()
    latencies = {f"{a}_{b}_latency": 1 for a in ("avg", "p99") for b in ("read", "write")}
    target = {"ctrlr": "scsi.0", "scsi_target_num": 3}
    seen = [rig.config()]
    for method, params in [
        ("bdev_aio_create", {"name": "file", "filename": rig.file("file", STORE_BYTES)}),
        ("bdev_uring_create", {"name": "image", "filename": rig.file("image"), "readonly": True}),
        ("bdev_split_create", {"base_bdev": "file", "split_count": 2}),
        ("bdev_delay_create", {"name": "slow", "base_bdev_name": "filep0", **latencies}),
        ("bdev_lvol_create_lvstore", {"bdev_name": "slow", "lvs_name": "pool"}),
        ("bdev_null_create", {"name": "void", "num_blocks": 2048, "block_size": 512}),
        ("bdev_null_resize", {"name": "void", "new_size": 2}),
        ("vhost_create_blk_controller", {"ctrlr": "blk.0", "dev_name": "image", "readonly": True}),
        ("vhost_create_scsi_controller", {"ctrlr": "scsi.0"}),
        ("vhost_scsi_controller_add_target", {**target, "bdev_name": "filep1"}),
        ("vhost_scsi_controller_remove_target", target),
        ("vhost_delete_controller", {"ctrlr": "blk.0"}),
        ("bdev_lvol_delete_lvstore", {"lvs_name": "pool"}),
        ("bdev_delay_delete", {"name": "slow"}),
    ]:
        rig.call(method, **params)
        config, bdevs = rig.config(), rig.client.bdevs()
        assert config != seen[-1], method
        seen.append(config)
        rig = boot(rig)
        assert (rig.config(), rig.client.bdevs(), pending(rig)) == (config, bdevs, []), method


@pytest.mark.root
def test_file_and_folder_are_synced_before_the_reply(boot):
    rig = boot()
    with rig.traced("fsync,fdatasync,rename,renameat,renameat2,write,sendto") as trace:
        rig.bdev("null")
        rig.call("spdk_get_version")
        assert re.search(r"subsystems.*sync\(.*rename.*sync\(.*jsonrpc.*jsonrpc", trace(), re.S)


def test_volumes_are_served_again_after_renames_and_with_their_outside_bdev(boot, kind):
    rig = boot()
    store, golden = Store(rig), rig.bdev("aio", size=MIB)
    with attached(rig, golden) as guest:
        guest.write(0, image := noise(MIB))
    controller = rig.serve(kind, store.clone_bdev(golden, "disk", image), serial="boot")
    store.write_through(rig.connect(controller), "disk", 512, 4 * KIB)
    expected = store.images["disk"]
    rig.call("bdev_lvol_rename", old_name=store["disk"], new_name="renamed")
    store.create("disk")
    guest = boot(rig).connect(controller)
    assert guest.serial() == "boot"
    assert_same(guest.read(0, MIB), expected)


def test_file_that_is_still_locked_at_a_restart_is_waited_for(boot, folder):
    rig = boot()
    file = folder / f"{rig.bdev('aio')}.img"
    assert rig.stop() == 0
    holder = file.open("rb")
    fcntl.flock(holder, fcntl.LOCK_EX)
    # Longer than a call waits.
    threading.Timer(5, holder.close).start()
    assert pending(boot()) == []


def test_missing_device_is_reported_and_kept_while_the_rest_is_served(boot, kind):
    rig = boot()
    store = Store(rig)
    lost, healthy = rig.serve(kind, store.create("disk")), rig.serve(kind, rig.bdev("aio"))
    store.write_through(rig.connect(lost), "disk", 0, 4 * KIB)
    bring_back = hide(store.file)
    rig = boot(rig)
    assert round_trips(rig.connect(healthy))
    assert store.file.name in rig.log()
    waiting = rig.call("penstock_state_get_pending")
    assert (len(waiting), store.file.name in waiting[0]["error"]) == (3, True)
    assert rig.call("penstock_state_retry") == waiting

    rig.call("bdev_null_create", name="later", num_blocks=8, block_size=512)
    rig = boot(rig)
    assert rig.call("penstock_state_get_pending") == waiting
    bring_back()
    assert rig.call("penstock_state_retry") == []
    for _ in range(2):
        assert_same(rig.connect(lost).read(0, 4 * MIB), store.images["disk"])
        rig = boot(rig)
        assert pending(rig) == []


@pytest.mark.parametrize("count", [2, 3])
def test_parts_of_a_split_stay_in_place_when_their_file_grows_between_starts(boot, count):
    rig = boot()
    base, data = rig.bdev("aio"), noise(4 * KIB)
    parts = rig.call("bdev_split_create", base_bdev=base, split_count=count)
    controller = rig.serve("blk", parts[1])
    rig.connect(controller).write(0, data)
    os.truncate(rig.folder / f"{base}.img", 64 * MIB)
    assert_same(boot(rig).connect(controller).read(0, len(data)), data)


def boot_without_a_disk(boot, kind):
    """A daemon whose controller waits for a bdev whose file is gone."""
    rig = boot()
    bdev = rig.bdev("aio")
    controller = rig.serve(kind, bdev)
    hide(rig.folder / f"{bdev}.img")
    return boot(rig), bdev, controller


def test_names_that_wait_are_reserved_until_they_are_forgotten(boot):
    rig, bdev, controller = boot_without_a_disk(boot, "blk")
    other = rig.bdev()

    def take_bdevs_name():
        rig.call("bdev_null_create", name=bdev, num_blocks=8, block_size=512)

    def take_controllers_name():
        rig.call("vhost_create_blk_controller", ctrlr=controller, dev_name=other)

    for take in (take_bdevs_name, take_controllers_name):
        with refused("penstock_state_forget"):
            take()
    with refused("no pending call"):
        rig.call("penstock_state_forget", name="unknown")
    assert rig.call("penstock_state_forget", name=bdev) == []
    rig = boot(rig)
    assert pending(rig) == []
    take_bdevs_name()
    take_controllers_name()


def test_scsi_target_that_waits_keeps_its_number(boot):
    rig, _, controller = boot_without_a_disk(boot, "scsi")
    with refused("penstock_state_forget"):
        rig.add_target(controller, 0, rig.bdev())


def test_scsi_target_that_waits_goes_with_its_controller(boot):
    rig, _, controller = boot_without_a_disk(boot, "scsi")
    rig.call("vhost_delete_controller", ctrlr=controller)
    assert pending(rig) == ["bdev_aio_create"]


def image_of_a_store(rig):
    store = Store(rig, rig.bdev("uring"))
    store.create("disk")
    store.close()
    return store.file.read_bytes()


@pytest.mark.parametrize("stack", ["aio", "split-uring"])
def test_store_that_a_guest_wrote_on_a_plain_disk_stays_its_own_data(boot, start, stack):
    rig = boot()
    image, controller = image_of_a_store(rig), rig.serve("blk", rig.bdev(stack))
    rig.connect(controller).write(0, image)
    config = rig.save_config()
    for restart in (boot, lambda: start(config=config)):
        rig.stop()
        rig = restart()
        assert rig.call("bdev_lvol_get_lvstores") == []
        assert_same(rig.connect(controller).read(0, len(image)), image)


def test_plain_disk_does_not_inherit_the_wait_for_a_store_on_its_name(boot):
    rig = boot()
    image, store = image_of_a_store(rig), Store(rig)
    rig.stop()
    rig.file(store.base)
    rig = boot()
    assert pending(rig) == ["bdev_examine"]
    rig.call("bdev_uring_delete", name=store.base)
    rig.call("bdev_uring_create", name=store.base, filename=rig.file("plain"), block_size=512)
    with attached(rig, store.base) as guest:
        guest.write(0, image)
    assert boot(rig).call("bdev_lvol_get_lvstores") == []


def test_json_seeds_only_an_empty_folder(boot, folder):
    void = {"name": "void", "num_blocks": 8, "block_size": 512}
    config = write_config(folder / "seed.json", ("bdev_null_create", void))
    rig = boot(boot(config=config))
    assert list(rig.client.bdevs()) == ["void"]
    rig.call("bdev_null_delete", name="void")
    assert boot(rig, config=config).client.bdevs() == {}


def test_change_that_cannot_be_saved_says_so_and_is_saved_by_a_retry(boot, folder):
    rig, obstacle = boot(), folder / "state" / "config.json.new"
    obstacle.unlink()
    obstacle.mkdir()
    with refused("will not survive a restart"):
        rig.bdev("null")
    obstacle.rmdir()
    rig.call("penstock_state_retry")
    assert list(boot(rig).client.bdevs()) == ["null0"]


def refusal_to_start(folder):
    flags = [
        "--no-huge",
        "-r",
        folder / "other.sock",
        "-S",
        folder,
        "--state-dir",
        folder / "state",
    ]
    done = run(processes.find_own_program("penstockd"), *flags, check=False)
    assert done.returncode == 1
    return done.stderr


def test_second_daemon_is_refused_the_folder(boot, folder):
    rig = boot()
    assert "another penstockd" in refusal_to_start(folder)
    assert round_trips(rig.guest())


def test_damaged_file_stops_the_start_and_is_left_as_it_is(boot, folder):
    rig, file = boot(), folder / "state" / "config.json"
    rig.bdev("null")
    rig.stop()
    file.write_text(half := file.read_text()[:100])
    assert str(file) in refusal_to_start(folder)
    assert file.read_text() == half


def test_clone_of_a_clone_in_a_later_store_is_served_when_their_origin_returns(boot):
    rig = boot()
    older, newer = Store(rig), Store(rig)
    golden = rig.file("golden", 4 * MIB)
    rig.call("bdev_aio_create", name="golden", filename=golden)
    middle = rig.call("bdev_lvol_clone_bdev", bdev="golden", lvs_name=newer.name, clone_name="a")
    top = rig.call("bdev_lvol_clone_bdev", bdev=middle, lvs_name=older.name, clone_name="b")
    rig.call("vhost_create_blk_controller", ctrlr="top", dev_name=top)
    rig = boot(rig)
    assert pending(rig) == []
    bring_back = hide(golden)
    rig = boot(rig)
    assert pending(rig) == ["bdev_aio_create", "vhost_create_blk_controller"]
    bring_back()
    assert rig.call("penstock_state_retry") == []
