"""Telling a process that serves from one that is on its way out."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from penstock.errors import PenstockError
from penstock.fleets.lifecycle import Fleet
from penstock.target import LOG_NAME
from penstock.util.daemons import Daemon

from ..framework.waiting import wait_until

# A killed daemon passes through this state: its first thread has ended, and another has not.
HALF_ENDS = """
import ctypes, threading, time
threading.Thread(target=time.sleep, args=[600]).start()
input()
ctypes.CDLL(None).pthread_exit(None)
"""


def test_target_that_has_begun_to_end_is_blamed_with_its_log(tmp_path):
    (tmp_path / LOG_NAME).write_text("last words\n")
    with subprocess.Popen([sys.executable, "-c", HALF_ENDS], stdin=subprocess.PIPE) as process:
        try:
            daemon = Daemon.of(process.pid)
            state = SimpleNamespace(
                penstockd=daemon, baseline=None, folder=tmp_path, rpc_socket=Path("/nowhere")
            )
            fleet = Fleet(state, None, None, [])
            fleet.check_alive()

            process.stdin.write(b"\n")
            process.stdin.flush()
            wait_until(lambda: ") Z " in Path(f"/proc/{process.pid}/stat").read_text())

            assert daemon.is_running()
            with pytest.raises(PenstockError, match=r"penstockd has ended(?s:.*)last words"):
                fleet.check_alive()
        finally:
            process.kill()
    assert not daemon.is_serving()
