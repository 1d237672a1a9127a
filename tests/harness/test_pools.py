"""`penstock pool`, and the disks of a pool, against a real target."""

import json
import random
import re
import shutil
import socket
import subprocess
import uuid
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from penstock.errors import PenstockError
from penstock.storage import disks, files, pools, qos, snapshots, transfers
from penstock.target import running_target
from penstock.util.units import GIB, KIB, MIB
from penstock.vm import freezing

from ..framework.mock_guest.blk import Blk
from ..framework.mock_guest.scsi import Scsi
from ..framework.waiting import wait_until

SECOND_SUPERBLOCK = 96 * KIB


@pytest.fixture
def closed_pool(state_dir):
    """The file of a pool with one disk, whose target has stopped."""
    with running_target(state_dir) as running:
        pools.create(running.client, "old", state_dir / "old.raw", size_bytes=16 * MIB)
        disks.create_in_pool(running.client, "data", "old", 4 * MIB, thin=False)
    return state_dir / "old.raw"


@pytest.fixture
def write(target):
    """Overwrites the start of a disk, as its guest."""

    def run(name, data):
        disk = disks.find(target, name)
        with closing({"blk": Blk, "scsi": Scsi}[disk.bus](disk.socket)) as guest:
            for offset in range(0, len(data), 64 * KIB):
                guest.write(offset, data[offset : offset + 64 * KIB])
        wait_until(lambda: not disks.find(target, name).connected)

    return run


def noise(size_bytes, seed=0):
    return random.Random(seed).randbytes(size_bytes)


def everything(target):
    return target.bdevs(), target.controllers(), pools.list_pools(target)


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def qemu_img(*arguments, cwd):
    subprocess.run(["qemu-img", *arguments], cwd=cwd, check=True, capture_output=True)


@contextmanager
def in_use(target, name):
    with socket.socket(socket.AF_UNIX) as guest:
        guest.connect(str(disks.find(target, name).socket))
        wait_until(lambda: disks.find(target, name).connected)
        yield


def test_thick_disks_take_a_pools_space_and_thin_ones_only_promise_it(penstock, target, tmp_path):
    flags = ["--backend", "uring", "--block-size", "4k", "--cluster-size", "64k"]
    penstock("pool", "create", "tank", "--path", "my pool.raw", "--size", "64M", *flags)
    penstock("disk", "create", "thin", "--pool", "tank", "--size", "1G")
    penstock("disk", "create", "thick", "--pool", "tank", "--size", "8M", "--thick", "--bus=scsi")

    (pool,) = json.loads(penstock("pool", "list", "--json").stdout)
    assert (pool["path"], pool["cluster_bytes"]) == (str(tmp_path / "my pool.raw"), 64 * KIB)
    assert pool["size_bytes"] - pool["free_bytes"] == 8 * MIB
    assert pool["promised_bytes"] == GIB + 8 * MIB
    listed = json.loads(penstock("disk", "list", "--json").stdout)
    assert [(d["name"], d["pool"], d["thin"], d["bus"], d["block_size"]) for d in listed] == [
        ("thick", "tank", False, "scsi", 4096),
        ("thin", "tank", True, "blk", 4096),
    ]

    assert "with its data" in penstock("disk", "delete", "thick").stdout
    assert pools.find(target, "tank").free_bytes == pool["size_bytes"]


