"""Measures how long an upgrade in place pauses busy devices, as their generator sees it."""

import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from time import sleep
from typing import Self

from penstock.bench import generator
from penstock.bench.case import Context, Report
from penstock.bench.figures import markdown, verdict
from penstock.bench.generator import Load
from penstock.bench.machine import Machine
from penstock.bench.targets import scratch
from penstock.errors import PenstockError
from penstock.target import RunningTarget, running_target
from penstock.util.units import MIB
from penstock.util.waiting import wait_until

DISK_MIB = 16
LOAD_S = 1.5
_FILLING = Load(workload="write", io_bytes=MIB, queue_depth=1)


@dataclass(frozen=True)
class Pause:
    """The slowest request of each run, in milliseconds, with an upgrade and without."""

    case: str
    upgraded_ms: list[float]
    undisturbed_ms: list[float]
    goal_ms: float
    goal_met: bool


@dataclass(frozen=True)
class UpgradeCase:
    """An upgrade in place under load, on splits of a null bdev or on volumes in a file."""

    name: str
    on_lvols: bool
    devices: int = 72
    load: Load = Load(queue_depth=8)
    goal_ms: float = 100

    @classmethod
    def run(cls, cases: Sequence[Self], context: Context) -> Report:
        pauses = [_measure(case, context) for case in cases]
        return Report([_table(pauses)], {"upgrades": pauses})


def _measure(case: UpgradeCase, context: Context) -> Pause:
    """Alternate runs with and without an upgrade. The goal holds for the worst of them."""
    machine, runs = context.machine, context.runs
    slowest: dict[bool, list[float]] = {True: [], False: []}
    with (
        scratch(context.file_dir) as file_folder,
        scratch() as folder,
        running_target(folder, cores=[machine.target_core]) as target,
    ):
        sockets = _serve(case, target, file_folder)
        # Reads of volumes reach the file only where something was written.
        generator.run(_FILLING, sockets, machine.generator_core, LOAD_S)
        for number in range(runs):
            for upgrade, figures in slowest.items():
                figures.append(_slowest_ms(case.load, target, sockets, machine, upgrade=upgrade))
            context.progress(f"round {number + 1}/{runs}  {case.name}  {slowest[True][-1]:.1f} ms")
    met = max(slowest[True]) < case.goal_ms
    return Pause(case.name, slowest[True], slowest[False], case.goal_ms, met)


def _table(pauses: Sequence[Pause]) -> str:
    rows = [["Slowest request, ms", "Median", "Worst", "Median with no upgrade", "Under"]]
    for pause in pauses:
        upgraded, undisturbed = pause.upgraded_ms, pause.undisturbed_ms
        figures = statistics.median(upgraded), max(upgraded), statistics.median(undisturbed)
        goal = verdict(pause.goal_ms, pause.goal_met)
        rows.append([pause.case, *(f"{figure:.1f}" for figure in figures), goal])
    return markdown(rows)


def _serve(case: UpgradeCase, target: RunningTarget, folder: Path) -> list[Path]:
    call, size_bytes = target.client.call, (case.devices + 8) * DISK_MIB * MIB
    if case.on_lvols:
        with (folder / "store").open("wb") as file:
            file.truncate(size_bytes)
        call("bdev_uring_create", name="base", filename=folder / "store")
        call("bdev_lvol_create_lvstore", bdev_name="base", lvs_name="pool")
        bdevs = [
            call("bdev_lvol_create", lvs_name="pool", lvol_name=f"v{n}", size_in_mib=DISK_MIB)
            for n in range(case.devices)
        ]
    else:
        call("bdev_null_create", name="base", block_size=512, num_blocks=size_bytes // 512)
        bdevs = call("bdev_split_create", base_bdev="base", split_count=case.devices)
    for number, bdev in enumerate(bdevs):
        call("vhost_create_blk_controller", ctrlr=f"d{number}", dev_name=bdev)
    return [target.socket_dir / f"d{number}" for number in range(case.devices)]


def _slowest_ms(
    load: Load, target: RunningTarget, sockets: Sequence[Path], machine: Machine, *, upgrade: bool
) -> float:
    def is_busy() -> bool:
        sessions = [it["sessions"] for it in target.client.controllers().values()]
        return all(session and session[0]["started"] for session in sessions)

    with ThreadPoolExecutor() as pool:
        running = pool.submit(generator.run, load, sockets, machine.generator_core, LOAD_S)
        wait_until(lambda: is_busy() or running.done(), generator.STALL_TIMEOUT_S, interval_s=0.02)
        sleep(LOAD_S / 5)
        if upgrade:
            target.client.call("penstock_upgrade")
        covered = is_busy()
        report = running.result()
    if not covered:
        raise PenstockError("the load ended before the upgrade did; try again on a quieter host")
    return float(report["total"]["latency_us"]["max"]) / 1000
