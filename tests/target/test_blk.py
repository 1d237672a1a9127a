"""What only virtio-blk has: its configuration space, and its status for each odd request."""

import pytest

from ..framework.mock_guest import blk
from ..framework.mock_guest.device import DiskError
from ..framework.mock_guest.memory import GIB
from ..framework.rig import noise


@pytest.fixture(scope="module")
def guest(shared_rig):
    return shared_rig.guest("blk", shared_rig.bdev(block_bytes=4096), queues=2)


def test_configuration_gives_limits_for_each_offered_feature(guest):
    wanted = blk.F_FLUSH | blk.F_DISCARD | blk.F_WRITE_ZEROES
    assert guest.features & wanted == wanted
    assert 1 <= guest.config(12, "<I") <= 126, "a request must fit in QEMU's default ring"
    assert guest.config(34, "<H") >= 64
    for limit in (36, 40, 48, 52):
        assert guest.config(limit, "<I") > 0
    assert guest.config(44, "<I") == 4096 // blk.SECTOR


def test_read_only_disk_offers_no_way_to_erase(shared_rig):
    guest = shared_rig.connect(shared_rig.serve("blk", readonly=True))
    assert guest.features & (blk.F_RO | blk.F_DISCARD | blk.F_WRITE_ZEROES) == blk.F_RO


def test_serial_is_the_bdevs_name_padded_with_zeroes(shared_rig):
    bdev = shared_rig.bdev()
    identifier = shared_rig.guest("blk", bdev).begin(blk.GET_ID, room=20).result()
    assert identifier == bdev.encode().ljust(20, b"\0")


BLOCK = blk.extent(0, 4096)
REFUSALS = {
    "part of a block": (blk.IOERR, blk.OUT, 0, bytes(512), 0),
    "start within a block": (blk.IOERR, blk.OUT, 1, bytes(4096), 0),
    "part of a sector": (blk.IOERR, blk.IN, 0, b"", 100),
    "read into a readable buffer": (blk.IOERR, blk.IN, 0, bytes(4096), 0),
    "write from a writable buffer": (blk.IOERR, blk.OUT, 0, b"", 4096),
    "discard without a range": (blk.IOERR, blk.DISCARD, 0, b"", 0),
    "discard with the unmap flag": (blk.UNSUPP, blk.DISCARD, 0, blk.extent(0, 4096, 1), 0),
    "discard with too many ranges": (blk.UNSUPP, blk.DISCARD, 0, 2 * BLOCK, 0),
    "zeroes with an unknown flag": (blk.UNSUPP, blk.WRITE_ZEROES, 0, blk.extent(0, 4096, 2), 0),
    "zeroes within a block": (blk.IOERR, blk.WRITE_ZEROES, 0, blk.extent(512, 4096), 0),
    "zeroes beyond the limit": (blk.IOERR, blk.WRITE_ZEROES, 0, blk.extent(0, 2 * GIB), 0),
    "secure erase": (blk.UNSUPP, 14, 0, BLOCK, 0),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_bad_request_gets_its_status_and_changes_nothing(guest, case):
    status, *request = REFUSALS[case]
    data = noise(8192)
    guest.write(0, data)
    with pytest.raises(DiskError) as failure:
        guest.begin(*request).result()
    assert failure.value.args == (status,)
    assert guest.read(0, 8192) == data
