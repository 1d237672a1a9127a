"""Reads the requests that a vhost-user front end has in its split rings.

The recorder takes the place of a target's socket and relays every message. It learns from them
where the front end's memory and rings are, and never writes to either.
"""

import mmap
import os
import select
import socket
import struct
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import NamedTuple

from ..framework.mock_guest.protocol import Message

NEXT, WRITE, INDIRECT = 1, 2, 4
_HEADER, _REGION = struct.Struct("<III"), struct.Struct("<QQQQ")


class Region(NamedTuple):
    guest_address: int
    host_address: int
    memory: memoryview

    @classmethod
    def map(cls, file, guest_address, size, host_address, offset):
        whole = memoryview(mmap.mmap(file, 0, prot=mmap.PROT_READ))
        return cls(guest_address, host_address, whole[offset:][:size])


class Descriptor(NamedTuple):
    address: int
    length: int
    flags: int
    next: int


class Ring(NamedTuple):
    """Its size, and the guest addresses of its parts."""

    size: int
    descriptors: int
    used: int
    avail: int


@dataclass(frozen=True)
class Request:
    head: int
    in_ring: Descriptor
    chain: list[Descriptor]
    header: bytes


class RingRecorder(ExitStack):
    """Stands before the target's socket at `path`, for one front end at a time."""

    def __init__(self, path):
        super().__init__()
        self.features, self.has_inflight_region = 0, False
        self.regions, self.rings, self._sizes = [], {}, {}
        hidden = path.rename(path.with_suffix(".real"))
        self.callback(hidden.rename, path)
        listener = self.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(path))
        path.chmod(0o666)
        listener.listen()
        self._stop, stopper = socket.socketpair()
        self.enter_context(self._stop)
        relay = threading.Thread(target=self._serve, args=(listener, hidden))
        relay.start()
        self.callback(relay.join)
        self.enter_context(stopper)

    def pending(self, ring):
        """The requests in flight, oldest first, if the target completes them in that order.

        A request that completes meanwhile frees its descriptors, so then this returns none.
        """
        first, end = self._word(ring.used + 2), self._word(ring.avail + 2)
        positions = range(first, first + (end - first) % 2**16)
        heads = [self._word(ring.avail + 4 + 2 * (it % ring.size)) for it in positions]
        with suppress(LookupError):
            requests = [self._request(ring, head) for head in heads]
            if self._word(ring.used + 2) == first:
                return requests
        return []

    def asks_for_a_call(self, ring):
        """Whether EVENT_IDX has the target call for the next completion."""
        return self._word(ring.avail + 4 + 2 * ring.size) == self._word(ring.used + 2)

    def _request(self, ring, head):
        in_ring = self._descriptor(ring.descriptors, head)
        table, first = (
            (in_ring.address, 0) if in_ring.flags & INDIRECT else (ring.descriptors, head)
        )
        chain = [self._descriptor(table, first)]
        while chain[-1].flags & NEXT and len(chain) < ring.size:
            chain.append(self._descriptor(table, chain[-1].next))
        return Request(head, in_ring, chain, self._read(chain[0].address, chain[0].length))

    def _descriptor(self, table, index):
        return Descriptor(*struct.unpack("<QIHH", self._read(table + 16 * index, 16)))

    def _word(self, address):
        return int.from_bytes(self._read(address, 2), "little")

    def _read(self, address, length):
        for start, _, memory in self.regions:
            if start <= address <= start + len(memory) - length:
                return bytes(memory[address - start :][:length])
        raise LookupError(f"{address:#x} is not in guest memory")

    def _guest_address(self, host_address):
        for guest_start, host_start, memory in self.regions:
            if 0 <= host_address - host_start < len(memory):
                return guest_start + host_address - host_start
        raise LookupError(f"{host_address:#x} is not in shared memory")

    def _serve(self, listener, path):
        # If this thread fails, a front end must be refused, or QEMU would wait for ever.
        with listener:
            while self._stop not in select.select([listener, self._stop], [], [])[0]:
                with suppress(ConnectionError):
                    self._relay(listener, path)

    def _relay(self, listener, path):
        with listener.accept()[0] as front_end, socket.socket(socket.AF_UNIX) as target:
            target.connect(str(path))
            peers = {front_end: target, target: front_end}
            while self._stop not in (ready := select.select([*peers, self._stop], [], [])[0]):
                source = ready[0]
                header, files, _, _ = socket.recv_fds(source, _HEADER.size, 8)
                if not header:
                    return
                request, _, size = _HEADER.unpack(header)
                payload = source.recv(size, socket.MSG_WAITALL) if size else b""
                if source is front_end:
                    self._note(request, payload, files)
                socket.send_fds(peers[source], [header + payload], files)
                for file in files:
                    os.close(file)

    def _note(self, request, payload, files):
        if request == Message.SET_FEATURES:
            (self.features,) = struct.unpack("<Q", payload)
        elif request == Message.SET_INFLIGHT_FD:
            self.has_inflight_region = True
        elif request == Message.SET_MEM_TABLE:
            entries = zip(files, _REGION.iter_unpack(payload[8:]), strict=False)
            self.regions = [Region.map(file, *entry) for file, entry in entries]
        elif request == Message.ADD_MEM_REG:
            self.regions = [*self.regions, Region.map(*files, *_REGION.unpack_from(payload, 8))]
        elif request == Message.REM_MEM_REG:
            start, size, _, _ = _REGION.unpack_from(payload, 8)
            self.regions = [
                it for it in self.regions if (it.guest_address, len(it.memory)) != (start, size)
            ]
        elif request == Message.SET_VRING_NUM:
            index, self._sizes[index] = struct.unpack("<II", payload)
        elif request == Message.SET_VRING_ADDR:
            index, _, *addresses, _ = struct.unpack("<IIQQQQ", payload)
            self.rings[index] = Ring(self._sizes[index], *map(self._guest_address, addresses))
