"""Measures NVMe/TCP targets on loopback: one core, a null bdev, and two kinds of host."""

import math
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby, product
from pathlib import Path
from typing import Self

from penstock.baselines.common import set_affinity
from penstock.bench import targets
from penstock.bench.case import Context, Report, naming
from penstock.bench.figures import Spread, markdown, verdict
from penstock.bench.generator import Load
from penstock.bench.targets import PENSTOCKD, SPDK, Server, alone, scratch
from penstock.errors import PenstockError
from penstock.fleets import layout
from penstock.load import perf, spdk
from penstock.target import Target
from penstock.util import processes
from penstock.util.waiting import wait_until

LEGEND = """\
Figures are median (min-max). Busy is the time that the target's reactor worked for each I/O, and
Load the share of the run for which it worked: well under 100%, the initiator was the limit.
A ratio is taken within a round, and over 1 it is in penstockd's favour."""
NOT_MEASURED = "NVMe/TCP was not measured: it needs an SPDK with nvmf_tgt and spdk_nvme_perf."

_NQN, _HOST = "nqn.2025-01.org.example:bench", "nqn.2025-01.org.example:initiator"
_LOOPBACK = "127.0.0.1"
_LIGHT_HOST, _SPDK_HOST = "penstock-perf", "spdk_nvme_perf"
_MEMORY_MIB = 2048
_MANY = 256
# Beyond its run, the initiator's time to connect and to leave.
_PATIENCE_S = 120


@dataclass(frozen=True)
class Shape:
    """A load of 4 KiB requests."""

    workload: str
    connections: int
    # The queue depth of each connection.
    depth: int

    def __str__(self) -> str:
        return f"{self.workload}, {self.connections} x QD {self.depth}"


_SINGLE, _MANY_CONNECTIONS = Shape("randread", 1, 1), Shape("randread", _MANY, 32)
_READS = Shape("randread", 1, 128), Shape("randread", 4, 32), _MANY_CONNECTIONS
_SHAPES = *_READS, Shape("randwrite", 1, 128), _SINGLE


@dataclass(frozen=True)
class Run:
    """One run of the initiator against one target."""

    iops: float
    latency_us: float
    busy_us: float


@dataclass(frozen=True)
class Result:
    """One host's load on both targets, with a run for each round."""

    host: str
    shape: Shape
    runs: dict[str, list[Run]]

    def ratio(self, figure: str) -> Spread:
        """The ratio of one field of `Run`, turned so that above 1 favours penstockd."""
        pairs = zip(self.runs[PENSTOCKD], self.runs[SPDK], strict=True)
        ratios = [getattr(ours, figure) / getattr(theirs, figure) for ours, theirs in pairs]
        return Spread.of(ratios if figure == "iops" else [1 / ratio for ratio in ratios])


@dataclass(frozen=True)
class _Export:
    server: Server
    port: int


@dataclass(frozen=True)
class FabricsCase:
    """Our NVMe/TCP target against SPDK's, and with many connections against its own peak."""

    name: str
    iops_goal: float = 1.2
    latency_goal: float = 1.0
    many_connections_goal: float = 0.9

    @classmethod
    def run(cls, cases: Sequence[Self], context: Context) -> Report:
        try:
            programs = (
                [spdk.find_program(context.spdk_dir, name) for name in ("nvmf_tgt", _SPDK_HOST)]
                if context.spdk_dir
                else []
            )
        except PenstockError:
            programs = []
        if not programs:
            return Report([NOT_MEASURED], {"fabrics": []})
        [case] = cases
        with naming(case.name):
            results = _measure(programs[0], programs[1], context)
        by_host = groupby(results, lambda result: result.host)
        tables = [table for host, own in by_host for table in _tables(case, host, list(own))]
        return Report([*tables, LEGEND], {"fabrics": results})


def _measure(nvmf_tgt: Path, nvme_perf: Path, context: Context) -> list[Result]:
    """Each round runs every shape on both targets, which take turns to go first."""
    results: list[Result] = []
    machine, runs, seconds = context.machine, context.runs, context.seconds
    with (
        scratch() as folder,
        targets.penstockd(machine.target_core) as ours,
        _spdk_target(nvmf_tgt, machine.target_core) as theirs,
    ):
        exports, core = [_export(ours), _export(theirs)], machine.generator_core
        # Our host starts at once, so it affords the many short rounds that a noisy machine needs.
        light = partial(_light_host, folder, core, seconds / 2)
        stock = partial(_spdk_host, nvme_perf, folder, core, math.ceil(seconds))
        for host, initiate, rounds in ((_LIGHT_HOST, light, 3 * runs), (_SPDK_HOST, stock, runs)):
            results += (own := [Result(host, it, {PENSTOCKD: [], SPDK: []}) for it in _SHAPES])
            for number, result in product(range(rounds), own):
                for export in reversed(exports) if number % 2 else exports:
                    with alone(export.server, [ours, theirs]):
                        run = initiate(result.shape, export)
                    result.runs[name := export.server.name].append(run)
                    place = f"round {number + 1}/{rounds}  {host}  {result.shape}  {name}"
                    context.progress(f"{place}  {run.iops:,.0f}")
    return results


