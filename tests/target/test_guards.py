"""A broken ring or a malformed message stops one device, says why, and can be recovered from."""

import os
import struct

import pytest

from ..framework.mock_guest import protocol
from ..framework.mock_guest.memory import GIB, MIB, PAGE, USER_BASE
from ..framework.mock_guest.protocol import DEADLINE_S, Connection, Message, frame, state, u64
from ..framework.mock_guest.ring import INDIRECT, NEXT, WRITE, descriptor, is_signalled
from ..framework.rig import round_trips
from ..framework.waiting import wait_until

# An address that the mock guest's allocator does not reach, and one with no memory behind it.
SPARE, HOLE = 512 * MIB, 2 * GIB


@pytest.fixture
def rig(shared_rig):
    return shared_rig


@pytest.fixture(scope="module")
def neighbour(shared_rig):
    return shared_rig.guest()


def chain(*descriptors, indirect=()):
    def offer(guest):
        guest.memory.write(SPARE, b"".join(descriptor(*each) for each in indirect))
        guest.memory.write(guest.ring.table, b"".join(descriptor(*each) for each in descriptors))
        guest.ring.offer(0)

    return offer


def leap(guest):
    guest.memory.store16(guest.ring.avail + 2, guest.ring.next_avail + guest.ring.size + 1)
    guest.ring.kick()


BROKEN_RINGS = {
    "index leaps": (leap, "available index"),
    "head beyond the table": (lambda guest: guest.ring.offer(128), "descriptor 128"),
    "link beyond the table": (chain((0, 64, NEXT, 999)), "descriptor 999"),
    "loop": (chain((0, 64, NEXT, 1), (0, 64, NEXT, 0)), "loops"),
    "loop of empty buffers": (chain((0, 0, NEXT, 0)), "loops"),
    "buffer in a hole": (chain((HOLE, 64)), "outside guest memory"),
    "buffer runs off a region": (chain((GIB - 8, 64)), "outside guest memory"),
    "buffer wraps": (chain((2**64 - 8, 64)), "outside guest memory"),
    "readable after writable": (chain((0, 200, WRITE | NEXT, 1), (0, 64)), "follows a writable"),
    "no header": (chain((0, 8, NEXT, 1), (0, 200, WRITE)), "no room"),
    "nowhere to answer": (chain((0, 64)), "no room"),
    "table in a hole": (chain((HOLE, 32, INDIRECT)), "outside guest memory"),
    "ragged table": (chain((SPARE, 24, INDIRECT)), "24 bytes"),
    "nested table": (chain((SPARE, 16, INDIRECT), indirect=[(SPARE, 16, INDIRECT)]), "nested"),
    "link out of a table": (chain((SPARE, 16, INDIRECT), indirect=[(0, 64, NEXT, 1)]), "beyond"),
}


def await_error(rig, controller):
    """The controller's last error, which must be in the log too."""
    error = wait_until(lambda: rig.client.controllers()[controller]["last_error"])
    assert f"{controller}: {error}" in rig.log()
    return error


@pytest.mark.parametrize("case", BROKEN_RINGS)
def test_broken_ring_stops_its_device_until_a_reset(rig, neighbour, kind, case):
    break_ring, reason = BROKEN_RINGS[case]
    guest = rig.guest(kind, queues=2)
    assert round_trips(guest)
    break_ring(guest)
    assert reason in await_error(rig, guest.path.name)
    assert is_signalled(guest.ring.error_fd, DEADLINE_S)
    wait_until(lambda: rig.status(guest)["sessions"][0]["broken"])

    unserved = guest.begin_read(0, 512, queue=1)
    assert round_trips(neighbour)
    assert not unserved.is_done()

    guest.reset()
    assert round_trips(guest) and round_trips(guest, queue=1)
    assert not rig.status(guest)["sessions"][0]["broken"]
    guest.close()


def test_reconnect_recovers_from_a_broken_ring(rig, kind):
    guest = rig.guest(kind)
    leap(guest)
    await_error(rig, guest.path.name)
    guest.reconnect()
    assert round_trips(guest)


def test_requests_before_a_broken_one_still_complete(rig):
    guest = rig.guest("blk", rig.delayed(rig.bdev(), read_s=0.1))
    guest.enable_ring(0, False)
    read = guest.begin_read(0, 512)
    guest.ring.offer(128)
    guest.enable_ring(0)
    assert read.result() == bytes(512)
    assert guest.stop_ring(0) == 1


@pytest.mark.parametrize("used", [HOLE, GIB - 8, SPARE + 1], ids=["hole", "edge", "odd"])
def test_misplaced_ring_stops_its_device(rig, used):
    guest = rig.guest()
    places = (USER_BASE + address for address in (guest.ring.table, used, guest.ring.avail))
    guest.link.tell(Message.SET_VRING_ADDR, struct.pack("=II4Q", 0, 0, *places, 0))
    assert "used ring" in await_error(rig, guest.path.name)
    guest.reset()
    assert round_trips(guest)


def region(address, size, offset=0):
    return u64(0) + struct.pack("=4Q", address, size, USER_BASE + address, offset)


def inflight(size, queues, ring_size):
    return struct.pack("=QQHH4x", size, 0, queues, ring_size)


