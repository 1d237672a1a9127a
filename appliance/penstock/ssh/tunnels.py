"""Forwards connections from Unix sockets on one host to Unix sockets on another.

The two ends share a key, and each proves that it has the key before any data passes. Other users
can reach the far end's port, but cannot send or receive anything. The data is not encrypted.
"""

import hmac
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from penstock.errors import PenstockError

Address = tuple[str, int] | Path

_NONCE_BYTES = _PROOF_BYTES = 32
_HANDSHAKE_TIMEOUT_S = 30
_MAX_HANDSHAKES = 64
_BUFFER_BYTES = 1 << 20
# This channel has no socket behind it. It tests whether the far end can be reached.
_PROBE = ""


def new_key() -> str:
    return secrets.token_hex(32)


@contextmanager
def far_end(
    address: Address, key: str, channels: Mapping[str, Path], uid: int
) -> Iterator[Address]:
    """Listen at `address` during the block, and yield it with the port that was assigned.

    Each channel leads to a Unix socket, on which a process of the user `uid` must listen.
    """

    def open_channel(near: socket.socket) -> socket.socket | None:
        near.sendall(challenge := secrets.token_bytes(_NONCE_BYTES))
        nonces, proof = challenge + _receive(near, _NONCE_BYTES), _receive(near, _PROOF_BYTES)
        for channel in (_PROBE, *channels):
            if hmac.compare_digest(proof, _proof(key, "near", channel, nonces)):
                near.sendall(_proof(key, "far", channel, nonces))
                return None if channel == _PROBE else _connect_to_user(channels[channel], uid)
        return None

    with closing(_Forwarder(address, open_channel)) as forwarder:
        yield forwarder.address


@contextmanager
def near_end(far: Address, key: str, channels: Mapping[str, Path]) -> Iterator[None]:
    """Listen on a Unix socket for each channel. The folder's mode decides who may connect."""
    try:
        _open(far, key, _PROBE).close()
    except OSError as error:
        where = far if isinstance(far, Path) else f"port {far[1]} of {far[0]}"
        raise PenstockError(f"cannot connect to {where}: {error.strerror or error}") from error

    def opener(channel: str) -> Callable[[socket.socket], socket.socket]:
        return lambda _client: _open(far, key, channel)

    with ExitStack() as stack:
        for channel, path in channels.items():
            stack.enter_context(closing(_Forwarder(path, opener(channel))))
            path.chmod(0o666)
        yield


class _Forwarder:
    """Joins each connection that it accepts to the one that `open_other` returns for it."""

    def __init__(
        self, address: Address, open_other: Callable[[socket.socket], socket.socket | None]
    ) -> None:
        self._open_other, self._listener = open_other, _socket_for(address)
        try:
            self._listener.bind(str(address) if isinstance(address, Path) else address)
            self._listener.listen()
        except OSError as error:
            self._listener.close()
            where = address if isinstance(address, Path) else address[0]
            raise PenstockError(f"cannot listen on {where}: {error.strerror or error}") from error
        self.address: Address = address
        if not isinstance(address, Path):
            self.address = address[0], self._listener.getsockname()[1]
        self._lock, self._is_closed = threading.Lock(), False
        self._handshaking: list[socket.socket] = []
        self._joined: list[socket.socket] = []
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop listening, and close every connection."""
        with self._lock:
            self._is_closed = True
            _shut_down(self._listener, *self._handshaking, *self._joined)
        self._thread.join()
        self._listener.close()

    def _accept(self) -> None:
        while not self._is_closed:
            try:
                client = self._listener.accept()[0]
            except OSError:
                time.sleep(0.01)  # The process may be out of descriptors for a moment.
                continue
            with self._lock:
                self._handshaking.append(client)
                # Drop the oldest handshakes, so that silent clients cannot block the real one.
                _shut_down(*self._handshaking[:-_MAX_HANDSHAKES])
            threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        other = None
        with client:
            with suppress(OSError):
                client.settimeout(_HANDSHAKE_TIMEOUT_S)
                other = self._open_other(client)
            with self._lock:
                self._handshaking.remove(client)
                if other is None:
                    return
                self._joined += client, other
                if self._is_closed:
                    _shut_down(client, other)
            with other:
                client.settimeout(None)
                other.settimeout(None)
                back = threading.Thread(target=_copy, args=(other, client), daemon=True)
                back.start()
                _copy(client, other)
                back.join()
                with self._lock:
                    self._joined.remove(client)
                    self._joined.remove(other)


def _open(far: Address, key: str, channel: str) -> socket.socket:
    with ExitStack() as undo:
        connection = undo.enter_context(_socket_for(far))
        connection.settimeout(_HANDSHAKE_TIMEOUT_S)
        connection.connect(str(far) if isinstance(far, Path) else far)
        ours = secrets.token_bytes(_NONCE_BYTES)
        nonces = _receive(connection, _NONCE_BYTES) + ours
        connection.sendall(ours + _proof(key, "near", channel, nonces))
        proof = _receive(connection, _PROOF_BYTES)
        if not hmac.compare_digest(proof, _proof(key, "far", channel, nonces)):
            raise ConnectionError("another program listens there")
        undo.pop_all()
    return connection


def _connect_to_user(path: Path, uid: int) -> socket.socket:
    """Check who listens: the user could link `path` to a socket that only we may use."""
    with ExitStack() as undo:
        connection = undo.enter_context(socket.socket(socket.AF_UNIX))
        connection.connect(str(path))
        credentials = struct.Struct("iII")
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
        if credentials.unpack(peer)[1] != uid:
            raise PermissionError(f"another user listens on {path}")
        undo.pop_all()
    return connection


def _proof(key: str, end: str, channel: str, nonces: bytes) -> bytes:
    return hmac.digest(key.encode(), nonces + f"{end} {channel}".encode(), "sha256")


def _socket_for(address: Address) -> socket.socket:
    if isinstance(address, Path):
        return socket.socket(socket.AF_UNIX)
    made = socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Accepted sockets inherit it.
    return made


def _receive(connection: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := connection.recv(count - len(data))):
            raise ConnectionError("the other end hung up")
        data += more
    return data


def _copy(source: socket.socket, sink: socket.socket) -> None:
    buffer = memoryview(bytearray(_BUFFER_BYTES))
    try:
        while count := source.recv_into(buffer):
            sink.sendall(buffer[:count])
        sink.shutdown(socket.SHUT_WR)
    except OSError:
        _shut_down(source, sink)


def _shut_down(*sockets: socket.socket) -> None:
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
