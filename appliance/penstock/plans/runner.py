"""Runs a plan of any kind: checks the hosts, then measures, saves and judges each case in turn.

A resumed run goes through the same steps, but takes its first cases from the earlier run. It
starts nothing until those have run out.
"""

import json
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from penstock.errors import PenstockError
from penstock.plans import capacity, loader
from penstock.plans.protocol import Run, RunOptions, Search, Testbed
from penstock.results import judge
from penstock.results.models import Capacity, Case, Check, Environment, Results, Trial
from penstock.specs import Plan
from penstock.ssh.connection import HostLost
from penstock.util import atomic, units
from penstock.util.progress import Progress, silent

CHECKPOINT_FILE = "unfinished.jsonl"


class Checkpoint:
    """Keeps each finished case in a run's folder. Nothing is created until the first has finished.

    The file's first line holds the plan that the user asked for. Each later line is a `Results`
    with one step's cases. A run resumes only with the same plan. A line cut short is ignored.
    """

    def __init__(self, folder: Path, request: dict[str, Any], *, resume: bool = False) -> None:
        self.file, self._request = folder / CHECKPOINT_FILE, request
        if self.file.exists() and not resume:
            raise PenstockError(
                f"{folder} holds an unfinished run; add --resume, or choose another --output"
            )
        self.latest = self._read() if resume else None
        """What has been measured so far."""

    def save(self, results: Results) -> None:
        """Append the cases of the last step."""
        if not self.file.exists():
            self.file.parent.mkdir(parents=True, exist_ok=True)
            atomic.write(self.file, json.dumps(self._request) + "\n")
        line = results.model_copy(update={"checks": []})
        line.set_cases(results.all_cases[-results.cases_per_step :])
        with self.file.open("a", encoding="utf-8") as file:
            file.write(line.model_dump_json() + "\n")
        atomic.sync(self.file)
        self.latest = results

    def _read(self) -> Results | None:
        if not self.file.exists():
            raise PenstockError(f"{self.file.parent} holds no unfinished run; leave out --resume")
        *lines, torn = self.file.read_bytes().split(b"\n")
        try:
            request = dict(json.loads(lines[0]))
            parts = [Results.model_validate_json(line) for line in lines[1:]]
        except (IndexError, TypeError, ValueError) as error:
            raise PenstockError(f"{self.file} is damaged; delete it, and start again") from error
        if changes := list(_differences(request, self._request)):
            raise PenstockError(
                f"the run in {self.file.parent} was started with another plan: "
                f"{'; '.join(changes)}. Undo that, or start again without --resume"
            )
        os.truncate(self.file, self.file.stat().st_size - len(torn))
        if not parts:
            return None
        parts[-1].set_cases([case for part in parts for case in part.all_cases])
        return parts[-1]


def _differences(then: Any, now: Any, key: str = "") -> Iterator[str]:
    if isinstance(then, dict) and isinstance(now, dict):
        for name in then | now:
            yield from _differences(then.get(name), now.get(name), f"{key}.{name}".lstrip("."))
    elif then != now:
        yield f"{key} was {json.dumps(then)} and is now {json.dumps(now)}"


def run(
    plan: Plan,
    options: RunOptions,
    *,
    progress: Progress = silent,
    scale: Sequence[str] = (),
    earlier: Results | None = None,
    save: Callable[[Results], None] = lambda _results: None,
) -> Results:
    """Run a plan. `scale` lists the changes that were made to fit it to the hosts.

    After each new case, `save` gets the results so far. Pass those as `earlier` to resume. The run
    then uses the plan that they hold, so that it keeps its first scaling.
    """
    if earlier:
        plan = plan.model_validate(earlier.bdev_plan) if earlier.bdev_plan else earlier.plan
    if obstacles := loader.kind_of(plan).obstacles(plan, options):
        raise PenstockError(obstacles[0])
    results = earlier.model_copy(deep=True) if earlier else Results.begin(plan, list(scale))
    try:
        with ExitStack() as cleanup:
            _Runner(plan, Run(options, results, bool(earlier), progress, cleanup), save).run_all()
    except HostLost as error:
        if not results.cases or results.cases[-1].is_whole:
            raise
        # The host dropped out of the last case and has not come back. The report must show that.
        results.checks.append(Check(name="every case ran", passed=False, detail=str(error)))
    return results


