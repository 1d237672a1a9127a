"""Reads a user's fio job file into options that can touch nothing but the test disk.

fio never sees the file, because a job file can make its client run commands and write files on the
host. Only options that shape I/O are passed on, each with a value that was parsed here.
"""

import difflib
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from penstock.errors import PenstockError
from penstock.specs import Pattern
from penstock.util import text_files, units

Value = str | int


@dataclass(frozen=True)
class Job:
    """One section of the file, with the options that it inherits from [global]."""

    name: str
    options: dict[str, Value]
    ramp: int | None
    runtime: int | None


def _one_of(*words: str) -> Callable[[str], Value]:
    def parse(text: str) -> Value:
        if text not in words:
            raise ValueError(f"{text!r} is not allowed; use one of {', '.join(words)}")
        return text

    return parse


def _flag(text: str) -> Value:
    return int(_one_of("0", "1")(text or "1"))


def _matching(form: str, example: str) -> Callable[[str], Value]:
    def parse(text: str) -> Value:
        if not re.fullmatch(form, text, re.ASCII | re.IGNORECASE):
            raise ValueError(f"{text!r} is not allowed; write it like {example}")
        return text

    return parse


def _positive(parse: Callable[[str], int]) -> Callable[[str], Value]:
    def checked(text: str) -> Value:
        if not (number := parse(text)):
            raise ValueError("0 is not allowed; give more")
        return number

    return checked


def _extent(text: str) -> Value:
    return text if re.fullmatch(r"[0-9]{1,3}%", text) else units.parse_size(text)


def _pattern(text: str) -> Value:
    return _one_of(*get_args(Pattern))("rw" if text == "readwrite" else text)


_SIZE = r"\d+[kmg]?"
_PARSERS: dict[str, Callable[[str], Value]] = {
    "rw": _pattern,
    "ioengine": _one_of("libaio", "io_uring", "psync", "sync", "pvsync", "pvsync2", "posixaio"),
    "bs": _positive(units.parse_size),
    "bssplit": _matching(rf"{_SIZE}/\d*([:,]{_SIZE}/\d*)*", "4k/80:64k/20"),
    "bsrange": _matching(rf"{_SIZE}[-:]{_SIZE}(,{_SIZE}[-:]{_SIZE})?", "4k-64k"),
    "random_distribution": _matching(
        r"random|(zipf|pareto|normal):[\d.]+|zoned(:\d+/\d+)+", "zipf:1.2"
    ),
    "random_generator": _one_of("tausworthe", "tausworthe64", "lfsr"),
    "rate_process": _one_of("linear", "poisson"),
    "rate": _matching(rf"({_SIZE})?,?({_SIZE})?", "10m"),
    "rate_iops": _matching(r"\d*,?\d*", "500"),
    "thinktime": _matching(r"\d+(us|ms|s)?", "100us"),
    "blockalign": units.parse_size,
    "ramp_time": units.parse_duration,
    "runtime": _positive(units.parse_duration),
    **dict.fromkeys(("iodepth", "numjobs"), _positive(units.parse_count)),
    **dict.fromkeys(("size", "offset", "offset_increment"), _extent),
    **dict.fromkeys(
        ("rwmixread", "rwmixwrite", "percentage_random", "buffer_compress_percentage"),
        _matching(r"100|\d\d?", "70"),
    ),
    **dict.fromkeys(
        (
            *("iodepth_batch_submit", "iodepth_batch_complete_min", "iodepth_batch_complete_max"),
            *("iodepth_low", "randseed", "fsync", "fdatasync", "thinktime_blocks"),
        ),
        units.parse_count,
    ),
    **dict.fromkeys(
        (
            *("direct", "buffered", "sync", "norandommap", "randrepeat", "invalidate", "end_fsync"),
            *("refill_buffers", "zero_buffers", "scramble_buffers", "stonewall"),
            *("fixedbufs", "registerfiles"),
        ),
        _flag,
    ),
}
_ALIASES = {
    "readwrite": "rw",
    "blocksize": "bs",
    "blocksize_range": "bsrange",
    "ba": "blockalign",
    "iodepth_batch": "iodepth_batch_submit",
    "iodepth_batch_complete": "iodepth_batch_complete_min",
    "wait_for_previous": "stonewall",
}
# The harness chooses the disk, and how the job is timed and reported.
_REPLACED = re.compile(
    "filename|name|description|thread|time_based|group_reporting|new_group|percentile_list"
    "|[cs]?lat_percentiles|gtod_reduce|log_avg_msec|per_job_logs"
)
_REFUSED = {
    "exec_.*|include|ioscheduler|profile": "runs or reads something besides the load",
    "directory|opendir|filename_format|nrfiles|read_iolog": "reaches beyond the test disk",
    "write_.*log": "writes files on the host, and the report has these figures already",
    "cgroup.*": "would move fio out of the cgroup that limits it",
}
_PACING = ("rate", "rate_iops", "thinktime")


