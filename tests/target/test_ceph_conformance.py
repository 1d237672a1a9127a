"""The conformance tests, on a real Ceph cluster."""

import tempfile
from pathlib import Path

import pytest

from ..framework.ceph_cluster import POOL, USER, Cluster
from ..framework.rig import DISK_BYTES, Rig
from .test_conformance import *  # noqa: F403
from .test_conformance import Disk

pytestmark = pytest.mark.ceph


class CephRig(Rig):
    def __init__(self, folder, cluster):
        super().__init__(folder)
        self.cluster = cluster

    def bdev(self, kind="malloc", block_bytes=512, size=DISK_BYTES):
        if kind != "rbd":
            return super().bdev(kind, block_bytes, size)
        # Objects of 1 MiB, so that the tests' requests cross their borders.
        place = {"pool_name": POOL, "rbd_name": self.cluster.new_image(size, order=20)}
        return self.call("bdev_rbd_create", cluster_name="ceph", block_size=block_bytes, **place)


@pytest.fixture(scope="module")
def shared_rig():
    with (
        Cluster() as cluster,
        tempfile.TemporaryDirectory(prefix="target-") as name,
        CephRig(Path(name), cluster) as rig,
    ):
        rig.call("bdev_rbd_register_cluster", name="ceph", user_id=USER, config_file=cluster.conf)
        yield rig


@pytest.fixture(
    scope="module",
    params=[
        ("rbd", 512, "blk"),
        ("rbd", 512, "scsi"),
        ("rbd", 4096, "blk"),
        ("rbd", 4096, "scsi"),
        ("split-rbd", 512, "scsi"),
        ("thin-rbd", 4096, "blk"),
    ],
    ids=lambda param: "-".join(map(str, param)),
)
def disk(request, shared_rig):
    stack, block_bytes, kind = request.param
    bdev = shared_rig.bdev(stack, block_bytes)
    controller = shared_rig.serve(kind, bdev, serial="serial-of-20-letters")
    return Disk(kind, stack, block_bytes, controller)
