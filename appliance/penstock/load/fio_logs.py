"""Turns fio's IOPS logs into one evenly spaced series for a guest.

fio writes no line for an interval without I/O, and none when its logger wakes late, as it does in
a starved guest. The job's total of requests shows whether a gap was a stall or a late line.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_LINE = re.compile(r"^(\d{1,12}), *(\d{1,12}), *(\d),", re.MULTILINE)
_DIRECTIONS = {"read": "0", "write": "1"}
_MAX_POINTS = 300


class _Span(NamedTuple):
    start_s: float
    end_s: float
    iops: float
    logged: bool

    @property
    def ios(self) -> float:
        return self.iops * (self.end_s - self.start_s)


def interval_s(runtime_s: float) -> int:
    """How often to log: every second, or less often in a long run."""
    return max(1, int(-(-runtime_s // _MAX_POINTS)))


def iops_over_time(
    logs: Iterable[str], direction: str, *, ios: int, runtime_s: float, step_s: int
) -> list[tuple[float, float]]:
    """Add up the logs of a job's threads. Returns the end time and the IOPS of each step."""
    spans = [span for log in logs for span in _spans(log, direction, runtime_s, step_s)]
    if not spans:
        return []
    # Requests that no line accounts for are spread over the gaps, at most at the logged rate.
    unexplained = ios - sum(span.ios for span in spans if span.logged)
    room = sum(span.ios for span in spans if not span.logged)
    busy_in_gaps = min(max(unexplained / room, 0), 1) if room else 0
    counts = [0.0] * min(int(runtime_s / step_s + 0.05), 100 * _MAX_POINTS)
    for span in spans:
        iops = span.iops * (1 if span.logged else busy_in_gaps)
        for index in range(
            int(span.start_s / step_s), min(int(span.end_s / step_s) + 1, len(counts))
        ):
            overlap_s = min(span.end_s, (index + 1) * step_s) - max(span.start_s, index * step_s)
            counts[index] += iops * overlap_s
    return [((index + 1) * step_s, round(count / step_s, 1)) for index, count in enumerate(counts)]


def _spans(log: str, direction: str, runtime_s: float, step_s: int) -> Iterator[_Span]:
    last_s = iops = 0.0
    for time_ms, value, code in _LINE.findall(log):
        if code != _DIRECTIONS[direction] or (now_s := int(time_ms) / 1000) <= last_s:
            continue
        iops = float(value)
        if now_s - last_s > 1.5 * step_s:
            yield _Span(last_s, now_s - step_s, iops, logged=False)
            last_s = now_s - step_s
        yield _Span(last_s, now_s, iops, logged=True)
        last_s = now_s
    if 0 < last_s < runtime_s:
        yield _Span(last_s, runtime_s, iops, logged=False)
