"""Runs in a guest, and carries connections from its virtio-serial port to its fio server.

The port is one endless stream, and a guest that is waiting for a core can miss that the host
disconnected and reconnected. So data travels in lines of "CONNECTION BASE64", which lets us drop
whatever an earlier connection left in the stream. A line without data ends its connection.

Imports are slow in an emulated guest, so this uses only modules that are built into Python.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import binascii
import os
import select
import sys

CHUNK_BYTES = 1 << 16


def encode(connection: bytes, data: bytes) -> bytes:
    """Encode data as one line. The leading newline ends any earlier line that was cut short."""
    return b"\n%b %b" % (connection, binascii.b2a_base64(data))


class Decoder:
    """Reassembles the lines of a stream that arrives in pieces."""

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, received: bytes) -> list[tuple[bytes, bytes]]:
        """Return the connection and the data of each line that is now complete."""
        *lines, self._unfinished = (self._unfinished + received).split(b"\n")
        found = []
        for line in lines:
            try:
                connection, text = line.split(b" ")
                found.append((connection, binascii.a2b_base64(text)))
            except ValueError:
                continue  # The line is empty, or was cut short.
        return found


class Bridge:
    """Serves one connection at a time. A new one ends the one before it.

    fio's listener hands each connection to a child, and then keeps waking to see if that has ended.
    Under TCG each switch to it empties the emulator's caches, so we stop it until it is needed.
    """

    def __init__(self, port: int, server_path: str, pid_file: str) -> None:
        self._port, self._server_path, self._pid_file = port, server_path, pid_file
        self._decoder = Decoder()
        self._connection = b""
        self._server: _socket.socket | None = None

    def run(self) -> None:
        while True:
            watched = [self._port, *([self._server.fileno()] if self._server else [])]
            if self._port in select.select(watched, [], [])[0]:
                self._from_host()
            else:
                self._from_server()

    def _from_host(self) -> None:
        received = os.read(self._port, CHUNK_BYTES)
        if not received:
            self._close()
            # While no host is connected, a read returns at once and a write waits for one.
            os.write(self._port, b"\n")
        for connection, data in self._decoder.feed(received):
            try:
                if connection != self._connection:
                    self._close()
                    self._connection = connection
                    self._server = _socket.socket(_socket.AF_UNIX)
                    self._server.connect(self._server_path)
                if not data:
                    self._close()
                elif self._server:
                    self._server.sendall(data)
            except OSError:
                self._close()
                self._to_host(b"")

    def _from_server(self) -> None:
        try:
            data = self._server.recv(CHUNK_BYTES) if self._server else b""
        except OSError:
            data = b""
        if data:
            self._signal_listener(_signal.SIGSTOP)
        else:
            self._close()
        self._to_host(data)

    def _to_host(self, data: bytes) -> None:
        line = encode(self._connection, data)
        poller = select.poll()
        poller.register(self._port, select.POLLOUT)
        # After the host disconnects, a write would block until it reconnects, and fio would run on.
        while line and not poller.poll()[0][1] & select.POLLHUP:
            line = line[os.write(self._port, line) :]

    def _close(self) -> None:
        if self._server:
            self._server.close()
            self._server = None
            self._signal_listener(_signal.SIGCONT)

    def _signal_listener(self, signal: int) -> None:
        try:
            with open(self._pid_file, "rb") as file:  # noqa: PTH123
                os.kill(int(file.read()), signal)
        except (OSError, ValueError):
            return  # The server has ended, which the next connection reports.


if __name__ == "__main__":
    # The port is standard input.
    Bridge(0, *sys.argv[1:]).run()
