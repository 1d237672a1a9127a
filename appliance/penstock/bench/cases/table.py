"""The table against SPDK. Its sides are penstockd, its peers, and programs that show a ceiling.

Each is started once and then kept stopped but for its own runs, because an idle target may poll.
"""

import re
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from penstock.baselines import storage_daemon
from penstock.baselines.common import set_affinity
from penstock.bench import generator, targets, volumes
from penstock.bench.case import Context, Machine
from penstock.bench.comparison import Comparison, load_on_sockets
from penstock.bench.generator import Load
from penstock.bench.rows import IOPS, Role, Row, Run, Runner, Side
from penstock.bench.targets import PENSTOCKD, SPDK, STORAGE_DAEMON, Server, paused, resumed, scratch
from penstock.bench.volumes import BLOCK_BYTES, DEVICE_BYTES, DEVICES
from penstock.errors import PenstockError
from penstock.load import perf, spdk
from penstock.specs import Bus
from penstock.storage import files
from penstock.util import processes
from penstock.util.daemons import Daemon
from penstock.util.units import GIB, MIB

# SPDK holds a queue's interrupts back by this delay for each multiple of this rate that it exceeds.
COALESCING = {"delay_base_us": 8, "iops_threshold": 100_000}
# The part of a run over which a target's time is read. The rest allows for a late start.
WINDOW = 0.8


@dataclass(frozen=True)
class Disks:
    """The devices of a row. Neighbouring rows that have the same ones share running targets."""

    kind: Literal["null", "split", "lvol", "malloc", "file"]
    # With None there are no controllers, and the load runs in the process that has the bdevs.
    protocol: Bus | None = "blk"
    count: int = DEVICES
    # How many of them are connected and get no request.
    idle: int = 0
    size_bytes: int = DEVICE_BYTES


@dataclass(frozen=True, kw_only=True)
class TableCase(Comparison):
    """A load on some disks."""

    disks: Disks

    def sides_key(self) -> object:
        return self.disks, self.storage_daemon_goal, self.figures

    def set_up(self, stack: ExitStack, context: Context) -> list[Side]:
        maker = _Maker(stack, self.disks, context.machine)
        if self.disks.protocol is None:
            return maker.in_process(context)
        return maker.on_sockets(self, context.spdk_dir, context.file_dir)


