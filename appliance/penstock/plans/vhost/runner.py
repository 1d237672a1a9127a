"""Runs a plan: each fleet up, its loads measured and judged, and the fleet down again.

The order of cases follows from the plan and from earlier cases alone. So a run resumes by going
through the same steps with the saved cases, and boots nothing until it has run out of them.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import datetime

from penstock.errors import PenstockError
from penstock.fleets import lifecycle
from penstock.fleets.setups import Setup
from penstock.plans import capacity, criteria
from penstock.plans.vhost import matrix, preflight, spread
from penstock.plans.vhost.matrix import Load
from penstock.plans.vhost.rigs import Rig
from penstock.plans.vhost.stations import Ground
from penstock.results import Capacity, Case, Check, Environment, Results, Trial
from penstock.specs import Plan
from penstock.ssh.connection import HostLost
from penstock.util import units
from penstock.util.progress import Progress, silent
from penstock.vm import guest_image

_BOUND = "Range of the search"
_UNSETTLED = "Not steady before the write tests"


def run(
    plan: Plan,
    *,
    uri: str | None = None,
    force: bool = False,
    progress: Progress = silent,
    scale: Sequence[str] = (),
    earlier: Results | None = None,
    save: Callable[[Results], None] = lambda _results: None,
) -> Results:
    """Run a plan on fleets of its own, named after it.

    `save` gets the results so far after each case. Given back as `earlier`, they are carried on,
    under the plan that they hold. `scale` lists the changes that were made to fit this host.
    """
    plan = earlier.plan if earlier else plan
    lifecycle.sweep(progress)
    if found := obstacles(plan, uri=uri, force=force):
        raise PenstockError(found[0])
    if not plan.hosts:
        preflight.check_fio(guest_image.ensure(progress=progress))
    results = earlier or _begin(plan, scale, uri, force)
    with ExitStack() as held:
        return _Run(results, held, uri, force, progress, save).finish()


def obstacles(plan: Plan, *, uri: str | None = None, force: bool = False) -> list[str]:
    """Why this host, or one of the plan's own, would refuse it."""
    check = spread.obstacles if plan.hosts else preflight.obstacles
    return check(plan, uri=uri, force=force)


def _begin(plan: Plan, scale: Sequence[str], uri: str | None, force: bool) -> Results:
    method = {}
    if plan.capacity:
        most, refusal = (
            spread.most_vms(plan, force=force)
            if plan.hosts
            else preflight.most_vms(plan, uri=uri, force=force)
        )
        if refusal:
            method[_BOUND] = f"Up to {most}, not {plan.capacity.max_vms}: {refusal}"
            bounded = plan.capacity.model_copy(update={"max_vms": most})
            plan = plan.model_copy(update={"capacity": bounded})
    if plan.load.job_file:
        jobs = {load.name: load.options for load in matrix.loads(plan)}
        for name, options in jobs.items():
            method[f"Job {name}"] = " ".join(f"{key}={value}" for key, value in options.items())
    return Results(
        started=datetime.now().astimezone().replace(microsecond=0),
        plan=plan,
        environment=Environment(cpu="", cores=0, kernel="", versions={}),
        cases=[],
        scale=list(scale),
        method=method,
    )


