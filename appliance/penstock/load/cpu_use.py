"""Measures how busy the host and the target are during a case.

The caller's own loop takes the readings, so sampling adds no thread or process to the host.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from penstock.results.models import CpuUse

_STAT = Path("/proc/stat")
_MIN_SPAN_S = 0.5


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
    follows `runtime_s`, while fio's clients only report. With `has_begun`, both times count from
    the load's first request, however long the load generator takes to start.
    """

    def __init__(
        self,
        target_cpu_s: Callable[[], float | None] = lambda: None,
        *,
        ramp_s: float = 0,
        runtime_s: float = float("inf"),
        has_begun: Callable[[], bool] = lambda: True,
    ) -> None:
        self._target_cpu_s, self._ramp_s, self._runtime_s = target_cpu_s, ramp_s, runtime_s
        self._has_begun = has_begun
        self._seen_begun_s: float | None = None
        self._readings: list[_Reading] = []
        self.sample()

    def sample(self) -> None:
        reading = self._read()
        if self._seen_begun_s is None:
            if self._has_begun():
                self._seen_begun_s = reading.at_s
            else:
                self._readings.clear()
        self._readings.append(reading)

    def use(self) -> CpuUse:
        """The mean over the measured time. With too few readings in it, the ramp is included."""
        self._readings.append(self._read())
        first, *_, last = self._measured() or self._readings
        share = (last.busy_ticks - first.busy_ticks) / max(last.all_ticks - first.all_ticks, 1)
        target = None
        if first.target_s is not None and last.target_s is not None:
            target = (last.target_s - first.target_s) / (last.at_s - first.at_s)
        return CpuUse(host_cores=share * last.cores, target_cores=target)

    def _measured(self) -> list[_Reading]:
        if self._seen_begun_s is None:
            return []
        # The load began after the first reading in the list, and before `_seen_begun_s`.
        start_s = self._seen_begun_s + self._ramp_s
        end_s = self._readings[0].at_s + self._ramp_s + self._runtime_s
        inside = [each for each in self._readings if start_s <= each.at_s <= end_s]
        if not inside or inside[-1].at_s - inside[0].at_s < _MIN_SPAN_S:
            return []
        # If the target used no CPU time between these readings, they have missed the load.
        stood_still = inside[0].target_s is not None and inside[0].target_s == inside[-1].target_s
        return [] if stood_still else inside

    def _read(self) -> _Reading:
        lines = [line.split() for line in _STAT.read_text().splitlines() if line.startswith("cpu")]
        # The later fields hold guest time, which user and nice already include.
        user, nice, system, idle, iowait, irq, softirq, steal = map(int, lines[0][1:9])
        busy = user + nice + system + irq + softirq
        everything = busy + idle + iowait + steal
        return _Reading(time.monotonic(), len(lines) - 1, busy, everything, self._target_cpu_s())
