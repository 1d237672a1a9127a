"""Pools, disks, snapshots and limits as the first release made them, and what must become of them.

`fixtures/state-v1` is the folder that `populate` left with that release, which kept no records.
`fixtures/state-v2` is the one that it left with the first daemon that did. In both, each image is
compressed, and words such as @FOLDER@ stand for the folder's path, the share's port and the inodes.
`fixtures/state-v3` has the images of `state-v2`, and a configuration that ends in a journal.
"""

import lzma
import socket
from contextlib import closing
from pathlib import Path

from ..framework.lvols import refused
from ..framework.mock_guest.memory import KIB, MIB
from ..framework.rig import DRIVERS
from ..framework.waiting import wait_until

FIXTURES = Path(__file__).parent / "fixtures"
HOST_NQN = "nqn.2026-01.com.example:other"


def text_of(name):
    return f"{name} ".encode().ljust(16, b".") * (4 * KIB // 16)


def on_disk(rig, name, action, bus="blk"):
    with closing(DRIVERS[bus](rig.socket(name))) as guest:
        result = action(guest)
    wait_until(lambda: not rig.client.controllers()[name]["sessions"])
    return result


def populate(rig, penstock):
    """`penstock` runs that release's command."""

    def write(name, text=None):
        on_disk(rig, name, lambda guest: guest.write(0, text_of(text or name)))

    penstock("pool", "create", "tank", "--path", rig.folder / "tank.img", "--size", "32M")
    penstock("limit", "set", "pool", "tank", "--iops", "9000")
    penstock("disk", "create", "data", "--pool", "tank", "--size", "2M")
    for label in ("monday", "tuesday"):
        write("data", label)
        penstock("disk", "snapshot", "data", label)
    write("data")
    penstock("limit", "set", "disk", "data", "--iops", "5000", "--min-iops", "700")
    penstock("disk", "clone", "data@monday", "trial", "--bus", "scsi")
    penstock("disk", "create", "plain", "--path", rig.folder / "plain.img", "--size", "1M")
    penstock("limit", "set", "group", "gold", "--iops", "8000")
    penstock("limit", "set", "disk", "plain", "--group", "gold")
    rig.call("bdev_lvol_create", lvs_name="tank", lvol_name="mine", size_in_mib=1)
    penstock("disk", "create", "borrowed", "--bdev", "tank/mine")
    penstock("disk", "create", "far", "--pool", "tank", "--size", "1M")
    for name in ("plain", "borrowed", "far"):
        write(name)
    penstock("disk", "share", "far", "--address", "127.0.0.1:0", "--allow", HOST_NQN)


def unpack(folder, fixture="state-v1"):
    """Returns the path of the configuration."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    text = (FIXTURES / fixture / "config.json").read_text()
    text = text.replace("@FOLDER@", str(folder)).replace("@PORT@", str(port))
    for packed in (FIXTURES / fixture.replace("v3", "v2")).glob("*.xz"):
        image = folder / packed.stem
        image.write_bytes(lzma.decompress(packed.read_bytes()))
        text = text.replace(f"@INODE_OF_{image.name}@", str(image.stat().st_ino))
    config = folder / "state" / "config.json"
    config.parent.mkdir()
    config.write_text(text)
    return config


def check_is_whole(rig):
    """It changes nothing. Returns the objects' ids."""
    [pool], disks = rig.call("penstock_pool_list"), rig.call("penstock_disk_list")
    assert (pool["name"], pool["state"], pool["volumes"], pool["snapshots"]) == ("tank", "up", 4, 2)
    keys = ("state", "bus", "pool", "size_bytes", "owns_data")
    assert {disk["name"]: tuple(disk[key] for key in keys) for disk in disks} == {
        "borrowed": ("up", "blk", "tank", MIB, False),
        "data": ("up", "blk", "tank", 2 * MIB, True),
        "far": ("up", "blk", "tank", MIB, True),
        "plain": ("up", "blk", None, MIB, False),
        "trial": ("up", "scsi", "tank", 2 * MIB, True),
    }
    for disk in disks:
        data = on_disk(rig, disk["name"], lambda guest: guest.read(0, 4 * KIB), disk["bus"])
        assert data == text_of("monday" if disk["name"] == "trial" else disk["name"])
    [share] = [disk["share"] for disk in disks if disk["share"]]
    assert HOST_NQN in share["hosts"]
    snapshots = rig.call("penstock_snapshot_list")
    found = [(each["name"], each["disk"]) for each in snapshots]
    assert found == [("data@monday", "data"), ("data@tuesday", "data")]

    limits = rig.call("penstock_qos_get")
    shared = [(it["name"], it["rw_ios_per_sec"]) for it in limits["groups"] + limits["pools"]]
    assert shared == [("gold", 8000), ("tank", 9000)]
    names = {disk["bdev"]: disk["name"] for disk in disks}
    keys = ("rw_ios_per_sec", "min_ios_per_sec", "group")
    own = {names[it["name"]]: tuple(it[key] for key in keys) for it in limits["bdevs"]}
    assert own == {"data": (5000, 700, None), "plain": (0, 0, "gold")}
    return [each["id"] for each in (pool, *disks, *snapshots)]


def check_can_be_taken_apart(rig):
    """Each disk takes with it what was made for it, and nothing else."""
    rig.call("penstock_disk_rollback", name="data", snapshot="tuesday")
    assert on_disk(rig, "data", lambda guest: guest.read(0, 4 * KIB)) == text_of("tuesday")
    with refused("has snapshots"):
        rig.call("penstock_disk_delete", name="data")
    rig.call("penstock_disk_unshare", name="far")
    for disk in rig.call("penstock_disk_list"):
        rig.call("penstock_disk_delete", name=disk["name"], snapshots=True)
    assert [each["name"] for each in rig.call("bdev_lvol_get_lvols")] == ["mine"]
    assert len(rig.client.bdevs()) == 2
    assert (rig.folder / "plain.img").read_bytes().startswith(text_of("plain"))
