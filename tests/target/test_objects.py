"""The daemon's records: their takeover, their agreement with SPDK's view, and their saving."""

import errno
import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from functools import partial

import pytest

from penstock.host import facts
from penstock.target import RpcError, Target
from penstock.util import processes

from ..framework.lvols import refused
from ..framework.mock_guest.memory import KIB, MIB
from ..framework.rig import noise, round_trips
from ..framework.waiting import wait_until
from . import first_release
from .test_state_dir import hide

DOMAIN = {"name": "vm", "uuid": "0c9a1e4e-52d4-4b6e-9d61-7f3b2a8c5e10", "uri": "qemu:///system"}


def with_a_disk(rig, name="blk.data", **options):
    rig.call("penstock_pool_create", name="tank", path=rig.folder / "tank.img", size_bytes=32 * MIB)
    return rig.call("penstock_disk_create", name=name, pool="tank", size_bytes=4 * MIB, **options)


def names(rig, kind):
    return [each["name"] for each in rig.call(f"penstock_{kind}_list")]


def test_state_folder_of_the_first_release_is_taken_over_once(boot, folder):
    first_release.unpack(folder)
    rig = boot()
    ids = first_release.check_is_whole(rig)
    rig = boot(rig)
    assert first_release.check_is_whole(rig) == ids
    first_release.check_can_be_taken_apart(rig)
    # From now on a name proves nothing.
    rig.call("bdev_lvol_rename", old_name="tank/mine", new_name="disk-later")
    rig.call("vhost_create_blk_controller", ctrlr="later", dev_name="tank/disk-later")
    assert boot(rig).call("penstock_disk_delete", name="later") == {"erased": False}


def saved_calls(config):
    return [
        call for part in json.loads(config.read_text())["subsystems"] for call in part["config"]
    ]


def test_state_folder_with_records_opens_whole_and_keeps_its_ids(boot, folder):
    records = saved_calls(first_release.unpack(folder, "state-v2"))[-1]["params"]
    ids = [each["id"] for kind in ("pools", "disks", "snapshots") for each in records[kind]]
    rig = boot()
    assert sorted(first_release.check_is_whole(rig)) == sorted(ids)
    first_release.check_can_be_taken_apart(rig)


def test_saved_calls_are_restored_by_what_they_need_and_not_by_their_order(boot, folder):
    config = first_release.unpack(folder, "state-v2")
    backwards = {"subsystem": "pending", "config": saved_calls(config)[::-1]}
    config.write_text(json.dumps({"subsystems": [backwards]}))
    rig = boot()
    assert "not served" not in rig.log()
    first_release.check_is_whole(rig)


def code_of_refusal(rig, method, **params):
    with pytest.raises(RpcError) as refusal:
        rig.call(f"penstock_{method}", **params)
    return errno.errorcode.get(-refusal.value.code)


def test_taken_and_unknown_names_have_one_code_each(rig):
    with_a_disk(rig, "data", bus="scsi")
    rig.call("penstock_disk_snapshot", name="data", snapshot="monday")
    code = partial(code_of_refusal, rig)
    taken = [
        code("pool_create", name="tank", path=rig.folder / "other.img", size_bytes=32 * MIB),
        code("disk_create", name="data", pool="tank", size_bytes=MIB),
        code("disk_import", name="data", pool="tank", path=rig.folder / "image"),
        code("disk_snapshot", name="data", snapshot="monday"),
    ]
    unknown = [
        code("pool_delete", name="absent"),
        code("disk_create", name="new", pool="absent", size_bytes=MIB),
        code("disk_create", name="new", snapshot="data@absent"),
        code("disk_delete", name="absent"),
        code("disk_rollback", name="data", snapshot="absent"),
        code("disk_set_controller", name="data", controller="absent"),
        code("disk_set_limit", name="data", group="absent"),
        code("snapshot_delete", name="data@absent"),
        code("job_cancel", id=DOMAIN["uuid"]),
        code("qos_delete_group", name="absent"),
        code("qos_set_pool", name="absent"),
        code("qos_clear_pool", name="tank"),
        code("vhost_set_copying", ctrlr="absent", enable=True),
    ]
    assert (taken, unknown) == (["EEXIST"] * len(taken), ["ENODEV"] * len(unknown))


