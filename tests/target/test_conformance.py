"""What every disk must do, whatever its bdev, block size and kind of controller."""

import itertools
from dataclasses import dataclass

import pytest

from ..framework.mock_guest import blk, scsi
from ..framework.mock_guest.device import DiskError
from ..framework.mock_guest.memory import KIB, MIB
from ..framework.mock_guest.ring import Framing
from ..framework.rig import DISK_BYTES, DRIVE_PROFILES, DRIVERS, noise, round_trips

LEAVES = ["malloc", "aio", "uring", "nvme"]
VOLUMES = ["thin-uring", "thin-malloc", "thick-aio", "clone-uring", "clone-nvme_prp"]
TUNED = ["uring+registered_files+registered_buffers", "uring+sqpoll+registered_buffers"]
STACKS = [*LEAVES, "nvme_prp"] + [f"split-{leaf}" for leaf in LEAVES] + VOLUMES + TUNED
STACKS += ["passthru-uring"]
# By default a mock guest's memory is not pinned, so it is neither registered nor given to a drive.
PINNED = [*TUNED, "nvme", "nvme_prp", "clone-nvme_prp"]
# The layer above the drive, the block size, the kind of controller and whether memory is pinned.
ON_EACH_PROFILE = [
    ("", 512, "blk", False),
    ("", 512, "blk", True),
    ("", 4096, "scsi", False),
    ("thin-", 512, "scsi", True),
    ("clone-", 4096, "blk", False),
]
QUICK_PROFILES = [
    ("nvme:p4510", 512, "blk", False),
    ("nvme:refuses-sgl", 512, "blk", True),
    ("thin-nvme:refuses-zeroes", 512, "scsi", True),
]
FRAMINGS = [
    Framing(),
    Framing(merged=True),
    Framing(piece_bytes=512),
    Framing(piece_bytes=1000, merged=True),
    Framing(empties=True),
    Framing(direct=0),
    Framing(direct=1),
    Framing(direct=0, piece_bytes=13),
]


@dataclass
class Disk:
    kind: str
    stack: str
    block_bytes: int
    controller: str


def make_bdev(rig, stack, block_bytes, size=DISK_BYTES):
    bdev = rig.bdev(stack.removeprefix("passthru-"), block_bytes, size)
    if stack.startswith("passthru-"):
        return rig.call("bdev_passthru_create", name=f"via-{bdev}", base_bdev_name=bdev)
    return bdev


def case(stack, block_bytes, kind, is_pinned, *, is_slow=False):
    name = f"{stack}-{block_bytes}-{kind}{'-pinned' if is_pinned else ''}"
    marks = [pytest.mark.slow] if is_slow else []
    return pytest.param((stack, block_bytes, kind, is_pinned), id=name, marks=marks)


def cases():
    for stack, block_bytes, kind in itertools.product(STACKS, [512, 4096], DRIVERS):
        yield case(stack, block_bytes, kind, stack in PINNED)
    for profile in DRIVE_PROFILES:
        for layer, *rest in ON_EACH_PROFILE:
            whole = (f"{layer}nvme:{profile}", *rest)
            yield case(*whole, is_slow=whole not in QUICK_PROFILES)


@pytest.fixture(scope="module", params=list(cases()))
def disk(request, shared_rig):
    stack, block_bytes, kind, is_pinned = request.param
    bdev = make_bdev(shared_rig, stack, block_bytes)
    controller = shared_rig.serve(kind, bdev, serial="serial-of-20-letters")
    if is_pinned:
        shared_rig.call("penstock_vhost_set_pinning", ctrlr=controller, mode="always")
    return Disk(kind, stack, block_bytes, controller)


@pytest.fixture
def guest(shared_rig, disk):
    guest = shared_rig.connect(disk.controller)
    yield guest
    guest.close()


def test_disk_tells_its_size_and_serial(guest, disk):
    assert guest.geometry() == (DISK_BYTES, disk.block_bytes)
    assert guest.serial() == "serial-of-20-letters"
    assert not guest.is_read_only()


