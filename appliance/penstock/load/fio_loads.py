"""A load for one guest: the fio jobs that run side by side on its disk, and how long they take.

A job is either time based, or runs until it has done its work. The numbers that are read here are
integers in every job, because `of_pattern` and `job_files` write them so.
"""

import math
import re
from dataclasses import dataclass, replace
from typing import Self

from penstock.load import fio_jobs, perf
from penstock.load.fio_jobs import Options
from penstock.specs import LimitSpec, LoadSpec
from penstock.util import units

# A disk that is slower than this has stalled, even in one of dozens of emulated guests.
_SLOWEST_IOPS = 20
_SLOWEST_BYTES_PER_S = units.MIB
_SIZE = re.compile(r"(\d+)([kmgtp]?)", re.IGNORECASE)


@dataclass(frozen=True)
class FioLoad:
    """The jobs name no file. `ramp_s` is when the measurement begins."""

    name: str
    jobs: tuple[Options, ...]
    ramp_s: int = 0

    @property
    def queue_depth(self) -> int:
        """The depth of the deepest job."""
        return max(int(job.get("iodepth", 1)) for job in self.jobs)

    @property
    def block_size(self) -> int:
        """The size of the smallest request."""
        return min(map(_smallest_request, self.jobs))

    @property
    def reads(self) -> bool:
        """Whether it reads blocks besides those that it verifies after writing them."""
        return any(pattern_of(job) == "read" or is_mixed(job) for job in self.jobs)

    @property
    def writes(self) -> bool:
        """Whether it writes or trims."""
        return any(pattern_of(job) != "read" for job in self.jobs)

    @property
    def verifies(self) -> bool:
        return any(map(verifies, self.jobs))

    @property
    def runtime_s(self) -> int | None:
        """How long it goes on after the ramp, or None if it runs until its work is done."""
        if not all(job.get("time_based") for job in self.jobs):
            return None
        return max(start_s(job) + int(job["runtime"]) for job in self.jobs) - self.ramp_s

    def describe(self) -> str:
        """The options, as fio gets them."""
        return " | ".join(" ".join(fio_jobs.lines(job)) for job in self.jobs)

    def starting_at(self, late_s: int) -> Self:
        """The load begun `late_s` after the end of the ramp. It still ends at the same time."""
        if not late_s:
            return self
        jobs = []
        for job in self.jobs:
            delay_s = int(job.get("startdelay", 0)) + self.ramp_s + late_s
            jobs.append({**job, "startdelay": delay_s, "ramp_time": 0})
            if job.get("time_based"):
                jobs[-1]["runtime"] = max(1, int(job["runtime"]) - late_s)
        return replace(self, jobs=tuple(jobs))

    def expected_s(self, disk_bytes: int, iops: float, bytes_per_s: float) -> float:
        """The time from start to end, on a disk of this size and speed."""
        ends = []
        for job in self.jobs:
            shares = len(self.jobs)
            work_s = _work_s(job, disk_bytes, iops / shares, bytes_per_s / shares)
            ends.append(start_s(job) + min(work_s, float(job.get("runtime", math.inf))))
        return max(ends)

    def longest_s(self, disk_bytes: int, limit: LimitSpec | None) -> float:
        """The time after which a guest that has not finished must have stalled."""
        rates = limit.rates() if limit else {}
        iops = [rate / 2 for key, rate in rates.items() if key.endswith("iops")]
        bandwidths = [rate / 2 for key, rate in rates.items() if key.endswith("bandwidth")]
        return self.expected_s(
            disk_bytes, min([_SLOWEST_IOPS, *iops]), min([_SLOWEST_BYTES_PER_S, *bandwidths])
        )


def of_pattern(spec: LoadSpec, pattern: str, queue_depth: int, block_size: int) -> FioLoad:
    """The load of one time-based job, as in SPDK's performance reports."""
    timed = fio_jobs.timed(perf.Workload.of(spec, pattern, queue_depth, block_size, cores=()))
    return FioLoad(pattern, ({**fio_jobs.LIBAIO, "direct": int(spec.direct), **timed},), spec.ramp)


def pattern_of(job: Options) -> str:
    """The job's `rw`, without "rand" and without a modifier such as ":8"."""
    return _word(job.get("rw", "read")).removeprefix("rand")


def is_mixed(job: Options) -> bool:
    return pattern_of(job) in ("rw", "readwrite")


def has_checksums(job: Options) -> bool:
    """Whether the job's blocks are made to be verified, by this job or by a later one."""
    implied = "pattern" if "verify_pattern" in job else "0"
    return _word(job.get("verify", implied)) not in ("0", "null")


def verifies(job: Options) -> bool:
    """Whether the job reads blocks and checks them. `do_verify` concerns only what it wrote."""
    reads_back = bool(job.get("do_verify", 1)) and pattern_of(job) != "trim"
    return has_checksums(job) and (pattern_of(job) == "read" or reads_back)


def start_s(job: Options) -> int:
    """When the job's own figures begin, in seconds from the start of the load."""
    return int(job.get("startdelay", 0)) + int(job.get("ramp_time", 0))


def _word(value: str | int) -> str:
    """What fio looks up in its list of an option's values."""
    return re.split("[:,]", str(value))[0]


def _sizes(job: Options, key: str) -> list[int]:
    """Each size in a value such as "4k-64k" or "4k/80:64k/20"."""
    text = re.sub(r"/\d*", "", str(job.get(key, "")))
    return [
        int(digits) * 1024 ** " kmgtp".index(prefix.lower() or " ")
        for digits, prefix in _SIZE.findall(text)
        if int(digits)
    ]


def _smallest_request(job: Options) -> int:
    sizes = _sizes(job, "bssplit") or _sizes(job, "bsrange")
    # `bs` has a size for reads, then one for writes, then one for trims.
    direction = {"write": 1, "trim": 2}.get(pattern_of(job), 0)
    return min(sizes) if sizes else (_sizes(job, "bs")[: direction + 1] or [4096])[-1]


def _amount_bytes(job: Options, key: str, whole_bytes: float) -> float:
    if not (sizes := _sizes(job, key)):
        return whole_bytes
    return whole_bytes * max(sizes) / 100 if str(job[key]).endswith("%") else max(sizes)


def _work_s(job: Options, disk_bytes: int, iops: float, bytes_per_s: float) -> float:
    """How long the job takes if no `runtime` ends it."""
    if job.get("time_based"):
        return math.inf
    region_bytes = _amount_bytes(job, "size", _amount_bytes(job, "filesize", disk_bytes))
    region_bytes = min(region_bytes, disk_bytes)
    request_bytes, threads = _smallest_request(job), int(job.get("numjobs", 1))
    requests = _amount_bytes(job, "io_size", region_bytes) / request_bytes
    requests = min([requests, *_sizes(job, "number_ios")]) * int(job.get("loops", 1))
    requests *= 2 if verifies(job) and pattern_of(job) != "read" else 1
    own_pace = [*_sizes(job, "rate_iops"), *(rate / request_bytes for rate in _sizes(job, "rate"))]
    rate = min([iops / threads, bytes_per_s / request_bytes / threads, *own_pace])
    think_s = int(job.get("thinktime", 0)) / 1e6 / max(1, int(job.get("thinktime_blocks", 1)))
    return requests * (1 / rate + think_s)
