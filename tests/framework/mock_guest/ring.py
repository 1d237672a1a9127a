"""The driver's side of a split virtqueue (virtio 1.2, 2.7).

It kicks only when the ring asks for it and sleeps until it is called, so a wake-up that the
target loses in either direction ends in a time-out.
"""

import os
import select
import struct
import threading
from dataclasses import dataclass

from .memory import PAGE
from .protocol import DEADLINE_S

NEXT, WRITE, INDIRECT = 1, 2, 4
NO_INTERRUPT = NO_NOTIFY = 1
POISON = b"\xee"


@dataclass(frozen=True)
class Framing:
    """How a request's bytes are laid out in memory and cut into descriptors."""

    merged: bool = False  # Headers share a buffer with the data.
    piece_bytes: int | None = None  # Every buffer is scattered in pieces of this size.
    skew: int = 0  # Every buffer starts this far past an aligned address.
    empties: bool = False  # An empty descriptor precedes each real one.
    direct: int | None = None  # The descriptors after this many go in an indirect table.
    data_at: int | None = None
    header_at: int | None = None
    table_at: int | None = None


PLAIN = Framing()


@dataclass
class Chain:
    slots: list[int]
    writable: list[tuple[int, int]]
    used_bytes: int | None = None


def descriptor(address, size, flags=0, following=0):
    return struct.pack("<QIHH", address, size, flags, following)


def fence():
    # Taking a lock is the one full barrier that Python offers.
    with threading.Lock():
        pass


class Ring:
    def __init__(self, memory, size, event_idx, base=0):
        self.memory, self.size, self.event_idx = memory, size, event_idx
        self.table = memory.allocate(16 * size)
        self.kick_fd, self.call_fd, self.error_fd = (os.eventfd(0, os.EFD_NONBLOCK) for _ in "kce")
        self.next_avail = self.next_used = base
        # The base that was last sent to a target or came from one.
        self.told_base = None
        self.kicks = 0
        self._free = list(range(size))
        self._out = {}
        self._lay_out(base)

    def _allocate_areas(self):
        self.avail = self.memory.allocate(6 + 2 * self.size)
        self.used = self.memory.allocate(6 + 8 * self.size)

    def _lay_out(self, base):
        self._allocate_areas()
        self.used_event = self.avail + 4 + 2 * self.size
        self.avail_event = self.used + 4 + 8 * self.size
        for address in (self.avail + 2, self.used + 2, self.used_event, self.avail_event):
            self.memory.store16(address, base)

    def base_at(self, index):
        """As vhost-user has it."""
        return index

    @property
    def base_after_crash(self):
        """All that QEMU knows."""
        return self.used_index

    @property
    def written_by_device(self):
        return [(self.used, 6 + 8 * self.size)]

    def _place(self, parts, flags, framing):
        """Copy one direction's parts to guest memory, and list their buffers."""
        buffers = []
        for part in [b"".join(parts)] if framing.merged else parts:
            step = framing.piece_bytes or max(len(part), 1)
            for piece in (part[at : at + step] for at in range(0, len(part), step)):
                is_data, is_header = len(piece) >= 512, not flags and not buffers
                address = framing.data_at if is_data else framing.header_at if is_header else None
                if address is None:
                    room = len(piece) + framing.skew
                    address = self.memory.allocate(room, 512 if is_data else 16) + framing.skew
                self.memory.write(address, piece)
                if framing.empties:
                    buffers.append((address, 0, flags))
                buffers.append((address, len(piece), flags))
        return buffers

    def _link(self, table, slots, buffers):
        for slot, following, (address, size, flags) in zip(
            slots, [*slots[1:], None], buffers, strict=True
        ):
            link = (flags, 0) if following is None else (flags | NEXT, following)
            self.memory.write(table + 16 * slot, descriptor(address, size, *link))

    def _buffers(self, readable, writable_sizes, framing):
        """All of a chain's buffers, and the ranges of the writable ones."""
        writable = self._place([POISON * size for size in writable_sizes], WRITE, framing)
        return self._place(readable, 0, framing) + writable, [buffer[:2] for buffer in writable]

    def submit(self, readable, writable_sizes, framing=PLAIN):
        """Offer a chain of these byte strings, then room of these sizes."""
        buffers, writable = self._buffers(readable, writable_sizes, framing)
        if framing.direct is not None:
            buffers, rest = buffers[: framing.direct], buffers[framing.direct :]
            table = framing.table_at or self.memory.allocate(16 * len(rest))
            # Backwards after the first, so that only following the links finds the order.
            self._link(table, [0, *range(len(rest) - 1, 0, -1)], rest)
            buffers.append((table, 16 * len(rest), INDIRECT))
        slots = [self._free.pop() for _ in buffers]
        self._link(self.table, slots, buffers)
        chain = self._out[slots[0]] = Chain(slots, writable)
        self.offer(slots[0])
        return chain

    def offer(self, head):
        """Make a head available, and kick if the device wants it (2.7.10)."""
        old = self.next_avail
        self.memory.store16(self.avail + 4 + 2 * (old % self.size), head)
        self.next_avail = (old + 1) & 0xFFFF
        self.memory.store16(self.avail + 2, self.next_avail)
        fence()
        if self.wants_kick_for(old):
            self.kick()

    def wants_kick_for(self, index):
        if self.event_idx:
            return self.memory.load16(self.avail_event) == index
        return not self.memory.load16(self.used) & NO_NOTIFY

    def kick(self):
        self.kicks += 1
        os.eventfd_write(self.kick_fd, 1)

    @property
    def used_index(self):
        return self.memory.load16(self.used + 2)

    def reap(self):
        """Take back what the device has used. Returns whether there was anything."""
        start = self.next_used
        while self.next_used != self.used_index:
            entry = self.memory.read(self.used + 4 + 8 * (self.next_used % self.size), 8)
            self._take_back(*struct.unpack("<II", entry))
            self.next_used = (self.next_used + 1) & 0xFFFF
        return self.next_used != start

    def _take_back(self, head, used_bytes):
        assert head in self._out, f"descriptor {head} came back but was not out"
        chain = self._out.pop(head)
        chain.used_bytes = used_bytes
        self._free += chain.slots
        return chain

    def ask_for_call(self):
        self.memory.store16(self.used_event, self.next_used)

    def is_done(self, chain):
        self.reap()
        return chain.used_bytes is not None

    def wait(self, chain):
        """Sleep until the chain is used. Returns the contents of its writable buffers."""
        while not self.is_done(chain):
            self.ask_for_call()
            fence()
            if not self.reap():
                assert is_signalled(self.call_fd, DEADLINE_S), "the device never called"
        return b"".join(self.memory.read(*buffer) for buffer in chain.writable)

    def close(self):
        for fd in (self.kick_fd, self.call_fd, self.error_fd):
            os.close(fd)


class LegacyRing(Ring):
    """One block of pages, in which the used ring starts a page of its own (2.7.2)."""

    def _allocate_areas(self):
        used_offset = -(-(18 * self.size + 6) // PAGE) * PAGE
        self.table = self.memory.allocate(used_offset + 6 + 8 * self.size, PAGE)
        self.avail, self.used = self.table + 16 * self.size, self.table + used_offset


def is_signalled(eventfd, timeout_s=0):
    """Whether an eventfd fires in time. It is cleared."""
    poller = select.poll()
    poller.register(eventfd, select.POLLIN)
    return bool(poller.poll(timeout_s * 1000) and os.eventfd_read(eventfd))