@dataclass(frozen=True)
class _Maker:
    stack: ExitStack
    disks: Disks
    machine: Machine

    def on_sockets(self, row: Row, spdk_dir: Path | None, file_dir: Path) -> list[Side]:
        disks, core, file = self.disks, self.machine.target_core, None
        if disks.kind == "file":
            file = self.stack.enter_context(scratch(file_dir)) / "disk.img"
            files.write_random_file(file, disks.count * disks.size_bytes)

        def serve(server: Server, backend: str) -> list[Path]:
            assert disks.protocol
            bdevs = create_bdevs(server, disks, self.machine.generator_core, file, backend)
            return server.attach(disks.protocol, bdevs)

        ours = self.stack.enter_context(targets.penstockd(core))
        sockets = serve(ours, "uring")
        self.stack.enter_context(paused(ours.process))
        sides = [Side(PENSTOCKD, "ours", self._runner(ours, sockets, disks.idle))]
        if disks.idle:
            busy = sockets[: -disks.idle]
            return [*sides, Side("itself alone", "peer", self._runner(ours, busy))]

        def add_spdk(name: str, backend: str = "", *, coalesce: bool = False) -> None:
            if spdk_dir:
                server = self.stack.enter_context(targets.spdk_vhost(spdk_dir, core, disks.count))
                sockets, call = serve(server, backend), server.client.call
                for socket in sockets if coalesce else ():
                    call("vhost_controller_set_coalescing", ctrlr=socket.name, **COALESCING)
                self.stack.enter_context(paused(server.process))
                side = Side(name, "peer", self._runner(server, sockets))
                sides.append(replace(side, takes=_gains_from_coalescing) if coalesce else side)

        if file:
            add_spdk(f"{SPDK}, aio", "aio")
            add_spdk(f"{SPDK}, uring", "uring")
        else:
            add_spdk(SPDK)
        if not file and disks.kind != "malloc" and row.figures == (IOPS,):
            add_spdk(f"{SPDK}, coalescing", coalesce=True)
            sides.append(self._responder())
        if row.storage_daemon_goal:
            sides.append(self._storage_daemon())
        if disks.kind == "malloc":
            sides.append(Side("memcpy", "memcpy", self._memcpy))
        return sides

    def in_process(self, context: Context) -> list[Side]:
        folder, core = self.stack.enter_context(scratch()), self.machine.target_core
        config = perf.write_config(folder, _null_calls(self.disks))
        devices = perf.on_bdevs(config)

        def ours(load: Load, seconds: float, ramp_s: float) -> Run:
            command = perf.command(devices, load.on(core, seconds, ramp_s), "--no-huge")
            return Run(generator.report_of(command))

        sides = [Side(PENSTOCKD, "ours", ours)]
        bdevperf = context.spdk_dir and context.spdk_dir.absolute() / "build/examples/bdevperf"
        if bdevperf and not bdevperf.exists():
            context.progress(f"bdevperf is not measured, as there is no {bdevperf}")
        elif bdevperf:
            theirs = partial(_bdevperf, bdevperf, config, core)
            sides.append(Side("bdevperf", "peer", partial(theirs, [])))
            if self.disks.count > 1:
                sides.append(Side("bdevperf -E", "peer", partial(theirs, ["-E"])))
        return sides

    def _runner(self, server: Server, sockets: list[Path], idle: int = 0) -> Runner:
        core, flags = self.machine.generator_core, ["--inflight", "--idle", str(idle)]

        def run(load: Load, seconds: float, ramp_s: float) -> Run:
            shares: list[float] = []

            def watch() -> None:
                time.sleep(ramp_s)
                shares.extend(_shares(server, seconds * WINDOW))

            with resumed(server.process):
                report = generator.run(load, sockets, core, seconds, ramp_s, flags, watch)
            return Run(report, *shares)

        return run

    def _responder(self) -> Side:
        sockets = self._socket_paths()
        command: perf.Command = [perf.program(), "respond", f"--{self.disks.protocol}", *sockets]
        return self._plain_server("responder", "responder", command, sockets)

    def _storage_daemon(self) -> Side:
        """qemu-storage-daemon, with every export on one polling I/O thread."""
        sockets, size = self._socket_paths(), self.disks.size_bytes
        # Like the other targets' null bdev, this leaves the buffer of a read untouched.
        null = {"driver": "null-co", "size": len(sockets) * size, "read-zeroes": False}
        raw = {"driver": "raw", "size": size, "file": null}
        blockdevs = [
            raw | {"node-name": path.name, "offset": n * size} for n, path in enumerate(sockets)
        ]
        exports = [storage_daemon.Export(path.name, path) for path in sockets]
        command = storage_daemon.command(blockdevs, exports, sockets[0].with_name("pid"))
        return self._plain_server(STORAGE_DAEMON, "storage daemon", command, sockets)

    def _socket_paths(self) -> list[Path]:
        folder = self.stack.enter_context(scratch())
        return [folder / f"disk{n}" for n in range(self.disks.count)]

    def _plain_server(
        self, name: str, role: Role, command: processes.Command, sockets: list[Path]
    ) -> Side:
        """A program that serves `sockets` from its start, and has no RPC."""
        log, core = sockets[0].with_name("log"), self.machine.generator_core
        process = self.stack.enter_context(processes.background(command, log))
        listens = partial(processes.accepts_connections, sockets[-1])
        processes.await_ready(process, listens, log, generator.STALL_TIMEOUT_S)
        set_affinity(process.pid, [self.machine.target_core])
        self.stack.enter_context(paused(process))
        return Side(name, role, load_on_sockets(process, sockets, core))

    def _memcpy(self, load: Load, seconds: float, ramp_s: float) -> Run:
        words = ["memcpy", "--devices", str(self.disks.count)]
        words += ["--size-mib", str(self.disks.size_bytes // MIB)]
        workload = load.on(self.machine.target_core, seconds, ramp_s)
        return Run(generator.report_of(perf.command(words, workload)))


def create_bdevs(
    server: Server, disks: Disks, core: int, file: Path | None = None, backend: str = ""
) -> list[str]:
    """Make a row's bdevs. Those that hold data are written in full, from `core`."""
    names = [f"disk{index}" for index in range(disks.count)]
    if disks.kind == "malloc":
        bdevs = [volumes.add_bdev(server, "malloc", name, disks.size_bytes) for name in names]
        volumes.fill(server, bdevs, disks.size_bytes, core)
        return bdevs
    # SPDK cannot make a store on a null bdev, so it serves splits, which cost it less.
    if disks.kind == "lvol" and server.name == PENSTOCKD:
        base = volumes.add_bdev(server, "null", "Base", disks.count * disks.size_bytes + GIB)
        return volumes.Store.on(server, base).create_written(names, disks.size_bytes, core)
    calls = _null_calls(disks)
    if file:
        options = {"name": "Base0", "filename": file, "block_size": volumes.FILE_BLOCK_BYTES}
        calls[0] = f"bdev_{backend}_create", options
    return list([server.client.call(method, **params) for method, params in calls][-1])


def _gains_from_coalescing(load: Load) -> bool:
    # With one request in flight there is one interrupt for each, however long it is held back.
    return not load.poll and load.queue_depth > 1 and not load.rate


def _null_calls(disks: Disks) -> list[perf.RpcCall]:
    """A null bdev, and then its splits unless it is the device itself."""
    blocks = disks.count * disks.size_bytes // BLOCK_BYTES
    null = "bdev_null_create", {"name": "Base0", "block_size": BLOCK_BYTES, "num_blocks": blocks}
    split = "bdev_split_create", {"base_bdev": "Base0", "split_count": disks.count}
    return [null] if disks.kind == "null" else [null, split]


def _shares(server: Server, seconds: float) -> tuple[float, float]:
    """Watch a target for this long, and give the two shares of `Run`."""

    def ticks() -> tuple[int, int]:
        [reactor] = server.client.call("framework_get_reactors")["reactors"]
        return reactor["busy"], reactor["busy"] + reactor["idle"]

    process = Daemon.of(server.process.pid)
    first_busy, first_all = ticks()
    cpu_s, wall_s = process.cpu_s(), time.monotonic()
    time.sleep(seconds)
    core_share = (process.cpu_s() - cpu_s) / (time.monotonic() - wall_s)
    last_busy, last_all = ticks()
    return (last_busy - first_busy) / (last_all - first_all), core_share


def _bdevperf(
    program: Path, config: Path, core: int, flags: list[str], load: Load, seconds: float, _: float
) -> Run:
    folder = config.parent
    # It counts whole seconds, and has no ramp.
    workload = load.on(core, max(1, round(seconds))).flags()
    rpc_socket, memory_mib = folder / "rpc.sock", targets.MEMORY_MIB // 2
    command = spdk.app_command(
        program, [core], rpc_socket, memory_mib, "--json", config, *workload, *flags
    )
    done = processes.capture(command, env=spdk.environment(folder))
    jobs = re.findall(r"^\s+(Base0\S*)\s*: +(\S+) +(\S+) +\S+ +(\S+) ", done.stdout, re.MULTILINE)
    if done.returncode != 0 or not jobs or any(float(failed) for *_, failed in jobs):
        raise PenstockError(f"bdevperf failed:\n{processes.tail(done.stdout + done.stderr)}")
    devices: list[dict[str, Any]] = [
        {"name": name, "iops": float(iops), "ios": round(float(iops) * float(runtime_s))}
        for name, runtime_s, iops, _failed in jobs
    ]
    total = {key: sum(device[key] for device in devices) for key in ("iops", "ios")}
    return Run({"devices": devices, "total": total})
