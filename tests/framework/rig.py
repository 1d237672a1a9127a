"""A `penstockd` under test: short ways to build disks on it, attach guests and look inside it."""

import itertools
import json
import os
import random
import re
import select
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from penstock.target import start_target
from penstock.util import processes

from .mock_guest.blk import Blk
from .mock_guest.memory import MEMFD_NAME, MIB
from .mock_guest.protocol import DEADLINE_S
from .mock_guest.scsi import Scsi
from .waiting import wait_until

DRIVERS = {"blk": Blk, "scsi": Scsi}
DISK_BYTES = 8 * MIB
# The simulated drive's profiles, but for the one that loses data.
DRIVE_PROFILES = [
    *("p4510", "pm1725", "cached", "trims-to-ones", "all-ones-in-reset", "slow-start"),
    *("fails-first-start", "refuses-zeroes", "refuses-sgl", "one-queue", "512e", "large-unit"),
]
DRIVE_SHAPES = {
    "nvme": "",
    "nvme_prp": "sgl=off,mdts_kib=16,entries=32",
    "nvme_cached": "cache=on",
    **{f"nvme:{name}": f"profile={name}" for name in DRIVE_PROFILES},
}
AS_ROOT = [] if os.geteuid() == 0 else ["sudo", "-n"]
NOBODY = 65534
AS_NOBODY = [*AS_ROOT, "setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]

noise = random.Random(0).randbytes
either_format = pytest.mark.usefixtures("ring_format")


def run(*command, check=True, **options):
    command = [str(word) for word in command]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def make_file(path, size=DISK_BYTES):
    with path.open("wb") as file:
        file.truncate(size)
    return path


def sockets_in(folder):
    return [path for path in folder.rglob("*") if path.is_socket()]


def write_config(path, *calls):
    """Write a configuration of these methods and parameters."""
    config = [{"method": method, "params": params} for method, params in calls]
    path.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": config}]}))
    return path


def round_trips(guest, offset=0, size=4096, **how):
    """Whether new data can be written and read back."""
    data = noise(size)
    guest.write(offset, data, **how)
    return guest.read(offset, size, **how) == data


def spdk_rpc(rig, *words, **options):
    program = Path(sys.executable).with_name("spdk-rpc")
    return run(program, "-s", rig.client.rpc_socket, *words, **options).stdout


def script(rig, commands):
    """Without a command, the client takes one from each line of its input."""
    return spdk_rpc(rig, input="".join(f"{command}\n" for command in commands))


class Successor:
    """A daemon that an upgrade started. It is not our child, so its exit status is unknown."""

    def __init__(self, pid):
        self.pid, self._fd = pid, os.pidfd_open(pid)

    def send_signal(self, number):
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._fd, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def wait(self, timeout=DEADLINE_S):
        poller = select.poll()
        poller.register(self._fd, select.POLLIN)
        assert poller.poll(timeout * 1000), "it never ended"
        return 0

    def __del__(self):
        os.close(self._fd)


class Rig(ExitStack):
    """On exit the guests leave, and the daemon must still be there to shut down cleanly."""

    # Whether `serve` offers packed rings, which a mock guest then takes.
    offers_packed = False

    def __init__(self, folder, **options):
        super().__init__()
        self.folder = folder
        self.running = start_target(folder, **options)
        self.client, self.process = self.running.client, self.running.process
        self.call = self.client.call
        self.proc = Path(f"/proc/{self.process.pid}")
        self._numbers = itertools.count()
        self._stopped = False
        self.callback(self._finish)

    def _finish(self):
        try:
            assert self._stopped or self.stop() == 0, self.log()
            assert "panicked" not in self.log()
        finally:
            self.process.kill()
            self.process.wait()

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.await_exit()

    def upgrade(self, **params):
        params.setdefault("drain_timeout_ms", DEADLINE_S * 1000 // 2)
        reply, old = self.call("penstock_upgrade", **params), self.process
        self.process, self.proc = Successor(reply["pid"]), Path(f"/proc/{reply['pid']}")
        assert old.wait(DEADLINE_S) == 0
        return reply

    def await_exit(self):
        self._stopped = True
        return self.process.wait(DEADLINE_S)

    def log(self):
        return self.running.log.read_text()

    def file(self, name, size=DISK_BYTES):
        return make_file(self.folder / f"{name}.img", size)

    def bdev(self, kind="malloc", block_bytes=512, size=DISK_BYTES):
        """Make a bdev and return its name. "split-aio" is the middle third of an aio bdev, and
        "thin-aio", "thick-aio" and "clone-aio" are logical volumes in a store on one.
        "uring+sqpoll" has that option set, and "nvme:p4510" is a drive with that profile."""
        layer, _, below = kind.partition("-")
        if layer in ("thin", "thick", "clone"):
            return self._volume(layer, self.bdev(below, block_bytes, 3 * size + 4 * MIB), size)
        if kind.startswith("split-"):
            base = self.bdev(kind.removeprefix("split-"), block_bytes, 3 * size)
            return self.call("bdev_split_create", base_bdev=base, split_count=3)[1]
        if kind in DRIVE_SHAPES:
            shape = f"size_mib={size // MIB},block={block_bytes},namespaces=2,{DRIVE_SHAPES[kind]}"
            return self.drive(shape)[1]
        kind, *options = kind.split("+")
        name = f"{kind}{next(self._numbers)}"
        if kind in ("aio", "uring"):
            extent = {"filename": self.file(name, size), **dict.fromkeys(options, True)}
        else:
            extent = {"num_blocks": size // block_bytes}
        return self.call(f"bdev_{kind}_create", name=name, block_size=block_bytes, **extent)

    def drive(self, shape="", name=None):
        """Attach an NVMe controller in memory, and return the names of its bdevs."""
        name = name or f"Nvme{next(self._numbers)}"
        return self.call("bdev_nvme_attach_controller", name=name, trtype="memory", traddr=shape)

    def _volume(self, layer, base, size):
        store = f"on-{base}"
        self.call("bdev_lvol_create_lvstore", bdev_name=base, lvs_name=store)
        shape = {"size_in_mib": size // MIB, "thin_provision": layer != "thick"}
        volume = self.call("bdev_lvol_create", lvs_name=store, lvol_name="disk", **shape)
        if layer != "clone":
            return volume
        guest = self.guest("blk", volume)
        guest.write(0, noise(size))
        self.detach(guest)
        snapshot = self.call("bdev_lvol_snapshot", lvol_name=volume, snapshot_name="image")
        return self.call("bdev_lvol_clone", snapshot_name=snapshot, clone_name="clone")

    def delayed(self, base, *, read_s=0, write_s=0):
        latencies = {
            f"{figure}_{op}_latency": int(seconds * 1e6)
            for figure in ("avg", "p99")
            for op, seconds in (("read", read_s), ("write", write_s))
        }
        return self.call("bdev_delay_create", name=f"slow-{base}", base_bdev_name=base, **latencies)

    def serve(self, kind="blk", bdev=None, cpumask=None, **disk):
        """Make a controller for a bdev, by default a new malloc one, and return its name."""
        name, bdev = f"{kind}.{next(self._numbers)}", bdev or self.bdev()
        controller = {"ctrlr": name, "cpumask": cpumask, "packed_ring": self.offers_packed or None}
        if kind == "blk":
            self.call("vhost_create_blk_controller", dev_name=bdev, **controller, **disk)
        else:
            self.call("vhost_create_scsi_controller", **controller)
            self.add_target(name, 0, bdev, **disk)
        return name

    def add_target(self, controller, number, bdev, **disk):
        where = {"ctrlr": controller, "scsi_target_num": number}
        return self.call("vhost_scsi_controller_add_target", **where, bdev_name=bdev, **disk)

    def socket(self, controller):
        return self.running.socket_dir / controller

    def connect(self, controller, **options):
        """Attach a guest to a controller whose name starts with its kind."""
        guest = DRIVERS[controller.split(".")[0]](self.socket(controller), **options)
        self.callback(guest.close)
        return guest

    def guest(self, kind="blk", bdev=None, **options):
        return self.connect(self.serve(kind, bdev), **options)

    def detach(self, guest):
        """The guest leaves, and its controller is deleted."""
        guest.close()
        self.call("vhost_delete_controller", ctrlr=guest.path.name)

    def status(self, guest):
        """What RPC says of a guest's controller."""
        return self.client.controllers()[guest.path.name]

    def in_flight(self, guest):
        return self.status(guest)["sessions"][0]["inflight_task_cnt"]

    def await_taken(self, guest, request):
        """Wait until the target has fetched a guest's only request. After earlier ones, call
        `await_idle` before making it."""
        wait_until(lambda: self.in_flight(guest) or request.is_done())

    def await_idle(self, guest):
        """A request is counted as in flight until just after the guest has its answer."""
        wait_until(lambda: not self.in_flight(guest))

    def await_sleep(self):
        """Wait until the first reactor has stopped polling."""
        wait_until(lambda: self.call("framework_get_reactors")["reactors"][0]["in_interrupt"])

    def iostat(self, bdev):
        return self.call("bdev_get_iostat", name=bdev)["bdevs"][0]

    def config(self):
        names = [entry["subsystem"] for entry in self.call("framework_get_subsystems")]
        return {name: self.call("framework_get_config", name=name) for name in names}

    def save_config(self):
        calls = itertools.chain.from_iterable(self.config().values())
        return write_config(
            self.folder / "saved.json", *((c["method"], c.get("params", {})) for c in calls)
        )

    def guest_mappings(self):
        return (self.proc / "maps").read_text().count(f"memfd:{MEMFD_NAME}")

    def descriptor_count(self):
        return len(list((self.proc / "fd").iterdir()))

    def context_switches(self):
        total = 0
        for task in (self.proc / "task").iterdir():
            # The thread of an RPC client ends soon after its call.
            with suppress(FileNotFoundError, ProcessLookupError):
                counts = re.findall(r"ctxt_switches:\s+(\d+)", (task / "status").read_text())
                total += sum(map(int, counts))
        return total

    def cpu_ticks(self):
        user, system = (self.proc / "stat").read_text().split()[13:15]
        return int(user) + int(system)

    @contextmanager
    def traced(self, calls, error=None):
        """Yields a function that returns these system calls of the daemon, so far. With `error`,
        they all fail with that."""
        trace, log = self.folder / "trace", self.folder / "strace.log"
        trace.touch()
        command = [*AS_ROOT, processes.require_program("strace"), "-f", "-e", f"trace={calls}"]
        command += ["-e", f"inject={calls}:error={error}"] if error else []
        with log.open("w") as errors:
            tracer = subprocess.Popen(
                [*command, "-o", trace, f"-p{self.process.pid}"], stderr=errors
            )
        try:
            wait_until(lambda: "attached" in log.read_text() or tracer.poll() is not None)
            assert tracer.poll() is None, log.read_text()
            yield trace.read_text
        finally:
            tracer.terminate()
            tracer.wait(DEADLINE_S)
