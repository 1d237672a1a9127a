"""A small NVMe/TCP host, written from the specification and not from the target's code."""

import itertools
import socket
import struct
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from .mock_guest.protocol import DEADLINE_S

DISCOVERY = "nqn.2014-08.org.nvmexpress.discovery"
IC_REQ, IC_RESP, H2C_TERM, C2H_TERM, COMMAND, RESPONSE, H2C_DATA, C2H_DATA, R2T = *range(8), 9
FLUSH, WRITE, READ, WRITE_ZEROES, DATASET_MANAGEMENT = 0, 1, 2, 8, 9
GET_LOG, IDENTIFY, SET_FEATURES, ASYNC_EVENT, KEEP_ALIVE, FABRICS = 2, 6, 9, 0x0C, 0x18, 0x7F
FUA = 1 << 30
BLOCK = 512
IN_CAPSULE_BYTES = 4096


def _crc_of_byte(value):
    for _ in range(8):
        value = value >> 1 ^ (0x82F63B78 if value & 1 else 0)
    return value


_CRC_TABLE = [_crc_of_byte(value) for value in range(256)]


def digest(data):
    value = 0xFFFFFFFF
    for byte in data:
        value = _CRC_TABLE[(value ^ byte) & 0xFF] ^ value >> 8
    return struct.pack("<I", value ^ 0xFFFFFFFF)


class StatusError(Exception):
    """Its text is the status code with its type, such as 0x184."""


@dataclass
class Request:
    id: int
    outgoing: bytes
    incoming: bytearray = field(default_factory=bytearray)
    status: int | None = None
    result: int = 0


def blocks(offset, length, flags=0):
    """Words 10 to 12 of a command on a range."""
    first = offset // BLOCK
    return first & 0xFFFFFFFF, first >> 32, length // BLOCK - 1 | flags


