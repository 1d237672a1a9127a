"""Samples the reads of logical volumes, in many short runs next to those they are compared with.

The goals leave a few percent, and a machine drifts by more within seconds. So everything is set up
once, penstockd's set-ups share one process, and the order is reversed after each round.
"""

import random
import statistics
from dataclasses import dataclass
from pathlib import Path

from penstock.bench import generator, volumes
from penstock.bench.cases import (
    OUR_FLAT,
    OUR_SPLIT,
    SPDK,
    SPLIT_NULL,
    ReadCase,
)
from penstock.bench.machine import Machine
from penstock.bench.rounds import Sample, check_fairness
from penstock.bench.targets import Server, Spdk, alone, side_by_side
from penstock.bench.volumes import Store
from penstock.errors import PenstockError
from penstock.util.progress import Progress, silent

# A short run's share of --seconds.
SLICE = 0.1
RAMP_S = 0.03
PAGE_BYTES = 4096


@dataclass(frozen=True)
class _Side:
    name: str
    server: Server
    sockets: list[Path]


def measure(
    case: ReadCase,
    spdk: Spdk | None,
    machine: Machine,
    *,
    runs: int,
    seconds: float,
    progress: Progress = silent,
) -> list[Sample]:
    """Take `case.pairs` short rounds for each of `runs`."""
    samples, core = [], machine.generator_core
    peer = spdk if SPDK in case.goals else None
    with side_by_side(peer, machine.target_core, case.devices) as servers:
        progress(f"{case.name}  writing the volumes")
        sides = []
        for server in servers:
            with alone(server, servers):
                for name, bdevs in _build(case, server, core).items():
                    sides.append(_Side(name, server, server.attach(case.load.protocol, bdevs)))
        for number in range(runs * case.pairs):
            for side in sides[:: -1 if number % 2 else 1]:
                with alone(side.server, servers):
                    report = generator.run(case.load, side.sockets, core, seconds * SLICE, RAMP_S)
                share, iops = check_fairness(report, side.server.name), report["total"]["iops"]
                samples.append(Sample(number, case.name, side.name, iops, share, report))
            if (number + 1) % case.pairs == 0:
                latest = samples[-case.pairs * len(sides) :]
                for side in sides:
                    iops = statistics.median(s.iops for s in latest if s.target == side.name)
                    done = f"{(number + 1) // case.pairs}/{runs}"
                    progress(f"round {done}  {case.name}  {side.name}  {iops:,.0f}")
    return samples


def _build(case: ReadCase, server: Server, core: int) -> dict[str, list[str]]:
    """The bdevs of each side that a server has."""
    add_base = volumes.add_null if case.base == "null" else volumes.add_malloc
    store = Store.on(server, add_base(server, "Base", case.store_bytes))

    def written(prefix: str) -> list[str]:
        names = [f"{prefix}{index}" for index in range(case.devices)]
        return store.create_written(names, case.volume_bytes, core)

    sides = {server.name: written("volume")}
    if server.name != SPDK and OUR_SPLIT in case.goals:
        sides[OUR_SPLIT] = SPLIT_NULL.create_bdevs(server.client, case.devices)
    if server.name != SPDK and OUR_FLAT in case.goals:
        sides[OUR_FLAT] = written("flat")
    if case.history != "flat":
        data = volumes.add_data(server, case.volume_bytes, core)
        for index, volume in enumerate(sides[server.name]):
            _deepen(case, store, volume, data, seed=index)
        server.client.call("bdev_malloc_delete", name=data)
    return sides


def _deepen(case: ReadCase, store: Store, volume: str, data: str, seed: int) -> None:
    """Make a volume the clone at the end of a chain of its own."""
    pages, chance = case.volume_bytes // PAGE_BYTES, random.Random(seed)
    for generation in range(case.generations):
        if case.history == "parts":
            first, end = (pages * n // case.generations for n in (generation, generation + 1))
            extents = [(first, end - first)]
        else:
            extents = [(page, 1) for page in chance.sample(range(pages), case.scattered_writes)]
        for page, length in extents:
            volumes.write(store.server, data, volume, page * PAGE_BYTES, length * PAGE_BYTES)
        store.snapshot(volume, f"chain{seed}.{generation}")

    listing, depth, link = store.listing(), 0, volume
    while parent := listing[link]["base_snapshot"]:
        depth, link = depth + 1, f"{store.name}/{parent}"
    if depth != case.generations:
        raise PenstockError(f"{volume} is {depth} snapshots deep instead of {case.generations}")
