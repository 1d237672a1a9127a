"""Samples the reads of logical volumes, in many short runs next to those they are compared with.

The goals leave a few percent, and a machine drifts by more within seconds. So everything is set up
once, penstockd's set-ups share one process, and the order is reversed after each round.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from penstock.bench import generator, targets, volumes
from penstock.bench.case import Context, Report, interleaved, naming
from penstock.bench.cases import ratios
from penstock.bench.cases.ratios import Sample
from penstock.bench.generator import Load
from penstock.bench.targets import SPDK, Server, alone
from penstock.bench.volumes import DEVICE_BYTES, DEVICES, Store
from penstock.errors import PenstockError
from penstock.util.units import GIB

# A short run's share of --seconds.
SLICE = 0.1
RAMP_S = 0.03
PAGE_BYTES = 4096
# Other set-ups of penstockd, against which its logical volumes are measured.
OUR_SPLIT, OUR_FLAT = "penstockd, split", "penstockd, flat"


@dataclass(frozen=True)
class ReadCase:
    """Reads of fully written volumes in a store on a null or malloc bdev."""

    name: str
    load: Load
    # What to compare with, and the goal if there is one.
    goals: Mapping[str, float | None]
    # SPDK reads its metadata back, so it cannot make a store on a null bdev.
    base: Literal["null", "malloc"] = "null"
    # What each generation rewrote before its snapshot. Flat volumes have no generations.
    history: Literal["flat", "parts", "scattered"] = "flat"
    store_bytes: int = 64 * GIB
    volume_bytes: int = DEVICE_BYTES
    devices: int = DEVICES
    generations: int = 100
    scattered_writes: int = 16
    # Short rounds for each of --runs. It is even, so that both orders count the same.
    pairs: int = 10

    @classmethod
    def run(cls, cases: Sequence[Self], context: Context) -> Report:
        samples = []
        for case in cases:
            with naming(case.name):
                samples += _measure(case, context)
        return ratios.report({case.name: case.goals for case in cases}, samples)


@dataclass(frozen=True)
class _Side:
    name: str
    server: Server
    sockets: list[Path]


def _measure(case: ReadCase, context: Context) -> list[Sample]:
    """Take `case.pairs` short rounds for each of --runs."""
    samples, core = [], context.machine.generator_core
    peer = context.spdk_dir if SPDK in case.goals else None
    with targets.side_by_side(peer, context.machine.target_core, case.devices) as servers:
        context.progress(f"{case.name}  writing the volumes")
        sides = []
        for server in servers:
            with alone(server, servers):
                for name, bdevs in _build(case, server, core).items():
                    sides.append(_Side(name, server, server.attach(case.load.protocol, bdevs)))
        rounds, seconds = context.runs * case.pairs, context.seconds * SLICE
        for number, side in interleaved(sides, rounds):
            with alone(side.server, servers):
                report = generator.run(case.load, side.sockets, core, seconds, RAMP_S)
            share, iops = (
                generator.check_fairness(report, side.server.name),
                report["total"]["iops"],
            )
            samples.append(Sample(number, case.name, side.name, iops, share, report))
            if (number + 1) % case.pairs == 0:
                context.progress(
                    f"round {number + 1}/{rounds}  {case.name}  {side.name}  {iops:,.0f}"
                )
    return samples


def _build(case: ReadCase, server: Server, core: int) -> dict[str, list[str]]:
    """Make the bdevs of each side that this server has, and return them by side."""
    add_base = volumes.add_null if case.base == "null" else volumes.add_malloc
    store = Store.on(server, add_base(server, "Base", case.store_bytes))

    def written(prefix: str) -> list[str]:
        names = [f"{prefix}{index}" for index in range(case.devices)]
        return store.create_written(names, case.volume_bytes, core)

    sides = {server.name: written("volume")}
    if server.name != SPDK and OUR_SPLIT in case.goals:
        sides[OUR_SPLIT] = volumes.add_splits(server, case.devices)
    if server.name != SPDK and OUR_FLAT in case.goals:
        sides[OUR_FLAT] = written("flat")
    if case.history != "flat":
        data = volumes.add_data(server, case.volume_bytes, core)
        for index, volume in enumerate(sides[server.name]):
            _deepen(case, store, volume, data, seed=index)
        server.client.call("bdev_malloc_delete", name=data)
    return sides


def _deepen(case: ReadCase, store: Store, volume: str, data: str, seed: int) -> None:
    """Rewrite and snapshot a volume repeatedly, so that it ends a long chain of snapshots."""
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
