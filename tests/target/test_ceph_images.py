"""RBD bdevs on a real Ceph cluster."""

import json
import os
import signal
import socket
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from penstock.target import RpcError

from ..framework.ceph_cluster import POOL, USER, Cluster, new_key
from ..framework.exports import Export, works
from ..framework.mock_guest.device import DiskError
from ..framework.mock_guest.memory import KIB, MIB
from ..framework.mock_guest.ring import Framing
from ..framework.remotes import check_share_keeps_the_lock, is_refused
from ..framework.rig import DISK_BYTES, Rig, noise, round_trips, run, script
from ..framework.waiting import wait_until

pytestmark = pytest.mark.ceph


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def image(cluster):
    return cluster.new_image(DISK_BYTES)


@pytest.fixture
def create(cluster, image):
    """Opens the image on a target."""
    place = cluster.access() | {"rbd_name": image}
    return lambda rig, **params: rig.call("bdev_rbd_create", **place | params)


@pytest.fixture
def other(folder):
    (folder / "other").mkdir()
    with Rig(folder / "other") as rig:
        yield rig


@pytest.fixture
def start_saving(start, folder):
    return lambda: start(extra_args=["--state-dir", folder / "state"])


def watchers(cluster, image):
    with cluster.open(image) as opened:
        return [watcher["addr"] for watcher in opened.watchers_list()]


def blocklist(cluster):
    return cluster.command("osd blocklist ls").decode()


def test_spdks_client_registers_a_cluster_and_makes_grows_and_deletes_a_bdev(rig, cluster, image):
    files = f"--config-file {cluster.conf} --key-file {cluster.keyring}"
    script(
        rig,
        [
            f"bdev_rbd_register_cluster ceph --user {USER} {files}",
            f"bdev_rbd_create {POOL} {image} 4096 -c ceph",
            "bdev_rbd_resize Ceph0 12",
        ],
    )
    bdev = rig.client.bdevs()["Ceph0"]
    assert (bdev["product_name"], bdev["num_blocks"]) == ("Ceph Rbd Disk", 12 * MIB // 4096)
    [info] = rig.call("bdev_rbd_get_clusters_info")
    assert info == rig.call("bdev_rbd_get_clusters_info", name="ceph")
    assert (info["cluster_name"], info["key_file"]) == ("ceph", str(cluster.keyring))
    with pytest.raises(RpcError, match="already names a cluster"):
        rig.call("bdev_rbd_register_cluster", name="ceph", config_file=cluster.conf)
    with pytest.raises(RpcError, match="in use"):
        rig.call("bdev_rbd_unregister_cluster", name="ceph")

    script(rig, ["bdev_rbd_delete Ceph0", "bdev_rbd_unregister_cluster ceph"])

    assert rig.call("bdev_rbd_get_clusters_info") == watchers(cluster, image) == []


def test_old_names_work_and_the_key_is_shown_nowhere(rig, cluster, image):
    place = {"pool_name": POOL, "rbd_name": image, "user_id": USER, "block_size": 512}
    bdev = rig.call("construct_rbd_bdev", config=cluster.options(), **place)
    rig.call("bdev_rbd_register_cluster", name="c", user_id=USER, config_param=cluster.options())
    shown = json.dumps([rig.client.bdevs(), rig.call("bdev_rbd_get_clusters_info")])
    assert shown.count(cluster.mon_host) == 2
    for key in (new_key(), cluster.key[1:]):
        with pytest.raises(RpcError, match=r"cannot connect to Ceph.*key") as refusal:
            rig.call("bdev_rbd_create", config=cluster.options() | {"key": key}, **place)
        assert key not in refusal.value.message + rig.log()
    assert cluster.key not in shown + rig.log()
    assert rig.call("delete_rbd_bdev", name=bdev)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"pool_name": "none"}, 'pool "none".*ceph osd pool ls'),
        ({"rbd_name": "none"}, 'image "vms/none".*rbd create'),
        ({"rbd_name": "a\0b"}, "cannot open image"),
        ({"config_file": "/nonexistent/ceph.conf"}, "cannot read.*nonexistent"),
        ({"config": {"no_such": "1"}}, 'no such option: "no_such"'),
        ({"block_size": 1000}, "block size of 1000"),
    ],
)
def test_mistake_is_named_and_leaves_nothing_open(rig, cluster, image, create, params, message):
    with pytest.raises(RpcError, match=message):
        create(rig, **params)
    assert not rig.client.bdevs()
    assert watchers(cluster, image) == []


