"""Samples first writes: short bursts on fresh volumes, in a store on a sparse file.

A burst counts only if nearly every write in it took a new cluster, which the target's own
counters must show. Otherwise it is repeated for half as long.
"""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from penstock.bench import generator, targets, volumes
from penstock.bench.case import Context, Report, interleaved, naming
from penstock.bench.cases import ratios
from penstock.bench.cases.ratios import Sample
from penstock.bench.generator import Load
from penstock.bench.targets import Server, alone, scratch
from penstock.bench.volumes import DEVICES, Store
from penstock.errors import PenstockError

# The upper bound also bounds the disk space that a burst takes.
LONGEST_BURST_S = 0.25
SHORTEST_BURST_S = 0.002
LEAST_FIRST_SHARE = 0.9
# penstockd punches freed clusters out of its file half a second later.
PUNCH_WAIT_S = 0.7


@dataclass(frozen=True)
class FirstWriteCase:
    """Writes to clusters that a volume does not own yet, in a store on a sparse file."""

    name: str
    volumes: Literal["thin", "clone"]
    volume_bytes: int
    store_bytes: int
    goals: Mapping[str, float]
    load: Load = Load(workload="randwrite")
    devices: int = DEVICES

    @classmethod
    def run(cls, cases: Sequence[Self], context: Context) -> Report:
        samples = []
        for case in cases:
            with naming(case.name):
                samples += _measure(case, context)
        return ratios.report({case.name: case.goals for case in cases}, samples)


@dataclass
class _Side:
    file: Path
    store: Store
    snapshot: str | None
    burst_s: float


def _measure(case: FirstWriteCase, context: Context) -> list[Sample]:
    """Take one burst from each target in each round."""
    samples, core = [], context.machine.generator_core
    with (
        scratch(context.file_dir) as folder,
        targets.side_by_side(
            context.spdk_dir, context.machine.target_core, case.devices
        ) as servers,
    ):
        context.progress(f"{case.name}  making the stores")
        sides = []
        for server in servers:
            file = folder / server.name
            with alone(server, servers):
                store, snapshot = _build(case, server, file, core)
                _settle(file)
            sides.append(_Side(file, store, snapshot, min(context.seconds, LONGEST_BURST_S)))
        for number, side in interleaved(sides, context.runs):
            with alone(side.store.server, servers):
                samples.append(sample := _sample(case, side, number, core))
            place = f"round {number + 1}/{context.runs}  {case.name}"
            context.progress(f"{place}  {sample.target}  {sample.iops:,.0f}")
    return samples


def _build(case: FirstWriteCase, server: Server, file: Path, core: int) -> tuple[Store, str | None]:
    volumes.make_sparse(file, case.store_bytes)
    store = Store.on(server, volumes.add_file(server, file))
    if case.volumes == "thin":
        return store, None
    [origin] = store.create_written(["origin"], case.volume_bytes, core)
    return store, store.snapshot(origin, "image")


def _sample(case: FirstWriteCase, side: _Side, number: int, core: int) -> Sample:
    while True:
        sample = _burst(case, side, number, core)
        assert sample.first_share is not None
        if sample.first_share >= LEAST_FIRST_SHARE:
            return sample
        side.burst_s /= 2
        if side.burst_s < SHORTEST_BURST_S:
            raise PenstockError(
                f"only {sample.first_share:.0%} of the writes on {sample.target} took a new "
                "cluster, even in the shortest burst"
            )


def _burst(case: FirstWriteCase, side: _Side, number: int, core: int) -> Sample:
    store, server = side.store, side.store.server
    fresh = [
        store.clone(side.snapshot, name) if side.snapshot else store.create(name, case.volume_bytes)
        for name in (f"fresh{index}" for index in range(case.devices))
    ]
    sockets = server.attach(case.load.protocol, fresh)
    report = generator.run(case.load, sockets, core, side.burst_s)
    server.detach(sockets)
    # Unlike the report, these counts include the writes that ended after the time was up.
    counts = {b["name"]: b["num_write_ops"] for b in server.client.call("bdev_get_iostat")["bdevs"]}
    listing = store.listing()
    writes = sum(counts[listing[volume]["uuid"]] for volume in fresh)
    # The store's free clusters would also count those that its metadata took.
    taken = sum(listing[volume]["num_allocated_clusters"] for volume in fresh)
    for volume in fresh:
        store.delete(volume)
    _settle(side.file)
    if not (iops := report["total"]["iops"]):
        raise PenstockError(f"{server.name} completed no write in {side.burst_s:g} s")
    return Sample(number, case.name, server.name, iops, None, report, taken / writes)


def _settle(file: Path) -> None:
    """Wait out what a target and the file system still have to do, so that no burst pays for it."""
    time.sleep(PUNCH_WAIT_S)
    blocks = None
    while blocks != (blocks := file.stat().st_blocks):
        time.sleep(0.05)
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
