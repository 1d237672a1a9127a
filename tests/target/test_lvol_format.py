"""A store of each format version, as that version wrote it, opens whole in every later release.

A fixture is the file that `write_store` left. Never make one again: add one for a new version.
"""

import lzma
import signal
from pathlib import Path

import pytest

from ..framework.lvols import CLUSTER, Store, assert_same, attached, check_file, read_all
from ..framework.mock_guest.memory import KIB, MIB

FIXTURES = {
    version: Path(__file__).with_name("fixtures") / f"lvol-store-v{version}.img.xz"
    for version in (1, 2)
}
# A store names the host of the daemon that was killed with it open.
MACHINE_ID = "fixture"
GOLDEN_UUID = "6f1d2c3b-4a59-4687-9675-84a3b2c1d0ef"
VOLUME_BYTES = 3 * MIB
# Each volume's source, and then what was written to it: offset, size, and whether it is zeroes.
HISTORY = {
    "thick": (None, [(CLUSTER - 512, 8 * KIB, False)]),
    "snapshot": (None, [(0, 100 * KIB, False), (2 * CLUSTER, CLUSTER, False)]),
    "thin": ("snapshot", [(CLUSTER + 512, 512, False), (2 * CLUSTER, 64 * KIB, True)]),
    "clone": ("snapshot", [(20 * KIB, 4 * KIB, False), (2 * CLUSTER + 512, 512, False)]),
    "outside": ("golden", [(512, 512, False), (CLUSTER, CLUSTER, True)]),
}


def pattern(volume, offset, size):
    """Sectors that name their volume and place, and compress well."""
    sectors = range(offset // 512, (offset + size) // 512)
    return b"".join(f"{volume} {sector}".encode().ljust(512, b".") for sector in sectors)


def changes(volume):
    for offset, size, is_zeroes in HISTORY[volume][1]:
        yield offset, bytes(size) if is_zeroes else pattern(volume, offset, size)


def expected(volume):
    if volume in (None, "golden"):
        return bytearray(pattern(volume, 0, VOLUME_BYTES) if volume else VOLUME_BYTES)
    image = expected(HISTORY[volume][0])
    for offset, data in changes(volume):
        image[offset : offset + len(data)] = data
    return image


def add_golden(rig):
    file = rig.folder / "golden.img"
    file.write_bytes(expected("golden"))
    rig.call("bdev_aio_create", name="golden", filename=file, block_size=512, uuid=GOLDEN_UUID)


def write_store(rig):
    """Three volumes are in the checkpoint, and the rest in a log whose end is unmarked."""
    store = Store(rig, rig.bdev("uring", size=16 * MIB), name="pool")

    def replay(history, volume):
        with attached(rig, volume) as guest:
            for offset, data in changes(history):
                if any(data):
                    guest.write(offset, data)
                else:
                    guest.write_zeroes(offset, len(data), unmap=True)

    replay("thick", store.create("thick", VOLUME_BYTES, thin=False))
    replay("snapshot", store.create("thin", VOLUME_BYTES))
    store.snapshot("thin", "snapshot")
    replay("thin", store["thin"])
    store.close()
    store.open()
    add_golden(rig)
    store.create("deleted")
    replay("outside", store.clone_bdev("golden", "outside", b""))
    store.delete("deleted")
    replay("clone", store.clone("snapshot", "clone"))
    rig.stop(signal.SIGKILL)
    return store.file


@pytest.mark.parametrize("writer", [*FIXTURES, "this release"])
def test_store_opens_whole_and_takes_changes(start, folder, writer, monkeypatch):
    monkeypatch.setenv("PENSTOCK_MACHINE_ID", MACHINE_ID)
    if writer in FIXTURES:
        file = folder / "pool.img"
        file.write_bytes(lzma.decompress(FIXTURES[writer].read_bytes()))
    else:
        file = write_store(start())
    rig = start()
    assert check_file(rig, file)["notes"] == []
    add_golden(rig)
    rig.call("bdev_aio_create", name="base", filename=file, block_size=512)
    rig.call("bdev_examine", name="base")
    assert {
        entry["name"]: (entry["is_thin_provisioned"], entry["is_snapshot"], entry["base_snapshot"])
        for entry in rig.call("bdev_lvol_get_lvols", lvs_name="pool")
    } == {
        "thick": (False, False, None),
        "snapshot": (True, True, None),
        "thin": (True, False, "snapshot"),
        "clone": (True, False, "snapshot"),
        "outside": (True, False, None),
    }
    assert rig.call("bdev_lvol_get_lvstores")[0]["free_clusters"] == 4
    for volume in HISTORY:
        assert_same(read_all(rig, f"pool/{volume}"), expected(volume), volume)

    rig.call("bdev_lvol_delete", name="pool/snapshot")
    rig.call("bdev_aio_delete", name="base")
    rig.call("bdev_aio_create", name="base", filename=file, block_size=512)
    for volume in HISTORY.keys() - {"snapshot"}:
        assert_same(read_all(rig, f"pool/{volume}"), expected(volume), volume)
