"""Guests on a simulated NVMe drive that takes 80 µs for each command.

The drive stores no data, because a real one moves it without the target's core. The target still
copies the data of a guest that is not pinned to and from its bounce buffers.
"""

import os
import random
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from penstock.bench import generator, targets
from penstock.bench.case import Context, Report, naming
from penstock.bench.comparison import Comparison, load_on_sockets
from penstock.bench.generator import STALL_TIMEOUT_S, Load
from penstock.bench.rows import Run, Side
from penstock.bench.targets import PENSTOCKD, Server, paused, resumed
from penstock.bench.verdicts import Spread, markdown, verdict
from penstock.errors import PenstockError
from penstock.load import perf
from penstock.load.qualify.front_end import FrontEnd
from penstock.load.qualify.requests import Blk, Request
from penstock.util.units import GIB, MIB

DISK_MIB = 64
# The longest write of zeroes that a blk disk takes.
ZEROING_REQUEST_BYTES = GIB
ZEROING_TIMEOUT_S = 600
# The neighbour pauses for this long after each flush.
FLUSH_PAUSE_S = 0.001
FLUSHES_ALONE = 100


def _attach_drive(server: Server, name: str, shape: str) -> list[Path]:
    """Attach a drive that stores no data, and serve each of its namespaces."""
    address = {"trtype": "memory", "traddr": f"{shape},data=off"}
    return server.attach(
        "blk", server.client.call("bdev_nvme_attach_controller", name=name, **address)
    )


@dataclass(frozen=True, kw_only=True)
class CopiedCase(Comparison):
    """Guests whose data is copied, against the same guests pinned and against a bare memcpy."""

    devices: int = 8

    def set_up(self, stack: ExitStack, context: Context) -> list[Side]:
        machine = context.machine
        server = stack.enter_context(targets.penstockd(machine.target_core))
        shape, sockets = f"profile=p4510,namespaces={self.devices},size_mib={DISK_MIB}", {}
        for mode in ("never", "always"):
            sockets[mode] = _attach_drive(server, mode, shape)
            for socket in sockets[mode]:
                server.client.call("penstock_vhost_set_pinning", ctrlr=socket.name, mode=mode)
        stack.enter_context(paused(server.process))

        def count_copies(mode: str) -> int:
            with resumed(server.process):
                stats = server.client.call("penstock_nvme_get_stats", name=mode)
            return int(stats["bounced_commands"])

        def on_drive(mode: str, load: Load, seconds: float, ramp_s: float) -> Run:
            before = count_copies(mode)
            runner = load_on_sockets(server.process, sockets[mode], machine.generator_core)
            run = runner(load, seconds, ramp_s)
            copies, ios = count_copies(mode) - before, run.report["total"]["ios"]
            is_as_asked = copies >= ios if mode == "never" else copies == 0
            if not is_as_asked:
                raise PenstockError(f"with pinning {mode}, {copies} of {ios} requests were copied")
            return run

        def memcpy(load: Load, seconds: float, ramp_s: float) -> Run:
            words = ["memcpy", "--devices", str(self.devices), "--size-mib", str(DISK_MIB)]
            workload = load.on(machine.target_core, seconds, ramp_s)
            return Run(generator.report_of(perf.command(words, workload)))

        return [
            Side(f"{PENSTOCKD}, copied", "ours", partial(on_drive, "never")),
            Side(f"{PENSTOCKD}, pinned", "peer", partial(on_drive, "always")),
            Side("memcpy", "memcpy", memcpy),
        ]


@dataclass(frozen=True)
class FlushTimes:
    """How long a neighbour's flushes took. Each figure is taken within a round."""

    case: str
    flushes: int
    zeroing_s: Spread
    alone_median_ms: Spread
    median_ms: Spread
    p99_ms: Spread
    slowest_ms: Spread
    goal_ms: float
    goal_met: bool


@dataclass(frozen=True)
class ZeroingCase:
    """One guest flushes while another zeroes its disk, on a drive that lacks Write Zeroes."""

    name: str
    shape: str
    zeroed_bytes: int = 32 * GIB
    # It bounds the 99th percentile.
    goal_ms: float = 1

    @classmethod
    def run(cls, cases: Sequence[Self], context: Context) -> Report:
        results, rows = [], []
        for case in cases:
            context.progress(case.name)
            with naming(case.name), targets.penstockd(context.machine.target_core) as server:
                results.append(it := case.measure(server, context))
            figures = it.zeroing_s, it.alone_median_ms, it.median_ms, it.p99_ms, it.slowest_ms
            goal = f"p99 under {verdict(it.goal_ms, it.goal_met)}"
            rows.append([it.case, str(it.flushes), *map(Spread.text, figures), goal])
        titles = ["Case", "Flushes", "Zeroing, s", "Alone, ms", "Median", "p99", "Slowest", "Goal"]
        return Report([markdown([titles, *rows])], {"zeroing": results})

    def measure(self, server: Server, context: Context) -> FlushTimes:
        shape = f"{self.shape},namespaces=2,size_mib={self.zeroed_bytes // MIB}"
        starts = range(0, self.zeroed_bytes, ZEROING_REQUEST_BYTES)
        size_bytes = min(ZEROING_REQUEST_BYTES, self.zeroed_bytes)
        zeroing = [Request("write zeroes", start, size_bytes) for start in starts]
        alone: list[list[float]] = []
        beside: list[list[float]] = []
        zeroing_s = []
        with ExitStack() as stack:
            tenant, neighbour = (
                stack.enter_context(closing(FrontEnd(socket, Blk(), random.Random(0))))
                for socket in _attach_drive(server, "D", shape)
            )
            stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            os.sched_setaffinity(0, [context.machine.generator_core])
            for _ in range(context.runs):
                alone.append([_flush_ms(neighbour) for _ in range(FLUSHES_ALONE)])
                beside.append([])
                tenant.prepare(zeroing)
                began, left = time.monotonic(), len(zeroing)
                tenant.publish()
                while left:
                    if time.monotonic() - began > ZEROING_TIMEOUT_S:
                        raise PenstockError(f"the zeroing took over {ZEROING_TIMEOUT_S} s")
                    beside[-1].append(_flush_ms(neighbour))
                    left -= len(tenant.completed())
                zeroing_s.append(time.monotonic() - began)
        p99 = Spread.of([sorted(times)[len(times) * 99 // 100] for times in beside])
        return FlushTimes(
            self.name,
            sum(map(len, beside)),
            Spread.of(zeroing_s),
            Spread.of([statistics.median(times) for times in alone]),
            Spread.of([statistics.median(times) for times in beside]),
            p99,
            Spread.of([max(times) for times in beside]),
            self.goal_ms,
            p99.median < self.goal_ms,
        )


def _flush_ms(guest: FrontEnd) -> float:
    """It polls for the answer, so that the time to wake this process is not counted."""
    guest.prepare([Request("flush")])
    began = time.perf_counter()
    guest.publish()
    while not guest.completed():
        if time.perf_counter() - began > STALL_TIMEOUT_S:
            raise PenstockError(f"a flush took over {STALL_TIMEOUT_S} s")
    took_s = time.perf_counter() - began
    time.sleep(FLUSH_PAUSE_S)
    return took_s * 1000