def _tables(case: FabricsCase, host: str, results: Sequence[Result]) -> list[str]:
    figures = [[host, "Target", "k IOPS", "Latency, us", "Busy, us", "Load"]]
    goals = [[host, "Ratio of", "Ratio", "Goal"]]

    def judge(name: object, what: str, ratio: Spread, goal: float | None) -> None:
        is_met = goal is not None and ratio.median >= goal
        goals.append([str(name), what, ratio.text(), verdict(goal, is_met)])

    for result in results:
        for target, runs in result.runs.items():
            cells = [
                Spread.of([getattr(run, figure) for run in runs]).text(unit)
                for figure, unit in (("iops", 1e3), ("latency_us", 1), ("busy_us", 1))
            ]
            load = Spread.of([run.iops * run.busy_us / 1e6 for run in runs]).median
            figures.append([str(result.shape), target, *cells, f"{load:.0%}"])
        if result.shape == _SINGLE:
            judge(result.shape, "latency", result.ratio("latency_us"), case.latency_goal)
        else:
            judge(result.shape, "IOPS", result.ratio("iops"), case.iops_goal)
            judge(result.shape, "busy time", result.ratio("busy_us"), None)
    ours = {result.shape: result.runs[PENSTOCKD] for result in results}
    rounds = zip(ours[_MANY_CONNECTIONS], *(ours[shape] for shape in _READS), strict=True)
    kept = Spread.of([many.iops / max(run.iops for run in reads) for many, *reads in rounds])
    judge(_MANY_CONNECTIONS, "IOPS, to its own peak", kept, case.many_connections_goal)
    return [markdown(figures), markdown(goals)]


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
            client.call("iobuf_set_options", small_pool_count=4 * _MANY * _MANY_CONNECTIONS.depth)
            client.call("framework_start_init")
            yield Server(SPDK, client, process, folder, core)


def _export(server: Server) -> _Export:
    call = server.client.call
    with layout.reserved_ports(1) as ports:
        (port,) = ports
    call("bdev_null_create", name="Null", num_blocks=1 << 20, block_size=4096)
    call("nvmf_create_transport", trtype="TCP", max_io_qpairs_per_ctrlr=_MANY, max_queue_depth=256)
    call("nvmf_create_subsystem", nqn=_NQN)
    call("nvmf_subsystem_add_host", nqn=_NQN, host=_HOST)
    call("nvmf_subsystem_add_ns", nqn=_NQN, namespace={"bdev_name": "Null"})
    address = {"trtype": "TCP", "adrfam": "IPv4", "traddr": _LOOPBACK, "trsvcid": str(port)}
    call("nvmf_subsystem_add_listener", nqn=_NQN, listen_address=address)
    set_affinity(server.process.pid, [server.core])
    return _Export(server, port)


def _counters(client: Target) -> tuple[float, int]:
    """The reactor's busy microseconds, and the bdev's requests."""
    reactors, (bdev,) = (
        client.call("framework_get_reactors"),
        client.call("bdev_get_iostat")["bdevs"],
    )
    busy_us = reactors["reactors"][0]["busy"] / reactors["tick_rate"] * 1e6
    return busy_us, bdev["num_read_ops"] + bdev["num_write_ops"]


def _light_host(folder: Path, core: int, seconds: float, shape: Shape, export: _Export) -> Run:
    load = Load(workload=shape.workload, queue_depth=shape.depth)
    ramp_s = 0.5 if shape == _MANY_CONNECTIONS else 0.1
    devices = ["nvmf", f"{_LOOPBACK}:{export.port}", "--subnqn", _NQN, "--hostnqn", _HOST]
    flags = "--connections", str(shape.connections), "--force"
    command = perf.command(devices, load.on(core, seconds, ramp_s), *flags)
    said, busy_us = _watch(command, folder, export, ramp_s, seconds)
    total = perf.find_report(said)["total"]
    return Run(total["iops"], total["latency_us"]["mean"], busy_us)


def _spdk_host(
    program: Path, folder: Path, core: int, seconds: int, shape: Shape, export: _Export
) -> Run:
    where = f"trtype:TCP adrfam:IPv4 traddr:{_LOOPBACK} trsvcid:{export.port} subnqn:{_NQN}"
    # Many connections take a while to open their windows and touch their buffers.
    ramp_s = int(shape == _MANY_CONNECTIONS)
    workload = perf.Workload(shape.workload, 4096, shape.depth, [core], seconds, ramp_s)
    transport_id = f"{where} hostnqn:{_HOST}"
    command = spdk.nvme_perf_command(
        program, [transport_id], workload, shape.connections, _MEMORY_MIB
    )
    said, busy_us = _watch(command, folder, export, ramp_s, seconds)
    totals = spdk.read_nvme_perf(said, workload.block_size)
    return Run(totals.iops, totals.mean_us, busy_us)


def _watch(
    command: perf.Command, folder: Path, export: _Export, ramp_s: float, seconds: float
) -> tuple[str, float]:
    """Run a host. Returns its output, and the target's busy microseconds for each I/O."""
    target = export.server.client
    log, idle_ios = folder / "host.log", _counters(target)[1]
    log.unlink(missing_ok=True)
    with processes.background(command, log, env=spdk.environment(folder)) as process:

        def has_begun() -> bool:
            return process.poll() is not None or _counters(target)[1] > idle_ios

        wait_until(has_begun, _PATIENCE_S, interval_s=0.02)
        # Only the middle of the run is watched, so that connecting is not counted as work.
        time.sleep(ramp_s + seconds * 0.1)
        busy_us, ios = _counters(target)
        time.sleep(seconds * 0.7)
        later_us, later_ios = _counters(target)
        with suppress(subprocess.TimeoutExpired):
            process.wait(seconds + _PATIENCE_S)
    said = log.read_text(errors="replace")
    if process.returncode != 0 or later_ios == ios:
        raise PenstockError(f"{Path(command[0]).name} failed:\n{processes.tail(said)}")
    return said, (later_us - busy_us) / (later_ios - ios)
