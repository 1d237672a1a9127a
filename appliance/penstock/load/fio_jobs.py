"""Builds fio's jobs and command lines, and reads the figures and the IOPS logs of a job.

fio expands variables and passes arithmetic to a shell, and it cannot quote either. So a job holds
only numbers and plain words, and never a `$`.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from penstock.errors import PenstockError
from penstock.load import perf
from penstock.results.models import Flow
from penstock.util import processes

Options = Mapping[str, str | int]

ENGINE_NAME = "libpenstock_fio.so"
# A drive is steady when each second's IOPS stay within a tenth of their mean for five minutes.
STEADY_TOLERANCE = "10%"
STEADY_WINDOW_S = 300

LIBAIO: Options = {"ioengine": "libaio", "direct": 1, "thread": 1}
FILL: Options = {"rw": "write", "bs": "128k"}
QUICK_FILL: Options = {**FILL, "bs": "1m", "iodepth": 4}
# With these, a job only reads, and fails at the first block that is not all zeros.
FIND_DATA: Options = {
    "rw": "read",
    "verify": "pattern",
    "verify_pattern": "0x00",
    "verify_fatal": 1,
}
# Without new data in every write, a drive that compresses or deduplicates would stay empty.
FRESH_DATA: Options = {"refill_buffers": 1, "randrepeat": 0}
# fio's default random generator repeats too soon to cover a large drive.
LARGE_DRIVE: Options = {"random_generator": "tausworthe64"}

DIRECTIONS = ("read", "write", "trim")
"""In the order of their numbers in fio's logs."""

_LOG_LINE = re.compile(r"^(\d{1,12}), *(\d{1,12}), *(\d),", re.MULTILINE)
_MAX_POINTS = 300


def timed(workload: perf.Workload) -> Options:
    """The options of a measured job, as in SPDK's performance reports."""
    mix = {} if workload.read_percent is None else {"rwmixread": workload.read_percent}
    return {
        "norandommap": 1,
        "time_based": 1,
        "rw": workload.pattern,
        **mix,
        "bs": workload.block_size,
        "iodepth": workload.queue_depth,
        "ramp_time": math.ceil(workload.ramp_s),
        "runtime": math.ceil(workload.runtime_s),
        "lat_percentiles": 1,
    }


def until_steady(
    limit_s: int, window_s: int = STEADY_WINDOW_S, tolerance: str = STEADY_TOLERANCE
) -> Options:
    """The options of random writes that end once IOPS are steady, or after `limit_s`."""
    writes: Options = {"rw": "randwrite", "bs": "4k", "iodepth": 32, "norandommap": 1}
    steady: Options = {"steadystate": f"iops:{tolerance}", "steadystate_duration": window_s}
    return {**writes, **LARGE_DRIVE, **FRESH_DATA, **steady, "time_based": 1, "runtime": limit_s}


def became_steady(job_report: Any) -> bool:
    return bool(job_report.get("steadystate", {}).get("attained"))


def lines(options: Options) -> list[str]:
    """An option with an empty value is a bare flag."""
    return [key if value == "" else f"{key}={value}" for key, value in options.items()]


def job_file(name: str, options: Options) -> str:
    section = [f"[{name}]", *lines(options)]
    for line in section:
        if not re.fullmatch(r'[\w\[\]=/:.,%+*^()"-]+', line):
            raise PenstockError(f"{line!r} cannot be written safely in a fio job")
    return "\n".join(section) + "\n"


def command(*arguments: str, job: Options | None = None) -> perf.Command:
    """A command that prints a JSON report with histograms. `job` is passed as flags."""
    flags = (f"--{key}={value}" for key, value in (job or {}).items())
    return [processes.require_program("fio"), "--output-format=json+", *arguments, *flags]


def version() -> str:
    """The version of this host's fio, such as "fio-3.33"."""
    return processes.run("fio", "--version").strip()


def check_version(theirs: str, who: str) -> None:
    """Refuse a guest or a guest image whose fio differs from this host's."""
    if (ours := version()) != theirs:
        raise PenstockError(
            f"the host has {ours} and {who} has {theirs}, but fio talks only to its own "
            f"version; put {theirs} first in PATH, or run `penstock image --rebuild`"
        )


