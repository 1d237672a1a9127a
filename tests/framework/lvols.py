"""Short ways to build lvol stores and volumes on a rig, and to read and write them whole."""

import itertools
from contextlib import contextmanager

import pytest

from penstock.target import RpcError

from .mock_guest.memory import MIB
from .rig import noise

CLUSTER = MIB
STORE_BYTES = 64 * MIB
VOLUME_BYTES = 4 * MIB

_numbers = itertools.count()


@contextmanager
def refused(words):
    with pytest.raises(RpcError, match=words):
        yield


@contextmanager
def attached(rig, bdev, kind="blk", **options):
    guest = rig.guest(kind, bdev, **options)
    yield guest
    rig.detach(guest)


def read_all(rig, bdev):
    with attached(rig, bdev) as guest:
        return guest.read(0, guest.geometry()[0])


def assert_same(found, expected, what="the data"):
    """Says where two images differ, which pytest takes minutes to work out."""
    assert len(found) == len(expected), what
    if found != expected:
        blocks = range(0, len(found), 512)
        wrong = [at for at in blocks if found[at : at + 512] != expected[at : at + 512]]
        pytest.fail(f"{what} is wrong in {len(wrong)} sectors, from byte {wrong[0]}")


def check_file(rig, file):
    """The offline check of a store in a file that no bdev has open."""
    rig.call("bdev_aio_create", name="checked", filename=file, readonly=True)
    try:
        return rig.call("penstock_lvol_check", bdev_name="checked")
    finally:
        rig.call("bdev_aio_delete", name="checked")


class Store:
    """A store, with a model of what each of its volumes should hold."""

    def __init__(self, rig, base=None, name=None, **options):
        self.rig, self.images = rig, {}
        self.base = base or rig.bdev("uring", size=STORE_BYTES)
        self.name = name or f"store{next(_numbers)}"
        self.uuid = rig.call(
            "bdev_lvol_create_lvstore", bdev_name=self.base, lvs_name=self.name, **options
        )

    def __getitem__(self, volume):
        return f"{self.name}/{volume}"

    @property
    def file(self):
        return self.rig.folder / f"{self.base}.img"

    def status(self):
        (status,) = self.rig.call("bdev_lvol_get_lvstores", lvs_name=self.name)
        return status

    def free(self):
        return self.status()["free_clusters"]

    def used(self):
        return self.status()["total_data_clusters"] - self.free()

    def volumes(self):
        listed = self.rig.call("bdev_lvol_get_lvols", lvs_name=self.name)
        return {entry["name"]: entry for entry in listed}

    def parents(self):
        return {name: entry["base_snapshot"] for name, entry in self.volumes().items()}

    def create(self, volume, size=VOLUME_BYTES, thin=True, **options):
        where = {"lvs_name": self.name, "lvol_name": volume, **options}
        self.rig.call("bdev_lvol_create", **where, size_in_mib=size // MIB, thin_provision=thin)
        self.images[volume] = bytearray(size)
        return self[volume]

    def snapshot(self, volume, snapshot):
        self.rig.call("bdev_lvol_snapshot", lvol_name=self[volume], snapshot_name=snapshot)
        self.images[snapshot] = self.images[volume].copy()
        return self[snapshot]

    def clone(self, snapshot, clone):
        self.rig.call("bdev_lvol_clone", snapshot_name=self[snapshot], clone_name=clone)
        self.images[clone] = self.images[snapshot].copy()
        return self[clone]

    def clone_bdev(self, bdev, clone, image):
        self.rig.call("bdev_lvol_clone_bdev", bdev=bdev, lvs_name=self.name, clone_name=clone)
        self.images[clone] = bytearray(image) + bytes(-len(image) % CLUSTER)
        return self[clone]

    def resize(self, volume, size):
        self.rig.call("bdev_lvol_resize", name=self[volume], size_in_mib=size // MIB)
        self.images[volume] = self.images[volume][:size].ljust(size, b"\0")

    def roll_back(self, volume, snapshot):
        names = {"lvol_name": self[volume], "snapshot_name": self[snapshot]}
        self.rig.call("penstock_lvol_rollback", **names)
        self.images[volume] = self.images[snapshot].copy()

    def delete(self, volume):
        self.rig.call("bdev_lvol_delete", name=self[volume])
        del self.images[volume]

    def write(self, volume, *ranges):
        """Put new noise in each offset and size."""
        with attached(self.rig, self[volume]) as guest:
            for offset, size in ranges:
                self.write_through(guest, volume, offset, size)

    def write_through(self, guest, volume, offset, size):
        data = noise(size)
        guest.write(offset, data)
        self.images[volume][offset : offset + size] = data

    def fill(self, volume):
        self.write(volume, (0, len(self.images[volume])))

    def verify(self):
        """The store has exactly the model's volumes and data."""
        assert set(self.volumes()) == set(self.images)
        for volume, image in self.images.items():
            assert_same(read_all(self.rig, self[volume]), image, volume)

    def close(self):
        self.rig.call("bdev_uring_delete", name=self.base)

    def open(self):
        self.rig.call("bdev_uring_create", name=self.base, filename=self.file, block_size=512)

    def verify_reopened(self):
        """`verify`, before and after the store is closed, checked offline and opened again."""
        self.verify()
        before = self.volumes(), self.free()
        self.close()
        report = check_file(self.rig, self.file)
        assert (report["notes"], report["free_clusters"]) == ([], before[1])
        self.open()
        assert (self.volumes(), self.free()) == before
        self.verify()
