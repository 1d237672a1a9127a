"""Fixtures for the tests that boot real guests under libvirt.

Booting is most of their cost, so each module shares its guests among its tests.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(scope="module", autouse=True)
def state_dir():
    """A folder of the module's own for fleets, short enough for sockets and open to QEMU's user."""
    folder = Path(tempfile.mkdtemp(prefix="penstock-", dir="/var/tmp"))
    folder.chmod(0o711)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PENSTOCK_STATE_DIR", str(folder))
        patch.delenv("LIBVIRT_DEFAULT_URI", raising=False)
        patch.delenv("PENSTOCK_RPC_SOCKET", raising=False)
        yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def penstock_command():
    return str(Path(sys.executable).with_name("penstock"))


@pytest.fixture(scope="session")
def penstock(penstock_command):
    """Runs the command, and checks its exit status."""

    def run(*arguments, status=0, env=None):
        done = subprocess.run(
            [penstock_command, *map(str, arguments)],
            capture_output=True,
            text=True,
            env=os.environ | (env or {}),
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def leftovers(state_dir):
    """Lists the files, processes, sockets and mounts that still mention the state folder."""

    def find():
        found = [str(path) for path in state_dir.iterdir()]
        for table in ("/proc/net/unix", "/proc/mounts"):
            found += [row for row in Path(table).read_text().splitlines() if str(state_dir) in row]
        for process in Path("/proc").glob("[0-9]*"):
            try:
                words = (process / "cmdline").read_bytes()
                inherited = (process / "environ").read_bytes()
            except OSError:
                continue
            if bytes(state_dir) in words + inherited:
                found.append(words.replace(b"\0", b" ").decode())
        return found

    return find


@pytest.fixture(scope="session")
def verify():
    """Writes a disk with fio and reads it back under crc32c. Returns fio's report of each job."""

    def run(guest, device, *options):
        output = guest.run(
            "fio",
            "--output-format=json",
            f"--filename={device}",
            "--ioengine=libaio",
            "--direct=1",
            "--thread",
            "--rw=randwrite",
            "--iodepth=8",
            "--verify=crc32c",
            "--verify_fatal=1",
            "--verify_state_save=0",
            *options,
            timeout_s=600,
        )
        jobs = json.loads(output[output.index("{") :])["jobs"]
        for job in jobs:
            assert job["error"] == 0
            assert job["read"]["io_bytes"] > 0, f"{job['jobname']} verified nothing"
        return jobs

    return run
