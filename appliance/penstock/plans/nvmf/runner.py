"""Runs a plan over a fabric: checks at both ends, preconditioning, then each case in turn.

Every check comes before the first write, and the results are saved after each case.
"""

from collections.abc import Callable, Sequence
from datetime import datetime
from importlib import metadata

from penstock.errors import PenstockError
from penstock.host import workspace
from penstock.host.kernel_nvmf import Tag
from penstock.plans.bdev.runner import FILLED, settled_in_words
from penstock.plans.bdev.specs import writes
from penstock.plans.nvmf import initiators, targets
from penstock.plans.nvmf.specs import NvmfPlan, Point
from penstock.plans.nvmf.targets import Offer
from penstock.report import conditions
from penstock.results import BdevCase, Results, Title
from penstock.ssh import connection
from penstock.ssh.connection import Host
from penstock.util import units
from penstock.util.progress import Progress, silent

_START_S = 3
_PROGRAMS_BYTES = 512 * units.MIB


def check(plan: NvmfPlan, *, force: bool = False) -> None:
    """Refuse a plan that the hosts cannot run. This changes nothing."""
    with connection.connected([plan.fabric.target_host]) as (far,):
        _checked(plan, far, force)


def estimate(plan: NvmfPlan) -> tuple[int, int, int]:
    """The number of runs, their seconds without the fills, and the bytes of memory."""
    load, matrix, runs = plan.load, plan.matrix, len(plan.points())
    settles = plan.on_drives() and load.precondition == "steady" and any(map(writes, load.pattern))
    seconds = runs * (load.ramp + load.runtime + _START_S) + (load.settle if settles else 0)
    in_flight = matrix.subsystems * max(matrix.connections) * max(load.queue_depth)
    largest = max(load.of(pattern).block_size for pattern in load.pattern)
    return runs, seconds, _PROGRAMS_BYTES + 2 * in_flight * largest


def run(
    plan: NvmfPlan,
    *,
    force: bool = False,
    progress: Progress = silent,
    scale: Sequence[str] = (),
    earlier: Results | None = None,
    save: Callable[[Results], None] = lambda _results: None,
) -> Results:
    """Run the cases that `earlier`, an interrupted run of the same plan, lacks."""
    workspace.sweep(progress)
    if earlier and earlier.bdev_plan != plan.model_dump(mode="json"):
        raise PenstockError("the earlier run had another plan; choose another --output")
    points, tag = plan.points(), Tag.new()
    with (
        connection.connected([plan.fabric.target_host], progress) as (far,),
        workspace.opened() as space,
    ):
        fresh = _begin(plan, *_checked(plan, far, force), scale)
        results = earlier.model_copy(deep=True) if earlier else fresh
        space.claim_fabric(tag.text)
        if filled := far.call(targets.prepare, plan, tag, force):
            results.method["Preconditioning"] = FILLED
        unsettled = filled and plan.load.precondition == "steady"
        done = len(results.bdev_cases)
        for number, point in enumerate(points[done:], start=done + 1):
            if unsettled and writes(point.pattern):
                progress(f"Writing at random until steady, for up to {plan.load.settle} s")
                steady = far.call(targets.settle)
                results.method["Preconditioning"] += settled_in_words(steady, plan.load.settle)
                unsettled = False
            progress(f"Run {number} of {len(points)}: {point}")
            try:
                where, version = far.call(targets.serve, point)
                figures = initiators.measure(
                    plan, point, where, tag, space, lambda: far.call(targets.begin)
                )
                cpu = far.call(targets.end)
            except PenstockError as error:
                far.check_alive()
                raise PenstockError(f"{point}: {error}") from error
            results.environment.versions[f"{point.target} target"] = version
            kept = {key: figures[key] for key in ("iops", "bytes_per_s", "mean_us", "histogram")}
            engine, cores = _labels(plan, point)
            results.bdev_cases.append(
                BdevCase(
                    engine=engine,
                    pattern=point.pattern,
                    queue_depth=point.queue_depth,
                    block_size=plan.load.of(point.pattern).block_size,
                    cores=cores,
                    drives=plan.matrix.subsystems,
                    connections=plan.matrix.subsystems * point.connections,
                    repeat=point.repeat,
                    cpu=cpu,
                    **kept,
                )
            )
            save(results)
    return results


