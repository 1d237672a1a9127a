"""Measures a latency promise on a simulated drive that slows down, and what histograms cost."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from penstock.bench import generator, volumes
from penstock.bench.case import Context, interleaved
from penstock.bench.cases.limits import PAIRS, RAMP_S, SLICE, Figure, LimitCase, cost_of
from penstock.bench.generator import Load
from penstock.bench.targets import Server
from penstock.bench.verdicts import Spread
from penstock.util.units import MIB

DRIVE = "Drive"
DISK_MIB = 4
# A run lasts this many times --seconds.
LENGTH = 3
# The time allowed for the calls between two slices of a run.
CALLS_S = 0.01


@dataclass(frozen=True)
class _Run:
    p99_us: float
    """That of the promised disk, as the generator saw it."""
    utilisation: float
    least_share: float
    """The requests of the least served neighbour, as a share of the neighbours' mean."""


@dataclass(frozen=True)
class PromiseCase(LimitCase):
    """One disk with a steady load beside flooding ones. The drive's speed halves in each run."""

    on_lvols: bool = False
    neighbours: int = 71
    drive_iops: int = 100_000
    p99_us: int = 1000
    load: Load = Load(rate=2000)

    def measure(self, server: Server, folder: Path, context: Context) -> list[Figure]:
        bdevs = self._create_bdevs(server, context.machine.generator_core)
        sockets = server.attach("blk", bdevs)
        runs: dict[int, list[_Run]] = {self.p99_us: [], 0: []}
        for _, p99_us in interleaved(list(runs), context.runs):
            server.client.call("penstock_qos_set", name=bdevs[0], p99_us=p99_us)
            runs[p99_us].append(self._run(server, sockets, context))
        promised, free = runs.values()

        def figure(measure: str, shares: list[float], **goal: float) -> Figure:
            return Figure(self.name, measure, Spread.of([100 * it for it in shares]), **goal)

        kept = [it.p99_us / self.p99_us for it in promised]
        longer = [off.p99_us / on.p99_us for on, off in zip(promised, free, strict=True)]
        used, least = [it.utilisation for it in promised], [it.least_share for it in promised]
        return [
            figure(f"The disk's p99 against its promise of {self.p99_us} µs", kept, at_most=100),
            figure("What the drive did against what it could", used, at_least=85),
            figure("The least served neighbour against their mean", least, at_least=50),
            figure("Its p99 without the promise against that with it", longer, at_least=500),
        ]

    def _create_bdevs(self, server: Server, core: int) -> list[str]:
        call, count = server.client.call, self.neighbours + 1
        # A store needs its data kept, and room for its metadata.
        data = "on" if self.on_lvols else "off"
        shape = (
            f"size_mib={(count + 8) * DISK_MIB},data={data},latency_us=80,iops={self.drive_iops}"
        )
        [drive] = call("bdev_nvme_attach_controller", name=DRIVE, trtype="memory", traddr=shape)
        if not self.on_lvols:
            return list(call("bdev_split_create", base_bdev=drive, split_count=count))
        names = [f"disk{number}" for number in range(count)]
        return volumes.Store.on(server, drive).create_written(names, DISK_MIB * MIB, core)

    def _run(self, server: Server, sockets: Sequence[Path], context: Context) -> _Run:
        core, seconds = context.machine.generator_core, context.seconds * LENGTH
        fast_s = 0.0

        def slow_down_midway() -> None:
            nonlocal fast_s
            began = time.monotonic() + RAMP_S
            time.sleep(RAMP_S + seconds / 2)
            server.client.call("penstock_nvme_inject", name=DRIVE, fault="slow_down")
            fast_s = min(time.monotonic() - began, seconds)

        flags = ["--paced", "1"]
        report = generator.run(self.load, sockets, core, seconds, RAMP_S, flags, slow_down_midway)
        server.client.call("penstock_nvme_inject", name=DRIVE, fault="speed_up")
        disk, *neighbours = report["devices"]
        possible = self.drive_iops * (fast_s + (seconds - fast_s) / 2)
        served = [neighbour["ios"] for neighbour in neighbours]
        least_share = min(served) * len(served) / max(sum(served), 1)
        return _Run(disk["latency_us"]["p99"], report["total"]["ios"] / possible, least_share)


@dataclass(frozen=True)
class HistogramCase(LimitCase):
    """Splits of a null bdev, with the histograms off and on by turns.

    It is all one run, because each new connection changes the speed by more than they do.
    """

    devices: int
    load: Load

    def measure(self, server: Server, folder: Path, context: Context) -> list[Figure]:
        bdevs = volumes.add_splits(server, self.devices)
        iops: dict[bool, list[float]] = {False: [], True: []}
        turns, slice_s = [*interleaved(list(iops), context.runs * PAIRS)], context.seconds * SLICE

        def reads_and_time() -> tuple[int, float]:
            stats = server.client.call("bdev_get_iostat", name=volumes.SPLIT_BASE)
            return stats["bdevs"][0]["num_read_ops"], stats["ticks"] / stats["tick_rate"]

        def take_turns() -> None:
            time.sleep(RAMP_S)
            for _, is_on in turns:
                server.client.call("penstock_bdev_set_histograms", enable=is_on)
                before, began_s = reads_and_time()
                time.sleep(slice_s)
                after, ended_s = reads_and_time()
                iops[is_on].append((after - before) / (ended_s - began_s))

        sockets, seconds = server.attach("blk", bdevs), len(turns) * (slice_s + CALLS_S)
        core = context.machine.generator_core
        generator.run(self.load, sockets, core, seconds, RAMP_S, meanwhile=take_turns)
        return [cost_of(self.name, *iops.values())]
