"""A guest or its QEMU misbehaves, while a neighbour on the same reactor keeps verifying its data.

Broken rings and malformed messages are in test_guards.py.
"""

import itertools
import json
import os
import random
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from ..framework.mock_guest import blk
from ..framework.mock_guest.memory import GIB, MIB, PAGE, Memory, Region
from ..framework.mock_guest.protocol import DEADLINE_S, Connection, Message, frame, u64
from ..framework.mock_guest.ring import INDIRECT, NEXT, WRITE, Framing, descriptor
from ..framework.rig import noise, round_trips
from ..framework.waiting import wait_until
from .test_guards import SPARE, await_error
from .test_rpc import request as rpc_request

TIB = 1 << 40
FULL_EVENTFD = 2**64 - 2


class Neighbour:
    """Writes and reads back on a thread of its own."""

    def __init__(self, guest):
        self.guest, self.rounds, self.stop = guest, 0, threading.Event()

    def work(self):
        while not self.stop.wait(0.002):
            assert round_trips(self.guest, 4096 * (self.rounds % 64))
            self.rounds += 1

    def goes_on(self):
        before = self.rounds
        wait_until(lambda: self.rounds > before + 1 or self.working.done())
        return not self.working.done()


@pytest.fixture
def rig(shared_rig):
    return shared_rig


@pytest.fixture(autouse=True)
def neighbour(rig):
    neighbour = Neighbour(rig.guest())
    with ThreadPoolExecutor() as pool:
        neighbour.working = pool.submit(neighbour.work)
        try:
            yield neighbour
            neighbour.goes_on()
        finally:
            neighbour.stop.set()
    neighbour.working.result()
    assert rig.status(neighbour.guest)["last_error"] is None
    rig.detach(neighbour.guest)


def is_replaceable(rig, guest):
    """Whether the controller serves a new VM once this one has gone."""
    guest.close()
    return round_trips(rig.connect(guest.path.name))


def is_dropped_for_shrinking(rig, guest):
    return guest.link.await_hang_up() and "shrunk" in await_error(rig, guest.path.name)


def test_descriptors_changed_after_the_fetch_change_nothing(rig, kind):
    slow, data = rig.delayed(rig.bdev(), write_s=3600), noise(4096)
    guest = rig.guest(kind, slow)
    write = guest.begin_write(0, data, framing=Framing(header_at=SPARE))
    rig.await_taken(guest, write)
    guest.memory.write(guest.ring.table, b"\xff" * 16 * guest.ring.size)
    guest.memory.write(SPARE, b"\xff" * 64)
    update = {"delay_bdev_name": slow, "latency_type": "p99_write", "latency_us": 0}
    rig.call("bdev_delay_update_latency", **update)
    write.result()
    assert guest.read(0, 8192) == data + bytes(4096)


def test_descriptors_changed_during_the_fetch_reach_no_other_part_of_the_device(rig, kind):
    parts = rig.call("bdev_split_create", base_bdev=rig.bdev(), split_count=3)
    guest, rng = rig.guest(kind, parts[1]), random.Random(1)
    for _ in range(15):
        for _ in range(16):
            chain = guest.begin_write(0, noise(4096)).chain
            place = guest.ring.table + 16 * rng.choice(chain.slots) + rng.randrange(16)
            guest.memory.write(place, rng.randbytes(1))
        guest.reset()
    assert is_replaceable(rig, guest)
    for other in (rig.guest("blk", part) for part in parts[::2]):
        assert not any(other.read(0, other.geometry()[0]))


def offer_huge_read(guest, count, size):
    """A read into `count` buffers that are all the same memory. Returns its status's place."""
    header, status, table = SPARE - 32, SPARE - 16, SPARE - MIB
    guest.memory.write(header, blk.header(blk.IN))
    guest.memory.write(status, b"\xee")
    links = [descriptor(SPARE, size, WRITE | NEXT, index + 2) for index in range(count)]
    chain = [descriptor(header, 16, NEXT, 1), *links, descriptor(status, 1, WRITE)]
    guest.memory.write(table, b"".join(chain))
    guest.memory.write(guest.ring.table, descriptor(table, 16 * len(chain), INDIRECT))
    guest.ring.offer(0)
    return status


def empty_volume(rig):
    store = rig.call("bdev_lvol_create_lvstore", bdev_name=(base := rig.bdev()), lvs_name=base)
    return rig.call(
        "bdev_lvol_create", uuid=store, lvol_name="big", size_in_mib=8192, thin_provision=True
    )


def test_lengths_that_add_up_beyond_32_bits_fail_the_request(rig):
    guest = rig.guest("blk", empty_volume(rig))
    status = offer_huge_read(guest, 17, 256 * MIB)
    wait_until(lambda: guest.ring.used_index == 1)
    assert guest.memory.read(status, 1) == bytes([blk.IOERR])


