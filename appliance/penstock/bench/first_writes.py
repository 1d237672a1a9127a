"""Samples first writes: short bursts on fresh volumes, in a store on a sparse file.

A burst counts only if nearly every write in it took a new cluster, which the target's own
counters must show. Otherwise it is repeated for half as long.
"""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from penstock.bench import generator, volumes
from penstock.bench.cases import FirstWriteCase
from penstock.bench.machine import Machine
from penstock.bench.rounds import Sample
from penstock.bench.targets import Server, Spdk, alone, scratch, side_by_side
from penstock.bench.volumes import Store
from penstock.errors import PenstockError
from penstock.util.progress import Progress, silent

# The upper bound also bounds the disk space that a burst takes.
LONGEST_BURST_S = 0.25
SHORTEST_BURST_S = 0.002
LEAST_FIRST_SHARE = 0.9
# penstockd punches freed clusters out of its file half a second later.
PUNCH_WAIT_S = 0.7


@dataclass
class _Side:
    file: Path
    store: Store
    snapshot: str | None
    burst_s: float


def measure(
    case: FirstWriteCase,
    spdk: Spdk | None,
    machine: Machine,
    file_dir: Path,
    *,
    runs: int,
    seconds: float,
    progress: Progress = silent,
) -> list[Sample]:
    """Take one burst from each target in each of `runs` rounds."""
    samples, core = [], machine.generator_core
    with (
        scratch(file_dir) as folder,
        side_by_side(spdk, machine.target_core, case.devices) as servers,
    ):
        progress(f"{case.name}  making the stores")
        sides = []
        for server in servers:
            file = folder / server.name
            with alone(server, servers):
                store, snapshot = _build(case, server, file, core)
                _settle(file)
            sides.append(_Side(file, store, snapshot, min(seconds, LONGEST_BURST_S)))
        for number in range(runs):
            for side in sides[:: -1 if number % 2 else 1]:
                with alone(side.store.server, servers):
                    sample = _sample(case, side, number, core)
                samples.append(sample)
                progress(
                    f"round {number + 1}/{runs}  {case.name}  {sample.target}  {sample.iops:,.0f}"
                )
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
    free_before = store.status()["free_clusters"]
    report = generator.run(case.load, sockets, core, side.burst_s)
    taken = free_before - store.status()["free_clusters"]
    server.detach(sockets)
    # Unlike the report, these counts include the writes that ended after the time was up.
    counts = {b["name"]: b["num_write_ops"] for b in server.client.call("bdev_get_iostat")["bdevs"]}
    listing = store.listing()
    writes = sum(counts[listing[volume]["uuid"]] for volume in fresh)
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
