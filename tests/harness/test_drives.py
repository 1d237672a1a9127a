"""Pools and fleets on NVMe drives, with the target's controller in memory."""

import json

import pytest

from penstock.errors import PenstockError
from penstock.specs import TargetSpec
from penstock.storage import disks, drives, pools
from penstock.util.units import MIB

DRIVE = "memory:size_mib=64"
TWO_NAMESPACES = "memory:size_mib=64,namespaces=2,block=4096"


def controllers(target):
    return [entry["name"] for entry in target.call("bdev_nvme_get_controllers")]


def attached(target):
    """The first drive, spelled as the target spells it. Any other spelling makes a new one."""
    return "memory:" + target.call("bdev_nvme_get_controllers")[0]["ctrlrs"][0]["trid"]["traddr"]


def test_pool_on_a_drive_serves_disks(penstock, target):
    penstock("pool", "create", "tank", "--nvme", DRIVE)
    [pool] = json.loads(penstock("pool", "list", "--json").stdout)
    assert (pool["name"], pool["bdev"], pool["path"]) == ("tank", "Nvme0n1", None)
    assert disks.create_in_pool(target, "data", "tank", 8 * MIB).size_bytes == 8 * MIB


def test_each_namespace_and_each_drive_takes_a_pool(target):
    made = [
        pools.create_on_drive(target, "a", TWO_NAMESPACES, namespace=2),
        pools.create_on_drive(target, "b", attached(target), namespace=1),
        pools.create_on_drive(target, "c", DRIVE),
    ]
    assert [(pool.bdev, pool.block_size) for pool in made] == [
        ("Nvme0n2", 4096),
        ("Nvme0n1", 4096),
        ("Nvme1n1", 512),
    ]


@pytest.mark.parametrize("namespace", [None, 3])
def test_namespace_is_never_guessed_and_the_drive_is_let_go(target, namespace):
    with pytest.raises(PenstockError, match="has namespaces 1, 2; choose one"):
        pools.create_on_drive(target, "tank", TWO_NAMESPACES, namespace=namespace)
    assert controllers(target) == []


def test_open_pool_is_not_overwritten_even_when_forced(target):
    first = pools.create_on_drive(target, "tank", DRIVE)
    with pytest.raises(PenstockError, match=r"holds data \(a Penstock lvol store\).*--force"):
        pools.create_on_drive(target, "other", attached(target))
    with pytest.raises(PenstockError, match="claimed"):
        pools.create_on_drive(target, "other", attached(target), force=True)
    assert pools.list_pools(target) == [first]


def test_drive_with_data_needs_force(penstock, target, state_dir):
    (state_dir / "data").write_bytes(b"XFSB".ljust(MIB, b"\0"))
    target.call("bdev_aio_create", name="data", filename=state_dir / "data", block_size=512)
    with drives.attaching(target, DRIVE) as bdev:
        target.call(
            "penstock_bdev_copy", src_name="data", dst_name=bdev, offset_bytes=0, length_bytes=MIB
        )
    fleet = ["fleet", "up", "-r", target.rpc_socket, "--bdev", bdev, "--disk-size", "8M"]
    pool = ["pool", "create", "p", "--nvme", attached(target)]

    assert "an XFS file system" in penstock(*fleet, status=1).stderr
    assert "an XFS file system" in penstock(*pool, status=1).stderr
    assert controllers(target) == ["Nvme0"]
    penstock(*pool, "--force")
    assert pools.find(target, "p").bdev == bdev


@pytest.mark.parametrize(
    ("arguments", "message", "status"),
    [
        (["pool", "create", "p", "--nvme", "/dev/nvme0n1"], "not a PCI address", 1),
        (["pool", "create", "p", "--nvme", "ffff:ff:1f.7"], "no NVMe drive at ffff:ff:1f.7", 4),
        (["pool", "create", "p", "--nvme", DRIVE, "--size", "1G"], "--nvme settles", 1),
        (["pool", "create", "p", "--path", "p", "--namespace", "1"], "add --nvme", 1),
        (["fleet", "up", "--nvme", "nvme0"], "--nvme: 'nvme0' is not a PCI address", 1),
        (["fleet", "up", "--nvme", "ffff:ff:1f.7"], "no NVMe drive at ffff:ff:1f.7", 4),
        (["fleet", "up", "--nvme", DRIVE, "--backend", "null"], "--backend: an NVMe drive", 1),
        (["fleet", "up", "--namespace", "1"], "also needs `nvme`", 1),
    ],
)
def test_bad_request_says_what_to_change(penstock, unchanged_target, arguments, message, status):
    assert message in penstock(*arguments, status=status).stderr


def test_plan_takes_an_address_as_lspci_prints_it():
    assert TargetSpec(nvme="5E:00.0").nvme == ("0000:5e:00.0",)