def test_other_refusals_do_not_have_the_codes_of_taken_and_unknown_names(boot, folder):
    rig = boot()
    with_a_disk(rig, "data")
    code = partial(code_of_refusal, rig)
    used, copy = folder / "used.img", folder / "copy.img"
    used.write_bytes(b"data" * (8 * MIB))
    shutil.copy(rig.folder / "tank.img", copy)
    assert code("pool_create", name="new", path=used) == "EINVAL"
    assert code("disk_create", name="new", path=copy) == "EINVAL"
    assert code("pool_create", name="new", path=used, size_bytes=64 * MIB) == "EINVAL"
    assert code("disk_export", name="data", path=used) == "EINVAL"
    assert code("disk_import", name="new", pool="tank", path=folder / "absent") == "EINVAL"
    assert code("pool_create", name="new", path=folder / "no" / "file", size_bytes=MIB) == "EIO"
    # A script must not take a disk for deleted because the state folder has gone.
    bring_back = hide(folder / "state")
    assert code("disk_delete", name="data") == "EIO"
    bring_back()
    assert names(rig, "disk") == ["data"]


def test_pool_of_the_first_release_that_is_missing_is_taken_over_when_it_returns(boot, folder):
    first_release.unpack(folder)
    bring_back = hide(folder / "tank.img")
    rig = boot(boot())
    [pool] = rig.call("penstock_pool_list")
    assert (pool["name"], pool["state"], "tank.img" in pool["reason"]) == ("tank", "down", True)
    up = [disk["name"] for disk in rig.call("penstock_disk_list") if disk["state"] == "up"]
    assert (up, len(names(rig, "disk"))) == (["plain"], 5)
    bring_back()
    wait_until(lambda: rig.call("penstock_state_get_pending") == [])
    first_release.check_is_whole(rig)
    first_release.check_can_be_taken_apart(rig)


def test_spdk_methods_and_the_lists_agree(rig):
    with_a_disk(rig)
    rig.call("penstock_disk_snapshot", name="blk.data", snapshot="one")
    other = rig.serve("scsi")
    assert names(rig, "disk") == ["blk.data", other]
    rig.call("bdev_lvol_rename_lvstore", old_name="tank", new_name="vat")
    assert rig.call("penstock_disk_list", name="blk.data")[0]["pool"] == "vat"
    rig.call("bdev_lvol_delete", name="vat/blk.data@one")
    assert names(rig, "snapshot") == []
    rig.call("vhost_delete_controller", ctrlr="blk.data")
    assert (names(rig, "disk"), len(rig.call("bdev_lvol_get_lvols"))) == ([other], 1)
    rig.call("bdev_lvol_delete_lvstore", lvs_name="vat")
    assert names(rig, "pool") == []


def test_records_travel_in_a_saved_configuration_and_through_an_upgrade(start):
    rig = start()
    with_a_disk(rig)
    rig.call("penstock_disk_snapshot", name="blk.data", snapshot="one")
    rig.call("penstock_disk_set_domain", name="blk.data", domain=DOMAIN)
    rig.call("penstock_pool_set", name="tank", warn_percent=50, full_wait_s=7)
    rig.call("penstock_qos_set_pool", name="tank", rw_ios_per_sec=900)

    def everything(rig):
        lists = [rig.call(f"penstock_{kind}_list") for kind in ("pool", "disk", "snapshot")]
        lists[0][0].pop("metadata_bytes")
        return lists, rig.call("penstock_qos_get")

    before = everything(rig)
    rig.upgrade()
    assert everything(rig) == before
    config = rig.save_config()
    rig.stop()
    rig = start(config=config)
    assert everything(rig) == before
    with refused("attached to domain vm"):
        rig.call("penstock_disk_delete", name="blk.data", snapshots=True)


def test_rollback_keeps_the_socket_file(rig):
    with_a_disk(rig)
    rig.call("penstock_disk_snapshot", name="blk.data", snapshot="one")
    before = rig.socket("blk.data").stat().st_ino
    os.link(rig.socket("blk.data"), rig.folder / "keeps-the-inode-from-reuse")
    rig.call("penstock_disk_rollback", name="blk.data", snapshot="one")
    assert rig.socket("blk.data").stat().st_ino == before
    assert round_trips(rig.connect("blk.data"))


def test_disk_that_is_down_is_deleted_only_by_force_and_its_volume_when_it_returns(boot, folder):
    rig = boot()
    with_a_disk(rig)
    bring_back = hide(folder / "tank.img")
    rig = boot(rig)
    with refused("pool tank is down"):
        rig.call("penstock_disk_delete", name="blk.data")
    rig.call("penstock_disk_delete", name="blk.data", force=True)
    rig = boot(rig)
    assert names(rig, "disk") == []
    [job] = wait_until(lambda: [it for it in rig.call("penstock_job_list") if it["error"]])
    assert (job["kind"], job["disk"], job["error"]) == ("cleanup", "blk.data", "its pool is down")
    bring_back()
    wait_until(lambda: rig.call("penstock_job_list") == [])
    assert (names(rig, "pool"), rig.call("bdev_lvol_get_lvols")) == (["tank"], [])