def find_engine() -> Path:
    """Our fio engine is beside `penstock-perf` in a checkout, and in lib/penstock in a package."""
    folder = perf.program().resolve().parent
    for engine in (folder / ENGINE_NAME, folder.parent / "lib" / "penstock" / ENGINE_NAME):
        if engine.exists():
            return engine
    raise PenstockError(
        f"{folder / ENGINE_NAME} is missing; run `make build`, or install Penstock again with "
        "FIO_SRC set to the source tree of this host's fio"
    )


def read_flow(direction: Any) -> Flow | None:
    """Convert one direction of a job's report. It is None if there was no I/O."""
    if not direction["total_ios"]:
        return None
    latency = direction["lat_ns"]
    distribution = latency if latency.get("percentile") else direction["clat_ns"]
    # There are no percentiles if the job sent requests and none completed in its time.
    percentiles = defaultdict(int, distribution.get("percentile", {}))
    return Flow(
        ios=direction["total_ios"],
        iops=direction["iops"],
        bytes_per_s=direction["bw_bytes"],
        mean_us=latency["mean"] / 1000,
        p50_us=percentiles["50.000000"] / 1000,
        p99_us=percentiles["99.000000"] / 1000,
        p99_9_us=percentiles["99.900000"] / 1000,
        histogram=distribution.get("bins", {}),
    )


class _Span(NamedTuple):
    start_s: float
    end_s: float
    iops: float
    logged: bool

    @property
    def ios(self) -> float:
        return self.iops * (self.end_s - self.start_s)


def log_interval_s(runtime_s: float) -> int:
    """How often to log: every second, or less often in a long run."""
    return max(1, int(-(-runtime_s // _MAX_POINTS)))


def iops_over_time(
    logs: Iterable[str],
    direction: str,
    *,
    ios: int,
    runtime_s: float,
    step_s: int,
    start_s: float = 0,
) -> list[tuple[float, float]]:
    """Add up the logs of a job's threads. Returns the end time and the IOPS of each step.

    `start_s` is where on the axis the job's logs begin.

    fio writes no line for an interval without I/O, and none when its logger wakes late, as it does
    in a starved guest. The job's total of requests shows whether a gap was a stall or a late line.
    """
    spans = [span for log in logs for span in _spans(log, direction, runtime_s, step_s)]
    if not spans:
        return []
    spans = _with_lost_fractions(spans, ios)
    # Requests that no line accounts for are spread over the gaps, at most at the logged rate.
    unexplained = ios - sum(span.ios for span in spans if span.logged)
    room = sum(span.ios for span in spans if not span.logged)
    busy_in_gaps = min(max(unexplained / room, 0), 1) if room else 0
    counts = [0.0] * min(int((start_s + runtime_s) / step_s + 0.05), 1000 * _MAX_POINTS)
    for span in spans:
        iops = span.iops * (1 if span.logged else busy_in_gaps)
        from_s, to_s = max(0, start_s + span.start_s), max(0, start_s + span.end_s)
        for index in range(int(from_s / step_s), min(int(to_s / step_s) + 1, len(counts))):
            counts[index] += iops * (min(to_s, (index + 1) * step_s) - max(from_s, index * step_s))
    return [((index + 1) * step_s, rounded(count / step_s)) for index, count in enumerate(counts)]


def rounded(iops: float) -> float:
    """A rate as a series stores it. Tenants are judged by their series, even at 10 IOPS."""
    return round(iops, 2)


def _with_lost_fractions(spans: list[_Span], ios: int) -> list[_Span]:
    """fio's log rounds down to whole IOPS, which shows at a low rate, so add the loss back."""
    busy_s = sum(span.end_s - span.start_s for span in spans if span.iops)
    lost = min(max(ios - sum(span.ios for span in spans), 0) / busy_s, 1) if busy_s else 0
    return [span._replace(iops=span.iops and span.iops + lost) for span in spans]


def _spans(log: str, direction: str, runtime_s: float, step_s: int) -> Iterator[_Span]:
    last_s = iops = 0.0
    for time_ms, value, code in _LOG_LINE.findall(log):
        if int(code) != DIRECTIONS.index(direction) or (now_s := int(time_ms) / 1000) <= last_s:
            continue
        iops = float(value)
        if now_s - last_s > 1.5 * step_s:
            yield _Span(last_s, now_s - step_s, iops, logged=False)
            last_s = now_s - step_s
        yield _Span(last_s, now_s, iops, logged=True)
        last_s = now_s
    if 0 < last_s < runtime_s:
        yield _Span(last_s, runtime_s, iops, logged=False)
