"""Fixtures for the load generator's tests: the program itself and a qemu-storage-daemon disk."""

import json
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest

from penstock.util import processes

from ..framework.waiting import wait_until

DEADLINE_S = 60


class Generator:
    """Runs a subcommand of `penstock-perf`."""

    def __init__(self, stack, *words):
        self._stack, self._words = stack, words

    def start(self, *flags):
        command = [processes.find_own_program("penstock-perf"), *self._words, *map(str, flags)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = self._stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        self._stack.callback(process.kill)
        return process

    def finish(self, process):
        stdout, stderr = process.communicate(timeout=DEADLINE_S)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def run(self, *flags):
        """A short run, however it ends."""
        return self.finish(self.start("-t", 0.2, *flags))

    def measure(self, *flags, least=1, status=0):
        """A run that is long enough for each device to complete `least` requests.

        A busy host may give a short one no time at all. Every run must end with `status`.
        """
        for seconds in (0.2, 0.8, 3.2, 12.8):
            done = self.finish(self.start("-t", seconds, "--format", "json", *flags))
            assert done.returncode == status, done.stderr
            if all(device["ios"] >= least for device in json.loads(done.stdout)["devices"]):
                return done
        pytest.fail(f"a device completed fewer than {least} requests: {done.stdout}")

    def report(self, *flags, least=1):
        """The JSON report of a run that must succeed."""
        done = self.measure(*flags, least=least)
        assert done.stderr == ""
        return json.loads(done.stdout)


@dataclass
class Export:
    """A disk that qemu-storage-daemon serves."""

    socket: Path
    image: Path
    process: subprocess.Popen

    def await_first_write(self):
        wait_until(lambda: self.image.stat().st_blocks > 0)


@pytest.fixture
def folder():
    """Unlike `tmp_path`, short enough for socket addresses."""
    with tempfile.TemporaryDirectory(prefix="perf-") as name:
        yield Path(name)


@pytest.fixture
def perf():
    with ExitStack() as stack:
        yield Generator(stack, "vhost")


@pytest.fixture
def perf_bdev():
    with ExitStack() as stack:
        yield Generator(stack, "bdev", "--no-huge")


@pytest.fixture
def perf_nvme():
    with ExitStack() as stack:
        yield Generator(stack, "nvme", "--no-huge")


@dataclass
class Bdevs:
    """A configuration with a bdev of each kind, and the file beneath the one named `file`."""

    config: Path
    image: Path

    def add(self, method, **params):
        document = json.loads(self.config.read_text())
        document["subsystems"][0]["config"].append({"method": method, "params": params})
        self.config.write_text(json.dumps(document))


@pytest.fixture
def bdevs(folder):
    """`ram`, `file`, `basep0`, `basep1`, `pool/volume` and `driven1`, of 4 MiB each."""
    made = Bdevs(folder / "config.json", folder / "file.img")
    made.config.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": []}]}))
    with made.image.open("wb") as file:
        file.truncate(4 << 20)
    for name, mib in (("ram", 4), ("base", 8), ("store", 16)):
        made.add("bdev_malloc_create", name=name, block_size=4096, num_blocks=mib << 8)
    made.add("bdev_uring_create", name="file", filename=str(made.image))
    made.add("bdev_split_create", base_bdev="base", split_count=2)
    made.add("bdev_lvol_create_lvstore", bdev_name="store", lvs_name="pool")
    volume = {"lvol_name": "volume", "size_in_mib": 4, "thin_provision": True}
    made.add("bdev_lvol_create", lvs_name="pool", **volume)
    made.add("bdev_nvme_attach_controller", name="drive", trtype="memory", traddr="size_mib=4")
    # Tools skip it. Otherwise it would claim its bdev.
    made.add("vhost_create_blk_controller", ctrlr="vhost.0", dev_name="ram")
    return made


@pytest.fixture
def export(folder):
    """Serves a 4 MiB file, or the node that `node` makes of it, with these export options."""
    with ExitStack() as stack:

        def serve(name="disk", node=lambda file: file, options="writable=on"):
            socket, image, pid, log = (
                folder / f"{name}.{x}" for x in ("sock", "img", "pid", "log")
            )
            with image.open("wb") as file:
                file.truncate(4 << 20)
            blockdev = {"node-name": "disk", **node({"driver": "file", "filename": str(image)})}
            address = f"addr.type=unix,addr.path={socket}"
            command = [processes.require_program("qemu-storage-daemon"), "--pidfile", pid]
            command += ["--blockdev", json.dumps(blockdev)]
            command += ["--export", f"vhost-user-blk,id=e,node-name=disk,{address},{options}"]
            process = stack.enter_context(processes.background(command, log))
            stack.callback(process.wait)
            stack.callback(process.kill)
            wait_until(lambda: pid.exists() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            return Export(socket, image, process)

        yield serve