@pytest.mark.parametrize(
    ("command", "expected", "status"),
    [
        ("pool create tank --path new.raw --size 16M", "exists already", 5),
        ("pool create a/b --path new.raw --size 16M", "not a valid name", 1),
        ("pool create new --path new.raw", "give --size", 1),
        ("pool create new --path new.raw --size 64k", "use a larger one", 1),
        ("pool create new --path new.raw --size 16M --cluster-size 3M", "power of two", 1),
        ("pool create new --path {state}/tank.raw --force", "is in use by pool tank", 1),
        ("pool check {state}/tank.raw", "only a closed pool", 1),
        ("pool set tank", "say what to change", 1),
        ("pool set tank --warn 300", "not a whole percentage", 1),
        ("pool set tank --warn 96", "critical", 1),
        ("pool set tank --full-wait soon", "not a duration", 1),
        ("pool set absent --warn 50", "no pool named absent", 4),
        ("pool delete tank --force", "data", 1),
        ("job cancel absent", "no job", 4),
        ("disk create new --pool absent --size 1M", "no pool named absent", 4),
        ("disk create new --pool tank", "with --size", 1),
        ("disk create new --pool tank --size 1G --thick", "too little to reserve 1 GiB", 1),
        ("disk create new --pool tank --size 1M --serial " + "x" * 21, "serial", 1),
        ("disk create new --path new.raw --size 1M --thick", "--thick does not go with --path", 1),
        ("disk snapshot plain", "not in a pool", 1),
        ("disk snapshot data one", "data@one exists already", 5),
        ("disk snapshot data a/b", "not a valid name", 1),
        ("disk rollback data", "name the snapshot", 1),
        ("disk rollback data two", "no snapshot data@two", 4),
        ("disk clone data new", "write DISK@SNAPSHOT", 1),
        ("disk clone data@one plain", "exists already", 5),
        ("disk resize data +99999999999T", "more than any storage holds", 1),
        ("disk resize data 1M", "pass --shrink", 1),
        ("disk delete data", "has snapshots (data@one)", 1),
        ("disk export data {state}/tank.raw --force", "is open in a target", 1),
        ("disk export data no/folder.raw", "no folder", 1),
        ("disk import new {state}/tank.raw --pool tank", "in use by another bdev", 1),
    ],
)
def test_refused_command_changes_nothing(penstock, unchanged_target, command, expected, status):
    words = command.format(state=unchanged_target.rpc_socket.parent).split()

    assert expected in penstock(*words, status=status).stderr


def test_level_follows_the_thresholds_that_are_set(penstock, target, tank):
    disks.create_in_pool(target, "data", "tank", 32 * MIB, thin=False)
    assert (tank.warn_percent, tank.critical_percent, tank.full_wait_s) == (80, 95, 60)
    assert pools.find(target, "tank").level == "ok"

    shown = penstock("pool", "set", "tank", "--warn", "40%", "--full-wait", "5m").stdout

    assert re.search(r"tank .* up +warning .* 32 MiB \(5\d%\) .* 40% +95% +300 s", shown)
    assert pools.configure(target, "tank", critical_percent=45).level == "critical"
    assert re.search(r"data +up +blk +32 MiB +32 MiB ", penstock("disk", "list").stdout)


def test_snapshots_of_one_second_get_a_name_each_and_tell_of_a_lost_reservation(target, tank):
    disks.create_in_pool(target, "data", "tank", MIB, thin=False)
    steps = []

    taken = {snapshots.take(target, "data", progress=steps.append).name for _ in range(5)}

    assert len(taken) == 5
    assert ["is thin from now on" in step for step in steps] == [True]


def test_copy_is_not_kept_if_its_guest_thawed_too_early(target, tank, tmp_path, monkeypatch):
    @contextmanager
    def thawing_early(*_arguments):
        yield "web"
        raise PenstockError("web thawed too early")

    monkeypatch.setattr(freezing, "frozen", thawing_early)
    disks.create_in_pool(target, "data", "tank", MIB)

    with in_use(target, "data"):
        with pytest.raises(PenstockError, match="too early"):
            snapshots.take(target, "data", "one", quiesce=freezing.guest_of(target, "data"))
        with pytest.raises(PenstockError, match="too early"):
            guest = freezing.guest_of(target, "data")
            transfers.export_image(target, "data", tmp_path / "out.raw", quiesce=guest)

    assert [each.name for each in pools.list_volumes(target)] == ["disk-data"]
    assert list(tmp_path.iterdir()) == []


def test_deleted_pool_is_gone_and_its_file_stays(penstock, target, tank):
    penstock("pool", "delete", "tank")

    assert everything(target) == ({}, {}, [])
    assert tank.path.stat().st_size == 64 * MIB