class _Run:
    """One pass through a plan, which keeps at most one fleet up, in `held`."""

    def __init__(
        self,
        start: Results,
        held: ExitStack,
        uri: str | None,
        force: bool,
        progress: Progress,
        save: Callable[[Results], None],
    ) -> None:
        self._plan, self._loads = start.plan, matrix.loads(start.plan)
        self._saved = deque(start.cases)
        self._results = start.model_copy(update={"cases": [], "capacity": []})
        self._checks: list[Check] = []
        self._held, self._uri, self._force = held, uri, force
        self._progress, self._save = progress, save
        self._rig: Rig | None = None
        self._used = 0
        """The most VMs of any fleet so far."""

    def finish(self) -> Results:
        if self._saved:
            self._progress(f"Resuming after {units.plural(len(self._saved), 'finished case')}")
        try:
            for setup in matrix.setups(self._plan):
                if self._plan.capacity:
                    self._search(setup, self._plan.capacity.min_vms)
                else:
                    for load in self._loads:
                        self._checks += self._case(setup, load)
        except HostLost as error:
            if not (self._results.cases and self._results.cases[-1].dropped):
                raise
            # It dropped out of the last case and is not back. The report must show that.
            self._checks.append(Check(name="every case ran", passed=False, detail=str(error)))
        return self._so_far()

    def _so_far(self) -> Results:
        return self._results.model_copy(
            update={"cases": list(self._results.cases), "checks": list(self._checks)}
        )

    def _search(self, largest: Setup, fewest: int) -> None:
        trials: dict[int, Trial] = {}

        def passes(vms: int) -> bool:
            checks = (c for load in self._loads for c in self._case(largest.with_vms(vms), load))
            miss = next((check for check in checks if not check.passed), None)
            detail = f"not {miss.name}: {miss.detail}" if miss else ""
            if miss and miss.name == criteria.PRESENCE:
                self._checks.append(miss)
            trials[vms] = Trial(vms=vms, passed=not miss, detail=detail)
            self._progress(f"{largest.with_vms(vms)}: {detail or 'the criteria are met'}")
            return not miss

        most = capacity.search(fewest, largest.fleet.vms, passes)
        bound = self._results.method.get(_BOUND, "the end of the plan's range")
        if failed := trials.get(most + 1 if most else fewest):
            bound = f"with {failed.vms}, {failed.detail}"
        self._results.capacity.append(
            Capacity(label=largest.series, vms=most, bounded_by=bound, trials=[*trials.values()])
        )
        name = f"carries at least {units.plural(fewest, 'VM')}"
        detail = f"{most}; {bound}"
        self._checks.append(Check(case=largest.series, name=name, passed=most > 0, detail=detail))

    def _case(self, setup: Setup, load: Load) -> list[Check]:
        is_new = not self._saved
        case = self._measure(setup, load) if is_new else self._saved.popleft()
        self._results.cases.append(case)
        if is_new:
            self._save(self._so_far())
        if case.dropped:
            self._take_down()  # The cases to come get a whole fleet.
        return criteria.judge(self._plan, case, f"{setup}, {load}")

    def _measure(self, setup: Setup, load: Load) -> Case:
        rig = self._rig if self._rig and self._serves(self._rig.setup, setup) else self._boot(setup)
        case = rig.measure(load, setup.fleet.vms)
        unsettled = self._results.method.get(_UNSETTLED, "")
        if rig.steady is False and f"{setup};" not in unsettled:
            self._results.method[_UNSETTLED] = f"{unsettled} {setup};".lstrip()
        return case

    def _serves(self, running: Setup, wanted: Setup) -> bool:
        """A search tries fewer VMs on a part of the fleet that is up, and the rest idle."""
        spare = self._plan.capacity and running.fleet.vms > wanted.fleet.vms
        return (running.with_vms(wanted.fleet.vms) if spare else running) == wanted

    def _boot(self, setup: Setup) -> Rig:
        self._take_down()
        self._progress(f"Fleet: {setup}")
        fleet = self._bring_up(setup)
        self._used = max(self._used, setup.fleet.vms)
        self._rig = Rig(self._plan, setup, fleet, self._progress)
        self._results.environment = self._joined(self._rig.environment)
        return self._rig

    def _bring_up(self, setup: Setup) -> lifecycle.Fleet | Ground:
        if self._plan.hosts:
            return self._held.enter_context(
                spread.running(
                    self._plan, setup, used=self._used, force=self._force, progress=self._progress
                )
            )
        if shortage := preflight.memory_shortage(self._plan, setup):
            self._progress(f"Warning: {shortage}")
        return self._held.enter_context(
            lifecycle.running_fleet(
                self._plan.name,
                setup.fleet,
                setup.target,
                uri=self._uri,
                # Whatever looks like a signature after the first fleet, our guests wrote.
                force=self._force or self._used > 0,
                progress=self._progress,
            )
        )

    def _take_down(self) -> None:
        self._rig = None
        self._held.close()

    def _joined(self, now: Environment) -> Environment:
        """One description for all fleets, which must have run under the same conditions."""
        if not self._results.cases:
            return now
        then = self._results.environment
        before, after = _facts(then), _facts(now)
        for key in before.keys() & after.keys():
            if before[key] != after[key]:
                raise PenstockError(
                    f"{key} was {before[key]} for the earlier cases and is now {after[key]}, so "
                    "the figures would not compare; start again without --resume"
                )
        if now.memory_backing != then.memory_backing:
            self._results.method["Guest memory"] = "Only some fleets found enough hugepages."
        return (now if len(now.hosts) > len(then.hosts) else then).model_copy(
            update={
                "versions": then.versions | now.versions,
                "target_cores": sorted({*then.target_cores, *now.target_cores}),
                "guest_cores": sorted({*then.guest_cores, *now.guest_cores}),
            }
        )


def _facts(environment: Environment) -> dict[str, str | None]:
    """What must not change within a run, host by host."""
    return {
        f"{name} of {host}" if host else name: value
        for host, each in (environment.hosts or {"": environment}).items()
        for name, value in {"the CPU": each.cpu, "accel": each.accel, **each.versions}.items()
    }
