"""Runs `penstock-perf` on one core and returns its report."""

import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from penstock.bench.targets import PENSTOCKD
from penstock.errors import PenstockError
from penstock.load import perf
from penstock.specs import Bus
from penstock.util import processes

STALL_TIMEOUT_S = 30
# A device is starved if it gets no more than this share of the mean of all devices. A peer need
# only serve each one: qemu-storage-daemon stays with a queue for as long as it is refilled.
OUR_STARVED_SHARE = 0.5
PEER_STARVED_SHARE = 0.0


class _Done(Exception):
    """Ends the generator."""


@dataclass(frozen=True)
class Load:
    """What the generator does to each device."""

    protocol: Bus = "blk"
    workload: str = "randread"
    io_bytes: int = 4096
    queue_depth: int = 32
    # Requests a second on each device, if not as many as it takes.
    rate: int | None = None
    # Whether a flush follows each write. The two then count as one request.
    flushes: bool = False

    def on(self, core: int, seconds: float, ramp_s: float = 0) -> perf.Workload:
        """This load, for a generator on `core`."""
        shape = self.workload, self.io_bytes, self.queue_depth
        return perf.Workload(*shape, [core], seconds, ramp_s)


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
    # The disks are the benchmark's own, and the reads that look for data would count as load.
    words = ["--force", "--timeout", str(STALL_TIMEOUT_S), *flags]
    words += ["--rate", str(load.rate)] if load.rate else []
    words += ["--flush"] if load.flushes else []
    words += ["--announce"] if meanwhile else []
    devices = perf.on_sockets((load.protocol, socket) for socket in sockets)
    return report_of(perf.command(devices, load.on(core, seconds, ramp_s), *words), meanwhile)


def while_idle(
    load: Load,
    sockets: Sequence[Path],
    core: int,
    longest_s: float,
    work: Callable[[], None],
    *flags: str,
) -> None:
    """Do `work` while the sockets are connected and idle. The generator must load one device, so
    the first gets `load`."""

    def work_and_end() -> None:
        work()
        raise _Done

    words = [*flags, "--idle", str(len(sockets) - 1)]
    with suppress(_Done):
        run(load, sockets, core, longest_s, 0, words, work_and_end)


def report_of(command: processes.Command, meanwhile: Callable[[], None] | None = None) -> Any:
    """Run `penstock-perf` or fio to its end, and return its JSON report."""
    pipe = subprocess.PIPE
    with processes.start(command, stdout=pipe, stderr=pipe, bufsize=0) as process:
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
        program, said = Path(command[0]).name, (first + stderr).decode(errors="replace")
        raise PenstockError(
            f"{program} failed with status {process.returncode}:\n{processes.tail(said)}"
        )
    return perf.find_report(stdout.decode())


def check_fairness(report: Mapping[str, Any], target: str) -> float:
    """Return the least served device's share of the mean, unless that device starved."""
    mean = report["total"]["ios"] / len(report["devices"])
    least = min(report["devices"], key=lambda device: device["ios"])
    starved_share = OUR_STARVED_SHARE if target.startswith(PENSTOCKD) else PEER_STARVED_SHARE
    if least["ios"] <= mean * starved_share:
        raise PenstockError(
            f"{least['name']} starved: {least['ios']} I/Os against a mean of {mean:.0f}"
        )
    return float(least["ios"] / mean)