def test_disk_that_a_domain_refers_to_shows_it_and_goes_only_if_forced(penstock, target, tank):
    disks.create_in_pool(target, "data", "tank", MIB)
    # The libvirt is out of reach, so nothing proves that the domain has let go of the disk.
    domain = disks.Domain(
        "web\x1b[2J", str(uuid.uuid4()), f"qemu+unix:///system?socket={tank.path}"
    )
    disks.set_domain(target, "data", domain)

    assert "web\\x1b[2J" in penstock("disk", "list").stdout
    assert "attached to web\\x1b[2J" in penstock("disk", "delete", "data", status=1).stderr
    assert "with its data" in penstock("disk", "delete", "data", "--force").stdout


def test_pool_overwrites_an_older_one_only_if_forced(penstock, closed_pool, target):
    before = closed_pool.read_bytes()
    refused = penstock("pool", "create", "new", "--path", closed_pool, status=1)
    assert "a Penstock lvol store" in refused.stderr
    assert (closed_pool.read_bytes(), target.bdevs()) == (before, {})

    penstock("pool", "create", "new", "--path", closed_pool, "--force")

    assert [(each.name, each.volumes) for each in pools.list_pools(target)] == [("new", 0)]


@pytest.mark.slow
def test_pool_of_another_host_opens_only_when_asked_and_is_taken_only_when_told(
    penstock, state_dir, monkeypatch
):
    def host(name):
        monkeypatch.setenv("PENSTOCK_MACHINE_ID", name)
        return running_target(state_dir, extra_args=["--state-dir", str(state_dir / name)])

    with host("one") as one:
        pool = pools.create(one.client, "tank", state_dir / "tank.raw", size_bytes=16 * MIB)
        disks.create_in_pool(one.client, "data", "tank", MIB)
    with host("two") as two:
        two.client.call("bdev_aio_create", name="found", filename=pool.path, block_size=512)
        assert pools.list_pools(two.client) == []
        assert re.search(r"tank .* up ", penstock("pool", "open", "--bdev", "found").stdout)
        two.process.kill()
        two.process.wait()

    with host("one") as one:
        assert pools.find(one.client, "tank").state == "down"
        assert "is in use by" in penstock("pool", "open", "tank", status=1).stderr
        assert re.search(r"tank .* up ", penstock("pool", "open", "tank", "--take-over").stdout)
        wait_until(lambda: disks.find(one.client, "data").state == "up")


def test_restored_copies_are_served_only_once_accepted(penstock, state_dir, tmp_path):
    flags = ["--state-dir", str(state_dir / "target")]
    with running_target(state_dir, extra_args=flags) as first:
        pools.create(first.client, "tank", tmp_path / "tank.raw", size_bytes=16 * MIB)
        disks.create_in_pool(first.client, "data", "tank", MIB)
        disks.create(first.client, "plain", path=tmp_path / "plain.raw", size_bytes=MIB)
    for old, new in (("tank.raw", "tank.raw"), ("plain.raw", "elsewhere.raw")):
        shutil.copyfile(tmp_path / old, tmp_path / "copy")
        (tmp_path / old).unlink()
        (tmp_path / "copy").rename(tmp_path / new)

    with running_target(state_dir, extra_args=flags) as second:
        assert [disk.state for disk in disks.list_disks(second.client)] == ["down", "down"]
        penstock("pool", "accept-file", "tank")
        penstock("disk", "accept-file", "plain", "--path", "elsewhere.raw")
        assert [disk.state for disk in disks.list_disks(second.client)] == ["up", "up"]


