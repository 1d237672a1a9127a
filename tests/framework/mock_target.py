"""An NVMe/TCP target with one namespace in memory, which can be made to answer wrongly.

It checks what the initiator sends, and shares no code with it. Like SPDK's target, it ignores FUA.
"""

import socket
import struct
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from .mock_guest.memory import MIB
from .mock_host import (
    C2H_DATA,
    COMMAND,
    FABRICS,
    FLUSH,
    H2C_DATA,
    IC_REQ,
    IC_RESP,
    R2T,
    READ,
    RESPONSE,
    WRITE,
    WRITE_ZEROES,
    digest,
)
from .remotes import LOOPBACK, NQN

LAST, SUCCESS = 4, 8


def page(fields):
    made = bytearray(4096)
    for offset, value in fields.items():
        made[offset : offset + len(value)] = value
    return bytes(made)


@dataclass
class Command:
    raw: bytes
    data: bytes

    def __post_init__(self):
        self.opcode, _, self.id = struct.unpack_from("<BBH", self.raw)
        self.words = struct.unpack("<16I", self.raw)
        self.size, self.offset = self.words[8], self.words[10] * 512


class Connection:
    def __init__(self, target, sock):
        self.target, self.socket, self.file = target, sock, sock.makefile("rb")
        self.digests, self.queue, self.backlog = 0, 0, []

    def _read(self, size):
        if len(data := self.file.read(size)) < size:
            raise ConnectionResetError
        return data

    def receive(self):
        common = self._read(8)
        kind, flags, header_size, data_at, size = struct.unpack("<BBBBI", common)
        pdu = common + self._read(size - 8)
        data = pdu[data_at : size - (4 if flags & 2 else 0)] if data_at else b""
        assert flags & 3 == self.digests & (3 if data else 1)
        assert data_at % self.target.alignment == 0
        assert not flags & 1 or pdu[header_size:][:4] == digest(pdu[:header_size])
        assert not flags & 2 or pdu[-4:] == digest(data)
        return kind, flags, pdu[8:header_size], data

    def pdu(self, kind, fields, data=b"", flags=0):
        flags |= self.digests & (3 if data else 1)
        front = 8 + len(fields) + (4 if flags & 1 else 0)
        tail = data + (digest(data) if flags & 2 else b"")
        sizes = (8 + len(fields), front if data else 0, front + len(tail))
        header = struct.pack("<BBBBI", kind, flags, *sizes) + fields
        return header + (digest(header) if flags & 1 else b"") + tail

    def response(self, id, status=0, result=0):
        return self.pdu(RESPONSE, struct.pack("<QHHHH", result, 0, self.queue, id, status << 1))

    def data(self, id, offset, data, flags=LAST):
        return self.pdu(C2H_DATA, struct.pack("<HHII4x", id, 0, offset, len(data)), data, flags)

    def r2t(self, id, offset, size):
        return self.pdu(R2T, struct.pack("<HHII4x", id, 77, offset, size))

    def serve(self):
        kind, _, fields, _ = self.receive()
        assert kind == IC_REQ
        greeting = (0, self.target.alignment // 4 - 1, fields[3], self.target.pdu_bytes)
        self.socket.sendall(self.pdu(IC_RESP, struct.pack("<HBBI112x", *greeting)))
        self.digests = fields[3]
        while True:
            kind, _, fields, data = self.backlog.pop(0) if self.backlog else self.receive()
            assert kind == COMMAND
            command = Command(fields, data)
            is_io = self.queue and command.opcode != FABRICS
            self.socket.sendall(self._io(command) if is_io else self._admin(command))

    def _admin(self, command):
        target, result, data = self.target, 0, b""
        match command.opcode, command.raw[4] if command.opcode == FABRICS else command.raw[40]:
            case 0x7F, 1:
                self.queue, result = command.words[10] >> 16, 1
            case 0x7F, 4:
                result = 255 if command.words[11] == 0 else 1 | 2 << 2
            case 0x06, 0:
                data = page({0: struct.pack("<Q", len(target.disk) // 512), 130: b"\x09"})
            case 0x06, 1:
                capsule = struct.pack("<I", 4 + target.capsule_bytes // 16)
                cache = bytes([target.has_cache])
                names = {4: b"mock", 768: target.nqn.encode()}
                data = page({**names, 520: b"\x08", 525: cache, 1792: capsule})
            case 0x06, 2:
                data = page({0: b"\x01"})
            case 0x06, 3:
                data = page({0: b"\x03\x10\0\0" + target.uuid})
            case 0x09, 7:
                result = command.words[11]
        sent = self.data(command.id, 0, data) if data else b""
        return sent + self.response(command.id, result=result)

    def _io(self, command):
        target, id = self.target, command.id
        target.seen.append(command)
        if target.mischief:
            return target.mischief.pop(0)(self, command)
        if command.opcode == READ:
            data = bytes(target.disk[command.offset :][: command.size])
            half = len(data) // 2
            return self.data(id, 0, data[:half], 0) + self.data(
                id, half, data[half:], LAST | SUCCESS
            )
        if command.opcode == WRITE:
            assert len(command.data) <= target.capsule_bytes
            data = command.data or self._fetch(command)
            target.disk[command.offset : command.offset + command.size] = data
        if command.opcode == WRITE_ZEROES:
            size = ((command.words[12] & 0xFFFF) + 1) * 512
            target.disk[command.offset : command.offset + size] = bytes(size)
        if command.opcode == FLUSH:
            target.flushed = bytes(target.disk)
        return self.response(id)

    def _fetch(self, command):
        data = b""
        while wanted := min(command.size - len(data), 3 * self.target.pdu_bytes):
            self.socket.sendall(self.r2t(command.id, len(data), wanted))
            while wanted:
                kind, flags, fields, part = pdu = self.receive()
                if kind != H2C_DATA:
                    self.backlog.append(pdu)
                    continue
                assert fields == struct.pack("<HHII4x", command.id, 77, len(data), len(part))
                assert len(part) <= min(wanted, self.target.pdu_bytes)
                data, wanted = data + part, wanted - len(part)
                assert bool(flags & LAST) == (wanted == 0)
        return data


class MockTarget(ExitStack):
    """Each function in `mischief` answers one I/O command, with the bytes that it returns."""

    def __init__(self):
        super().__init__()
        self.nqn, self.uuid, self.has_cache = NQN, b"\x11" * 16, True
        self.capsule_bytes, self.pdu_bytes, self.alignment = 4096, 8192, 4
        self.disk, self.seen, self.mischief = bytearray(8 * MIB), [], []
        self.flushed = bytes(self.disk)
        self._sockets, self._complaints = [], []
        self.callback(self._finish)
        self.port = self.listen()

    def listen(self):
        listener = socket.create_server((LOOPBACK, 0))
        self.callback(listener.close)
        self.callback(listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()
        return listener.getsockname()[1]

    def _accept(self, listener):
        with suppress(OSError):
            while sock := listener.accept()[0]:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets.append(sock)
                threading.Thread(target=self._serve, args=[sock], daemon=True).start()

    def _serve(self, sock):
        connection = Connection(self, sock)
        with sock, connection.file, suppress(OSError):
            try:
                connection.serve()
            except AssertionError as error:
                self._complaints.append(error)

    def drop_connections(self):
        while self._sockets:
            with suppress(OSError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)

    def lose_power(self):
        """Forget all that was written since the last flush, and start again."""
        self.disk[:] = self.flushed
        self.drop_connections()

    def _finish(self):
        self.drop_connections()
        if self._complaints:
            raise self._complaints[0]
