"""Guests on a simulated NVMe drive that takes 80 µs for each command.

The drive stores no data, because a real one moves it without the target's core.
"""

import os
import random
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from penstock.bench import targets
from penstock.bench.case import Context, Report, naming
from penstock.bench.generator import STALL_TIMEOUT_S
from penstock.bench.targets import Server
from penstock.bench.verdicts import Spread, markdown, verdict
from penstock.errors import PenstockError
from penstock.load.qualify.front_end import FrontEnd
from penstock.load.qualify.requests import Blk, Request
from penstock.util.units import GIB, MIB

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