def test_older_copy_of_a_pool_brings_back_its_snapshots(penstock, state_dir, tmp_path):
    flags = ["--state-dir", str(state_dir / "target")]
    file, backup = tmp_path / "tank.raw", tmp_path / "backup"
    with running_target(state_dir, extra_args=flags) as first:
        pools.create(first.client, "tank", file, size_bytes=16 * MIB)
        disks.create_in_pool(first.client, "data", "tank", MIB)
        snapshots.take(first.client, "data", "kept")
        snapshots.take(first.client, "data", "old")
    shutil.copyfile(file, backup)
    with running_target(state_dir, extra_args=flags) as second:
        snapshots.delete(second.client, "data@old")
        snapshots.take(second.client, "data", "new")
        disks.create_in_pool(second.client, "young", "tank", MIB)
    backup.replace(file)

    with running_target(state_dir, extra_args=flags) as third:
        with pytest.raises(PenstockError, match="pool tank is down"):
            qos.delete_group(third.client, "pool:tank")
        with pytest.raises(PenstockError, match="pool tank is down"):
            qos.set_pool(third.client, "tank", {"iops": 100})
        files.accept_file(third.client, "pool-tank", None)
        found = [(each.name, each.disk) for each in snapshots.list_snapshots(third.client)]
        assert found == [("data@kept", "data"), ("data@old", "data")]
        assert "does not hold its volume" in disks.find(third.client, "young").reason
        assert "when its pool is up" not in penstock("disk", "delete", "young", "--force").stdout
        disks.delete(third.client, "data", with_snapshots=True)
        pools.delete(third.client, "tank")


def test_deleted_pool_file_is_rescued_from_where_its_reason_says(state_dir, tmp_path):
    flags, file = ["--state-dir", str(state_dir / "target")], tmp_path / "tank.raw"
    with running_target(state_dir, extra_args=flags) as first:
        pools.create(first.client, "tank", file, size_bytes=16 * MIB)
        disks.create_in_pool(first.client, "data", "tank", MIB)
        file.unlink()
        wait_until(lambda: pools.find(first.client, "tank").state == "failed")
        [source] = re.findall(r"/proc/\d+/fd/\d+", pools.find(first.client, "tank").reason)
        shutil.copyfile(source, file)
    with running_target(state_dir, extra_args=flags) as second:
        files.accept_file(second.client, "pool-tank", None)
        assert disks.find(second.client, "data").state == "up"


def test_check_tells_sound_from_recoverable_from_lost_and_never_writes(penstock, closed_pool):
    def check(*flags, status):
        before = closed_pool.read_bytes()
        done = penstock("pool", "check", closed_pool, *flags, status=status)
        assert closed_pool.read_bytes() == before
        return done

    report = json.loads(check("--json", status=0).stdout)
    assert (report["name"], report["volumes"], report["damage"]) == ("old", ["disk-data"], [])
    overwrite(closed_pool, 100, b"damage")
    assert "superblock" in check(status=3).stdout
    overwrite(closed_pool, SECOND_SUPERBLOCK + 100, b"damage")
    assert "superblock" in check(status=1).stderr


@pytest.mark.parametrize("bus", ["blk", "scsi"])
def test_rollback_restores_the_data_and_keeps_the_disk_as_it_was_served(
    penstock, target, tank, content, write, bus
):
    disk = disks.create_in_pool(target, "data", "tank", 2 * MIB, bus=bus, serial="S 1")
    disks.grant(target, disk, 65534)
    access = disk.socket.stat().st_uid, disk.socket.stat().st_mode
    write("data", noise(2 * MIB, 1))
    penstock("disk", "snapshot", "data", "one")
    write("data", noise(2 * MIB, 2))
    penstock("disk", "snapshot", "data@two")

    penstock("disk", "rollback", "data", "one")

    assert (content("data"), content("data@two")) == (noise(2 * MIB, 1), noise(2 * MIB, 2))
    assert replace(disks.find(target, "data"), used_bytes=0) == disk
    assert (disk.socket.stat().st_uid, disk.socket.stat().st_mode) == access


def test_clone_is_independent_and_outlives_its_origin(penstock, target, tank, content, write):
    disks.create_in_pool(target, "data", "tank", 2 * MIB)
    write("data", noise(2 * MIB))
    penstock("disk", "snapshot", "data")
    (snapshot,) = json.loads(penstock("disk", "list", "--snapshots", "--json").stdout)
    assert snapshot["used_bytes"] == 2 * MIB

    penstock("disk", "clone", snapshot["name"], "copy")
    write("copy", b"x" * 4096)
    assert content("data") == noise(2 * MIB)
    penstock("disk", "delete", "data", "--snapshots")

    assert content("copy") == b"x" * 4096 + noise(2 * MIB)[4096:]
    assert [each.name for each in pools.list_volumes(target)] == ["disk-copy"]