class Queue:
    """One connection."""

    def __init__(self, port, *, digests=0, alignment=0, source="127.0.0.1", greets=True):
        self.socket = socket.create_connection(("127.0.0.1", port), DEADLINE_S, (source, 0))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.digests, self.alignment = 0, 4 * (alignment + 1)
        self._requests, self._ids = {}, itertools.cycle(range(0xFFFF))
        if greets:
            self.send(self.pdu(IC_REQ, struct.pack("<HBB116x", 0, alignment, digests)))
            kind, _, fields, _ = self.receive()
            assert (kind, fields[3]) == (IC_RESP, digests)
            self.digests = digests

    def close(self):
        self.socket.close()

    def send(self, data):
        self.socket.sendall(data)

    def pdu(self, kind, fields, data=b"", flags=0):
        header_sum, data_sum = self.digests & 1, self.digests & 2 if data else 0
        front = 8 + len(fields) + 4 * header_sum
        trailer = digest(data) if data_sum else b""
        lengths = 8 + len(fields), front if data else 0, front + len(data) + len(trailer)
        header = struct.pack("<BBBBI", kind, flags | header_sum | data_sum, *lengths) + fields
        return header + (digest(header) if header_sum else b"") + data + trailer

    def _take(self, count):
        data = bytearray()
        while len(data) < count:
            if not (more := self.socket.recv(count - len(data))):
                raise ConnectionError("the target closed the connection")
            data += more
        return bytes(data)

    def receive(self):
        """The next PDU's kind, flags, own fields and data."""
        common = self._take(8)
        kind, flags, header_bytes, data_at, total = struct.unpack("<BBBBI", common)
        whole, data = common + self._take(total - 8), b""
        if kind > C2H_TERM and self.digests & 1:
            assert flags & 1 and whole[header_bytes:][:4] == digest(whole[:header_bytes])
        if kind == C2H_DATA:
            assert data_at % self.alignment == 0
            data = whole[data_at:]
            if self.digests & 2:
                data = data[:-4]
                assert flags & 2 and whole[-4:] == digest(data)
        return kind, flags, whole[8:header_bytes], data

    def prepare(self, opcode, nsid=0, words=(), data=b"", length=0):
        """A request, and the capsule that would start it."""
        request = Request(next(self._ids), data)
        self._requests[request.id] = request
        inline = data if len(data) <= IN_CAPSULE_BYTES else b""
        fields = struct.pack("<BBHI16x", opcode, 0x40, request.id, nsid)
        fields += struct.pack("<QI3xB", 0, len(data) or length, 0x01 if inline else 0x5A)
        fields += struct.pack("<6I", *words, *[0] * (6 - len(words)))
        return request, self.pdu(COMMAND, fields, inline)

    def begin(self, *command, **data):
        request, capsule = self.prepare(*command, **data)
        self.send(capsule)
        return request

    def data_pdu(self, command_id, tag, offset, data, last=True):
        fields = struct.pack("<HHII4x", command_id, tag, offset, len(data))
        return self.pdu(H2C_DATA, fields, data, flags=4 * last)

    def _step(self):
        kind, flags, fields, data = self.receive()
        if kind == RESPONSE:
            result, _, _, command_id, status = struct.unpack("<QHHHH", fields)
            request = self._requests.pop(command_id)
            request.result, request.status = result, status >> 1 & 0x7FF
            return
        assert kind in (R2T, C2H_DATA)
        command_id, tag, offset, length = struct.unpack("<HHII4x", fields)
        request = self._requests[command_id]
        if kind == R2T:
            # In two parts, as a host may.
            first, rest = request.outgoing[offset:][:BLOCK], request.outgoing[offset + BLOCK :]
            self.send(self.data_pdu(command_id, tag, offset, first, last=False))
            self.send(self.data_pdu(command_id, tag, offset + BLOCK, rest[: length - BLOCK]))
            return
        assert (offset, length) == (len(request.incoming), len(data))
        request.incoming += data
        if flags & 8:
            self._requests.pop(command_id).status = 0

    def finish(self, request):
        while request.status is None:
            self._step()
        if request.status:
            raise StatusError(hex(request.status))
        return request

    def execute(self, *command, **data):
        return self.finish(self.begin(*command, **data))

    def connect(self, nqn, host, queue_id=0, controller=0xFFFF, keep_alive_ms=0, entries=32):
        """Returns the controller's id."""
        data = struct.pack("<16sH238x256s256s256x", b"id", controller, nqn.encode(), host.encode())
        words = queue_id << 16, entries - 1, keep_alive_ms
        return self.execute(FABRICS, 1, words, data).result

    def begin_write(self, offset, data, nsid=1, flags=0):
        return self.begin(WRITE, nsid, blocks(offset, len(data), flags), data)

    def begin_read(self, offset, length, nsid=1):
        return self.begin(READ, nsid, blocks(offset, length), length=length)

    def write(self, *where, **how):
        self.finish(self.begin_write(*where, **how))

    def read(self, *where, **how):
        return bytes(self.finish(self.begin_read(*where, **how)).incoming)

    def await_end(self):
        """Wait for the target to close. Returns the status of its termination request, if any."""
        status = None
        with suppress(ConnectionError):
            while True:
                kind, _, fields, _ = self.receive()
                status = fields[0] if kind == C2H_TERM else status
        return status


class Host(ExitStack):
    """An enabled controller."""

    def __init__(self, port, nqn, name, keep_alive_ms=0, **options):
        super().__init__()
        self.port, self.nqn, self.name, self._options = port, nqn, name, options
        self._queue_ids = itertools.count(1)
        with ExitStack() as unless_connected:
            self.admin = self.dial()
            unless_connected.callback(self.close)
            self.id = self.admin.connect(nqn, name, keep_alive_ms=keep_alive_ms)
            unless_connected.pop_all()
        self.admin.execute(FABRICS, 0, (0, 0x14, 0x460001))
        assert self.admin.execute(FABRICS, 4, (0, 0x1C)).result == 1

    def dial(self):
        queue = Queue(self.port, **self._options)
        self.callback(queue.close)
        return queue

    def queue(self):
        queue = self.dial()
        queue.connect(self.nqn, self.name, next(self._queue_ids), self.id, entries=128)
        return queue

    def identify(self, what, nsid=0):
        return bytes(self.admin.execute(IDENTIFY, nsid, [what], length=4096).incoming)

    def log(self, page, length, offset=0):
        words = page | (length // 4 - 1) << 16, 0, offset
        return bytes(self.admin.execute(GET_LOG, 0, words, length=length).incoming)

    def namespaces(self):
        return [nsid for nsid in struct.unpack("<1024I", self.identify(2)) if nsid]

    def discover(self):
        """Each entry's subsystem, address and port."""
        count = struct.unpack_from("<Q", self.log(0x70, 1024), 8)[0]
        entries = [self.log(0x70, 1024, 1024 * (1 + index)) for index in range(count)]
        spans = (256, 512), (512, 768), (32, 64)
        return [tuple(it[a:b].strip(b"\0 ").decode() for a, b in spans) for it in entries]
