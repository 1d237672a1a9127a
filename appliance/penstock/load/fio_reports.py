"""Turns what fio reports about a guest's jobs into that guest's figures.

Jobs that ran side by side are added up. Every rate is over the time from the first job's start to
the last one's end, so that the directions and jobs of a load add up to what the disk did.
"""

import errno
import itertools
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from penstock.load import fio_jobs, fio_loads
from penstock.load.fio_jobs import DIRECTIONS, Options
from penstock.results.models import Flow, Totals
from penstock.util import histograms

_MISMATCH = re.compile(r"(?:\w+: verify failed|verify: bad).*?offset \d+, length \d+", re.DOTALL)


@dataclass(frozen=True)
class Outcome:
    """One guest's figures, or the reason why it dropped out."""

    read: Flow | None = None
    write: Flow | None = None
    trim: Flow | None = None
    dropped: str | None = None
    corruption: str | None = None
    """What fio said about a block that failed verification. The guest has then dropped out."""
    report: Any = None
    """fio's own report of the first job."""


@dataclass(frozen=True)
class Axis:
    """The time axis of all guests. Its zero is `origin_s` after the jobs were started."""

    origin_s: int
    step_s: int


@dataclass(frozen=True)
class JobReport:
    """What one job was asked to do, fio's report of it, and the IOPS log of each thread."""

    options: Options
    report: Any
    logs: Sequence[str]

    @property
    def elapsed_s(self) -> float:
        longest_ms = max(self.report[direction]["runtime"] for direction in DIRECTIONS)
        if fio_loads.verifies(self.options):
            # fio times writing and verifying apart, and adds up the whole times of the threads.
            threads = int(self.options.get("numjobs", 1))
            longest_ms = max(longest_ms, self.report["job_runtime"] / threads)
        return float(max(longest_ms, 1)) / 1000

    def ios(self, direction: str) -> int:
        return int(self.report[direction]["total_ios"])

    @property
    def has_verified(self) -> bool:
        """Whether a job that verifies got as far as that. fio does not count such reads apart."""
        job, report = self.options, self.report
        if not fio_loads.is_mixed(job) or "verify_only" in job:
            return self.ios("read") > 0
        # A mixed job's own reads are not checked. It reads back after each backlog and each pass.
        was_cut = "exit_what" in job or fio_jobs.became_steady(report)
        finished = not was_cut and self.elapsed_s < 0.99 * float(job.get("runtime", math.inf))
        backlog = int(job.get("verify_backlog", 0)) * int(job.get("numjobs", 1)) or math.inf
        read_for_longer = report["read"]["runtime"] > report["write"]["runtime"]
        return self.ios("write") > 0 and (
            finished or self.ios("write") > backlog or read_for_longer
        )


def outcome(jobs: Sequence[JobReport], axis: Axis, messages: str) -> Outcome:
    """Judge and add up the jobs of one guest. `messages` is what fio said about that guest."""
    errors = [job.report["error"] for job in jobs if job.report["error"]]
    if errno.EILSEQ in errors:
        mismatch = _MISMATCH.search(messages)
        said = " ".join(mismatch[0].split()) if mismatch else "a block failed fio's verification"
        return Outcome(dropped="it read back other data than it wrote", corruption=said)
    if errors:
        return Outcome(dropped=f"fio stopped at an error: {os.strerror(errors[0])}")
    if not any(job.ios(direction) for job in jobs for direction in DIRECTIONS):
        return Outcome(dropped="it completed no I/O")
    if any(fio_loads.verifies(job.options) and not job.has_verified for job in jobs):
        fix = "set a low verify_backlog, or remove its runtime and time_based"
        return Outcome(dropped=f"its time was up before it had verified a block; {fix}")
    read, write, trim = (_flow(jobs, direction, axis) for direction in DIRECTIONS)
    return Outcome(read, write, trim, report=jobs[0].report)


def thin_out(outcomes: Sequence[Outcome], step_s: int) -> None:
    """Widen the steps of all series alike, if jobs without a runtime made one too long."""
    flows = [flow for each in outcomes for flow in (each.read, each.write, each.trim) if flow]
    steps = fio_jobs.log_interval_s(max((len(flow.iops_over_time) for flow in flows), default=0))
    for flow in flows:
        rates = [iops for _, iops in flow.iops_over_time]
        flow.iops_over_time = [
            (end * step_s, fio_jobs.rounded(sum(rates[end - steps : end]) / steps))
            for end in range(steps, len(rates) + 1, steps)
        ]


def _flow(jobs: Sequence[JobReport], direction: str, axis: Axis) -> Flow | None:
    parts = [(job, flow) for job in jobs if (flow := fio_jobs.read_flow(job.report[direction]))]
    if not parts:
        return None
    first_s = min(fio_loads.start_s(job.options) for job in jobs)
    span_s = max(fio_loads.start_s(job.options) + job.elapsed_s for job in jobs) - first_s
    totals, ios = Totals.of([flow for _, flow in parts]), sum(flow.ios for _, flow in parts)
    p50, p99, p99_9 = histograms.percentiles_us(totals.histogram, (50, 99, 99.9))
    series = [_series(job, direction, axis) for job, _ in parts]
    return Flow(
        ios=ios,
        iops=ios / span_s,
        bytes_per_s=sum(job.report[direction]["io_bytes"] for job, _ in parts) / span_s,
        mean_us=totals.mean_us,
        p50_us=p50 or 0,
        p99_us=p99 or 0,
        p99_9_us=p99_9 or 0,
        histogram=totals.histogram,
        iops_over_time=[
            (number * axis.step_s, fio_jobs.rounded(math.fsum(rates)))
            for number, rates in enumerate(itertools.zip_longest(*series, fillvalue=0), start=1)
        ],
        time_share=_time_share(jobs[0], direction) if len(jobs) == 1 else 1,
    )


def _series(job: JobReport, direction: str, axis: Axis) -> list[float]:
    series = fio_jobs.iops_over_time(
        job.logs,
        direction,
        ios=job.ios(direction),
        start_s=fio_loads.start_s(job.options) - axis.origin_s,
        runtime_s=job.elapsed_s,
        step_s=axis.step_s,
    )
    return [iops for _, iops in series]


def _time_share(job: JobReport, direction: str) -> float:
    """The part of its time that a job which writes and verifies by turns gave to one direction."""
    if not fio_loads.verifies(job.options) or fio_loads.pattern_of(job.options) != "write":
        return 1
    if "verify_backlog" in job.options:
        # fio does not time these turns. The queue is as deep in both, so the waits tell.
        spent = {way: job.ios(way) * job.report[way]["lat_ns"]["mean"] for way in DIRECTIONS}
    else:
        spent = {way: job.report[way]["runtime"] for way in DIRECTIONS}
    return float(spent[direction] / sum(spent.values())) if spent[direction] else 1
