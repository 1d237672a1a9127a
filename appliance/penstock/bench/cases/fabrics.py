"""Measures NVMe/TCP targets on loopback: one core, a null bdev, and two kinds of host."""

import math
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from penstock.baselines.common import set_affinity
from penstock.bench import comparison, targets, verdicts
from penstock.bench.case import Context, Report
from penstock.bench.generator import Load
from penstock.bench.rows import KILO_IOPS, MEAN_LATENCY, Reading, Row, Run, Side
from penstock.bench.targets import PENSTOCKD, SPDK, Server, paused, resumed, scratch
from penstock.errors import PenstockError
from penstock.fleets import layout
from penstock.host.endpoints import Endpoint
from penstock.load import perf, spdk
from penstock.storage import subsystems
from penstock.target import Target
from penstock.util import processes
from penstock.util.waiting import wait_until

NOT_MEASURED = "NVMe/TCP was not measured: it needs an SPDK with nvmf_tgt and spdk_nvme_perf."

_NQN, _HOST = "nqn.2025-01.org.example:bench", "nqn.2025-01.org.example:initiator"
_LOOPBACK = "127.0.0.1"
_LIGHT_HOST, _SPDK_HOST = "penstock-perf", spdk.NVME_PERF
_MEMORY_MIB = 2048
_MANY = 256
# Beyond its run, the initiator's time to connect and to leave.
_PATIENCE_S = 120


# Loads of 4 KiB requests, as the pattern, the number of connections and the depth of each.
_READS = ("randread", 1, 128), ("randread", 4, 32), ("randread", _MANY, 32)
_SHAPES = *_READS, ("randwrite", 1, 128), ("randread", 1, 1)


@dataclass(frozen=True)
class FabricsCase:
    """Our NVMe/TCP target against SPDK's, and with many connections against its own peak."""

    name: str
    iops_goal: float = 1.2
    latency_goal: float = 1.0
    many_connections_goal: float = 0.9

    @classmethod
    def run(cls, cases: Sequence[Self], context: Context) -> Report:
        [case], machine = cases, context.machine
        try:
            programs = [spdk.find_program(context.spdk_dir, it) for it in ("nvmf_tgt", _SPDK_HOST)]
        except PenstockError:
            return Report([NOT_MEASURED], {})
        lines, readings = [], []
        with ExitStack() as stack:
            ours = stack.enter_context(targets.penstockd(machine.target_core))
            theirs = stack.enter_context(_spdk_target(programs[0], machine.target_core))
            our_port, their_port = _export(stack, ours), _export(stack, theirs)
            for nvme_perf in (None, programs[1]):
                rows = [case.row(nvme_perf, *shape) for shape in _SHAPES]
                own: list[Reading] = []
                for row, (_, connections, _) in zip(rows, _SHAPES, strict=True):
                    run = partial(_run_host, nvme_perf, connections, machine.generator_core)
                    sides = [Side(PENSTOCKD, "ours", partial(run, ours, our_port))]
                    sides += [Side(SPDK, "peer", partial(run, theirs, their_port))]
                    own += comparison.measure(row, sides, context)
                lines += [*verdicts.judge(rows, own), case.against_own_peak(rows, own)]
                readings += own
        return comparison.report(lines, readings)

    def row(self, nvme_perf: Path | None, pattern: str, connections: int, depth: int) -> Row:
        name = f"{_SPDK_HOST if nvme_perf else _LIGHT_HOST}, {pattern}, {connections} x QD {depth}"
        row = Row(name, Load(workload=pattern, queue_depth=depth), self.iops_goal, (KILO_IOPS,))
        if depth == 1:
            row = replace(row, goal=self.latency_goal, figures=(MEAN_LATENCY,))
        # Many connections take a while to open their windows and touch their buffers.
        if nvme_perf:
            return replace(row, share=1, ramp_s=int(connections == _MANY))
        # Our host starts at once, so it affords the many short rounds that a noisy machine needs.
        return replace(row, rounds=3, share=0.5, ramp_s=0.5 if connections == _MANY else 0.1)

    def against_own_peak(self, rows: Sequence[Row], readings: Sequence[Reading]) -> verdicts.Line:
        """Our IOPS with the most connections, as a share of our best reads in the same round."""
        ours = [it for it in readings if it.role == "ours"]
        reads = [[it.iops for it in ours if it.case == row.name] for row in rows[: len(_READS)]]
        kept = verdicts.Spread.of([iops[-1] / max(iops) for iops in zip(*reads, strict=True)])
        line = verdicts.Line(rows[len(_READS) - 1].name, against="its own peak", ratio=kept)
        return verdicts.with_goal(line, self.many_connections_goal)


