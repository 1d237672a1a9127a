"""The kind of plan over a fabric. Both ends are checked before the first write to any drive."""

from collections.abc import Iterator
from contextlib import contextmanager

from penstock.errors import PenstockError
from penstock.host import facts, kernel_nvmf, workspace
from penstock.host.endpoints import Endpoint
from penstock.host.kernel_nvmf import Tag
from penstock.host.workspace import Workspace
from penstock.load import perf, spdk
from penstock.plans.bdev import engines
from penstock.plans.bdev.devices import Device
from penstock.plans.bdev.kind import shorten
from penstock.plans.nvmf import targets
from penstock.plans.nvmf.specs import NvmfPlan, Step
from penstock.plans.nvmf.targets import Support
from penstock.plans.protocol import Cost, Kind, Run, RunOptions, Testbed, why_not
from penstock.plans.scaler import Scaler
from penstock.results.models import BdevCase, Environment, Totals
from penstock.ssh import connection
from penstock.ssh.connection import Host
from penstock.util import processes, units

_START_S = 3
_PROGRAMS_BYTES = 512 * units.MIB
# These bound a scaled plan.
_MAX_SUBSYSTEMS = 2
_MAX_CONNECTIONS = 16


class NvmfKind(Kind[NvmfPlan, Step]):
    model = NvmfPlan

    def fit(self, scaler: Scaler[NvmfPlan]) -> None:
        _fit_ends(scaler)
        storage, matrix, quick = scaler.plan.storage, scaler.plan.matrix, "for a quick run"
        if listed := [len(each) for each in (storage.nvme, storage.paths) if each]:
            scaler.cap("matrix.subsystems", min(listed), "drives at hand")
        else:
            scaler.cap("matrix.subsystems", max(_MAX_SUBSYSTEMS, *matrix.initiator_cores), quick)
        if "kernel" in matrix.initiator:
            why = "the kernel has one for each core"
            scaler.cap("matrix.connections", min(matrix.initiator_cores), why)
        else:
            scaler.cap("matrix.connections", _MAX_CONNECTIONS, quick)
        connections = min(scaler.plan.matrix.connections) * scaler.plan.matrix.subsystems
        scaler.cap("matrix.initiator_cores", connections, "each needs a connection")
        shorten(scaler, scaler.plan.load)

    def estimate(self, plan: NvmfPlan) -> list[Cost]:
        load, matrix, runs, drives = plan.load, plan.matrix, len(plan.steps()), plan.drive_plan()
        seconds = runs * (load.ramp + load.runtime + _START_S) + (drives.settle_s if drives else 0)
        in_flight = matrix.subsystems * max(matrix.connections) * max(load.queue_depth)
        memory_bytes = _PROGRAMS_BYTES + 2 * in_flight * load.largest_block_size
        scratch_bytes = matrix.subsystems * (plan.storage.scratch or 0)
        title = "over a fabric; fills not counted"
        return [Cost(title, runs, seconds, memory_bytes, scratch_bytes)]

    def obstacles(self, plan: NvmfPlan, options: RunOptions) -> list[str]:
        return [why] if (why := why_not(lambda: _check(plan, options.force))) else []

    def steps(self, plan: NvmfPlan) -> list[Step]:
        return plan.steps()

    def testbed(self, plan: NvmfPlan, run: Run) -> Testbed[Step]:
        return _FabricTestbed(plan, run)