@pytest.mark.parametrize("state", ["down", "failed"])
def test_pool_that_is_not_up_is_forgotten_only_by_force(boot, folder, kind, state):
    rig = boot()
    with_a_disk(rig, bus=kind)
    rig.call("penstock_qos_set_pool", name="tank", rw_ios_per_sec=900)
    (folder / "tank.img").unlink()
    rig = boot(rig) if state == "down" else rig
    wait_until(lambda: rig.call("penstock_pool_list")[0]["state"] == state)
    with refused("Pass --force"):
        rig.call("penstock_pool_delete", name="tank")
    rig.call("penstock_pool_delete", name="tank", force=True)
    for _ in range(2):
        assert not any(rig.config().values())
        assert rig.call("penstock_state_get_pending") == rig.call("penstock_job_list") == []
        rig = boot(rig)


def test_file_with_data_of_an_unknown_kind_becomes_a_pool_only_by_force(rig):
    (path := rig.folder / "database").write_bytes(data := bytes(8 * KIB) + noise(8 * MIB - 8 * KIB))
    with refused("of an unknown kind"):
        rig.call("penstock_pool_create", name="tank", path=path)
    assert path.read_bytes() == data
    assert rig.call("penstock_pool_create", name="tank", path=path, force=True)["state"] == "up"


def test_file_of_a_deleted_pool_takes_a_new_one(rig):
    for _ in range(2):
        with_a_disk(rig)
        rig.call("penstock_disk_delete", name="blk.data")
        rig.call("penstock_pool_delete", name="tank")
        assert rig.client.bdevs() == {}


CHANGES = [
    ("penstock_pool_create", {"name": "new", "path": "new.img", "size_bytes": 8 * MIB}),
    ("penstock_pool_set", {"name": "tank", "warn_percent": 10}),
    ("penstock_disk_create", {"name": "new", "pool": "tank", "size_bytes": MIB}),
    ("penstock_disk_create", {"name": "new", "path": "new.img", "size_bytes": MIB}),
    ("penstock_disk_snapshot", {"name": "blk.data", "snapshot": "two"}),
    ("penstock_snapshot_delete", {"name": "blk.data@one"}),
    ("penstock_disk_set_limit", {"name": "blk.data", "rw_ios_per_sec": 5}),
    ("penstock_disk_set_domain", {"name": "blk.data", "domain": DOMAIN}),
    ("penstock_disk_share", {"name": "blk.data", "listen_address": "loopback"}),
    ("penstock_disk_delete", {"name": "blk.data", "snapshots": True}),
]


def test_change_that_cannot_be_saved_is_undone(boot, folder):
    rig = boot()
    with_a_disk(rig)
    rig.call("nvmf_create_transport", trtype="tcp")
    rig.call("penstock_disk_snapshot", name="blk.data", snapshot="one")
    first_release.on_disk(rig, "blk.data", lambda guest: guest.write(0, bytes([7]) * 512))
    # Neither the journal nor the spare file can be written.
    for name in ("config.json", "config.json.new"):
        (folder / "state" / name).unlink()
        (folder / "state" / name).mkdir()

    def everything():
        volumes = [each["name"] for each in rig.call("bdev_lvol_get_lvols")]
        return rig.config(), volumes, rig.call("penstock_job_list"), sorted(folder.rglob("*"))

    before = everything()
    address = {"trtype": "tcp", "traddr": "127.0.0.1", "trsvcid": "0"}
    meant = {"new.img": folder / "new.img", "loopback": address}
    for method, params in CHANGES:
        with refused("nothing is changed"):
            rig.call(method, **{key: meant.get(str(it), it) for key, it in params.items()})
        assert everything() == before, method
    assert rig.connect("blk.data").read(0, 512) == bytes([7]) * 512


@pytest.mark.root
def test_disk_is_deleted_while_the_state_folders_file_system_is_full(
    small_file_system, start, folder
):
    flags = {"extra_args": ["--state-dir", small_file_system / "state"]}
    rig = start(**flags)
    with_a_disk(rig)
    with suppress(OSError), (small_file_system / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(4 * KIB))
    assert shutil.disk_usage(small_file_system).free == 0
    rig.call("penstock_disk_snapshot", name="blk.data", snapshot="one")
    rig.call("penstock_disk_delete", name="blk.data", snapshots=True)
    rig.stop(signal.SIGKILL)
    rig = start(**flags)
    assert (names(rig, "disk"), rig.call("bdev_lvol_get_lvols")) == ([], [])


