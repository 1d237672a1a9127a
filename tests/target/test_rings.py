"""Starting, stopping and resuming rings, long chains, and the rules for kicks and calls."""

import random
import select
import time

import pytest

from ..framework import effort
from ..framework.mock_guest.memory import MIB
from ..framework.mock_guest.protocol import (
    F_EVENT_IDX,
    F_PROTOCOL,
    NO_FD,
    Message,
    frame,
    state,
    u64,
)
from ..framework.mock_guest.ring import NO_INTERRUPT, Framing, is_signalled
from ..framework.rig import either_format, noise, round_trips
from ..framework.waiting import wait_until

either_notification = pytest.mark.parametrize(
    "without", [0, F_EVENT_IDX], ids=["event-idx", "flags"]
)


@pytest.fixture
def rig(shared_rig):
    return shared_rig


def await_sleep(ring):
    """A target that asks for a kick has stopped polling the ring."""
    wait_until(lambda: ring.wants_kick_for(ring.next_avail))


@either_format
def test_firmware_that_starts_one_queue_of_four_is_served(rig, kind):
    guest = rig.guest(kind, queues=4, start=False)
    guest.start_ring(guest.first_request_queue)
    assert round_trips(guest)


@either_format
def test_requests_kicked_before_enable_are_served_with_no_second_kick(rig, kind):
    guest, data = rig.guest(kind), noise(4096)
    guest.write(0, data)
    index = guest.first_request_queue
    guest.stop_ring(index)
    guest.enable_ring(index, False)
    ring = guest.start_ring(index, enable=False)
    reads = [guest.begin_read(0, 4096) for _ in range(5)]
    assert ring.kicks > 0
    assert is_signalled(ring.kick_fd)
    time.sleep(0.05)
    assert not reads[0].is_done()
    guest.enable_ring(index)
    assert [read.result() for read in reads] == [data] * 5


@either_format
def test_ring_needs_no_enable_without_protocol_features(rig, kind):
    assert round_trips(rig.guest(kind, without=F_PROTOCOL))


def test_ring_without_a_kick_descriptor_is_polled(rig):
    guest = rig.guest()
    guest.link.tell(Message.SET_VRING_KICK, u64(NO_FD))
    time.sleep(0.05)
    assert round_trips(guest)
    guest.close()


@either_format
def test_header_at_an_odd_address_is_served(rig, kind):
    guest = rig.guest(kind)
    assert round_trips(guest, framing=Framing(header_at=guest.memory.allocate(128) + 1))


@pytest.mark.parametrize("leaf", ["malloc", "aio", "uring"])
@either_format
def test_indirect_chain_of_515_is_served_on_a_ring_of_4(rig, kind, leaf):
    guest, data = rig.guest(kind, rig.bdev(leaf), ring_size=4), noise(513 * 4096)
    pages = Framing(direct=0, piece_bytes=4096)
    guest.write(0, data, framing=pages)
    assert guest.read(0, len(data)) == data
    assert guest.read(0, len(data), framing=pages) == data


@either_format
def test_batch_of_long_chains_is_served(rig, kind):
    guest, data = rig.guest(kind, rig.bdev("uring")), noise(513 * 512)
    guest.write(0, data)
    guest.enable_ring(guest.first_request_queue, False)
    sectors = Framing(direct=0, piece_bytes=512)
    reads = [guest.begin_read(0, len(data), framing=sectors) for _ in range(8)]
    guest.enable_ring(guest.first_request_queue)
    assert all(read.result() == data for read in reads)


@pytest.mark.parametrize("queues", [1, 2, 7, 64])
def test_every_queue_is_served_with_nothing_configured(rig, kind, queues):
    guest = rig.guest(kind, queues=queues)
    blocks = [noise(512) for _ in range(queues)]
    writes = [guest.begin_write(512 * n, block, queue=n) for n, block in enumerate(blocks)]
    for write in writes:
        write.result()
    assert guest.read(0, 512 * queues) == b"".join(blocks)
    assert rig.status(guest)["sessions"][0]["max_queues"] == queues
    guest.close()


@pytest.mark.parametrize("base", [7, 0xFFFD])
@either_notification
def test_ring_starts_at_any_index_and_wraps(rig, kind, base, without):
    guest = rig.guest(kind, ring_size=4, without=without)
    assert round_trips(guest)
    index = guest.first_request_queue
    guest.stop_ring(index)
    guest.start_ring(index, base=base)
    assert all(round_trips(guest) for _ in range(5))
    assert guest.stop_ring(index) == (base + 10) & 0xFFFF


@pytest.mark.parametrize("base", [7, 0xFFFD])
@either_format
def test_migrated_ring_replays_and_skips_nothing(rig, base):
    source, destination = rig.bdev(), rig.bdev()
    guest = rig.guest("blk", source, start=False)
    guest.start_ring(0, base=base)
    guest.write(0, noise(512))
    stopped_at = guest.stop_ring(0)
    data = noise(512)
    waiting = [guest.begin_write(512 * n, data) for n in range(1, 5)]

    guest.link.close()
    guest.path = rig.socket(rig.serve("blk", destination))
    guest.connect()
    guest.resume_ring(0, stopped_at)
    for write in waiting:
        write.result()
    assert guest.read(0, 5 * 512) == bytes(512) + 4 * data
    assert [rig.iostat(bdev)["num_write_ops"] for bdev in (source, destination)] == [1, 4]


