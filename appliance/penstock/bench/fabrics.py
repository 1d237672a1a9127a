"""Measures NVMe/TCP targets on loopback: one core, a null bdev, and two kinds of host."""

import json
import math
import os
import re
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby, product
from pathlib import Path

from penstock.baselines import spdk as spdk_tree
from penstock.baselines.common import await_start, set_affinity
from penstock.bench import generator, summary
from penstock.bench.cases import PENSTOCKD, SPDK, FabricsCase, Load
from penstock.bench.machine import Machine
from penstock.bench.summary import Spread
from penstock.bench.targets import Penstockd, Server, Spdk, alone, scratch
from penstock.errors import PenstockError
from penstock.fleets import layout
from penstock.target import Target
from penstock.util import processes
from penstock.util.progress import Progress, silent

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
    # Of each connection.
    depth: int

    def __str__(self) -> str:
        return f"{self.workload}, {self.connections} x QD {self.depth}"


_SINGLE, _CROWD = Shape("randread", 1, 1), Shape("randread", _MANY, 32)
_READS = Shape("randread", 1, 128), Shape("randread", 4, 32), _CROWD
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
        """Of a field of `Run`. More IOPS are better, and less of the others."""
        pairs = zip(self.runs[PENSTOCKD], self.runs[SPDK], strict=True)
        ratios = [getattr(ours, figure) / getattr(theirs, figure) for ours, theirs in pairs]
        return Spread.of(ratios if figure == "iops" else [1 / ratio for ratio in ratios])


@dataclass(frozen=True)
class _Export:
    server: Server
    port: int


def is_built(spdk: Spdk) -> bool:
    """Whether the tree has the target and the initiator."""
    names = "nvmf_tgt", _SPDK_HOST
    return all(os.access(spdk.program.with_name(name), os.X_OK) for name in names)


def measure(
    spdk: Spdk, machine: Machine, *, runs: int, seconds: float, progress: Progress = silent
) -> list[Result]:
    """Each round runs every shape on both targets, which take turns to go first."""
    results: list[Result] = []
    with ExitStack() as stack:
        ours, theirs, folder = (stack.enter_context(scratch()) for _ in range(3))
        servers = [
            stack.enter_context(Penstockd().start(machine.target_core, ours)),
            stack.enter_context(_spdk_target(spdk, machine.target_core, theirs)),
        ]
        exports, core = [_export(server) for server in servers], machine.generator_core
        # It starts at once, so it affords the many short rounds that a noisy host calls for.
        light = partial(_light_host, folder, core, seconds / 2)
        stock = partial(_spdk_host, spdk, folder, core, math.ceil(seconds))
        for host, initiate, rounds in ((_LIGHT_HOST, light, 3 * runs), (_SPDK_HOST, stock, runs)):
            results += (own := [Result(host, it, {PENSTOCKD: [], SPDK: []}) for it in _SHAPES])
            for number, result in product(range(rounds), own):
                for export in reversed(exports) if number % 2 else exports:
                    with alone(export.server, servers):
                        run = initiate(result.shape, export)
                    result.runs[name := export.server.name].append(run)
                    place = f"round {number + 1}/{rounds}  {host}  {result.shape}  {name}"
                    progress(f"{place}  {run.iops:,.0f}")
    return results


def tables(case: FabricsCase, results: Sequence[Result]) -> list[str]:
    """The figures and the goals of each host, as Markdown."""
    by_host = groupby(results, lambda result: result.host)
    return [*(table for host, own in by_host for table in _tables(case, host, list(own))), LEGEND]


