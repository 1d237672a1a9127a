"""What QEMU does for any vhost-user device: negotiate, share memory, start and stop rings."""

import os
import socket
import struct
from collections.abc import Callable
from dataclasses import dataclass

from . import protocol
from .memory import PAGE, USER_BASE, Memory, Region
from .packed_ring import PackedRing
from .protocol import Connection, Message, state, u64
from .ring import PLAIN, Chain, LegacyRing, Ring

PROTOCOL_FEATURES = protocol.P_MQ | protocol.P_REPLY_ACK | protocol.P_CONFIG | protocol.P_MEM_SLOTS
PROTOCOL_FEATURES |= protocol.P_LOG | protocol.P_BACKEND_REQ | protocol.P_INFLIGHT


class DiskError(Exception):
    """A request failed. The arguments are the device's account of it."""


@dataclass
class Pending:
    """A request that is out."""

    ring: Ring
    chain: Chain
    decode: Callable

    def is_done(self):
        return self.ring.is_done(self.chain)

    def result(self):
        return self.decode(self.ring.wait(self.chain), self.chain.used_bytes)


class Device:
    """Subclasses add `begin_read`, `begin_write`, `flush`, `discard`, `write_zeroes`, `serial`."""

    first_request_queue = 0

    def __init__(self, path, *, queues=1, ring_size=128, without=0, memory=None, start=True):
        """Connect, and accept every feature that is offered and not in `without`."""
        self.path, self.queue_count, self.ring_size = path, queues, ring_size
        self.memory = memory or Memory()
        self.rings = {}
        self.inflight = self.log = None
        self._without = without | protocol.F_LOG_ALL
        self.connect()
        if start:
            self.start()

    def connect(self, *, keep_inflight=False):
        link = self.link = Connection(self.path)
        self.features = link.ask_number(Message.GET_FEATURES) & ~self._without
        if self.features & protocol.F_PROTOCOL:
            agreed = link.ask_number(Message.GET_PROTOCOL_FEATURES) & PROTOCOL_FEATURES
            link.tell(Message.SET_PROTOCOL_FEATURES, u64(agreed))
            link.acknowledged = bool(agreed & protocol.P_REPLY_ACK)
            assert link.ask_number(Message.GET_QUEUE_NUM) >= self.queue_count
        link.tell(Message.SET_OWNER)
        link.tell(Message.SET_FEATURES, u64(self.features))
        self.send_memory_table()
        self.share_inflight(keep=keep_inflight)

    def share_inflight(self, *, keep, ring_size=None):
        """Give the target the in-flight region, which is a new one after a reset."""
        if not self.features & protocol.F_PROTOCOL:
            return
        if not keep:
            self._drop_inflight()
            queues = self.first_request_queue + self.queue_count
            request = struct.pack("=QQHH4x", 0, 0, queues, ring_size or self.ring_size)
            self.inflight = self.link.ask_descriptor(Message.GET_INFLIGHT_FD, request)
        description, fd = self.inflight
        self.link.tell(Message.SET_INFLIGHT_FD, description, [fd])

    def _drop_inflight(self):
        if self.inflight:
            os.close(self.inflight[1])
        self.inflight = None

    def start_logging(self):
        """Begin a migration."""
        size = -(-max(region.end for region in self.memory.regions) // (64 * PAGE)) * 8
        self.log = Region(0, size)
        self.link.ask(Message.SET_LOG_BASE, u64(size) + u64(0), [self.log.fd])
        self.link.tell(Message.SET_FEATURES, u64(self.features | protocol.F_LOG_ALL))
        self.await_queues()

    def take_dirty_pages(self):
        """The addresses of the logged pages. The target must be at rest."""
        bits, pages = int.from_bytes(self.log.map, "little"), set()
        self.log.map[:] = bytes(self.log.size)
        while bits:
            pages.add((bits.bit_length() - 1) * PAGE)
            bits ^= 1 << bits.bit_length() - 1
        return pages

    def open_channel(self):
        """The socket on which the target sends its own requests."""
        ours, theirs = socket.socketpair()
        with theirs:
            self.link.tell(Message.SET_BACKEND_REQ_FD, fds=[theirs.fileno()])
        ours.settimeout(protocol.DEADLINE_S)
        return ours

    def send_memory_table(self):
        regions = self.memory.regions
        table = u64(len(regions)) + b"".join(region.describe() for region in regions)
        self.link.tell(Message.SET_MEM_TABLE, table, [region.fd for region in regions])

    def plug(self, region):
        self.link.tell(Message.ADD_MEM_REG, u64(0) + region.describe(), [region.fd])

    def unplug(self, region):
        self.link.tell(Message.REM_MEM_REG, u64(0) + region.describe())

    def start(self):
        for index in range(self.first_request_queue + self.queue_count):
            self.start_ring(index)

    def start_ring(self, index, *, base=0, enable=True):
        """Start a new, empty ring."""
        if index in self.rings:
            self.rings[index].close()
        event_idx = bool(self.features & protocol.F_EVENT_IDX)
        split = Ring if self.features & protocol.F_VERSION_1 else LegacyRing
        driver = PackedRing if self.features & protocol.F_PACKED else split
        ring = self.rings[index] = driver(self.memory, self.ring_size, event_idx, base)
        self.resume_ring(index, ring.base_at(base), enable=enable)
        return ring

    def resume_ring(self, index, base, *, enable=True):
        """Hand over a ring as it stands in memory."""
        ring, tell = self.rings[index], self.link.tell
        ring.told_base = base
        places = (USER_BASE + address for address in (ring.table, ring.used, ring.avail))
        tell(Message.SET_VRING_NUM, state(index, ring.size))
        tell(Message.SET_VRING_BASE, state(index, base))
        tell(Message.SET_VRING_ADDR, struct.pack("=II4Q", index, 0, *places, 0))
        tell(Message.SET_VRING_ERR, u64(index), [ring.error_fd])
        tell(Message.SET_VRING_KICK, u64(index), [ring.kick_fd])
        tell(Message.SET_VRING_CALL, u64(index), [ring.call_fd])
        if enable and self.features & protocol.F_PROTOCOL:
            self.enable_ring(index)
        self.await_queues()

    def await_queues(self):
        """The target starts queues after it has answered a message, and before it reads another."""
        self.link.ask_number(Message.GET_FEATURES)

    def enable_ring(self, index, enabled=True):
        self.link.tell(Message.SET_VRING_ENABLE, state(index, enabled))

    def stop_ring(self, index):
        """Returns the index of the first request that the target has not taken."""
        got, base = struct.unpack("=II", self.link.ask(Message.GET_VRING_BASE, state(index, 0)))
        assert got == index
        if index in self.rings:
            self.rings[index].told_base = base
        return base

    def reset(self):
        for index in self.rings:
            self.stop_ring(index)
        self.link.tell(Message.SET_FEATURES, u64(self.features))
        self.share_inflight(keep=False)
        self.start()

    def reconnect(self):
        self.link.close()
        self.connect()
        self.start()

    def recover(self, *, keep_inflight=True):
        """Connect to a dead target's successor. It knows no more of the rings than QEMU."""
        self.link.close()
        self.connect(keep_inflight=keep_inflight)
        for index, ring in self.rings.items():
            self.resume_ring(index, ring.base_after_crash)

    @property
    def ring(self):
        """The first request queue."""
        return self.rings[self.first_request_queue]

    def submit(self, readable, writable_sizes, decode, framing=PLAIN, queue=0):
        ring = self.rings[self.first_request_queue + queue]
        return Pending(ring, ring.submit(readable, writable_sizes, framing), decode)

    def read(self, offset, size, **how):
        return self.begin_read(offset, size, **how).result()

    def write(self, offset, data, **how):
        self.begin_write(offset, data, **how).result()

    def close(self):
        self.link.close()
        self._drop_inflight()
        if self.log:
            self.log.close()
            self.log = None
        if self.memory:
            for ring in self.rings.values():
                ring.close()
            self.memory.close()
            self.memory = None