def test_job_outlives_its_client_holds_up_an_upgrade_and_is_undone_by_a_crash(boot, folder):
    rig = boot()
    slow = rig.delayed(rig.bdev("aio", size=64 * MIB))
    rig.call("penstock_pool_create", name="tank", bdev=slow)
    (image := folder / "image").write_bytes(data := noise(8 * MIB + 5))
    rig.call(
        "bdev_delay_update_latency",
        delay_bdev_name=slow,
        latency_type="avg_write",
        latency_us=200_000,
    )
    request = {"name": "blk.new", "pool": "tank", "path": image}
    rig.call("penstock_disk_import", **request)
    with refused("is making that disk"):
        rig.call("penstock_disk_import", **request)
    with refused("an import is running"):
        rig.call("penstock_upgrade")
    rig = boot(rig)
    rig.call(
        "bdev_delay_update_latency", delay_bdev_name=slow, latency_type="p99_write", latency_us=0
    )
    job = rig.call("penstock_disk_import", **request)
    wait_until(lambda: rig.call("penstock_job_list", id=job["id"])[0]["state"] == "done")
    assert [each["name"] for each in rig.call("bdev_lvol_get_lvols")] == ["disk-blk.new"]
    assert rig.connect("blk.new").read(8 * MIB - 512, KIB) == data[-517:] + bytes(507)


@pytest.mark.parametrize(
    "params, complaint",
    [
        ({}, "say where its data lives"),
        ({"pool": "tank", "size_bytes": MIB, "path": "/tmp/x"}, "path does not go with pool"),
        ({"path": "relative.img", "size_bytes": MIB}, "relative path"),
        ({"name": "a" * 49, "backend": "null", "size_bytes": MIB}, "up to 48"),
        ({"name": "../up", "backend": "null", "size_bytes": MIB}, "not a valid name"),
        (
            {"bdev": "x", "calls": [{"method": "spdk_kill_instance", "params": {}}]},
            "no named device",
        ),
    ],
)
def test_bad_request_for_a_disk_is_refused(shared_rig, params, complaint):
    with pytest.raises(RpcError, match=complaint):
        shared_rig.call("penstock_disk_create", **{"name": "new"} | params)
    assert shared_rig.client.bdevs() == {}


@contextmanager
def started_as_the_readme_shows(folder, *flags):
    """With no flags, but with `folder` in the place of /run and /var/lib."""
    script = 'mount --bind "$0/run" /run && mount --bind "$0/lib" /var/lib && exec "$@"'
    for name in ("run", "lib"):
        (folder / name).mkdir(exist_ok=True)
    command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, folder]
    socket, log = folder / "run" / "penstock" / "rpc.sock", folder / "log"
    program = [processes.find_own_program("penstockd"), "--no-huge", *flags]
    with log.open("w") as errors, subprocess.Popen([*command, *program], stderr=errors) as process:
        try:
            wait_until(lambda: "ready" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield Target(socket)
        finally:
            process.kill()


def test_daemon_that_is_started_as_the_readme_shows_keeps_its_disks_and_limits(folder):
    with started_as_the_readme_shows(folder) as target:
        target.call("bdev_null_create", name="void", num_blocks=2048, block_size=512)
        target.call("vhost_create_blk_controller", ctrlr="data", dev_name="void")
        target.call("bdev_set_qos_limit", name="void", rw_ios_per_sec=500)
    with started_as_the_readme_shows(folder) as target:
        assert list(target.controllers()) == ["data"]
        assert target.bdevs()["void"]["assigned_rate_limits"]["rw_ios_per_sec"] == 500
    with started_as_the_readme_shows(folder, "--no-state") as target:
        assert target.bdevs() == {}


def test_import_that_cannot_fit_is_refused_before_it_takes_any_space(rig):
    rig.call("penstock_pool_create", name="tank", path=rig.folder / "tank", size_bytes=32 * MIB)
    (pool,), image = rig.call("bdev_lvol_get_lvstores"), rig.folder / "image"

    def state_after_import(name, data):
        image.write_bytes(data)
        job = rig.call("penstock_disk_import", name=name, pool="tank", path=image)
        wait_until(lambda: rig.call("penstock_job_list", id=job["id"])[0]["state"] != "running")
        return rig.call("penstock_job_list", id=job["id"])[0]

    assert "into pool tank, which has" in state_after_import("large", b"x" * 40 * MIB)["error"]
    assert rig.iostat(pool["base_bdev"])["bytes_written"] < MIB
    # Zeroes take no space, even where the image has no holes.
    assert state_after_import("zeroes", bytes(39 * MIB) + b"x" * MIB)["state"] == "done"


@pytest.mark.parametrize("bus", ["blk", "scsi"])
def test_new_disk_is_served_by_the_reactors_that_it_names(start, bus):
    cores = facts.usable_cores()[:2]
    rig = start(cores=cores)
    new = {"backend": "null", "size_bytes": MIB, "bus": bus}
    rig.call("penstock_disk_create", name="db", cpumask=f"[{cores[-1]}]", **new)
    assert int(rig.client.controllers()["db"]["cpumask"], 16) == 1 << cores[-1]
