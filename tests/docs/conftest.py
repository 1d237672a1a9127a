"""Gives each example of the manual a home directory and an environment of its own."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from .pages import REPO


@pytest.fixture
def state_dir(monkeypatch):
    """A directory that is short enough for sockets, and that QEMU's user may cross."""
    directory = Path(tempfile.mkdtemp(prefix="penstock-", dir="/var/tmp"))
    directory.chmod(0o711)
    monkeypatch.setenv("PENSTOCK_STATE_DIR", str(directory))
    monkeypatch.setenv("PENSTOCK_RPC_SOCKET", str(directory / "rpc.sock"))
    monkeypatch.delenv("LIBVIRT_DEFAULT_URI", raising=False)
    yield directory
    shutil.rmtree(directory)


@pytest.fixture
def programs_in_path(monkeypatch):
    """Puts the programs under test first in PATH, as installing them would."""
    target = Path(os.environ.get("PENSTOCKD", REPO / "build/bin/penstockd"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{target.parent}", prepend=":")