def test_image_that_turns_the_cache_on_is_refused(rig, cluster, image, create):
    with cluster.open(image, read_only=False) as opened:
        opened.config_set("rbd_cache", "true")
    with pytest.raises(RpcError, match=f"rbd config image set vms/{image} rbd_cache false"):
        create(rig)


def test_read_only_bdev_reads_what_another_target_writes(rig, other, create):
    writer, reader = (
        rig.guest("blk", create(rig)),
        other.guest("blk", create(other, read_only=True)),
    )
    for data in (noise(4096), noise(4096)):
        writer.write(0, data)
        assert reader.read(0, 4096) == data
    with pytest.raises(DiskError):
        reader.write(0, data)


def test_guest_sees_a_resize_and_the_image_never_shrinks(rig, other, cluster, image, create):
    bdev, far_bdev = create(rig), create(other)
    guest = rig.guest("blk", bdev)
    with guest.open_channel() as channel:
        rig.call("bdev_rbd_resize", name=bdev, new_size=16)
        assert channel.recv(12), "it is told that its configuration has changed"
    assert guest.geometry() == (16 * MIB, 512)
    assert round_trips(guest, 16 * MIB - 4096)

    with pytest.raises(RpcError, match="can only grow"):
        rig.call("bdev_rbd_resize", name=bdev, new_size=8)
    other.call("bdev_rbd_resize", name=far_bdev, new_size=12)

    assert other.client.bdevs()[far_bdev]["num_blocks"] == 16 * MIB // 512
    with cluster.open(image) as opened:
        assert opened.size() == 16 * MIB


def test_discard_gives_objects_back(rig, cluster, image, create):
    def objects():
        with cluster.open(image) as opened:
            prefix = opened.block_name_prefix()
        return sum(each.key.startswith(prefix) for each in cluster.pool.list_objects())

    guest = rig.guest("blk", create(rig))
    guest.write(4 * MIB - 4096, noise(8192))
    assert objects() == 2
    guest.discard(0, DISK_BYTES)
    assert objects() == 0


def test_requests_larger_than_a_step_and_more_than_the_depth_are_served(rig, cluster, create):
    image = cluster.new_image(300 * MIB)
    guest = rig.guest("blk", create(rig, rbd_name=image), ring_size=1024)
    guest.write(512, data := noise(4 * MIB + 8 * KIB), framing=Framing(piece_bytes=100_000))
    with cluster.open(image) as opened:
        assert opened.read(512, len(data)) == data
    assert guest.read(512, len(data), framing=Framing(piece_bytes=70_000)) == data

    blocks = {at * 512: noise(512) for at in range(200)}
    for request in [guest.begin_write(*block) for block in blocks.items()]:
        request.result()
    assert guest.read(0, 200 * 512) == b"".join(blocks.values())
    rig.detach(guest)

    guest = rig.guest("scsi", "Ceph0")
    guest.write(299 * MIB, data[:4096])
    guest.discard(0, 300 * MIB)
    assert guest.read(299 * MIB, 4096) == guest.read(0, 4096) == bytes(4096)


def test_completed_writes_survive_kill_9_and_the_dead_client_is_fenced_at_once(
    start_saving, cluster, image, create
):
    rig, data = start_saving(), noise(8192)
    guest = rig.guest("blk", create(rig, config={"rbd_cache": "true"}))
    guest.flush()
    guest.write(0, data)
    [dead] = watchers(cluster, image)

    rig.stop(signal.SIGKILL)

    with cluster.open(image) as opened:
        assert opened.read(0, len(data)) == data
    request = guest.begin_write(MIB, data)
    start_saving()
    # Left alone, Ceph would list it for 30 s more and blocklist it only for the next write.
    assert dead not in watchers(cluster, image)
    assert dead in blocklist(cluster)
    guest.recover()
    request.result()
    assert guest.read(MIB, len(data)) == guest.read(0, len(data)) == data