def test_huge_read_of_unmapped_space_takes_turns_with_other_requests(rig):
    """The later request is on the same ring, so the order of the answers needs no clock."""
    guest = rig.guest("blk", empty_volume(rig))
    guest.memory.write(SPARE, noise(MIB))
    guest.enable_ring(0, False)
    status = offer_huge_read(guest, 256, MIB)
    (later, *_) = guest.begin_read(0, 512).chain.slots
    guest.enable_ring(0)
    wait_until(lambda: guest.ring.used_index == 2)
    assert struct.unpack("<4I", guest.memory.read(guest.ring.used + 4, 16))[::2] == (later, 0)
    assert guest.memory.read(status, 1) + guest.memory.read(SPARE, MIB) == bytes(1 + MIB)


@pytest.mark.parametrize("count", [1022, 1023])
def test_chain_may_have_1024_descriptors(rig, count):
    guest = rig.guest()
    status = offer_huge_read(guest, count, 512)
    if count + 2 > 1024:
        assert "more than 1024" in await_error(rig, guest.path.name)
    else:
        wait_until(lambda: guest.memory.read(status, 1) == b"\0")


@pytest.mark.parametrize("leaf", ["malloc", "uring", "thin-aio", "nvme"])
@pytest.mark.parametrize("op", ["read", "write"])
def test_data_in_a_memory_file_that_shrinks_stops_its_device(rig, op, leaf):
    guest = rig.guest("blk", rig.bdev(leaf))
    region = guest.memory.regions[1]
    guest.enable_ring(0, False)
    # Misaligned, so that the daemon touches it and not only the kernel.
    where = Framing(data_at=region.address + 1)
    guest.begin_read(0, 4096, framing=where) if op == "read" else guest.begin_write(
        0, noise(4096), framing=where
    )
    os.ftruncate(region.fd, 0)
    with suppress(ConnectionError):
        guest.enable_ring(0)
    assert is_dropped_for_shrinking(rig, guest)
    assert is_replaceable(rig, guest)


@pytest.mark.parametrize(
    "pages", ["ordinary", pytest.param("huge", marks=pytest.mark.hugepage_pool)]
)
def test_rings_in_a_memory_file_that_shrinks_stop_their_device(request, rig, kind, pages):
    if pages == "huge":
        request.getfixturevalue("hugepages")
    region = Region(0, 2 * MIB, flags=os.MFD_HUGETLB if pages == "huge" else 0)
    guest = rig.guest(kind, memory=Memory([region]))
    assert round_trips(guest)
    os.ftruncate(region.fd, 0)
    guest.ring.kick()
    assert is_dropped_for_shrinking(rig, guest)
    assert is_replaceable(rig, guest)


@pytest.mark.parametrize("file", ["in-flight", "log"])
def test_record_that_shrinks_stops_its_device(rig, kind, file):
    guest = rig.guest(kind, start=False)
    # The target's own region is sealed, so a front end must bring another.
    description, sealed = guest.inflight
    with pytest.raises(PermissionError):
        os.ftruncate(sealed, 0)
    unsealed = Region(0, os.fstat(sealed).st_size)
    guest.link.tell(Message.SET_INFLIGHT_FD, description, [unsealed.fd])
    guest.start()
    guest.start_logging()
    assert round_trips(guest)
    os.ftruncate(unsealed.fd if file == "in-flight" else guest.log.fd, 0)
    guest.begin_read(0, 512)
    assert is_dropped_for_shrinking(rig, guest)
    unsealed.close()
    assert is_replaceable(rig, guest)


def test_scribbled_in_flight_region_harms_only_its_owner(rig, kind):
    guest = rig.guest(kind)
    assert round_trips(guest)
    size, dice = os.fstat(guest.inflight[1]).st_size, random.Random(1)
    for keep in (0, 8, 64):
        guest.link.close()
        os.pwrite(guest.inflight[1], dice.randbytes(size - keep), keep)
        guest.recover()
    assert is_replaceable(rig, guest)


@pytest.mark.parametrize("blocks", [False, True], ids=["full", "full and blocking"])
def test_call_descriptor_that_takes_no_more(rig, neighbour, kind, blocks):
    guest = rig.guest(kind, without=1 << 29)
    assert round_trips(guest)
    # Stopped, so that no late call comes between emptying the counter and filling it.
    guest.enable_ring(guest.first_request_queue, False)
    with suppress(BlockingIOError):
        os.eventfd_read(guest.ring.call_fd)
    os.eventfd_write(guest.ring.call_fd, FULL_EVENTFD)
    os.set_blocking(guest.ring.call_fd, blocks)
    read = guest.begin_read(0, 512)
    guest.enable_ring(guest.first_request_queue)
    wait_until(read.is_done)
    assert neighbour.goes_on()
    if blocks:
        assert "call descriptor" in await_error(rig, guest.path.name)
    assert is_replaceable(rig, guest)


