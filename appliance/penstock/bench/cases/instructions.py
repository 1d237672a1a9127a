"""Counts the instructions that the real daemon takes for one request, under callgrind.

Only a queue's poll is counted, and each poll apart. The generator sends whole batches, one at a
time, so the polls that found work are alike and those that found none can be left out.
"""

import os
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Self, get_args

from penstock.bench import generator
from penstock.bench.case import Context, Report
from penstock.bench.disks import Disks, Layout, create_bdevs
from penstock.bench.generator import Load
from penstock.bench.targets import PENSTOCKD, Server, scratch
from penstock.bench.verdicts import markdown
from penstock.errors import PenstockError
from penstock.specs import Bus
from penstock.target import Target
from penstock.util import processes
from penstock.util.units import MIB

BATCHES = 12
# This pattern fits either way of mangling names. The function is called through a vtable, so it
# is never inlined.
POLL = "<vhost::queue::worker::Worker<*Poller>::poll"
# A poll that takes less than this share of the batches' own found no work.
IDLE_SHARE = 0.2
TIMEOUT_S = 600


@dataclass(frozen=True)
class Counts:
    """Instructions for each request, by case, and what compiled them."""

    compiler: str
    counts: Mapping[str, float]


@dataclass(frozen=True)
class InstructionCase:
    """The counts that the tests hold against a baseline."""

    name: str

    @classmethod
    def run(cls, cases: Sequence[Self], context: Context) -> Report:
        now = measure()
        rows = [[name, f"{count:.1f}"] for name, count in now.counts.items()]
        return Report([markdown([["Request", "Instructions"], *rows])], {"instructions": [now]})


def measure() -> Counts:
    """Count reads and writes on each bus and kind of disk, as a guest makes them at depth 32."""
    program, counts = processes.find_own_program(PENSTOCKD), {}
    protocols: tuple[Bus, ...] = ("blk", "scsi")
    for disks in (Disks("null", layout, 2, 4 * MIB) for layout in get_args(Layout)):
        with scratch() as folder, _under_callgrind(program, folder) as (server, dumps):
            bdevs = create_bdevs(server, disks, server.core)
            sockets = {
                p: server.attach(p, [bdev]) for p, bdev in zip(protocols, bdevs, strict=True)
            }
            for protocol, direction in product(protocols, ("read", "write")):
                load, start = Load(protocol, workload=f"rand{direction}"), dumps.stat().st_size
                flags = ["--batches", str(BATCHES)]
                generator.run(load, sockets[protocol], server.core, TIMEOUT_S, flags=flags)
                polls = re.findall(rb"^totals: (\d+)", dumps.read_bytes()[start:], re.MULTILINE)
                batch = per_batch([int(poll) for poll in polls], BATCHES)
                counts[f"{protocol}-{disks.layout}-{direction}"] = round(
                    batch / load.queue_depth, 1
                )
    version = re.search(rb"rustc version (\d[\w.-]*)", program.read_bytes())
    return Counts(version[1].decode() if version else "unknown", counts)


def per_batch(polls: Sequence[int], batches: int) -> float:
    """The median cost of a batch, given that of every poll in order."""
    if len(polls) < batches:
        raise PenstockError(f"callgrind saw too few calls of {POLL}; is penstockd stripped?")
    floor = IDLE_SHARE * sorted(polls)[-batches]
    busy = [poll for poll in polls if poll >= floor]
    # A batch may take several polls. Starting and stopping the queue add fewer than one to each.
    each = len(busy) // batches
    return statistics.median(sum(busy[n : n + each]) for n in range(len(busy) - each + 1))


@contextmanager
def _under_callgrind(program: Path, folder: Path) -> Iterator[tuple[Server, Path]]:
    """The daemon, and the file to which each poll's count is appended."""
    core = min(os.sched_getaffinity(0))
    client, dumps = Target(folder / "rpc.sock"), folder / "dumps"
    command: list[str | Path] = [processes.require_program("valgrind"), "--tool=callgrind"]
    # Given one pattern twice, callgrind drops one of the options.
    command += [f"--toggle-collect={POLL}", f"--dump-after=*{POLL[1:]}", "--combine-dumps=yes"]
    command += ["--dump-line=no", "--vgdb=no", "--fair-sched=try", f"--callgrind-out-file={dumps}"]
    command += [program, "-m", f"[{core}]", "-r", client.rpc_socket, "-S", folder]
    command += ["--no-huge", "-u", "--seccomp", "off"]
    dumps.touch()
    process = processes.start_server(command, folder / "log", client.rpc_socket)
    try:
        yield Server(PENSTOCKD, client, process, folder, core), dumps
    except PenstockError as error:
        said = processes.tail_of_file(folder / "log")
        raise PenstockError(f"{error}\npenstockd and valgrind said:\n{said}") from error
    finally:
        processes.stop(process)
