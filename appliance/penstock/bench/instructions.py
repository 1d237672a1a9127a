"""Counts the instructions that the real daemon takes for one request, under callgrind.

Only a queue's poll is counted, and each poll apart. The generator sends whole batches, one at a
time, so the polls that found work are alike and those that found none can be left out.
`python -m penstock.bench.instructions FILE` records the counts as a baseline.
"""

import json
import os
import re
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from penstock.bench import generator, sides
from penstock.bench.cases import MIB, PENSTOCKD, Disks, Load, Transport
from penstock.bench.targets import Server, scratch
from penstock.errors import PenstockError
from penstock.target import Target
from penstock.util import processes

# How much a count may grow. Another compiler moves it by itself, so that case has more room.
GROWTH, GROWTH_WITH_ANOTHER_COMPILER = 0.05, 0.15
BATCHES = 12
# Whichever way the compiler mangles names. It is called through a table, and so never inlined.
POLL = "<vhost::queue::worker::Worker<*Poller>::poll"
# A poll that takes less than this share of the batches' own found no work.
IDLE_SHARE = 0.2
TIMEOUT_S = 600

_PROFILE = ("LTO", "CODEGEN_UNITS", "OPT_LEVEL", "INCREMENTAL")


@dataclass(frozen=True)
class Counts:
    """Instructions for each request, by case, and what compiled them."""

    compiler: str
    counts: Mapping[str, float]


def profile() -> str:
    """The name of a baseline: how the environment changes cargo's release profile."""
    settings = {key: os.environ.get(f"CARGO_PROFILE_RELEASE_{key}") for key in _PROFILE}
    changes = [f"{key.lower()}={value}" for key, value in settings.items() if value]
    return " ".join(["release", *changes])


def measure() -> Counts:
    """blk and scsi, split and lvol, read and write, at QD 32 with an in-flight region."""
    program, counts = processes.find_own_program(PENSTOCKD), {}
    protocols: tuple[Transport, ...] = ("blk", "scsi")
    with scratch() as folder, _under_callgrind(program, folder) as (server, dumps):
        for disks in (Disks(kind, count=2, size_bytes=4 * MIB) for kind in ("split", "lvol")):
            bdevs = sides.create_bdevs(server, disks, server.core)
            sockets = {
                p: server.attach(p, [bdev]) for p, bdev in zip(protocols, bdevs, strict=True)
            }
            for protocol, direction in product(protocols, ("read", "write")):
                load, start = Load(protocol, workload=f"rand{direction}"), dumps.stat().st_size
                flags = ["--inflight", "--batches", str(BATCHES)]
                generator.run(load, sockets[protocol], server.core, TIMEOUT_S, flags=flags)
                polls = re.findall(rb"^totals: (\d+)", dumps.read_bytes()[start:], re.MULTILINE)
                batch = per_batch([int(poll) for poll in polls], BATCHES)
                counts[f"{protocol}-{disks.kind}-{direction}"] = round(batch / load.queue_depth, 1)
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


def complaints(now: Counts, baseline_file: Path) -> list[str]:
    """One line for each count that has outgrown the baseline of this build profile."""
    recorded = json.loads(baseline_file.read_text()).get(profile())
    if not recorded:
        return [f'there is no baseline for the profile "{profile()}"']
    before = Counts(**recorded)
    limit = GROWTH if now.compiler == before.compiler else GROWTH_WITH_ANOTHER_COMPILER
    return [
        f"{case} takes {now.counts[case]:g} instructions with rustc {now.compiler}, "
        f"over {limit:.0%} more than {count:g} with {before.compiler}"
        for case, count in before.counts.items()
        if now.counts[case] > count * (1 + limit)
    ]


@contextmanager
def _under_callgrind(program: Path, folder: Path) -> Iterator[tuple[Server, Path]]:
    """The daemon, and the file to which each poll's count is appended."""
    core, client, dumps = (
        min(os.sched_getaffinity(0)),
        Target(folder / "rpc.sock"),
        folder / "dumps",
    )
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


def _record(baseline_file: Path) -> None:
    baselines = json.loads(baseline_file.read_text()) if baseline_file.exists() else {}
    before, now = baselines.get(profile(), {}).get("counts", {}), measure()
    for case, count in now.counts.items():
        print(f"{case:<17} {count:7.1f}  was {before.get(case, 'not recorded')}")
    baselines[profile()] = vars(now)
    baseline_file.write_text(json.dumps(baselines, indent=2, sort_keys=True) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python -m penstock.bench.instructions BASELINE.json")
    try:
        _record(Path(sys.argv[1]))
    except (PenstockError, OSError, ValueError) as error:
        sys.exit(f"instructions: {error}")
