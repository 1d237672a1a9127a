"""A guest outlives the daemon: each unfinished request completes once, and no other does."""

import os
import signal
import struct
from pathlib import Path

import pytest

from ..framework.mock_guest.memory import GIB, KIB
from ..framework.mock_guest.ring import Framing
from ..framework.rig import either_format, noise, round_trips
from ..framework.waiting import wait_until


def slow_writer(rig, kind, **options):
    """A guest whose reads overtake its writes, which take an hour."""
    return rig.guest(kind, rig.delayed(rig.bdev("aio"), write_s=3600), **options)


def killed_and_restarted(rig, start):
    """The same target, without the delay."""
    config = rig.save_config()
    config.write_text(config.read_text().replace("3600000000", "0"))
    rig.stop(signal.SIGKILL)
    return start(config=config)


@either_format
def test_requests_that_were_overtaken_are_done_again_and_no_others(start, kind):
    rig = start()
    guest, blocks = slow_writer(rig, kind, queues=2), [noise(4 * KIB) for _ in range(40)]
    writes = []
    for n, block in enumerate(blocks):
        writes.append(guest.begin_write(n * 4 * KIB, block, queue=n % 2))
        guest.read(0, 512, queue=n % 2)
    rig = killed_and_restarted(rig, start)
    meanwhile = guest.begin_write(200 * KIB, late := noise(512))
    guest.recover()
    for write in [*writes, meanwhile]:
        write.result()
    (stats,) = (it for it in rig.call("bdev_get_iostat")["bdevs"] if it["name"].startswith("slow"))
    assert (stats["num_write_ops"], stats["num_read_ops"]) == (41, 0)
    assert guest.read(0, 160 * KIB) == b"".join(blocks)
    assert guest.read(200 * KIB, 512) == late


@either_format
def test_ring_that_is_larger_than_qemu_announced_is_served_and_recovered(start, kind):
    """Debian 13's QEMU asks for a region for rings of 128 entries, and its guests use 1,024."""
    rig = start()
    guest = slow_writer(rig, kind, queues=2, ring_size=1024, start=False)
    guest.share_inflight(keep=False, ring_size=128)
    guest.start()
    blocks, writes = [noise(512) for _ in range(300)], []
    for n, block in enumerate(blocks):
        writes.append(guest.begin_write(n * 512, block, queue=n % 2))
        if n % 50 < 2:
            guest.read(0, 512, queue=n % 2)
    killed_and_restarted(rig, start)
    guest.recover()
    for write in writes:
        write.result()
    assert guest.read(0, len(blocks) * 512) == b"".join(blocks)


@either_format
def test_death_during_recovery_loses_nothing(start, kind):
    rig = start()
    guest = slow_writer(rig, kind)
    write = guest.begin_write(0, data := noise(512))
    guest.read(512, 512)
    config = rig.save_config()
    rig.stop(signal.SIGKILL)
    rig = start(config=config)
    guest.recover()
    guest.read(512, 512)
    killed_and_restarted(rig, start)
    guest.recover()
    write.result()
    assert guest.read(0, 512) == data


@either_format
def test_ring_with_a_history_meets_a_fresh_region_and_nothing_is_repeated(rig, kind):
    guest = rig.guest(kind)
    assert all(round_trips(guest) for _ in range(70))
    bases = {index: guest.stop_ring(index) for index in guest.rings}
    waiting = guest.begin_write(0, data := noise(512))
    guest.link.close()
    guest.connect()
    for index, base in bases.items():
        guest.resume_ring(index, base)
    waiting.result()
    assert guest.read(0, 512) == data
    assert rig.call("bdev_get_iostat")["bdevs"][0]["num_write_ops"] == 71


@either_format
def test_target_that_left_in_good_order_is_followed_too(start, kind):
    rig = start()
    guest = rig.guest(kind, rig.bdev("aio"), ring_size=8)
    assert all(round_trips(guest) for _ in range(5))
    config = rig.save_config()
    rig.stop()
    waiting = guest.begin_write(0, data := noise(512))
    rig = start(config=config)
    guest.recover()
    waiting.result()
    assert guest.read(0, 512) == data
    assert rig.call("bdev_get_iostat")["bdevs"][0]["num_write_ops"] == 1


def test_region_of_the_first_layout_is_understood(rig, ring_format):
    guest = rig.guest(queues=2, ring_size=8, start=False)
    ring = guest.start_ring(1, base=5, enable=False)
    blocks = [noise(512) for _ in range(3)]
    tables = [Framing(direct=0, table_at=4 * GIB + 256 * n) for n in range(3)]
    writes = [guest.begin_write(512 * n, blocks[n], framing=tables[n], queue=1) for n in range(3)]
    # The second overtook the others, though here it has written nothing.
    if ring_format == "packed":
        guest.memory.write(ring.slot(5), struct.pack("<QIHH", 0, 1, 6, 0x8082))
    else:
        guest.memory.write(ring.used + 4 + 8 * 5, struct.pack("<II", 6, 1))
        guest.memory.store16(ring.used + 2, 6)
    lines = (Path(__file__).parent / f"fixtures/inflight-{ring_format}-v1.txt").read_text()
    words = [int(it, 16) for line in lines.splitlines() if line[0] != "#" for it in line.split()]
    # The first release made the region no larger than two rings of eight entries need.
    fd = os.memfd_create("in-flight")
    os.write(fd, struct.pack(f"={len(words)}Q", *words))
    os.close(guest.inflight[1])
    guest.inflight = struct.pack("=QQHH4x", 8 * len(words), 0, 2, 8), fd

    guest.recover()

    writes[0].result()
    writes[2].result()
    assert guest.read(0, 3 * 512, queue=1) == blocks[0] + bytes(512) + blocks[2]


@pytest.mark.parametrize("stack", ["thin-malloc", "null"])
def test_blk_guest_is_told_of_a_resize(rig, stack):
    bdev = rig.bdev(stack)
    guest = rig.guest("blk", bdev)
    assert guest.geometry()[0] == 8 << 20
    with guest.open_channel() as channel:
        if stack == "null":
            rig.call("bdev_null_resize", name=bdev, new_size=12)
        else:
            rig.call("bdev_lvol_resize", name=bdev, size_in_mib=12)
        assert channel.recv(100) == b"\2\0\0\0\1\0\0\0\0\0\0\0"
    wait_until(lambda: guest.geometry()[0] == 12 << 20)