def read(file: Path, *, limited: bool) -> list[Job]:
    """Read the file's jobs, in order. `limited` says whether they are to run under a limit."""
    problems: list[tuple[int, str]] = []
    shared: dict[str, tuple[int, Value]] = {}
    sections: list[tuple[str, int, dict[str, tuple[int, Value]]]] = []
    current = None
    for number, raw in enumerate(text_files.read(file, "the job file").split("\n"), start=1):
        if not (line := re.sub(r"[;#].*", "", raw).strip()):
            continue
        if header := re.fullmatch(r"\[\s*(\S.*?)\s*\]", line):
            current = shared if header[1].lower() == "global" else dict(shared)
            if current is not shared:
                sections.append((header[1], number, current))
            continue
        try:
            if current is None:
                raise ValueError("this is outside any section; put it below [global]")
            current.update((key, (number, value)) for key, value in _parse(line))
        except ValueError as error:
            problems.append((number, f"{line}: {error}"))
    if not problems:
        for index, (name, number, options) in enumerate(sections):
            if name in [earlier for earlier, _, _ in sections[:index]]:
                problems.append((number, f"[{name}] is given twice; rename one"))
            if index and not options.get("stonewall", (0, 0))[1]:
                cause = "would run beside the job before it; add stonewall, or use numjobs"
                problems.append((number, f"[{name}] {cause}"))
            if limited:
                problems += _check_limit_is_visible(name, number, options)
    if problems:
        lines = (f"{file}:{number}: {cause}" for number, cause in sorted(set(problems)))
        raise PenstockError("\n".join(lines))
    if not sections:
        raise PenstockError(f"{file}: there is no job; add a section such as [test]")
    return [_job(name, options) for name, _, options in sections]


def _parse(line: str) -> list[tuple[str, Value]]:
    key, _, text = (part.strip() for part in line.partition("="))
    key = key.lower().split()[0] if key else ""
    key = _ALIASES.get(key, key)
    for names, cause in _REFUSED.items():
        if re.fullmatch(names, key):
            raise ValueError(f"this {cause}; remove it")
    if _REPLACED.fullmatch(key):
        return []
    if key not in _PARSERS:
        close = difflib.get_close_matches(key, _PARSERS, n=1, cutoff=0.75)
        fix = f"did you mean `{close[0]}`?" if close else "remove it"
        raise ValueError(f"this is not an option that a plan can pass on; {fix}")
    if re.search(r"[$`(]", text):
        raise ValueError("variables and arithmetic are not expanded; write the value itself")
    if not text and _PARSERS[key] is not _flag:
        raise ValueError(f"this needs a value; write {key}=VALUE")
    value = _PARSERS[key](text)
    # Of two opposite options fio obeys the later, so store both under one key.
    if key == "buffered":
        return [("direct", 1 - int(value))]
    if key == "rwmixwrite":
        return [("rwmixread", 100 - int(value))]
    return [(key, value)]


def _check_limit_is_visible(
    name: str, number: int, options: dict[str, tuple[int, Value]]
) -> list[tuple[int, str]]:
    found = [
        (options[key][0], f"{key} paces the job itself, which would hide the limit; remove it")
        for key in _PACING
        if key in options
    ]
    line, direct = options.get("direct", (number, 0))
    if not direct:
        cause = "is buffered, so the guest's page cache would hide the limit; set direct=1"
        found.append((line, f"[{name}] {cause}"))
    return found


def _job(name: str, numbered: dict[str, tuple[int, Value]]) -> Job:
    # A job file gets fio's defaults, which differ from those of a plan's [load].
    options: dict[str, Value] = {"rw": "read", "bs": 4096, "iodepth": 1, "rwmixread": 50}
    options |= {"ioengine": "psync", "direct": 0, "norandommap": 0}
    options |= {key: value for key, (_, value) in numbered.items() if key != "stonewall"}
    if options.get("numjobs", 1) != 1:
        options["group_reporting"] = 1
    ramp, runtime = (
        int(options.pop(key)) if key in options else None for key in ("ramp_time", "runtime")
    )
    return Job(name, options, ramp, runtime)