def test_error_descriptor_that_blocks_holds_up_no_deletion(rig):
    guest = rig.guest()
    os.eventfd_write(guest.ring.error_fd, FULL_EVENTFD)
    os.set_blocking(guest.ring.error_fd, True)
    guest.ring.offer(128)
    await_error(rig, guest.path.name)
    rig.detach(guest)


def test_peer_that_stops_reading_is_dropped(rig, neighbour):
    guest = rig.guest()
    with pytest.raises(ConnectionError):
        while True:
            guest.link.socket.sendall(frame(Message.GET_FEATURES) * 1000)
    assert "does not read" in await_error(rig, guest.path.name)
    assert is_replaceable(rig, guest)


def test_peer_that_reads_none_of_our_requests_holds_up_no_resize(rig):
    name = rig.bdev("null")
    guest = rig.guest("blk", name)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        guest.link.tell(Message.SET_BACKEND_REQ_FD, fds=[theirs.fileno()])
        with suppress(BlockingIOError):
            while theirs.send(bytes(4096), socket.MSG_DONTWAIT):
                pass
        theirs.setblocking(True)
        rig.call("bdev_null_resize", name=name, new_size=64)
    assert guest.geometry()[0] == 64 * MIB


def test_half_a_message_with_descriptors_stalls_nobody_and_leaks_none(rig, neighbour):
    controller = rig.serve()
    link, before = Connection(rig.socket(controller)), rig.descriptor_count()
    with ExitStack() as stack:
        stack.callback(link.close)
        stack.callback(os.close, fd := os.eventfd(0))
        message = frame(Message.SET_MEM_TABLE, u64(8) + bytes(256))
        link.send(message[:5], [fd] * 8)
        assert neighbour.goes_on()
        link.send(message[5:6], [fd] * 200)
        assert "more than 8" in await_error(rig, controller)
    wait_until(lambda: rig.descriptor_count() <= before)


def test_guest_may_have_256_regions(rig):
    guest, page = rig.guest(), Region(8 * GIB, PAGE)
    with pytest.raises(ConnectionError):
        for count in itertools.count(len(guest.memory.regions)):  # noqa: B007
            page.address += PAGE
            guest.plug(page)
    page.close()
    assert count == 256 and "256 memory regions" in await_error(rig, guest.path.name)


def test_guest_cannot_use_up_the_address_space(rig):
    guest, region = rig.guest(), Region(0, TIB)
    with pytest.raises(ConnectionError):
        for count in itertools.count():  # noqa: B007
            region.address += TIB
            guest.plug(region)
    region.close()
    assert count == 7 and "8 TiB" in await_error(rig, guest.path.name)


def test_controller_may_have_128_request_queues(rig, kind):
    guest = rig.guest(kind, queues=128, ring_size=4)
    assert round_trips(guest, queue=127)
    with pytest.raises(ConnectionError):
        guest.start_ring(guest.first_request_queue + 128)
    assert "fewer queues" in await_error(rig, guest.path.name)
    guest.close()


def test_peer_cannot_flood_the_log(rig):
    controller, other = rig.serve(), rig.serve()
    for name in [controller] * 500 + [other]:
        link = Connection(rig.socket(name))
        link.send(frame(999))
        assert link.await_hang_up()
        link.close()
    assert "message 999" in await_error(rig, other)
    # Each visit would make three lines, and the allowance grows by one a second.
    assert rig.log().count(f"{controller}: ") < 500
    assert "too many messages" in rig.log()


@pytest.mark.parametrize("excess", [0, 1])
def test_rpc_request_may_have_1_mib_and_32_levels(rig, excess):
    short = rpc_request(id=1)
    long = short[:-1].ljust(MIB - 1 + excess) + b"}"
    deep = rpc_request(id=json.loads("[" * (31 + excess) + "]" * (31 + excess)))
    for text, limit in ((long, "1048576 bytes"), (deep, "32 levels")):
        with socket.socket(socket.AF_UNIX) as client, client.makefile("rb") as replies:
            client.settimeout(DEADLINE_S)
            client.connect(str(rig.client.rpc_socket))
            with suppress(BrokenPipeError):
                client.sendall(text)
            reply = json.loads(replies.readline())
        assert limit in reply["error"]["message"] if excess else "result" in reply


def test_rpc_takes_256_clients(start):
    def is_served(client):
        with suppress(BrokenPipeError):
            client.sendall(rpc_request(id=1))
        with client.makefile("rb") as replies:
            return "result" in json.loads(replies.readline())

    def connect():
        client = clients.enter_context(socket.socket(socket.AF_UNIX))
        client.settimeout(DEADLINE_S)
        client.connect(str(rig.client.rpc_socket))
        return client

    rig = start()
    with ExitStack() as clients:
        # The connection that saw the daemon start may not be counted out yet.
        for _ in range(256):
            wait_until(lambda: is_served(connect()))
        assert not is_served(connect())
    with ExitStack() as clients:
        wait_until(lambda: is_served(connect()))