def test_deleting_a_disk_keeps_a_volume_that_the_user_made(penstock, target, tank):
    target.call("bdev_lvol_create", lvs_name="tank", lvol_name="mine", size_in_mib=1)
    penstock("disk", "create", "data", "--bdev", "tank/mine")
    penstock("disk", "snapshot", "data", "one")

    penstock("disk", "delete", "data@one")
    penstock("disk", "delete", "data")

    assert [each.name for each in pools.list_volumes(target)] == ["mine"]


def test_resize_keeps_what_stays_and_adds_zeroes(penstock, target, tank, content, write):
    disks.create_in_pool(target, "data", "tank", 2 * MIB)
    write("data", noise(2 * MIB))

    penstock("disk", "resize", "data", "1M", "--shrink")
    penstock("disk", "resize", "data", "+2M")

    assert content("data") == noise(2 * MIB)[:MIB] + bytes(2 * MIB)


def test_disk_in_use_grows_but_is_never_pulled_from_under_its_guest(penstock, target, tank):
    disks.create_in_pool(target, "data", "tank", 2 * MIB)
    snapshots.take(target, "data", "one")

    with in_use(target, "data"):
        for command in ("rollback data one", "resize data 1M --shrink", "delete data --snapshots"):
            assert "disk detach data" in penstock("disk", *command.split(), status=1).stderr
        unknown = penstock("disk", "snapshot", "data", "two", "-c", "test:///default", status=1)
        unfrozen = penstock("disk", "snapshot", "data", "three", "--no-freeze")
        penstock("disk", "resize", "data", "4M")

    assert "--no-freeze" in unknown.stderr
    assert "was not frozen" in unfrozen.stderr
    assert [each.name for each in snapshots.list_snapshots(target)] == ["data@one", "data@three"]
    assert disks.find(target, "data").size_bytes == 4 * MIB


@pytest.mark.parametrize("kind", ["raw", "qcow2"])
def test_image_larger_than_the_pool_goes_in_and_out_sparse(penstock, target, tank, tmp_path, kind):
    files.create_file(tmp_path / "original", GIB)
    for offset in (0, 300 * MIB + 512, GIB - 4096):
        overwrite(tmp_path / "original", offset, noise(4096, offset))
    qemu_img("convert", "-f", "raw", "-O", kind, "original", f"./in:,.{kind}", cwd=tmp_path)

    imported = penstock("disk", "import", "data", f"in:,.{kind}", "--pool", "tank")
    exported = penstock("disk", "export", "data", f"out.{kind}")

    qemu_img("compare", "-f", "raw", "-F", kind, "original", f"out.{kind}", cwd=tmp_path)
    assert "Copying 1 GiB: 100%" in imported.stderr
    assert "Copying 1 GiB: 100%" in exported.stderr
    assert tank.free_bytes - pools.find(target, "tank").free_bytes == 3 * MIB
    assert (tmp_path / f"out.{kind}").stat().st_blocks * 512 < MIB
    assert (len(target.bdevs()), len(list(tmp_path.iterdir()))) == (2, 3)


def test_image_of_an_odd_size_loses_no_byte(target, tank, content, tmp_path):
    (tmp_path / "odd").write_bytes(noise(5001))

    transfers.import_image(target, "data", tmp_path / "odd", "tank")

    assert content("data") == noise(5001).ljust(MIB, b"\0")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("backing_file=private,backing_fmt=raw", "a backing file"),
        ("data_file=private", "an external data file"),
    ],
)
def test_qcow2_that_names_another_file_is_refused(
    penstock, target, tank, tmp_path, options, expected
):
    (tmp_path / "private").write_bytes(noise(MIB))
    qemu_img("create", "-f", "qcow2", "-o", options, "in.qcow2", "1M", cwd=tmp_path)

    failed = penstock("disk", "import", "data", "in.qcow2", "--pool", "tank", status=1)

    assert expected in failed.stderr
    assert pools.list_volumes(target) == []


