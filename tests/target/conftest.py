"""Fixtures for the target's tests. Loop devices, hugepages and other users need root or sudo."""

import os
import signal
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest

from ..framework.rig import AS_ROOT, DRIVERS, Rig, make_file, run

pytest.register_assert_rewrite("tests.target.first_release")


@pytest.fixture
def folder():
    """Unlike `tmp_path`, short enough for socket addresses."""
    with tempfile.TemporaryDirectory(prefix="target-") as name:
        yield Path(name)


@pytest.fixture
def start(folder):
    """Starts a daemon in `folder`, with the options of `start_target`."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(Rig(folder, **options))


@pytest.fixture
def rig(start):
    return start()


@pytest.fixture
def boot(start, folder):
    """Starts a daemon on the state folder, after killing the one that it is given."""

    def boot(old=None, **options):
        if old:
            old.stop(signal.SIGKILL)
        return start(extra_args=["--state-dir", folder / "state"], **options)

    return boot


@pytest.fixture(scope="module")
def shared_rig():
    """One daemon for a file's tests, where each makes its own disks."""
    with tempfile.TemporaryDirectory(prefix="target-") as name, Rig(Path(name)) as rig:
        yield rig


@pytest.fixture(params=DRIVERS)
def kind(request):
    return request.param


@pytest.fixture(params=["split", "packed"])
def ring_format(request, monkeypatch):
    monkeypatch.setattr(Rig, "offers_packed", request.param == "packed")
    return request.param


@pytest.fixture
def hugepages():
    """Adds 32 MiB to the pool of 2 MiB pages. Name it before the fixtures that use them."""
    pool = Path("/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages")

    def grow(pages):
        before = int(pool.read_text())
        run(*AS_ROOT, "tee", pool, input=str(max(before + pages, 0)))
        return int(pool.read_text()) - before

    added = grow(16)
    try:
        assert added > 0, "the host has no memory for hugepages"
        yield
    finally:
        grow(-min(max(added, 0), 16))


@dataclass
class Loop:
    """A block device over a file of ours."""

    path: Path
    file: Path

    def flushes(self):
        return int(Path(f"/sys/block/{self.path.name}/stat").read_text().split()[15])


@pytest.fixture
def loop(request, folder):
    """A loop device. An indirect parameter gives its sector size."""
    file = make_file(folder / "loop.img")
    losetup = [*AS_ROOT, "/sbin/losetup"]
    sector = f"--sector-size={getattr(request, 'param', 512)}"
    path = Path(run(*losetup, "--find", "--show", sector, file).stdout.strip())
    owner = path.stat().st_uid
    try:
        run(*AS_ROOT, "chown", os.geteuid(), path)
        yield Loop(path, file)
    finally:
        run(*AS_ROOT, "chown", owner, path)
        run(*losetup, "--detach", path)


@pytest.fixture
def small_file_system(folder):
    mount = folder / "small"
    mount.mkdir()
    run(*AS_ROOT, "mount", "-t", "tmpfs", "-o", "size=1M", "tmpfs", mount)
    yield mount
    run(*AS_ROOT, "umount", mount)