@contextmanager
def _spdk_target(program: Path, core: int) -> Iterator[Server]:
    with scratch() as folder:
        client, log = Target(folder / "rpc.sock"), folder / "spdk.log"
        command = spdk.app_command(
            program, [core], client.rpc_socket, _MEMORY_MIB, "--wait-for-rpc"
        )
        with processes.background(command, log, env=spdk.environment(folder)) as process:
            listens = partial(processes.accepts_connections, client.rpc_socket)
            processes.await_ready(process, listens, log, _PATIENCE_S)
            # No request of the largest shape must wait for a buffer.
            client.call("iobuf_set_options", small_pool_count=4 * _MANY * 32)
            client.call("framework_start_init")
            yield Server(SPDK, client, process, folder, core)


def _export(stack: ExitStack, server: Server) -> int:
    """Export a null bdev and return its port. The server is then paused until `stack` is closed."""
    call = server.client.call
    with layout.reserved_ports(1) as ports:
        where = Endpoint("tcp", _LOOPBACK, ports[0])
    call("bdev_null_create", name="Null", num_blocks=1 << 20, block_size=4096)
    call("nvmf_create_transport", trtype="TCP", max_io_qpairs_per_ctrlr=_MANY, max_queue_depth=256)
    subsystems.create(server.client, _NQN, "Null", where, [_HOST])
    set_affinity(server.process.pid, [server.core])
    stack.enter_context(paused(server.process))
    return where.port


def _counters(client: Target) -> tuple[float, int]:
    """The reactor's busy seconds, and the bdev's requests."""
    reactors = client.call("framework_get_reactors")
    [bdev] = client.call("bdev_get_iostat")["bdevs"]
    busy_s = reactors["reactors"][0]["busy"] / reactors["tick_rate"]
    return busy_s, bdev["num_read_ops"] + bdev["num_write_ops"]


def _run_host(
    nvme_perf: Path | None,
    connections: int,
    core: int,
    server: Server,
    port: int,
    load: Load,
    seconds: float,
    ramp_s: float,
) -> Run:
    """Load an export with SPDK's host if `nvme_perf` names it, and otherwise with ours."""
    if nvme_perf:
        where = f"trtype:TCP adrfam:IPv4 traddr:{_LOOPBACK} trsvcid:{port}"
        workload = load.on(core, math.ceil(seconds), ramp_s)
        transport_ids = [f"{where} subnqn:{_NQN} hostnqn:{_HOST}"]
        command = spdk.nvme_perf_command(
            nvme_perf, transport_ids, workload, connections, _MEMORY_MIB
        )
    else:
        devices = ["nvmf", f"{_LOOPBACK}:{port}", "--subnqn", _NQN, "--hostnqn", _HOST]
        workload = load.on(core, seconds, ramp_s)
        command = perf.command(devices, workload, "--connections", str(connections), "--force")
    with resumed(server.process), scratch() as folder:
        said, busy_s = _watch(command, folder, server.client, ramp_s, workload.runtime_s)
    if nvme_perf:
        totals = spdk.read_nvme_perf(said, load.io_bytes)
        total: Any = {"iops": totals.iops, "latency_us": {"mean": totals.mean_us}}
    else:
        total = perf.find_report(said)["total"]
    return Run({"total": total}, busy_share=busy_s * total["iops"])


def _watch(
    command: perf.Command, folder: Path, target: Target, ramp_s: float, seconds: float
) -> tuple[str, float]:
    """Run a host. Returns its output, and the target's busy seconds for each I/O."""
    log, idle_ios = folder / "host.log", _counters(target)[1]
    with processes.background(command, log, env=spdk.environment(folder)) as process:

        def has_begun() -> bool:
            return process.poll() is not None or _counters(target)[1] > idle_ios

        wait_until(has_begun, _PATIENCE_S, interval_s=0.02)
        # Only the middle of the run is watched, so that connecting is not counted as work.
        time.sleep(ramp_s + seconds * 0.1)
        busy_s, ios = _counters(target)
        time.sleep(seconds * 0.7)
        later_s, later_ios = _counters(target)
        with suppress(subprocess.TimeoutExpired):
            process.wait(seconds + _PATIENCE_S)
    said = log.read_text(errors="replace")
    if process.returncode != 0 or later_ios == ios:
        raise PenstockError(f"{Path(command[0]).name} failed:\n{processes.tail(said)}")
    return said, (later_s - busy_s) / (later_ios - ios)
