"""The driver's side of a packed virtqueue (virtio 1.2, 2.8), as strict about wake-ups as the split.

Places are counts of slots that never wrap.
"""

import struct

from .ring import INDIRECT, NEXT, PLAIN, WRITE, Chain, Ring, fence

AVAIL, USED, WRAP = 1 << 7, 1 << 15, 1 << 15
ENABLE, DISABLE, DESC = 0, 1, 2


class PackedRing(Ring):
    """`avail` is the driver's event structure, and `used` the device's."""

    def _lay_out(self, base):
        self.avail, self.used = self.memory.allocate(4), self.memory.allocate(4)
        for count in range(base - self.size, base):
            self.memory.store16(self.slot(count) + 14, self.used_flags(count))
        self.ask_for_call()

    def slot(self, count):
        return self.table + 16 * (count % self.size)

    def position(self, count):
        return count % self.size | (0 if count // self.size % 2 else WRAP)

    def used_flags(self, count):
        return AVAIL | USED if self.position(count) & WRAP else 0

    def base_at(self, count):
        return self.position(count) * 0x10001

    @property
    def base_after_crash(self):
        return self.told_base

    @property
    def written_by_device(self):
        return [(self.table, 16 * self.size), (self.used, 4)]

    def submit(self, readable, writable_sizes, framing=PLAIN):
        buffers, writable = self._buffers(readable, writable_sizes, framing)
        if framing.direct is not None:
            # A packed chain is direct or indirect as a whole.
            table = framing.table_at or self.memory.allocate(16 * len(buffers))
            listed = (struct.pack("<QIHH", at, size, 0, flags) for at, size, flags in buffers)
            self.memory.write(table, b"".join(listed))
            buffers = [(table, 16 * len(buffers), INDIRECT)]
        ids = [self._free.pop() for _ in buffers]
        chain = self._out[ids[0]] = Chain(ids, writable)
        places = range(self.next_avail, self.next_avail + len(buffers))
        # Backwards, so that the first descriptor's flags come last. Only the last has the id.
        for count, (address, size, flags) in reversed(list(zip(places, buffers, strict=True))):
            number, more = (ids[0], 0) if count == places[-1] else (0xDEAD, NEXT)
            self.memory.write(self.slot(count), struct.pack("<QIH", address, size, number))
            self.memory.store16(self.slot(count) + 14, flags | more | self.used_flags(count) ^ USED)
        self.next_avail = places.stop
        fence()
        if any(map(self.wants_kick_for, places)):
            self.kick()
        return chain

    def wants_kick_for(self, index):
        event = self.memory.load32(self.used)
        if event >> 16 == DESC:
            assert self.event_idx
            return event & 0xFFFF == self.position(index)
        return event >> 16 == ENABLE

    def ask_for_call(self):
        self.memory.store16(self.avail, self.position(self.next_used))
        self.memory.store16(self.avail + 2, DESC if self.event_idx else ENABLE)

    def reap(self):
        start = self.next_used
        while True:
            slot = self.slot(self.next_used)
            flags = self.memory.load16(slot + 14)
            if flags & (AVAIL | USED) != self.used_flags(self.next_used):
                return self.next_used != start
            used_bytes, number = struct.unpack("<IH", self.memory.read(slot + 8, 6))
            self.next_used += len(self._take_back(number, used_bytes if flags & WRITE else 0).slots)
