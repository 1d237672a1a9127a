"""Samples the split cases: in each round, every case on every target, one target alive at a time.

A machine's speed drifts, so the targets of a case run back to back and take turns to go first.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from penstock.bench import generator
from penstock.bench.cases import PENSTOCKD, Case
from penstock.bench.machine import Machine
from penstock.bench.targets import Contender, scratch
from penstock.errors import PenstockError
from penstock.util.progress import Progress, silent

RAMP_S = 0.3
# A device is starved if it gets no more than this share of the mean of all devices. A peer need
# only serve each one: qemu-storage-daemon stays with a queue for as long as it is refilled.
OUR_STARVED_SHARE = 0.5
PEER_STARVED_SHARE = 0.0


@dataclass(frozen=True)
class Sample:
    """One run of the generator against one target."""

    round: int
    case: str
    target: str
    iops: float
    # The I/Os of the least served device, as a share of the mean.
    least_share: float | None
    # Everything that `penstock-perf` reported.
    report: Mapping[str, Any]
    # In a first-write case, the share of the writes that took a new cluster.
    first_share: float | None = None


def measure(
    cases: Sequence[Case],
    contenders: Sequence[Contender],
    machine: Machine,
    *,
    runs: int,
    seconds: float,
    progress: Progress = silent,
) -> list[Sample]:
    """Run `runs` rounds. The first I/O error or starved device ends the benchmark."""
    samples = []
    for number in range(runs):
        for case in cases:
            able = [contender for contender in contenders if contender.supports(case)]
            first = number % len(able)
            for contender in able[first:] + able[:first]:
                try:
                    report = _run_once(case, contender, machine, seconds)
                    share = check_fairness(report, contender.name)
                except PenstockError as error:
                    raise PenstockError(f"{case.name} on {contender.name}: {error}") from error
                iops = report["total"]["iops"]
                samples.append(Sample(number, case.name, contender.name, iops, share, report))
                progress(f"round {number + 1}/{runs}  {case.name}  {contender.name}  {iops:,.0f}")
    return samples


def check_fairness(report: Mapping[str, Any], target: str) -> float:
    """Return the least served device's share of the mean, unless that device starved."""
    mean = report["total"]["ios"] / len(report["devices"])
    least = min(report["devices"], key=lambda device: device["ios"])
    if least["ios"] <= mean * (OUR_STARVED_SHARE if target == PENSTOCKD else PEER_STARVED_SHARE):
        raise PenstockError(
            f"{least['name']} starved: {least['ios']} I/Os against a mean of {mean:.0f}"
        )
    return float(least["ios"] / mean)


def _run_once(case: Case, contender: Contender, machine: Machine, seconds: float) -> Any:
    with scratch() as folder, contender.serve(case, machine.target_core, folder) as sockets:
        return generator.run(case.load, sockets, machine.generator_core, seconds, RAMP_S)
