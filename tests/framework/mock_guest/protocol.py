"""The vhost-user wire: message codes, feature bits, and one connection."""

import socket
import struct
from enum import IntEnum

DEADLINE_S = 60

VERSION, REPLY, NEED_REPLY = 1, 1 << 2, 1 << 3
NO_FD = 1 << 8

F_INDIRECT, F_EVENT_IDX, F_PROTOCOL, F_VERSION_1, F_PACKED = (1 << n for n in (28, 29, 30, 32, 34))
F_LOG_ALL, F_ANY_LAYOUT = 1 << 26, 1 << 27
P_MQ, P_REPLY_ACK, P_CONFIG, P_MEM_SLOTS = (1 << n for n in (0, 3, 9, 15))
P_LOG, P_BACKEND_REQ, P_INFLIGHT = (1 << n for n in (1, 5, 12))


class Message(IntEnum):
    GET_FEATURES = 1
    SET_FEATURES = 2
    SET_OWNER = 3
    SET_MEM_TABLE = 5
    SET_LOG_BASE = 6
    SET_VRING_NUM = 8
    SET_VRING_ADDR = 9
    SET_VRING_BASE = 10
    GET_VRING_BASE = 11
    SET_VRING_KICK = 12
    SET_VRING_CALL = 13
    SET_VRING_ERR = 14
    GET_PROTOCOL_FEATURES = 15
    SET_PROTOCOL_FEATURES = 16
    GET_QUEUE_NUM = 17
    SET_VRING_ENABLE = 18
    SET_BACKEND_REQ_FD = 21
    GET_CONFIG = 24
    GET_INFLIGHT_FD = 31
    SET_INFLIGHT_FD = 32
    ADD_MEM_REG = 37
    REM_MEM_REG = 38


def u64(value):
    return struct.pack("=Q", value)


def state(queue, value):
    return struct.pack("=II", queue, value)


def frame(code, payload=b"", flags=VERSION):
    return struct.pack("=III", code, flags, len(payload)) + payload


class Connection:
    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(DEADLINE_S)
        self.socket.connect(str(path))
        self.acknowledged = False

    def send(self, data, fds=()):
        socket.send_fds(self.socket, [data], fds)

    def _receive(self, size):
        data = b""
        while len(data) < size:
            if not (more := self.socket.recv(size - len(data))):
                raise ConnectionResetError("the target closed the connection")
            data += more
        return data

    def reply(self, code):
        got, flags, size = struct.unpack("=III", self._receive(12))
        assert (got, flags & (3 | REPLY)) == (code, VERSION | REPLY)
        return self._receive(size)

    def ask(self, code, payload=b"", fds=()):
        self.send(frame(code, payload), fds)
        return self.reply(code)

    def ask_descriptor(self, code, payload):
        """The reply, and the descriptor that comes with its header."""
        self.send(frame(code, payload))
        header, (fd,), _, _ = socket.recv_fds(self.socket, 12, 1)
        return self._receive(struct.unpack("=III", header)[2]), fd

    def ask_number(self, code):
        return struct.unpack("=Q", self.ask(code))[0]

    def tell(self, code, payload=b"", fds=()):
        """Send a message. Once REPLY_ACK is agreed, wait until it has taken effect."""
        self.send(frame(code, payload, VERSION | (NEED_REPLY if self.acknowledged else 0)), fds)
        if self.acknowledged:
            assert self.reply(code) == u64(0)

    def await_hang_up(self):
        """Whether the target closes the connection without another word."""
        try:
            return self.socket.recv(1) == b""
        except ConnectionResetError:
            return True

    def close(self):
        self.socket.close()
