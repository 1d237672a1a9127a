"""`penstock-perf` as the guest of a rig's controllers, whose names start with their kind."""

import signal
import subprocess
import time
from contextlib import contextmanager

from penstock.util import processes

from .mock_guest.protocol import DEADLINE_S

INTERRUPTED = 130


@contextmanager
def load(rig, controllers, *flags):
    """`penstock-perf` must find nothing wrong for the length of the block."""
    sockets = [f"--{name.split('.')[0]}={rig.socket(name)}" for name in controllers]
    command = [processes.find_own_program("penstock-perf"), "vhost", *sockets, *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()
            else:
                assert process.returncode in (0, INTERRUPTED), process.stderr.read()


@contextmanager
def steady_load(rig, controllers, *flags):
    """A load that is connected when the block begins, and drains only when it ends."""
    with load(rig, controllers, *flags, "--announce", "-t", 10 * DEADLINE_S) as process:
        assert process.stderr.readline() == b"connected\n"
        yield
        process.send_signal(signal.SIGINT)
        assert process.wait(DEADLINE_S) == INTERRUPTED


def repeat_for(seconds, action):
    """At least once."""
    end = time.monotonic() + seconds
    action()
    while time.monotonic() < end:
        action()
