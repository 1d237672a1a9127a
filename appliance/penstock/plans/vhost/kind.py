"""The kind of plan with guests. Its steps are every load of the plan on every fleet."""

import bisect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from penstock.fleets.layout import Setup
from penstock.plans.protocol import Cost, Kind, Preview, Run, RunOptions, Search, Testbed
from penstock.plans.scaler import Scaler
from penstock.plans.vhost import (
    estimates,
    existing,
    matrix,
    preflight,
    preview,
    remote,
    scaling,
    workloads,
)
from penstock.plans.vhost.matrix import Step
from penstock.plans.vhost.testbed import FleetTestbed
from penstock.specs import CapacitySpec, Conflict, VhostPlan
from penstock.specs.host import HostSpec
from penstock.ssh import connection

_SEARCH_RANGE = "Range of the search"


class VhostKind(Kind[VhostPlan, Step]):
    model = VhostPlan

    def complete(self, plan: VhostPlan) -> VhostPlan:
        return workloads.complete(plan)

    def check_paths(self, plan: VhostPlan) -> None:
        for path in () if plan.hosts else plan.target.path:
            if not path.exists():
                fix = "create it, or remove `path` for a scratch file"
                raise Conflict("target.path", f"{path} does not exist; {fix}")

    def inputs(self, plan: VhostPlan) -> dict[str, object]:
        return {"the job file": workloads.jobs(plan)}

    def fit(self, scaler: Scaler[VhostPlan]) -> None:
        plan = scaler.plan
        if plan.fleet.domains:
            existing.fit(scaler)
        else:
            scaling.fit(
                scaler, remote.resources(plan) if plan.hosts else scaling.Resources.here(plan)
            )

    def estimate(self, plan: VhostPlan) -> list[Cost]:
        return estimates.costs(plan)

    def preview(self, plan: VhostPlan, options: RunOptions, host: HostSpec | None) -> Preview:
        if host:
            return preview.on_described_host(plan, host)
        if plan.fleet.domains:
            return existing.preview(plan, options)
        return replace(super().preview(plan, options, None), placements=preview.placements(plan))

    def obstacles(self, plan: VhostPlan, options: RunOptions) -> list[str]:
        if plan.fleet.domains:
            return existing.obstacles(plan, options)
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
        setups, loads = [] if plan.capacity else matrix.setups(plan), workloads.expand(plan)
        return [Step(setup, load) for setup in setups for load in loads]

    def searches(self, plan: VhostPlan, run: Run) -> list[Search[Step]]:
        if not plan.capacity:
            return []
        # A resumed run's plan already holds the range that fitted when the run began.
        vms = plan.capacity if run.is_resumed else _narrow_range(plan, plan.capacity, run)
        why_max = run.results.method.get(_SEARCH_RANGE, "the end of the plan's range")
        loads = workloads.expand(plan)

        def steps(setup: Setup, count: int) -> list[Step]:
            return [Step(setup.with_vms(count), load) for load in loads]

        return [
            Search(setup.series, vms.min_vms, vms.max_vms, why_max, partial(steps, setup))
            for setup in matrix.setups(run.results.plan)
        ]

    def testbed(self, plan: VhostPlan, run: Run) -> Testbed[Step]:
        return FleetTestbed(plan, run)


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
