"""Runs a plan without guests: checks, preconditioning, then each case in turn.

Every check comes before the first write, and the results are saved after each case.
"""

import platform
from collections.abc import Callable, Sequence
from dataclasses import fields
from datetime import datetime
from importlib import metadata

from penstock.errors import PenstockError
from penstock.host import facts, workspace
from penstock.load import commands
from penstock.plans.bdev import devices, engines
from penstock.plans.bdev.devices import Device, Devices
from penstock.plans.bdev.specs import BdevPlan, Point, is_in_memory, writes
from penstock.results import Environment, Results
from penstock.specs import Plan
from penstock.storage import preconditioning
from penstock.util import processes, units
from penstock.util.progress import Progress, silent

FILLED = "Two sequential fills in 128 KiB writes."
_START_S = 1
_PROGRAM_BYTES = 256 * units.MIB


def check(plan: BdevPlan, *, force: bool = False) -> None:
    """Refuse a plan that this host cannot run. This changes nothing."""
    if (most := max(plan.matrix.cores)) > (cores := len(facts.usable_cores())):
        raise PenstockError(
            f"plan {plan.name} needs {most} cores and this host has {cores}; "
            "lower matrix.cores, or pass --scale"
        )
    devices.check(plan, force=force)
    if _settles(plan) and plan.load.settle <= preconditioning.STEADY_WINDOW_S:
        raise PenstockError(
            f"IOPS must hold for {preconditioning.STEADY_WINDOW_S} s to count as steady; "
            "raise load.settle"
        )
    processes.require_program("fio")
    if "fio-bdev" in plan.matrix.engine or (plan.load.precondition and _real(plan.storage.nvme)):
        commands.find_fio_engine()


def estimate(plan: BdevPlan) -> tuple[int, int, int]:
    """The number of runs, their seconds without the fills, and the bytes of memory."""
    load, runs = plan.load, len(plan.points())
    seconds = runs * (load.ramp + load.runtime + _START_S) + load.settle * _settles(plan)
    buffers = plan.matrix.most_drives() * max(load.queue_depth) * load.block_size
    return runs, seconds, _PROGRAM_BYTES + buffers


def run(
    plan: BdevPlan,
    *,
    force: bool = False,
    progress: Progress = silent,
    scale: Sequence[str] = (),
    overrides: Sequence[str] = (),
    earlier: Results | None = None,
    save: Callable[[Results], None] = lambda _results: None,
) -> Results:
    """Run the cases that `earlier`, an interrupted run of the same plan, lacks."""
    workspace.sweep(progress)
    check(plan, force=force)
    results = earlier.model_copy(deep=True) if earlier else _begin(plan, scale, overrides)
    if results.bdev_plan != plan.model_dump(mode="json"):
        raise PenstockError("the earlier run had another plan; choose another --output")
    done = {
        Point(**{field.name: getattr(case, field.name) for field in fields(Point)})
        for case in results.bdev_cases
    }
    points = plan.points()
    if done >= set(points):
        return results
    with workspace.opened() as space:
        ready = devices.prepare(plan, space, force=force)
        kept = lasting(ready) if plan.load.precondition else []
        for group in kept:
            progress("Filling the drives twice")
            engines.fill(group, space)
            results.method["Preconditioning"] = FILLED
        unsettled = kept if _settles(plan) else []
        for number, point in enumerate(points, start=1):
            if point in done:
                continue
            if unsettled and writes(point.pattern):
                progress(f"Writing at random until steady, for up to {plan.load.settle} s")
                steady = [engines.settle(group, space, plan.load.settle) for group in unsettled]
                results.method["Preconditioning"] += settled_in_words(all(steady), plan.load.settle)
                unsettled = []
            progress(f"Run {number} of {len(points)}: {point}")
            chosen = ready.of(point.engine, point.drives)
            results.bdev_cases.append(engines.measure(point, plan.load, chosen, space))
            save(results)
    return results


def settled_in_words(steady: bool, limit_s: int) -> str:
    """What follows `FILLED` in the report."""
    if steady:
        return " Before the first write test, random writes until IOPS were steady."
    return f" IOPS were NOT steady after {limit_s} s of random writes."


def _real(addresses: Sequence[str]) -> bool:
    return not all(map(is_in_memory, addresses))


def _settles(plan: BdevPlan) -> bool:
    keeps = _real(plan.storage.nvme) or bool(plan.storage.paths or plan.storage.scratch)
    return plan.load.precondition == "steady" and keeps and any(map(writes, plan.load.pattern))


def lasting(ready: Devices) -> list[list[Device]]:
    """The drives whose data outlives a process, by the way that they are reached."""
    bound = [device for device in ready.on_nvme if not is_in_memory(device.nvme or "")]
    return [group for group in (bound, ready.on_paths) if group]


def _begin(plan: BdevPlan, scale: Sequence[str], overrides: Sequence[str]) -> Results:
    load, used = plan.load, set(plan.matrix.engine)
    method = {
        "Storage": devices.describe(plan),
        "Load": f"One pinned thread on each core. {load.ramp} s of ramp, then {load.runtime} s "
        f"measured. A mixed load reads {load.read_percent}%. The depth is that of each drive.",
        "Preconditioning": "None.",
        "Submit and complete": "They are read from the clock, so they need a core to themselves. "
        "They are left out where they exceed the request's CPU time.",
    }
    if used & {"bdev", "nvme"}:
        method["penstock-perf"] = (
            "It drives the engines bdev and nvme. Its histogram has four buckets for each "
            "doubling, so their percentiles are rounded up by as much as 19%."
        )
    if used - {"bdev", "nvme"}:
        method["CPU time under fio"] = (
            "That of all of fio's threads, io_uring's polling thread among them, over the "
            "requests. Submit is fio's submission latency, and complete is the rest."
        )
    environment = Environment(
        cpu=facts.cpu_model(),
        cores=len(facts.usable_cores()),
        kernel=platform.release(),
        target_cores=facts.choose_target_cores(max(plan.matrix.cores)),
        versions={
            "penstock": metadata.version("penstock"),
            "fio": processes.run("fio", "--version").strip().removeprefix("fio-"),
        },
    )
    return Results(
        started=datetime.now().astimezone().replace(microsecond=0),
        plan=Plan(name=plan.name, description=plan.description),
        bdev_plan=plan.model_dump(mode="json"),
        environment=environment,
        cases=[],
        scale=list(scale),
        overrides=list(overrides),
        method=method,
    )
