"""Boots a plan's fleets one at a time, preconditions their disks, and measures each load."""

import math
from contextlib import ExitStack
from typing import Any

from penstock.fleets import lifecycle
from penstock.fleets.layout import Setup
from penstock.load import fio, fio_jobs
from penstock.plans.protocol import Run, Testbed
from penstock.plans.vhost import matrix, preflight, remote
from penstock.plans.vhost.local import Counters, LocalFleet
from penstock.plans.vhost.matrix import Step
from penstock.results.models import Environment, GuestCase, Sample
from penstock.specs import LimitSpec, VhostPlan

_FIO_SLACK_S = 120
# Guests that share cores take turns to start their jobs and to send their figures.
_FIO_SLACK_PER_VM_S = 5
_NOT_STEADY = "Not steady before the write tests"


class FleetTestbed(Testbed[Step]):
    """Keeps one fleet up for as long as the steps can use it, because booting is slow."""

    _fleet: LocalFleet | remote.RemoteFleet

    def __init__(self, plan: VhostPlan, run: Run) -> None:
        self._plan, self._run, self._progress = plan, run, run.progress
        self._teardown = run.cleanup.enter_context(ExitStack())
        self._setup: Setup | None = None
        """The setup of the running fleet, or None if the next step needs a new one."""
        self._most_vms_so_far = 0
        self._limit: LimitSpec | None = None
        self._must_settle = False
        for load in matrix.loads(plan) if plan.load.job_file else []:
            sent = " ".join(f"{key}={value}" for key, value in load.options.items())
            run.results.method[f"Job {load.name}"] = sent

    def prepare(self, step: Step) -> Environment:
        if not self._can_reuse_fleet(step.setup):
            self._boot(step.setup)
            self._fill()
        if self._must_settle and step.load.writes:
            self._settle(step.setup)
        return self._fleet.environment

    def measure(self, step: Step) -> GuestCase:
        limit, control = self._plan.limit, None
        samples, counters = self._sample(step, limit)
        if limit and limit.control and not any(sample.dropped for sample in samples):
            control, _ = self._sample(step, None)
        case = GuestCase(
            pattern=step.load.name,
            queue_depth=step.load.queue_depth,
            block_size=step.load.block_size,
            repeat=step.load.repeat,
            limit=limit,
            samples=samples,
            control=control,
            target_cores=self._fleet.target_cores,
            cpu=counters.cpu,
            cpu_by_host=counters.cpu_by_host,
        )
        if case.dropped:
            self._setup = None
        return case

    def _can_reuse_fleet(self, wanted: Setup) -> bool:
        """A search tries fewer VMs on part of the running fleet, while the other guests idle."""
        if self._plan.capacity and self._setup and self._setup.fleet.vms > wanted.fleet.vms:
            return self._setup.with_vms(wanted.fleet.vms) == wanted
        return self._setup == wanted

    def _boot(self, setup: Setup) -> None:
        self._teardown.close()
        plan, options, used = self._plan, self._run.options, self._most_vms_so_far
        if not plan.hosts:
            preflight.before_boot(plan, setup, self._progress)
        self._progress(f"Fleet: {setup}")
        if plan.hosts:
            running = remote.running(plan, setup, used, options.force, self._progress)
            self._fleet = self._teardown.enter_context(running)
        else:
            # After the first fleet, any signature on the storage was written by our own guests.
            force = options.force or used > 0
            booting = lifecycle.running_fleet(
                plan.name,
                setup.fleet,
                setup.target,
                uri=options.uri,
                force=force,
                progress=self._progress,
            )
            fleet = self._teardown.enter_context(booting)
            self._progress("Starting the fio servers")
            self._fleet = LocalFleet(fleet, setup.fleet.emulator)
        self._setup, self._most_vms_so_far = setup, max(used, setup.fleet.vms)
        self._limit, self._must_settle = None, plan.load.precondition == "steady"

    def _fill(self) -> None:
        fill = {**fio_jobs.FILL, "iodepth": 8}
        if self._plan.load.precondition == "steady":
            for number in (1, 2):
                self._progress(f"Filling the disks, {number} of 2")
                self._write(fill | {**fio_jobs.FRESH_DATA})
        elif self._plan.load.precondition:
            self._progress("Filling the disks")
            self._write(fill)

    def _settle(self, setup: Setup) -> None:
        limit_s, method = self._plan.load.settle, self._run.results.method
        self._progress(f"Writing at random until IOPS are steady, for up to {limit_s} s")
        self._set_limit(None)
        window_s = max(1, min(fio_jobs.STEADY_WINDOW_S, limit_s // 2))
        reports = self._write(fio_jobs.until_steady(limit_s, window_s), self._timeout_s(limit_s))
        listed = method.get(_NOT_STEADY, "")
        if not all(map(fio_jobs.became_steady, reports)) and f"{setup};" not in listed:
            method[_NOT_STEADY] = f"{listed} {setup};".lstrip()
        self._must_settle = False

    def _write(self, options: fio_jobs.Options, timeout_s: float = math.inf) -> list[Any]:
        fleet, job = self._fleet, {**fio_jobs.LIBAIO, **options}
        return fio.run(
            fleet.servers, job, timeout_s=timeout_s, watch=fleet.check_alive, scratch=fleet.scratch
        )

    def _set_limit(self, limit: LimitSpec | None) -> None:
        if limit != self._limit:
            self._fleet.set_limit(limit)
            self._limit = limit

    def _timeout_s(self, duration_s: int) -> int:
        return duration_s + _FIO_SLACK_S + _FIO_SLACK_PER_VM_S * len(self._fleet.servers)

    def _sample(self, step: Step, limit: LimitSpec | None) -> tuple[list[Sample], Counters]:
        fleet, ramp_s, runtime_s = self._fleet, self._plan.load.ramp, self._plan.load.runtime
        self._set_limit(limit)
        how = f"limited to {limit}" if limit else "without a limit"
        self._progress(f"Running {step.load} for {ramp_s + runtime_s} s, {how}")
        fleet.start_counting(ramp_s, runtime_s)
        outcomes = fio.measure(
            fleet.servers[: step.setup.fleet.vms],
            step.load.options,
            timeout_s=self._timeout_s(ramp_s + runtime_s),
            watch=fleet.tick,
            scratch=fleet.scratch,
        )
        counters, samples = fleet.stop_counting(), []
        for blank, outcome in zip(fleet.blank_samples, outcomes, strict=False):
            sample = blank.model_copy(update={"target_ios": counters.served_ios.get(blank.vm)})
            sample.dropped = counters.lost_hosts.get(blank.host or "") or outcome.dropped
            if not sample.dropped:
                sample.read, sample.write = outcome.read, outcome.write
            samples.append(sample)
        return samples, counters
