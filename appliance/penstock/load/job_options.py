"""Decides what becomes of each option of a user's fio job: passed on, left out or refused.

fio checks the names and values itself. It matches a name in a job file whole, so the tables here
list each alias. Only the numbers that a run must know, such as times and counts, are read here.
"""

import math
import re
from collections.abc import Callable
from contextlib import suppress

from penstock.load import job_syntax
from penstock.load.fio_jobs import Options
from penstock.util import units

Value = str | int

_ALIASES = {
    "readwrite": "rw",
    "blocksize": "bs",
    "blocksize_range": "bsrange",
    "ba": "blockalign",
    "fileoffset": "offset",
    "io_limit": "io_size",
    "timeout": "runtime",
    "iomem": "mem",
    "fill_fs": "fill_device",
    "nr_files": "nrfiles",
    "wait_for_previous": "stonewall",
}
_REFUSED = {
    "exec_.*|profile": "runs something besides the load",
    "include.*|opendir|.*_iolog.*|replay_redirect|merge_blktrace_file|verify_state_load": (
        "reads or writes a file besides the test disk"
    ),
    "ioscheduler": "changes the guest's settings for later loads too",
    "allow_mounted_write": "would write under a mounted file system",
    "cgroup.*": "would move fio out of the cgroup that limits it",
}
FILE_OPTIONS = ("filename", "directory", "filename_format")
"""They say which file a job would use. The test disk replaces it."""

# The run chooses the disk, and how figures are gathered. It keeps no other files.
_LEFT_OUT = re.compile(
    "unique_filename|nrfiles|openfiles|allow_file_create|unlink.*|name|description|thread"
    "|group_reporting|new_group|stats|unified_rw_reporting|percentile_list|[cs]?lat_percentiles"
    "|disable_.*|disk_util|gtod_.*|write_.*_log|log_.*|per_job_logs|(bw|iops)avgtime"
    "|verify_dump|verify_state_save"
)
_ENGINES = (
    *("libaio", "io_uring", "posixaio", "sync", "psync", "vsync", "pvsync", "pvsync2"),
    *("mmap", "splice", "sg"),
)
# fio reads a longer line in pieces, and would take the second piece for an option.
_MAX_LINE_LENGTH = 4000
_PLAIN_VALUE = re.compile(r'[\w:.,%/+*^()"-]*', re.ASCII)
_SIZE_OPTIONS = (
    *("bs", "bsrange", "bssplit", "blockalign", "size", "io_size", "filesize"),
    *("offset", "offset_increment", "rate"),
)
_MICROSECONDS = {"us": 1, "usec": 1, "ms": 1000, "msec": 1000, "d": 86_400_000_000}
_PACING = ("rate", "rate_iops", "thinktime", "thinkcycles", "latency_target")


def parse(line: str, *, decimal: bool) -> tuple[str, Value] | None:
    """Return a line's option, or None if it is left out. Raises ValueError if it is refused.

    `decimal` says whether the job has kb_base=1000.
    """
    key, _, text = (part.strip() for part in line.partition("="))
    key = _ALIASES.get(key.lower(), key.lower())
    if not re.fullmatch(r"[\w-]+", key, re.ASCII):
        raise ValueError("this is not an option; write NAME=VALUE")
    for names, cause in _REFUSED.items():
        if re.fullmatch(names, key):
            raise ValueError(f"this {cause}; remove it")
    if key in (*FILE_OPTIONS, "wait_for"):
        return key, text
    if _LEFT_OUT.fullmatch(key):
        return None
    text = job_syntax.expand(text)
    if key in _SIZE_OPTIONS or text.startswith("("):
        text = text.replace(" ", "")
    _check_length(key, text)
    if key in _READERS:
        value = _READERS[key](text)
        return ("direct", 1 - int(value)) if key == "buffered" else (key, value)
    _check_value(key, text)
    if key in _SIZE_OPTIONS:
        _check_length(key, text := _in_bytes(text, decimal))
    return key, text


