"""A real guest on each of SPDK's stacks."""

import os

import pytest

from penstock.host import device_users
from penstock.specs import TargetSpec
from penstock.storage import files

from .stack_checks import DISK_BYTES, check_stack

pytestmark = pytest.mark.spdk


@pytest.mark.parametrize("kind", ["split", "lvol"])
@pytest.mark.parametrize("bus", ["blk", "scsi"])
def test_spdk_serves_a_guest_and_leaves_no_pool_behind(verify, leftovers, tmp_path, bus, kind):
    assert os.environ.get("SPDK_DIR"), "name a built SPDK tree with SPDK_DIR="
    files.create_file(drive := tmp_path / "drive", 2 * DISK_BYTES)
    target_spec = TargetSpec(spdk_dir=os.environ["SPDK_DIR"], path=drive)

    assert "SPDK" in check_stack(f"spdk/{bus}/{kind}", target_spec, verify, leftovers)
    assert "SPDK blobstore" not in device_users.signatures_of(drive)
