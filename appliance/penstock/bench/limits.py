"""Measures how closely the target's limits are met, what they cost, and how a pool is shared."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from penstock.bench import generator, summary
from penstock.bench.cases import (
    DEVICES,
    MIB,
    SPLIT_NULL,
    LimitCase,
    Load,
    PaceCase,
    SharingCase,
    UnreachedCase,
)
from penstock.bench.machine import Machine
from penstock.bench.summary import Spread
from penstock.bench.targets import Penstockd, Server, scratch
from penstock.storage import files as storage
from penstock.util.progress import Progress, silent

RAMP_S = 0.5
# A paced run's and a short run's share of --seconds, and the short pairs for each of --runs.
LONG, SLICE, PAIRS = 10, 0.1, 10
NEIGHBOURS = 8
WEIGHTS = (100, 100, 200, 400, 800)
# Of what the pool gives in all. An even share is a ninth.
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
            return "at least " + summary.verdict(self.at_least, median >= self.at_least)
        if self.at_most is not None:
            return "at most " + summary.verdict(self.at_most, median <= self.at_most)
        return ""


def measure(
    case: LimitCase,
    machine: Machine,
    file_dir: Path,
    *,
    runs: int,
    seconds: float,
    progress: Progress = silent,
) -> list[Figure]:
    """Run a case on a target of its own."""
    progress(case.name)
    core = machine.generator_core
    with (
        scratch(file_dir) as files,
        scratch() as folder,
        Penstockd().start(machine.target_core, folder) as server,
    ):
        if isinstance(case, PaceCase):
            return _pace(case, server, core, runs, seconds * LONG)
        if isinstance(case, UnreachedCase):
            return _unreached(case, server, core, runs * PAIRS, seconds * SLICE)
        return _sharing(case, server, files, core, runs, seconds)


def table(figures: Sequence[Figure]) -> str:
    """The figures as a Markdown table."""
    rows = [["Case", "Measure", "Percent", "Goal"]]
    for figure in figures:
        spread = "{median:.2f} ({min:.2f}-{max:.2f})".format(**vars(figure.percent))
        rows.append([figure.case, figure.measure, spread, figure.goal()])
    return summary.markdown(rows)


def _off(got: float, wanted: float) -> float:
    return 100 * abs(got / wanted - 1)


def _pace(case: PaceCase, server: Server, core: int, runs: int, seconds: float) -> list[Figure]:
    bdevs = SPLIT_NULL.create_bdevs(server.client, case.devices)
    for bdev in bdevs:
        server.client.call("bdev_set_qos_limit", name=bdev, rw_ios_per_sec=case.iops)
    sockets, whole, window, inside = server.attach("blk", bdevs), [], [], []
    for _ in range(runs):
        report = generator.run(
            case.load, sockets, core, seconds, RAMP_S, ["--interval", str(case.window_s)]
        )
        devices = report["devices"]
        errors = [_off(iops, case.iops) for device in devices for iops in device["interval_iops"]]
        whole.append(max(_off(device["iops"], case.iops) for device in devices))
        window.append(max(errors))
        inside.append(100 * statistics.mean(error <= 5 for error in errors))
    windows = f"{case.window_s * 1000:g} ms"
    return [
        Figure(case.name, f"Worst error over {seconds:g} s", Spread.of(whole), at_most=1),
        Figure(case.name, f"Worst error in any {windows}", Spread.of(window), at_most=5),
        Figure(case.name, f"Windows of {windows} within 5%", Spread.of(inside)),
    ]


def _unreached(
    case: UnreachedCase, server: Server, core: int, pairs: int, seconds: float
) -> list[Figure]:
    bdevs = SPLIT_NULL.create_bdevs(server.client, DEVICES)
    sockets, costs = server.attach("blk", bdevs), []
    for number in range(pairs):
        iops = {}
        for limit in (0, 1 << 50)[:: -1 if number % 2 else 1]:
            for bdev in bdevs:
                server.client.call(
                    "penstock_qos_set", name=bdev, **dict.fromkeys(case.rates, limit)
                )
            report = generator.run(case.load, sockets, core, seconds, seconds / 3)
            iops[bool(limit)] = report["total"]["iops"]
        costs.append(100 * (1 - iops[True] / iops[False]))
    low, high = summary.median_interval(costs) or (min(costs), max(costs))
    interval = Spread(statistics.median(costs), low, high)
    return [Figure(case.name, "IOPS lost, with its 95% interval", interval, at_most=2)]


def _sharing(
    case: SharingCase, server: Server, files: Path, core: int, runs: int, seconds: float
) -> list[Figure]:
    call, count = server.client.call, NEIGHBOURS + 1
    if case.on_file:
        storage.write_random_file(files / "pool", count * 32 * MIB)
        call("bdev_uring_create", name="pool", filename=files / "pool")
        bdevs = call("bdev_split_create", base_bdev="pool", split_count=count)
    else:
        bdevs = SPLIT_NULL.create_bdevs(server.client, count)
    sockets = server.attach("blk", bdevs)
    call("penstock_qos_set_group", name="pool", **case.group)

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
        weighted.append(max(map(_off, got, (unit * weight for weight in WEIGHTS))))
    return [
        Figure(case.name, "Share of its minimum that a disk kept", Spread.of(kept), at_least=95),
        Figure(case.name, "The same with no minimum set", Spread.of(without)),
        Figure(case.name, "Worst error against the weights", Spread.of(weighted), at_most=5),
    ]
