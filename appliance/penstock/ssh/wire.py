"""Lines of JSON over a pair of pipes, with an empty line as each side's sign of life.

TCP alone can take hours to notice that a peer is gone. So each side gives up on silence.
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

PROTOCOL = 3
BEAT_S = 1
START_TIMEOUT_S = 180
_MOST_LINE_BYTES = 64 << 20


class Wire:
    """One end. It owns both descriptors."""

    def __init__(self, reading: int, writing: int) -> None:
        self.timeout_s: float = START_TIMEOUT_S
        self._reading = reading
        self._writing: int | None = writing
        self._lock = threading.Lock()

    def send(self, **message: object) -> None:
        """A peer that has gone is noticed by `listen`, not here."""
        line = pydantic_core.to_json(message) + b"\n"
        with self._lock:
            self._write(line)

    def beat(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self._write(b"\n")
            finally:
                self._lock.release()

    def hang_up(self) -> None:
        """Send no more. The peer reads the end of its input."""
        with self._lock:
            if self._writing is not None:
                os.close(self._writing)
                self._writing = None

    def listen(self, receive: Callable[[dict[str, Any]], None]) -> bool:
        """Pass messages on until the peer hangs up (True) or has been silent too long (False)."""
        poller = select.poll()
        poller.register(self._reading, select.POLLIN)
        pending = b""
        heard = beaten = time.monotonic()
        try:
            while True:
                if poller.poll(BEAT_S * 1000):
                    if not (data := os.read(self._reading, 1 << 16)):
                        return True
                    heard = time.monotonic()
                    *lines, pending = (pending + data).split(b"\n")
                    if len(pending) > _MOST_LINE_BYTES:
                        return True
                    for message in filter(None, map(_parse, lines)):
                        receive(message)
                elif time.monotonic() - heard > self.timeout_s:
                    return False
                if time.monotonic() - beaten >= BEAT_S:
                    self.beat()
                    beaten = time.monotonic()
        finally:
            os.close(self._reading)

    def _write(self, data: bytes) -> None:
        with suppress(OSError):
            while data and self._writing is not None:
                data = data[os.write(self._writing, data) :]


def _parse(line: bytes) -> dict[str, Any] | None:
    """Anything else is a sign of life, or what a login script printed."""
    with suppress(ValueError):
        if isinstance(message := json.loads(line), dict):
            return message
    return None
