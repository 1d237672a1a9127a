"""Samples first writes: short bursts on fresh volumes, on a sparse file or a simulated drive.

A burst counts only if nearly every write in it took a new cluster, which the target's own
counters must show. Otherwise it is repeated for half as long.
"""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Literal

from penstock.bench import generator, targets, volumes
from penstock.bench.case import Context
from penstock.bench.comparison import Comparison, load_on_sockets
from penstock.bench.generator import Load
from penstock.bench.rows import Role, Run, Runner, Side
from penstock.bench.targets import Server, paused, resumed, scratch
from penstock.bench.volumes import DEVICES, Store
from penstock.errors import PenstockError
from penstock.util.units import MIB, TIB

# The upper bound also bounds the disk space that a burst takes.
LONGEST_BURST_S = 0.25
SHORTEST_BURST_S = 0.002
LEAST_FIRST_SHARE = 0.9
# penstockd punches freed clusters out of its file half a second later.
PUNCH_WAIT_S = 0.7
# The drive stores no data, so it can keep the volumes of every burst.
DRIVE = f"profile=p4510,data=off,size_mib={64 * TIB // MIB}"
REWRITTEN_BYTES = 64 * MIB
REWRITES = "penstockd, rewrites"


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
            names = [f"fresh{index}" for index in range(self.devices)]

            def burst(seconds: float) -> Any:
                fresh = [
                    store.clone(snapshot, name)
                    if snapshot
                    else store.create(name, self.volume_bytes)
                    for name in names
                ]
                total = _write(self.load, store, fresh, core, seconds)
                for volume in fresh:
                    store.delete(volume)
                _settle(file)
                return total

            role: Role = "ours" if server is servers[0] else "peer"
            return Side(server.name, role, _in_bursts(server, burst, context))

        return [*map(side, servers)]


@dataclass(frozen=True, kw_only=True)
class DriveFirstWriteCase(Comparison):
    """First writes to thin volumes on a simulated P4510, against rewrites in the same store."""

    devices: int
    volume_bytes: int

    def set_up(self, stack: ExitStack, context: Context) -> list[Side]:
        core, numbers = context.machine.generator_core, count()
        server = stack.enter_context(targets.penstockd(context.machine.target_core))
        address = {"trtype": "memory", "traddr": DRIVE}
        [drive] = server.client.call("bdev_nvme_attach_controller", name="D", **address)
        store = Store.on(server, drive)

        def names() -> list[str]:
            return [f"volume{next(numbers)}" for _ in range(self.devices)]

        def burst(seconds: float) -> Any:
            fresh = [store.create(name, self.volume_bytes) for name in names()]
            return _write(self.load, store, fresh, core, seconds, self.ramp_s)

        written = store.create_written(names(), REWRITTEN_BYTES, core)
        rewrite = load_on_sockets(server.process, server.attach(self.load.protocol, written), core)
        stack.enter_context(paused(server.process))
        first = Side(server.name, "ours", _in_bursts(server, burst, context))
        return [first, Side(REWRITES, "peer", rewrite)]


def _in_bursts(server: Server, burst: Callable[[float], Any], context: Context) -> Runner:
    """Runs of `burst`, which is shortened until nearly all its writes are first writes."""
    burst_s = min(context.seconds, LONGEST_BURST_S)

    def run(_load: Load, _seconds: float, _ramp_s: float) -> Run:
        nonlocal burst_s
        while True:
            with resumed(server.process):
                total = burst(burst_s)
            if total["first_share"] >= LEAST_FIRST_SHARE:
                return Run({"total": total})
            if (burst_s := burst_s / 2) < SHORTEST_BURST_S:
                raise PenstockError(
                    f"only {total['first_share']:.0%} of the writes took a new cluster, "
                    "even in the shortest burst"
                )

    return run


def _write(
    load: Load, store: Store, fresh: Sequence[str], core: int, seconds: float, ramp_s: float = 0
) -> Any:
    """The generator's totals, with the share of the writes that took a new cluster."""
    server = store.server
    sockets = server.attach(load.protocol, fresh)
    report = generator.run(load, sockets, core, seconds, ramp_s)
    server.detach(sockets)
    if not report["total"]["iops"]:
        raise PenstockError(f"no write completed in {seconds:g} s")
    # Unlike the report, these counts include the writes that ended after the time was up.
    counts = {b["name"]: b["num_write_ops"] for b in server.client.call("bdev_get_iostat")["bdevs"]}
    listing = store.listing()
    writes = sum(counts[listing[volume]["uuid"]] for volume in fresh)
    # The store's free clusters would also count those that its metadata took.
    taken = sum(listing[volume]["num_allocated_clusters"] for volume in fresh)
    return report["total"] | {"first_share": taken / writes}


def _settle(file: Path) -> None:
    """Wait out what a target and the file system still have to do, so that no burst pays for it."""
    time.sleep(PUNCH_WAIT_S)
    blocks = None
    while blocks != (blocks := file.stat().st_blocks):
        time.sleep(0.05)
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
