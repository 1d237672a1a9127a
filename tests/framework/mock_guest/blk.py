"""A virtio-blk driver (virtio 1.2, 5.2)."""

import struct

from .device import Device, DiskError
from .protocol import Message

SECTOR = 512
F_RO, F_FLUSH, F_TOPOLOGY, F_DISCARD, F_WRITE_ZEROES = (1 << n for n in (5, 9, 10, 13, 14))
IN, OUT, FLUSH, FLUSH_OUT, GET_ID, DISCARD, WRITE_ZEROES = 0, 1, 4, 5, 8, 11, 13
IOERR, UNSUPP = 1, 2


def header(kind, sector=0):
    return struct.pack("<IIQ", kind, 0, sector)


def extent(offset, size, flags=0):
    return struct.pack("<QII", offset // SECTOR, size // SECTOR, flags)


def _decode(written, used_bytes):
    if written[-1]:
        raise DiskError(written[-1])
    assert used_bytes == len(written)
    return written[:-1]


class Blk(Device):
    def config(self, offset, layout):
        size = struct.calcsize(layout)
        request = struct.pack("=III", offset, size, 0) + bytes(size)
        return struct.unpack(layout, self.link.ask(Message.GET_CONFIG, request)[12:])[0]

    def geometry(self):
        """The size and the block size, in bytes."""
        return self.config(0, "<Q") * SECTOR, self.config(20, "<I")

    def is_read_only(self):
        return bool(self.features & F_RO)

    def begin(self, kind, sector=0, data=b"", room=0, **how):
        return self.submit([header(kind, sector), data], [room, 1], _decode, **how)

    def begin_read(self, offset, size, **how):
        return self.begin(IN, offset // SECTOR, room=size, **how)

    def begin_write(self, offset, data, **how):
        return self.begin(OUT, offset // SECTOR, data, **how)

    def flush(self):
        self.begin(FLUSH).result()

    def discard(self, offset, size, **how):
        self.begin(DISCARD, data=extent(offset, size), **how).result()

    def write_zeroes(self, offset, size, unmap=False, **how):
        self.begin(WRITE_ZEROES, data=extent(offset, size, unmap), **how).result()

    def serial(self):
        return self.begin(GET_ID, room=20).result().rstrip(b"\0").decode()
