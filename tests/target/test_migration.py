"""The target's part in a live migration: the dirty log, and one file in two targets."""

import signal

import pytest

from penstock.target import RpcError

from ..framework.mock_guest.memory import KIB, MIB, PAGE
from ..framework.mock_guest.protocol import Message, u64
from ..framework.mock_guest.ring import Framing
from ..framework.rig import Rig, either_format, noise
from ..framework.waiting import wait_until


def pages_of(*ranges):
    return {at for start, size in ranges for at in range(start & -PAGE, start + size, PAGE)}


def dirty_pages(guest):
    """Stops the rings first, as QEMU does before its last look."""
    bases = {index: guest.stop_ring(index) for index in guest.rings}
    pages = guest.take_dirty_pages()
    for index, base in bases.items():
        guest.resume_ring(index, base)
    return pages


def used_pages(*rings):
    return pages_of(*(part for ring in rings for part in ring.written_by_device))


@either_format
@pytest.mark.parametrize("stack", ["uring", "nvme", "thin-malloc"])
def test_log_has_every_page_that_the_target_wrote_and_none_that_it_only_read(rig, kind, stack):
    # So long that no buffer shares a page with the middle of the ring.
    guest = rig.guest(kind, rig.bdev(stack), ring_size=1024)
    guest.start_logging()
    across = Framing(data_at=guest.memory.seams[0] - 5000)
    requests = [
        guest.begin_write(0, noise(64 * KIB)),
        guest.begin_read(MIB, 600 * KIB, framing=Framing(skew=1)),
        guest.begin_read(0, 16 * KIB, framing=across),
        guest.begin_read(0, 8 * KIB, framing=Framing(direct=0, piece_bytes=1000)),
    ]
    for request in requests:
        request.result()
    written = pages_of(*(buffer for it in requests for buffer in it.chain.writable))
    pages = dirty_pages(guest)
    assert written | used_pages(guest.ring) <= pages <= written | used_pages(*guest.rings.values())


def test_log_starts_after_earlier_requests_have_ended_and_ends_on_request(rig):
    guest = rig.guest("blk", rig.delayed(rig.bdev(), read_s=0.3))
    unlogged = guest.begin_read(0, 64 * KIB)
    rig.await_taken(guest, unlogged)
    guest.start_logging()
    assert unlogged.is_done()
    guest.link.tell(Message.SET_FEATURES, u64(guest.features))
    guest.take_dirty_pages()
    guest.read(0, 64 * KIB)
    assert dirty_pages(guest) == set()


@either_format
def test_requests_come_back_in_order_while_logging(rig):
    bdev = rig.delayed(rig.bdev(), write_s=3600)
    guest = rig.guest("blk", bdev)
    guest.start_logging()
    write, read = guest.begin_write(0, noise(512)), guest.begin_read(512, 512)
    wait_until(lambda: rig.iostat(bdev)["num_read_ops"])
    assert not read.is_done()
    rig.call(
        "bdev_delay_update_latency", delay_bdev_name=bdev, latency_type="p99_write", latency_us=0
    )
    read.result()
    assert write.is_done()


@pytest.fixture
def other(folder):
    (folder / "b").mkdir()
    with Rig(folder / "b") as rig:
        yield rig


@either_format
def test_guest_moves_between_targets_that_share_its_file(rig, other, kind):
    file = rig.file("shared")
    for target in (rig, other):
        name = target.serve(
            kind, target.call("bdev_aio_create", name="F", filename=file, shared=True)
        )
    guest = rig.connect(name)
    for target in (other, rig, other):
        write = guest.begin_write(0, data := noise(4096))
        bases = {index: guest.stop_ring(index) for index in guest.rings}
        guest.link.close()
        guest.path = target.socket(name)
        guest.connect()
        for index, base in bases.items():
            guest.resume_ring(index, base)
        write.result()
        assert guest.read(0, 4096) == data


@pytest.mark.parametrize(
    ("first", "second"), [({"shared": True}, {"readonly": True}), ({}, {"shared": True})]
)
def test_file_is_shared_only_if_all_agree(rig, other, first, second):
    file = rig.file("one")
    rig.call("bdev_aio_create", name="F", filename=file, **first)
    with pytest.raises(RpcError, match="in use"):
        other.call("bdev_aio_create", name="F", filename=file, **second)


def test_block_device_can_be_shared_and_is_then_not_exclusive_to_a_third(rig, other, loop):
    for target in (rig, other):
        target.call("bdev_aio_create", name="F", filename=loop.path, shared=True)
    with pytest.raises(RpcError, match="in use"):
        rig.call("bdev_uring_create", name="G", filename=loop.path)


def test_store_is_never_made_or_opened_on_a_shared_bdev(rig):
    file = rig.file("store", 32 * MIB)
    rig.call("bdev_aio_create", name="F", filename=file)
    rig.call("bdev_lvol_create_lvstore", bdev_name="F", lvs_name="pool")
    rig.call("bdev_aio_delete", name="F")
    rig.call("bdev_aio_create", name="F", filename=file, shared=True)
    with pytest.raises(RpcError, match="shared with other targets"):
        rig.call("bdev_examine", name="F")
    part = rig.call("bdev_split_create", base_bdev="F", split_count=2)[1]
    with pytest.raises(RpcError, match="shared with other targets"):
        rig.call("bdev_lvol_create_lvstore", bdev_name=part, lvs_name="other")
    assert rig.call("bdev_lvol_get_lvstores") == []


def test_guest_that_moves_while_its_target_is_down_has_each_request_done_once(start, other, kind):
    rig = start()
    guest = rig.guest(kind, rig.delayed(rig.bdev(), write_s=3600), ring_size=32)
    blocks, writes = [noise(512) for _ in range(5)], []
    for number, block in enumerate(blocks):
        writes.append(guest.begin_write(512 * number, block))
        for _ in range(9):
            guest.read(0, 512)
    rig.stop(signal.SIGKILL)

    guest.path = other.socket(other.serve(kind, bdev := other.bdev()))
    guest.recover(keep_inflight=False)

    for write in writes:
        write.result()
    stats = other.iostat(bdev)
    assert (stats["num_write_ops"], stats["num_read_ops"]) == (5, 0)
    assert guest.read(0, 5 * 512) == b"".join(blocks)