@pytest.mark.parametrize("missing_bytes", [64 * KIB, MIB])
def test_qcow2_that_is_cut_short_is_refused(target, tank, tmp_path, missing_bytes):
    (tmp_path / "original").write_bytes(noise(2 * MIB))
    qemu_img("convert", "-f", "raw", "-O", "qcow2", "original", "in.qcow2", cwd=tmp_path)
    image = tmp_path / "in.qcow2"
    image.write_bytes(image.read_bytes()[:-missing_bytes])

    with pytest.raises(PenstockError, match="cut short"):
        transfers.import_image(target, "data", image, "tank")

    assert pools.list_volumes(target) == []


def test_raw_image_is_never_taken_for_what_it_looks_like(
    penstock, closed_pool, tank, content, tmp_path
):
    qemu_img("create", "-f", "qcow2", "guest.img", "1G", cwd=tmp_path)
    doubtful = penstock("disk", "import", "one", "guest.img", "--pool", "tank", status=1)
    assert "--format qcow2" in doubtful.stderr

    penstock("disk", "import", "one", "guest.img", "--pool", "tank", "--format", "raw")
    penstock("disk", "import", "two", closed_pool, "--pool", "tank")
    penstock("disk", "export", "one", "out.qcow2")

    assert content("one") == (tmp_path / "guest.img").read_bytes().ljust(MIB, b"\0")
    assert content("two") == closed_pool.read_bytes()
    qemu_img("compare", "-f", "raw", "-F", "qcow2", "guest.img", "out.qcow2", cwd=tmp_path)


def test_import_that_does_not_fit_leaves_nothing(target, tank, tmp_path):
    (tmp_path / "large").write_bytes(noise(MIB) * 70)
    before = everything(target)

    with pytest.raises(PenstockError, match=r"into pool tank, which has \d+ MiB free"):
        transfers.import_image(target, "data", tmp_path / "large", "tank")

    assert everything(target) == before


def test_interrupted_export_keeps_the_old_file_and_the_disk_thick(target, tank, tmp_path):
    disks.create_in_pool(target, "data", "tank", 4 * MIB, thin=False)
    (tmp_path / "out").write_text("old")
    before = everything(target)

    def interrupt(step):
        if step.endswith("%"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        transfers.export_image(target, "data", tmp_path / "out", overwrite=True, progress=interrupt)

    assert everything(target) == before
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_export_replaces_a_file_only_if_forced(penstock, target, tank, tmp_path):
    disks.create_in_pool(target, "data", "tank", MIB)
    (tmp_path / "out").write_text("old")

    assert "--force" in penstock("disk", "export", "data", "out", status=1).stderr
    assert (tmp_path / "out").read_text() == "old"
    penstock("disk", "export", "data", "out", "--force")
    assert (tmp_path / "out").read_bytes() == bytes(MIB)


def test_pools_disks_and_snapshots_are_back_after_a_kill(state_dir, tmp_path):
    (tmp_path / "in").write_bytes(noise(MIB))
    flags = ["--state-dir", str(state_dir / "target")]
    with running_target(state_dir, extra_args=flags) as first:
        pools.create(first.client, "tank", tmp_path / "tank.raw", size_bytes=16 * MIB)
        transfers.import_image(first.client, "data", tmp_path / "in", "tank", bus="scsi")
        snapshots.take(first.client, "data", "one")
        snapshots.clone(first.client, "data@one", "copy")
        snapshots.roll_back(first.client, "data", "one")
        before = disks.list_disks(first.client), snapshots.list_snapshots(first.client)
        first.process.kill()
        first.process.wait()

    with running_target(state_dir, extra_args=flags) as second:
        assert (disks.list_disks(second.client), snapshots.list_snapshots(second.client)) == before
        transfers.export_image(second.client, "copy", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == noise(MIB)
