"""The kind of plan without guests. Every drive is checked before the first write to any."""

from penstock.errors import PenstockError
from penstock.host import facts, workspace
from penstock.load import fio_jobs, perf
from penstock.plans.bdev import devices, engines
from penstock.plans.bdev.drives import Drives
from penstock.plans.bdev.specs import OWN_ENGINES, BdevPlan, LoadSpec, Step
from penstock.plans.protocol import Cost, Kind, Run, RunOptions, Testbed, why_not
from penstock.plans.scaler import PlanT, Scaler
from penstock.results.models import BdevCase, Environment
from penstock.util import units

_START_S = 1
_PROGRAM_BYTES = 256 * units.MIB
# These bound a scaled plan.
_MAX_SIMULATED_DRIVES = _MAX_DEPTHS = 4
_SCRATCH_BYTES = 128 * units.MIB
_RAMP_S, _RUNTIME_S = 1, 2


class BdevKind(Kind[BdevPlan, Step]):
    model = BdevPlan

    def fit(self, scaler: Scaler[BdevPlan]) -> None:
        storage, matrix = scaler.plan.storage, scaler.plan.matrix
        if not devices.can_poll(storage.paths[: matrix.most_drives()]):
            if not (kept := tuple(engine for engine in matrix.engine if "iopoll" not in engine)):
                raise PenstockError(
                    "every engine of this plan needs block devices with poll queues; list some in "
                    "storage.paths, or add an engine without iopoll"
                )
            scaler.set("matrix.engine", kept, "IOPOLL needs block devices with poll queues")
        _fit_drives(scaler)
        shorten(scaler, scaler.plan.load)

    def estimate(self, plan: BdevPlan) -> list[Cost]:
        load, runs, drives = plan.load, len(plan.steps()), plan.matrix.most_drives()
        seconds = runs * (load.ramp + load.runtime + _START_S) + plan.settle_s
        memory_bytes = _PROGRAM_BYTES + drives * max(load.queue_depth) * max(load.block_size)
        scratch_bytes = drives * (plan.storage.scratch or 0)
        return [Cost("no guests; fills not counted", runs, seconds, memory_bytes, scratch_bytes)]

    def obstacles(self, plan: BdevPlan, options: RunOptions) -> list[str]:
        return [why] if (why := why_not(lambda: devices.check(plan, force=options.force))) else []

    def steps(self, plan: BdevPlan) -> list[Step]:
        return plan.steps()

    def testbed(self, plan: BdevPlan, run: Run) -> Testbed[Step]:
        return _DriveTestbed(plan, run)


class _DriveTestbed(Testbed[Step]):
    def __init__(self, plan: BdevPlan, run: Run) -> None:
        self._plan, self._run = plan, run
        run.results.method |= _describe_method(plan)
        self._workspace = run.cleanup.enter_context(workspace.opened())
        self._drives = Drives(plan, self._workspace, run.progress, force=run.options.force)
        self._environment = Environment.here(
            {"fio": fio_jobs.version().removeprefix("fio-")},
            target_cores=facts.choose_target_cores(max(plan.matrix.cores)),
        )

    def prepare(self, step: Step) -> Environment:
        self._run.results.method["Preconditioning"] = self._drives.precondition(step.pattern)
        return self._environment

    def measure(self, step: Step) -> BdevCase:
        load, cores = self._plan.load, facts.choose_target_cores(step.cores)
        workload = perf.Workload.of(load, step.pattern, step.queue_depth, step.block_size, cores)
        chosen = self._drives.of(step.engine, step.drives)
        try:
            totals = engines.measure(step.engine, workload, chosen, self._workspace)
        except PenstockError as error:
            raise PenstockError(f"{step}: {error}") from error
        return BdevCase(**vars(step), **vars(totals))


def shorten(scaler: Scaler[PlanT], load: LoadSpec) -> None:
    """Cut a run without guests to minutes. It keeps the first depth, the last, and two between."""
    depths = load.queue_depth
    why, stride = "for a quick run", (len(depths) - 1) / (_MAX_DEPTHS - 1)
    scaler.cap("matrix.repeats", 1, why)
    if len(depths) > _MAX_DEPTHS:
        kept = tuple(depths[round(index * stride)] for index in range(_MAX_DEPTHS))
        scaler.set("load.queue_depth", kept, why)
    scaler.cap("load.ramp", _RAMP_S, why)
    scaler.cap("load.runtime", _RUNTIME_S, why)
    if load.precondition:
        scaler.set("load.precondition", "auto", why)


def _fit_drives(scaler: Scaler[BdevPlan]) -> None:
    """Never pick a real drive. If the plan lists none, use simulated controllers or files."""
    storage, used = scaler.plan.storage, set(scaler.plan.matrix.engine)
    uses_kernel = not used.issubset(OWN_ENGINES)
    # Beside the kernel's engines, ours use the same files, so that all run on equal storage.
    prefers_nvme = bool(storage.nvme or not (uses_kernel or storage.paths or storage.scratch))
    on_nvme = "nvme" in used or (prefers_nvme and not used.isdisjoint(OWN_ENGINES))
    on_paths = uses_kernel or not on_nvme
    lists = [each for each, on in ((storage.nvme, on_nvme), (storage.paths, on_paths)) if on]
    most = min(len(listed) or _MAX_SIMULATED_DRIVES for listed in lists)

    host_cores, why = len(facts.usable_cores()), f"drives at hand: {most}"
    scaler.cap("matrix.cores", host_cores, f"cores of this host: {host_cores}")
    scaler.cap("matrix.cores", most, why)
    if (cores := max(scaler.plan.matrix.cores)) > most and "matrix.drives" not in scaler.pinned:
        raise PenstockError(
            f"each core needs a drive of its own, and there are {most}; lower matrix.cores"
        )
    scaler.cap("matrix.drives", most, why)
    scaler.cap("matrix.drives_per_core", most // cores, why)

    if on_nvme and not storage.nvme:
        simulated = (f"memory:{perf.MEMORY_DRIVE}",) * scaler.plan.matrix.most_drives()
        scaler.set("storage.nvme", simulated, "no drive is listed")
    if on_paths and not storage.paths and not storage.scratch:
        one_block_bytes = -(-max(scaler.plan.load.block_size) // units.MIB) * units.MIB
        scaler.set("storage.scratch", max(_SCRATCH_BYTES, one_block_bytes), "no path is listed")


def _describe_method(plan: BdevPlan) -> dict[str, str]:
    load, used = plan.load, set(plan.matrix.engine)
    method = {
        "Storage": devices.describe(plan),
        "Load": f"One pinned thread on each core. {load.ramp} s of ramp, then {load.runtime} s "
        f"measured. A mixed load reads {load.read_percent}%. The depth is that of each drive.",
        "Submit and complete": "They are read from the clock, so they need a core to themselves. "
        "They are left out where they exceed the request's CPU time.",
    }
    if used & {"bdev", "nvme"}:
        method["penstock-perf"] = "It drives the engines bdev and nvme."
    if used - {"bdev", "nvme"}:
        method["CPU time under fio"] = (
            "That of all of fio's threads, io_uring's polling thread among them, over the "
            "requests. Submit is fio's submission latency, and complete is the rest."
        )
    return method
