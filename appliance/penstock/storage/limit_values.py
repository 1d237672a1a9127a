"""The values of limits as people type them, for `penstock limit` and the pytest fixtures."""

import re
from collections.abc import Callable
from typing import Any

from penstock.specs import check_object_name
from penstock.util import units

_NO_LIMIT = ("0", "none", "max", "off", "unlimited")
_MAX_CORES = 8192


def parse(key: str, value: object) -> Any:
    """The value of a key such as `read_iops`. None, 0 and "none" give None, which is no limit."""
    text = str(value).strip().lower()
    if text in _NO_LIMIT and (key, text) != ("cpus", "0"):
        return None
    return _PARSERS[key](value) or None


def _milliseconds(value: object) -> int:
    try:
        milliseconds, rest = divmod(units.parse_latency(value), 1000)
    except ValueError:
        rest = 1
    if rest:
        raise ValueError(f'{value!r} is not a whole number of ms; write it like "500ms" or "2s"')
    return milliseconds


def _cores(value: object) -> list[int]:
    cores: set[int] = set()
    for span in str(value).strip("[] ").split(","):
        match = re.fullmatch(r"\s*([0-9]{1,4})(?:\s*-\s*([0-9]{1,4}))?\s*", span)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < _MAX_CORES:
            raise ValueError(f'{value!r} is not a list of cores; write it like "2" or "0-3,8"')
        cores.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(cores)


_PARSERS: dict[str, Callable[[object], object]] = {
    **dict.fromkeys(("iops", "read_iops", "write_iops"), units.parse_count),
    **dict.fromkeys(("bandwidth", "read_bandwidth", "write_bandwidth"), units.parse_bandwidth),
    **dict.fromkeys(("min_iops", "weight", "queue_depth"), units.parse_count),
    "burst": _milliseconds,
    "group": lambda value: check_object_name(str(value)),
    "cpus": _cores,
    "cpu_limit": units.parse_percent,
}
