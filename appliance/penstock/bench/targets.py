"""The contenders: each serves a case's devices from one core, for the length of a block.

All of a target's threads are confined to that core, so none can borrow the generator's.
"""

import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from penstock import processes
from penstock.bench.cases import PENSTOCKD, SPDK, STORAGE_DAEMON, Case
from penstock.errors import PenstockError
from penstock.target import Target, check_socket_path, running_target

START_TIMEOUT_S = 60
MEMORY_MIB = 1024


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
class Penstockd:
    """Our target, with its default settings."""

    name: str = PENSTOCKD

    def version(self) -> str:
        return _version_of(processes.find_own_program("penstockd"))

    def supports(self, case: Case) -> bool:
        return True

    @contextmanager
    def serve(self, case: Case, core: int, folder: Path) -> Iterator[list[Path]]:
        with running_target(folder, cores=[core], memory_mib=MEMORY_MIB, extra_args=["-u"]) as ours:
            sockets = _create_controllers(ours.client, case, ours.socket_dir)
            _confine(ours.process, core)
            yield sockets


@dataclass(frozen=True)
class Spdk:
    """The `vhost` application of a built SPDK tree."""

    tree: Path
    name: str = SPDK

    @property
    def program(self) -> Path:
        return self.tree.absolute() / "build" / "bin" / "vhost"

    def version(self) -> str:
        if not os.access(self.program, os.X_OK):
            raise PenstockError(f"{self.program} does not exist; name a built SPDK tree")
        return _version_of(self.program)

    def supports(self, case: Case) -> bool:
        return True

    @contextmanager
    def serve(self, case: Case, core: int, folder: Path) -> Iterator[list[Path]]:
        client, log = Target(folder / "rpc.sock"), folder / "spdk.log"
        check_socket_path(client.rpc_socket)
        command: list[str | Path] = [self.program, "-m", f"[{core}]", "-r", client.rpc_socket]
        command += ["-S", folder, "--no-huge", "-s", str(MEMORY_MIB), "-u", "--wait-for-rpc"]
        command += ["--num-trace-entries", "0", "--disable-cpumask-locks", "--limit-coredump"]
        # DPDK would leave its run-time files in /var/run.
        environment = {**os.environ, "RUNTIME_DIRECTORY": str(folder)}
        with processes.background(command, log, env=environment) as process:
            listens = partial(processes.accepts_connections, client.rpc_socket)
            _await_start(self.name, process, log, listens)
            _size_spdk_pools(client, case)
            client.call("framework_start_init")
            sockets = _create_controllers(client, case, folder)
            _confine(process, core)
            yield sockets


@dataclass(frozen=True)
class StorageDaemon:
    """qemu-storage-daemon, with every export on one polling I/O thread."""

    name: str = STORAGE_DAEMON

    def version(self) -> str:
        return _version_of(processes.require_program(STORAGE_DAEMON))

    def supports(self, case: Case) -> bool:
        return case.protocol == "blk" and case.stack.blockdevs is not None

    @contextmanager
    def serve(self, case: Case, core: int, folder: Path) -> Iterator[list[Path]]:
        assert case.stack.blockdevs is not None
        blockdevs = case.stack.blockdevs(case.devices)
        sockets = [folder / name for name in _controller_names(case)]
        pid_file, log = folder / "pid", folder / "storage-daemon.log"
        command: list[str | Path] = [processes.require_program(STORAGE_DAEMON)]
        command += ["--pidfile", pid_file, "--object", "iothread,id=io"]
        for blockdev in blockdevs:
            command += ["--blockdev", json.dumps(blockdev)]
        for blockdev, socket in zip(blockdevs[-case.devices :], sockets, strict=True):
            check_socket_path(socket)
            export = {
                "type": "vhost-user-blk",
                "id": socket.name,
                "node-name": blockdev["node-name"],
                "addr": {"type": "unix", "path": str(socket)},
                "writable": True,
                "iothread": "io",
                "fixed-iothread": True,
            }
            command += ["--export", json.dumps(export)]
        with processes.background(command, log) as process:
            # It writes the file once its exports listen.
            _await_start(self.name, process, log, pid_file.exists)
            _confine(process, core)
            yield sockets


def _version_of(program: Path) -> str:
    return processes.run(str(program), "--version").partition("\n")[0]


def _controller_names(case: Case) -> list[str]:
    return [f"vhost.{index}" for index in range(case.devices)]


def _create_controllers(client: Target, case: Case, socket_dir: Path) -> list[Path]:
    names = _controller_names(case)
    for name, bdev in zip(names, case.stack.create_bdevs(client, case.devices), strict=True):
        if case.protocol == "blk":
            client.call("vhost_create_blk_controller", ctrlr=name, dev_name=bdev)
        else:
            client.call("vhost_create_scsi_controller", ctrlr=name)
            client.call(
                "vhost_scsi_controller_add_target", ctrlr=name, scsi_target_num=0, bdev_name=bdev
            )
    return [socket_dir / name for name in names]


def _size_spdk_pools(client: Target, case: Case) -> None:
    # SPDK gives each controller a thread, whose bdev and accel channels each fill a cache of 128
    # small and 16 large buffers from the pools. A thread that cannot fill its caches serves
    # nothing, so add what they take to the default sizes.
    caches = 2 * case.devices
    client.call(
        "iobuf_set_options",
        small_pool_count=8192 + 128 * caches,
        large_pool_count=1024 + 16 * caches,
    )


def _await_start(
    name: str, process: subprocess.Popen[bytes], log: Path, is_ready: Callable[[], bool]
) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while not is_ready():
        if process.poll() is not None or time.monotonic() > deadline:
            raise PenstockError(f"{name} did not start:\n{processes.tail_of_file(log)}")
        time.sleep(0.02)


def _confine(process: subprocess.Popen[bytes], core: int) -> None:
    for thread in Path(f"/proc/{process.pid}/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), {core})