def _tables(case: FabricsCase, host: str, results: Sequence[Result]) -> list[str]:
    figures = [[host, "Target", "k IOPS", "Latency, us", "Busy, us", "Load"]]
    goals = [[host, "Ratio of", "Ratio", "Goal"]]

    def judge(name: object, what: str, ratio: Spread, goal: float | None) -> None:
        verdict = summary.verdict(goal, goal is not None and ratio.median >= goal)
        goals.append([str(name), what, summary.figure(ratio, 1), verdict])

    for result in results:
        for target, runs in result.runs.items():
            cells = [
                summary.figure(Spread.of([getattr(run, figure) for run in runs]), unit)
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
    rounds = zip(ours[_CROWD], *(ours[shape] for shape in _READS), strict=True)
    kept = Spread.of([crowd.iops / max(run.iops for run in reads) for crowd, *reads in rounds])
    judge(_CROWD, "IOPS, to its own peak", kept, case.crowd_goal)
    return [summary.markdown(figures), summary.markdown(goals)]


def _spdk_flags(folder: Path, *words: str | Path) -> tuple[list[str | Path], dict[str, str]]:
    return [*words, "--no-huge", "-s", str(_MEMORY_MIB)], spdk_tree.environment(folder)


@contextmanager
def _spdk_target(spdk: Spdk, core: int, folder: Path) -> Iterator[Server]:
    client, log = Target(folder / "rpc.sock"), folder / "spdk.log"
    command, environment = _spdk_flags(
        folder,
        *(spdk.program.with_name("nvmf_tgt"), "-m", f"[{core}]", "-r", client.rpc_socket, "-u"),
        *("--num-trace-entries", "0", "--disable-cpumask-locks", "--wait-for-rpc"),
    )
    with processes.background(command, log, env=environment) as process:
        await_start(SPDK, process, log, partial(processes.accepts_connections, client.rpc_socket))
        # So that no request of the largest shape waits for a buffer.
        client.call("iobuf_set_options", small_pool_count=4 * _MANY * _CROWD.depth)
        client.call("framework_start_init")
        set_affinity(process.pid, [core])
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
    ramp_s = 0.5 if shape == _CROWD else 0.1
    command: list[str | Path] = [
        *(processes.find_own_program(_LIGHT_HOST), "nvmf", f"{_LOOPBACK}:{export.port}"),
        *("--subnqn", _NQN, "--hostnqn", _HOST, "--connections", str(shape.connections)),
        *generator.load_flags(load, core),
        *("-t", str(seconds), "--ramp", str(ramp_s), "--force", "--format", "json"),
    ]
    said, busy_us = _watch(command, dict(os.environ), folder, export, ramp_s, seconds)
    total = json.loads(said)["total"]
    return Run(total["iops"], total["latency_us"]["mean"], busy_us)


def _spdk_host(
    spdk: Spdk, folder: Path, core: int, seconds: int, shape: Shape, export: _Export
) -> Run:
    where = f"trtype:TCP adrfam:IPv4 traddr:{_LOOPBACK} trsvcid:{export.port} subnqn:{_NQN}"
    # Many connections take a while to open their windows and touch their buffers.
    ramp_s = int(shape == _CROWD)
    command, environment = _spdk_flags(
        folder,
        *(spdk.program.with_name(_SPDK_HOST), "-r", f"{where} hostnqn:{_HOST}"),
        *("-c", f"{1 << core:#x}", "-w", shape.workload, "-o", "4096"),
        *("-t", str(seconds), "-a", str(ramp_s)),
        # Its depth is that of all connections together.
        *("-P", str(shape.connections), "-q", str(shape.connections * shape.depth)),
    )
    said, busy_us = _watch(command, environment, folder, export, ramp_s, seconds)
    total = re.search(r"^Total\s*:\s+([\d.]+)\s+[\d.]+\s+([\d.]+)", said, re.MULTILINE)
    if not total:
        raise PenstockError(f"{_SPDK_HOST} gave no total with {shape}:\n{processes.tail(said)}")
    return Run(float(total[1]), float(total[2]), busy_us)


def _watch(
    command: list[str | Path],
    environment: dict[str, str],
    folder: Path,
    export: _Export,
    ramp_s: float,
    seconds: float,
) -> tuple[str, float]:
    """Run a host. Returns its output, and the target's busy microseconds for each I/O."""
    target = export.server.client
    log, idle_ios = folder / "host.log", _counters(target)[1]
    log.unlink(missing_ok=True)
    with processes.background(command, log, env=environment) as process:
        deadline = time.monotonic() + _PATIENCE_S
        while process.poll() is None and time.monotonic() < deadline:
            if _counters(target)[1] > idle_ios:
                break
            time.sleep(0.02)
        # The middle of the run, so that connecting is not counted as work.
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
