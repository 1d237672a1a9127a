"""Guest RAM: memfd regions that the target maps too, addressed as a guest addresses them."""

import mmap
import os
import struct

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
PAGE = 4 * KIB
# Where the front end claims to have mapped guest address 0. Rings are named by such addresses.
USER_BASE = 0x7000_0000_0000
MEMFD_NAME = "mock-guest"


class Region:
    """`size` bytes of guest memory, `offset` bytes into a file of their own."""

    def __init__(self, address, size, offset=0, *, file_size=None, flags=0):
        self.address, self.size, self.offset = address, size, offset
        self.fd = os.memfd_create(MEMFD_NAME, os.MFD_CLOEXEC | flags)
        os.ftruncate(self.fd, file_size or offset + size)
        self.map = mmap.mmap(self.fd, 0)

    @property
    def end(self):
        return self.address + self.size

    def describe(self):
        return struct.pack("=4Q", self.address, self.size, USER_BASE + self.address, self.offset)

    def close(self):
        self.map.close()
        os.close(self.fd)


class Memory:
    """Buffers come from the first region and are never reused.

    By default four small regions follow. They touch in guest addresses only, at the `seams`.
    """

    def __init__(self, regions=None):
        self.regions = regions or [
            Region(0, GIB),
            *(Region(4 * GIB + index * MIB, MIB, index * PAGE) for index in range(4)),
        ]
        self.seams = [region.address for region in self.regions[2:]]
        self._free = self.regions[0].address + PAGE

    def allocate(self, size, align=16):
        address = -(-self._free // align) * align
        self._free = address + size + 1
        assert self._free <= self.regions[0].end, "the mock guest is out of memory"
        return address

    def _locate(self, address):
        for region in self.regions:
            if region.address <= address < region.end:
                return region, region.offset + address - region.address
        raise AssertionError(f"the mock guest has no memory at {address:#x}")

    def read(self, address, size):
        if not size:
            return b""
        region, at = self._locate(address)
        count = min(size, region.end - address)
        return region.map[at : at + count] + self.read(address + count, size - count)

    def write(self, address, data):
        if not data:
            return
        region, at = self._locate(address)
        count = region.end - address
        if len(data) > count:
            self.write(region.end, data[count:])
            data = data[:count]
        region.map[at : at + len(data)] = data

    def _word(self, address, code="H"):
        # A typed view moves all bytes at once, which a ring index needs and `struct` does not do.
        region, at = self._locate(address)
        return memoryview(region.map)[at : at + struct.calcsize(code)].cast(code)

    def load16(self, address):
        return self._word(address)[0]

    def load32(self, address):
        return self._word(address, "I")[0]

    def store16(self, address, value):
        self._word(address)[0] = value & 0xFFFF

    def close(self):
        for region in self.regions:
            region.close()