def test_second_targets_guest_is_refused_and_a_slow_writer_is_not_fenced(
    rig, other, cluster, image, create
):
    here = rig.guest("blk", create(rig))
    assert round_trips(here)
    [slow] = watchers(cluster, image)
    rig.process.send_signal(signal.SIGSTOP)
    try:
        served = other.serve("blk", create(other))
        assert is_refused(other, served)
    finally:
        rig.process.send_signal(signal.SIGCONT)
    assert f'a guest on host "{socket.gethostname()}"' in other.log()
    with cluster.open(image, read_only=False) as foreign, pytest.raises(cluster.rbd.ReadOnlyImage):
        foreign.write(bytes(512), 0)
    here.write(4 * MIB, data := noise(4096))

    rig.detach(here)
    there = other.connect(served)

    assert there.read(4 * MIB, 4096) == data and round_trips(there)
    other.detach(there)
    assert round_trips(rig.guest("blk", "Ceph0"))
    assert slow not in blocklist(cluster)
    assert rig.client.bdevs()["Ceph0"]["uuid"] == other.client.bdevs()["Ceph0"]["uuid"]


@pytest.mark.parametrize("features", [None, 1], ids=["exclusive lock", "no exclusive lock"])
def test_parts_of_a_split_are_locked_one_by_one(rig, other, cluster, create, features):
    image = cluster.new_image(DISK_BYTES, features=features)
    for each in (rig, other):
        each.call("bdev_split_create", base_bdev=create(each, rbd_name=image), split_count=2)
    guests = [rig.guest("blk", "Ceph0p0"), other.guest("blk", "Ceph0p1")]
    assert all(round_trips(guest) for guest in 2 * guests)
    assert is_refused(other, other.serve("blk", "Ceph0p0"))


def test_guest_is_refused_while_another_kind_of_client_writes(rig, cluster, image, create):
    served = rig.serve("blk", create(rig))
    with cluster.open(image, read_only=False) as foreign:
        foreign.write(bytes(512), 0)
        assert is_refused(rig, served)
        foreign.write(bytes(512), 0)
    assert round_trips(rig.connect(served))


def test_image_is_written_and_resized_without_a_guest_after_one_has_left(rig, create):
    guest = rig.guest("blk", bdev := create(rig))
    assert round_trips(guest)
    rig.detach(guest)
    rig.call("bdev_rbd_resize", name=bdev, new_size=12)
    assert works(Export(rig, bdev).host().queue())


@pytest.mark.parametrize("change", ["write", "resize"])
def test_change_without_a_guest_does_not_keep_the_lock(rig, other, create, change):
    guest = rig.guest("blk", bdev := create(rig))
    assert round_trips(guest)
    rig.detach(guest)
    if change == "write":
        export = Export(rig)
        export.add(bdev, penstock_allow_unlocked=True)
        assert works(export.host().queue())
    else:
        rig.call("bdev_rbd_resize", name=bdev, new_size=12)
    assert not is_refused(other, other.serve("blk", create(other)))


def test_shared_disk_keeps_its_image_locked_through_an_upgrade_and_restarts(
    start_saving, other, create
):
    rig, served = start_saving(), other.serve("blk", create(other))
    check_share_keeps_the_lock(rig, start_saving, create(rig), other, served)


def test_lock_of_a_silent_target_is_broken_and_that_target_never_writes_again(rig, other, create):
    zombie = rig.guest("blk", create(rig))
    assert round_trips(zombie)
    rig.process.send_signal(signal.SIGSTOP)
    try:
        other.call("penstock_bdev_break_writer_lock", name=create(other))
        guest = other.guest("blk", "Ceph0")
        guest.write(0, data := noise(4096))
    finally:
        rig.process.send_signal(signal.SIGCONT)

    with pytest.raises(DiskError):
        zombie.write(0, noise(4096))
    assert "blocklisted" in rig.call("penstock_disk_list")[0]["reason"]
    assert guest.read(0, 4096) == data


