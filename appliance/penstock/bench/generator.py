"""Runs `penstock-perf vhost` on one core and returns its report."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from penstock import processes
from penstock.bench.cases import Load
from penstock.errors import PenstockError

STALL_TIMEOUT_S = 30


def run(
    load: Load,
    sockets: Sequence[Path],
    core: int,
    seconds: float,
    ramp_s: float = 0,
    flags: Sequence[str] = (),
) -> Any:
    """Put the load on every socket. A failed or stalled request is an error."""
    command: list[str | Path] = [processes.find_own_program("penstock-perf"), "vhost"]
    command += ["-w", load.workload, "-o", str(load.io_bytes), "-q", str(load.queue_depth)]
    command += ["-t", str(seconds), "--ramp", str(ramp_s), "--timeout", str(STALL_TIMEOUT_S)]
    command += ["-m", f"[{core}]", "--format", "json", *flags, f"--{load.protocol}", *sockets]
    if load.poll:
        command.append("--poll")
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise PenstockError(
            f"penstock-perf failed with status {done.returncode}:\n{processes.tail(done.stderr)}"
        )
    return json.loads(done.stdout)
