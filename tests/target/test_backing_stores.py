"""Files and block devices under a disk: where the bytes land, and what happens at the edges."""

import os

import pytest

from penstock.target import RpcError

from ..framework.lvols import Store
from ..framework.mock_guest import blk, scsi
from ..framework.mock_guest.device import DiskError
from ..framework.mock_guest.memory import KIB, MIB
from ..framework.mock_guest.ring import Framing
from ..framework.rig import DISK_BYTES, make_file, noise, round_trips

either_leaf = pytest.mark.parametrize("leaf", ["aio", "uring"])


@either_leaf
def test_split_writes_at_its_offset_in_the_file(shared_rig, kind, leaf):
    base, data = shared_rig.bdev(leaf, size=3 * MIB), noise(4096)
    parts = shared_rig.call("bdev_split_create", base_bdev=base, split_count=3)
    quarters = shared_rig.call("bdev_split_create", base_bdev=parts[2], split_count=4)
    shared_rig.guest(kind, parts[1]).write(8192, data)
    shared_rig.guest(kind, quarters[1]).write(0, data)
    expected = bytearray(3 * MIB)
    for offset in (MIB + 8192, 2 * MIB + 256 * KIB):
        expected[offset : offset + 4096] = data
    assert (shared_rig.folder / f"{base}.img").read_bytes() == expected


@pytest.mark.parametrize("block_bytes", [512, 4096])
@pytest.mark.parametrize("leaf", ["malloc", "aio", "uring"])
def test_request_past_end_of_split_leaves_neighbours_untouched(shared_rig, kind, leaf, block_bytes):
    base = shared_rig.bdev(leaf, block_bytes, 3 * MIB)
    parts = shared_rig.call("bdev_split_create", base_bdev=base, split_count=3)
    guests, image = [shared_rig.guest(kind, part) for part in parts], noise(MIB)
    for each in guests:
        each.write(0, image)

    guest, size = guests[1], 2 * block_bytes
    unit = blk.SECTOR if kind == "blk" else block_bytes
    # The last three wrap: to 0 or just below it in bytes, and to just below it in sectors.
    for offset in (MIB - block_bytes, MIB, 2**64, 2**64 - size, 2**64 * unit - block_bytes):
        for request, argument in [
            (guest.read, size),
            (guest.write, noise(size)),
            (guest.discard, size),
            (guest.write_zeroes, size),
        ]:
            with pytest.raises(DiskError):
                request(offset, argument)
    assert all(each.read(0, MIB) == image for each in guests)


@either_leaf
def test_discard_gives_a_files_space_back_and_write_zeroes_keeps_it(shared_rig, kind, leaf):
    bdev = shared_rig.bdev(leaf)
    guest, file = shared_rig.guest(kind, bdev), shared_rig.folder / f"{bdev}.img"
    guest.write(0, noise(3 * MIB))

    def used_mib():
        return round(file.stat().st_blocks * 512 / MIB)

    guest.write_zeroes(0, MIB)
    assert used_mib() == 3
    guest.write_zeroes(MIB, MIB, unmap=True)
    assert used_mib() == 2
    guest.discard(2 * MIB, MIB)
    assert used_mib() == 1
    assert file.stat().st_size == DISK_BYTES


@either_leaf
@pytest.mark.parametrize("loop", [512, 4096], indirect=True)
def test_block_device_is_served_in_its_own_sector_size(request, loop, rig, kind, leaf):
    sector_bytes = request.node.callspec.params["loop"]
    guest = rig.guest(kind, rig.call(f"bdev_{leaf}_create", name="drive", filename=loop.path))
    assert guest.geometry() == (DISK_BYTES, sector_bytes)
    for framing in (Framing(), Framing(skew=1), Framing(piece_bytes=512)):
        assert round_trips(guest, size=16 * KIB, framing=framing)

    data = noise(3 * MIB)
    guest.write(0, data)
    guest.flush()
    guest.write_zeroes(sector_bytes, MIB - sector_bytes)
    guest.discard(MIB, MIB)
    guest.flush()
    assert loop.file.read_bytes()[: 3 * MIB] == (
        data[:sector_bytes] + bytes(2 * MIB - sector_bytes) + data[2 * MIB :]
    )
    assert loop.file.stat().st_blocks * 512 < 3 * MIB


