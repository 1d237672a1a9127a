"""A real guest on a real Ceph cluster."""

import pytest

from penstock.storage import disks
from penstock.util.units import MIB
from penstock.vm import attachments

from ..framework.ceph_cluster import POOL, USER, Cluster
from ..framework.waiting import wait_until
from .lab import Machine, Site, backported_qemu
from .loads import verifying

pytestmark = pytest.mark.ceph


class MachineOnCeph(Machine):
    """It has one more disk, "ceph"."""

    def __init__(self, folder, cluster):
        super().__init__(folder, "blk", backported_qemu(folder.parent))
        self.cluster, self.image = cluster, cluster.new_image(16 * MIB)

    def serve(self, site):
        super().serve(site)
        access = {"ceph_conf": self.cluster.conf, "ceph_user": USER}
        disks.create_on_rbd(site.target, "ceph", f"{POOL}/{self.image}", **access)
        attachments.attach(site.target, site.connection, "ceph", self.name)


def test_guest_verifies_an_image_while_it_migrates_there_and_back(state_dir, verify):
    def lock_owner():
        with cluster.open(machine.image) as image:
            [(client, _cookie, _address)] = image.list_lockers()["lockers"]
        return client

    def verify_far_half(*options):
        job = ["--name=kept", "--bs=128k", "--offset=16m", "--size=16m", *options]
        (done,) = verify(machine.guest, device, *job)
        assert done["read"]["io_bytes"] == 16 * MIB

    with (
        Cluster() as cluster,
        MachineOnCeph(state_dir / "a", cluster) as machine,
        Site(state_dir / "b") as there,
    ):
        here = machine.site
        try:
            machine.boot()
            device = machine.guest.find_disk("ceph").path
            here.target.call("bdev_rbd_resize", name="disk-ceph", new_size=32)
            size = ("blockdev", "--getsize64", device)
            wait_until(lambda: int(machine.guest.run(*size)) == 32 * MIB, "the new size")
            verify_far_half()
            there.learn_from(here)
            machine.serve(there)
            owners = [lock_owner()]

            with verifying(machine, ["ceph"]) as fio:
                for site in (there, here):
                    machine.migrate_to(site)
                    fio.goes_on()
                    owners.append(lock_owner())

            assert owners[0] == owners[2] != owners[1]
            verify_far_half("--verify_only")
        finally:
            print(here.logs(), there.logs())
