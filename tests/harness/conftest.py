"""Fixtures for the harness tests that need no guest."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def state_dir(monkeypatch):
    """A folder of the test's own for fleets, short enough for sockets and open to QEMU's user."""
    folder = Path(tempfile.mkdtemp(prefix="penstock-", dir="/var/tmp"))
    folder.chmod(0o711)
    monkeypatch.setenv("PENSTOCK_STATE_DIR", str(folder))
    monkeypatch.setenv("PENSTOCK_RPC_SOCKET", str(folder / "rpc.sock"))
    monkeypatch.delenv("LIBVIRT_DEFAULT_URI", raising=False)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def penstock(tmp_path):
    """Runs the command in `tmp_path`. Checks its status, and that it printed no traceback."""

    def run(*arguments, status=0, env=None):
        done = subprocess.run(
            [Path(sys.executable).with_name("penstock"), *map(str, arguments)],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env=os.environ | (env or {}),
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run
