"""A fleet with its fio servers: preconditioning its disks, and measuring one load on it."""

import math
from typing import Any

from penstock.fleets.lifecycle import Fleet
from penstock.fleets.setups import Setup
from penstock.load import fio
from penstock.plans.vhost.matrix import Load
from penstock.plans.vhost.stations import Ground, Station, Tally
from penstock.results import Case, Sample
from penstock.specs import LimitSpec, Plan
from penstock.storage import preconditioning
from penstock.util.progress import Progress

_FIO_SLACK_S = 120
# Guests that share cores take turns to start their jobs and to send their figures.
_FIO_SLACK_PER_VM_S = 5
# Fresh data for every write, or a drive that compresses or deduplicates would stay empty.
_FRESH: fio.Options = {**fio.FILL_OPTIONS, "refill_buffers": 1, "randrepeat": 0}


class Rig:
    """Making one starts the servers and fills the disks, if the plan asks for that."""

    def __init__(self, plan: Plan, setup: Setup, fleet: Fleet | Ground, progress: Progress) -> None:
        self.setup, self._plan, self._progress = setup, plan, progress
        self.steady: bool | None = None
        """Whether random writes became steady, once they have been tried."""
        self._limit: LimitSpec | None = None
        progress("Starting the fio servers")
        self._ground: Ground = (
            Station(fleet, setup.fleet.emulator) if isinstance(fleet, Fleet) else fleet
        )
        self.environment = self._ground.environment
        if plan.load.precondition == "steady":
            for number in (1, 2):
                progress(f"Filling the disks, {number} of 2")
                self._write(_FRESH)
        elif plan.load.precondition:
            progress("Filling the disks")
            self._write(fio.FILL_OPTIONS)

    def measure(self, load: Load, vms: int) -> Case:
        """Run a load on the first `vms` guests, and again without the limit if the plan says so."""
        limit = self._plan.limit
        if load.writes and self._plan.load.precondition == "steady" and self.steady is None:
            self._settle()
        samples, tally = self._sample(load, vms, limit)
        control = None
        if limit and limit.control and not any(sample.dropped for sample in samples):
            control, _ = self._sample(load, vms, None)
        return Case(
            pattern=load.name,
            queue_depth=load.queue_depth,
            block_size=int(load.options["bs"]),
            limit=limit,
            limit_iops=limit.iops if limit else None,
            samples=samples,
            control=control,
            target_cores=self._ground.target_cores,
            repeat=load.repeat,
            cpu=tally.cpu,
            cpu_by_host=tally.cpu_by_host,
        )

    def _hold_to(self, limit: LimitSpec | None) -> None:
        if limit != self._limit:
            self._ground.hold_to(limit)
            self._limit = limit

    def _settle(self) -> None:
        limit_s = self._plan.load.settle
        self._progress(f"Writing at random until IOPS are steady, for up to {limit_s} s")
        self._hold_to(None)
        options = {
            **_FRESH,
            "rw": "randwrite",
            "bs": "4k",
            "iodepth": 32,
            "norandommap": 1,
            "random_generator": "tausworthe64",
            "time_based": 1,
            "runtime": limit_s,
            "steadystate": f"iops:{preconditioning.STEADY_TOLERANCE}",
            "steadystate_duration": max(1, min(preconditioning.STEADY_WINDOW_S, limit_s // 2)),
        }
        reports = self._write(options, self._timeout_s(limit_s))
        self.steady = all(report.get("steadystate", {}).get("attained") for report in reports)

    def _write(self, options: fio.Options, timeout_s: float = math.inf) -> list[Any]:
        watch, folder = self._ground.check_alive, self._ground.scratch
        return fio.run(
            self._ground.servers, options, timeout_s=timeout_s, watch=watch, scratch=folder
        )

    def _timeout_s(self, duration_s: int) -> int:
        return duration_s + _FIO_SLACK_S + _FIO_SLACK_PER_VM_S * len(self._ground.servers)

    def _sample(self, load: Load, vms: int, limit: LimitSpec | None) -> tuple[list[Sample], Tally]:
        ground, ramp_s, runtime_s = self._ground, self._plan.load.ramp, self._plan.load.runtime
        self._hold_to(limit)
        self._progress(f"Running {load} for {ramp_s + runtime_s} s, {_in_words(limit)}")
        ground.begin(ramp_s, runtime_s)
        outcomes = fio.measure(
            ground.servers[:vms],
            load.options,
            timeout_s=self._timeout_s(ramp_s + runtime_s),
            watch=ground.tick,
            scratch=ground.scratch,
        )
        tally = ground.end()
        samples = []
        for seat, outcome in zip(ground.seats, outcomes, strict=False):
            if cause := tally.lost.get(seat.host or ""):
                outcome = fio.Outcome(dropped=cause)
            samples.append(
                Sample(
                    vm=seat.vm,
                    stack=seat.stack,
                    host=seat.host,
                    read=outcome.read,
                    write=outcome.write,
                    dropped=outcome.dropped,
                    target_ios=tally.served.get(seat.vm),
                )
            )
        return samples, tally


def _in_words(limit: LimitSpec | None) -> str:
    if limit is None:
        return "without a limit"
    return f"limited to {limit.iops:,} IOPS" if limit.iops else "under its limit"
