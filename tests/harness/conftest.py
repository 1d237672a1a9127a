"""Fixtures for the tests of the Python package that need no guest."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from penstock.storage import disks, pools, snapshots, transfers
from penstock.target import running_target
from penstock.util.units import MIB

from ..framework import commands
from ..framework.fork_server import PROGRAM
from ..framework.mock_libvirt import MockLibvirt


def short_folder():
    """A new folder whose path is short enough for sockets, and which QEMU's user may enter."""
    folder = Path(tempfile.mkdtemp(prefix="penstock-", dir="/var/tmp"))
    folder.chmod(0o711)
    return folder


@pytest.fixture(autouse=True)
def state_dir(monkeypatch):
    """The test's own folder for fleets, and for the default RPC socket."""
    folder = short_folder()
    monkeypatch.setenv("PENSTOCK_STATE_DIR", str(folder))
    monkeypatch.setenv("PENSTOCK_RPC_SOCKET", str(folder / "rpc.sock"))
    monkeypatch.delenv("LIBVIRT_DEFAULT_URI", raising=False)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def penstock(tmp_path):
    """Runs the command in `tmp_path`. Checks its status, and that it printed no traceback.

    The command is forked from a process that has the package loaded, unless `installed` is true.
    """

    def run(*arguments, status=0, env=None, installed=False):
        if installed:
            words, whole = [PROGRAM, *map(str, arguments)], os.environ | (env or {})
            done = subprocess.run(words, capture_output=True, text=True, cwd=tmp_path, env=whole)
        else:
            done = commands.run(*arguments, cwd=tmp_path, env=env)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


@pytest.fixture
def target(state_dir):
    """The client of a target on the default socket."""
    with running_target(state_dir) as running:
        yield running.client


@pytest.fixture
def tank(target, state_dir):
    """A pool of 64 MiB named `tank`."""
    return pools.create(target, "tank", state_dir / "tank.raw", size_bytes=64 * MIB)


@pytest.fixture
def content(target, state_dir):
    """Reads a whole disk or snapshot."""

    def read(name):
        transfers.export_image(target, name, state_dir / "content", overwrite=True)
        return (state_dir / "content").read_bytes()

    return read


@pytest.fixture(scope="session")
def _shared_target():
    folder = short_folder()
    with running_target(folder) as running:
        pools.create(running.client, "tank", folder / "tank.raw", size_bytes=64 * MIB)
        disks.create(running.client, "plain", backend="null", size_bytes=MIB)
        disks.create_in_pool(running.client, "data", "tank", 4 * MIB)
        snapshots.take(running.client, "data", "one")
        yield running.client
    shutil.rmtree(folder)


@pytest.fixture
def unchanged_target(_shared_target, monkeypatch, tmp_path):
    """A shared target for commands that must be refused. The test fails if it changes anything.

    It has the pool `tank`, its disk `data` with the snapshot `one`, and the null disk `plain`.
    """

    def everything():
        views = _shared_target.bdevs(), _shared_target.controllers()
        limits = _shared_target.call("penstock_qos_get")
        return views, limits, pools.list_pools(_shared_target), list(tmp_path.iterdir())

    monkeypatch.setenv("PENSTOCK_RPC_SOCKET", str(_shared_target.rpc_socket))
    before = everything()
    yield _shared_target
    assert everything() == before


@pytest.fixture(scope="session")
def hypervisors():
    """One libvirtd for all tests, so each must give its domains names of their own."""
    folder = short_folder()
    (folder / "l").mkdir(mode=0o711)
    with MockLibvirt(folder / "l") as running:
        yield running
    shutil.rmtree(folder)
