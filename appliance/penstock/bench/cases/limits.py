"""Measures how closely the target's limits are met, what they cost, and how a group is shared."""

import statistics
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from penstock.bench import generator, targets, volumes
from penstock.bench.case import Context, Report, interleaved, naming
from penstock.bench.generator import Load
from penstock.bench.targets import Server, scratch
from penstock.bench.verdicts import Spread, markdown, median_interval, verdict
from penstock.bench.volumes import DEVICES
from penstock.storage import files
from penstock.util.units import MIB

RAMP_S = 0.5
# A paced run lasts LONG times --seconds, and a short one SLICE times. There are PAIRS pairs of
# short runs for each of --runs.
LONG, SLICE, PAIRS = 10, 0.1, 10
NEIGHBOURS = 8
WEIGHTS = (100, 100, 200, 400, 800)
# One disk is promised this share of the group's IOPS, where an even share would be a ninth.
PROMISED_SHARE = 0.4
_DEEP = Load(queue_depth=128)


@dataclass(frozen=True)
class Figure:
    """One measure of one case over all rounds, in percent, with the bounds of its goal."""

    case: str
    measure: str
    percent: Spread
    at_least: float | None = None
    at_most: float | None = None

    def goal(self) -> str:
        """The goal, which applies to the median, and whether it was met."""
        median = self.percent.median
        if self.at_least is not None:
            return "at least " + verdict(self.at_least, median >= self.at_least)
        if self.at_most is not None:
            return "at most " + verdict(self.at_most, median <= self.at_most)
        return ""


@dataclass(frozen=True)
class LimitCase(ABC):
    """What the cases about limits and promises share. Each case has a target of its own."""

    name: str

    @classmethod
    def run(cls, cases: Sequence[Self], context: Context) -> Report:
        figures = []
        for case in cases:
            context.progress(case.name)
            with (
                naming(case.name),
                scratch(context.file_dir) as folder,
                targets.penstockd(context.machine.target_core) as server,
            ):
                figures += case.measure(server, folder, context)
        rows = [[it.case, it.measure, it.percent.text(), it.goal()] for it in figures]
        table = markdown([["Case", "Measure", "Percent", "Goal"], *rows])
        return Report([table], {"limits": figures})

    @abstractmethod
    def measure(self, server: Server, folder: Path, context: Context) -> list[Figure]:
        """Measure the case on a target that has no devices yet. Its files go in `folder`."""


@dataclass(frozen=True)
class PaceCase(LimitCase):
    """Devices that each have a limit in the target, and ask for more."""

    iops: int
    devices: int = 72
    load: Load = Load()
    # The window is long enough that one request more or less is well under 5% of it.
    window_s: float = 0.1

    def measure(self, server: Server, folder: Path, context: Context) -> list[Figure]:
        core = context.machine.generator_core
        runs, seconds = context.runs, context.seconds * LONG
        bdevs = volumes.add_splits(server, self.devices)
        for bdev in bdevs:
            server.client.call("bdev_set_qos_limit", name=bdev, rw_ios_per_sec=self.iops)
        sockets, whole, window, inside = server.attach("blk", bdevs), [], [], []
        flags = ["--interval", str(self.window_s)]
        for _ in range(runs):
            devices = generator.run(self.load, sockets, core, seconds, RAMP_S, flags)["devices"]
            intervals = [iops for device in devices for iops in device["interval_iops"]]
            errors = [_error_percent(iops, self.iops) for iops in intervals]
            whole.append(max(_error_percent(device["iops"], self.iops) for device in devices))
            window.append(max(errors))
            inside.append(100 * statistics.mean(error <= 5 for error in errors))
        windows = f"{self.window_s * 1000:g} ms"
        return [
            Figure(self.name, f"Worst error over {seconds:g} s", Spread.of(whole), at_most=1),
            Figure(self.name, f"Worst error in any {windows}", Spread.of(window), at_most=5),
            Figure(self.name, f"Windows of {windows} within 5%", Spread.of(inside)),
        ]


@dataclass(frozen=True)
class UnreachedCase(LimitCase):
    """The same devices with and without limits that they cannot reach."""

    rates: Sequence[str]
    load: Load = Load()

    def measure(self, server: Server, folder: Path, context: Context) -> list[Figure]:
        core = context.machine.generator_core
        pairs, seconds = context.runs * PAIRS, context.seconds * SLICE
        bdevs = volumes.add_splits(server, DEVICES)
        sockets = server.attach("blk", bdevs)
        iops: dict[int, list[float]] = {0: [], 1 << 50: []}
        for _, limit in interleaved(list(iops), pairs):
            rates = dict.fromkeys(self.rates, limit)
            for bdev in bdevs:
                server.client.call("penstock_qos_set", name=bdev, **rates)
            report = generator.run(self.load, sockets, core, seconds, seconds / 3)
            iops[limit].append(report["total"]["iops"])
        return [cost_of(self.name, *iops.values())]


@dataclass(frozen=True)
class SharingCase(LimitCase):
    """Minimums and weights in a group with these settings, on a null bdev or on a file."""

    group: Mapping[str, int]
    on_file: bool = False

    def measure(self, server: Server, folder: Path, context: Context) -> list[Figure]:
        core = context.machine.generator_core
        runs, seconds = context.runs, context.seconds
        call, count = server.client.call, NEIGHBOURS + 1
        if self.on_file:
            files.write_random_file(folder / "pool", count * 32 * MIB)
            call("bdev_uring_create", name="pool", filename=folder / "pool")
            bdevs = call("bdev_split_create", base_bdev="pool", split_count=count)
        else:
            bdevs = volumes.add_splits(server, count)
        sockets = server.attach("blk", bdevs)
        call("penstock_qos_set_group", name="pool", **self.group)

        def run(shares: Sequence[Mapping[str, Any]]) -> list[float]:
            for bdev, share in zip(bdevs, shares, strict=False):
                call("penstock_qos_set", name=bdev, group="")
                call("penstock_qos_set", name=bdev, group="pool", **share)
            report = generator.run(_DEEP, sockets[: len(shares)], core, seconds, RAMP_S)
            return [device["iops"] for device in report["devices"]]

        without, kept, weighted = [], [], []
        for _ in range(runs):
            even = run([{}] * count)
            minimum = round(PROMISED_SHARE * sum(even))
            without.append(100 * even[-1] / minimum)
            kept.append(100 * run([*[{}] * NEIGHBOURS, {"min_ios_per_sec": minimum}])[-1] / minimum)
            got = run([{"weight": weight} for weight in WEIGHTS])
            unit = sum(got) / sum(WEIGHTS)
            weighted.append(max(map(_error_percent, got, (unit * weight for weight in WEIGHTS))))
        return [
            Figure(
                self.name, "Share of its minimum that a disk kept", Spread.of(kept), at_least=95
            ),
            Figure(self.name, "The same with no minimum set", Spread.of(without)),
            Figure(self.name, "Worst error against the weights", Spread.of(weighted), at_most=5),
        ]


def cost_of(case: str, iops_off: Sequence[float], iops_on: Sequence[float]) -> Figure:
    """The IOPS that a feature costs, from pairs of short runs with it switched off and on."""
    costs = [100 * (1 - on / off) for off, on in zip(iops_off, iops_on, strict=True) if off and on]
    low, high = median_interval(costs) or (min(costs), max(costs))
    interval = Spread(statistics.median(costs), low, high)
    return Figure(case, "IOPS lost, with its 95% interval", interval, at_most=2)


def _error_percent(got: float, wanted: float) -> float:
    return 100 * abs(got / wanted - 1)
