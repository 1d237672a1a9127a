"""Samples the CPU time of one request, ours against a baseline's, in pairs of runs on one core.

CPU time leaves out what other programs take of the core, though not what they do to its caches.
"""

import re
import resource
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from penstock.bench import generator
from penstock.bench.case import Context, Report, interleaved, naming
from penstock.bench.figures import Spread, markdown, median_interval, verdict
from penstock.bench.generator import Load
from penstock.bench.targets import scratch
from penstock.errors import PenstockError
from penstock.load import fio_jobs, perf
from penstock.storage import files
from penstock.util import processes
from penstock.util.units import MIB

LEGEND = """\
Times are CPU time for each request, as median (min-max). Ratio is ours over the baseline's in the
same round. Instructions are callgrind's count for each request, ours and the baseline's."""

# A run of the block layer lasts SLICE times --seconds, and there are PAIRS for each of --runs.
SLICE, PAIRS = 0.1, 6


@dataclass(frozen=True)
class Result:
    """One case over all rounds."""

    case: str
    baseline: str
    our_ns: Spread
    baseline_ns: Spread
    ratio: Spread
    ratio_interval: tuple[float, float] | None
    instructions: tuple[float, float] | None
    goal: float
    goal_met: bool


@dataclass(frozen=True)
class _Pair:
    """Our side, which is number 0, and the baseline, which is number 1."""

    baseline: str
    rounds: int
    # Runs a side once, and gives its CPU time for each request.
    sample_ns: Callable[[int], float]
    instructions: tuple[float, float] | None = None


@dataclass(frozen=True)
class CostCase(ABC):
    """What the two kinds of case below share."""

    name: str
    queue_depth: int
    # The most CPU time that a request may take, as a multiple of the baseline's.
    goal: float

    @classmethod
    def run(cls, cases: Sequence[Self], context: Context) -> Report:
        results = []
        for case in cases:
            with naming(case.name), scratch(context.file_dir) as folder:
                results.append(_measure(case, case.prepare(folder, context), context))
        return Report([_table(results), LEGEND], {"costs": results})

    @abstractmethod
    def prepare(self, folder: Path, context: Context) -> _Pair:
        """Set up both sides, with their files in `folder`."""


@dataclass(frozen=True)
class LayerCase(CostCase):
    """The block layer against the bare NVMe driver, on a simulated drive that moves no data."""

    def prepare(self, folder: Path, context: Context) -> _Pair:
        drive = ("memory", perf.MEMORY_DRIVE)
        config = perf.write_config(folder, [perf.attach_call("Nvme0", drive)])
        sides, load = (
            (perf.on_bdevs(config), perf.on_drives([drive])),
            Load(queue_depth=self.queue_depth),
        )

        def command(side: int, seconds: float, ramp_s: float) -> perf.Command:
            workload = load.on(context.machine.target_core, seconds, ramp_s)
            return perf.command(sides[side], workload, "--no-huge")

        def sample_ns(side: int) -> float:
            report = generator.report_of(command(side, context.seconds * SLICE, 0.02))
            return float(report["cpu_ns"]["total"])

        ours, bare = (_instructions(command(side, context.seconds, 0.2), folder) for side in (0, 1))
        return _Pair("bare driver", context.runs * PAIRS, sample_ns, (ours, bare))


@dataclass(frozen=True)
class EngineCase(CostCase):
    """One fio job on a file: our engine on a uring bdev against fio's io_uring engine."""

    # How many requests fio submits and reaps at once.
    batch: int = 1
    file_bytes: int = 256 * MIB

    def prepare(self, folder: Path, context: Context) -> _Pair:
        files.write_random_file(image := folder / "disk.img", self.file_bytes)
        disk = {"name": "disk", "filename": str(image)}
        config = perf.write_config(folder, [("bdev_uring_create", disk)])
        job: fio_jobs.Options = {
            **{"name": "job", "thread": 1, "direct": 1, "rw": "randread", "bs": "4k"},
            **{"norandommap": 1, "time_based": 1, "iodepth": self.queue_depth},
            "cpus_allowed": context.machine.target_core,
            "iodepth_batch_submit": self.batch,
            "iodepth_batch_complete_max": self.batch,
            "runtime": f"{max(1, round(context.seconds * 2000))}ms",
        }
        ours = {"ioengine": str(fio_jobs.find_engine()), "penstock_config": str(config)}
        ours |= {"penstock_no_huge": "1", "filename": "disk"}
        # fio takes a colon for the start of another file's name.
        stock = {"ioengine": "io_uring", "filename": str(image).replace(":", r"\:")}
        sides = [fio_jobs.command(job={**job, **engine}) for engine in (ours, stock)]
        return _Pair("fio's io_uring", context.runs, lambda side: _process_ns(sides[side]))


def _measure(case: CostCase, pair: _Pair, context: Context) -> Result:
    times: tuple[list[float], list[float]] = ([], [])
    for number, side in interleaved((0, 1), pair.rounds):
        times[side].append(ns := pair.sample_ns(side))
        who = pair.baseline if side else "ours"
        context.progress(f"round {number + 1}/{pair.rounds}  {case.name}  {who}  {ns:,.1f} ns")
    ratios = [ours / theirs for ours, theirs in zip(*times, strict=True)]
    return Result(
        case.name,
        pair.baseline,
        Spread.of(times[0]),
        Spread.of(times[1]),
        Spread.of(ratios),
        median_interval(ratios),
        pair.instructions,
        case.goal,
        goal_met=statistics.median(ratios) <= case.goal,
    )


def _table(results: Sequence[Result]) -> str:
    titles = ["Case", "Baseline", "Ours, ns", "Baseline, ns", "Ratio", "Interval", "Instructions"]
    rows = [
        [
            result.case,
            result.baseline,
            result.our_ns.text(digits=1),
            result.baseline_ns.text(digits=1),
            result.ratio.text(digits=3),
            "{:.3f}-{:.3f}".format(*result.ratio_interval) if result.ratio_interval else "",
            "{:.1f}, {:.1f}".format(*result.instructions) if result.instructions else "",
            verdict(result.goal, result.goal_met),
        ]
        for result in results
    ]
    return markdown([[*titles, "At most"], *rows])


def _instructions(command: perf.Command, folder: Path) -> float:
    counts = folder / "callgrind.out"
    callgrind: perf.Command = [processes.require_program("valgrind"), "--tool=callgrind"]
    callgrind += ["--toggle-collect=*::measured_part*", f"--callgrind-out-file={counts}"]
    report = generator.report_of([*callgrind, *command])
    total = re.search(r"^totals: ([1-9]\d*)", counts.read_text(), re.MULTILINE)
    if not total:
        raise PenstockError("callgrind counted nothing; use a penstock-perf that has its symbols")
    return int(total[1]) / int(report["total"]["ios"])


def _process_ns(command: perf.Command) -> float:
    """fio's user and system time for each request, less what a run of one request takes."""

    def cost(*more: str) -> tuple[float, int]:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        [job] = generator.report_of([*command, *more])["jobs"]
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        spent = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        return spent, job["read"]["total_ios"]

    (spent, ios), (fixed, few) = cost(), cost("--time_based=0", "--number_ios=1")
    if ios <= few:
        raise PenstockError("fio completed too few requests to measure; raise --seconds")
    return (spent - fixed) * 1e9 / (ios - few)