def test_stop_waits_for_a_ten_second_request_while_all_else_goes_on(rig):
    slow, data = rig.delayed(rig.bdev(), write_s=3600), noise(4096)
    guest, neighbour = rig.guest("blk", slow), rig.guest()
    write = guest.begin_write(0, data)
    rig.await_taken(guest, write)
    guest.link.send(frame(Message.GET_VRING_BASE, state(0, 0)))

    for _ in range(10):
        assert round_trips(neighbour)
        assert rig.in_flight(guest) == 1
    assert round_trips(rig.guest("scsi"))
    assert select.select([guest.link.socket], [], [], 10)[0] == []
    assert not write.is_done()

    update = {"delay_bdev_name": slow, "latency_type": "p99_write", "latency_us": 0}
    rig.call("bdev_delay_update_latency", **update)
    assert guest.link.reply(Message.GET_VRING_BASE) == state(0, 1)
    assert write.is_done()
    guest.resume_ring(0, 1)
    assert guest.read(0, 4096) == data


@either_format
def test_stopped_ring_is_left_alone(rig):
    guest = rig.guest()
    assert guest.stop_ring(0) == guest.ring.base_at(0)
    read = guest.begin_read(0, 512)
    guest.ring.kick()
    assert round_trips(rig.guest())
    assert not read.is_done()


@either_format
def test_ring_deeper_than_the_targets_own_queue_is_served(rig, kind):
    guest = rig.guest(kind, rig.delayed(rig.bdev(), read_s=0.05), ring_size=1024)
    data = noise(1024 * 512)
    guest.write(0, data)
    reads = [guest.begin_read(512 * n, 512, framing=Framing(direct=0)) for n in range(1024)]
    assert b"".join(read.result() for read in reads) == data


@pytest.mark.parametrize("leaf", ["aio", "uring"])
def test_dozens_of_guests_at_full_depth_see_no_failure(start, leaf):
    rig, guests, depth = start(), [], 128
    base = rig.delayed(rig.bdev(leaf, size=36 * MIB), write_s=0.2)
    for number, part in enumerate(rig.call("bdev_split_create", base_bdev=base, split_count=36)):
        guests.append(rig.guest("scsi" if number % 2 else "blk", part, ring_size=depth))
    images = [noise(depth * 4096) for _ in guests]
    # Every eighth buffer is unaligned, so that the bounce buffers run out too.
    framings = [Framing(direct=0, skew=int(n % 8 == 7)) for n in range(depth)]
    writes = [
        guest.begin_write(n * 4096, image[n * 4096 :][:4096], framing=framing)
        for guest, image in zip(guests, images, strict=True)
        for n, framing in enumerate(framings)
    ]
    for write in writes:
        write.result()
    assert [guest.read(0, depth * 4096) for guest in guests] == images


def settle(guest):
    """Wait until any call for what is already used has been sent."""
    guest.enable_ring(guest.first_request_queue)


def test_call_comes_only_when_the_used_event_is_passed(rig):
    guest = rig.guest()
    ring, calls = guest.ring, []
    is_signalled(ring.call_fd)
    guest.memory.store16(ring.used_event, 2)
    # With EVENT_IDX the flag means nothing.
    guest.memory.store16(ring.avail, NO_INTERRUPT)
    for _ in range(5):
        wait_until(guest.begin_read(0, 512).is_done)
        settle(guest)
        calls.append(is_signalled(ring.call_fd))
    assert calls == [False, False, True, False, False]


def test_no_interrupt_flag_holds_calls_back(rig):
    guest = rig.guest(without=F_EVENT_IDX)
    ring, calls = guest.ring, []
    is_signalled(ring.call_fd)
    for flags in (NO_INTERRUPT, 0, NO_INTERRUPT, 0):
        guest.memory.store16(ring.avail, flags)
        wait_until(guest.begin_read(0, 512).is_done)
        settle(guest)
        calls.append(is_signalled(ring.call_fd))
    assert calls == [False, True, False, True]


@either_notification
@either_format
def test_sleeping_target_asks_for_a_kick_and_wakes_on_it(rig, kind, without):
    guest = rig.guest(kind, without=without)
    assert round_trips(guest)
    for _ in range(3):
        await_sleep(guest.ring)
        rig.await_sleep()
        kicks = guest.ring.kicks
        guest.read(0, 512)
        assert guest.ring.kicks == kicks + 1


@either_notification
@either_format
def test_polling_target_asks_for_no_kicks(rig, without):
    guest = rig.guest(without=without)
    guest.link.tell(Message.SET_VRING_KICK, u64(NO_FD))
    guest.read(0, 512)
    kicks = guest.ring.kicks
    for _ in range(20):
        guest.read(0, 512)
    assert guest.ring.kicks == kicks
    guest.close()


@pytest.mark.parametrize(
    ("leaf", "ring_format"),
    [("null", "split"), ("aio", "split"), ("uring", "split"), ("null", "packed")],
    indirect=["ring_format"],
)
@either_notification
def test_no_wake_up_is_lost_while_the_target_falls_asleep(rig, leaf, ring_format, without):
    guest = rig.guest("blk", rig.bdev(leaf), without=without)
    pauses, reads = random.Random(1), effort.rounds(1500)
    for _ in range(reads):
        guest.read(0, 512)
        # The target polls for about 100 microseconds after its last request.
        until = time.perf_counter() + pauses.uniform(0, 120e-6)
        while time.perf_counter() < until:
            pass
    places = reads * (3 if ring_format == "packed" else 1)
    assert guest.ring.next_used == places
    assert guest.stop_ring(0) == guest.ring.base_at(places)
