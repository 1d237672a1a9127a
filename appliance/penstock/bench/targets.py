"""Starts the targets under test, each for the length of a block.

All of a target's threads are confined to one core, so that none can borrow the generator's.
"""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path

from penstock.baselines.common import set_affinity
from penstock.baselines.spdk import export
from penstock.load import spdk
from penstock.specs import Bus
from penstock.target import RpcError, Target, running_target
from penstock.util import processes
from penstock.util.waiting import wait_until

PENSTOCKD, SPDK, STORAGE_DAEMON = "penstockd", "SPDK", "qemu-storage-daemon"
BASELINE = "the baseline"
DETACH_TIMEOUT_S = 10
MEMORY_MIB = 1024
SPDK_BUFFERS_MIB_PER_DEVICE = 8
# Its name before DPDK 23.11, and since.
_CONNECTION_THREADS = ("vhost-events", "dpdk-vhost-evt")


@dataclass(frozen=True)
class Server:
    """A running penstockd or SPDK."""

    name: str
    client: Target
    process: subprocess.Popen[bytes]
    socket_dir: Path
    core: int
    _numbers: Iterator[int] = field(default_factory=count)

    def attach(self, protocol: Bus, bdevs: Sequence[str]) -> list[Path]:
        """Give each bdev a controller of its own, and return their sockets."""
        sockets = []
        for bdev in bdevs:
            name = f"vhost.{next(self._numbers)}"
            export(self.client, name, bdev, scsi=protocol == "scsi")
            sockets.append(self.socket_dir / name)
        # Controllers and stores may have brought new threads.
        set_affinity(self.process.pid, [self.core])
        if self.name == SPDK:
            _free_connection_thread(self.process.pid)
        return sockets

    def detach(self, sockets: Sequence[Path]) -> None:
        """Delete blk controllers, waiting for the target to notice that the generator has left."""

        def delete(name: str) -> bool:
            with suppress(RpcError):
                return bool(self.client.call("vhost_delete_controller", ctrlr=name))
            return False

        for socket in sockets:
            if not wait_until(partial(delete, socket.name), DETACH_TIMEOUT_S, interval_s=0.01):
                # This time the target's reason is raised.
                self.client.call("vhost_delete_controller", ctrlr=socket.name)

    def status_number(self, key: str) -> int:
        """A number from the process's /proc/PID/status, such as "VmRSS" in KiB."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition(f"\n{key}:")[2].split()[0])


def _free_connection_thread(pid: int) -> None:
    """Let the thread that answers SPDK's vhost-user messages use any core. It does no I/O.

    Beside a reactor that never sleeps, it would take seconds to connect dozens of disks.
    """
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):  # The thread has ended.
            if (thread / "comm").read_text().strip() in _CONNECTION_THREADS:
                os.sched_setaffinity(int(thread.name), os.sched_getaffinity(0))


def count_started(client: Target) -> int:
    """How many of a target's controllers serve a generator."""
    sessions = [it["sessions"] for it in client.controllers().values()]
    return sum(bool(it and it[0]["started"]) for it in sessions)


@contextmanager
def penstockd(core: int, *flags: str) -> Iterator[Server]:
    """Run our target with its default settings, and no devices."""
    with (
        scratch() as folder,
        running_target(
            folder, cores=[core], memory_mib=MEMORY_MIB, extra_args=["-u", *flags]
        ) as ours,
    ):
        set_affinity(ours.process.pid, [core])
        yield Server(PENSTOCKD, ours.client, ours.process, ours.socket_dir, core)


@contextmanager
def other_build(program: Path) -> Iterator[None]:
    """Within the block, whatever starts penstockd starts this program."""
    usual = processes.find_own_program(PENSTOCKD)
    os.environ["PENSTOCKD"] = str(program.absolute())
    try:
        yield
    finally:
        os.environ["PENSTOCKD"] = str(usual)


@contextmanager
def spdk_vhost(tree: Path, core: int, devices: int) -> Iterator[Server]:
    """Run SPDK's `vhost` with no devices, and with buffers for this many."""
    with scratch() as folder:
        client, log = Target(folder / "rpc.sock"), folder / "spdk.log"
        memory_mib = MEMORY_MIB + SPDK_BUFFERS_MIB_PER_DEVICE * devices
        program, flags = spdk.find_program(tree, "vhost"), ("-S", str(folder), "--wait-for-rpc")
        command = spdk.app_command(program, [core], client.rpc_socket, memory_mib, *flags)
        with processes.background(command, log, env=spdk.environment(folder)) as process:
            spdk.initialise(process, log, client, devices)
            set_affinity(process.pid, [core])
            try:
                yield Server(SPDK, client, process, folder, core)
            finally:
                # It holds nothing worth the second that it takes to shut down.
                process.kill()


def side_by_side(stack: ExitStack, spdk_dir: Path | None, core: int, devices: int) -> list[Server]:
    """Run penstockd, and SPDK if it is given, on one core. Each is paused unless `resumed`."""
    starts = [penstockd(core), *([spdk_vhost(spdk_dir, core, devices)] if spdk_dir else [])]
    servers = [stack.enter_context(start) for start in starts]
    for server in servers:
        stack.enter_context(paused(server.process))
    return servers


@contextmanager
def paused(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Keep a process off its core for the length of the block. An idle target may still poll."""
    try:
        process.send_signal(signal.SIGSTOP)
        yield
    finally:
        process.send_signal(signal.SIGCONT)


@contextmanager
def resumed(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Let a `paused` process run for the length of the block."""
    try:
        process.send_signal(signal.SIGCONT)
        yield
    finally:
        process.send_signal(signal.SIGSTOP)


@contextmanager
def scratch(parent: Path | None = None) -> Iterator[Path]:
    """A folder for the length of the block."""
    folder = tempfile.TemporaryDirectory(prefix="penstock-bench-", dir=parent)
    try:
        yield Path(folder.name)
    finally:
        # Removing a store's file can take seconds.
        with processes.uninterrupted():
            folder.cleanup()