def _checked(plan: NvmfPlan, far: Host, force: bool) -> tuple[Offer, Offer, str]:
    """What the initiator's and the target's host have, and the storage in words."""
    fabric, matrix = plan.fabric, plan.matrix
    if not fabric.address:
        raise PenstockError(
            f"plan {plan.name} does not say where its target listens; set fabric.address, or "
            "pass --scale to run on loopback"
        )
    near, there = initiators.offer(plan), far.call(targets.offer, plan)
    for role, offer, ends, cores in (
        ("initiator", near, matrix.initiator, max(matrix.initiator_cores)),
        ("target", there, matrix.target, max(matrix.target_cores)),
    ):
        for end in (end for end in ends if end in offer.missing):
            raise PenstockError(
                f"cannot run the {end} {role}: {offer.missing[end]}; take it out of "
                f"matrix.{role}, or pass --scale"
            )
        if cores > offer.environment.cores:
            raise PenstockError(
                f"the {role} needs {cores} cores and its host has {offer.environment.cores}; "
                f"lower matrix.{role}_cores, or pass --scale"
            )
        if fabric.transport == "rdma" and not offer.rdma:
            raise PenstockError(
                f'the {role}\'s host has no RDMA device; set fabric.transport to "tcp", or '
                "pass --scale"
            )
    return near, there, far.call(targets.check, plan, force)


def _counts_initiator_cores(plan: NvmfPlan) -> bool:
    return len(plan.matrix.initiator_cores) > 1 and len(plan.matrix.target_cores) == 1


def _labels(plan: NvmfPlan, point: Point) -> tuple[str, int]:
    """The report's line for a case, and the cores that it is drawn against."""
    if _counts_initiator_cores(plan):
        return f"{point.initiator} to {point.target}", point.initiator_cores
    on = f" on {point.initiator_cores}" if len(plan.matrix.initiator_cores) > 1 else ""
    return f"{point.initiator}{on} to {point.target}", point.target_cores


def _begin(
    plan: NvmfPlan, near: Offer, there: Offer, storage: str, scale: Sequence[str]
) -> Results:
    fabric, matrix, load = plan.fabric, plan.matrix, plan.load
    way = f"NVMe/{fabric.transport.upper()} to {fabric.address}."
    if near.soft_rdma or there.soft_rdma:
        way += " RDMA was EMULATED in software, so the figures are not those of any adapter."
    if fabric.is_on_one_host:
        shared = max(matrix.initiator_cores) + max(matrix.target_cores) > near.environment.cores
        way += f" Both ends ran on this host{', sharing cores' if shared else ''}."
    else:
        way += f" The target ran on {fabric.target_host}: {conditions.hardware(there.environment)}."
    method = {
        "Storage": storage,
        "Engine": "The initiator, then the target. Cores are the "
        f"{'initiator' if _counts_initiator_cores(plan) else 'target'}'s. The initiator had "
        f"{', '.join(map(str, matrix.initiator_cores))}, and the target "
        f"{', '.join(map(str, matrix.target_cores))}."
        + (" The kernel's target ran on any core." if "kernel" in matrix.target else ""),
        "Load": f"{units.plural(matrix.subsystems, 'subsystem')}. {load.ramp} s of ramp, then "
        f"{load.runtime} s measured. A mixed load reads {load.read_percent}%. The depth is that of "
        "each connection. penstock is penstock-perf, whose percentiles are rounded up by as much "
        "as 19%; kernel is fio with libaio; spdk is spdk_nvme_perf.",
        "CPU": "That of the target's host, and of the target's process. IOPS a core are over the "
        "first" + (", which includes the initiator." if fabric.is_on_one_host else "."),
        "Preconditioning": "None.",
    }
    versions = {"penstock": metadata.version("penstock")}
    return Results(
        started=datetime.now().astimezone().replace(microsecond=0),
        plan=Title(name=plan.name, description=plan.description),
        bdev_plan=plan.model_dump(mode="json"),
        environment=near.environment.model_copy(update={"versions": versions, "fabric": way}),
        cases=[],
        scale=list(scale),
        method=method,
    )