def test_image_or_cluster_that_only_has_the_same_name_is_refused(
    start_saving, other, cluster, image, create
):
    rig = start_saving()
    served = rig.serve("blk", create(rig))
    (saved,) = (it["params"] for it in rig.config()["bdev"] if it["method"] == "bdev_rbd_create")
    assert rig.stop() == 0
    cluster.rbd.RBD().rename(cluster.pool, image, f"{image}-old")
    cluster.rbd.RBD().create(cluster.pool, image, DISK_BYTES)

    rig = start_saving()

    assert not rig.client.bdevs()
    assert "another image than before" in rig.call("penstock_state_get_pending")[0]["error"]
    with pytest.raises(RpcError, match="another cluster than before"):
        other.call("bdev_rbd_create", **saved | {"penstock_fsid": str(uuid.uuid4())})
    cluster.rbd.RBD().remove(cluster.pool, image)
    cluster.rbd.RBD().rename(cluster.pool, f"{image}-old", image)
    assert rig.call("penstock_state_retry") == []
    assert round_trips(rig.connect(served))


def test_shutdown_gives_the_image_up(rig, cluster, image, create):
    assert round_trips(rig.guest("blk", create(rig)))
    assert rig.stop() == 0
    with cluster.open(image) as opened:
        assert list(opened.watchers_list()) == []
        marks = [name for name, _ in cluster.pool.get_xattrs(f"rbd_header.{opened.id()}")]
    assert not [name for name in marks if "penstock" in name]


def test_store_needs_an_image_without_data_or_other_clients(rig, other, cluster, image, create):
    def make_store(**params):
        rig.call("bdev_lvol_create_lvstore", bdev_name="Ceph0", lvs_name="tank", **params)

    guest = rig.guest("blk", create(rig))
    guest.write(0, b"XFSB".ljust(512, b"\0"))
    rig.detach(guest)
    with pytest.raises(RpcError, match="XFS"):
        make_store()
    guest = other.guest("blk", create(other))
    assert round_trips(guest, MIB)
    with pytest.raises(RpcError, match="another client has open"):
        make_store(force=True)
    assert round_trips(guest, MIB)
    other.detach(guest)
    other.call("bdev_rbd_delete", name="Ceph0")

    make_store(force=True)

    served = other.serve("blk", create(other))
    assert other.call("bdev_lvol_get_lvstores") == []
    assert is_refused(other, served)
    assert f'"vms/{image}" is being written by another client' in other.log()


@pytest.mark.parametrize(
    ("features", "shared", "message"), [(1, False, "exclusive-lock"), (None, True, "is shared")]
)
def test_store_is_refused_where_it_cannot_lock(rig, cluster, create, features, shared, message):
    bdev = create(rig, rbd_name=cluster.new_image(DISK_BYTES, features=features), shared=shared)
    with pytest.raises(RpcError, match=message):
        rig.call("bdev_lvol_create_lvstore", bdev_name=bdev, lvs_name="tank")
    assert round_trips(rig.guest("blk", bdev))


def test_images_and_a_store_last_through_upgrades_and_a_crash(start_saving, cluster, create):
    rig, data = start_saving(), noise(4096)
    rig.call("bdev_rbd_register_cluster", name="c", user_id=USER, config_param=cluster.options())
    place = {"pool_name": POOL, "rbd_name": cluster.new_image(32 * MIB)}
    base = rig.call("bdev_rbd_create", cluster_name="c", **place)
    rig.call("bdev_lvol_create_lvstore", bdev_name=base, lvs_name="tank")
    volume = rig.call("bdev_lvol_create", lvs_name="tank", lvol_name="disk", size_in_mib=4)
    guests, config = [rig.guest("blk", bdev) for bdev in (volume, create(rig))], rig.config()

    for offset in (0, 4096):
        requests = [guest.begin_write(offset, data) for guest in guests]
        rig.upgrade()
        assert [request.result() for request in requests] == [b"", b""]
    assert rig.config() == config
    rig.stop(signal.SIGKILL)
    rig = start_saving()

    assert rig.config() == config
    for guest in guests:
        guest.recover()
        assert guest.read(0, 8192) == 2 * data
        assert round_trips(guest)


