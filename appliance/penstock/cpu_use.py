"""How busy the host and the target are while a case is measured.

Readings are taken by the caller's own loop, so there is no thread and no sampling process.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from penstock.results import CpuUse

_STAT = Path("/proc/stat")


@dataclass(frozen=True)
class _Reading:
    at_s: float
    cores: int
    busy_ticks: int
    all_ticks: int
    target_s: float | None


class Sampler:
    """Make one just before a measurement, call `sample` about once a second, then take `use`.

    `target_cpu_s` gives the target's CPU time so far. The ramp is left out, and so is whatever
    follows `runtime_s`, while fio's clients only report.
    """

    def __init__(
        self,
        target_cpu_s: Callable[[], float | None] = lambda: None,
        *,
        ramp_s: float = 0,
        runtime_s: float = float("inf"),
    ) -> None:
        self._target_cpu_s, self._ramp_s, self._runtime_s = target_cpu_s, ramp_s, runtime_s
        self._readings: list[_Reading] = []
        self.sample()

    def sample(self) -> None:
        """Take a reading."""
        lines = [line.split() for line in _STAT.read_text().splitlines() if line.startswith("cpu")]
        # The fields after these, which are guests' time, are counted in user and nice already.
        user, nice, system, idle, iowait, irq, softirq, steal = map(int, lines[0][1:9])
        busy = user + nice + system + irq + softirq
        everything = busy + idle + iowait + steal
        self._readings.append(
            _Reading(time.monotonic(), len(lines) - 1, busy, everything, self._target_cpu_s())
        )

    def use(self) -> CpuUse:
        """The mean over the measured time, or over all of it if that holds too few readings."""
        self.sample()
        start_s = self._readings[0].at_s + self._ramp_s
        measured = [each for each in self._readings if 0 <= each.at_s - start_s <= self._runtime_s]
        first, *_, last = measured if len(measured) > 1 else self._readings
        share = (last.busy_ticks - first.busy_ticks) / max(last.all_ticks - first.all_ticks, 1)
        target = None
        if first.target_s is not None and last.target_s is not None:
            target = (last.target_s - first.target_s) / (last.at_s - first.at_s)
        return CpuUse(host_cores=share * last.cores, target_cores=target)
