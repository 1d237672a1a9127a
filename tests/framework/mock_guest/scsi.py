"""A virtio-scsi driver (virtio 1.2, 5.6) with the disk commands that Linux uses."""

import struct
from dataclasses import dataclass
from functools import cached_property

from .device import Device, DiskError, Pending

CONTROL_QUEUE, EVENT_QUEUE = 0, 1
F_HOTPLUG, F_CHANGE = 1 << 1, 1 << 2
RESPONSE_BYTES = 108
OK, OVERRUN, BAD_TARGET, FAILURE, FUNCTION_REJECTED, INCORRECT_LUN = 0, 1, 3, 9, 11, 12
GOOD, CHECK_CONDITION, BUSY, CONFLICT = 0, 2, 8, 0x18
UNIT_ATTENTION = 6
UNIT_RESET, NEXUS_RESET, LUNS_CHANGED = (0x29, 0x03), (0x29, 0x07), (0x3F, 0x0E)
MODE_CHANGED, CAPACITY_CHANGED = (0x2A, 0x01), (0x2A, 0x09)
RESERVATIONS_PREEMPTED, RESERVATIONS_RELEASED, REGISTRATIONS_PREEMPTED = (
    (0x2A, qualifier) for qualifier in (3, 4, 5)
)
REGISTER, RESERVE, RELEASE, CLEAR, PREEMPT, PREEMPT_AND_ABORT, REGISTER_ANYWAY, MOVE = range(8)


@dataclass
class Answer:
    response: int
    status: int
    sense: bytes
    residual: int
    data: bytes


def address(target, lun=0):
    return struct.pack(">BBH4x", 1, target, 0x4000 | lun)


def sense(key, code, qualifier=0):
    """Fixed-format sense data for a current error (SPC-4, 4.5.3)."""
    return struct.pack(">BxB4xB4xBB4x", 0x70, key, 10, code, qualifier)


def cdb16(opcode, lba, blocks, flags=0):
    return struct.pack(">BBQIxx", opcode, flags, lba, blocks)


def cdb10(opcode, lba, blocks, flags=0):
    return struct.pack(">BBIxHx", opcode, flags, lba, blocks)


def inquiry(page=None, size=255):
    return struct.pack(">BBBHx", 0x12, page is not None, page or 0, size)


def unmap(*ranges):
    """The command and its parameter list."""
    body = b"".join(struct.pack(">QI4x", *blocks) for blocks in ranges)
    data = struct.pack(">HH4x", len(body) + 6, len(body)) + body
    return cdb10(0x42, 0, len(data)), data


def compare_and_write(lba, old, new, block_bytes=512):
    return cdb16(0x89, lba, len(old) // block_bytes), old + new


def mode_select(page):
    return bytes([0x15, 0x10, 0, 0, 4 + len(page)]), bytes(4) + page


def reserve_out(action, key=0, other_key=0, kind=0, rest=bytes(8)):
    data = struct.pack(">QQ", key, other_key) + rest
    return struct.pack(">BBBxxIx", 0x5F, action, kind, len(data)), data


def _answer(written, used_bytes):
    sense_bytes, residual, _, status, response = struct.unpack_from("<IIHBB", written)
    assert RESPONSE_BYTES <= used_bytes <= len(written)
    sense, data = written[12 : 12 + sense_bytes], written[RESPONSE_BYTES:used_bytes]
    return Answer(response, status, sense, residual, data)


def _data(written, used_bytes):
    answer = _answer(written, used_bytes)
    if (answer.response, answer.status) != (OK, GOOD):
        raise DiskError(answer)
    return answer.data


class Scsi(Device):
    first_request_queue = 2

    def begin(self, cdb, data=b"", room=0, *, target=0, lun=0, decode=_data, **how):
        request = address(target, lun) + bytes(11) + cdb.ljust(32, b"\0")
        return self.submit([request, data], [RESPONSE_BYTES, room], decode, **how)

    def command(self, cdb, data=b"", room=0, **how):
        """The data of a command that must succeed."""
        return self.begin(cdb, data, room, **how).result()

    def attempt(self, cdb, data=b"", room=0, **how):
        """The whole answer to a command, however it ends."""
        return self.begin_attempt(cdb, data, room, **how).result()

    def geometry(self):
        """The size and the block size, in bytes."""
        data = self.command(cdb16(0x9E, 0, 32, 0x10), room=32)
        last_block, block_bytes = struct.unpack_from(">QI", data)
        return (last_block + 1) * block_bytes, block_bytes

    @cached_property
    def block_bytes(self):
        return self.geometry()[1]

    def _blocks(self, offset, size):
        return offset // self.block_bytes, size // self.block_bytes

    def is_read_only(self):
        return bool(self.command(bytes([0x1A, 0, 0x3F, 0, 4]), room=4)[2] & 0x80)

    def begin_read(self, offset, size, **how):
        return self.begin(cdb16(0x88, *self._blocks(offset, size)), room=size, **how)

    def begin_write(self, offset, data, fua=False, **how):
        return self.begin(cdb16(0x8A, *self._blocks(offset, len(data)), fua << 3), data, **how)

    def flush(self):
        self.command(cdb10(0x35, 0, 0))

    def discard(self, offset, size, **how):
        self.command(*unmap(self._blocks(offset, size)), **how)

    def write_zeroes(self, offset, size, unmap=False, **how):
        cdb = cdb16(0x93, *self._blocks(offset, size), unmap << 3)
        self.command(cdb, bytes(self.block_bytes), **how)

    def serial(self, **how):
        return self.command(inquiry(0x80), room=255, **how)[4:].decode()

    def begin_task_management(self, function, target=0, lun=0):
        ring = self.rings[CONTROL_QUEUE]
        request = struct.pack("<II8sQ", 0, function, address(target, lun), 0)
        return Pending(ring, ring.submit([request], [1]), lambda written, _: written[0])

    def offer_event_buffer(self):
        """Its result is the event, the target's number and the reason."""
        ring = self.rings[EVENT_QUEUE]
        chain = ring.submit([], [16])
        return Pending(ring, chain, lambda written, _: struct.unpack("<IxB6xI", written))

    def take_attention(self, **how):
        """The code and qualifier of the next unit attention, or None."""
        data = self.command(bytes([0x03, 0, 0, 0, 18]), room=18, **how)
        return tuple(data[12:14]) if data[2] == UNIT_ATTENTION else None

    def attentions(self, **how):
        return list(iter(lambda: self.take_attention(**how), None))

    def begin_attempt(self, cdb, data=b"", room=0, **how):
        return self.begin(cdb, data, room, decode=_answer, **how)

    def reserve_in(self, action):
        """The generation, and the rest of a PERSISTENT RESERVE IN reply."""
        data = self.command(cdb10(0x5E, 0, 4096, action), room=4096)
        generation, size = struct.unpack_from(">II", data)
        assert size == len(data) - 8
        return generation, data[8:]

    def keys(self):
        return sorted(key for (key,) in struct.iter_unpack(">Q", self.reserve_in(0)[1]))

    def reservation(self):
        """Its key and type, or None."""
        data = self.reserve_in(1)[1]
        return struct.unpack(">Q5xB2x", data) if data else None
