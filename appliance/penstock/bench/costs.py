"""Samples the CPU time of one request, ours against a baseline's, in pairs of runs on one core.

CPU time leaves out what other programs take of the core, though not what they do to its caches.
"""

import json
import re
import resource
import statistics
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from penstock.bench import summary
from penstock.bench.cases import CostCase, EngineCase
from penstock.bench.machine import Machine
from penstock.bench.summary import Spread
from penstock.bench.targets import scratch
from penstock.errors import PenstockError
from penstock.load import commands
from penstock.load.commands import Command
from penstock.storage import files
from penstock.util import processes
from penstock.util.progress import Progress, silent

LEGEND = """\
Times are CPU time for each request, as median (min-max). Ratio is ours over the baseline's in the
same round. Instructions are callgrind's count for each request, ours and the baseline's."""

# A block-layer run's share of --seconds, and its pairs for each of --runs.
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


def measure(
    case: CostCase,
    machine: Machine,
    file_dir: Path,
    *,
    runs: int,
    seconds: float,
    progress: Progress = silent,
) -> Result:
    """Run both sides in turn, reversing the order after each round."""
    core, instructions = machine.target_core, None
    sample: Callable[[Command], float]
    with scratch(file_dir) as folder:
        if isinstance(case, EngineCase):
            baseline, rounds, sample = "fio's io_uring", runs, _process_ns
            sides = _fio_commands(case, folder, core, seconds)
        else:
            baseline, rounds = "bare driver", runs * PAIRS
            sides = _perf_commands(case.queue_depth, folder, core)
            ours, bare = (_instructions(side, folder, seconds) for side in sides)
            instructions = ours, bare

            def sample(command: Command) -> float:
                timed = [*command, "-t", str(seconds * SLICE), "--ramp", "0.02"]
                return float(json.loads(_run(timed))["cpu_ns"]["total"])

        times: tuple[list[float], list[float]] = ([], [])
        for number in range(rounds):
            for side in (1, 0) if number % 2 else (0, 1):
                times[side].append(sample(sides[side]))
            last = f"{times[0][-1]:,.1f} ns against {times[1][-1]:,.1f}"
            progress(f"round {number + 1}/{rounds}  {case.name}  {last}")
    ratios = [ours / theirs for ours, theirs in zip(*times, strict=True)]
    return Result(
        case.name,
        baseline,
        Spread.of(times[0]),
        Spread.of(times[1]),
        Spread.of(ratios),
        summary.median_interval(ratios),
        instructions,
        case.goal,
        goal_met=statistics.median(ratios) <= case.goal,
    )


def table(results: Sequence[Result]) -> str:
    """The results as Markdown."""
    titles = ["Case", "Baseline", "Ours, ns", "Baseline, ns", "Ratio", "Interval", "Instructions"]
    rows = [
        [
            result.case,
            result.baseline,
            _figure(result.our_ns, ".1f"),
            _figure(result.baseline_ns, ".1f"),
            _figure(result.ratio, ".3f"),
            "{:.3f}-{:.3f}".format(*result.ratio_interval) if result.ratio_interval else "",
            "{:.1f}, {:.1f}".format(*result.instructions) if result.instructions else "",
            summary.verdict(result.goal, result.goal_met),
        ]
        for result in results
    ]
    return summary.markdown([[*titles, "At most"], *rows])


def _figure(spread: Spread, form: str) -> str:
    return f"{spread.median:{form}} ({spread.min:{form}}-{spread.max:{form}})"


def _run(command: Command) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise PenstockError(
            f"{Path(command[0]).name} failed with status {done.returncode}:\n"
            + processes.tail(done.stderr)
        )
    return done.stdout


def _perf_commands(queue_depth: int, folder: Path, core: int) -> tuple[Command, Command]:
    drive = ("memory", commands.MEMORY_DRIVE)
    config = commands.write_config(folder, [commands.attach_call("Nvme0", drive)])
    load = [*commands.perf_load("randread", 4096, queue_depth, [core]), "--no-huge"]
    return [*commands.perf_on_bdevs(config), *load], [*commands.perf_on_drives([drive]), *load]


def _instructions(command: Command, folder: Path, seconds: float) -> float:
    counts = folder / "callgrind.out"
    callgrind: Command = [processes.require_program("valgrind"), "--tool=callgrind"]
    callgrind += ["--toggle-collect=*::measured_part*", f"--callgrind-out-file={counts}"]
    report = json.loads(_run([*callgrind, *command, "-t", str(seconds), "--ramp", "0.2"]))
    total = re.search(r"^totals: ([1-9]\d*)", counts.read_text(), re.MULTILINE)
    if not total:
        raise PenstockError("callgrind counted nothing; use a penstock-perf that has its symbols")
    return int(total[1]) / int(report["total"]["ios"])


def _fio_commands(
    case: EngineCase, folder: Path, core: int, seconds: float
) -> tuple[Command, Command]:
    engine, image = commands.find_fio_engine(), folder / "disk.img"
    files.write_random_file(image, case.file_bytes)
    disk = {"name": "disk", "filename": str(image)}
    config = commands.write_config(folder, [("bdev_uring_create", disk)])
    job: Command = [processes.require_program("fio"), "--output-format=json", "--name=job"]
    job += ["--thread", "--direct=1", "--rw=randread", "--bs=4k", "--norandommap"]
    job += [f"--cpus_allowed={core}", f"--iodepth={case.queue_depth}", "--time_based"]
    job += [f"--iodepth_batch_submit={case.batch}", f"--iodepth_batch_complete_max={case.batch}"]
    job += [f"--runtime={max(1, round(seconds * 2000))}ms"]
    ours = [f"--ioengine={engine}", f"--penstock_config={config}", "--penstock_no_huge=1"]
    # fio takes a colon for the start of another file's name.
    stock = ["--ioengine=io_uring", "--filename=" + str(image).replace(":", r"\:")]
    return [*job, *ours, "--filename=disk"], [*job, *stock]


def _process_ns(command: Command) -> float:
    """Of all threads, in user and system mode, less that of starting and ending with one I/O."""

    def cost(*more: str) -> tuple[float, int]:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        output = _run([*command, *more])
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        [job] = commands.report_in(output)["jobs"]
        spent = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        return spent, job["read"]["total_ios"]

    (spent, ios), (fixed, few) = cost(), cost("--time_based=0", "--number_ios=1")
    if ios <= few:
        raise PenstockError("fio completed too few requests to measure; raise --seconds")
    return (spent - fixed) * 1e9 / (ios - few)