@pytest.mark.parametrize("loop", [4096], indirect=True)
def test_block_size_below_the_drives_sector_is_refused(loop, rig):
    with pytest.raises(RpcError, match="block_size of 4096"):
        rig.call("bdev_aio_create", name="drive", filename=loop.path, block_size=512)


def test_block_device_has_one_writer(loop, rig):
    rig.call("bdev_aio_create", name="first", filename=loop.path)
    with pytest.raises(RpcError, match="in use"):
        rig.call("bdev_uring_create", name="second", filename=loop.path)


@either_leaf
def test_reads_of_a_shrunken_file_are_medium_errors(rig, kind, leaf):
    bdev = rig.bdev(leaf)
    guest = rig.guest(kind, bdev)
    guest.write(0, noise(2 * MIB))
    os.truncate(rig.folder / f"{bdev}.img", MIB)
    for offset in (MIB - 4096, MIB + 4096, 0):
        with pytest.raises(DiskError) as failure:
            guest.read(offset, 8192)
        (account,) = failure.value.args
        if kind == "blk":
            assert account == blk.IOERR
        else:
            assert account.sense == scsi.sense(0x03, 0x11)
    assert f"{bdev}.img" in rig.log()
    assert rig.iostat(bdev)["io_error"] == {"failed": 3}
    assert rig.stop() == 1


@either_leaf
def test_full_file_system_fails_writes_until_space_is_freed(small_file_system, rig, kind, leaf):
    file = make_file(small_file_system / "thin.img")
    guest = rig.guest(kind, rig.call(f"bdev_{leaf}_create", name="thin", filename=file))
    with pytest.raises(DiskError) as failure:
        guest.write(0, noise(2 * MIB))
    if kind == "scsi":
        assert failure.value.args[0].sense == scsi.sense(0x07, 0x27, 0x07)
    assert "No space left" in rig.log()
    guest.discard(0, 2 * MIB)
    assert round_trips(guest, 4 * MIB)


@either_leaf
def test_file_can_be_opened_again_straight_after_its_bdev_is_deleted(rig, leaf):
    file = rig.file("disk")
    for _ in range(20):
        assert rig.call(f"bdev_{leaf}_create", name="disk", filename=file) == "disk"
        rig.call(f"bdev_{leaf}_delete", name="disk")


@either_leaf
def test_disk_beyond_2_tib_is_addressed_whole(shared_rig, kind, leaf):
    size = 3 << 40
    bdev, data = shared_rig.bdev(leaf, size=size), noise(512)
    guest = shared_rig.guest(kind, bdev)
    assert guest.geometry() == (size, 512)
    guest.write(size - 512, data)
    with (shared_rig.folder / f"{bdev}.img").open("rb") as file:
        assert os.pread(file.fileno(), 512, size - 512) == data


def test_parts_of_a_bdev_with_a_long_name_have_different_serials(rig, kind):
    base = rig.call(
        "bdev_null_create", name="the-first-drive-in-bay-7", num_blocks=64, block_size=512
    )
    parts = rig.call("bdev_split_create", base_bdev=base, split_count=2)
    assert len({rig.guest(kind, part).serial() for part in parts}) == 2


def physical_block_bytes(rig, bdev):
    return rig.call("bdev_get_bdevs", name=bdev)[0]["physical_block_size"]


def test_physical_block_reaches_volumes_and_is_kept_in_an_upgrade(rig):
    shape = {"num_blocks": 64 * MIB // 512, "block_size": 512}
    with pytest.raises(RpcError, match="power of two"):
        rig.call("bdev_malloc_create", physical_block_size=3072, **shape)
    null = rig.call("bdev_null_create", physical_block_size=4096, **shape)
    base = rig.call("bdev_malloc_create", physical_block_size=16 * KIB, **shape)
    volume = Store(rig, base).create("disk")
    rig.upgrade()
    assert [physical_block_bytes(rig, it) for it in (null, volume)] == [4096, 16 * KIB]