class _FabricTestbed(Testbed[Step]):
    """Gives each case a new target, which admits only this run's host NQN."""

    def __init__(self, plan: NvmfPlan, run: Run) -> None:
        self._plan, self._method, self._tag = plan, run.results.method, Tag.new()
        hosts = connection.connected([plan.fabric.target_host], run.progress)
        [self._host] = run.cleanup.enter_context(hosts)
        self._workspace = run.cleanup.enter_context(workspace.opened())
        self._workspace.claim_fabric(self._tag.text)
        self._fabric = _describe_fabric(plan, _support(plan, self._host))
        self._method["Storage"] = self._host.call(
            targets.prepare, plan, self._tag, run.options.force
        )
        self._method |= _describe_method(plan)

    def prepare(self, step: Step) -> Environment:
        self._method["Preconditioning"] = self._host.call(targets.precondition, step.pattern)
        with self._naming(step):
            self._endpoint, version = self._host.call(targets.serve, step)
        return Environment.here({f"{step.target} target": version}, fabric=self._fabric)

    def measure(self, step: Step) -> BdevCase:
        plan, host = self._plan, self._host
        with self._naming(step):
            totals = _run_initiator(plan, step, self._endpoint, self._tag, self._workspace, host)
            cpu = host.call(targets.stop)
        initiator, cores = str(step.initiator), step.target_cores
        if _varies_initiator_cores(plan):
            cores = step.initiator_cores
        elif len(plan.matrix.initiator_cores) > 1:
            initiator += f" on {step.initiator_cores}"
        return BdevCase(
            engine=f"{initiator} to {step.target}",
            pattern=step.pattern,
            queue_depth=step.queue_depth,
            block_size=step.block_size,
            repeat=step.repeat,
            cores=cores,
            drives=plan.matrix.subsystems,
            connections=plan.matrix.subsystems * step.connections,
            cpu=cpu,  # The initiator's CPU times are left out, because the report is on the target.
            **totals.model_dump(include={"iops", "bytes_per_s", "mean_us", "histogram"}),
        )

    @contextmanager
    def _naming(self, step: Step) -> Iterator[None]:
        try:
            yield
        except PenstockError as error:
            self._host.check_alive()  # If the target's host is gone, report that as the cause.
            raise PenstockError(f"{step}: {error}") from error


def _initiator_support(plan: NvmfPlan) -> Support:
    """Find out which this host can run: `penstock-perf`, fio on the kernel's driver, or SPDK's."""
    return Support.here(
        penstock=why_not(perf.program),
        kernel=kernel_nvmf.obstacle(f"nvme_{plan.fabric.transport}")
        or why_not(lambda: processes.require_program("fio"))
        or (None if processes.find_program("nvme") else "nvme-cli is not installed"),
        spdk=why_not(lambda: spdk.find_program(plan.fabric.spdk_dir, spdk.NVME_PERF)),
    )


def _run_initiator(
    plan: NvmfPlan, step: Step, endpoint: Endpoint, tag: Tag, workspace: Workspace, host: Host
) -> Totals:
    """Run one load. The target's `host` starts to count its CPU time just before the load."""
    count, cores = plan.matrix.subsystems, facts.choose_target_cores(step.initiator_cores)
    workload = perf.Workload.of(plan.load, step.pattern, step.queue_depth, step.block_size, cores)
    if step.initiator == "kernel":
        try:
            paths = kernel_nvmf.connect(tag, count, endpoint)
            # The kernel gives each core its own connection, so list a device once for each core.
            devices = [Device(str(path), path) for path in paths for _ in range(step.connections)]
            host.call(targets.start_counting)
            return engines.measure("libaio", workload, devices, workspace)
        finally:
            with processes.uninterrupted():
                kernel_nvmf.disconnect(tag)
    address = " ".join(f"{key}:{value}" for key, value in endpoint.parameters.items())
    ids = [f"{address} subnqn:{tag.subsystem(n)} hostnqn:{tag.host}" for n in range(count)]
    host.call(targets.start_counting)
    if step.initiator == "penstock":
        subsystems = perf.on_subsystems(ids, step.connections)
        return engines.run_perf(subsystems, workload, workspace, hugepages=False)
    # SPDK pairs cores with namespaces until it has used each of both.
    queues = step.connections * count // max(len(cores), count)
    program = spdk.find_program(plan.fabric.spdk_dir, spdk.NVME_PERF)
    memory_mib = targets.SPDK_MEMORY_MIB * len(cores)
    command = spdk.nvme_perf_command(program, ids, workload, queues, memory_mib)
    environment = spdk.environment(workspace.folder)
    output, _ = engines.run([*command, "-LL"], workspace, workload, env=environment)
    return spdk.read_nvme_perf(output, workload.block_size)


def _support(plan: NvmfPlan, target_host: Host) -> dict[str, Support]:
    return {
        "initiator": _initiator_support(plan),
        "target": target_host.call(targets.support, plan),
    }


