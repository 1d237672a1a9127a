"""Boots a plan's fleets one at a time, preconditions their disks, and measures each load."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from penstock.fleets import lifecycle
from penstock.fleets.layout import Setup
from penstock.load import fio, fio_jobs, fio_servers
from penstock.load.fio_loads import FioLoad
from penstock.plans.protocol import Run, Testbed
from penstock.plans.vhost import existing, overlap, preflight, remote, workloads
from penstock.plans.vhost.local import Counters, LocalFleet
from penstock.plans.vhost.matrix import Step
from penstock.plans.vhost.workloads import Part, Round
from penstock.results.models import Environment, GuestCase, Sample
from penstock.specs import LimitSpec, VhostPlan

_STEADY_FILL: fio_jobs.Options = {**fio_jobs.FILL, **fio_jobs.FRESH_DATA, "iodepth": 8}
_FIND_DATA = FioLoad("", ({**fio_jobs.LIBAIO, **fio_jobs.QUICK_FILL, **fio_jobs.FIND_DATA},))
_FIO_SLACK_S = 120
# Guests that share cores take turns to start their jobs and to send their figures.
_FIO_SLACK_PER_VM_S = 5
_NOT_STEADY = "Not steady before the write tests"


class FleetTestbed(Testbed[Step]):
    """Keeps one fleet up for as long as the steps can use it, because booting is slow."""

    _fleet: LocalFleet | remote.RemoteFleet | existing.ExistingFleet

    def __init__(self, plan: VhostPlan, run: Run) -> None:
        self._plan, self._run, self._progress = plan, run, run.progress
        self._teardown = run.cleanup.enter_context(ExitStack())
        self._setup: Setup | None = None
        """The setup of the running fleet, or None if the next step needs a new one."""
        self._most_vms_so_far = 0
        self._once_blank: set[int] = set()
        """The guests whose splits this run found blank, and then filled."""
        self._limits: list[LimitSpec | None] = []
        self._must_settle = False
        run.results.method |= {f"Job {name}": sent for name, sent in workloads.jobs(plan).items()}

    def prepare(self, step: Step) -> Environment:
        if not self._can_reuse_fleet(step.setup):
            self._boot(step.setup)
            self._fill()
        if self._must_settle and step.load.writes:
            self._settle(step.setup)
        return self._fleet.environment

    def measure(self, step: Step) -> list[GuestCase]:
        """Run a load's rounds until a guest drops out. Returns a case for each tenant."""
        together, *others = step.load.rounds()
        by_part, counters = self._sample(step, together)
        cases = {
            part.tenant.name: self._case(step, part, samples, counters)
            for part, samples in zip(together.parts, by_part, strict=True)
        }
        for each in others:
            if not any(case.dropped for case in cases.values()):
                ((samples,), _), (part,) = self._sample(step, each), each.parts
                setattr(cases[part.tenant.name], each.purpose, samples)
        for case in cases.values():
            case.lost_neighbour = any(it.dropped for it in cases.values() if it is not case)
            if case.dropped:
                self._setup = None
        return list(cases.values())

    def _case(self, step: Step, part: Part, samples: list[Sample], counters: Counters) -> GuestCase:
        return GuestCase(
            pattern=part.fio.name,
            queue_depth=part.fio.queue_depth,
            block_size=part.fio.block_size,
            repeat=step.load.repeat,
            verified=part.fio.verifies,
            tenant=part.tenant.name or None,
            start_s=part.tenant.start,
            beside=step.load.beside(part),
            limit=part.limit,
            samples=samples,
            target_cores=self._fleet.target_cores,
            cpu=counters.cpu,
            cpu_by_host=counters.cpu_by_host,
        )

    def _can_reuse_fleet(self, wanted: Setup) -> bool:
        """A search tries fewer VMs on part of the running fleet, while the other guests idle."""
        if self._plan.capacity and self._setup and self._setup.fleet.vms > wanted.fleet.vms:
            return self._setup.with_vms(wanted.fleet.vms) == wanted
        return self._setup == wanted

    def _boot(self, setup: Setup) -> None:
        self._teardown.close()
        plan, options, used = self._plan, self._run.options, self._most_vms_so_far
        if not (plan.hosts or plan.fleet.domains):
            preflight.before_boot(plan, setup, self._progress)
        self._progress(f"Fleet: {setup}")
        if plan.fleet.domains:
            self._fleet = self._teardown.enter_context(existing.running(plan, self._run))
        elif plan.hosts:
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
            may_oversleep = fio_servers.may_oversleep(plan)
            self._fleet = LocalFleet(fleet, setup.fleet.emulator, may_oversleep=may_oversleep)
        self._setup, self._most_vms_so_far = setup, max(used, setup.fleet.vms)
        self._limits = [None] * len(self._fleet.servers)
        self._must_settle = plan.load.precondition == "steady"
        for host, placement in self._fleet.placements.items():
            self._run.results.placements[f"{setup} on {host}" if host else str(setup)] = placement

    def _fill(self) -> None:
        """This comes before a fleet's first load, as a job may verify what an earlier one wrote."""
        fills = workloads.fills(self._plan)
        most = max(count for _, count in fills)
        every = range(len(self._fleet.servers))
        chosen = [number for guests, count in fills if count for number in every[guests]]
        kept = self._spare(chosen) if workloads.spares_data(self._plan) else []
        servers = [self._fleet.servers[number] for number in chosen if number not in kept]
        for number in range(1, most + 1) if servers else ():
            self._progress("Filling the disks" + (f", {number} of {most}" if most > 1 else ""))
            self._write(servers, _STEADY_FILL if most > 1 else fio_jobs.QUICK_FILL)

    def _spare(self, guests: Sequence[int]) -> list[int]:
        """The guests whose disks must not be filled. A new volume holds no data.

        Zeros in the midst of data are data too, so one split with the user's data spares them all.
        """
        fleet, unfilled = self._fleet, self._run.results.unfilled
        if not (splits := [n for n in guests if not fleet.blank_samples[n].stack.endswith("lvol")]):
            return []
        self._progress("Checking whether the disks are blank")
        outcomes = fio.measure(
            [fleet.servers[number] for number in splits],
            [_FIND_DATA] * len(splits),
            watch=fleet.check_alive,
            scratch=fleet.scratch,
        )
        with_data = [number for number, it in zip(splits, outcomes, strict=True) if it.dropped]
        if not unfilled and self._once_blank.issuperset(with_data):
            self._once_blank.update(splits)
            return with_data
        unfilled += [vm for n in splits if (vm := fleet.blank_samples[n].vm) not in unfilled]
        return splits

    def _settle(self, setup: Setup) -> None:
        limit_s, method = self._plan.load.settle, self._run.results.method
        self._progress(f"Writing at random until IOPS are steady, for up to {limit_s} s")
        self._set_limits([])
        window_s = max(1, min(fio_jobs.STEADY_WINDOW_S, limit_s // 2))
        job = fio_jobs.until_steady(limit_s, window_s)
        reports = self._write(self._fleet.servers, job, self._timeout_s(limit_s))
        listed = method.get(_NOT_STEADY, "")
        if not all(map(fio_jobs.became_steady, reports)) and f"{setup};" not in listed:
            method[_NOT_STEADY] = f"{listed} {setup};".lstrip()
        self._must_settle = False

    def _write(
        self,
        servers: Sequence[fio.GuestFio],
        options: fio_jobs.Options,
        timeout_s: float = math.inf,
    ) -> list[Any]:
        fleet, job = self._fleet, {**fio_jobs.LIBAIO, **options}
        if isinstance(fleet, existing.ExistingFleet):
            servers = fleet.writable(servers)
        if not servers:
            return []
        return fio.run(
            servers, job, timeout_s=timeout_s, watch=fleet.check_alive, scratch=fleet.scratch
        )

    def _set_limits(self, parts: Sequence[Part]) -> None:
        """Give these parts' guests their limits, and lift those of all other guests."""
        limits: list[LimitSpec | None] = [None] * len(self._fleet.servers)
        for part in parts:
            limits[part.guests] = [part.limit] * len(limits[part.guests])
        if limits != self._limits:
            self._fleet.set_limits(limits, self._plan.group)
            self._limits = limits

    def _timeout_s(self, duration_s: float) -> float:
        return duration_s + _FIO_SLACK_S + _FIO_SLACK_PER_VM_S * len(self._fleet.servers)

    def _sample(self, step: Step, turn: Round) -> tuple[list[list[Sample]], Counters]:
        """Run one round. Returns the samples of each of its parts."""
        fleet, disk_bytes = self._fleet, step.setup.fleet.disk_size
        if isinstance(fleet, existing.ExistingFleet):
            disk_bytes = fleet.largest_disk_bytes
        self._set_limits([] if turn.purpose == "control" else step.load.parts)
        self._progress(f"Running {turn}")
        guests = [
            (n, part) for part in turn.parts for n in range(step.setup.fleet.vms)[part.guests]
        ]
        last_start_s = max(map(turn.start_s, turn.parts))
        runtime_s = (turn.runtime_s or math.inf) - last_start_s
        fleet.start_counting(turn.ramp_s + last_start_s, max(1, runtime_s))
        longest_s = max(part.fio.longest_s(disk_bytes, part.limit) for part in turn.parts)
        outcomes = fio.measure(
            [fleet.servers[number] for number, _ in guests],
            [part.fio.starting_at(turn.start_s(part)) for _, part in guests],
            timeout_s=self._timeout_s(last_start_s + longest_s),
            watch=fleet.tick,
            scratch=fleet.scratch,
        )
        counters = fleet.stop_counting()
        samples = [
            _fill_in(fleet.blank_samples[number], outcome, counters)
            for (number, _), outcome in zip(guests, outcomes, strict=True)
        ]
        if last_start_s:
            overlap.keep_rates_of_overlap(samples, last_start_s)
        owned = list(zip(samples, guests, strict=True))
        return [[it for it, (_, of) in owned if of is part] for part in turn.parts], counters


def _fill_in(blank: Sample, outcome: fio.Outcome, counters: Counters) -> Sample:
    sample = blank.model_copy(update={"corruption": outcome.corruption})
    sample.target_ios = counters.served_ios.get(blank.vm)
    sample.promise = counters.promises.get(blank.vm)
    sample.dropped = counters.lost_hosts.get(blank.host or "") or outcome.dropped
    if not sample.dropped:
        sample.read, sample.write, sample.trim = outcome.read, outcome.write, outcome.trim
    return sample
