"""qemu-storage-daemon: vhost-user-blk exports of raw slices, with an I/O thread for each core."""

import json
import os
import socket
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from penstock.baselines import common
from penstock.errors import PenstockError
from penstock.host.facts import Obstacle
from penstock.specs import FleetSpec, TargetSpec
from penstock.target import check_socket_path
from penstock.util import processes
from penstock.vm.fleet_state import FleetState, Slice

PROGRAM = "qemu-storage-daemon"
# The daemon gives every export this serial number.
_SERIAL = "vhost_user_blk"


@dataclass(frozen=True)
class Export:
    """A QEMU block node, served on a vhost-user socket."""

    node: str
    socket: Path
    thread: int = 0
    queues: int = 1
    block_size: int = 512

    def options(self) -> dict[str, object]:
        check_socket_path(self.socket)
        return {
            "type": "vhost-user-blk",
            "id": self.socket.name,
            "node-name": self.node,
            "addr": {"type": "unix", "path": str(self.socket)},
            "writable": True,
            "iothread": f"io{self.thread}",
            "fixed-iothread": True,
            "num-queues": self.queues,
            "logical-block-size": self.block_size,
        }


def command(
    blockdevs: Sequence[Mapping[str, object]], exports: Sequence[Export], pid_file: Path
) -> list[str | Path]:
    """The command line of a daemon, which writes `pid_file` once its exports listen."""
    words: list[str | Path] = [processes.require_program(PROGRAM), "--pidfile", pid_file]
    for thread in sorted({export.thread for export in exports}):
        words += ["--object", f"iothread,id=io{thread}"]
    for blockdev in blockdevs:
        words += ["--blockdev", json.dumps(blockdev)]
    for export in exports:
        words += ["--export", json.dumps(export.options())]
    return words


class StorageDaemon(common.VhostUserBaseline):
    """The stack qsd/blk."""

    def obstacle(self, target_spec: TargetSpec) -> Obstacle | None:
        if not processes.find_program(PROGRAM):
            return Obstacle(f"{PROGRAM} is not installed", "sudo apt install qemu-system-common")
        return common.NO_MALLOC if target_spec.backend == "malloc" else None

    def serve(self, state: FleetState, spec: FleetSpec, target_spec: TargetSpec) -> None:
        common.cut_slices(state, spec, target_spec)
        blockdevs, exports, load = [], [], Counter[int]()
        for member in state.members:
            part, path = state.slices[member.disk], common.socket_dir(state) / member.disk
            core = min(state.cores_for(member), key=load.__getitem__)
            load[core] += 1
            blockdevs.append(_blockdev(member.disk, part))
            exports.append(Export(member.disk, path, core, spec.vcpus, part.block_size))
            member.given_serial = _SERIAL
        pid_file, monitor = state.folder / "baseline.pid", state.folder / "qmp" / "sock"
        monitor.parent.mkdir(mode=0o700)
        chardev = f"socket,id=qmp,server=on,wait=off,path={str(monitor).replace(',', ',,')}"
        words = [*command(blockdevs, [], pid_file), "--chardev", chardev, "--monitor", "qmp"]
        process = self.spawn(state, words)
        processes.await_ready(process, pid_file.exists, state.baseline_log, common.START_TIMEOUT_S)
        common.set_affinity(process.pid, state.target_cores)
        with _qmp(monitor) as execute:
            # The daemon does not tell its I/O threads' ids. Each inherits the main thread's cores.
            for core in load:
                os.sched_setaffinity(process.pid, [core])
                execute("object-add", {"qom-type": "iothread", "id": f"io{core}"})
            os.sched_setaffinity(process.pid, state.target_cores)
            for export in exports:
                execute("block-export-add", export.options())

    def versions(self, state: FleetState) -> dict[str, str]:
        line = processes.run(PROGRAM, "--version").partition("\n")[0]
        return {PROGRAM: line.partition("version ")[2]}


@contextmanager
def _qmp(monitor: Path) -> Iterator[Callable[[str, Mapping[str, object]], None]]:
    """Yield a function that has the daemon execute a command."""

    def execute(name: str, arguments: Mapping[str, object]) -> None:
        connection.sendall(json.dumps({"execute": name, "arguments": arguments, "id": 1}).encode())
        reply: Any = next((it for it in map(json.loads, lines) if "id" in it), {})
        if "return" not in reply:
            cause = reply.get("error", {}).get("desc", "it has ended")
            raise PenstockError(f"{PROGRAM} failed {name}: {cause}")

    with socket.socket(socket.AF_UNIX) as connection, connection.makefile() as lines:
        connection.settimeout(common.START_TIMEOUT_S)
        connection.connect(str(monitor))
        execute("qmp_capabilities", {})
        yield execute


def _blockdev(name: str, part: Slice) -> dict[str, object]:
    # A node belongs to one I/O thread, so each slice opens the file for itself.
    file: dict[str, object] = {"driver": "null-co", "size": part.offset_bytes + part.size_bytes}
    if part.source:
        file = {
            "driver": "host_device" if part.source.is_block_device() else "file",
            "filename": str(part.source),
            "aio": "io_uring" if part.backend == "uring" else "native",
            "cache": {"direct": True},
        }
    place = {"offset": part.offset_bytes, "size": part.size_bytes}
    return {"driver": "raw", "node-name": name, "file": file, **place}
