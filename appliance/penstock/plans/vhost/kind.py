"""The kind of plan with guests. Its steps are every load of the plan on every fleet.

Its testbed boots the fleets one at a time, preconditions their disks, and measures each load.
"""

import bisect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from penstock.fleets import lifecycle
from penstock.fleets.layout import Setup
from penstock.load import fio, fio_jobs, job_files
from penstock.plans.protocol import Cost, Kind, Run, RunOptions, Search, Testbed
from penstock.plans.scaler import Scaler
from penstock.plans.vhost import matrix, preflight, remote
from penstock.plans.vhost.local import Counters, LocalFleet
from penstock.plans.vhost.matrix import Step
from penstock.results.models import Environment, GuestCase, Sample
from penstock.specs import CapacitySpec, Conflict, LimitSpec, VhostPlan
from penstock.ssh import connection

_SEARCH_RANGE = "Range of the search"

_FIO_SLACK_S = 120
# Guests that share cores take turns to start their jobs and to send their figures.
_FIO_SLACK_PER_VM_S = 5
_NOT_STEADY = "Not steady before the write tests"


class VhostKind(Kind[VhostPlan, Step]):
    model = VhostPlan

    def complete(self, plan: VhostPlan) -> VhostPlan:
        if (path := plan.target.path) and not plan.hosts and not path.exists():
            fix = "create it, or remove `path` for a scratch file"
            raise Conflict("target.path", f"{path} does not exist; {fix}")
        if not (job_file := plan.load.job_file):
            return plan
        if not job_file.is_file():
            raise Conflict("load.job_file", f"{job_file} is not a file")
        jobs, longest = job_files.read(job_file, limited=plan.limit is not None), {}
        for key in {"ramp", "runtime"} - plan.load.model_fields_set:
            if times := [time for job in jobs if (time := getattr(job, key)) is not None]:
                longest[key] = max(times)
        return plan.model_copy(update={"load": plan.load.model_copy(update=longest)})

    def inputs(self, plan: VhostPlan) -> dict[str, object]:
        loads = matrix.loads(plan) if plan.load.job_file else []
        return {"the job file": [[load.name, dict(load.options)] for load in loads]}

    def fit(self, scaler: Scaler[VhostPlan]) -> None:
        plan = scaler.plan
        preflight.fit(
            scaler, remote.resources(plan) if plan.hosts else preflight.Resources.here(plan)
        )

    def estimate(self, plan: VhostPlan) -> list[Cost]:
        return preflight.costs(plan)

    def obstacles(self, plan: VhostPlan, options: RunOptions) -> list[str]:
        if plan.hosts and options.uri:
            return [
                "--connect is for a plan on this host alone; give each of `hosts` as a libvirt URI"
            ]
        setups = matrix.setups(plan)
        if plan.capacity:  # A search can start if its smallest fleet fits.
            setups = [setup.with_vms(plan.capacity.min_vms) for setup in setups]
        with _asking_hosts(plan, options, count_memory=False) as refusals:
            return list(dict.fromkeys(why for setup in setups for why in refusals(setup)))

    def steps(self, plan: VhostPlan) -> list[Step]:
        setups, loads = [] if plan.capacity else matrix.setups(plan), matrix.loads(plan)
        return [Step(setup, load) for setup in setups for load in loads]

    def searches(self, plan: VhostPlan, run: Run) -> list[Search[Step]]:
        if not plan.capacity:
            return []
        # A resumed run's plan already holds the range that fitted when the run began.
        vms = plan.capacity if run.is_resumed else _narrow_range(plan, plan.capacity, run)
        why_max = run.results.method.get(_SEARCH_RANGE, "the end of the plan's range")
        loads = matrix.loads(plan)

        def steps(setup: Setup, count: int) -> list[Step]:
            return [Step(setup.with_vms(count), load) for load in loads]

        return [
            Search(setup.series, vms.min_vms, vms.max_vms, why_max, partial(steps, setup))
            for setup in matrix.setups(run.results.plan)
        ]

    def testbed(self, plan: VhostPlan, run: Run) -> Testbed[Step]:
        return FleetTestbed(plan, run)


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


@contextmanager
def _asking_hosts(
    plan: VhostPlan, options: RunOptions, *, count_memory: bool
) -> Iterator[Callable[[Setup], list[str]]]:
    """Yield a function that lists the reasons why the plan's hosts would refuse a fleet."""
    if not plan.hosts:
        yield partial(preflight.refusals, plan, options, count_memory)
        return
    with connection.connected(plan.hosts) as hosts:
        other_fio = remote.fio_mismatches(hosts)
        yield lambda setup: other_fio + remote.refusals(hosts, plan, options, count_memory, setup)


def _narrow_range(plan: VhostPlan, wanted: CapacitySpec, run: Run) -> CapacitySpec:
    """End a search at the largest fleet that the hosts can hold, and note that in the results."""
    setups, counts = matrix.setups(plan), range(wanted.min_vms + 1, wanted.max_vms + 1)
    with _asking_hosts(plan, run.options, count_memory=True) as refusals:

        def refusal(vms: int) -> str | None:
            return next((why for each in setups for why in refusals(each.with_vms(vms))), None)

        fitting = bisect.bisect(counts, False, key=lambda vms: refusal(vms) is not None)
        most = wanted.min_vms + fitting
        if most < wanted.max_vms:
            why = f"Up to {most}, not {wanted.max_vms}: {refusal(most + 1)}"
            run.results.method[_SEARCH_RANGE] = why
    narrowed = wanted.model_copy(update={"max_vms": most})
    run.results.plan = plan.model_copy(update={"capacity": narrowed})
    return narrowed
