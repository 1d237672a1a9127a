"""The terms of a comparison: a row is a load and a goal, and each of its sides takes that load."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from penstock.bench.generator import Load

Role = Literal["ours", "peer", "baseline", "responder"]


@dataclass(frozen=True)
class Reading:
    """One run of one side."""

    round: int
    case: str
    side: str
    role: Role
    iops: float
    # The requests of the least served device, as a share of the mean.
    least_share: float | None
    busy_share: float | None
    core_share: float | None
    # The `total` of the generator's report.
    total: Any


@dataclass(frozen=True)
class Figure:
    """One number of a reading. Less of it is better, unless it is IOPS."""

    unit: str
    read: Callable[[Reading], float]
    # With this, a row's goal is an upper bound on this summary of our own readings.
    bounded: Literal["median", "max"] | None = None
    has_goal: bool = True


IOPS = Figure("M IOPS", lambda it: it.iops / 1e6)
KILO_IOPS = Figure("k IOPS", lambda it: it.iops / 1e3)
MEAN_LATENCY = Figure("us, mean", lambda it: it.total["latency_us"]["mean"])
P99_LATENCY = Figure("us, p99", lambda it: it.total["latency_us"]["p99"])
SLOWEST = Figure("ms, slowest", lambda it: it.total["latency_us"]["max"] / 1e3, bounded="max")
CORE = Figure("% of a core", lambda it: 100 * (it.core_share or 0), bounded="median")
CPU_TIME = Figure("ns of CPU", lambda it: it.total["cpu_ns"])
INSTRUCTIONS = Figure("instructions", lambda it: it.total["instructions"], has_goal=False)


@dataclass(frozen=True)
class Row:
    """One load on several sides. `goal` is the least ratio, unless its figure has a bound."""

    name: str
    load: Load
    goal: float | None
    figures: tuple[Figure, ...] = (IOPS,)
    # How many rounds there are for each of --runs, and each run's share of --seconds.
    rounds: int = 1
    share: float = 0.2
    ramp_s: float = 0.03
    # A paced run that reaches less than this share of its rate is an error.
    least_pace: float = 0.9


@dataclass(frozen=True)
class Run:
    """What one load on one side gave."""

    # The report of `penstock-perf`. Other generators' are given its shape, with fewer figures.
    report: Any
    # The share of the time in which the reactor had work, by its own account.
    busy_share: float | None = None
    # The CPU time of all the target's threads, as a share of one core, by the kernel's account.
    core_share: float | None = None


# It takes the load, the seconds to measure and the seconds to ramp.
Runner = Callable[[Load, float, float], Run]


@dataclass(frozen=True)
class Side:
    """One contender. Of several peers, the best counts. A baseline is another build of ours."""

    name: str
    role: Role
    run: Runner
    # Whether it is measured under this load.
    takes: Callable[[Load], bool] = lambda _: True