# The bytes, how many descriptors of a one-page memory file go with them, and the reason.
BAD_MESSAGES = {
    "unknown request": (frame(999), 0, "message 999"),
    "wrong version": (frame(Message.GET_FEATURES, flags=2), 0, "flags"),
    "huge payload": (struct.pack("=III", Message.SET_FEATURES, 1, 1 << 30), 0, "larger"),
    "short payload": (frame(Message.SET_FEATURES, bytes(4)), 0, "4 bytes"),
    "stray descriptor": (frame(Message.GET_FEATURES), 1, "1 descriptors"),
    "nine descriptors": (frame(Message.SET_MEM_TABLE, u64(8) + bytes(256)), 9, "more than 8"),
    "kick without a descriptor": (frame(Message.SET_VRING_KICK, u64(0)), 0, "0 descriptors"),
    "size of a far queue": (frame(Message.SET_VRING_NUM, state(4000, 8)), 0, "queue 4000"),
    "base of a far queue": (frame(Message.GET_VRING_BASE, state(255, 0)), 0, "queue 255"),
    "ring of 0": (frame(Message.SET_VRING_NUM, state(0, 0)), 0, "ring size"),
    "ring of 100": (frame(Message.SET_VRING_NUM, state(0, 100)), 0, "ring size"),
    "ring of 65536": (frame(Message.SET_VRING_NUM, state(0, 65536)), 0, "ring size"),
    "packed ring": (
        frame(Message.SET_FEATURES, u64(protocol.F_VERSION_1 | protocol.F_PACKED)),
        0,
        "not offered",
    ),
    "protocol feature": (frame(Message.SET_PROTOCOL_FEATURES, u64(1 << 40)), 0, "not offered"),
    "far configuration": (frame(Message.GET_CONFIG, state(999, 4) + bytes(8)), 0, "offset"),
    "region beyond its file": (frame(Message.ADD_MEM_REG, region(HOLE, MIB)), 1, "its file"),
    "empty region": (frame(Message.ADD_MEM_REG, region(HOLE, 0)), 1, "its file"),
    "overlapping region": (frame(Message.ADD_MEM_REG, region(PAGE, PAGE)), 1, "overlaps"),
    "log without a descriptor": (frame(Message.SET_LOG_BASE, u64(8) + u64(0)), 0, "0 descriptors"),
    "log beyond its file": (frame(Message.SET_LOG_BASE, u64(MIB) + u64(0)), 1, "its file"),
    "huge log": (frame(Message.SET_LOG_BASE, u64(1 << 40) + u64(0)), 1, "4 GiB"),
    "log that wraps": (frame(Message.SET_LOG_BASE, u64(16) + u64(2**64 - 8)), 1, "its file"),
    "in-flight of no queue": (frame(Message.GET_INFLIGHT_FD, inflight(0, 0, 8)), 0, "of queues"),
    "in-flight of far queues": (
        frame(Message.GET_INFLIGHT_FD, inflight(0, 999, 8)),
        0,
        "queue 998",
    ),
    "in-flight of a long ring": (frame(Message.GET_INFLIGHT_FD, inflight(0, 1, 65535)), 0, "ring"),
    "in-flight beyond its file": (
        frame(Message.SET_INFLIGHT_FD, inflight(MIB, 1, 8)),
        1,
        "its file",
    ),
    "two in-flight files": (
        frame(Message.SET_INFLIGHT_FD, inflight(PAGE, 1, 8)),
        2,
        "2 descriptors",
    ),
    "channel without a descriptor": (frame(Message.SET_BACKEND_REQ_FD), 0, "0 descriptors"),
    "call that is a file": (frame(Message.SET_VRING_CALL, u64(0)), 1, "not an eventfd"),
    "removal of no region": (frame(Message.REM_MEM_REG, region(HOLE, PAGE)), 0, "no memory region"),
}


@pytest.mark.parametrize("case", BAD_MESSAGES)
def test_malformed_message_ends_only_its_connection(rig, neighbour, case):
    message, descriptors, reason = BAD_MESSAGES[case]
    guest = rig.guest()
    with os.fdopen(os.memfd_create("stray"), "wb") as file:
        file.truncate(PAGE)
        guest.link.send(message, [file.fileno()] * descriptors)
    assert guest.link.await_hang_up()
    assert reason in await_error(rig, guest.path.name)
    assert round_trips(neighbour)
    guest.reconnect()
    assert round_trips(guest)
    guest.close()


def test_half_a_message_stalls_nothing(rig):
    guest, message = rig.guest(), frame(Message.SET_VRING_ENABLE, state(0, 1))
    for byte in message[:-1]:
        guest.link.send(bytes([byte]))
    assert round_trips(guest)
    assert rig.status(guest)["last_error"] is None
    guest.link.send(message[-1:])
    assert guest.stop_ring(0) == 2


def test_peer_that_leaves_within_a_message_is_reported(rig):
    controller = rig.serve()
    link = Connection(rig.socket(controller))
    link.send(frame(Message.SET_FEATURES, u64(0))[:15])
    link.close()
    assert "middle of a message" in await_error(rig, controller)
    assert round_trips(rig.connect(controller))
