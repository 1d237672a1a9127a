"""Runs `penstock-perf` on one core and returns its report."""

import json
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from subprocess import PIPE
from typing import Any

from penstock.bench.cases import Load
from penstock.errors import PenstockError
from penstock.util import processes

STALL_TIMEOUT_S = 30


def run(
    load: Load,
    sockets: Sequence[Path],
    core: int,
    seconds: float,
    ramp_s: float = 0,
    flags: Sequence[str] = (),
    meanwhile: Callable[[], None] | None = None,
) -> Any:
    """Put the load on every socket. A failed or stalled request is an error.

    `meanwhile` is called once every socket is connected, as the ramp starts.
    """
    # The benchmark's disks are its own, and reads that look for data would count as load.
    words = ["vhost", "--force", *flags, f"--{load.protocol}", *map(str, sockets)]
    words += ["--timeout", str(STALL_TIMEOUT_S)]
    if load.poll:
        words.append("--poll")
    if load.rate:
        words += ["--rate", str(load.rate)]
    if meanwhile:
        words.append("--announce")
    return perf(words, load, core, seconds, ramp_s, meanwhile)


def perf(
    words: Sequence[str],
    load: Load,
    core: int,
    seconds: float,
    ramp_s: float,
    meanwhile: Callable[[], None] | None = None,
) -> Any:
    """The report of any subcommand that takes a load."""
    command = [str(processes.find_own_program("penstock-perf")), *words, *load_flags(load, core)]
    command += ["-t", str(seconds), "--format", "json"]
    if ramp_s:
        command += ["--ramp", str(ramp_s)]
    with subprocess.Popen(command, stdout=PIPE, stderr=PIPE, bufsize=0) as process:
        try:
            assert process.stderr
            first = process.stderr.readline() if meanwhile else b""
            if meanwhile and first == b"connected\n":
                first = b""
                meanwhile()
            stdout, stderr = process.communicate()
        finally:
            process.kill()
    if process.returncode != 0:
        said = processes.tail((first + stderr).decode(errors="replace"))
        raise PenstockError(f"penstock-perf failed with status {process.returncode}:\n{said}")
    return json.loads(stdout)


def load_flags(load: Load, core: int) -> list[str]:
    """The flags that `penstock-perf` and bdevperf have in common."""
    flags = ["-w", load.workload, "-o", str(load.io_bytes), "-q", str(load.queue_depth)]
    mix = [] if load.read_percent is None else ["-M", str(load.read_percent)]
    return [*flags, *mix, "-m", f"[{core}]"]
