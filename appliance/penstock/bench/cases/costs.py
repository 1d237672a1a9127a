"""Samples the CPU time of one request, ours against a baseline's, in pairs of runs on one core.

CPU time leaves out what other programs take of the core, though not what they do to its caches.
"""

import re
import resource
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from penstock.bench import generator
from penstock.bench.case import Context
from penstock.bench.comparison import Comparison
from penstock.bench.generator import Load
from penstock.bench.rows import Run, Runner, Side
from penstock.bench.targets import PENSTOCKD, scratch
from penstock.errors import PenstockError
from penstock.load import fio_jobs, perf
from penstock.storage import files
from penstock.util import processes
from penstock.util.units import MIB


@dataclass(frozen=True)
class LayerCase(Comparison):
    """The block layer against the bare NVMe driver, on a simulated drive that moves no data."""

    runs_penstockd = False

    def set_up(self, stack: ExitStack, context: Context) -> list[Side]:
        folder, core = stack.enter_context(scratch()), context.machine.target_core
        drive = ("memory", perf.MEMORY_DRIVE)
        config = perf.write_config(folder, [perf.attach_call("Nvme0", drive)])

        def runner(devices: perf.Command) -> Runner:
            counted = perf.command(devices, self.load.on(core, context.seconds, 0.2), "--no-huge")
            instructions = _instructions(counted, folder)

            def run(load: Load, seconds: float, ramp_s: float) -> Run:
                command = perf.command(devices, load.on(core, seconds, ramp_s), "--no-huge")
                report = generator.report_of(command)
                costs = {"cpu_ns": report["cpu_ns"]["total"], "instructions": instructions}
                return Run({"total": report["total"] | costs})

            return run

        ours, bare = runner(perf.on_bdevs(config)), runner(perf.on_drives([drive]))
        return [Side(PENSTOCKD, "ours", ours), Side("bare driver", "peer", bare)]


@dataclass(frozen=True)
class EngineCase(Comparison):
    """One fio job on a file: our engine on a uring bdev against fio's io_uring engine."""

    runs_penstockd = False
    # How many requests fio submits and reaps at once.
    batch: int = 1
    file_bytes: int = 256 * MIB

    def set_up(self, stack: ExitStack, context: Context) -> list[Side]:
        folder = stack.enter_context(scratch(context.file_dir))
        files.write_random_file(image := folder / "disk.img", self.file_bytes)
        disk = {"name": "disk", "filename": str(image)}
        config = perf.write_config(folder, [("bdev_uring_create", disk)])

        def run(engine: fio_jobs.Options, load: Load, seconds: float, _ramp_s: float) -> Run:
            job: fio_jobs.Options = {
                **{"name": "job", "thread": 1, "direct": 1, "rw": "randread", "bs": "4k"},
                **{"norandommap": 1, "time_based": 1, "iodepth": load.queue_depth},
                "cpus_allowed": context.machine.target_core,
                "iodepth_batch_submit": self.batch,
                "iodepth_batch_complete_max": self.batch,
                "runtime": f"{max(1, round(seconds * 1000))}ms",
            }
            return Run({"total": _fio_totals(fio_jobs.command(job={**job, **engine}))})

        ours = {"ioengine": str(fio_jobs.find_engine()), "penstock_config": str(config)}
        ours |= {"penstock_no_huge": "1", "filename": "disk"}
        # fio takes a colon for the start of another file's name.
        stock = {"ioengine": "io_uring", "filename": str(image).replace(":", r"\:")}
        return [
            Side(PENSTOCKD, "ours", partial(run, ours)),
            Side("fio's io_uring", "peer", partial(run, stock)),
        ]


def _instructions(command: perf.Command, folder: Path) -> float:
    counts = folder / "callgrind.out"
    callgrind: perf.Command = [processes.require_program("valgrind"), "--tool=callgrind"]
    callgrind += ["--toggle-collect=*::measured_part*", f"--callgrind-out-file={counts}"]
    report = generator.report_of([*callgrind, *command])
    total = re.search(r"^totals: ([1-9]\d*)", counts.read_text(), re.MULTILINE)
    if not total:
        raise PenstockError("callgrind counted nothing; use a penstock-perf that has its symbols")
    return int(total[1]) / int(report["total"]["ios"])


def _fio_totals(command: perf.Command) -> dict[str, float]:
    """Its IOPS, and its CPU time for each request, less what a run of one request takes."""

    def cost(*more: str) -> tuple[float, Any]:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        [job] = generator.report_of([*command, *more])["jobs"]
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        spent = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        return spent, job["read"]

    (spent, many), (fixed, few) = cost(), cost("--time_based=0", "--number_ios=1")
    if (ios := many["total_ios"] - few["total_ios"]) <= 0:
        raise PenstockError("fio completed too few requests to measure; raise --seconds")
    return {"iops": many["iops"], "cpu_ns": (spent - fixed) * 1e9 / ios}
