"""Splits of a null bdev, on penstockd, SPDK and qemu-storage-daemon. Each run has a new target."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from penstock.baselines import storage_daemon
from penstock.baselines.common import set_affinity
from penstock.bench import generator, targets, volumes
from penstock.bench.case import Context, Report, interleaved, naming
from penstock.bench.cases import ratios
from penstock.bench.cases.ratios import Sample
from penstock.bench.generator import Load
from penstock.bench.targets import PENSTOCKD, SPDK, STORAGE_DAEMON, scratch
from penstock.bench.volumes import DEVICE_BYTES, DEVICES
from penstock.specs import Bus
from penstock.util import processes

RAMP_S = 0.3
START_TIMEOUT_S = 60


@dataclass(frozen=True)
class SplitCase:
    """One load on every target that has its protocol."""

    name: str
    load: Load
    # By peer: how many times its IOPS penstockd must reach.
    goals: Mapping[str, float]

    @classmethod
    def run(cls, cases: Sequence[Self], context: Context) -> Report:
        samples = [sample for case in cases for sample in _measure(case, context)]
        return ratios.report({case.name: case.goals for case in cases}, samples)


def _measure(case: SplitCase, context: Context) -> Iterator[Sample]:
    names = [PENSTOCKD, *([SPDK] if context.spdk_dir else [])]
    names += [STORAGE_DAEMON] if case.load.protocol == "blk" else []
    core = context.machine.generator_core
    for number, name in interleaved(names, context.runs):
        with naming(f"{case.name} on {name}"), _serve(name, case.load.protocol, context) as sockets:
            report = generator.run(case.load, sockets, core, context.seconds, RAMP_S)
            share, iops = generator.check_fairness(report, name), report["total"]["iops"]
        context.progress(f"round {number + 1}/{context.runs}  {case.name}  {name}  {iops:,.0f}")
        yield Sample(number, case.name, name, iops, share, report)


@contextmanager
def _serve(name: str, bus: Bus, context: Context) -> Iterator[list[Path]]:
    core, tree = context.machine.target_core, context.spdk_dir if name == SPDK else None
    if name == STORAGE_DAEMON:
        with scratch() as folder, _storage_daemon(core, folder) as sockets:
            yield sockets
    else:
        with targets.spdk_vhost(tree, core, DEVICES) if tree else targets.penstockd(core) as server:
            yield server.attach(bus, volumes.add_splits(server, DEVICES))


@contextmanager
def _storage_daemon(core: int, folder: Path) -> Iterator[list[Path]]:
    """Run qemu-storage-daemon, with every export on one polling I/O thread."""
    # Like the other targets' null bdev, this leaves the buffer of a read untouched.
    null = {"driver": "null-co", "size": DEVICES * DEVICE_BYTES, "read-zeroes": False}
    shape = {"driver": "raw", "size": DEVICE_BYTES, "file": null}
    blockdevs = [
        {"node-name": f"slice{n}", "offset": n * DEVICE_BYTES, **shape} for n in range(DEVICES)
    ]
    sockets = [folder / f"vhost.{n}" for n in range(DEVICES)]
    exports = [storage_daemon.Export(f"slice{n}", socket) for n, socket in enumerate(sockets)]
    pid_file, log = folder / "pid", folder / "log"
    with processes.background(storage_daemon.command(blockdevs, exports, pid_file), log) as process:
        processes.await_ready(process, pid_file.exists, log, START_TIMEOUT_S)
        set_affinity(process.pid, [core])
        yield sockets
