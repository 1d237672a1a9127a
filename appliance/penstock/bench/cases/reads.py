"""Samples the reads of logical volumes, in many short runs next to those they are compared with.

The goals leave a few percent, and a machine drifts by more within seconds. So everything is set up
once, penstockd's set-ups share one process, and the order is reversed after each round.
"""

import random
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

from penstock.bench import targets, volumes
from penstock.bench.case import Context
from penstock.bench.comparison import Comparison, load_on_sockets
from penstock.bench.generator import Load
from penstock.bench.rows import Side
from penstock.bench.targets import Server, paused
from penstock.bench.volumes import DEVICE_BYTES, DEVICES, Store
from penstock.errors import PenstockError
from penstock.util.units import GIB, MIB

PAGE_BYTES = 4096
# Each of these writes maps several clusters.
_MAPPING = Load(workload="write", io_bytes=16 * MIB, queue_depth=2)
# Other set-ups of penstockd, against which its logical volumes are measured.
OUR_SPLIT, OUR_FLAT = "penstockd, split", "penstockd, flat"


@dataclass(frozen=True, kw_only=True)
class ReadCase(Comparison):
    """Reads of fully written volumes in a store on a null bdev."""

    against: str
    # What each generation rewrote before its snapshot. Flat volumes have no generations.
    history: Literal["flat", "parts", "scattered"] = "flat"
    volume_bytes: int = DEVICE_BYTES
    devices: int = DEVICES
    generations: int = 100
    scattered_writes: int = 16
    # The number is even, so that both orders count the same.
    rounds: int = 10
    share: float = 0.1

    def set_up(self, stack: ExitStack, context: Context) -> list[Side]:
        server = stack.enter_context(targets.penstockd(context.machine.target_core))
        core, sides = context.machine.generator_core, list[Side]()
        context.progress(f"{self.name}  writing the volumes")
        for name, bdevs in _build(self, server, core).items():
            run = load_on_sockets(server.process, server.attach(self.load.protocol, bdevs), core)
            sides.append(Side(name, "peer" if sides else "ours", run))
        stack.enter_context(paused(server.process))
        return sides


def _build(case: ReadCase, server: Server, core: int) -> dict[str, list[str]]:
    """Make the bdevs of each side, and return them by side."""
    store_bytes = case.devices * case.volume_bytes + 64 * GIB
    store = Store.on(server, volumes.add_bdev(server, "null", "Base", store_bytes))

    def written(prefix: str) -> list[str]:
        names = [f"{prefix}{index}" for index in range(case.devices)]
        return store.create_written(names, case.volume_bytes, core, _MAPPING)

    sides = {server.name: written("volume")}
    if case.against == OUR_SPLIT:
        sides[OUR_SPLIT] = volumes.add_splits(server, case.devices)
    if case.against == OUR_FLAT:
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
