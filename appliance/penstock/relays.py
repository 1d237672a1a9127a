"""A connection from fio's client to one server, which we can cut.

The client prints nothing until every server has finished or hung up, and cannot be told to give
one up. Without a relay, one frozen guest would cost the figures of all the others.
"""

import select
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_CONNECT_TIMEOUT_S = 10


class Relay:
    """Carries one connection to `listener` on to a loopback port or a Unix socket."""

    def __init__(self, listener: socket.socket, port: int | Path) -> None:
        self._listener, self._port = listener, port
        self._server = socket.socket(socket.AF_INET if isinstance(port, int) else socket.AF_UNIX)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()
        self.was_cut = False

    def cut(self) -> None:
        """Hang up on the server, as if it had done so itself."""
        self.was_cut = self._thread.is_alive()
        with suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Call this once the client has ended."""
        for each in (self._listener, self._server):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._server.close()

    def _serve(self) -> None:
        with suppress(OSError), self._listener.accept()[0] as client:
            with suppress(OSError):
                self._server.settimeout(_CONNECT_TIMEOUT_S)
                if isinstance(self._port, int):
                    self._server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._server.connect(("127.0.0.1", self._port))
                else:
                    self._server.connect(str(self._port))
                self._server.settimeout(None)
                _carry(client, self._server)
            # A failed write would end the client, while the end of its input only drops one server.
            client.shutdown(socket.SHUT_WR)
            while client.recv(1 << 16):
                pass


def _carry(one: socket.socket, other: socket.socket) -> None:
    ends = {one.fileno(): (one, other), other.fileno(): (other, one)}
    poller = select.poll()
    for descriptor in ends:
        poller.register(descriptor, select.POLLIN)
    while True:
        for descriptor, _ in poller.poll():
            source, sink = ends[descriptor]
            if not (data := source.recv(1 << 16)):
                return
            sink.sendall(data)


@contextmanager
def relay(path: Path, port: int | Path) -> Iterator[Relay]:
    """Listen on a Unix socket for the length of the block."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        running = Relay(listener, port)
        try:
            yield running
        finally:
            running.close()
