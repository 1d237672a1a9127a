"""Runs a `penstock` command beside the test's load, and kills it at a chosen moment."""

import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ..framework.fork_server import Command


@dataclass(frozen=True)
class Outcome:
    status: int
    output: str
    seconds: float

    @property
    def was_killed(self):
        return self.status == -signal.SIGKILL


class Launcher:
    """Runs one command at a time."""

    _starting = threading.Lock()

    def __init__(self, environment):
        self._environment, self._thread = environment, ThreadPoolExecutor(1)

    def begin(self, words, kill_after_s=None):
        self._outcome = self._thread.submit(self._run, words, kill_after_s)

    def _run(self, words, kill_after_s):
        with tempfile.TemporaryFile("w+") as output:
            streams = dict.fromkeys(("stdout", "stderr"), output.fileno())
            with self._starting:
                command = Command(words, cwd=Path.cwd(), env=self._environment, **streams)
            began = time.monotonic()
            # Leaving the block kills the command, if it still runs.
            with command:
                command.wait(kill_after_s)
            output.seek(0)
            return Outcome(command.returncode, output.read(), time.monotonic() - began)

    def is_done(self):
        return self._outcome.done()

    def result(self):
        outcome = self._outcome.result()
        assert "Traceback" not in outcome.output, outcome.output
        return outcome

    def close(self):
        self._thread.shutdown()
