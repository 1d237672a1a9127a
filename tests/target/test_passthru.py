"""The layer that counts bytes, which docs/dev/layers.md uses as its example."""

import pytest

from penstock.target import RpcError

from ..framework.loads import steady_load
from ..framework.mock_guest.device import DiskError
from ..framework.mock_guest.memory import KIB, MIB
from ..framework.rig import DISK_BYTES, noise, spdk_rpc
from ..framework.waiting import wait_until


def create(rig, base, name="counted"):
    return rig.call("bdev_passthru_create", name=name, base_bdev_name=base)


def describe(rig, name="counted"):
    [bdev] = rig.call("bdev_get_bdevs", name=name)
    return bdev


def test_only_successful_reads_and_writes_are_counted(rig):
    base = rig.bdev()
    rig.call("bdev_error_create", base_name=base)
    guest = rig.guest("blk", create(rig, f"EE_{base}"))
    guest.write(0, noise(8 * KIB))
    guest.read(0, 3 * KIB)
    guest.write_zeroes(0, MIB, unmap=False)
    rig.call("bdev_error_inject_error", name=f"EE_{base}", io_type="read", error_type="failure")
    with pytest.raises(DiskError):
        guest.read(0, 512)
    assert describe(rig)["driver_specific"]["passthru"] == {
        "name": "counted",
        "base_bdev_name": f"EE_{base}",
        "bytes_read": 3 * KIB,
        "bytes_written": 8 * KIB,
    }


def test_spdks_client_creates_and_deletes_it_and_its_base_is_claimed_meanwhile(rig):
    base = rig.bdev()
    assert spdk_rpc(rig, "bdev_passthru_create", "-b", base, "-p", "counted").strip() == "counted"
    with pytest.raises(RpcError, match='claimed by passthru bdev "counted"'):
        rig.call("bdev_malloc_delete", name=base)
    with pytest.raises(RpcError, match="another kind"):
        rig.call("bdev_passthru_delete", name=base)
    with pytest.raises(RpcError, match="base_bdev_name"):
        rig.call("bdev_passthru_create", name="baseless")
    spdk_rpc(rig, "bdev_passthru_delete", "counted")
    assert rig.call("bdev_malloc_delete", name=base)


def test_it_is_back_after_a_crash_with_its_uuid_and_data(boot, folder):
    rig = boot()
    base, data = rig.bdev("aio"), noise(64 * KIB)
    guest, uuid = rig.guest("blk", create(rig, base)), describe(rig)["uuid"]
    guest.write(MIB, data)
    rig = boot(rig)
    guest.recover()
    assert (guest.read(MIB, len(data)), describe(rig)["uuid"]) == (data, uuid)
    assert (folder / f"{base}.img").read_bytes()[MIB : MIB + len(data)] == data


@pytest.mark.parametrize("stack", ["malloc", "thin-aio"])
def test_upgrade_under_load_leaves_the_data_of_its_base_whole(rig, stack):
    create(rig, rig.bdev(stack, size=2 * DISK_BYTES))
    loaded, still = rig.call("bdev_split_create", base_bdev="counted", split_count=2)
    guest, data = rig.guest("scsi", still), noise(300 * KIB)
    guest.write(MIB - 4 * KIB, data)
    with steady_load(rig, [rig.serve("blk", loaded)], "-w", "verify"):
        for _ in range(2):
            wait_until(lambda: describe(rig)["driver_specific"]["passthru"]["bytes_written"] > MIB)
            rig.upgrade()
    assert guest.read(MIB - 4 * KIB, len(data)) == data
