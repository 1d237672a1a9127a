"""Samples first writes: short bursts on fresh volumes, in a store on a sparse file.

A burst counts only if nearly every write in it took a new cluster, which the target's own
counters must show. Otherwise it is repeated for half as long.
"""

import os
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from penstock.bench import generator, targets, volumes
from penstock.bench.case import Context
from penstock.bench.comparison import Comparison
from penstock.bench.generator import Load
from penstock.bench.rows import Run, Side
from penstock.bench.targets import Server, resumed, scratch
from penstock.bench.volumes import DEVICES, Store
from penstock.errors import PenstockError

# The upper bound also bounds the disk space that a burst takes.
LONGEST_BURST_S = 0.25
SHORTEST_BURST_S = 0.002
LEAST_FIRST_SHARE = 0.9
# penstockd punches freed clusters out of its file half a second later.
PUNCH_WAIT_S = 0.7


@dataclass(frozen=True, kw_only=True)
class FirstWriteCase(Comparison):
    """Writes to clusters that a volume does not own yet, in a store on a sparse file."""

    volumes: Literal["thin", "clone"]
    volume_bytes: int
    store_bytes: int
    devices: int = DEVICES

    def set_up(self, stack: ExitStack, context: Context) -> list[Side]:
        folder = stack.enter_context(scratch(context.file_dir))
        machine, core = context.machine, context.machine.generator_core
        servers = targets.side_by_side(stack, context.spdk_dir, machine.target_core, self.devices)
        context.progress(f"{self.name}  making the stores")

        def side(server: Server) -> Side:
            with resumed(server.process):
                volumes.make_sparse(file := folder / server.name, self.store_bytes)
                store, snapshot = Store.on(server, volumes.add_file(server, file)), None
                if self.volumes == "clone":
                    [origin] = store.create_written(["origin"], self.volume_bytes, core)
                    snapshot = store.snapshot(origin, "image")
                _settle(file)
            burst_s = min(context.seconds, LONGEST_BURST_S)

            def run(_load: Load, _seconds: float, _ramp_s: float) -> Run:
                nonlocal burst_s
                while True:
                    with resumed(server.process):
                        total = _burst(self, store, snapshot, core, burst_s)
                        _settle(file)
                    if total["first_share"] >= LEAST_FIRST_SHARE:
                        return Run({"total": total})
                    if (burst_s := burst_s / 2) < SHORTEST_BURST_S:
                        raise PenstockError(
                            f"only {total['first_share']:.0%} of the writes took a new cluster, "
                            "even in the shortest burst"
                        )

            return Side(server.name, "ours" if server is servers[0] else "peer", run)

        return [*map(side, servers)]


def _burst(
    case: FirstWriteCase, store: Store, snapshot: str | None, core: int, seconds: float
) -> Any:
    """The generator's totals, with the share of the writes that took a new cluster."""
    server = store.server
    fresh = [
        store.clone(snapshot, name) if snapshot else store.create(name, case.volume_bytes)
        for name in (f"fresh{index}" for index in range(case.devices))
    ]
    sockets = server.attach(case.load.protocol, fresh)
    report = generator.run(case.load, sockets, core, seconds)
    server.detach(sockets)
    # Unlike the report, these counts include the writes that ended after the time was up.
    counts = {b["name"]: b["num_write_ops"] for b in server.client.call("bdev_get_iostat")["bdevs"]}
    listing = store.listing()
    writes = sum(counts[listing[volume]["uuid"]] for volume in fresh)
    # The store's free clusters would also count those that its metadata took.
    taken = sum(listing[volume]["num_allocated_clusters"] for volume in fresh)
    for volume in fresh:
        store.delete(volume)
    if not report["total"]["iops"]:
        raise PenstockError(f"no write completed in {seconds:g} s")
    return report["total"] | {"first_share": taken / writes}


def _settle(file: Path) -> None:
    """Wait out what a target and the file system still have to do, so that no burst pays for it."""
    time.sleep(PUNCH_WAIT_S)
    blocks = None
    while blocks != (blocks := file.stat().st_blocks):
        time.sleep(0.05)
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