def test_first_and_last_block_hold_their_own_data(guest, disk):
    blocks = {at: noise(disk.block_bytes) for at in (0, DISK_BYTES - disk.block_bytes)}
    for offset, data in blocks.items():
        guest.write(offset, data)
    guest.flush()
    assert {offset: guest.read(offset, disk.block_bytes) for offset in blocks} == blocks


def moves_data_both_ways(guest, framing, size=8 * KIB):
    """Each direction is checked against a plain request, so that two faults cannot cancel."""
    data = noise(size)
    guest.write(64 * KIB, data, framing=framing)
    return guest.read(64 * KIB, size) == data == guest.read(64 * KIB, size, framing=framing)


def test_any_descriptor_framing_moves_the_same_bytes(guest):
    for framing in FRAMINGS:
        assert moves_data_both_ways(guest, framing), framing


def test_any_framing_serves_a_first_write_across_a_clusters_border(guest):
    for number, framing in enumerate([*FRAMINGS, Framing(skew=1)]):
        border = (number % 3 + 5) * MIB
        guest.write_zeroes(border - MIB, 2 * MIB, unmap=True)
        guest.write(border - 4 * KIB, data := noise(8 * KIB), framing=framing)
        assert guest.read(border - 4 * KIB, 8 * KIB, framing=framing) == data, framing
        assert guest.read(border - 8 * KIB, 16 * KIB) == data.center(16 * KIB, b"\0"), framing


def test_unaligned_buffers_are_served(guest):
    for skew, size in [(1, 4 * KIB), (8, 4 * KIB), (511, 600 * KIB)]:
        assert moves_data_both_ways(guest, Framing(skew=skew), size), skew


def test_header_data_and_indirect_table_may_cross_regions(guest):
    first, second, third = guest.memory.seams
    for before in (4096, 1001):
        framing = Framing(
            direct=0, header_at=first - 5, data_at=second - before, table_at=third - 24
        )
        assert moves_data_both_ways(guest, framing), framing
    assert moves_data_both_ways(guest, Framing(data_at=first - 4096), 2 * MIB + 8 * KIB)


def test_large_request_is_served_whole(guest):
    assert moves_data_both_ways(guest, Framing(), 4 * MIB)


@pytest.mark.parametrize("unmap", [False, True])
def test_write_zeroes_clears_exactly_its_range(guest, disk, unmap):
    edge, data = disk.block_bytes, noise(64 * KIB)
    guest.write(0, data)
    guest.write_zeroes(edge, len(data) - 2 * edge, unmap)
    assert guest.read(0, len(data)) == data[:edge] + bytes(len(data) - 2 * edge) + data[-edge:]


def test_discard_drops_exactly_its_range(guest, disk):
    """A logical volume drops only whole granules, which are 16 KiB here."""
    edge, data = disk.block_bytes, noise(64 * KIB)
    kept = 16 * KIB if disk.stack.startswith(("thin-", "thick-", "clone-")) else edge
    dropped = (b"\xff" if disk.stack == "nvme:trims-to-ones" else b"\0") * (len(data) - 2 * kept)
    guest.write(0, data)
    guest.discard(edge, len(data) - 2 * edge, framing=Framing(piece_bytes=7))
    assert guest.read(0, len(data)) == data[:kept] + dropped + data[-kept:]


def test_unknown_request_fails_alone(guest, disk):
    with pytest.raises(DiskError) as failure:
        guest.begin(0x7F if disk.kind == "blk" else b"\xc7").result()
    (account,) = failure.value.args
    assert account == blk.UNSUPP if disk.kind == "blk" else account.status == scsi.CHECK_CONDITION
    assert round_trips(guest)


def test_read_only_disk_refuses_every_change(shared_rig, disk):
    bdev, data = make_bdev(shared_rig, disk.stack, disk.block_bytes, MIB), noise(4096)
    writer = shared_rig.guest(disk.kind, bdev)
    writer.write(0, data)
    shared_rig.detach(writer)

    guest = shared_rig.connect(shared_rig.serve(disk.kind, bdev, readonly=True))
    assert guest.is_read_only()
    for change in (
        lambda: guest.write(0, noise(4096)),
        lambda: guest.discard(0, 4096),
        lambda: guest.write_zeroes(0, 4096),
    ):
        with pytest.raises(DiskError):
            change()
    assert guest.read(0, 4096) == data
    guest.close()