def hiding_a_limit(job: Options) -> dict[str, str]:
    """The options with which the job would not show a limit, each with the cause and the fix."""
    found = {
        key: "this paces the job itself, which would hide the limit; remove it"
        for key in _PACING
        if not re.fullmatch("[0,]*(?:[mu]?s(?:ec)?)?", str(job.get(key, "")))
    }
    if not job.get("direct"):
        found["direct"] = "the guest's page cache would hide the limit; set direct=1"
    if job.get("ioengine") in ("mmap", "sg"):
        found["ioengine"] = "this engine's requests would go around the limit; use libaio"
    return found


def _check_length(key: str, text: str) -> None:
    if len(key) + len(text) > _MAX_LINE_LENGTH:
        raise ValueError(f"in full, this is over {_MAX_LINE_LENGTH:,} characters long; shorten it")


def _check_value(key: str, text: str) -> None:
    if "$" in text:
        raise ValueError("fio would work this out in a shell; write the value itself")
    if "'" in text or (key == "mem" and ":" in text):
        raise ValueError("this names a file besides the test disk; leave the file out")
    if not _PLAIN_VALUE.fullmatch(text):
        odd = _PLAIN_VALUE.sub("", text)[0]
        raise ValueError(f"{odd!r} cannot be passed to fio safely; remove it")
    if key == "ioengine" and text not in _ENGINES:
        engines = ", ".join(_ENGINES)
        raise ValueError(f"this engine would not load the test disk; use one of {engines}")
    if key in ("rw", "verify", *_SIZE_OPTIONS) and not text:
        raise ValueError(f"this needs a value; write {key}=VALUE")


def _in_bytes(text: str, decimal: bool) -> str:
    """Write out each size. KiB is 1,024 bytes here as in a plan, though fio takes it for 1,000."""

    def convert(size: re.Match[str]) -> str:
        base = 1000 if decimal and not size[3] else 1024
        return str(int(float(size[1]) * base ** (1 + "kmgtp".index(size[2].lower()))))

    text = re.sub(r"0x[0-9a-f]{1,16}", lambda found: str(int(found[0], 16)), text, flags=re.I)
    text = re.sub(r"(\d{1,15}(?:\.\d{1,9})?)([kmgtp])(i?)b?", convert, text, flags=re.I)
    if product := re.fullmatch(r"\((\d{1,15}(\*\d{1,15}){0,5})\)", text):
        return str(math.prod(map(int, product[1].split("*"))))
    if "(" in text or re.search(r"\d{20}", text):
        raise ValueError("the run needs to know this number; write it like 4k or (4*1024)")
    return text


def _flag(text: str) -> int:
    if text not in ("", "0", "1"):
        raise ValueError(f"{text!r} is not allowed; write 0 or 1")
    return int(text or 1)


def _count(text: str) -> int:
    if not text:
        raise ValueError("this needs a value; write a number after =")
    if not 0 < (count := units.parse_count(_in_bytes(text, decimal=False))) < 1 << 31:
        raise ValueError(f"{text} is not allowed; give a number from 1 to 2 billion")
    return count


def _microseconds(text: str, plain_us: int) -> int:
    """`plain_us` is what a number without a unit stands for."""
    if time := re.fullmatch(r"(\d{1,12})(us|usec|ms|msec|d|)", text.lower(), re.ASCII):
        return int(time[1]) * _MICROSECONDS.get(time[2], plain_us)
    return units.parse_duration(text) * 1_000_000


def _seconds(text: str) -> int:
    return -(-_microseconds(text, 1_000_000) // 1_000_000)


def _delay(text: str) -> int:
    """Of a range, take the middle. With a random start, the figures would have no time axis."""
    with suppress(ValueError):
        low, high = map(_seconds, re.split("[-:]", text))
        return (low + high) // 2
    return _seconds(text)


_READERS: dict[str, Callable[[str], int]] = {
    **dict.fromkeys(("iodepth", "numjobs", "loops", "thinktime_blocks"), _count),
    **dict.fromkeys(("runtime", "ramp_time"), _seconds),
    "verify_backlog": lambda text: 0 if text == "0" else _count(text),
    "startdelay": _delay,
    "thinktime": lambda text: _microseconds(text, 1),
    **dict.fromkeys(("direct", "buffered", "time_based", "stonewall", "do_verify"), _flag),
    **dict.fromkeys(("randrepeat", "invalidate", "end_fsync", "scramble_buffers"), _flag),
}