class _Runner:
    """One pass through a plan, which fills in `run.results`."""

    def __init__(self, plan: Plan, run: Run, save: Callable[[Results], None]) -> None:
        self._plan, self._kind, self._run, self._save = plan, loader.kind_of(plan), run, save
        self._results = run.results
        self._earlier_cases = deque(run.results.all_cases)
        # The checks and the searches are worked out again from the earlier cases.
        self._results.checks, self._results.capacity = [], []

    @cached_property
    def _testbed(self) -> Testbed[Any]:
        return self._kind.testbed(self._plan, self._run)

    def run_all(self) -> None:
        if done := len(self._earlier_cases) // self._results.cases_per_step:
            self._run.progress(f"Resuming after {units.plural(done, 'finished case')}")
        steps = self._kind.steps(self._plan)
        for number, step in enumerate(steps, start=1):
            self._results.checks += self._run_step(step, f"Run {number} of {len(steps)}")
        for search in self._kind.searches(self._plan, self._run):
            self._search(search)

    def _run_step(self, step: object, heading: str) -> list[Check]:
        """Measure a step's cases, or take them from the earlier run, and judge them."""
        if self._earlier_cases:
            cases = [self._earlier_cases.popleft() for _ in range(self._results.cases_per_step)]
        else:
            cases = self._measure(step, heading)
        return judge.check_together(self._results.plan, cases, str(step))

    def _measure(self, step: object, heading: str) -> list[Case]:
        self._record_environment(self._testbed.prepare(step))
        self._run.progress(f"{heading}: {step}")
        measured = self._testbed.measure(step)
        cases: list[Case] = [*measured] if isinstance(measured, list) else [measured]
        self._results.set_cases([*self._results.all_cases, *cases])
        self._save(self._results)
        return cases

    def _search(self, search: Search[Any]) -> None:
        trials: dict[int, Trial] = {}

        def passes(vms: int) -> bool:
            miss = None
            for step in search.steps(vms):
                checks = self._run_step(step, "Trial")
                self._results.checks += filter(judge.concerns_whole_run, checks)
                if miss := next((check for check in checks if not check.passed), None):
                    break
            detail = f"not {miss.name}: {miss.detail}" if miss else ""
            trials[vms] = Trial(vms=vms, passed=not miss, detail=detail)
            outcome = detail or "the criteria are met"
            self._run.progress(f"{search.label}, {units.plural(vms, 'VM')}: {outcome}")
            return not miss

        most = capacity.search(search.min_vms, search.max_vms, passes)
        failed = trials.get(most + 1 if most else search.min_vms)
        why = f"with {failed.vms}, {failed.detail}" if failed else search.why_max
        found = Capacity(label=search.label, vms=most, bounded_by=why, trials=[*trials.values()])
        name = f"carries at least {units.plural(search.min_vms, 'VM')}"
        check = Check(case=search.label, name=name, passed=most > 0, detail=f"{most}; {why}")
        self._results.capacity.append(found)
        self._results.checks.append(check)

    def _record_environment(self, now: Environment) -> None:
        """The results hold one environment, so every case must run under the same conditions."""
        then = self._results.environment if self._results.all_cases else now
        before, after = _fixed_conditions(then), _fixed_conditions(now)
        for key in before.keys() & after.keys():
            if before[key] != after[key]:
                raise PenstockError(
                    f"{key} was {before[key]} for the earlier cases and is now {after[key]}, so "
                    "the figures would not compare; start again without --resume"
                )
        if now.memory_backing != then.memory_backing:
            self._results.method["Guest memory"] = "Only some fleets found enough hugepages."
        self._results.environment = (now if len(now.hosts) > len(then.hosts) else then).model_copy(
            update={
                "versions": then.versions | now.versions,
                "target_cores": sorted({*then.target_cores, *now.target_cores}),
                "guest_cores": sorted({*then.guest_cores, *now.guest_cores}),
            }
        )


def _fixed_conditions(environment: Environment) -> dict[str, str | None]:
    """What must not change within a run, on each host."""
    return {
        f"{name} of {host}" if host else name: value
        for host, each in (environment.hosts or {"": environment}).items()
        for name, value in {"the CPU": each.cpu, "accel": each.accel, **each.versions}.items()
    }
