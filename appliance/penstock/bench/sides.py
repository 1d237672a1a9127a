"""Starts the sides of a row: penstockd, its peers, and the programs that show a ceiling.

Each is started once and then kept stopped but for its own runs, because an idle target may poll.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from penstock.baselines import storage_daemon
from penstock.baselines.common import set_affinity
from penstock.bench import generator, targets
from penstock.bench.case import Context
from penstock.bench.comparison import load_on_sockets
from penstock.bench.disks import BASE, Disks, File, create_bdevs, create_file
from penstock.bench.generator import Load
from penstock.bench.rows import Role, Run, Runner, Side
from penstock.bench.targets import PENSTOCKD, SPDK, STORAGE_DAEMON, Server, paused, resumed, scratch
from penstock.errors import PenstockError
from penstock.load import perf
from penstock.specs import Bus, TargetSpec
from penstock.util import atomic, processes
from penstock.util.daemons import Daemon

# SPDK holds a queue's interrupts back by this delay for each multiple of this rate that it exceeds.
COALESCING_DELAY_US, COALESCING_IOPS = 8, 100_000
# The part of a run over which a target's time is read. The rest allows for a late start.
WINDOW = 0.8


@dataclass(frozen=True)
class Sides:
    """Makes sides that serve these disks on this bus. They stop when `stack` is closed."""

    stack: ExitStack
    context: Context
    disks: Disks
    protocol: Bus
    # Whether a target's time is read during its runs. That stalls it, which shows in its p99.
    is_watched: bool = True

    def penstockd(self) -> Iterator[Side]:
        """Our target. If some disks are idle, it is its own peer, with those left unconnected."""
        disks = self.disks
        server = self.stack.enter_context(targets.penstockd(self.context.machine.target_core))
        sockets = self._serve(server, disks, TargetSpec().backend)
        run = self._runner(server, sockets, disks.idle)
        if disks.base == "drive":
            run = partial(_run_on_drive, run, server, disks.copied)
        yield Side(PENSTOCKD, "ours", run)
        if disks.idle:
            yield Side("itself alone", "peer", self._runner(server, sockets[: -disks.idle]))

    def spdk(self, *, flushes: bool) -> Iterator[Side]:
        """SPDK in each set-up that may be its best, if a tree was named."""
        tree, disks = self.context.spdk_dir, self.disks.nearest_in_spdk()
        if not tree:
            return
        backends = ["aio", "uring"] if "file" in disks.base else [""]
        if flushes:
            # Its volumes and its uring bdevs do not flush.
            disks, backends = replace(disks, layout="split"), ["aio"]
        for backend in backends:
            start = targets.spdk_vhost(tree, self.context.machine.target_core, disks.count)
            server = self.stack.enter_context(start)
            if backend and f"bdev_{backend}_create" not in server.client.call("rpc_get_methods"):
                self.context.progress(f"{SPDK} was built without {backend}, which is not measured")
                self.stack.enter_context(paused(server.process))
                continue
            name = f"{SPDK}, {disks.layout} on {backend or disks.base}"
            sockets = self._serve(server, disks, backend)
            run = self._runner(server, sockets)
            yield Side(name, "peer", run)
            if not disks.holds_data:
                coalescing = partial(_run_coalescing, run, server, sockets)
                yield Side(f"{name}, coalescing", "peer", coalescing, _gains_from_coalescing)

    def responder(self) -> Side:
        """A back end that only marks each request as done."""
        sockets = self._socket_paths()
        command: perf.Command = [perf.program(), "respond", f"--{self.protocol}", *sockets]
        return self._plain_server("responder", "responder", command, sockets)

    def bare_copies(self) -> Side:
        """A loop that only copies between the guests' pages and bounce buffers."""

        def run(load: Load, seconds: float, ramp_s: float) -> Run:
            words = ["memcpy", "--devices", str(self.disks.count), "--bounce"]
            workload = load.on(self.context.machine.target_core, seconds, ramp_s)
            return Run(generator.report_of(perf.command(words, workload)))

        return Side("a bare loop of copies", "peer", run)

    def storage_daemon(self) -> Side:
        """qemu-storage-daemon on null, with every export on one polling I/O thread."""
        sockets, size = self._socket_paths(), self.disks.size_bytes
        # Like the other targets' null bdev, this leaves the buffer of a read untouched.
        null = {"driver": "null-co", "size": len(sockets) * size, "read-zeroes": False}
        raw = {"driver": "raw", "size": size, "file": null}
        blockdevs = [
            raw | {"node-name": path.name, "offset": n * size} for n, path in enumerate(sockets)
        ]
        exports = [storage_daemon.Export(path.name, path) for path in sockets]
        command = storage_daemon.command(blockdevs, exports, sockets[0].with_name("pid"))
        return self._plain_server(STORAGE_DAEMON, "peer", command, sockets)

    def _serve(self, server: Server, disks: Disks, backend: str) -> list[Path]:
        """Give a server the disks, pause it, and return their sockets."""
        file = None
        if "file" in disks.base:
            file = File(create_file(self.stack, disks, self.context.file_dir), backend)
        bdevs = create_bdevs(server, disks, self.context.machine.generator_core, file)
        if file:
            # No run is to pay for what the file system still has to record.
            atomic.sync(file.path)
        sockets = server.attach(self.protocol, bdevs)
        for socket in sockets if disks.copied else ():
            server.client.call("penstock_vhost_set_pinning", ctrlr=socket.name, mode="never")
        self.stack.enter_context(paused(server.process))
        return sockets

    def _runner(self, server: Server, sockets: Sequence[Path], idle: int = 0) -> Runner:
        core, flags = self.context.machine.generator_core, ["--idle", str(idle)]

        def run(load: Load, seconds: float, ramp_s: float) -> Run:
            shares: list[float | None] = []

            def watch() -> None:
                time.sleep(ramp_s)
                shares.extend(_shares(server, seconds * WINDOW))

            meanwhile = watch if self.is_watched else None
            with resumed(server.process):
                report = generator.run(load, sockets, core, seconds, ramp_s, flags, meanwhile)
            return Run(report, *shares)

        return run

    def _socket_paths(self) -> list[Path]:
        folder = self.stack.enter_context(scratch())
        return [folder / f"disk{n}" for n in range(self.disks.count)]

    def _plain_server(
        self, name: str, role: Role, command: processes.Command, sockets: list[Path]
    ) -> Side:
        """A program that serves `sockets` from its start, and has no RPC."""
        log, machine = sockets[0].with_name("log"), self.context.machine
        process = self.stack.enter_context(processes.background(command, log))
        listens = partial(processes.accepts_connections, sockets[-1])
        processes.await_ready(process, listens, log, generator.STALL_TIMEOUT_S)
        set_affinity(process.pid, [machine.target_core])
        self.stack.enter_context(paused(process))
        return Side(name, role, load_on_sockets(process, sockets, machine.generator_core))


