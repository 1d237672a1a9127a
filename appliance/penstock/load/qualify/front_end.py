"""As much of QEMU and a guest's driver as it takes to send requests to a vhost-user disk.

It has one split virtqueue, which carries one batch at a time. Data is scattered over several
buffers, as a guest's pages are, so that the drive gets PRP lists and SGLs.
"""

import itertools
import mmap
import os
import random
import select
import socket
import struct
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from penstock.errors import PenstockError
from penstock.load.qualify.requests import Blk, Request, Scsi
from penstock.util.units import KIB, MIB

BATCH_REQUESTS = 64
BATCH_BYTES = 2 * MIB
# This leaves the driver time to give up on a command, reset the drive and try again.
TIMEOUT_S = 300

_PAGE_BYTES = 4 * KIB
_MOST_BUFFERS = 4
_RING_SIZE = 512
_TABLE, _AVAILABLE, _USED, _BUFFERS = 0, 8 * KIB, 12 * KIB, 20 * KIB
_MEMORY_BYTES = 8 * MIB
# vhost-user names a ring by its address in the front end's process, which can be made up.
_RING_BASE = 1 << 40
_NEXT, _DEVICE_WRITES = 1, 2
_F_VERSION_1 = 1 << 32
# Buffers are filled with this, so that a read that moves no data cannot pass.
POISON = b"\xdb"


class _Message(IntEnum):
    GET_FEATURES = 1
    SET_FEATURES = 2
    SET_OWNER = 3
    SET_MEM_TABLE = 5
    SET_VRING_NUM = 8
    SET_VRING_ADDR = 9
    SET_VRING_BASE = 10
    SET_VRING_KICK = 12
    SET_VRING_CALL = 13


@dataclass(frozen=True)
class _Chain:
    request: Request
    status: slice
    data: list[slice]


