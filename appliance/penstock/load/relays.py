"""Relays the connection from fio's client to one guest's server, so that we can cut it.

The client prints nothing until every server has finished or hung up, and it cannot be told to give
up on one. Without a relay, one frozen guest would lose the figures of all the others.
"""

import secrets
import select
import socket
import threading
from contextlib import suppress
from pathlib import Path

from penstock.load import fio_bridge

_CONNECT_TIMEOUT_S = 10
# QEMU accepts a connection even if nothing in the guest listens, as after a reboot.
_FIRST_ANSWER_TIMEOUT_S = 300


class Relay:
    """Accepts one connection on the socket `path`, and forwards it to a guest's `fio_channel`."""

    def __init__(self, path: Path, channel: Path) -> None:
        self._listener = socket.create_server(str(path), family=socket.AF_UNIX)
        self._channel = channel
        self._server = socket.socket(socket.AF_UNIX)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()
        self.was_cut = False

    def cut(self) -> None:
        """Disconnect from the server. To the client, it looks as if the server hung up."""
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
        self._listener.close()

    def _serve(self) -> None:
        with suppress(OSError), self._listener.accept()[0] as client:
            with suppress(OSError):
                self._server.settimeout(_CONNECT_TIMEOUT_S)
                self._server.connect(str(self._channel))
                self._server.settimeout(None)
                _forward(client, self._server)
            # The client exits if a write fails, but at end of file it drops only this server.
            client.shutdown(socket.SHUT_WR)
            while client.recv(fio_bridge.CHUNK_BYTES):
                pass


def _forward(client: socket.socket, channel: socket.socket) -> None:
    ours, decoder = secrets.token_hex(8).encode(), fio_bridge.Decoder()
    poller = select.poll()
    for end in (client, channel):
        poller.register(end, select.POLLIN)
    timeout_ms: int | None = 1000 * _FIRST_ANSWER_TIMEOUT_S
    while events := poller.poll(timeout_ms):
        from_client = events[0][0] == client.fileno()
        received = (client if from_client else channel).recv(fio_bridge.CHUNK_BYTES)
        if from_client:
            channel.sendall(fio_bridge.encode(ours, received))
        else:
            for connection, data in decoder.feed(received):
                if connection == ours:
                    if not data:
                        return
                    client.sendall(data)
                    timeout_ms = None
        if not received:
            return
