"""Sends lines of JSON over a pair of pipes. Each side sends an empty line as its heartbeat.

TCP alone can take hours to notice that a peer is gone, so each side times out on silence.
"""

import json
import os
import select
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pydantic_core

# Operations are called by module path, so raise this when one moves or changes its arguments.
PROTOCOL = 5
HEARTBEAT_S = 1
START_TIMEOUT_S = 180
_MAX_LINE_BYTES = 64 << 20


class Wire:
    """One end of the connection. It owns both descriptors."""

    def __init__(self, reading: int, writing: int) -> None:
        self.timeout_s: float = START_TIMEOUT_S
        self._reading = reading
        self._writing: int | None = writing
        self._lock = threading.Lock()

    def send(self, **message: object) -> None:
        """Send a message. If the peer is gone, `listen` reports that."""
        line = pydantic_core.to_json(message) + b"\n"
        with self._lock:
            self._write(line)

    def heartbeat(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self._write(b"\n")
            finally:
                self._lock.release()

    def hang_up(self) -> None:
        """Close the sending side, so that the peer reads the end of its input."""
        with self._lock:
            if self._writing is not None:
                os.close(self._writing)
                self._writing = None

    def listen(self, receive: Callable[[dict[str, Any]], None]) -> bool:
        """Pass messages to `receive` until the peer hangs up (True) or times out (False)."""
        poller = select.poll()
        poller.register(self._reading, select.POLLIN)
        pending = b""
        last_heard = last_heartbeat = time.monotonic()
        try:
            while True:
                if poller.poll(HEARTBEAT_S * 1000):
                    if not (data := os.read(self._reading, 1 << 16)):
                        return True
                    last_heard = time.monotonic()
                    *lines, pending = (pending + data).split(b"\n")
                    if len(pending) > _MAX_LINE_BYTES:
                        return True
                    for message in filter(None, map(_parse, lines)):
                        receive(message)
                elif time.monotonic() - last_heard > self.timeout_s:
                    return False
                if time.monotonic() - last_heartbeat >= HEARTBEAT_S:
                    self.heartbeat()
                    last_heartbeat = time.monotonic()
        finally:
            os.close(self._reading)

    def _write(self, data: bytes) -> None:
        with suppress(OSError):
            while data and self._writing is not None:
                data = data[os.write(self._writing, data) :]


def _parse(line: bytes) -> dict[str, Any] | None:
    """Return None for a heartbeat, and for anything that a login script printed."""
    with suppress(ValueError):
        if isinstance(message := json.loads(line), dict):
            return message
    return None
