"""The contenders: each serves a case's devices from one core, for the length of a block.

All of a target's threads are confined to that core, so none can borrow the generator's.
"""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Protocol

from penstock.baselines import spdk, storage_daemon
from penstock.baselines.common import await_start, set_affinity
from penstock.bench.cases import PENSTOCKD, SPDK, STORAGE_DAEMON, Case, Transport
from penstock.errors import PenstockError
from penstock.target import RpcError, Target, running_target
from penstock.util import processes

DETACH_TIMEOUT_S = 10
MEMORY_MIB = 1024
SPDK_BUFFERS_MIB_PER_DEVICE = 8


class Contender(Protocol):
    """A target under test."""

    @property
    def name(self) -> str: ...

    def version(self) -> str:
        """The first line that its program prints for --version."""

    def supports(self, case: Case) -> bool:
        """Whether it has the case's protocol and stack."""

    def serve(self, case: Case, core: int, folder: Path) -> AbstractContextManager[list[Path]]:
        """Run it with its files in `folder`, and give the socket of each device."""


@dataclass(frozen=True)
class Server:
    """A running penstockd or SPDK."""

    name: str
    client: Target
    process: subprocess.Popen[bytes]
    socket_dir: Path
    core: int
    _numbers: Iterator[int] = field(default_factory=count)

    def attach(self, protocol: Transport, bdevs: Sequence[str]) -> list[Path]:
        """Give each bdev a controller of its own, and return their sockets."""
        sockets = []
        for bdev in bdevs:
            name = f"vhost.{next(self._numbers)}"
            spdk.export(self.client, name, bdev, scsi=protocol == "scsi")
            sockets.append(self.socket_dir / name)
        # Controllers and stores may have brought new threads.
        _confine(self.process, self.core)
        return sockets

    def detach(self, sockets: Sequence[Path]) -> None:
        """Delete blk controllers, waiting for the target to notice that the generator has left."""
        deadline = time.monotonic() + DETACH_TIMEOUT_S
        for socket in sockets:
            while True:
                try:
                    self.client.call("vhost_delete_controller", ctrlr=socket.name)
                    break
                except RpcError:
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.01)


@contextmanager
def paused(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Keep a process off its core for the length of the block."""
    try:
        process.send_signal(signal.SIGSTOP)
        yield
    finally:
        process.send_signal(signal.SIGCONT)


@contextmanager
def alone(server: Server, servers: Sequence[Server]) -> Iterator[None]:
    """Pause all servers but one, because an idle target may still poll."""
    with ExitStack() as stack:
        for other in servers:
            if other is not server:
                stack.enter_context(paused(other.process))
        yield


@dataclass(frozen=True)
class Penstockd:
    """Our target, with its default settings."""

    name: str = PENSTOCKD

    def version(self) -> str:
        return _version_of(processes.find_own_program("penstockd"))

    def supports(self, case: Case) -> bool:
        return True

    @contextmanager
    def serve(self, case: Case, core: int, folder: Path) -> Iterator[list[Path]]:
        with self.start(core, folder) as server:
            yield _serve_stack(server, case)

    @contextmanager
    def start(self, core: int, folder: Path, *flags: str) -> Iterator[Server]:
        """Run it with no devices."""
        with running_target(
            folder, cores=[core], memory_mib=MEMORY_MIB, extra_args=["-u", *flags]
        ) as ours:
            _confine(ours.process, core)
            yield Server(self.name, ours.client, ours.process, ours.socket_dir, core)


@dataclass(frozen=True)
class Spdk:
    """The `vhost` application of a built SPDK tree."""

    tree: Path
    name: str = SPDK

    @property
    def program(self) -> Path:
        return spdk.program_of(self.tree)

    @property
    def bdevperf(self) -> Path | None:
        """None if the tree was built without its examples."""
        program = self.tree.absolute() / "build" / "examples" / "bdevperf"
        return program if os.access(program, os.X_OK) else None

    def version(self) -> str:
        if not os.access(self.program, os.X_OK):
            raise PenstockError(f"{self.program} does not exist; name a built SPDK tree")
        return _version_of(self.program)

    def supports(self, case: Case) -> bool:
        return True

    @contextmanager
    def serve(self, case: Case, core: int, folder: Path) -> Iterator[list[Path]]:
        with self.start(core, folder, case.devices) as server:
            yield _serve_stack(server, case)

    @contextmanager
    def start(self, core: int, folder: Path, devices: int) -> Iterator[Server]:
        """Run it with no devices, and with buffers for this many."""
        client, log = Target(folder / "rpc.sock"), folder / "spdk.log"
        memory_mib = MEMORY_MIB + SPDK_BUFFERS_MIB_PER_DEVICE * devices
        command = spdk.command(self.tree, [core], client.rpc_socket, folder, memory_mib)
        with processes.background(command, log, env=spdk.environment(folder)) as process:
            spdk.initialise(process, log, client, devices)
            _confine(process, core)
            yield Server(self.name, client, process, folder, core)


@dataclass(frozen=True)
class StorageDaemon:
    """qemu-storage-daemon, with every export on one polling I/O thread."""

    name: str = STORAGE_DAEMON

    def version(self) -> str:
        return _version_of(processes.require_program(STORAGE_DAEMON))

    def supports(self, case: Case) -> bool:
        return case.load.protocol == "blk" and case.stack.blockdevs is not None

    @contextmanager
    def serve(self, case: Case, core: int, folder: Path) -> Iterator[list[Path]]:
        assert case.stack.blockdevs is not None
        blockdevs = case.stack.blockdevs(case.devices)
        sockets = [folder / f"vhost.{index}" for index in range(case.devices)]
        pid_file, log = folder / "pid", folder / "storage-daemon.log"
        nodes = [str(blockdev["node-name"]) for blockdev in blockdevs[-case.devices :]]
        exports = [storage_daemon.Export(*pair) for pair in zip(nodes, sockets, strict=True)]
        command = storage_daemon.command(blockdevs, exports, pid_file)
        with processes.background(command, log) as process:
            await_start(self.name, process, log, pid_file.exists)
            _confine(process, core)
            yield sockets


@contextmanager
def side_by_side(spdk: Spdk | None, core: int, devices: int) -> Iterator[list[Server]]:
    """penstockd, then SPDK if it is given, on one core. Use each of them `alone`."""
    with ExitStack() as stack:

        def folder() -> Path:
            return stack.enter_context(scratch())

        servers = [stack.enter_context(Penstockd().start(core, folder()))]
        if spdk:
            servers.append(stack.enter_context(spdk.start(core, folder(), devices)))
        yield servers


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


def _version_of(program: Path) -> str:
    return processes.run(str(program), "--version").partition("\n")[0]


def _serve_stack(server: Server, case: Case) -> list[Path]:
    return server.attach(case.load.protocol, case.stack.create_bdevs(server.client, case.devices))


def _confine(process: subprocess.Popen[bytes], core: int) -> None:
    set_affinity(process.pid, [core])
