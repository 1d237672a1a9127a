"""`fleet migrate` on an RBD image of a real cluster."""

import pytest

from penstock.storage import disks
from penstock.util.units import MIB

from ..framework.ceph_cluster import POOL, USER, Cluster
from .lan import configuration
from .travel import FINISH, NAME, REPLY, Tap, boot_sector, counts_on, start_guest, state_on

pytestmark = pytest.mark.ceph


def test_guest_takes_its_images_along_and_no_key_is_left_or_shown(lan):
    a, b = lan.a, lan.b
    cluster = lan.enter_context(Cluster())
    for host in lan.hosts:
        host.start_target(apart=False)
        host.start_libvirt()
    empty = configuration(b.target)
    boot, other = cluster.new_image(4 * MIB), cluster.new_image(4 * MIB)
    with cluster.open(boot, read_only=False) as image:
        image.write(boot_sector(lan.folder), 0)
    disks.create_on_rbd(a.target, "boot", f"{POOL}/{boot}", ceph_conf=cluster.conf, ceph_user=USER)

    def register(host):
        access = {"user_id": USER, "config_param": cluster.options()}
        host.target.call("bdev_rbd_register_cluster", name="ceph", **access)

    register(a)
    a.target.call(
        "bdev_rbd_create", name="other", cluster_name="ceph", pool_name=POOL, rbd_name=other
    )
    disks.create_on_bdev(a.target, "other", "other")
    start_guest(a, "boot")
    a.penstock("disk", "attach", "other", NAME)
    tap, records = lan.enter_context(Tap(b)), []
    tap.lose(FINISH, REPLY, lambda: records.extend(map(read, a.state.glob("*.json"))))
    migrate = ["fleet", "migrate", NAME]

    def check(*states):
        assert (state_on(a), state_on(b)) == states
        with cluster.open(boot) as image:
            counts_on(image.read)

    check("running", None)
    register(b)
    own = configuration(b.target)
    said = a.penstock(*migrate, f"qemu+ssh://b/system?socket={tap.path}", status=1)
    check("running", None)
    assert configuration(b.target) == own != empty
    b.target.call("bdev_rbd_unregister_cluster", name="ceph")

    said += a.penstock(*migrate, "b")
    check(None, "running")
    # What was made by hand stays, and what was made with a disk goes with it.
    assert list(a.target.bdevs()) == ["other"] and not disks.list_disks(a.target)
    assert len(disks.list_disks(b.target)) == 2

    said += b.penstock(*migrate, "a")
    check("running", None)
    assert configuration(b.target) == empty
    assert records and cluster.key not in said + "".join(records)


def read(file):
    return file.read_text()