def _run_on_drive(
    runner: Runner, server: Server, copied: bool, load: Load, seconds: float, ramp_s: float
) -> Run:
    """A run in which the drive's counters must show that all data was copied, or that none was."""

    def count_copies() -> int:
        with resumed(server.process):
            return int(server.client.call("penstock_nvme_get_stats", name=BASE)["bounced_commands"])

    before = count_copies()
    run = runner(load, seconds, ramp_s)
    copies, ios = count_copies() - before, run.report["total"]["ios"]
    if copies < ios if copied else copies > 0:
        wanted = "all" if copied else "none"
        raise PenstockError(f"{copies} of {ios} requests were copied, instead of {wanted}")
    return run


def _run_coalescing(
    runner: Runner, server: Server, sockets: list[Path], load: Load, seconds: float, ramp_s: float
) -> Run:
    """A run of SPDK in which it holds interrupts back."""

    def set_delay(delay_us: int) -> None:
        settings = {"delay_base_us": delay_us, "iops_threshold": COALESCING_IOPS}
        with resumed(server.process):
            for socket in sockets:
                server.client.call("vhost_controller_set_coalescing", ctrlr=socket.name, **settings)

    set_delay(COALESCING_DELAY_US)
    run = runner(load, seconds, ramp_s)
    set_delay(0)
    return run


def _gains_from_coalescing(load: Load) -> bool:
    # With one request in flight there is one interrupt for each, however long it is held back.
    return load.queue_depth > 1 and not load.rate


def _shares(server: Server, seconds: float) -> tuple[float | None, float]:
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
    busy_share = (last_busy - first_busy) / (last_all - first_all)
    # SPDK counts interrupts as idle time, and for scsi also all queues but the last.
    return None if server.name == SPDK else busy_share, core_share