class FrontEnd:
    """A connection to one disk. The caller must close it."""

    def __init__(self, path: Path, bus: Blk | Scsi, chance: random.Random) -> None:
        self._bus, self._chance = bus, chance
        self._chains: dict[int, _Chain] = {}
        self._next_available = self._next_used = self._free = 0
        with ExitStack() as held:
            descriptors = [os.memfd_create("qualify"), os.eventfd(0), os.eventfd(0)]
            for descriptor in descriptors:
                held.callback(os.close, descriptor)
            memory_fd, self._kick, self._call = descriptors
            os.ftruncate(memory_fd, _MEMORY_BYTES)
            self._memory = held.enter_context(mmap.mmap(memory_fd, 0))
            # A typed view moves both bytes of a ring's index at once.
            self._words = held.enter_context(memoryview(self._memory).cast("H"))
            self._socket = held.enter_context(socket.socket(socket.AF_UNIX))
            self._socket.settimeout(TIMEOUT_S)
            self._socket.connect(str(path))
            self._start(memory_fd)
            self.close = held.pop_all().close

    def _start(self, memory_fd: int) -> None:
        queue, send = self._bus.request_queue, self._send
        # Of the device's own features (bits 0 to 23) we take all, and of the ring's none.
        features = self._get_features() & (_F_VERSION_1 | 0xFFFFFF)
        send(_Message.SET_OWNER, b"")
        send(_Message.SET_FEATURES, struct.pack("=Q", features))
        table = struct.pack("=5Q", 1, 0, _MEMORY_BYTES, _RING_BASE, 0)
        send(_Message.SET_MEM_TABLE, table, memory_fd)
        send(_Message.SET_VRING_NUM, struct.pack("=II", queue, _RING_SIZE))
        send(_Message.SET_VRING_BASE, struct.pack("=II", queue, 0))
        rings = (_RING_BASE + offset for offset in (_TABLE, _USED, _AVAILABLE))
        send(_Message.SET_VRING_ADDR, struct.pack("=I4x3Q8x", queue, *rings))
        send(_Message.SET_VRING_CALL, struct.pack("=Q", queue), self._call)
        send(_Message.SET_VRING_KICK, struct.pack("=Q", queue), self._kick)
        self._get_features()  # Its answer shows that the queue has started.

    def _send(self, message: _Message, payload: bytes, *descriptors: int) -> None:
        header = struct.pack("=III", message, 1, len(payload))
        socket.send_fds(self._socket, [header + payload], descriptors)

    def _get_features(self) -> int:
        self._send(_Message.GET_FEATURES, b"")
        with self._socket.makefile("rb") as replies:
            if len(reply := replies.read(20)) < 20:
                raise PenstockError("the target closed the connection")
        return int(struct.unpack("=12xQ", reply)[0])

    def prepare(self, batch: Sequence[Request]) -> None:
        """Put a batch in the ring, where the target does not see it before `publish`."""
        self._chains, self._free, index = {}, _BUFFERS, 0
        for request in batch:
            header, data = self._bus.encode(request)
            outgoing = [self._place(header), *self._scatter(data)]
            status = self._place(POISON * self._bus.status_bytes)
            room = self._scatter(
                POISON * request.size_bytes if request.operation == "read" else b""
            )
            incoming = [status, *room] if self._bus.is_status_first else [*room, status]
            self._chains[index] = _Chain(request, status, room)
            self._words[_AVAILABLE // 2 + 2 + self._next_available % _RING_SIZE] = index
            self._next_available = (self._next_available + 1) & 0xFFFF
            for buffer in (*outgoing, *incoming):
                flags = _DEVICE_WRITES * (buffer in incoming) | _NEXT * (buffer != incoming[-1])
                fields = buffer.start, buffer.stop - buffer.start, flags, index + 1
                struct.pack_into("<QIHH", self._memory, _TABLE + 16 * index, *fields)
                index += 1

    def _place(self, content: bytes, skew: int = 0) -> slice:
        start = -(-self._free // _PAGE_BYTES) * _PAGE_BYTES + skew
        self._free = start + len(content) + 1  # No buffer continues the one before it.
        self._memory[start : start + len(content)] = content
        return slice(start, start + len(content))

    def _scatter(self, data: bytes) -> list[slice]:
        """Most requests are cut at pages. The others need an SGL, or else a copy."""
        unit = self._chance.choice([_PAGE_BYTES, _PAGE_BYTES, 512])
        places = range(unit, len(data), unit)
        cuts = self._chance.sample(places, min(len(places), self._chance.randrange(_MOST_BUFFERS)))
        return [
            self._place(data[start:end], self._chance.randrange(0, _PAGE_BYTES, unit))
            for start, end in itertools.pairwise([0, *sorted(cuts), len(data)])
            if end > start
        ]

    def publish(self) -> None:
        self._words[_AVAILABLE // 2 + 1] = self._next_available
        os.eventfd_write(self._kick, 1)

    def wait(self) -> None:
        """Wait until the whole batch has completed."""
        while self._words[_USED // 2 + 1] != self._next_available:
            ready = select.select([self._call, self._socket.fileno()], [], [], TIMEOUT_S)[0]
            if self._call not in ready:
                what = "closed the connection" if ready else f"did not answer in {TIMEOUT_S} s"
                raise PenstockError(f"the target {what}")
            os.eventfd_read(self._call)

    def completed(self) -> dict[Request, bytes]:
        """The requests that have completed since the last call, each with the data that it read."""
        done = {}
        while self._next_used != self._words[_USED // 2 + 1]:
            head = self._words[_USED // 2 + 2 + 4 * (self._next_used % _RING_SIZE)]
            self._next_used = (self._next_used + 1) & 0xFFFF
            if not (chain := self._chains.pop(head, None)):
                raise PenstockError(f"the target completed request {head}, which was not in flight")
            if failure := self._bus.failure(self._memory[chain.status]):
                raise PenstockError(f"{chain.request} failed with {failure}")
            done[chain.request] = b"".join(self._memory[buffer] for buffer in chain.data)
        return done
