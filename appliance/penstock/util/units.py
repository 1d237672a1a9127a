"""Sizes, counts, durations and percentages as people type them.

Sizes are binary, as in fio and QEMU (4k is 4096). Counts are decimal (10k is 10,000).
"""

import re
from collections.abc import Mapping
from decimal import Decimal

KIB, MIB, GIB, TIB = (1 << shift for shift in (10, 20, 30, 40))

_SIZES = {"": 1, "b": 1} | {
    letter + suffix: factor
    for letter, factor in zip("kmgt", (KIB, MIB, GIB, TIB), strict=True)
    for suffix in ("", "b", "ib")
}
_COUNTS = {"": 1, "k": 1000, "m": 1000_000}
_DURATIONS = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
}
_LATENCIES = {"us": 1, "usec": 1, "ms": 1000, "msec": 1000, "s": 1000_000}
_QUANTITY = re.compile(r"([0-9]+(?:_[0-9]+)*(?:\.[0-9]+)?)\s*([a-z%]*)")


def _parse(value: object, factors: Mapping[str, int], kind: str, examples: str) -> Decimal:
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    if not match or match[2] not in factors:
        raise ValueError(f"{value!r} is not {kind}; write it like {examples}")
    return Decimal(match[1]) * factors[match[2]]


def _whole(amount: Decimal, value: object, unit: str) -> int:
    if amount != int(amount):
        raise ValueError(f"{value!r} is not a whole number{unit}; round it")
    return int(amount)


def parse_size(value: object) -> int:
    """A size, in bytes."""
    return _whole(_parse(value, _SIZES, "a size", '"4k", "256MiB" or 512'), value, " of bytes")


def parse_count(value: object) -> int:
    """A number of things, such as IOPS."""
    return _whole(_parse(value, _COUNTS, "a count", '500 or "10k"'), value, "")


def parse_duration(value: object) -> int:
    """A duration, in seconds."""
    amount = _parse(value, _DURATIONS, "a duration", '"30s", "5m" or "1h"')
    return _whole(amount, value, " of seconds")


def parse_bandwidth(value: object) -> int:
    """Bytes a second, with or without the "/s"."""
    size = re.sub(r"\s*/\s*s(ec)?\s*$", "", str(value), flags=re.IGNORECASE)
    amount = _parse(size, _SIZES, "a bandwidth", '"100MiB/s" or "512k"')
    return _whole(amount, value, " of bytes")


def parse_latency(value: object) -> int:
    """A latency, in microseconds. A bare number is ambiguous, so it is refused."""
    plain = re.sub("[\u00b5\u03bc]", "u", value) if isinstance(value, str) else value
    amount = _parse(plain, _LATENCIES, "a latency", '"500us" or "2ms", with its unit')
    return _whole(amount, value, " of microseconds")


def parse_percent(value: object) -> float:
    """A percentage, with or without the "%"."""
    return float(_parse(value, {"": 1, "%": 1}, "a percentage", '5 or "5%"'))


def format_latency(us: float) -> str:
    """Three digits at most, such as "7.5 µs" or "100 ms"."""
    for unit, factor in (("s", 1e6), ("ms", 1e3)):
        if us >= 0.9995 * factor:
            return f"{us / factor:.3g} {unit}"
    return f"{us:.3g} µs"


def format_size(size_bytes: int) -> str:
    """A size in the largest unit that it reaches, such as "4 KiB" or "1.5 GiB"."""
    for unit, factor in (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size_bytes >= factor:
            return f"{size_bytes / factor:.4g} {unit}"
    return f"{size_bytes} B"


def format_duration(seconds: float) -> str:
    """A rough length of time, such as "40 s", "12 min" or "3 h 5 min"."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def plural(count: int, noun: str) -> str:
    """Such as "1 core" or "4 cores"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
