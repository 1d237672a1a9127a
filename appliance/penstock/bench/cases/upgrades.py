"""Measures how long an upgrade in place pauses loaded disks, as their generator sees it."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import sleep
from typing import Literal

from penstock.bench import generator
from penstock.bench.case import Context
from penstock.bench.comparison import Comparison
from penstock.bench.generator import Load
from penstock.bench.many_disks import DISK_BYTES, ONE_QUEUE, Disks
from penstock.bench.rows import Run, Side
from penstock.bench.targets import PENSTOCKD, count_started, scratch
from penstock.errors import PenstockError
from penstock.target import RunningTarget, running_target
from penstock.util.units import MIB

_SETTLE_S, _FILLING_S = 0.3, 1.5
_FILLING = Load(workload="write", io_bytes=MIB, queue_depth=1)


@dataclass(frozen=True)
class UpgradeCase(Comparison):
    """An upgrade in place under load: on splits of a null bdev, in a pool, or on files."""

    layout: Literal["splits", "pool", "files"] = "splits"
    devices: int = 72
    # The load must outlast the upgrade, of which the pause is only the end.
    load_s: float = 1.5

    def set_up(self, stack: ExitStack, context: Context) -> list[Side]:
        folder = stack.enter_context(scratch(context.file_dir))
        core = context.machine.generator_core
        cores, flags = [context.machine.target_core], [f"--state-dir={folder}/state"]
        start = running_target(stack.enter_context(scratch()), cores=cores, extra_args=flags)
        sockets = _serve(self, target := stack.enter_context(start), folder)
        if self.layout == "pool":
            # Reads of volumes reach the file only where something was written.
            generator.run(_FILLING, sockets, core, _FILLING_S, flags=ONE_QUEUE)
        run = partial(_run, self.load_s, target, sockets, core)
        return [
            Side(PENSTOCKD, "ours", partial(run, True)),
            Side("no upgrade", "peer", partial(run, False)),
        ]


def _serve(case: UpgradeCase, target: RunningTarget, folder: Path) -> list[Path]:
    if case.layout != "splits":
        return Disks(target.client, folder, case.layout).populate(case.devices)
    call, blocks = target.client.call, case.devices * DISK_BYTES // 512
    call("bdev_null_create", name="base", block_size=512, num_blocks=blocks)
    bdevs = call("bdev_split_create", base_bdev="base", split_count=case.devices)
    for number, bdev in enumerate(bdevs):
        call("vhost_create_blk_controller", ctrlr=f"d{number}", dev_name=bdev)
    return [target.socket_dir / f"d{number}" for number in range(case.devices)]


def _run(
    seconds: float,
    target: RunningTarget,
    sockets: Sequence[Path],
    core: int,
    upgrade: bool,
    load: Load,
    *_: float,
) -> Run:
    covered = False

    def meanwhile() -> None:
        nonlocal covered
        sleep(_SETTLE_S)
        if upgrade:
            target.client.call("penstock_upgrade")
        covered = count_started(target.client) == len(sockets)

    report = generator.run(load, sockets, core, seconds, flags=ONE_QUEUE, meanwhile=meanwhile)
    if not covered:
        raise PenstockError("the load ended before the upgrade did; try again on a quieter host")
    return Run({"total": report["total"]})