def _check(plan: NvmfPlan, force: bool) -> None:
    if not plan.fabric.address:
        raise PenstockError(
            f"plan {plan.name} does not say where its target listens; set fabric.address, or "
            "pass --scale to run on loopback"
        )
    with connection.connected([plan.fabric.target_host]) as (host,):
        for role, support in _support(plan, host).items():
            for end in getattr(plan.matrix, role):
                if end in support.missing:
                    raise PenstockError(
                        f"cannot run the {end} {role}: {support.missing[end]}; take it out of "
                        f"matrix.{role}, or pass --scale"
                    )
            if (cores := max(getattr(plan.matrix, f"{role}_cores"))) > support.host.cores:
                raise PenstockError(
                    f"the {role} needs {cores} cores and its host has {support.host.cores}; "
                    f"lower matrix.{role}_cores, or pass --scale"
                )
            if plan.fabric.transport == "rdma" and not support.has_rdma:
                raise PenstockError(
                    f'the {role}\'s host has no RDMA device; set fabric.transport to "tcp", or '
                    "pass --scale"
                )
        host.call(targets.check, plan, force)


def _fit_ends(scaler: Scaler[NvmfPlan]) -> None:
    """Keep to the transport, the implementations and the cores that the two hosts have."""
    fabric = scaler.plan.fabric
    if not fabric.address:
        if not fabric.is_on_one_host:
            raise PenstockError(f"set fabric.address to an address of {fabric.target_host}")
        scaler.set("fabric.address", "127.0.0.1", "no address is given")
        scaler.set("fabric.transport", "tcp", "loopback has no RDMA")
    with connection.connected([fabric.target_host]) as (host,):
        if not all(support.has_rdma for support in _support(scaler.plan, host).values()):
            scaler.set("fabric.transport", "tcp", "a host has no RDMA device")
        roles = _support(scaler.plan, host)  # What the kernel can do depends on the transport.
    for role, support in roles.items():
        wanted = getattr(scaler.plan.matrix, role)
        why = "; ".join(support.missing[end] for end in wanted if end in support.missing)
        if not (ends := tuple(end for end in wanted if end not in support.missing)):
            raise PenstockError(f"none of matrix.{role} can run: {why}")
        scaler.set(f"matrix.{role}", ends, why)
        most, why = support.host.cores, f"cores of its host: {support.host.cores}"
        if fabric.is_on_one_host:
            most, why = max(1, most // 2), f"{why}, for both ends"
        scaler.cap(f"matrix.{role}_cores", most, why)


def _varies_initiator_cores(plan: NvmfPlan) -> bool:
    """Whether the report's Cores column counts the initiator's cores instead of the target's."""
    return len(plan.matrix.initiator_cores) > 1 and len(plan.matrix.target_cores) == 1


def _describe_fabric(plan: NvmfPlan, roles: dict[str, Support]) -> str:
    fabric, matrix, host = plan.fabric, plan.matrix, roles["target"].host
    text = f"NVMe/{fabric.transport.upper()} to {fabric.address}."
    if fabric.transport == "rdma" and any(support.has_soft_rdma for support in roles.values()):
        text += " RDMA was EMULATED in software, so the figures are not those of any adapter."
    if not fabric.is_on_one_host:
        return f"{text} The target ran on {fabric.target_host}: {host.hardware()}."
    shared = max(matrix.initiator_cores) + max(matrix.target_cores) > host.cores
    return f"{text} Both ends ran on this host{', sharing cores' if shared else ''}."


def _describe_method(plan: NvmfPlan) -> dict[str, str]:
    matrix, load = plan.matrix, plan.load
    return {
        "Engine": "The initiator, then the target. Cores are the "
        f"{'initiator' if _varies_initiator_cores(plan) else 'target'}'s. The initiator had "
        f"{', '.join(map(str, matrix.initiator_cores))}, and the target "
        f"{', '.join(map(str, matrix.target_cores))}."
        + (" The kernel's target ran on any core." if "kernel" in matrix.target else ""),
        "Load": f"{units.plural(matrix.subsystems, 'subsystem')}. {load.ramp} s of ramp, then "
        f"{load.runtime} s measured. A mixed load reads {load.read_percent}%. The depth is that of "
        "each connection. penstock is penstock-perf, kernel is fio with libaio, and spdk is "
        "spdk_nvme_perf.",
        "CPU": "That of the target's host, and of the target's process. IOPS a core are over the "
        "first" + (", which includes the initiator." if plan.fabric.is_on_one_host else "."),
    }