def test_cephs_threads_keep_off_the_reactors_core_unless_told(rig, cluster, create):
    def cores_of_threads():
        tasks = (rig.proc / "task").iterdir()
        ours = [task for task in tasks if (task / "comm").read_text().startswith(("msgr", "rbd"))]
        return {frozenset(os.sched_getaffinity(int(task.name))) for task in ours}

    allowed = frozenset(os.sched_getaffinity(0))
    reactor = min(allowed)
    assert round_trips(rig.guest("blk", create(rig)))
    assert cores_of_threads() == {allowed - {reactor} or allowed}
    create(rig, core_mask=f"[{reactor}]")
    assert {reactor} in cores_of_threads()


@pytest.mark.parametrize("monitor", [True, False], ids=["all", "osd"])
def test_stopped_cluster_holds_only_its_own_disks(rig, cluster, create, monitor):
    impatient = {"penstock_timeout_ms": 3000}
    guest, local = rig.guest("blk", create(rig, **impatient)), rig.guest()
    assert round_trips(guest)

    with cluster.stopped(monitor=monitor), ThreadPoolExecutor() as threads:
        held = guest.begin_write(0, data := noise(4096))
        creation = threads.submit(create, rig, name="late", **impatient)
        assert round_trips(local)
        assert round_trips(rig.guest())
        with pytest.raises(RpcError, match=r"within 3s.*ceph status"):
            creation.result()
        with pytest.raises(RpcError, match="old process goes on: cannot reach"):
            rig.upgrade()
        assert round_trips(local)
        assert not held.is_done()
        assert "has not answered" in str(rig.call("penstock_disk_list"))

    held.result()
    assert guest.read(0, 4096) == data
    assert "late" not in rig.client.bdevs()


def test_absent_cluster_stays_pending_until_it_is_back(start_saving, cluster, image):
    rig, access = start_saving(), {"user_id": USER, "penstock_timeout_ms": 3000}
    rig.call("bdev_rbd_register_cluster", name="c", config_param=cluster.options(), **access)
    bdev = rig.call("bdev_rbd_create", cluster_name="c", pool_name=POOL, rbd_name=image)
    on_ceph, local, config = rig.serve("blk", bdev), rig.serve(), rig.config()
    with cluster.stopped():
        assert rig.stop() == 0
        rig = start_saving()

        assert round_trips(rig.connect(local))
        pending = rig.call("penstock_state_get_pending")
        assert [call["method"] for call in pending] == [
            "bdev_rbd_register_cluster",
            "bdev_rbd_create",
            "vhost_create_blk_controller",
        ]
        assert cluster.key not in json.dumps(pending) + rig.log()
        with pytest.raises(RpcError, match="could not be restored"):
            rig.call("bdev_rbd_register_cluster", name="c", config_file=cluster.conf)

    wait_until(lambda: rig.call("penstock_state_retry") == [])

    assert round_trips(rig.connect(on_ceph))
    assert all(call in rig.config()["bdev"] for call in config["bdev"])


def test_disk_command_serves_an_image_and_leaves_it_when_deleted(rig, cluster, image):
    def disk(*words):
        program = Path(sys.executable).with_name("penstock")
        return run(program, "disk", *words, "--rpc-socket", rig.client.rpc_socket).stdout

    access = ["--ceph-conf", cluster.conf, "--ceph-user", USER]
    assert "disk-blk.vm" in disk("create", "blk.vm", "--rbd", f"{POOL}/{image}", *access)
    guest = rig.connect("blk.vm")
    guest.write(0, data := noise(4096))
    guest.close()
    wait_until(lambda: not rig.status(guest)["sessions"])

    disk("delete", "blk.vm")

    assert not rig.client.bdevs()
    with cluster.open(image) as opened:
        assert opened.read(0, 4096) == data
